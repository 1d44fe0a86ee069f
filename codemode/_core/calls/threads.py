"""Runs blocking functions off the event loop."""

import contextvars
import math
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

import anyio
import anyio.to_thread

from codemode._core.calls.admission import FairSemaphore, Ticket, current_ticket
from codemode._core.util.tasks import Tasks, new_signal, threadsafe_caller

MIN_THREADS = 128
_MAX_SESSIONS = 1024
_STAY_SECONDS = 0.02

_Step: TypeAlias = Callable[[], None]
_Jobs: TypeAlias = SimpleQueue[tuple[_Step, _Step]]


class Threads:
    """They are anyio's, so that a handler can use `from_thread`.

    To borrow one takes six turns of the loop, so each stays a moment in case another job comes.
    """

    def __init__(self, count: int) -> None:
        count = max(count, MIN_THREADS)
        # One for each depth of nesting, or handlers that run cells could take every thread.
        self._semaphores: defaultdict[int, FairSemaphore] = defaultdict(
            lambda: FairSemaphore(count, max_sessions=_MAX_SESSIONS, overdraft=count)
        )
        self._unlimited = anyio.CapacityLimiter(math.inf)
        self._tasks = Tasks()
        self._in_loop: object = None
        self._idle: list[_Jobs] = []  # Of that loop.
        self.running: set[Ticket] = set()
        """Abandoned ones too."""

    def semaphore(self, ticket: Ticket) -> FairSemaphore:
        return self._semaphores[len(ticket.ancestors)]

    async def call(self, session_id: str, function: Callable[[], Any]) -> Any:
        """Wait for a thread, and `run` the function in it."""
        ticket = Ticket(session_id, current_ticket.get())
        try:
            await self.semaphore(ticket).enter(ticket)
            return await self.run(function, ticket)
        finally:
            ticket.release()

    async def run(self, function: Callable[[], Any], ticket: Ticket) -> Any:
        """A cancelled caller abandons the thread, which keeps the ticket until it has returned."""
        outcome: tuple[Any, BaseException | None] = None, RuntimeError("No thread was available.")
        returned, context, in_loop = new_signal(), contextvars.copy_context(), threadsafe_caller()

        def job() -> None:
            nonlocal outcome
            try:
                outcome = context.run(_outside_loop, function), None
            except BaseException as error:
                outcome = None, error

        def finish() -> None:
            if ticket in self.running and not returned.is_set():
                self.running.remove(ticket)
                ticket.release()
                returned.set()

        if in_loop != self._in_loop:
            self._in_loop, self._idle = in_loop, []
        ticket.share()
        self.running.add(ticket)
        try:
            self._idle.pop().put((job, partial(in_loop, finish)))
        except IndexError:
            self._tasks.spawn(partial(self._borrow, job, partial(in_loop, finish), finish))
        await returned.wait()
        value, error = outcome
        if error is not None:
            raise error
        return value

    async def aclose(self) -> None:
        """Stop waiting for abandoned threads. Python cannot end them."""
        await self._tasks.aclose()

    async def _borrow(self, job: _Step, then: _Step, on_failure: _Step) -> None:
        try:
            await anyio.to_thread.run_sync(
                _serve, self._idle, job, then, abandon_on_cancel=True, limiter=self._unlimited
            )
        finally:
            on_failure()


def _serve(idle: list[_Jobs], job: _Step, then: _Step) -> None:
    jobs: _Jobs = SimpleQueue()
    while True:
        job()
        idle.append(jobs)  # First, so that the caller's next job finds it.
        with suppress(RuntimeError):  # The loop has closed.
            then()
        try:
            job, then = jobs.get(timeout=_STAY_SECONDS)
        except Empty:
            with suppress(ValueError):  # Unless it was taken just now.
                idle.remove(jobs)
                return
            job, then = jobs.get()


def _outside_loop(function: Callable[[], Any]) -> Any:
    """The copied context may say that a loop runs here, and then the function could start none."""
    if sniffio := sys.modules.get("sniffio"):
        sniffio.current_async_library_cvar.set(None)
    return function()
