"""Where a tool's result is declared to hold decimals, for sandbox/worker/amounts.py."""

from typing import Any

from codemode._core.schema.document import subschemas
from codemode._core.tools.tool import DECIMAL


def decimal_fields(schema: Any) -> set[str]:
    """Name them. "" stands for an item of a list or the whole result, and "*" for any field."""
    places = [("", schema)]
    for node in subschemas(schema):
        places += [("", node.get("items")), ("*", node.get("additionalProperties"))]
        places += node["properties"].items() if isinstance(node.get("properties"), dict) else ()
    return {str(field) for field, part in places if _is_decimal(part)}


def _is_decimal(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    members = part.get("anyOf")
    return part.get("format") == DECIMAL or (
        isinstance(members, list) and any(map(_is_decimal, members))
    )
