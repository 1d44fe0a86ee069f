"""Which tools a client gets, which need its user's approval, and the open questions."""

import copy
import inspect
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio

from codemode import Provider, Tool, ToolContext, ToolLike, after
from codemode._core.catalog.patterns import matching, restricting
from codemode._core.formats.neutral import Answer
from codemode._core.tools.function import as_tool
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import ApprovalRule
from codemode.mcp.gateway.questions import Part, Verdict
from codemode.mcp.provider import OpenWorldTool


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    """The flags of `serve` that have these names."""

    allow: Sequence[str] = ()
    """With none, all that is not denied is allowed."""
    deny: Sequence[str] = ()
    ask: Sequence[str] = ()
    ask_writes: bool = False
    ask_after: Sequence[str] = ()
    direct: Sequence[str] = ()

    def permits(self, name: str) -> bool:
        is_allowed = not self.allow or bool(matching(self.allow, name))
        return is_allowed and not restricting(self.deny, name)

    def asks(self, name: str) -> bool:
        return bool(restricting(self.ask, name))

    def is_direct(self, tool: Tool) -> bool:
        is_wanted = tool.callers == "model" or bool(matching(self.direct, tool.name))
        return is_wanted and self.permits(tool.name)

    def unused(self, names: Collection[str]) -> list[str]:
        """The patterns that match nothing. A misspelt one would deny nothing, in silence."""
        offering, limiting = [*self.allow, *self.direct], [*self.deny, *self.ask, *self.ask_after]
        used = matching(offering, *names) + restricting(limiting, *names)
        return [pattern for pattern in offering + limiting if pattern not in used]


def gated(tools: Iterable[ToolLike], rules: Rules) -> tuple[Tool, ...]:
    """The tools, with a copy that needs approval in place of each that the rules ask about."""
    return tuple(_gated(tool, rules) for tool in map(as_tool, tools))


def _gated(tool: Tool, rules: Rules) -> Tool:
    approval = tool.approval
    if rules.asks(tool.name) or (rules.ask_writes and not tool.read_only):
        approval = True
    can_send = not tool.read_only or isinstance(tool, OpenWorldTool)
    # A saved cell's own calls are asked about as it makes them.
    if rules.ask_after and can_send and not isinstance(tool, SavedTool):
        rule = after(*rules.ask_after)
        approval = partial(_either, rule, approval) if approval else rule
    if approval is not tool.approval:
        tool = copy.copy(tool)
        tool.approval = approval
    return tool


async def _either(
    rule: ApprovalRule, own: ApprovalRule | bool, arguments: Any, ctx: ToolContext
) -> Any:
    """`after` goes first, since its answer names the read, and a grant goes by that."""
    for each in rule, own:
        needed = each(arguments, ctx) if callable(each) else each
        if needed := await needed if inspect.isawaitable(needed) else needed:
            break
    return needed


class GatedProvider(Provider):
    """Applies the rules that ask to the tools of another provider."""

    def __init__(self, provider: Provider, rules: Rules) -> None:
        self._provider, self._rules = provider, rules
        self._lists_every_tool = provider._lists_every_tool
        self._goes_last = provider._goes_last
        self._may_be_mcp = provider._may_be_mcp
        own = [after(*rules.ask_after)] if rules.ask_after else []
        self._approval_rules = [*provider._approval_rules, *own]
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
    parts: list[Part] | None
    """`None` for one that an earlier process asked, until its plan has been made again."""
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


def new_token(cell_id: str) -> str:
    """Make a question's token. It names the cell and its conversation, even after a restart."""
    return f"{cell_id}.{secrets.token_hex(16)}"
