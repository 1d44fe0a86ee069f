"""Which tools belong to a source, such as an MCP server: those whose names begin with its own."""

from collections.abc import Callable, Iterable, Sequence

from codemode._core.catalog.names import alias_of
from codemode._core.catalog.toolsets import ToolSet
from codemode._core.tools.tool import Tool

_MAX_LISTED = 100


def from_source(
    source: str, tool_sets: Sequence[ToolSet], is_allowed: Callable[[Tool], bool]
) -> list[Tool]:
    """In order of name. "git" means `git__log` or, where no such source is, `git_log`."""
    wanted = _spelling(source)
    sources = (source for tool_set in tool_sets for source in tool_set.by_source.items())
    tools = _allowed((own for name, own in sources if _spelling(name) == wanted), is_allowed)
    if not tools:
        everything = (tool for tool_set in tool_sets for tool in tool_set.by_name.values())
        begun = (tool for tool in everything if _spelling(tool.name).startswith(wanted + "_"))
        tools = _allowed([begun], is_allowed)
    return tools


def sources_in(tool_sets: Sequence[ToolSet], is_allowed: Callable[[Tool], bool]) -> str:
    """Advice for a search that named nothing to find."""
    names = {
        alias_of(name)
        for tool_set in tool_sets
        for name, tools in tool_set.by_source.items()
        if any(map(is_allowed, tools))
    }
    listed = ", ".join(sorted(names)[:_MAX_LISTED]) + (", …" if len(names) > _MAX_LISTED else "")
    return f"Sources: {listed}" if names else "To see every tool, read ALL_TOOLS"


def _allowed(groups: Iterable[Iterable[Tool]], is_allowed: Callable[[Tool], bool]) -> list[Tool]:
    tools = (tool for group in groups for tool in group if is_allowed(tool))
    return sorted(tools, key=lambda tool: tool.name)


def _spelling(name: str) -> str:
    return alias_of(name).strip("_").casefold()
