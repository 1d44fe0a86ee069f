"""The built-in `tool_search`."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from codemode._core.catalog.description import SEARCH_TOOL
from codemode._core.schema.typescript.declare import (
    declare_briefly,
    declare_tool,
    fitted,
    json_size,
    summary_of,
)
from codemode._core.tools.tool import Tool, ToolContext, scope_of
from codemode._core.util.steps import in_steps

DEFAULT_LIMIT = 8
DEFAULT_BRIEF_LIMIT = 50
MAX_LIMIT = 100
MAX_QUERY_LENGTH = 2000
MAX_BYTES = 39_000
"""Of a result with up to `DEFAULT_LIMIT` tools, so that it fits a cell's default output."""

_TEXT = {"type": "string"}
_INPUT = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "A few words on what it does, or its name."},
        "source": {"type": "string", "description": "A server or prefix. With no query, list it."},
        "limit": {"type": "integer", "minimum": 1, "default": DEFAULT_LIMIT},
        "offset": {"type": "integer", "minimum": 0, "description": "An earlier next_offset."},
        "detail": {"enum": ["full", "signature", "name"], "description": "Less gives more tools."},
        "brief": {"type": "boolean", "description": "The same as the detail `signature`."},
    },
    "additionalProperties": False,
}
_MATCH = {
    "type": "object",
    "properties": {"name": _TEXT, "description": _TEXT, "declaration": _TEXT},
    "required": ["name", "description", "declaration"],
}
_OUTPUT = {
    "type": "object",
    "properties": {
        "tools": {"type": "array", "items": _MATCH},
        "next_offset": {"type": "integer"},
        "note": _TEXT,
    },
    "required": ["tools"],
}


class Query(NamedTuple):
    text: str
    source: str
    offset: int
    end: int


class Found(NamedTuple):
    tools: dict[str, Tool]
    """Best first, under the names that a cell would write."""
    has_more: bool
    note: str


async def _within_budget(
    matches: list[dict[str, str]], tools: dict[str, Tool]
) -> list[dict[str, str]]:
    budget = MAX_BYTES * max(DEFAULT_LIMIT, len(matches)) // DEFAULT_LIMIT
    if json_size(matches) <= budget:
        return matches
    room = budget - json_size([match | {"declaration": ""} for match in matches])
    whole = [match["declaration"] for match in matches]
    texts = await in_steps(lambda: fitted(tools, whole, room))
    return [match | {"declaration": text} for match, text in zip(matches, texts, strict=True)]


async def _in_full(
    tools: dict[str, Tool], ctx: ToolContext, is_told: Callable[[str], bool]
) -> list[dict[str, str]]:
    observed = scope_of(ctx).as_observed
    shown = {name: observed(tool) for name, tool in tools.items()} if observed else tools
    matches = [
        {"name": name, "description": tool.description, "declaration": _declared(name, tool)}
        for name, tool in shown.items()
    ]
    matches = await _within_budget(matches, shown)
    # In the declaration of each source's best match, since that is what a model prints.
    best = {tool._instructions: at for at, tool in reversed([*enumerate(tools.values())])}
    for text, at in best.items():
        if text and not is_told(text):
            lines = "".join(f"// {line}\n" for line in text.splitlines())
            matches[at]["declaration"] = lines + matches[at]["declaration"]
    return matches


def _in_brief(name: str, tool: Tool, detail: str) -> dict[str, str]:
    """Even a name has a `declaration`, since that is what a model prints."""
    if detail == "name":
        return {"name": name, "description": "", "declaration": name}
    return {
        "name": name,
        "description": summary_of(tool),
        "declaration": declare_briefly(name, tool),
    }


def search_tool(
    search: Callable[[Query], Awaitable[Found]], is_told: Callable[[str], bool]
) -> Tool:
    """`is_told` says whether the description holds these instructions."""

    async def handle(arguments: dict[str, Any], ctx: ToolContext) -> dict[str, Any]:
        text, source = (
            arguments.get(k, "").strip()[:MAX_QUERY_LENGTH] for k in ("query", "source")
        )
        detail = arguments.get("detail", "signature" if arguments.get("brief") else "full")
        is_brief, offset = detail != "full", int(arguments.get("offset", 0))
        limit = int(arguments.get("limit", DEFAULT_BRIEF_LIMIT if is_brief else DEFAULT_LIMIT))
        end = offset + min(limit, MAX_LIMIT)
        tools, has_more, note = await search(Query(text, source, offset, end))
        result: dict[str, Any] = {
            "tools": [_in_brief(name, tool, detail) for name, tool in tools.items()]
            if is_brief
            else await _in_full(tools, ctx, is_told)
        }
        if has_more:
            result["next_offset"] = end
        return result | {"note": note} if note else result

    return Tool(
        SEARCH_TOOL,
        "Find tools that are not declared yet, best first.",
        _INPUT,
        handle,
        output_schema=_OUTPUT,
        concurrency="parallel",
        read_only=True,
    )


_declarations: WeakKeyDictionary[Tool, dict[str, str]] = WeakKeyDictionary()


def _declared(name: str, tool: Tool) -> str:
    """Written once, however often a cell searches."""
    by_name = _declarations.setdefault(tool, {})
    if name not in by_name:
        by_name[name] = declare_tool(name, tool)
    return by_name[name]
