"""A session's storage, kept in its workflows."""

import asyncio
import json
import os
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionStatus,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from codemode.storage.base import Log, StorageError, StoreFull, cost_of
from codemode.temporal.codec import workflow_id
from codemode.temporal.workflows import (
    BATCH_CHARACTERS,
    FULL,
    SESSION,
    STORED,
    SessionStart,
    Write,
    digest,
)

T = TypeVar("T")

OUTAGE_SECONDS = 60
"""How long a request is repeated while the server cannot be reached."""
_TRANSIENT = {
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.CANCELLED,
    RPCStatusCode.ABORTED,
    RPCStatusCode.INTERNAL,
    RPCStatusCode.UNKNOWN,
    RPCStatusCode.FAILED_PRECONDITION,  # A query, while no worker has been seen.
}
_OPEN = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW


class NotFound(StorageError):
    """There is no such workflow or, for an update, it has closed."""


async def with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """Outlast a restart of the server. Every request of ours is safe to repeat."""
    first_failure = None
    while True:
        began = anyio.current_time()
        try:
            return await request()
        except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError) as error:
            if isinstance(cause := error.__cause__, asyncio.CancelledError):
                raise cause from None  # The SDK had turned it into an error of its own.
            status = error.status if isinstance(error, RPCError) else RPCStatusCode.CANCELLED
            if status == RPCStatusCode.NOT_FOUND:
                raise NotFound(f"Temporal: {error}") from error
            now = anyio.current_time()
            # A request that lasted this long was a long poll, so any earlier outage is over.
            if first_failure is None or now - began > OUTAGE_SECONDS:
                first_failure = now
            if status not in _TRANSIENT or now - first_failure > OUTAGE_SECONDS:
                raise StorageError(f"Temporal cannot be used: {error}") from error
        await anyio.sleep(0.5)


async def update_with_start(
    client: Client, start: WithStartWorkflowOperation[Any, Any], name: str, *arguments: Any, id: str
) -> Any:
    try:
        return await client.execute_update_with_start_workflow(
            name, args=arguments, id=id, start_workflow_operation=start
        )
    except (RPCError, WorkflowAlreadyStartedError, WorkflowUpdateRPCTimeoutOrCancelledError):
        # The SDK puts the error in this future too, and asyncio logs it unless it is read.
        with suppress(Exception, asyncio.CancelledError):
            await start.workflow_handle()
        raise


class SessionStorage:
    """The part of `Storage` that cells share. A cell writes its own journal through its channel."""

    is_durable = True

    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue

    async def load(self, session_id: str, key: str) -> bytes:
        text = await self._query(session_id, "", "load", json.dumps(key))
        return b64decode(text or "")

    async def store_all(
        self,
        session_id: str,
        values: Mapping[str, bytes],
        *,
        max_bytes: int,
        only_if: tuple[str, bytes] | None = None,
    ) -> bool:
        kept = {json.dumps(key): (_text(new), cost_of(key, new)) for key, new in values.items()}
        if sum(cost for _, cost in kept.values()) > max_bytes:
            raise StoreFull  # It might not even fit in a message.
        condition = [json.dumps(only_if[0]), digest(_text(only_if[1]))] if only_if else []
        outcome = await self._update(session_id, "store", Write(kept, max_bytes, condition))
        if outcome == FULL:
            raise StoreFull
        return bool(outcome == STORED)

    async def list_cell(
        self, session_id: str, cell_id: str, state: str, keep_seconds: float
    ) -> None:
        await self._update(session_id, "list_cell", cell_id, state, keep_seconds)

    async def names(self, session_id: str, state: str) -> list[str]:
        return [id for id, _ in await self._query(session_id, "", "cells", state) or []]

    async def latest(self, session_id: str, state: str, count: int) -> list[tuple[str, float]]:
        cells = await self._query(session_id, "", "cells", state) or []
        return [(id, expiry) for id, expiry in reversed(cells[-count:])]

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        """A journal only grows, so its pages fit together."""
        text = ""
        while found := await self._query(session_id, name, "journal", len(text)):
            state, page = found
            text += page
            if len(page) < BATCH_CHARACTERS:
                return Log(text.splitlines()[start:], state, "alive") if text else None
        return None

    async def is_open(self, session_id: str, cell_id: str) -> bool:
        """A workflow that was terminated or cancelled from outside still answers queries."""
        handle = self._client.get_workflow_handle(
            workflow_id(self._task_queue, session_id, cell_id)
        )
        with suppress(NotFound):
            return (await with_retries(handle.describe)).status in _OPEN
        return False

    async def _query(self, session_id: str, cell_id: str, name: str, argument: Any) -> Any:
        id = workflow_id(self._task_queue, session_id, cell_id)
        try:
            return await with_retries(
                lambda: self._client.get_workflow_handle(id).query(name, argument)
            )
        except NotFound:
            return None

    async def _update(self, session_id: str, name: str, *arguments: Any) -> Any:
        update_id = os.urandom(8).hex()

        def send() -> Awaitable[Any]:
            start: WithStartWorkflowOperation[Any, None] = WithStartWorkflowOperation(
                SESSION,
                SessionStart(),
                id=workflow_id(self._task_queue, session_id),
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )
            return update_with_start(self._client, start, name, *arguments, id=update_id)

        return await with_retries(send)


def _text(value: bytes) -> str:
    """As a JSON string, text could grow threefold, and pass the limit on a message."""
    return b64encode(value).decode()
