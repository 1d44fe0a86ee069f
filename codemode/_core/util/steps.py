"""Long work that takes turns with the event loop.

A thread alone is not enough: while it computes, the loop waits for the GIL after every system call.
So the work calls `step` often, and after each slice of time it waits until the loop has turned.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import TypeVar

import anyio
import anyio.from_thread
import anyio.to_thread

T = TypeVar("T")

LARGE_BYTES = 1 << 18
"""Work on more than this is taken off the event loop."""

_SLICE_SECONDS = 0.003
_ITEMS_IN_A_STEP = 256


class _Abandoned(BaseException):
    """Nobody waits for the result any more."""


class _Work(threading.local):
    slice_end: float | None = None
    is_abandoned: Callable[[], bool]


_work = _Work()


async def offload(work: Callable[[], T], size: float) -> T:
    """Do work that is linear in `size` bytes: at once if that is little, and otherwise in steps."""
    return work() if size < LARGE_BYTES else await in_steps(work)


async def in_steps(function: Callable[[], T]) -> T:
    """Run `function` in a thread. If the caller is cancelled, it stops at its next step."""
    abandoned = threading.Event()
    try:
        return await anyio.to_thread.run_sync(
            run_in_steps,
            function,
            abandoned.is_set,
            abandon_on_cancel=True,
            limiter=anyio.CapacityLimiter(1),  # The application may have used up the default one.
        )
    finally:
        abandoned.set()


def run_in_steps(function: Callable[[], T], is_abandoned: Callable[[], bool] = bool) -> T:
    """Like `in_steps`, for code that already has one of anyio's threads."""
    if _work.slice_end:
        return function()
    _work.slice_end, _work.is_abandoned = time.perf_counter() + _SLICE_SECONDS, is_abandoned
    try:
        return function()
    finally:
        _work.slice_end = None


def step() -> None:
    """Give way to the loop if it is time to. Outside `in_steps`, it does nothing."""
    if (end := _work.slice_end) and time.perf_counter() > end:
        if _work.is_abandoned():
            raise _Abandoned
        with suppress(RuntimeError):  # There is no loop to give way to.
            anyio.from_thread.run_sync(bool)
        _work.slice_end = time.perf_counter() + _SLICE_SECONDS


def stepwise(items: Collection[T]) -> Iterable[T]:
    """The same items, with steps between them."""
    step()
    return items if len(items) <= _ITEMS_IN_A_STEP else _with_steps(items)


def _with_steps(items: Iterable[T]) -> Iterator[T]:
    for position, item in enumerate(items):
        if not position % _ITEMS_IN_A_STEP:
            step()
        yield item
