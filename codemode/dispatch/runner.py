"""Runs calls in tasks of its own, a few at a time. It serves direct and nested calls alike."""

import asyncio
import contextvars
import time
from collections import deque
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from typing import Generic, Literal, Protocol, TypeVar

import anyio
import anyio.lowlevel

from codemode._util.tasks import Tasks, asyncio_task, in_context, is_cancellation
from codemode.dispatch.dispatcher import Dispatch
from codemode.tools.call import ToolCall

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
    STOPPED = auto()  # Calls that have started go on. The others never start.
    CANCELLED = auto()


@dataclass(slots=True)
class _IdleTask(Generic[D]):
    woken: anyio.Event
    dispatch: D | None = None


class Runner(Generic[D]):
    """Every call that is submitted reaches `finish` once, whether or not it ran."""

    def __init__(self, max_concurrent: int, events: CallEvents | None) -> None:
        self._max_concurrent, self._events = max_concurrent, events
        self._stage = _Stage.HOLDING
        self._tasks = Tasks()
        self._idle: _IdleTask[D] | None = None
        self._queue: deque[D] = deque()
        self._taken: set[D] = set()
        self._slice_end = time.perf_counter() + _TIME_SLICE
        self._awaiting_slice: deque[D] = deque()
        self._polling = 0
        self._no_one_polls: anyio.Event | None = None

    def open(self) -> None:
        """Begin to run calls."""
        if self._stage is _Stage.HOLDING:
            self._stage, held, self._queue = _Stage.OPEN, self._queue, deque()
            for dispatch in held:
                self.submit(dispatch)

    def submit(self, dispatch: D) -> None:
        if self._stage is _Stage.OPEN and self._idle:
            self._taken.add(dispatch)
            self._wake_idle_task(dispatch)
        elif self._stage is _Stage.OPEN and len(self._tasks) < self._max_concurrent:
            self._taken.add(dispatch)
            self._tasks.spawn(partial(self._run_from, dispatch))
        else:
            self._queue.append(dispatch)

    def stop(self) -> None:
        """Calls that have started go on. The others never start."""
        self._stage = max(self._stage, _Stage.STOPPED)
        for dispatch in self._taken:
            dispatch.withdraw()

    def cancel(self) -> None:
        self._stage = _Stage.CANCELLED
        self._tasks.cancel()

    async def join(self) -> None:
        self._stage = max(self._stage, _Stage.DRAINING)
        self._wake_idle_task(None)
        await self._tasks.join()

    async def aclose(self) -> None:
        """Cancel what is left, and close every record. A handler cannot wait for its own end."""
        self.cancel()
        if not self._tasks.enclose_caller:
            await self._tasks.aclose()
        while self._queue:
            await self._abandon(self._queue.popleft())

    # For subclasses.

    async def deliver(self, dispatch: D) -> None:
        """Pass on the result of a call that ran its course."""

    async def finish(self, dispatch: D) -> None:
        if self._events:
            await self._events.emit("call_ended", call=dispatch.call)

    async def make_room(self) -> None:
        """Wait, if need be, before a queued call starts."""

    async def _abandon(self, dispatch: D) -> None:
        dispatch.abandon()
        await self.finish(dispatch)

    async def _run_from(self, first: D) -> None:
        """Run one call, then queued ones. A task for each would double the cost of a fan-out.

        If a handler cancels this task, another takes over, so that the next call is not hit.
        """
        task = asyncio_task()
        dispatch: D | None = first
        try:
            while dispatch:
                if self._awaiting_slice or time.perf_counter() > self._slice_end:
                    dispatch = await self._wait_for_slice(dispatch)
                await in_context(contextvars.copy_context(), self._run(dispatch))
                if task and task.cancelling():
                    break
                if not self._queue:
                    dispatch = await self._wait_for_call()
                    continue
                await self.make_room()
                dispatch = self._take_queued()
        except asyncio.CancelledError as error:
            if is_cancellation(error):
                raise
        if dispatch := self._take_queued():
            self._tasks.spawn(partial(self._run_from, dispatch))

    async def _wait_for_slice(self, dispatch: D) -> D:
        """Let the loop turn if the slice is over. Then give the call that has waited longest."""
        self._awaiting_slice.append(dispatch)
        try:
            while time.perf_counter() > self._slice_end:
                if self._polling < _MAX_POLLING:
                    await self._poll_for_slice()
                else:
                    self._no_one_polls = self._no_one_polls or anyio.Event()
                    await self._no_one_polls.wait()
        except BaseException:
            self._queue.appendleft(self._awaiting_slice.pop())
            raise
        return self._awaiting_slice.popleft()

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
                await self.deliver(dispatch)
        finally:
            self._taken.discard(dispatch)
            await self.finish(dispatch)

    def _take_queued(self) -> D | None:
        if not self._queue or self._stage >= _Stage.STOPPED:
            return None
        self._taken.add(dispatch := self._queue.popleft())
        return dispatch

    async def _wait_for_call(self) -> D | None:
        """One task stays, since a new one costs more than a quick call does."""
        if self._idle or self._stage is not _Stage.OPEN:
            return None
        idle: _IdleTask[D] = _IdleTask(anyio.Event())
        self._idle = idle
        try:
            await idle.woken.wait()
        except BaseException:
            if idle.dispatch:
                self._queue.appendleft(idle.dispatch)
            else:
                self._idle = None
            raise
        return idle.dispatch

    def _wake_idle_task(self, dispatch: D | None) -> None:
        if idle := self._idle:
            self._idle, idle.dispatch = None, dispatch
            idle.woken.set()
