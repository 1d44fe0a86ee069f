"""What a schema's `$ref`s point at, and which of JSON's six kinds of value it admits.

A reference is looked up within its own schema. Nothing is ever fetched.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeAlias
from urllib.parse import unquote, urljoin

from codemode._core.util.text import shorten

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")

_OLD_DRAFT = re.compile(r"draft-0[3-7]")
_DATA_KEYWORDS = frozenset({"const", "default", "enum", "example", "examples"})
_MAP_KEYWORDS = frozenset(
    {"$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"}
)

Kinds: TypeAlias = tuple[str, ...]
"""In the order of writing, which a set would lose."""

EVERY_KIND: Kinds = ("object", "array", "string", "number", "boolean", "null")


class BadSchemaError(Exception):
    """Part of a schema cannot be read, so its type is `unknown`."""


class Document:
    """A root schema, with the subschemas that `$id` and `$anchor` name."""

    def __init__(self, root: object) -> None:
        self.root = root
        dialect = root.get("$schema") if isinstance(root, Mapping) else None
        self.ignores_ref_siblings = isinstance(dialect, str) and bool(_OLD_DRAFT.search(dialect))

    def target(self, schema: Mapping[str, Any]) -> tuple[object, str] | None:
        """What `schema` refers to and the name that it has there, if that is fixed."""
        for keyword in REFERENCES:
            if keyword not in schema:
                continue
            reference = schema[keyword]
            if not isinstance(reference, str):
                raise BadSchemaError(f"its {keyword} is not a string")
            if keyword == "$ref" or self._index.dynamic_anchors[reference.partition("#")[2]] < 2:
                return self._follow(reference, self._index.base_of(schema))
        return None

    @cached_property
    def _index(self) -> "_Index":
        return _Index(self)

    def _follow(self, reference: str, base: str) -> tuple[object, str]:
        address, _, fragment = reference.partition("#")
        address, fragment = _join(base, address), unquote(fragment)
        try:
            if fragment.startswith("/"):
                return _follow_pointer(self._index.schemas[address, ""], fragment)
            name = fragment or address.rpartition("/")[2].removesuffix(".json")
            return self._index.schemas[address, fragment], name
        except (LookupError, TypeError, ValueError):
            shown = shorten(reference, 200)
            raise BadSchemaError(f"the $ref {shown!r} points at nothing in the schema") from None


class _Index:
    def __init__(self, document: Document) -> None:
        self.schemas: dict[tuple[str, str], object] = {("", ""): document.root}
        """By address and anchor."""
        self.dynamic_anchors: Counter[str] = Counter()
        self._bases: dict[int, str] = {}
        self._root = document.root
        pending = [(document.root, "")]
        while pending:
            schema, base = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in self._bases:
                is_only_ref = document.ignores_ref_siblings and "$ref" in schema
                base = self._bases[id(schema)] = base if is_only_ref else self._add(schema, base)
                pending += ((inner, base) for inner in _children(schema))

    def base_of(self, schema: object) -> str:
        return self._bases.get(id(schema), self._bases.get(id(self._root), ""))

    def _add(self, schema: Mapping[str, Any], base: str) -> str:
        """Record the names of `schema`, and return the base address within it."""
        if isinstance(identifier := schema.get("$id", schema.get("id")), str):
            address, _, anchor = identifier.partition("#")
            base = _join(base, address)
            self.schemas.setdefault((base, ""), schema)
            self.schemas.setdefault((base, anchor), schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(name := schema.get(keyword), str):
                self.schemas.setdefault((base, name), schema)
                self.dynamic_anchors[name] += keyword == "$dynamicAnchor"
        self.dynamic_anchors[""] += schema.get("$recursiveAnchor") is True
        return base


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    """Yield a schema and all those inside it. Each may be changed as it comes."""
    if isinstance(schema, dict):
        yield schema
        for child in list(_children(schema)):
            yield from subschemas(child)


def _children(schema: Mapping[str, Any]) -> Iterator[object]:
    for keyword, value in schema.items():
        if keyword in _MAP_KEYWORDS and isinstance(value, Mapping):
            yield from value.values()
        elif keyword not in _DATA_KEYWORDS:
            yield from value if isinstance(value, list | tuple) else (value,)


def _follow_pointer(found: Any, pointer: str) -> tuple[object, str]:
    name = ""
    for step in pointer.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(found, list | tuple):
            found = found[int(step)]
        else:
            found, name = found[step], step
    return found, name


def _join(base: str, address: str) -> str:
    with suppress(ValueError):
        return urljoin(base, address)
    return address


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
    """What `type` and `nullable` allow. Faults are left for the reader of `schema` to report."""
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
