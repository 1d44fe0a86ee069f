"""Which tools a client gets, which need its user's approval, and what the user is asked."""

import copy
import json
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import anyio

from codemode import Approval, Provider, Tool, ToolLike
from codemode._core.catalog.patterns import matching, restricting
from codemode._core.formats.neutral import Answer
from codemode._core.tools import values
from codemode._core.tools.function import as_tool

_MAX_CHARACTERS = 8000
TOO_LONG = (
    f"its arguments cannot be shown to the user in {_MAX_CHARACTERS:,} characters. "
    "Make smaller calls"
)

Verdict: TypeAlias = Literal[True] | str
"""Consent, or the reason for a denial."""

_ASK = "Run this tool call? Approve and accept to run it, or decline."
_WARNING = " WARNING: it is too long to show whole. What is marked as not shown will be sent too."
_STRING_LENGTHS = (4000, 1000, 200)


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """The patterns of `--allow`, `--deny` and `--ask`, and `--ask-writes`."""

    allow: Sequence[str] = ()
    """With none, all that is not denied is allowed."""
    deny: Sequence[str] = ()
    ask: Sequence[str] = ()
    ask_writes: bool = False

    def permits(self, name: str) -> bool:
        is_allowed = not self.allow or bool(matching(self.allow, name))
        return is_allowed and not restricting(self.deny, name)

    def asks(self, name: str) -> bool:
        return bool(restricting(self.ask, name))

    def unused(self, names: Collection[str]) -> list[str]:
        """The patterns that match nothing. A misspelt one would deny nothing, in silence."""
        used = matching(self.allow, *names) + restricting([*self.deny, *self.ask], *names)
        return [pattern for pattern in (*self.allow, *self.deny, *self.ask) if pattern not in used]


def gated(tools: Iterable[ToolLike], rules: Rules) -> tuple[Tool, ...]:
    """The tools, with a copy that needs approval in place of each that the rules ask about."""
    return tuple(_gated(tool, rules) for tool in map(as_tool, tools))


def _gated(tool: Tool, rules: Rules) -> Tool:
    if rules.asks(tool.name) or (rules.ask_writes and not tool.read_only):
        tool = copy.copy(tool)
        tool.approval = True
    return tool


class GatedProvider(Provider):
    """Applies `--ask` and `--ask-writes` to the tools of another provider."""

    def __init__(self, provider: Provider, rules: Rules) -> None:
        self._provider, self._rules = provider, rules
        self._lists_every_tool = provider._lists_every_tool
        self._goes_last = provider._goes_last
        self._listed: tuple[ToolLike, ...] = ()
        self._available: tuple[Tool, ...] = ()

    async def start(self) -> None:
        await self._provider._acquire()

    def described_tools(self) -> Sequence[Tool]:
        return gated(self._provider.described_tools(), self._rules)

    def available_tools(self) -> Sequence[Tool]:
        listed = tuple(self._provider.available_tools())
        if listed is not self._listed and listed != self._listed:  # New objects are indexed anew.
            self._available, self._listed = gated(listed, self._rules), listed
        return self._available

    def _may_supply(self, name: str) -> bool:
        return self._provider._may_supply(name)

    def _why_missing(self, name: str) -> str | None:
        return self._provider._why_missing(name)

    async def aclose(self) -> None:
        await self._provider._release()


@dataclass(slots=True, eq=False, kw_only=True)
class Question:
    """Sent in place of a result. The client sends the verdicts in a later request."""

    cell_id: str
    approvals: list[Approval]
    texts: dict[str, str]
    """By approval id."""
    round: int
    token: str
    outcome: "Answer | Question | None" = None
    """The result of the first response. A repeated response gets it again."""
    answering: anyio.Lock = field(default_factory=anyio.Lock)


@dataclass(frozen=True, slots=True)
class Response:
    token: str
    verdicts: Mapping[str, Verdict]
    results: Mapping[str, dict[str, Any]]
    """The same answers as the client sent them, for a server's question."""

    @property
    def cell_id(self) -> str:
        return self.token.rpartition(".")[0]


def new_token(cell_id: str = "") -> str:
    """It names the cell, so that a gateway that has restarted can find that in storage."""
    return f"{cell_id}.{secrets.token_hex(16)}"


def wording(approval: Approval) -> str | None:
    """Show every argument and default, and cut only long strings. `None` if that cannot be done."""
    arguments = values.to_json_data([approval.input, approval.defaults])
    for length in (_MAX_CHARACTERS, *_STRING_LENGTHS):
        try:
            shown = _with_strings_cut(arguments, length)
            lines = [f"{_json(approval.tool)[1:-1]}(", *_lines(shown[0]), ")"]
            lines += ["and by default:", *_lines(shown[1])] if shown[1] else []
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
    """Escape characters that are invisible, or that reorder other text."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in line)
