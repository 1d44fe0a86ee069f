"""Runs a turn in a task of its own, and gives its events to a reader."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, TypeVar

import anyio

from codemode.agent.events import AgentEvent, Emit

T = TypeVar("T")

_BUFFERED_EVENTS = 1024


async def in_own_task(work: Callable[[], Awaitable[T]]) -> T:
    """Keep asyncio's `Task.cancel` from parting a call from its saved result.

    It passes through a shield. A task group turns it into the cancellation of a scope, and waits
    for the task even if cancelled again.
    """
    results: list[T] = []
    has_ended = anyio.Event()

    async def run() -> None:
        try:
            results.append(await work())
        finally:
            has_ended.set()

    async with _in_background(run):
        await has_ended.wait()
    return results[0]


class Stream:
    """The events of a turn, which runs for as long as the `async with` block does."""

    def __init__(self, take_turn: Callable[[Emit], Awaitable[object]]) -> None:
        self._block = _streaming(take_turn)

    async def __aenter__(self) -> AsyncIterator[AgentEvent]:
        return await self._block.__aenter__()

    async def __aexit__(self, *exception: Any) -> bool | None:
        return await self._block.__aexit__(*exception)

    def __aiter__(self) -> NoReturn:
        raise TypeError(
            "Write `async with agent.stream(...) as events:`, and `async for event in events:` "
            "inside it. The block makes sure that the turn ends if you stop reading."
        )


@asynccontextmanager
async def _streaming(
    take_turn: Callable[[Emit], Awaitable[object]],
) -> AsyncIterator[AsyncIterator[AgentEvent]]:
    send, events = anyio.create_memory_object_stream[AgentEvent](_BUFFERED_EVENTS)

    async def emit(event: AgentEvent) -> None:
        with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await send.send(event)

    async def run() -> None:
        with send:
            await take_turn(emit)

    async with _in_background(run):
        with events:
            yield events


@asynccontextmanager
async def _in_background(work: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Run `work` until the block ends. Then raise its error or the block's, ungrouped."""
    errors: list[BaseException] = []

    async def run() -> None:
        try:
            await work()
        except BaseException as error:
            if not group.cancel_scope.cancel_called or isinstance(error, Exception):
                errors.append(error)

    async with anyio.create_task_group() as group:
        group.start_soon(run)
        try:
            yield
        except BaseException as error:
            # A cancellation is raised first. Other errors may be caused by a failure of `work`.
            errors.insert(len(errors) if isinstance(error, Exception) else 0, error)
        group.cancel_scope.cancel()
    if errors:
        raise errors[0]
