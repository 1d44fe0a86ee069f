"""Background tasks that an object owns, on asyncio or trio.

A task group must be closed by the task that opened it, but a yielded cell outlives the task that
began it. These tasks are tied to an owner instead, which cancels and joins them from anywhere.
"""

import asyncio
import contextvars
import logging
import math
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine, Generator
from types import coroutine
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel

Work: TypeAlias = Callable[[], Awaitable[object]]
Signal: TypeAlias = asyncio.Event | anyio.Event

log = logging.getLogger("codemode")

_enclosing = contextvars.ContextVar[tuple[anyio.CancelScope, ...]]("codemode_tasks", default=())


class Tasks:
    def __init__(self) -> None:
        # asyncio holds tasks weakly, so the values keep them alive.
        self._running: dict[anyio.CancelScope, object] = {}
        self._emptied: anyio.Event | None = None

    def __len__(self) -> int:
        return len(self._running)

    @property
    def enclose_caller(self) -> bool:
        """Whether the caller is one of these tasks, or was started by one. Then it cannot join."""
        return any(scope in self._running for scope in _enclosing.get())

    def spawn(self, work: Work) -> anyio.CancelScope:
        """Start `work` with a copy of the caller's context. The scope cancels it alone."""
        scope = anyio.CancelScope()
        context = contextvars.copy_context()
        if loop := asyncio._get_running_loop():
            steps = self._surely_run(work, scope)
            steps.send(None)
            self._running[scope] = asyncio.Task(steps, loop=loop, context=context)
        else:
            from trio.lowlevel import spawn_system_task

            self._running[scope] = spawn_system_task(self._run, work, scope, context=context)
        return scope

    def cancel(self) -> None:
        for scope in list(self._running):
            scope.cancel()

    async def join(self) -> None:
        while self._running:
            self._emptied = self._emptied or anyio.Event()
            await self._emptied.wait()

    async def aclose(self) -> None:
        """Cancel every task and wait for it, even if the caller is cancelled."""
        if self._running:
            self.cancel()
            with anyio.CancelScope(shield=True):
                await self.join()

    async def _surely_run(self, work: Work, scope: anyio.CancelScope) -> None:
        """A task that is cancelled before its first step would skip all its clean-up."""
        try:
            await asyncio.sleep(0)  # `spawn` has taken it this far.
        except asyncio.CancelledError:
            if task := asyncio.current_task():
                task.cancel()
        await self._run(work, scope)

    async def _run(self, work: Work, scope: anyio.CancelScope) -> None:
        _enclosing.set((*_enclosing.get(), scope))
        try:
            with scope:
                await work()
        except Exception:
            log.exception("A background task failed")
        finally:
            del self._running[scope]
            if self._emptied and not self._running:
                self._emptied.set()
                self._emptied = None


class LoopOwner:
    """Which event loop uses an object. Loops may take turns, but not share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: Any = None
        self._pid, self._thread = os.getpid(), threading.current_thread()

    def claim(self, *, is_busy: bool) -> bool:
        """`is_busy` says whether the object has tasks, which a stopped loop may yet run."""
        loop = asyncio._get_running_loop() or anyio.lowlevel.current_token().native_token
        if self._pid != os.getpid():  # The parent's loop and threads are not here.
            self._lock, self._loop, self._pid = threading.Lock(), None, os.getpid()
        if loop is self._loop:
            return True
        with self._lock:
            thread = threading.current_thread()
            if self._loop and thread is not self._thread and self._is_in_use(is_busy):
                return False
            self._loop, self._thread = loop, thread
            return True

    def _is_in_use(self, is_busy: bool) -> bool:
        if isinstance(self._loop, asyncio.AbstractEventLoop):
            return self._loop.is_running() or (is_busy and not self._loop.is_closed())
        try:
            self._loop.run_sync_soon(lambda: None)
        except RuntimeError:  # trio's run has finished.
            return False
        return True


def current_task() -> anyio.CancelScope:
    """The scope of the caller's task, which `Tasks.spawn` must have started."""
    return _enclosing.get()[-1]


def runs_inside(task: anyio.CancelScope | None) -> bool:
    """Whether the caller is the task that `spawn` gave this scope for, or was started by it."""
    return task in _enclosing.get()


def asyncio_task() -> "asyncio.Task[Any] | None":
    """The caller's task. `None` on trio, where nothing can cancel a task past its scopes."""
    loop = asyncio._get_running_loop()
    return asyncio.current_task(loop) if loop else None


def new_signal() -> Signal:
    """An `anyio.Event` for a hot path. It is a fifth of the cost on asyncio."""
    return asyncio.Event() if asyncio._get_running_loop() else anyio.Event()


def outside_task(callback: Callable[[], None]) -> None:
    """Run a callback of asyncio's that uses anyio. That asks sniffio, which looks for a task."""
    if not (sniffio := sys.modules.get("sniffio")):
        return callback()
    before, sniffio.thread_local.name = sniffio.thread_local.name, "asyncio"
    try:
        return callback()
    finally:
        sniffio.thread_local.name = before


def call_soon(callback: Callable[[], None]) -> None:
    """Call it once the loop has turned."""
    if loop := asyncio._get_running_loop():
        loop.call_soon(outside_task, callback)
    else:
        threadsafe_caller()(callback)


def threadsafe_caller() -> Callable[[Callable[[], None]], Any]:
    """Give a function with which any thread can have this loop call something.

    AnyIO's own way waits for the loop, which may be blocked, or stopped for good.
    """
    if loop := asyncio._get_running_loop():
        return loop.call_soon_threadsafe
    from trio.lowlevel import current_trio_token

    return current_trio_token().run_sync_soon


def call_later(seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
    """Give the function that cancels it. If the loop ends first, it is never called."""
    if loop := asyncio._get_running_loop():
        return loop.call_later(seconds, outside_task, callback).cancel

    async def wait() -> None:
        await anyio.sleep(seconds)
        callback()

    return Tasks().spawn(wait).cancel


def is_only(kind: type[BaseException], error: BaseException) -> bool:
    """A task group wraps what passes through it."""
    if isinstance(error, BaseExceptionGroup):
        return error.split(kind)[1] is None
    return isinstance(error, kind)


def unwrapped(error: BaseException) -> BaseException:
    """The first error inside any task groups that it has passed through."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def is_cancellation(error: BaseException) -> bool:
    """Tell our own cancellation from a stray `CancelledError` in someone else's code."""
    return is_only(anyio.get_cancelled_exc_class(), error) and (
        anyio.current_effective_deadline() == -math.inf or _loop_is_ending()
    )


def _loop_is_ending() -> bool:
    """`asyncio.run` ends by cancelling every task directly, past their scopes."""
    loop = asyncio._get_running_loop()
    return loop is not None and all(task.cancelling() for task in asyncio.all_tasks(loop))


@coroutine
def in_context(
    work: Coroutine[Any, Any, None], *, before_wait: Callable[[], None]
) -> Generator[Any, Any, None]:
    """Await `work` in a context of its own, so that one call's variables never reach the next."""
    context = contextvars.copy_context()
    step: Callable[[Any], Any] = work.send
    received = None
    while True:
        try:
            request = context.run(step, received)
        except StopIteration:
            return
        before_wait()
        try:
            step, received = work.send, (yield request)
        except BaseException as error:
            step, received = work.throw, error
