"""Runs sync handlers off the event loop."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import anyio
import anyio.to_thread

from codemode._util.tasks import Tasks
from codemode.dispatch.lock import ReadWriteLock, Ticket

MIN_THREADS = 128


class Threads:
    def __init__(self, count: int) -> None:
        # One gate for each depth of nesting, or handlers that run cells could take every thread.
        self._gates: defaultdict[int, ReadWriteLock] = defaultdict(
            lambda: ReadWriteLock(max(count, MIN_THREADS))
        )
        self._unlimited = anyio.CapacityLimiter(math.inf)
        self._tasks = Tasks()

    def gate(self, ticket: Ticket) -> ReadWriteLock:
        return self._gates[len(ticket.ancestors)]

    async def run(self, function: Callable[[], Any], then: Callable[[], None]) -> Any:
        """A cancelled caller abandons the thread. `then` still runs only once it has returned."""
        outcome: tuple[Any, BaseException | None] = None, RuntimeError("No thread was available.")
        returned = anyio.Event()

        def capture() -> tuple[Any, BaseException | None]:
            try:
                return function(), None
            except BaseException as error:
                return None, error

        async def watch() -> None:
            nonlocal outcome
            try:
                outcome = await anyio.to_thread.run_sync(
                    capture, abandon_on_cancel=True, limiter=self._unlimited
                )
            finally:
                then()
                returned.set()

        self._tasks.spawn(watch)
        await returned.wait()
        value, error = outcome
        if error is not None:
            raise error
        return value

    async def aclose(self) -> None:
        """Stop waiting for abandoned threads. Python cannot end them."""
        await self._tasks.aclose()
