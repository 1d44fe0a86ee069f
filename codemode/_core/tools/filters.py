"""Leaves out of a function's result the fields that its return type does not declare.

It is a filter and no check: what does not look like the declared type passes as it is.
"""

import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from codemode._core.tools import tables, values
from codemode._core.tools.coercion import MAPPINGS, RECORDS, SEQUENCES, Node, fields_of
from codemode._core.util.steps import stepwise

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})


@dataclass(eq=False)
class _Record:
    cls: type | None = None
    fields: dict[str, "Shape"] = field(default_factory=dict)
    """Under its name and its alias."""
    tags: dict[str, list[Any]] = field(default_factory=dict)
    is_open: bool = False
    nested: list[tuple[str, "Shape"]] = field(default_factory=list)


@dataclass(eq=False)
class _Container:
    is_mapping: bool
    items: list["Shape"]
    """By position. The last stands for the rest."""


@dataclass(eq=False)
class _Union:
    members: list["Shape"]


Shape: TypeAlias = _Record | _Container | _Union | None
"""`None` where nothing is left out."""


def result_filter(schema: Any) -> Callable[[Any], Any] | None:
    """From pydantic's core schema of a return type."""
    shape = _Reader().shape(schema)
    return (lambda result: _kept(shape, result, 0)) if shape else None


class _Reader:
    def __init__(self) -> None:
        self._definitions: dict[str, Node] = {}
        self._named: dict[str, _Union] = {}

    def shape(self, node: Node) -> Shape:
        kind = node["type"]
        if kind == "definitions":
            self._definitions |= {each["ref"]: each for each in node["definitions"]}
        if kind != "model" and _has_own_serialiser(node):
            return None
        if kind == "definition-ref":
            if (ref := node["schema_ref"]) not in self._named:
                self._named[ref] = named = _Union([])  # First, since the type may hold itself.
                named.members.append(self.shape(self._definitions[ref]))
            members = self._named[ref].members
            return members[0] if members else self._named[ref]
        if kind in ("model", "dataclass", "typed-dict") and not node.get("root_model"):
            return self._record(node)
        if kind in ("union", "tagged-union"):
            choices = node["choices"].values() if kind == "tagged-union" else node["choices"]
            nodes = [each[0] if isinstance(each, tuple) else each for each in choices]
            # A scalar member has no bearing on objects and arrays. `Any` takes them whole.
            members = [
                shape or _as_any(each)
                for each in nodes
                if (shape := self.shape(each)) or _holds_any(each)
            ]
            return _Union(members) if any(members) else None
        if kind in (*SEQUENCES, *MAPPINGS, "generator"):
            inner = node.get("values_schema" if kind in MAPPINGS else "items_schema", [])
            items = list(map(self.shape, inner if isinstance(inner, list) else [inner]))
            return _Container(kind in MAPPINGS, items) if any(items) else None
        if kind == "call":  # A named tuple.
            parts = fields_of(node["arguments_schema"]).values()
            return _Container(False, [self.shape(part["schema"]) for part in parts] or [None])
        inner = node.get("json_schema") or node.get("lax_schema") or node.get("schema")
        return self.shape(inner) if inner else None

    def _record(self, node: Node) -> _Record:
        record = _Record(None if node["type"] == "typed-dict" else node["cls"])
        extra = node.get("config", {}).get("extra_fields_behavior")
        while node["type"] not in RECORDS:
            node = node["schema"]
        record.is_open = "allow" in (extra, node.get("extra_behavior"))
        for name, each in fields_of(node).items():
            if not each.get("serialization_exclude"):
                keys, inner = (name, each.get("serialization_alias", name)), each["schema"]
                record.fields |= dict.fromkeys(keys, self.shape(inner))
                inner = inner["schema"] if inner["type"] == "default" else inner
                if inner["type"] == "literal":
                    record.tags |= dict.fromkeys(keys, inner["expected"])
        for each in node.get("computed_fields", ()):
            name = each["property_name"]
            record.fields |= dict.fromkeys(
                (name, each.get("alias", name)), self.shape(each["return_schema"])
            )
        record.nested = [(name, shape) for name, shape in record.fields.items() if shape]
        return record


