"""Runs one cell from blocking code."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from codemode._core.sandbox.host.pool import head_start

if TYPE_CHECKING:
    from codemode._core.calls.approval import Approver
    from codemode._core.limits import Limits
    from codemode._core.results import CellResult
    from codemode._core.runtime import Isolation
    from codemode._core.tools.call import Middleware
    from codemode._core.tools.function import ToolLike
    from codemode._core.tools.provider import Provider


def run(
    source: str,
    tools: Iterable[ToolLike] = (),
    *,
    deps: Any = None,
    providers: Iterable[Provider] = (),
    limits: Limits | None = None,
    middleware: Iterable[Middleware] = (),
    isolation: Isolation = "best",
    approver: Approver | None = None,
) -> CellResult:
    """Run one cell to its end. It starts a launcher each time, so keep a `Runtime` for many."""
    with head_start(fork=isolation != "spawn"):
        from codemode._core.sync import Runtime  # The launcher starts while this is loaded.

        with Runtime(
            tools,
            providers=providers,
            limits=limits,
            middleware=middleware,
            isolation=isolation,
            approver=approver,
        ) as runtime:
            return runtime.run(source, deps=deps)
