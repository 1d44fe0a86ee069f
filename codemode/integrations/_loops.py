"""Lets blocking callers and event loops share one runtime, which lives on a single loop."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from typing import TypeVar

from codemode import Runtime
from codemode._core.interface import LoopThread

T = TypeVar("T")

_BUSY_SECONDS = 10


class RuntimeLoop:
    """The loop of the runtime's first caller. For a blocking caller, it is a thread of our own."""

    def __init__(self, runtime: Runtime, on_start: Callable[[], None]) -> None:
        self._runtime, self._on_start = runtime, on_start
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop_thread: Callable[[], object] | None = None
        self._choosing = threading.Lock()
        self._pid, self._is_closed = os.getpid(), False

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        return await run_on(self.choose(asyncio.get_running_loop()), work)

    def block_on(self, work: Callable[[], Awaitable[T]]) -> T:
        loop, responded = self.choose(None), threading.Event()
        loop.call_soon_threadsafe(responded.set)
        if not self._stop_thread and not responded.wait(_BUSY_SECONDS):
            raise RuntimeError(
                "This CodeMode runs on an event loop that is blocked, perhaps by this very call. "
                "Use ainvoke there, or open the CodeMode with a plain `with`."
            )
        future = asyncio.run_coroutine_threadsafe(run_on(loop, work), loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the cell must not run on.

    def choose(self, caller: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop:
        with self._choosing:
            if self._is_closed:
                raise RuntimeError("This CodeMode is closed. Use it inside its `with` block.")
            # In a forked child, the parent's loop only seems to be running.
            if self._loop is None or not self._loop.is_running() or self._pid != os.getpid():
                self._loop, self._pid = caller or self._start_thread(), os.getpid()
            return self._loop

    async def aclose(self, first: Callable[[], Awaitable[None]]) -> None:
        """Await `first` on the loop, and close the runtime."""
        if self._is_closed:
            return
        try:
            await self.run(first)
        finally:
            if self._stop_thread:  # The task that opened the runtime closes it.
                await asyncio.to_thread(self._stop_thread)
            else:
                await self.run(self._runtime.aclose)
            self._is_closed = True

    def close(self, first: Callable[[], Awaitable[None]]) -> None:
        """The blocking form of `aclose`."""
        if self._is_closed:
            return
        if self._stop_thread:
            self.block_on(first)
            self._stop_thread()
            self._is_closed = True
        elif self._loop and self._loop.is_running():
            self.block_on(lambda: self.aclose(first))
        else:
            asyncio.run(self.aclose(first))

    def _start_thread(self) -> asyncio.AbstractEventLoop:
        async def running_loop() -> asyncio.AbstractEventLoop:
            return asyncio.get_running_loop()

        thread = LoopThread(self._runtime)
        self._stop_thread = weakref.finalize(self, thread.close)
        self._on_start()
        return thread.call(running_loop)


async def run_on(loop: asyncio.AbstractEventLoop, work: Callable[[], Awaitable[T]]) -> T:
    """Await `work` on that loop, or on this one if that has stopped."""
    if loop is asyncio.get_running_loop() or not loop.is_running():
        return await work()
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run_on(loop, work), loop))
