"""`--ask`: makes the tools that match need approval, wherever they come from."""

import copy
from collections.abc import Iterable, Sequence

from codemode.mcp.gateway.rules import Rules
from codemode.tools.function import ToolLike, as_tool
from codemode.tools.provider import Provider
from codemode.tools.tool import Tool


def gated(tools: Iterable[ToolLike], rules: Rules) -> tuple[Tool, ...]:
    return tuple(_gated(tool) if rules.asks(tool.name) else tool for tool in map(as_tool, tools))


def _gated(tool: Tool) -> Tool:
    tool = copy.copy(tool)
    tool.approval = True
    return tool


class GatedProvider(Provider):
    def __init__(self, provider: Provider, rules: Rules) -> None:
        self._provider, self._rules = provider, rules
        self._lists_every_tool = provider._lists_every_tool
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

    async def aclose(self) -> None:
        await self._provider._release()
