"""The cells that one test ran, as its failure shows them."""

import json
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from codemode._util.text import inert
from codemode.cells.events import Event
from codemode.cells.result import CellResult
from codemode.tools.call import ToolCall
from codemode.tools.values import to_json_data

_MAX_CELLS = 5
_MAX_LINES = 200
_MAX_LINE_LENGTH = 500


@dataclass(slots=True)
class Run:
    source: str
    result: CellResult | None = None
    calls_heard: dict[str, ToolCall] = field(default_factory=dict)

    def describe(self) -> str:
        result = self.result
        error = result.error if result else None
        source = [
            f"{'>' if error and error.line == number else ' '}{number:3} | {line}"
            for number, line in enumerate(self.source.strip("\n").split("\n"), self._first_line)
        ]
        calls = result.calls if result else list(self.calls_heard.values())
        lines = [*_abridged(source), f"Status: {result.status if result else 'did not end'}"]
        if error:
            lines += _part(f"Error ({error.kind})", error.message.split("\n"))
        if result:
            lines += _part("Output", result.output.splitlines())
        return inert("\n".join(lines + _part("Calls", list(map(_described, calls)))))

    def hear(self, event: Event) -> None:
        """Keep calls as they happen, in case the test is cancelled before there is a result."""
        call = event.call
        if call and (call.id in self.calls_heard or len(self.calls_heard) < _MAX_LINES):
            self.calls_heard[call.id] = call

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

    def clear(self) -> None:
        self._runs.clear()
        self._count = 0

    def sections(self) -> Iterator[tuple[str, str]]:
        for number, run in enumerate(list(self._runs), self._count - len(self._runs) + 1):
            yield f"Cell {number} of {self._count}", run.describe()


def brief(value: Any) -> str:
    try:
        return _cut(json.dumps(to_json_data(value), ensure_ascii=False, default=repr))
    except ValueError:
        return "(a value with an integer too long to print)"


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
    return [_cut(line, 3 * _MAX_LINE_LENGTH) for line in lines]


def _cut(text: str, length: int = _MAX_LINE_LENGTH) -> str:
    return text if len(text) <= length else f"{text[:length]}... ({len(text):,} characters)"
