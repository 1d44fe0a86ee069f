"""How a failed test shows its cells."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from codemode import CellResult, ToolCall
from codemode._core.util.text import inert
from codemode.testing.assertions import brief, cut

_MAX_CELLS = 5
_MAX_LINES = 200
_MAX_LINE_LENGTH = 1500


@dataclass(slots=True)
class Run:
    source: str
    result: CellResult | None = None
    calls: list[ToolCall] = field(default_factory=list)
    """Those so far, if the test was cancelled before there was a result."""

    def describe(self) -> str:
        result = self.result
        error = result.error if result else None
        first_line = 1 + len(self.source) - len(self.source.lstrip("\n"))
        source = [
            f"{'>' if error and error.line == number else ' '}{number:3} | {line}"
            for number, line in enumerate(self.source.strip("\n").split("\n"), first_line)
        ]
        calls = result.calls if result else self.calls
        lines = [*_abridged(source), f"Status: {result.status if result else 'did not end'}"]
        if error:
            lines += _part(f"Error ({error.kind})", error.message.split("\n"))
        if result:
            lines += _part("Output", result.output.splitlines())
        return inert("\n".join(lines + _part("Calls", list(map(_described, calls)))))


class Printout:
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
