"""Checks a `*.cell.js` file against the expectations in its comments."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import tree_sitter
import tree_sitter_typescript

from codemode import CellResult, ToolLike
from codemode._core.tools.values import to_json_data
from codemode._core.util.files import UnreadableFile, read_text
from codemode._core.util.text import inert
from codemode.testing.assertions import ExpectedCall, brief, first_difference, same
from codemode.testing.runner import CellRunner

# Wider than the real names, so that a misspelt expectation is refused and not passed over.
_DIRECTIVE = re.compile(
    r"(expect[\w-]*(?: \w+)?|seed|virtual[-_ ]?clock)\s*:(.*)|(expect[\w-]*)\s+([-\d\"\[{].*)",
    re.IGNORECASE,
)
_LANGUAGE = tree_sitter.Language(tree_sitter_typescript.language_typescript())


@dataclass(slots=True)
class _Expectations:
    once: dict[str, Any] = field(default_factory=dict)
    output: list[str] = field(default_factory=list)
    calls: list[ExpectedCall] = field(default_factory=list)

    def add(self, name: str, text: str) -> None:
        if name not in _READERS:
            raise ValueError(f"it is unknown. The comments are: {', '.join(_READERS)}")
        value = _READERS[name](text)
        if name == "expect-output":
            self.output.append(value)
        elif name == "expect-call":
            self.calls.append(value)
        elif name in self.once:
            raise ValueError("it is given twice. Remove one")
        else:
            self.once[name] = value

    @property
    def options(self) -> dict[str, Any]:
        given = {"seed": self.once.get("seed"), "virtual_clock": self.once.get("virtual-clock")}
        return {name: value for name, value in given.items() if value is not None}

    def unmet(self, result: CellResult) -> Iterator[str]:
        error, wanted = result.error, self.once.get("expect-error")
        said = f"{error.kind}: {error.message}" if error else None
        if wanted is None and said:
            yield f"The cell failed with {said}"
        elif wanted is not None and (said is None or wanted not in said):
            yield f"Expected an error with {brief(wanted)}, got {brief(said) if said else 'none'}."
        if "expect" in self.once and not same(self.once["expect"], to_json_data(result.value)):
            yield f"Expected the value {brief(self.once['expect'])}, got {brief(result.value)}."
        printed = (line.strip() for line in result.output.split("\n"))
        for line in self.output:
            if line not in printed:  # This consumes `printed`, so the order counts.
                yield f"Expected the line {brief(line)} in the output, in the order given."
                break
        if (count := self.once.get("expect-calls")) not in (None, len(result.calls)):
            yield f"Expected {count} calls, got {len(result.calls)}."
        if self.calls and (difference := first_difference(result.calls, self.calls)):
            yield difference


def check_file(
    path: Path, runner: CellRunner, tools: Iterable[ToolLike], options: Mapping[str, Any]
) -> str:
    """Run the file, and say what is wrong, if anything."""
    try:
        source = read_text(path)
    except UnreadableFile as error:
        return inert(str(error))
    expectations = _Expectations()
    for number, comment in _comment_lines(source):
        if match := _DIRECTIVE.fullmatch(comment):
            try:
                if match[3]:
                    raise ValueError(f"it needs a colon after {match[3]}")
                expectations.add(match[1].lower(), match[2].strip())
            except ValueError as error:
                return inert(f"{path.name}:{number}: Cannot read {brief(comment)}: {error}.")
    result = runner.run(source, tools, **{**options, **expectations.options})
    faults = list(expectations.unmet(result))
    if faults and result.calls and not tools and not options.get("providers"):
        faults.append("To give it tools, return them from a `cell_tools` fixture in conftest.py.")
    return inert("\n".join(faults))


def _comment_lines(source: str) -> Iterator[tuple[int, str]]:
    """Parse the cell, since a string may hold what looks like a comment."""
    pending = [tree_sitter.Parser(_LANGUAGE).parse(source.encode()).root_node]
    while pending:
        node = pending.pop()
        pending += reversed(node.children)
        if node.type == "comment" and node.text:
            text = node.text.decode()
            text = text.removesuffix("*/") if text.startswith("/*") else text
            for number, line in enumerate(text.split("\n"), node.start_point[0] + 1):
                yield number, line.strip().lstrip("/*").strip()


def _read_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(
            "it takes JSON on one line, with strings and keys in double quotes"
        ) from None


def _read_call(text: str) -> ExpectedCall:
    if not (match := re.fullmatch(r"([^\s(]+)\s*(?:\((.*)\))?", text)):
        raise ValueError('it takes a tool\'s name, or a call such as get_order({"id": 7})')
    return match[1] if match[2] is None else (match[1], _read_json(match[2].strip() or "{}"))


def _read_number(text: str) -> int:
    if not text.isdecimal():
        raise ValueError("it takes a whole number")
    return int(text)


def _read_clock(text: str) -> datetime | bool:
    if text in ("true", "false"):
        return text == "true"
    try:
        return datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("it takes true, false, or a time such as 2026-03-01T09:00Z") from None


_READERS: dict[str, Callable[[str], Any]] = {
    "expect": _read_json,
    "expect-output": str,
    "expect-error": str,
    "expect-call": _read_call,
    "expect-calls": _read_number,
    "seed": _read_number,
    "virtual-clock": _read_clock,
}
