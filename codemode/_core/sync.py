"""Blocking twins of `Runtime` and `Session`, over an event loop in a thread."""

from __future__ import annotations

import asyncio
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from concurrent.futures import Future
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Self, TypeVar, Unpack

from anyio.from_thread import BlockingPortal, BlockingPortalProvider

from codemode._core.sandbox.host.pool import head_start
from codemode._core.storage.pages import PAGE_SIZE

if TYPE_CHECKING:  # So that `run` can start its launcher before these are loaded.
    from codemode._core import runtime as _runtime
    from codemode._core import session as _session
    from codemode._core.calls.approval import Approver
    from codemode._core.catalog.catalog import Allow
    from codemode._core.catalog.ranking import Ranker
    from codemode._core.cells.events import EventChoice, Listener
    from codemode._core.formats.turn import Reply
    from codemode._core.formats.vendors import Format
    from codemode._core.history.record import Record
    from codemode._core.history.store import Filters
    from codemode._core.history.stored import History
    from codemode._core.journal.inbox import InterruptedCell
    from codemode._core.learning.learner import LearnTypes
    from codemode._core.limits import Limits
    from codemode._core.results import CellResult, Plan
    from codemode._core.storage.pages import Page
    from codemode._core.tools.call import Approval, Middleware, ToolCall
    from codemode._core.tools.function import ToolLike
    from codemode._core.tools.provider import Provider
    from codemode._core.tools.tool import ErrorTypes, Tool

_T = TypeVar("_T")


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

    def __init__(self, runtime: _runtime.Runtime) -> None:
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

    async def _serve(self, runtime: _runtime.Runtime, opened: Future[BlockingPortal]) -> None:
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


class Runtime:
    """The blocking twin of `codemode.Runtime`. Any number of threads may share it."""

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        providers: Iterable[Provider] = (),
        limits: Limits | None = None,
        middleware: Iterable[Middleware] = (),
        isolation: _runtime.Isolation = "best",
        approver: Approver | None = None,
        storage: str | None = None,
        exec_name: str = "exec",
        wait_name: str = "wait",
        trace_content: bool = False,
        expose_errors: ErrorTypes = (),
        history: bool | History = False,
        search: Ranker | None = None,
        learn_types: LearnTypes = False,
    ) -> None:
        from codemode._core.runtime import Runtime as AsyncRuntime

        self._async = AsyncRuntime(
            tools,
            providers=providers,
            limits=limits,
            middleware=middleware,
            isolation=isolation,
            approver=approver,
            storage=storage,
            exec_name=exec_name,
            wait_name=wait_name,
            trace_content=trace_content,
            expose_errors=expose_errors,
            history=history,
            search=search,
            learn_types=learn_types,
        )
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

    def session(
        self,
        id: str | None = None,
        *,
        deps: Any = None,
        allow: Allow | None = None,
        providers: Iterable[Provider] = (),
        limits: Limits | None = None,
        on_event: Listener | None = None,
        events: EventChoice = "basic",
        seed: int | None = None,
        virtual_clock: datetime | None = None,
        keep_variables: bool = False,
        share_types: str | None = None,
    ) -> Session:
        session = self._async.session(
            id,
            deps=deps,
            allow=allow,
            providers=providers,
            limits=limits,
            on_event=on_event,
            events=events,
            seed=seed,
            virtual_clock=virtual_clock,
            keep_variables=keep_variables,
            share_types=share_types,
        )
        return Session(self, session)

    def run(self, source: str, *, deps: Any = None) -> CellResult:
        return self._call(self._async.run, source, deps=deps)

    def pending(
        self,
        *,
        session_prefix: str = "",
        tool: str | None = None,
        after: str | None = None,
        limit: int = PAGE_SIZE,
    ) -> Page[Approval]:
        return self._call(
            self._async.pending, session_prefix=session_prefix, tool=tool, after=after, limit=limit
        )

    def interrupted(
        self, *, after: str | None = None, limit: int = PAGE_SIZE
    ) -> Page[InterruptedCell]:
        return self._call(self._async.interrupted, after=after, limit=limit)

    def history(self, **filters: Unpack[Filters]) -> Page[Record]:
        return self._call(self._async.history, **filters)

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

    def _call(self, method: Callable[..., Awaitable[_T]], *args: Any, **kwargs: Any) -> _T:
        return self._start().call(partial(method, *args, **kwargs))


