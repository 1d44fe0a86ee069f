"""Cells: one call with given arguments, or generated ones with the outcome that they must have."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from hypothesis import strategies as st

from codemode import Tool, ToolError
from codemode._core.schema.typescript.printer import IDENTIFIER
from codemode._core.tools.call import CallStatus
from codemode._core.tools.function import tool
from codemode._core.tools.values import MAX_SAFE_INTEGER

_MAX_STEPS = 6
_MAX_FAN_OUT = 4


@tool
async def double(n: int) -> int:
    """Double a number."""
    return 2 * n


@tool
async def refuse(n: int) -> int:
    """Fail."""
    raise ToolError(f"refused {n}")


@dataclass(frozen=True, kw_only=True)
class CellExample:
    """A cell, the tools that it needs, and what its `CellResult` must hold."""

    source: str
    status: Literal["completed", "failed"]
    value: int | None
    output: str
    calls: tuple[tuple[str, dict[str, int], CallStatus], ...]
    """The name, input and status of each call, in order of start."""
    tools: tuple[Tool, ...] = field(default=(double, refuse), repr=False)
    """The same in every example, so that one runtime serves them all."""


@st.composite
def cells(draw: st.DrawFn) -> CellExample:
    """Cells of sequences, `Promise.all`, `race`, `allSettled`, `try` and forgotten `await`s."""
    writer = _Writer(draw)
    steps = [writer.awaited, writer.all, writer.settled, writer.race, writer.caught, writer.forgot]
    for _ in range(draw(st.integers(1, _MAX_STEPS))):
        steps[draw(st.integers(0, len(steps) - 1))]()
    fails = draw(st.booleans())
    call, result = writer.call(fails=fails)
    writer.write(f"return await {call};", None if fails else result)
    return CellExample(
        source="\n".join(writer.lines),
        status="failed" if fails else "completed",
        value=None if fails else int(result),
        output="\n".join(writer.output),
        calls=tuple(writer.calls),
    )


class _Writer:
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw
        self.lines: list[str] = []
        self.output: list[str] = []
        self.calls: list[tuple[str, dict[str, int], CallStatus]] = []

    def write(self, line: str, printed: str | None) -> None:
        self.lines.append(line)
        if printed is not None:
            self.output.append(printed)

    def call(self, *, fails: bool = False) -> tuple[str, str]:
        """Give a call's source, and its result or its message. No two have the same input."""
        n = len(self.calls) + 1
        name = "refuse" if fails else "double"
        self.calls.append((name, {"n": n}, "failed" if fails else "ok"))
        return f"tools.{name}({{n: {n}}})", f"refused {n}" if fails else str(2 * n)

    def awaited(self) -> None:
        call, result = self.call()
        self.write(f"text(await {call});", result)

    def all(self) -> None:
        calls, results = self._several([False] * self._width())
        self.write(f"text(await Promise.all([{calls}]));", f"[{','.join(results)}]")

    def settled(self) -> None:
        calls, results = self._several([self._draw(st.booleans()) for _ in range(self._width())])
        shown = "map(r => r.value ?? r.reason.message).join()"
        self.write(f"text((await Promise.allSettled([{calls}])).{shown});", ",".join(results))

    def race(self) -> None:
        """Any of the calls may win, so the cell prints only whether one of them did."""
        calls, results = self._several([False] * self._width())
        winner = f"await Promise.race([{calls}])"
        self.write(f"text([{', '.join(results)}].includes({winner}));", "true")

    def caught(self) -> None:
        width = self._width()
        failing = self._draw(st.integers(0, width - 1))
        calls, results = self._several([position == failing for position in range(width)])
        body = calls if width == 1 else f"Promise.all([{calls}])"
        self.write(f"try {{ await {body}; }} catch (e) {{ text(e.message); }}", results[failing])

    def forgot(self) -> None:
        self.write(f"{self.call()[0]};", None)

    def _width(self) -> int:
        return self._draw(st.integers(1, _MAX_FAN_OUT))

    def _several(self, failures: list[bool]) -> tuple[str, list[str]]:
        made = [self.call(fails=fails) for fails in failures]
        return ", ".join(call for call, _ in made), [result for _, result in made]


def call_source(name: str, arguments: Any) -> str:
    """A cell of one ASCII line that calls the tool with exactly these arguments."""
    return f"await tools{member(name)}({literal(arguments)})"


def member(key: object) -> str:
    return f".{key}" if isinstance(key, str) and IDENTIFIER.fullmatch(key) else f"[{literal(key)}]"


class Code(str):
    """JavaScript that stands among arguments as it is."""


def literal(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, bytes):
        return f"new Uint8Array({list(value)})"
    if isinstance(value, int) and abs(value) > MAX_SAFE_INTEGER:
        return f"{value}n"
    return json.dumps(value)


def _key(key: str) -> str:
    if key == "__proto__":  # Written plainly, it would set the prototype.
        return '["__proto__"]'
    return key if IDENTIFIER.fullmatch(key) else literal(key)
