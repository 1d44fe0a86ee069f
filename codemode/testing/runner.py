"""What the `run_cell` and `arun_cell` fixtures do."""

import os
import threading
from collections.abc import Iterable
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import partial
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from codemode import Approver, CellResult, Limits, Middleware, Provider, ToolLike
from codemode.testing.launchers import Launchers
from codemode.testing.printout import Printout
from codemode.testing.runtimes import CellRuntime

_DEFAULT_START = datetime(2026, 1, 1, tzinfo=UTC)
_NEVER_YIELD = Limits(yield_seconds=None)


class CellRunner:
    def __init__(self) -> None:
        self.printout = Printout()
        self.launchers = Launchers()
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
        runtime = CellRuntime(
            self.launchers,
            self.printout,
            tools,
            providers=providers,
            limits=limits,
            middleware=middleware,
            approver=approver,
        )
        options = {"deps": deps, "seed": seed, "virtual_clock": virtual_clock}
        async with runtime, runtime.session(limits=_NEVER_YIELD, **options) as session:
            return await session.exec(source)

    def run(self, source: str, tools: Iterable[ToolLike] = (), **options: Any) -> CellResult:
        """`arun`, on an asyncio loop in another thread. Every call has the same loop."""
        __tracebackhide__ = True
        future = self._portal().start_task_soon(partial(self.arun, source, tools, **options))
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C or a test's time-out, the cell must not run on.

    def close(self) -> None:
        self._cleanup.close()  # First, since a cell that is still unwinding holds a launcher.
        with start_blocking_portal() as portal:
            portal.call(self.launchers.aclose)

    def _portal(self) -> BlockingPortal:
        with self._lock:
            if (pid := os.getpid()) not in self._portals:
                self._portals[pid] = self._cleanup.enter_context(start_blocking_portal())
            return self._portals[pid]
