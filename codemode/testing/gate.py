"""Holds the calls of a fake tool, so that a test can order events with no sleeps."""

import threading
from collections.abc import Callable
from functools import partial

import anyio

from codemode._core.util.tasks import threadsafe_caller


class Gate:
    """Calls wait at it until `open`. It works across threads and event loops.

    Args:
        timeout: Seconds after which any wait on it fails the test, which would otherwise hang.
    """

    def __init__(self, *, timeout: float = 10.0) -> None:
        if not 0 < timeout <= threading.TIMEOUT_MAX:
            raise ValueError(f"A gate's timeout is a positive number of seconds, not {timeout!r}.")
        self._timeout = timeout
        self._is_open = False
        self._arrivals = 0
        self._changed = threading.Condition()
        self._wakers: set[Callable[[], object]] = set()

    def open(self) -> None:
        """Let the waiting calls go on, and all later ones."""
        with self._changed:
            self._is_open = True
            self._announce()

    async def reached(self, calls: int = 1) -> None:
        """Wait until this many calls have come to the gate, in all."""
        if not await self._until(lambda: self._arrivals >= calls):
            raise self._too_few(calls)

    def reached_sync(self, calls: int = 1) -> None:
        """`reached`, for a test that runs its cell in another thread."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._arrivals >= calls, self._timeout):
                raise self._too_few(calls)

    async def _hold(self, name: str) -> None:
        with self._changed:
            self._arrivals += 1
            self._announce()
        if not await self._until(lambda: self._is_open):
            raise AssertionError(
                f"A call to {name} waited {self._timeout:g} s at its gate. Call gate.open()."
            )

    async def _until(self, is_met: Callable[[], bool]) -> bool:
        with anyio.move_on_after(self._timeout):
            while True:
                woken = anyio.Event()
                waker = partial(threadsafe_caller(), woken.set)
                with self._changed:
                    if is_met():
                        return True
                    self._wakers.add(waker)
                try:
                    await woken.wait()
                finally:
                    with self._changed:
                        self._wakers.discard(waker)
        return False

    def _announce(self) -> None:
        self._changed.notify_all()
        while self._wakers:
            self._wakers.pop()()

    def _too_few(self, calls: int) -> AssertionError:
        return AssertionError(
            f"{self._arrivals} of {calls} calls reached the gate in {self._timeout:g} s. "
            "Check that the cell is running, and that its arguments are valid."
        )
