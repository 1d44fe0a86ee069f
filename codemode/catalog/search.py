"""The built-in `tool_search`."""

from collections.abc import Awaitable, Callable
from typing import Any
from weakref import WeakKeyDictionary

from codemode._util.steps import in_steps
from codemode.declarations import SEARCH_TOOL, declare_tool
from codemode.declarations.declare import fitted, json_size
from codemode.tools.tool import InvalidArguments, Tool, ToolContext

DEFAULT_LIMIT = 8
MAX_LIMIT = 100
MAX_QUERY_LENGTH = 2000
MAX_BYTES = 39_000
"""Of a result with up to `DEFAULT_LIMIT` tools, so that it fits a cell's default output."""

_TEXT = {"type": "string"}
_INPUT = {
    "type": "object",
    "properties": {
        "query": {"type": "string", "description": "A few words on what it does, or its name."},
        "limit": {"type": "integer", "minimum": 1, "default": DEFAULT_LIMIT},
    },
    "required": ["query"],
    "additionalProperties": False,
}
_MATCH = {
    "type": "object",
    "properties": {"name": _TEXT, "description": _TEXT, "declaration": _TEXT},
    "required": ["name", "description", "declaration"],
}
_OUTPUT = {
    "type": "object",
    "properties": {"tools": {"type": "array", "items": _MATCH}},
    "required": ["tools"],
}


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


def search_tool(
    search: Callable[[str, int], Awaitable[dict[str, Tool]]], is_told: Callable[[str], bool]
) -> Tool:
    """`search(query, limit)` gives the best tools, under the names that a cell would write.

    `is_told` says whether the description holds these instructions.
    """

    async def handle(arguments: dict[str, Any], ctx: ToolContext) -> dict[str, Any]:
        query = arguments["query"].strip()[:MAX_QUERY_LENGTH]
        if not query:
            raise InvalidArguments("query is blank; to see every tool, read ALL_TOOLS")
        found = await search(query, min(int(arguments.get("limit", DEFAULT_LIMIT)), MAX_LIMIT))
        matches = [
            {"name": name, "description": tool.description, "declaration": _declared(name, tool)}
            for name, tool in found.items()
        ]
        matches = await _within_budget(matches, found)
        # In the declaration of each source's best match, since that is what a model prints.
        best = {tool._instructions: at for at, tool in reversed([*enumerate(found.values())])}
        for text, at in best.items():
            if text and not is_told(text):
                comment = "".join(f"// {line}\n" for line in text.splitlines())
                matches[at]["declaration"] = comment + matches[at]["declaration"]
        return {"tools": matches}

    return Tool(
        SEARCH_TOOL,
        "Find tools that are not declared yet, best first.",
        _INPUT,
        handle,
        output_schema=_OUTPUT,
        concurrency="parallel",
    )


_declarations: WeakKeyDictionary[Tool, dict[str, str]] = WeakKeyDictionary()


def _declared(name: str, tool: Tool) -> str:
    """Written once, however often a cell searches."""
    by_name = _declarations.setdefault(tool, {})
    if name not in by_name:
        by_name[name] = declare_tool(name, tool)
    return by_name[name]
