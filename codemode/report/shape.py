"""The shape of a value that a tool really returned, written as a TypeScript type."""

import itertools
import json
from typing import Any

_MAX_DEPTH = 4
_MAX_KEYS = 16
_MAX_LENGTH = 600
_ITEMS_SAMPLED = 4
_PRIMITIVES = {bool: "boolean", int: "number", float: "number", str: "string", bytes: "Uint8Array"}


def shape_of(plain: Any) -> str:
    """As deep as fits, so that the top level is always whole."""
    shape = _shape(plain, 1)
    for depth in range(2, _MAX_DEPTH + 1):
        if len(deeper := _shape(plain, depth)) > _MAX_LENGTH:
            break
        shape = deeper
    if isinstance(plain, str) and plain[:100].lstrip().startswith(("{", "[")):
        return "string (it looks like JSON: use JSON.parse)"
    return shape


def _shape(plain: Any, depth: int) -> str:
    if isinstance(plain, list):
        if plain and not depth:
            return "[…]"
        items = plain[:_ITEMS_SAMPLED]
        kinds = list(dict.fromkeys(_shape(item, depth - isinstance(item, list)) for item in items))
        if len(kinds) > 1:
            return f"({' | '.join(kinds)})[]"
        return f"{kinds[0]}[]" if kinds else "[]"
    if isinstance(plain, dict):
        if not plain or not depth:
            return "{…}" if plain else "{}"
        fields = [
            f"{_key(key)}: {_shape(item, depth - 1)}"
            for key, item in itertools.islice(plain.items(), _MAX_KEYS)
        ]
        if len(plain) > _MAX_KEYS:
            fields.append(f"…{len(plain) - _MAX_KEYS} more keys")
        return f"{{ {'; '.join(fields)} }}"
    if type(plain) is int and abs(plain) >= 2**53:
        return "bigint"
    return _PRIMITIVES.get(type(plain), "null")


def _key(key: str) -> str:
    return (
        key if key.isidentifier() and len(key) <= 40 else json.dumps(key[:40], ensure_ascii=False)
    )
