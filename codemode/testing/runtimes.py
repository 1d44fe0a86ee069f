"""The runtimes of the `cell_runtime` and `acell_runtime` fixtures."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Generator, Iterable
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, Self

import anyio
import anyio.to_thread
from anyio.from_thread import start_blocking_portal

from codemode import (
    CellResult,
    Limits,
    Session,
    StorageError,
    ToolCall,
    ToolContext,
    ToolLike,
    sync,
)
from codemode._core.interface import Host
from codemode._core.limits import overlay
from codemode._core.tools.call import Next, Transparent
from codemode._core.util.extras import needs_extra
from codemode._core.util.tasks import Tasks, threadsafe_caller
from codemode.testing.launchers import BorrowingRuntime, Launchers
from codemode.testing.places import is_users
from codemode.testing.printout import Printout

with needs_extra("testing"):
    import pytest

_DEFAULT_LIMITS = Limits(wall_seconds=30)  # A cell that hangs should not stall the suite.
_REQUESTS = ("exec", "wait", "resume", "undo", "call", "respond")
_requested = ContextVar[object]("codemode_test_runtime", default=None)


class CellRuntime(BorrowingRuntime):
    """A `Runtime` for one test. A failed assertion in a handler fails that test."""

    def __init__(
        self, launchers: Launchers, printout: Printout, tools: Iterable[ToolLike], /, **options: Any
    ) -> None:
        watch = Transparent(self._watch)
        # Innermost too, since the test's own middleware may catch what a handler raises.
        options["middleware"] = watch, *options.get("middleware", ()), watch
        options["limits"] = overlay(_DEFAULT_LIMITS, options.get("limits"))
        super().__init__(launchers, tools, **options)
        self._printout = printout
        self._calls: dict[str, ToolCall] = {}
        self._failures: dict[BaseException, bool] = {}
        """Each with whether a request has raised it."""
        self._begin_dying: Callable[[], object] | None = None
        self._dying = Tasks()
        self._has_crashed = False
        self.backend = "asyncio"
        self._is_gone = threading.Event()
        self.run = self._watched(self.run)  # type: ignore[method-assign]

    @property
    def calls(self) -> list[ToolCall]:
        """The calls of all its sessions, in order of start. One that paused is listed once."""
        return list(self._calls.values())

    def session(self, id: str | None = None, **options: Any) -> Session:
        session = super().session(id, **options)
        for name in _REQUESTS:
            if request := getattr(session, name, None):
                setattr(session, name, self._watched(request))
        return session

    def crash(self) -> Awaitable[None]:
        """Stop as if the process had died: storage hears nothing more. A handler may call it.

        Once this is awaited, another runtime on the same storage finds the cells interrupted.
        """
        if not self._has_crashed:
            self._has_crashed = True
            Host(self).storage._run = _refuse  # type: ignore[method-assign]
            (self._begin_dying or self._is_gone.set)()
        return _Awaitable(self._gone)

    def swallowed_failure(self) -> BaseException | None:
        """A handler's failure that never came to the test, as when an agent has caught it."""
        for failure, was_raised in self._failures.items():
            catcher = failure.__traceback__
            if not (was_raised and catcher and is_users(catcher.tb_frame.f_code.co_filename)):
                return failure
        return None

    async def aclose(self) -> None:
        if self._has_crashed:
            await self._gone()
            with anyio.CancelScope(shield=True):
                await self._dying.join()
        else:
            self._begin_dying = None
            await self._dying.aclose()
            await super().aclose()

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def _start(self) -> Any:
        if self._has_crashed:
            raise RuntimeError("This runtime has crashed. Ask the fixture for another.")
        if not self._dying and not self._is_closed:
            crashed = anyio.Event()
            self._begin_dying = partial(threadsafe_caller(), crashed.set)
            self._dying.spawn(partial(self._die, crashed))
        self.backend = "asyncio" if asyncio._get_running_loop() else "trio"
        return await super()._start()

    async def _die(self, crashed: anyio.Event) -> None:
        await crashed.wait()
        storage = Host(self).storage
        release, storage.aclose = storage.aclose, self._gone  # type: ignore[method-assign]
        self._dying.spawn(super().aclose)
        try:
            await release()  # Without waiting for handlers, which a real crash would not do.
        finally:
            self._is_gone.set()

    async def _gone(self) -> None:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._is_gone.wait)

    async def _watch(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
        known = self._calls.get(ctx.call_id)
        if not known or known.status != "running":  # Middleware may hand on a copy.
            self._calls[ctx.call_id] = call
        try:
            return await next()
        except AssertionError as failure:
            self._failures.setdefault(failure, False)
            raise
        except pytest.fail.Exception as failure:
            # What `pytest.fail` raises is no `Exception`, and would stop a blocking runtime's loop.
            self._failures[plain := AssertionError(failure.msg)] = False
            raise plain from failure

    def _watched(self, request: Callable[..., Any]) -> Callable[..., Any]:
        """Have a request add to the printout, and raise what failed in a handler meanwhile."""

        @wraps(request)
        async def watched(*args: Any, **options: Any) -> Any:
            __tracebackhide__ = True
            subject = args[0] if args else options.get("source", options.get("cell_id"))
            run = None
            if request.__name__ in ("exec", "run"):
                run = self._printout.begin(str(subject))
            elif request.__name__ in ("wait", "resume", "undo"):
                run = self._printout.begin(self._printout.source_of(subject))
            is_outermost, token = _requested.get() is not self, _requested.set(self)
            earlier = len(self._calls)
            try:
                result = await request(*args, **options)
            except BaseException:
                if run:
                    run.calls = self.calls[earlier:]
                raise
            finally:
                _requested.reset(token)
                if self._has_crashed:
                    await self._gone()
            if run and isinstance(result, CellResult):
                run.result = result
            for failure, was_raised in self._failures.items():
                if is_outermost and not was_raised:
                    self._failures = dict.fromkeys(self._failures, True)
                    raise failure
            return result

        return watched


class BlockingCellRuntime(sync.Runtime):
    """The blocking twin of `CellRuntime`."""

    def __init__(self, runtime: CellRuntime) -> None:
        super().__init__(limits=runtime.limits)
        self._async = self._watched = runtime

    @property
    def calls(self) -> list[ToolCall]:
        return self._watched.calls

    def crash(self) -> None:
        self._watched.crash()
        # An async handler must not block its loop. The request that it serves will wait.
        if not (self._loop and threading.current_thread() is self._loop._loop_thread):
            self._watched._is_gone.wait()


class _Awaitable:
    """Unlike a coroutine, it need not be awaited."""

    def __init__(self, work: Callable[[], Awaitable[None]]) -> None:
        self._work = work

    def __await__(self) -> Generator[Any, None, None]:
        return self._work().__await__()


async def _refuse(*args: object, **options: object) -> Any:
    raise StorageError("The test has crashed this runtime.")


class Runtimes:
    """Those of one test. They share a database, so that each is a restart of the one before."""

    def __init__(self, launchers: Launchers, printout: Printout, storage: str) -> None:
        self._launchers, self._printout, self._storage = launchers, printout, storage
        self._made: list[CellRuntime] = []
        self._blocking: list[BlockingCellRuntime] = []

    def make(self, tools: Iterable[ToolLike] = (), **options: Any) -> CellRuntime:
        options.setdefault("storage", self._storage)
        self._made.append(CellRuntime(self._launchers, self._printout, tools, **options))
        return self._made[-1]

    def make_blocking(self, tools: Iterable[ToolLike] = (), **options: Any) -> BlockingCellRuntime:
        self._blocking.append(BlockingCellRuntime(self.make(tools, **options)))
        return self._blocking[-1].__enter__()

    def swallowed_failure(self) -> BaseException | None:
        return next(filter(None, (runtime.swallowed_failure() for runtime in self._made)), None)

    def close(self) -> None:
        for blocking in self._blocking:
            blocking.close()
        for runtime in self._made:
            if not runtime._is_closed:
                with start_blocking_portal(runtime.backend) as portal:
                    portal.call(runtime.aclose)
