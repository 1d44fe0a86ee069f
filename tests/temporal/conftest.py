import uuid
from contextlib import asynccontextmanager
from functools import partial

import pytest
from temporalio.worker import Worker

from codemode import Runtime
from codemode.temporal import CodeModePlugin, TemporalSession


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Temporal's SDK has no other.


@pytest.fixture
async def client(temporal):
    return await temporal.client()


@pytest.fixture
def queue():
    return uuid.uuid4().hex


@pytest.fixture
def serving(client, queue):
    """Serve tools on a queue, and give a function that opens sessions there."""

    @asynccontextmanager
    async def serve(tools, *, on=queue, plugin=None, workflows=(), **options):
        async with Runtime(tools, **options) as runtime:
            plugins = [CodeModePlugin(runtime, **plugin or {})]
            async with Worker(client, task_queue=on, plugins=plugins, workflows=workflows):
                yield partial(TemporalSession, client, task_queue=on)

    return serve
