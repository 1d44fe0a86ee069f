"""Blocking twins of `Runtime` and `Session`. Each method has its original's parameters."""

import os
import threading
import weakref
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any, Concatenate, Final, ParamSpec, Self, TypeVar

from codemode._core.runtime import Runtime as AsyncRuntime
from codemode._core.session import Session as AsyncSession
from codemode._core.util.loop_thread import LoopThread

P = ParamSpec("P")
T = TypeVar("T")


def _like(
    original: Callable[Concatenate[Any, P], Any],
) -> Callable[[Callable[..., T]], Callable[Concatenate[Any, P], T]]:
    return wraps(original)


def _blocking(
    method: Callable[Concatenate[Any, P], Awaitable[T]],
) -> Callable[Concatenate[Any, P], T]:
    @_like(method)
    def twin(self: "Runtime | Session", *args: Any, **kwargs: Any) -> T:
        own: Callable[..., Awaitable[T]] = getattr(self._async, method.__name__)
        return self._call(own, *args, **kwargs)

    return twin


def _describing(method: Callable[Concatenate[Any, P], T]) -> Callable[Concatenate[Any, P], T]:
    @_like(method)
    def twin(self: "Session", *args: Any, **kwargs: Any) -> T:
        return method(self._started(), *args, **kwargs)

    return twin


class Runtime:
    """The blocking twin of `codemode.Runtime`. Any number of threads may share it."""

    @_like(AsyncRuntime.__init__)
    def __init__(self, *args: Any, **options: Any) -> None:
        self._async = AsyncRuntime(*args, **options)
        self.limits: Final = self._async.limits
        self._loop: LoopThread | None = None
        self._close_loop: Callable[[], object] = lambda: None
        self._locks: dict[int, threading.Lock] = {}
        self._is_closed = False

    @property
    def description(self) -> str:
        return self._async.description

    @property
    def isolation(self) -> frozenset[str]:
        self._start()
        return self._async.isolation

    def declarations(self) -> str:
        return self._async.declarations()

    def supports_parallel(self, name: str) -> bool:
        return self._async.supports_parallel(name)

    @_like(AsyncRuntime.session)
    def session(self, *args: Any, **options: Any) -> "Session":
        return Session(self, self._async.session(*args, **options))

    run = _blocking(AsyncRuntime.run)
    pending = _blocking(AsyncRuntime.pending)
    interrupted = _blocking(AsyncRuntime.interrupted)
    history = _blocking(AsyncRuntime.history)

    def close(self) -> None:
        with self._lock():
            self._is_closed, self._loop = True, None
        self._close_loop()

    def __enter__(self) -> Self:
        self._is_closed = False
        self._start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _lock(self) -> threading.Lock:
        """One for each process: a fork may copy a lock that another thread holds."""
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def _start(self) -> LoopThread:
        with self._lock():
            if self._is_closed:
                raise RuntimeError("This runtime is closed. Use it inside its `with` block.")
            if self._loop is None or self._loop.pid != os.getpid():
                self._close_loop()
                self._loop = LoopThread(self._async)
                self._close_loop = weakref.finalize(self, self._loop.close)
            return self._loop

    def _call(self, method: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
        return self._start().call(partial(method, *args, **kwargs))


class Session:
    """The blocking twin of `codemode.Session`, made by `Runtime.session`."""

    def __init__(self, runtime: Runtime, session: AsyncSession) -> None:
        self._runtime, self._async, self._call = runtime, session, runtime._call
        self.id: Final = session.id
        self.limits: Final = session.limits

    @property
    def description(self) -> str:
        return self._started().description

    tools = _describing(AsyncSession.tools)
    specs = _describing(AsyncSession.specs)
    declarations = _blocking(AsyncSession.declarations)
    respond = _blocking(AsyncSession.respond)
    exec = _blocking(AsyncSession.exec)
    wait = _blocking(AsyncSession.wait)
    resume = _blocking(AsyncSession.resume)
    plan = _blocking(AsyncSession.plan)
    undo = _blocking(AsyncSession.undo)
    pending = _blocking(AsyncSession.pending)
    interrupted = _blocking(AsyncSession.interrupted)
    history = _blocking(AsyncSession.history)
    journal = _blocking(AsyncSession.journal)
    delete = _blocking(AsyncSession.delete)
    call = _blocking(AsyncSession.call)

    def close(self) -> None:
        if not self._runtime._is_closed:
            self._call(self._async.aclose)

    def __enter__(self) -> Self:
        self._call(self._async.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _started(self) -> AsyncSession:
        """Providers must have started to be described. A closed session describes what it had."""
        if not (self._async._link or self._async._is_closed or self._runtime._is_closed):
            self._call(self._async._start)
        return self._async
