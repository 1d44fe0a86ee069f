"""What the `run_cell` and `arun_cell` fixtures do, and how a failed test shows its cells."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from anyio.from_thread import BlockingPortal, start_blocking_portal

from codemode import Approver, CellResult, Event, Limits, Middleware, Provider, ToolCall, ToolLike
from codemode._core.limits import overlay
from codemode._core.util.extras import needs_extra
from codemode._core.util.text import inert
from codemode.testing.assertions import brief, cut
from codemode.testing.launchers import BorrowingRuntime, Launchers

with needs_extra("testing"):
    import pytest

_DEFAULT_START = datetime(2026, 1, 1, tzinfo=UTC)
DEFAULT_LIMITS = Limits(wall_seconds=30)  # A cell that hangs should not stall the suite.
_NEVER_YIELD = Limits(yield_seconds=None)
FAILURES = AssertionError, pytest.fail.Exception

_MAX_CELLS = 5
_MAX_LINES = 200
_MAX_LINE_LENGTH = 1500


class CellRunner:
    def __init__(self) -> None:
        self.history = History()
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
        limits = overlay(overlay(DEFAULT_LIMITS, limits), _NEVER_YIELD)
        runtime = BorrowingRuntime(
            self.launchers,
            tools,
            providers=providers,
            limits=limits,
            middleware=middleware,
            approver=approver,
        )
        run = self.history.begin(source)
        session = runtime.session(
            deps=deps, on_event=run.on_event, seed=seed, virtual_clock=virtual_clock
        )
        async with runtime, session:
            run.result = await session.exec(source)
        for call in run.result.calls:
            # To the cell these were panics, which it may have caught.
            if isinstance(call.exception, FAILURES):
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
            portal.call(self.launchers.aclose)

    def _portal(self) -> BlockingPortal:
        with self._lock:
            if (pid := os.getpid()) not in self._portals:
                self._portals[pid] = self._cleanup.enter_context(start_blocking_portal())
            return self._portals[pid]


@dataclass(slots=True)
class Run:
    source: str
    result: CellResult | None = None
    calls_so_far: dict[str, ToolCall] = field(default_factory=dict)

    def describe(self) -> str:
        result = self.result
        error = result.error if result else None
        source = [
            f"{'>' if error and error.line == number else ' '}{number:3} | {line}"
            for number, line in enumerate(self.source.strip("\n").split("\n"), self._first_line)
        ]
        calls = result.calls if result else list(self.calls_so_far.values())
        lines = [*_abridged(source), f"Status: {result.status if result else 'did not end'}"]
        if error:
            lines += _part(f"Error ({error.kind})", error.message.split("\n"))
        if result:
            lines += _part("Output", result.output.splitlines())
        return inert("\n".join(lines + _part("Calls", list(map(_described, calls)))))

    def on_event(self, event: Event) -> None:
        """Keep calls as they happen, in case the test is cancelled before there is a result."""
        call = event.call
        if call and (call.id in self.calls_so_far or len(self.calls_so_far) < _MAX_LINES):
            self.calls_so_far[call.id] = call

    @property
    def _first_line(self) -> int:
        return 1 + len(self.source) - len(self.source.lstrip("\n"))


class History:
    """Keeps the last few, since a property test runs thousands and ends on the one that matters."""

    def __init__(self) -> None:
        self._runs: deque[Run] = deque(maxlen=_MAX_CELLS)
        self._count = 0

    def begin(self, source: str) -> Run:
        self._count += 1
        self._runs.append(run := Run(source))
        return run

    def source_of(self, cell_id: object) -> str:
        runs = (run for run in list(self._runs) if run.result and run.result.cell_id == cell_id)
        return next((run.source for run in runs), f"// The cell {cell_id}, carried on.")

    def clear(self) -> None:
        self._runs.clear()
        self._count = 0

    def sections(self) -> Iterator[tuple[str, str]]:
        for number, run in enumerate(list(self._runs), self._count - len(self._runs) + 1):
            yield f"Cell {number} of {self._count}", run.describe()


def _described(call: ToolCall) -> str:
    line = f"{call.name}({brief(call.input)}) -> {call.status}"
    if call.status == "aborted":
        return f"{line}: {type(call.exception).__name__}: {call.exception}"
    return f"{line}: {brief(call.output)}" if call.status in ("ok", "failed") else line


def _part(title: str, lines: list[str]) -> list[str]:
    if not lines:
        return [f"{title}: none"]
    return [f"{title}:", *(f"  {line}" for line in _abridged(lines))]


def _abridged(lines: list[str]) -> list[str]:
    if (excess := len(lines) - _MAX_LINES) > 0:
        half = _MAX_LINES // 2
        lines = [*lines[:half], f"... {excess:,} more ...", *lines[-half:]]
    return [cut(line, _MAX_LINE_LENGTH) for line in lines]
