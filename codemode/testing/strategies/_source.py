"""Writes Python data as JavaScript."""

import json
from typing import Any

from codemode.declarations.printer import IDENTIFIER

_MAX_SAFE_INTEGER = 2**53 - 1


def call_source(name: str, arguments: Any) -> str:
    """A cell of one ASCII line that calls the tool with exactly these arguments."""
    member = f".{name}" if IDENTIFIER.fullmatch(name) else f"[{literal(name)}]"
    return f"await tools{member}({literal(arguments)})"


def literal(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)}: {literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(literal, value)) + "]"
    if isinstance(value, bytes):
        return f"new Uint8Array({list(value)})"
    if isinstance(value, int) and abs(value) > _MAX_SAFE_INTEGER:
        return f"{value}n"
    return json.dumps(value)


def _key(key: str) -> str:
    if key == "__proto__":  # Written plainly, it would set the prototype.
        return '["__proto__"]'
    return key if IDENTIFIER.fullmatch(key) else literal(key)
