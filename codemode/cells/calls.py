"""The tool calls of one cell: queued, run a few at a time, answered and recorded."""

import contextvars
import time
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from functools import partial
from types import coroutine
from typing import Any

import anyio
import anyio.lowlevel

from codemode._tasks import Tasks
from codemode.catalog.dispatcher import Dispatch, ResultTooLarge
from codemode.cells.conversation import Conversation
from codemode.cells.events import Events
from codemode.cells.result import CellError
from codemode.sandbox.connection import Connection
from codemode.sandbox.protocol import Call, Reject, Resolve
from codemode.tools import values
from codemode.tools.call import ToolCall
from codemode.tools.tool import ToolContext

_CUT = "[cut: over max_recorded_bytes]"
_MAX_SHORT_MESSAGE = 200
_TIME_SLICE = 0.002  # Handlers that never block would otherwise hold the event loop.


@dataclass(slots=True)
class _Job:
    number: int  # The worker's own name for the call.
    dispatch: Dispatch
    input_bytes: int


class Calls:
    def __init__(
        self,
        conversation: Conversation,
        cell_id: str,
        exec_id: str,
        events: Events | None,
        on_breach: Callable[[CellError], None],
    ) -> None:
        self._conversation = conversation
        self._limits = conversation.limits
        self._cell_id, self._exec_id = cell_id, exec_id
        self._events = events
        self._on_breach = on_breach
        self._runners = Tasks()
        self._queue: deque[_Job] = deque()
        self._taken: set[Dispatch] = set()
        self._accepting = self._running = True
        self._pending_bytes = self._recorded_bytes = 0
        self.records: list[ToolCall] = []
        self.ended: list[tuple[int, ToolCall]] = []
        """Those that nobody has been told of, each with its number."""
        self.body_has_returned = False
        self.loose_ends: list[tuple[int, ToolCall]] = []
        """Those that came to nothing after the body had returned, so it cannot have known."""
        self.worker: Connection | None = None
        """Where results go, for as long as someone is there to read them."""

    def submit(self, message: Call) -> None:
        if breach := self._breach(message):
            self._on_breach(breach)
            return
        conversation = self._conversation
        call = ToolCall(
            id=f"{self._exec_id}/code-{len(self.records) + 1}",
            name=values.well_formed(message.name),
            input=values.decode(message.value) if message.value else {},
        )
        ctx = ToolContext(
            session_id=conversation.id,
            cell_id=self._cell_id,
            call_id=call.id,
            deps=conversation.deps,
        )
        job = _Job(
            len(self.records) + 1, Dispatch(conversation.dispatcher, call, ctx), len(message.value)
        )
        self.records.append(call)
        self._pending_bytes += job.input_bytes
        if self._accepting and len(self._runners) < self._limits.max_concurrent_calls:
            self._taken.add(job.dispatch)
            self._runners.spawn(partial(self._run_from, job))
        else:
            self._queue.append(job)

    def stop_queue(self) -> None:
        """Calls that have started go on. The others never start."""
        self._accepting = False
        for dispatch in self._taken:
            dispatch.withdraw()

    def cancel(self) -> None:
        self._accepting = self._running = False
        self._runners.cancel()

    async def join(self) -> None:
        await self._runners.join()

    async def aclose(self) -> None:
        """Cancel what is left, and close every record."""
        self.cancel()
        await self._runners.aclose()
        while self._queue:
            job = self._queue.popleft()
            job.dispatch.abandon()
            await self._record(job)
        # It refers to the cell, and that cycle would keep every record until a full collection.
        self._on_breach = lambda error: None

    def _breach(self, message: Call) -> CellError | None:
        limits = self._limits
        if message.call != len(self.records) + 1:
            return CellError("crash", "The worker numbered its calls out of order.")
        if len(self.records) >= limits.max_calls:
            advice = "Make fewer calls, or spread them over several cells."
            return CellError(
                "limit", f"The cell went over max_calls ({limits.max_calls:,}). {advice}"
            )
        if self._pending_bytes > limits.memory_bytes:
            return CellError(
                "memory",
                f"Arguments of unfinished calls are over memory_bytes ({limits.memory_bytes:,}). "
                "Await some calls before making more.",
            )
        return None

    async def _run_from(self, job: _Job) -> None:
        """Run `job`, then queued ones. A task for each call would double the cost of a fan-out."""
        slice_end = time.perf_counter() + _TIME_SLICE
        while True:
            await _in_context(contextvars.copy_context(), self._run(job))
            if not self._queue:
                return
            if self.worker and self.worker.is_congested:
                await self.worker.flushed()  # Unread results must not pile up in the host.
            elif time.perf_counter() > slice_end:
                await anyio.lowlevel.checkpoint()
                slice_end = time.perf_counter() + _TIME_SLICE
            if not (self._queue and self._accepting):
                return
            job = self._queue.popleft()
            self._taken.add(job.dispatch)

    async def _run(self, job: _Job) -> None:
        dispatch, call = job.dispatch, job.dispatch.call
        try:
            if self._events and self._running:
                await self._events.emit("call_started", call=call)
            if self._running:
                await dispatch.run()
            else:
                dispatch.abandon()
            if isinstance(call.exception, ResultTooLarge):
                self._on_breach(CellError("limit", call.output))
            elif self.worker:
                self.worker.send(
                    Resolve(job.number, dispatch.reply)
                    if call.success
                    else Reject(job.number, call.output, dispatch.reply)
                )
        finally:
            self._taken.discard(dispatch)
            await self._record(job)

    async def _record(self, job: _Job) -> None:
        call = job.dispatch.call
        self._pending_bytes -= job.input_bytes
        if self.body_has_returned and not call.success:
            self.loose_ends.append((job.number, call))
        try:
            if self._events:
                await self._events.emit("call_ended", call=call)
        finally:
            output_bytes = len(job.dispatch.reply if call.success else call.output)
            self._recorded_bytes += job.input_bytes + output_bytes
            if self._recorded_bytes > self._limits.max_recorded_bytes:
                call.cut, call.input, call.exception = True, _CUT, None
                call.output = _CUT if call.success else call.output[:_MAX_SHORT_MESSAGE]
            self.ended.append((job.number, call))


@coroutine
def _in_context(
    context: contextvars.Context, work: Coroutine[Any, Any, None]
) -> Generator[Any, Any, None]:
    """Await `work` in a context of its own, so that one call's variables never reach the next."""
    step: Callable[[Any], Any] = work.send
    received = None
    while True:
        try:
            request = context.run(step, received)
        except StopIteration:
            return
        try:
            step, received = work.send, (yield request)
        except BaseException as error:
            step, received = work.throw, error
