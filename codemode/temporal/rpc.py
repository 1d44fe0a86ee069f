"""Requests to the Temporal server, which outlast a restart of it."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.exceptions import ApplicationError, WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from codemode import StorageError
from codemode.temporal.messages import BUSY, POLLED_OUT

T = TypeVar("T")

_OUTAGE_SECONDS = 60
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
_DROPPED = "UnprocessedUpdate"
"""The server's word for an update that a worker dropped, as one can under load."""
_MAX_DROPS = 100
_NOT_TAKEN_SECONDS = 0.2


class NotFound(StorageError):
    """There is no such workflow or, for an update, it has closed."""


async def with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """Every request of ours is safe to repeat."""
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
            if first_failure is None or now - began > _OUTAGE_SECONDS:
                first_failure = now
            if status not in _TRANSIENT or now - first_failure > _OUTAGE_SECONDS:
                raise StorageError(f"Temporal cannot be used: {error}") from error
        await anyio.sleep(0.5)


async def until_taken(update: Callable[[], Awaitable[T]]) -> T:
    """Send an update again while the workflow has no room for it, or never saw it."""
    drops = 0
    while True:
        try:
            return await with_retries(update)
        except WorkflowUpdateFailedError as error:
            kind = error.cause.type if isinstance(error.cause, ApplicationError) else None
            if kind == POLLED_OUT:
                raise StorageError(f"The cell was not asked: {error.cause}") from error
            if kind not in (BUSY, _DROPPED):
                raise
            if (drops := drops + (kind == _DROPPED)) == _MAX_DROPS:
                message = f"Temporal's workers dropped a request {drops} times. See their logs."
                raise StorageError(message) from error
        await anyio.sleep(_NOT_TAKEN_SECONDS)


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
