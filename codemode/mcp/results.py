"""What a cell gets from an MCP call, and the schema that tells the model so."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pydantic_core

from codemode._util.parsing import TooManyValues, parse_json
from codemode.tools.tool import Schema

_UNWRAPPED = {
    "description": "Structured content; else the text, parsed if it is a JSON object or array; "
    "else ContentBlock[]."
}
_BLOCKS = {"type": "array", "items": {"type": "object"}, "description": "ContentBlock[]"}


async def unwrapped(envelope: Mapping[str, Any]) -> Any:
    if (structured := envelope.get("structuredContent")) is not None:
        return structured
    match envelope["content"]:
        case [{"type": "text", "text": text}]:
            if text.lstrip().startswith(("{", "[")):
                with suppress(ValueError, TooManyValues):
                    return await parse_json(text.encode(), parse_constant=int)  # NaN stays text.
            return text
        case blocks:
            return blocks


def error_message(envelope: Mapping[str, Any]) -> str:
    lines = [block["text"] for block in envelope["content"] if block["type"] == "text"]
    if not lines and (structured := envelope.get("structuredContent")) is not None:
        return pydantic_core.to_json(structured).decode()
    return "\n".join(lines) or "The tool failed, and its server gave no reason."


def result_schema(declared: Schema | None, *, unwrap: bool) -> Schema:
    if unwrap:
        return _UNWRAPPED if declared is None else declared
    fields = {
        "content": _BLOCKS,
        "structuredContent": _moved(declared or {}, "#/properties/structuredContent"),
        "isError": {"type": "boolean"},
    }
    return {"type": "object", "properties": fields, "required": ["content"]}


def _moved(schema: Any, root: str) -> Any:
    """Keep a schema's own references right when it is placed at `root` in another."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, Mapping):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    if isinstance(ref := moved.get("$ref"), str) and (ref == "#" or ref.startswith("#/")):
        moved["$ref"] = root + ref[1:]
    return moved
