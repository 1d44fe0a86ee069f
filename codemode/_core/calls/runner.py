"""Runs calls in tasks of its own, a few at a time. It serves direct and nested calls alike."""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Awaitable
from enum import IntEnum, auto
from typing import Generic, Literal, Protocol, TypeVar

import anyio
import anyio.lowlevel

from codemode._core.calls.dispatch import Dispatch
from codemode._core.tools.call import ToolCall
from codemode._core.util.tasks import (
    Signal,
    Tasks,
    asyncio_task,
    in_context,
    is_cancellation,
    new_signal,
)

D = TypeVar("D", bound=Dispatch)

_TIME_SLICE = 0.005  # For all tasks together: calls that never block would hold the event loop.
_MAX_POLLING = 2  # One task to use the next slice, and one to notice if it leaves time over.


class CallEvents(Protocol):
    async def emit(
        self, kind: Literal["call_started", "call_paused", "call_ended"], *, call: ToolCall
    ) -> None: ...


class _Stage(IntEnum):
    """A runner only moves down this list."""

    HOLDING = auto()  # Calls queue, and none starts yet.
    OPEN = auto()
    DRAINING = auto()  # No more calls will come.
    STOPPED = auto()  # Only calls that have started, or were approved, go on.
    CANCELLED = auto()


class Runner(Generic[D]):
    """Every call that is submitted reaches `finish` once, whether or not it ran."""

    def __init__(self, max_concurrent: int, events: CallEvents | None) -> None:
        self._max_concurrent, self._events = max_concurrent, events
        self._stage = _Stage.HOLDING
        self._tasks = Tasks()
        self._context = contextvars.copy_context()  # Of whoever submits, for new tasks.
        self._idle: Signal | None = None  # Wakes the task that waits for a call.
        self._held: deque[D] = deque()  # These may not start: not yet, or never.
        self._queue: deque[D] = deque()
        self._taken: set[D] = set()  # One for each task that is in a call.
        self._slice_end = time.perf_counter() + _TIME_SLICE
        self._polling = 0
        self._no_one_polls: anyio.Event | None = None

    def open(self) -> None:
        """Begin to run calls."""
        if self._stage is _Stage.HOLDING:
            self._stage = _Stage.OPEN
            while self._held:
                self.submit(self._held.popleft())

    def submit(self, dispatch: D) -> None:
        if self._stage is not _Stage.OPEN:
            self._held.append(dispatch)
            return
        dispatch.was_queued = len(self._taken) + len(self._queue) >= self._max_concurrent
        self._queue.append(dispatch)
        if self._idle:
            self._wake_idle_task()
        elif len(self._queue) == 1 and len(self._tasks) == len(self._taken) < self._max_concurrent:
            self._context = contextvars.copy_context()
            self._add_task()

    def stop(self, *, may_start: bool) -> None:
        """Calls that did not have to queue go on, as do approved ones. The others never start.

        With `may_start`, approved calls start even if the runner was never opened.
        """
        if self._stage >= _Stage.STOPPED or not (may_start or self._stage > _Stage.HOLDING):
            self._stage = max(self._stage, _Stage.STOPPED)
            return
        for dispatch in self._held:
            dispatch.was_queued = True
        waiting, self._stage = [*self._queue, *self._held], _Stage.STOPPED
        self._queue.clear()
        self._held.clear()
        for dispatch in waiting:
            goes_on = dispatch.is_approved or not dispatch.was_queued
            (self._queue if goes_on else self._held).append(dispatch)
        for dispatch in self.unfinished:
            dispatch.withdraw()
        if not self._tasks:
            self._share_queue()

    @property
    def unfinished(self) -> list[D]:
        """The calls that are running, or are going to."""
        return [*self._taken, *self._queue]

    def cancel(self) -> None:
        self._stage = _Stage.CANCELLED
        self._tasks.cancel()

    async def join(self) -> None:
        self._stage = max(self._stage, _Stage.DRAINING)
        self._wake_idle_task()
        await self._tasks.join()

    async def aclose(self) -> None:
        """Cancel what is left, and close every record. A handler cannot wait for its own end."""
        self.cancel()
        if not self._tasks.enclose_caller:
            await self._tasks.aclose()
        while left := self._queue or self._held:
            await self._abandon(left.popleft())

    # For subclasses.

    def deliver(self, dispatch: D) -> Awaitable[None] | None:
        """Pass on the result of a call that ran its course, or give the wait for that."""

    async def finish(self, dispatch: D) -> None:
        if self._events:
            await self._events.emit("call_ended", call=dispatch.call)

    def congestion(self) -> Awaitable[None] | None:
        """What to wait for, if anything, before the next call starts."""

    async def _abandon(self, dispatch: D) -> None:
        dispatch.abandon()
        await self.finish(dispatch)

    def _add_task(self) -> None:
        self._context.run(self._tasks.spawn, self._work)

    def _share_queue(self) -> None:
        """A call has to wait, so those behind it need tasks of their own."""
        if self._queue and self._stage is not _Stage.CANCELLED:
            wanted = min(len(self._taken) + len(self._queue), self._max_concurrent)
            for _ in range(wanted - len(self._tasks)):
                self._add_task()

    async def _work(self) -> None:
        """Run queued calls. A task for each would double the cost of those that never wait.

        If a handler cancels this task, another takes over, so that the next call is not hit.
        """
        task = asyncio_task()
        try:
            while not (task and task.cancelling()):
                if not self._queue:
                    if self._idle or self._stage is not _Stage.OPEN:
                        return
                    await self._wait_for_call()
                elif time.perf_counter() > self._slice_end:
                    await self._wait_for_slice()
                elif congestion := self.congestion():
                    await congestion
                else:
                    self._taken.add(dispatch := self._queue.popleft())
                    try:
                        await in_context(self._run(dispatch), before_wait=self._share_queue)
                    finally:
                        self._taken.remove(dispatch)
        except asyncio.CancelledError as error:
            if is_cancellation(error):
                raise
        if self._queue and self._stage is not _Stage.CANCELLED:
            self._add_task()

    async def _wait_for_slice(self) -> None:
        """Let the loop turn."""
        if self._polling < _MAX_POLLING:
            await self._poll_for_slice()
        else:
            self._no_one_polls = self._no_one_polls or anyio.Event()
            await self._no_one_polls.wait()

    async def _poll_for_slice(self) -> None:
        self._polling += 1
        try:
            while time.perf_counter() > (ended := self._slice_end):
                await anyio.lowlevel.checkpoint()
                if self._slice_end == ended:  # No other task has begun the next one.
                    self._slice_end = time.perf_counter() + _TIME_SLICE
        finally:
            self._polling -= 1
            if self._no_one_polls and not self._polling:
                self._no_one_polls.set()
                self._no_one_polls = None

    async def _run(self, dispatch: D) -> None:
        try:
            if self._events and self._stage is not _Stage.CANCELLED:
                await self._events.emit("call_started", call=dispatch.call)
            if self._stage is _Stage.CANCELLED:
                dispatch.abandon()
            else:
                await dispatch.run()
                if delivery := self.deliver(dispatch):
                    await delivery
        finally:
            await self.finish(dispatch)

    async def _wait_for_call(self) -> None:
        """One task stays, since a new one costs more than a quick call does."""
        self._idle = idle = new_signal()
        try:
            await idle.wait()
        finally:
            if self._idle is idle:
                self._idle = None
        self._slice_end = time.perf_counter() + _TIME_SLICE  # The loop has just turned.

    def _wake_idle_task(self) -> None:
        if idle := self._idle:
            self._idle = None
            idle.set()
