"""What a cell gets from an MCP call, and the schema that tells the model so."""

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import anyio.lowlevel
import pydantic_core

from codemode._core.tools.call import OTHER_CONTENT
from codemode._core.tools.tool import Schema
from codemode._core.util.parsing import TooManyValues, exact_number, parse_json

_UNWRAPPED = {
    "description": "Structured content; else the text, parsed if it is a JSON object or array; "
    "else ContentBlock[]."
}
_BLOCKS = {"type": "array", "items": {"type": "object"}, "description": "ContentBlock[]"}
_MAX_COMPARED = 20
_BLOCKS_IN_A_TURN = 200


def _object(*required: str, **properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(required)}


def _list_of(key: str, *others: str) -> dict[str, Any]:
    fields = {name: {"type": "string"} for name in (key, *others)}
    return {"type": "array", "items": _object(key, **fields)}


RESOURCE_TOOLS: tuple[dict[str, Any], ...] = (
    {
        "name": "list_resources",
        "description": "List this server's resources.",
        "inputSchema": _object(),
        "outputSchema": _object(
            "resources",
            "resourceTemplates",
            resources=_list_of("uri", "name", "description"),
            resourceTemplates=_list_of("uriTemplate", "name", "description"),
        ),
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": "read_resource",
        "description": "Read a resource of this server, such as a resource_link. `blob` is base64.",
        "inputSchema": _object("uri", uri={"type": "string"}),
        "outputSchema": _object("contents", contents=_list_of("uri", "mimeType", "text", "blob")),
        "annotations": {"readOnlyHint": True, "openWorldHint": True},  # It takes any URI.
    },
)
"""For a server that has resources, in the form of its own tools."""


async def unwrapped(envelope: Mapping[str, Any]) -> Any:
    blocks = envelope["content"]
    if (structured := envelope.get("structuredContent")) is None:
        return await _value_of(blocks[0]) if len(blocks) == 1 and _is_text(blocks[0]) else blocks
    if not (others := await _adding_to(structured, blocks)):
        return structured
    if isinstance(structured, dict):
        return {OTHER_CONTENT: others} | structured
    if all(map(_is_text, others)):  # A cell is given the value out of this.
        return {OTHER_CONTENT: others, "mcpResult": structured}
    return {"result": structured, "content": others}


def _is_text(block: Mapping[str, Any]) -> bool:
    return bool(block["type"] == "text")


async def _value_of(block: Mapping[str, Any]) -> Any:
    if not _is_text(block):
        return block
    if block["text"].lstrip().startswith(("{", "[")):
        with suppress(ValueError, TooManyValues):
            data = block["text"].encode()  # With NaN in it, it stays text.
            return await parse_json(data, parse_float=exact_number, parse_constant=int)
    return block["text"]


async def _adding_to(structured: Any, blocks: list[Any]) -> list[Any]:
    """Pick the blocks that do not repeat `structured`, whole, by field or item by item."""
    fields = structured.values() if isinstance(structured, dict) else ()
    parts = [structured, *islice(fields, _MAX_COMPARED)]
    lists: list[list[Any]] = [[], *(part for part in parts if isinstance(part, list))]
    longest = max(lists, key=len)
    items = deque(longest)
    parts += [item for each in lists for item in each[:_MAX_COMPARED]]
    others = []
    for at, block in enumerate(blocks, start=1):
        text, value = block.get("text", block), await _value_of(block)
        if items and _repeats(text, value, items[0]):
            items.popleft()
        elif text != "" and not any(_repeats(text, value, part) for part in parts):
            others.append(block)
        if not at % _BLOCKS_IN_A_TURN:
            await anyio.lowlevel.checkpoint()
    return others


def _repeats(text: Any, value: Any, part: Any) -> bool:
    if isinstance(part, str | dict | list):
        return part in (text, value)
    return bool(text == pydantic_core.to_json(part).decode())


def error_message(envelope: Mapping[str, Any]) -> str:
    lines = [block["text"] for block in envelope["content"] if block["type"] == "text"]
    if not lines and (structured := envelope.get("structuredContent")) is not None:
        return pydantic_core.to_json(structured).decode()
    return "\n".join(lines) or "The tool failed, and its server gave no reason."


def result_schema(declared: Schema | None, *, unwrap: bool) -> Schema:
    if unwrap:
        return _UNWRAPPED if declared is None else declared
    # With an id of its own, its references keep their meaning inside the envelope.
    own = {"$id": "structuredContent.json", **declared} if isinstance(declared, Mapping) else {}
    fields = {"content": _BLOCKS, "structuredContent": own, "isError": {"type": "boolean"}}
    return {"type": "object", "properties": fields, "required": ["content"]}
