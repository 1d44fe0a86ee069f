"""Which of JSON's six kinds of value a schema admits."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from codemode.declarations.document import BadSchemaError
from codemode.declarations.text import shorten

Kinds: TypeAlias = tuple[str, ...]
"""In the order of writing, which a set would lose."""

EVERY_KIND: Kinds = ("object", "array", "string", "number", "boolean", "null")


def declared_kinds(schema: Mapping[str, Any]) -> Kinds:
    """What the `type` keyword allows."""
    declared = schema.get("type", EVERY_KIND)
    kinds: dict[str, None] = {}
    for name in declared if isinstance(declared, list | tuple) else [declared]:
        if not isinstance(name, str):
            raise BadSchemaError("a type is not a string")
        if name != "integer" and name not in EVERY_KIND:
            raise BadSchemaError(f"{shorten(name, 40)!r} is not a type")
        kinds["number" if name == "integer" else name] = None
    return tuple(kinds)


def evident_kinds(schema: object) -> Kinds:
    """What a neighbouring schema allows, at a glance. Its faults are reported when it is read."""
    if not isinstance(schema, Mapping) or "$ref" in schema:
        return EVERY_KIND
    try:
        kinds = declared_kinds(schema)
    except BadSchemaError:
        return EVERY_KIND
    return (*kinds, "null") if schema.get("nullable") is True and "null" not in kinds else kinds


def common(kinds: Kinds, others: Kinds) -> Kinds:
    return tuple(kind for kind in kinds if kind in others)


def kind_of(value: object) -> str:
    match value:
        case None:
            return "null"
        case bool():
            return "boolean"
        case int() | float():
            return "number"
        case str():
            return "string"
        case list() | tuple():
            return "array"
        case Mapping():
            return "object"
    raise BadSchemaError(f"a value of type {type(value).__name__} is not JSON")
