"""Reads what servers send where its meaning is plain, though the SDK would refuse all of it."""

import json
import re
from contextlib import suppress
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from codemode._core.util.extras import needs_extra
from codemode._core.util.steps import stepwise

with needs_extra("mcp"):
    import mcp_types as types

GARBLED = "codemode/notUtf8"

_RESULT = re.compile(r'"result"\s*:\s*(\{(?=\s*"))?')
_BLOCK = TypeAdapter[types.ContentBlock](types.ContentBlock)
_TOOL_FIELDS = {
    "title": str,
    "description": str,
    "outputSchema": dict,
    "annotations": dict,
    "execution": dict,
    "icons": list,
    "_meta": dict,
}
_ENVELOPE_FIELDS = {"content", "structuredContent", "isError", "resultType", "_meta"}


def as_data(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


def holds_data(message: bytes | bytearray) -> bool:
    """Say whether it may be a call or an answer, whose long decimals are to become strings."""
    return any(word in message for word in (b'"result"', b'"error"', b'"arguments"'))


def marked_if_garbled(message: bytes | bytearray) -> bytes | bytearray:
    """Add `GARBLED` to a result that is not UTF-8. Only its request knows whether it is data."""
    with suppress(UnicodeDecodeError):
        message.decode()
        return message
    head = f'"result":{{"{GARBLED}":true'
    text = message.decode(errors="replace")
    return _RESULT.sub(lambda found: head + ("," if found[1] else '},"_":'), text, 1).encode()


def read_response(message: Any) -> Any:
    """Repair a JSON-RPC response whose result is no object, or whose error lacks a field."""
    if not isinstance(message, dict) or "method" in message or "id" not in message:
        return message
    head = {"jsonrpc": "2.0", "id": message["id"]}
    if (error := message.get("error")) is None:
        result = message.get("result")
        return head | {"result": result if isinstance(result, dict) else {"content": result}}
    given = error if isinstance(error, dict) else {"message": error}
    code = given["code"] if type(given.get("code")) is int else types.INTERNAL_ERROR
    return head | {"error": given | {"code": code, "message": _text(given.get("message", error))}}


def read_handshake(result: dict[str, Any]) -> dict[str, Any]:
    about = _table(result.get("serverInfo"))
    return {
        "protocolVersion": result.get("protocolVersion"),
        "serverInfo": {key: _text(about.get(key, "")) for key in ("name", "version")},
        "capabilities": {
            name: {flag: on for flag, on in _table(offer).items() if isinstance(on, bool)}
            for name, offer in _table(result.get("capabilities")).items()
            if name in ("tools", "resources", "prompts", "completions")
            and offer not in (None, False)
        },
        "instructions": text if isinstance(text := result.get("instructions"), str) else None,
    }


def read_tool(given: Any) -> dict[str, Any] | None:
    """Read a tool's definition, less the fields of a wrong type. `None` if it has no name."""
    if not (isinstance(given, dict) and isinstance(given.get("name"), str) and given["name"]):
        return None
    schema = given.get("inputSchema") or given.get("input_schema") or given.get("parameters")
    kept = {key: given[key] for key, kind in _TOOL_FIELDS.items() if type(given.get(key)) is kind}
    return {"name": given["name"], "inputSchema": _input_schema(schema), **kept}


def _input_schema(given: Any) -> dict[str, Any]:
    """Read the schema of arguments, which are an object whatever it says."""
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            given = json.loads(given)
    schema = _table(given) | {"type": "object"}
    for keyword, kind in (("properties", dict), ("required", list)):
        if not isinstance(schema.get(keyword, kind()), kind):
            del schema[keyword]
    return schema


def read_envelope(result: dict[str, Any]) -> dict[str, Any]:
    """Read the result of a call. By now the call has run, so nothing in it is refused."""
    content, structured = result.get("content"), result.get("structuredContent")
    if content is None and structured is None:  # The protocol's first draft, or a bare value.
        rest = {key: result[key] for key in result if key not in _ENVELOPE_FIELDS}
        structured = rest.get("toolResult", rest or None)
    blocks = content if isinstance(content, list) else [] if content is None else [content]
    envelope = {
        "content": [_block(block) for block in stepwise(blocks) if block is not None],
        "isError": result.get("isError", result.get("is_error")) in (True, "true", "True"),
    }
    optional = {"structuredContent": structured, "_meta": result.get("_meta")}
    return envelope | {key: value for key, value in optional.items() if value is not None}


def _block(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict) or not given.keys() & {"type", "text"}:
        return {"type": "text", "text": _text(given)}
    if len(given) == 2 and given.get("type") == "text" and isinstance(given.get("text"), str):
        return given  # As most are.
    with suppress(ValidationError):
        return as_data(_BLOCK.validate_python(given, by_name=False))
    block = {"type": "text"} | {key: value for key, value in given.items() if value is not None}
    if "mime_type" in block:
        block.setdefault("mimeType", block.pop("mime_type"))
    return block | {"text": _text(block.get("text", ""))} if block["type"] == "text" else block


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
