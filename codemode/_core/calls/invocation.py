"""Runs a handler: waits for its turn, gives it a thread if it needs one, and limits its time."""

import inspect
import math
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from codemode._core.calls.admission import FairSemaphore, ReadWriteLock, Ticket, current_ticket
from codemode._core.calls.dispatcher import Dispatcher
from codemode._core.calls.outcome import NotStarted, Outcome, Stop, cut_off
from codemode._core.tools.call import ToolCall
from codemode._core.tools.results import ResultReader, cannot_be_serialised, is_for_loop, is_ready
from codemode._core.tools.tool import Tool, ToolContext, ToolError
from codemode._core.tools.values import Unserialisable

T = TypeVar("T")


class Invocation:
    """The last part of a `Dispatch`. Most calls never change the fields that the class holds."""

    call: ToolCall
    has_started = has_returned = False
    is_approved = False
    """A person's consent outlives the cell's code, so such a call is never withdrawn."""
    _dispatcher: Dispatcher
    _order: ReadWriteLock | None = None
    """It keeps a session's direct calls in the order in which they were made."""
    _tool: Tool | None = None
    _is_withdrawn = False
    _queuing: anyio.CancelScope | None = None
    _reading: anyio.CancelScope | None = None
    _read_seconds = math.inf

    @property
    def is_write(self) -> bool:
        tool = self._tool or self._dispatcher.catalog.find(self.call.name)
        return self.is_approved or not (tool and tool.read_only)

    def withdraw(self) -> None:
        """If the call has to queue for its turn, now or later, it never starts."""
        self._is_withdrawn = True
        if self._queuing:
            self._queuing.cancel()

    def limit_read(self, seconds: float) -> None:
        """Give a call that only reads so much more time to run. Then it is cancelled."""
        self._read_seconds = min(seconds, self._read_seconds)
        if reading := self._reading:
            reading.deadline = min(reading.deadline, anyio.current_time() + seconds)

    def _before_start(self, tool: Tool | None) -> Awaitable[None] | None:
        """For a subclass: the last step before the handler. If it raises, that does not run."""

    def _cut_short(self) -> Outcome:
        return cut_off("cancelled") if self.has_started else NotStarted()

    async def _run_handler(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Any:
        ticket = Ticket(ctx.session_id, current_ticket.get(), ctx.cell_id)
        lock, order = self._dispatcher.lock, self._order
        token = current_ticket.set(ticket)
        try:
            # A handler's direct call skips the line, whose head may be waiting for that handler.
            if order and not lock.is_nested(ticket):
                await self._take_turn(order, ticket, alone=tool.concurrency != "parallel")
            if not lock.try_enter(ticket, alone=(alone := tool.concurrency == "exclusive")):
                await self._take_turn(lock, ticket, alone=alone)
            if not tool._is_async:
                await self._take_turn(self._dispatcher.threads.semaphore(ticket), ticket)
            if last_step := self._before_start(tool):
                await last_step
            self.has_started = True
            work = self._invoke(tool, arguments, ctx, ticket)
            if tool.cancellable and tool.timeout is None:
                return await (self._as_read(work) if tool.read_only else work)
            timeout = tool.timeout if tool.cancellable else None
            with anyio.move_on_after(timeout, shield=not tool.cancellable):
                return await (self._as_read(work) if tool.cancellable else work)
            raise ToolError(f"{tool.name} timed out after {timeout:g} s. It may have taken effect.")
        finally:
            ticket.release()
            current_ticket.reset(token)

    async def _as_read(self, work: Awaitable[T]) -> T:
        """Await it, within what `limit_read` allows if the call only reads."""
        if self.is_write:
            return await work
        with anyio.CancelScope(deadline=anyio.current_time() + self._read_seconds) as self._reading:
            return await work
        raise Stop(self._cut_short())

    async def _invoke(self, tool: Tool, arguments: Any, ctx: ToolContext, ticket: Ticket) -> Any:
        if tool._is_async:
            output = tool.handler(arguments, ctx)
        elif not is_for_loop(output := await self._in_thread(tool, arguments, ctx, ticket)):
            return output
        output = await output if inspect.isawaitable(output) else output
        self.has_returned = True
        try:
            if is_ready(output):
                return tool._as_declared(output)
            return await ResultReader(tool, self._dispatcher.limits.max_value_bytes).read(output)
        except Unserialisable as error:
            raise cannot_be_serialised(tool.name, error) from error

    async def _in_thread(self, tool: Tool, arguments: Any, ctx: ToolContext, ticket: Ticket) -> Any:
        reader = ResultReader(tool, self._dispatcher.limits.max_value_bytes)

        def work() -> Any:
            output = tool.handler(arguments, ctx)
            self.has_returned = not is_for_loop(output)
            return reader.read_in_thread(output)

        try:
            return await self._dispatcher.threads.run(work, ticket)
        finally:
            reader.abandon()

    async def _take_turn(
        self, place: ReadWriteLock | FairSemaphore, ticket: Ticket, **how: bool
    ) -> None:
        if not place.try_enter(ticket, **how):
            await self._wait_for_turn(partial(place.enter, ticket, **how))

    async def _wait_for_turn(self, wait: Callable[[], Awaitable[None]]) -> None:
        """`withdraw` ends the wait, and the call with it."""
        began = time.perf_counter()
        try:
            if self.is_approved:
                await wait()
                return
            if not self._is_withdrawn:
                with anyio.CancelScope() as self._queuing:
                    await wait()
                    await anyio.lowlevel.checkpoint_if_cancelled()
        finally:
            self.call.queued += time.perf_counter() - began
        if self._is_withdrawn:
            raise Stop(self._cut_short())
