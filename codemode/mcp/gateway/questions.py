"""What the client's user is asked about a call that needs approval."""

import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import anyio

from codemode.formats.neutral import Answer
from codemode.tools import values
from codemode.tools.call import Approval

_MAX_CHARACTERS = 8000
TOO_LONG = (
    f"its arguments cannot be shown to the user in {_MAX_CHARACTERS:,} characters. "
    "Make smaller calls"
)

Verdict: TypeAlias = Literal[True] | str
"""Consent, or the reason for a denial."""

_ASK = "Run this tool call? Accept to run it, or decline."
_WARNING = " WARNING: it is too long to show whole. What is marked as not shown will be sent too."
_STRING_LENGTHS = (4000, 1000, 200)


@dataclass(slots=True, eq=False, kw_only=True)
class Question:
    """It goes out in place of a result. The client brings the verdicts in a later request."""

    cell_id: str
    approvals: list[Approval]
    texts: dict[str, str]
    """By approval id."""
    round: int
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    outcome: "Answer | Question | None" = None
    """What the first verdicts led to, which any repeat of them gets as well."""
    answering: anyio.Lock = field(default_factory=anyio.Lock)


@dataclass(frozen=True, slots=True)
class Response:
    token: str
    verdicts: Mapping[str, Verdict]


def wording(approval: Approval) -> str | None:
    """Every argument is there, and only long strings are cut. `None` if that cannot be done."""
    arguments = values.to_json_data(approval.input)
    for length in (_MAX_CHARACTERS, *_STRING_LENGTHS):
        try:
            shown = _with_strings_cut(arguments, length)
            lines = [f"{_json(approval.tool)[1:-1]}(", *_lines(shown), ")"]
        except ValueError:  # An integer with more digits than Python will print.
            return None
        if sum(map(len, lines)) > _MAX_CHARACTERS:
            continue
        # Indented, so that a client that renders Markdown takes it for code.
        call = "\n".join(f"    {_visible(line)}" for line in lines)
        text = f"{_ASK}{'' if shown == arguments else _WARNING}\n\n{call}"
        if len(text) <= _MAX_CHARACTERS:
            return text
    return None


def _with_strings_cut(arguments: Any, length: int) -> Any:
    def cut(leaf: Any) -> Any:
        if not isinstance(leaf, str) or len(leaf) <= length:
            return leaf
        end = length // 2
        return f"{leaf[:end]}…[{len(leaf) - 2 * end:,} characters not shown]…{leaf[-end:]}"

    return values.map_leaves(arguments, cut)


def _lines(arguments: Any) -> list[str]:
    if not isinstance(arguments, dict):
        return [f"  {_json(arguments)}"]
    return [f"  {_json(name)}: {_json(value)}" for name, value in arguments.items()]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _visible(line: str) -> str:
    """Escape what has no shape, or moves other text."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)