class Session:
    """The blocking twin of `codemode.Session`, made by `Runtime.session`."""

    def __init__(self, runtime: Runtime, session: _session.Session) -> None:
        self._runtime = runtime
        self._async = session
        self.id: Final = session.id
        self.limits: Final = session.limits

    @property
    def description(self) -> str:
        self._start_providers()
        return self._async.description

    def tools(self, *, deferred: bool = True) -> dict[str, Tool]:
        self._start_providers()
        return self._async.tools(deferred=deferred)

    def declarations(self) -> str:
        return self._runtime._call(self._async.declarations)

    def specs(
        self, format: Format, *, direct: Iterable[str] = (), freeform: bool = True
    ) -> list[Any]:
        self._start_providers()
        return self._async.specs(format, direct=direct, freeform=freeform)

    def respond(
        self,
        format: Format,
        output: Any,
        *,
        results: Mapping[str, CellResult | ToolCall] | None = None,
    ) -> Reply:
        return self._runtime._call(self._async.respond, format, output, results=results)

    def exec(self, source: str, *, call_id: str | None = None) -> CellResult:
        return self._runtime._call(self._async.exec, source, call_id=call_id)

    def wait(
        self,
        cell_id: str,
        *,
        yield_seconds: float | None = None,
        at_least: float = 0,
        max_output_tokens: int | None = None,
        terminate: bool = False,
    ) -> CellResult:
        return self._runtime._call(
            self._async.wait,
            cell_id,
            yield_seconds=yield_seconds,
            at_least=at_least,
            max_output_tokens=max_output_tokens,
            terminate=terminate,
        )

    def resume(
        self,
        cell_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        edit: Mapping[str, Any] | None = None,
        grant: Iterable[str] = (),
        settle: Mapping[str, Any] | None = None,
        retry: Iterable[str] = (),
        by: str | None = None,
    ) -> CellResult:
        return self._runtime._call(
            self._async.resume,
            cell_id,
            approve=approve,
            deny=deny,
            edit=edit,
            grant=grant,
            settle=settle,
            retry=retry,
            by=by,
        )

    def plan(self, cell_id: str) -> Plan:
        return self._runtime._call(self._async.plan, cell_id)

    def undo(self, cell_id: str, *, by: str | None = None, retry: Iterable[str] = ()) -> CellResult:
        return self._runtime._call(self._async.undo, cell_id, by=by, retry=retry)

    def pending(self) -> list[Approval]:
        return self._runtime._call(self._async.pending)

    def interrupted(self) -> list[str]:
        return self._runtime._call(self._async.interrupted)

    def history(self, **filters: Unpack[Filters]) -> Page[Record]:
        return self._runtime._call(self._async.history, **filters)

    def journal(self, cell_id: str) -> str:
        return self._runtime._call(self._async.journal, cell_id)

    def delete(self) -> None:
        self._runtime._call(self._async.delete)

    def call(self, name: str, input: Any = None, *, call_id: str | None = None) -> ToolCall:
        return self._runtime._call(self._async.call, name, input, call_id=call_id)

    def close(self) -> None:
        if not self._runtime._is_closed:
            self._runtime._call(self._async.aclose)

    def __enter__(self) -> Self:
        self._runtime._call(self._async.__aenter__)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_providers(self) -> None:
        """They must have started to be described. A closed session describes what it had."""
        if not (self._async._link or self._async._is_closed or self._runtime._is_closed):
            self._runtime._call(self._async._start)


def run(
    source: str,
    tools: Iterable[ToolLike] = (),
    *,
    deps: Any = None,
    providers: Iterable[Provider] = (),
    limits: Limits | None = None,
    middleware: Iterable[Middleware] = (),
    isolation: _runtime.Isolation = "best",
    approver: Approver | None = None,
) -> CellResult:
    """Run one cell to its end. It starts a launcher each time, so keep a `Runtime` for many."""
    with (
        head_start(fork=isolation != "spawn"),
        Runtime(
            tools,
            providers=providers,
            limits=limits,
            middleware=middleware,
            isolation=isolation,
            approver=approver,
        ) as runtime,
    ):
        return runtime.run(source, deps=deps)