def _has_own_serialiser(node: Node) -> bool:
    """`SerializeAsAny`, or a function of the programmer's, which decides the fields itself."""
    serialiser = node.get("serialization", {})
    module = getattr(serialiser.get("function"), "__module__", None) or ""
    return bool(serialiser) and not module.startswith("pydantic._internal")


def _holds_any(node: Node) -> bool:
    return node["type"] in ("any", *MAPPINGS, *SEQUENCES) or _has_own_serialiser(node)


def _as_any(node: Node) -> Shape:
    is_container = node["type"] in (*MAPPINGS, *SEQUENCES)
    return _Container(node["type"] in MAPPINGS, [None]) if is_container else None


def _kept(shape: Shape, value: Any, depth: int) -> Any:
    if shape is None or type(value) in _SCALARS:
        return value
    if depth > 2 * values.MAX_DEPTH:
        raise values.Unserialisable(
            f"it contains itself, or is nested over {values.MAX_DEPTH} deep"
        )
    if isinstance(shape, _Union):
        shape, value = _chosen(shape, value)
        return _kept(shape, value, depth + 1)
    if isinstance(shape, _Record):
        return _of_record(shape, value, depth + 1)
    if isinstance(value, Iterator) and not tables.is_table(value):
        return _one_by_one(shape.items[-1], value, depth + 1)
    value = _built_in(value)
    if type(value) is dict and shape.is_mapping:
        return {key: _kept(shape.items[0], item, depth + 1) for key, item in value.items()}
    if type(value) is not list:
        return value
    shapes = itertools.chain(shape.items, itertools.repeat(shape.items[-1]))
    return [_kept(each, item, depth + 1) for item, each in zip(stepwise(value), shapes)]  # noqa: B905


def _of_record(record: _Record, value: Any, depth: int) -> Any:
    if type(value) is not dict:
        cls = record.cls
        if cls and isinstance(value, cls) and hasattr(cls, "__pydantic_serializer__"):
            value = values.dump_with(cls.__pydantic_serializer__, value)
            if getattr(cls, "__pydantic_decorators__").model_serializers:  # noqa: B009
                return value
        if type(value := _built_in(value)) is not dict:
            return value
    if not (record.is_open or value.keys() <= record.fields.keys()):
        value = {key: item for key, item in value.items() if key in record.fields}
    inner = {key: _kept(shape, value[key], depth) for key, shape in record.nested if key in value}
    return value | inner if inner else value


def _chosen(union: _Union, value: Any) -> tuple[Shape, Any]:
    """The member of the value's own class, or else the one that has most of its fields."""
    members = list(_members(union))
    for cls in type(value).__mro__:
        for member in members:
            if isinstance(member, _Record) and member.cls is cls:
                return member, value
    if None in members:
        return None, value
    value = value if isinstance(value, Iterator) else _built_in(value)
    is_mapping = type(value) is dict
    containers = [m for m in members if isinstance(m, _Container) and m.is_mapping == is_mapping]
    records = [m for m in members if isinstance(m, _Record) and is_mapping]
    if len(containers) > 1:
        items = _Union([item for each in containers for item in each.items])
        return _Container(is_mapping, [items]), value
    if containers and not (records and containers[0].items[0] and _has_scalars(value)):
        return containers[0], value

    def likeness(record: _Record) -> tuple[bool, int]:
        is_tagged = all(value[key] in tags for key, tags in record.tags.items() if key in value)
        return is_tagged, len(value) if record.is_open else len(value.keys() & record.fields.keys())

    return max(records, key=likeness, default=None), value


def _has_scalars(value: Mapping[Any, Any]) -> bool:
    """Then it is one record, and not a mapping of several."""
    return any(type(item) in _SCALARS and item is not None for item in value.values())


def _members(union: _Union) -> Iterator[Shape]:
    for member in union.members:
        yield from _members(member) if isinstance(member, _Union) else [member]


def _built_in(value: Any) -> Any:
    is_final = type(value) in (dict, list) or type(value) in _SCALARS or isinstance(value, Iterator)
    return value if is_final and not tables.is_table(value) else _built_in(values.simpler(value))


def _one_by_one(shape: Shape, source: Iterator[Any], depth: int) -> Iterator[Any]:
    with closing(source) if isinstance(source, Generator) else nullcontext():
        yield from (_kept(shape, item, depth) for item in source)
