"""An event loop in a thread, for code that has none or cannot await on it."""

import asyncio
import os
import sys
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeAlias, TypeVar

from anyio.from_thread import BlockingPortal, BlockingPortalProvider

_T = TypeVar("_T")
_Opened: TypeAlias = AbstractAsyncContextManager[Any]

_gevent_loop = BlockingPortalProvider()


def _run_on_a_loop(main: Callable[[], Coroutine[Any, Any, None]]) -> None:
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        # All of gevent's threads are one to asyncio, so open runtimes must share one loop.
        with _gevent_loop as portal:
            portal.call(main)
    else:
        asyncio.run(main())


class LoopThread:
    """An event loop in a thread, with the async runtime open on it."""

    def __init__(self, runtime: _Opened) -> None:
        self.pid = os.getpid()
        self._stop: Future[None] = Future()  # Any thread may set it, even the loop's own.
        opened: Future[BlockingPortal] = Future()
        # Not `start_blocking_portal`: a forked child would run its clean-up on exit, and fail.
        self._thread = threading.Thread(
            target=partial(_run_on_a_loop, partial(self._serve, runtime, opened)),
            name="codemode",
            daemon=True,
        )
        self._loop_thread = self._thread
        self._thread.start()
        try:
            self._portal = opened.result()
        except BaseException:
            self.close()
            raise

    async def _serve(self, runtime: _Opened, opened: Future[BlockingPortal]) -> None:
        self._loop_thread = threading.current_thread()
        async with BlockingPortal() as portal:
            try:
                async with runtime:
                    opened.set_result(portal)
                    await asyncio.wrap_future(self._stop)
            except BaseException as error:
                if opened.done():
                    raise
                opened.set_exception(error)

    def call(self, work: Callable[[], Awaitable[_T]]) -> _T:
        if threading.current_thread() is self._loop_thread:
            raise RuntimeError(
                "An async handler or on_event cannot block on the runtime that runs it. "
                "Make the handler a plain function, or use another thread."
            )
        unwound = threading.Event()

        async def watched() -> _T:
            try:
                return await work()
            finally:
                unwound.set()

        future: Future[_T] = self._portal.start_task_soon(watched)
        try:
            return future.result()
        except KeyboardInterrupt:
            if future.cancel():
                unwound.wait()
            raise

    def close(self) -> None:
        if self.pid != os.getpid():
            _inherited.append(self)
            return
        self._stop.set_result(None)
        # The collector runs in any thread.
        if threading.current_thread() not in (self._thread, self._loop_thread):
            self._thread.join()


# Loops whose threads stayed behind in a parent process. Collecting one would unwind its tasks.
_inherited: list[LoopThread] = []
