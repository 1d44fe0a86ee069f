"""What the `run_cell` and `arun_cell` fixtures do."""

import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC, datetime
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from codemode._util.extras import needs_extra
from codemode.cells.result import CellResult
from codemode.dispatch.approval import Approver
from codemode.limits import Limits, overlay
from codemode.testing.history import History
from codemode.testing.launchers import BorrowingRuntime, Launchers
from codemode.tools.call import Middleware
from codemode.tools.function import ToolLike
from codemode.tools.provider import Provider

with needs_extra("testing"):
    import pytest

_DEFAULT_START = datetime(2026, 1, 1, tzinfo=UTC)
_DEFAULT_LIMITS = Limits(wall_seconds=30)  # A cell that hangs should not stall the suite.
_NEVER_YIELD = Limits(yield_seconds=None)


class CellRunner:
    def __init__(self) -> None:
        self.history = History()
        self._launchers = Launchers()
        self._portals: dict[int, BlockingPortal] = {}  # By process: a fork copies no thread.
        self._lock = threading.Lock()
        self._cleanup = ExitStack()

    async def arun(
        self,
        source: str,
        tools: Iterable[ToolLike] = (),
        *,
        deps: Any = None,
        providers: Iterable[Provider] = (),
        limits: Limits | None = None,
        middleware: Iterable[Middleware] = (),
        approver: Approver | None = None,
        seed: int | None = None,
        virtual_clock: datetime | bool | None = None,
    ) -> CellResult:
        """Run one cell to its end, in a runtime of its own."""
        __tracebackhide__ = True
        if not isinstance(source, str):
            raise TypeError(f"A cell's source is a string, not {type(source).__name__}.")
        if isinstance(virtual_clock, bool):
            virtual_clock = _DEFAULT_START if virtual_clock else None
        limits = overlay(overlay(_DEFAULT_LIMITS, limits), _NEVER_YIELD)
        runtime = BorrowingRuntime(
            self._launchers,
            tools,
            providers=providers,
            limits=limits,
            middleware=middleware,
            approver=approver,
        )
        run = self.history.begin(source)
        session = runtime.session(
            deps=deps, on_event=run.hear, seed=seed, virtual_clock=virtual_clock
        )
        async with runtime, session:
            run.result = await session.exec(source)
        for call in run.result.calls:
            # To the cell these were panics, which it may have caught.
            if isinstance(call.exception, AssertionError | pytest.fail.Exception):
                raise call.exception
        return run.result

    def run(self, source: str, tools: Iterable[ToolLike] = (), **options: Any) -> CellResult:
        """`arun`, on an asyncio loop in another thread. Every call has the same loop."""
        __tracebackhide__ = True

        async def attempt() -> CellResult | BaseException:
            try:
                return await self.arun(source, tools, **options)
            except pytest.fail.Exception as failure:  # Not an Exception: it would stop the portal.
                return failure

        future = self._portal().start_task_soon(attempt)
        try:
            outcome = future.result()
        finally:
            future.cancel()  # After Ctrl-C or a test's time-out, the cell must not run on.
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def close(self) -> None:
        self._cleanup.close()  # First, since a cell that is still unwinding holds a launcher.
        with start_blocking_portal() as portal:
            portal.call(self._launchers.aclose)

    def _portal(self) -> BlockingPortal:
        with self._lock:
            if (pid := os.getpid()) not in self._portals:
                self._portals[pid] = self._cleanup.enter_context(start_blocking_portal())
            return self._portals[pid]
