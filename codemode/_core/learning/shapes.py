"""The shape of some values: inferred, merged, and written as a type or as a JSON Schema.

A shape admits every value that went into it. Where a limit is reached, it admits more.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import reduce
from operator import itemgetter
from typing import Any, Literal, TypeAlias

from typing_extensions import TypedDict

from codemode._core.learning.keys import Evidence
from codemode._core.schema.typescript import nodes
from codemode._core.tools.values import MAX_SAFE_INTEGER
from codemode._core.util.steps import step, stepwise

MAX_DEPTH = 8
MAX_FIELDS = 128
MAX_PARTS = 400

Scalar: TypeAlias = Literal["string", "number", "bigint", "boolean", "Uint8Array", "null"]


class RecordShape(TypedDict):
    fields: "dict[str, Shape]"
    optional: list[str]
    rest: "Shape"
    """Of the keys that are data."""


class Shape(TypedDict, total=False):
    """A union, as JSON data that is never changed. The empty one admits nothing."""

    unknown: Literal[True]
    scalars: list[Scalar]
    array: "Shape"
    record: RecordShape
    map: "Shape"


UNKNOWN: Shape = {"unknown": True}

_SCALARS: dict[type, Scalar] = {
    str: "string",
    float: "number",
    bool: "boolean",
    bytes: "Uint8Array",
    type(None): "null",
}
_ORDER: Sequence[Scalar] = ("string", "number", "bigint", "boolean", "Uint8Array", "null")


def infer(value: Any, evidence: Evidence) -> Shape:
    """Linear in the value, since all that share a place in it are read together."""
    return _bounded(_infer([value], evidence, "", MAX_DEPTH))


def merge(old: Shape, new: Shape) -> Shape:
    return _bounded(_merge(old, new))


def _infer(values: list[Any], evidence: Evidence, key: str, levels: int) -> Shape:
    """Each pass over the values is a built-in's, where it can be."""
    step()
    kinds = set(map(type, values))

    def those_of(kind: type) -> list[Any]:
        return values if len(kinds) == 1 else [v for v in stepwise(values) if type(v) is kind]

    if not levels and (list in kinds or dict in kinds):
        return UNKNOWN
    scalars = {_SCALARS[kind] for kind in kinds if kind in _SCALARS}
    if int in kinds:
        sizes = list(map(abs, those_of(int)))
        for size in (min(sizes), max(sizes)):
            scalars.add("number" if size <= MAX_SAFE_INTEGER else "bigint")
    shape: Shape = {"scalars": sorted(scalars, key=_ORDER.index)} if scalars else {}
    if list in kinds:
        shape["array"] = _infer(_joined(those_of(list)), evidence, key, levels - 1)
    if dict in kinds:
        shape |= _infer_objects(those_of(dict), evidence, key, levels - 1)
    return shape


def _infer_objects(
    objects: list[dict[str, Any]], evidence: Evidence, parent: str, levels: int
) -> Shape:
    columns = _columns(objects)
    names = evidence.fields(columns, parent) if len(columns) <= MAX_FIELDS else []
    optional = sorted(name for name in names if len(columns[name]) < len(objects))
    fields = {name: _infer(columns.pop(name), evidence, name, levels) for name in names}
    rest = _infer(_joined(columns.values()), evidence, "", levels)
    if rest and not fields:
        return {"map": rest}
    return {"record": {"fields": fields, "optional": optional, "rest": rest}}


def _columns(objects: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """The values of each key."""
    if len(set(map(len, objects))) == 1:
        with suppress(KeyError):  # Unless they have the same keys, as rows mostly do.
            return {key: list(map(itemgetter(key), objects)) for key in _in_steps(objects[0])}
    columns = defaultdict[str, list[Any]](list)
    for each in stepwise(objects):
        for key, value in stepwise(each.items()):
            columns[key].append(value)
    return columns


def _in_steps(keys: Iterable[str]) -> Iterator[str]:
    for key in keys:
        step()
        yield key


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(lists))


def _merge(old: Shape, new: Shape) -> Shape:
    if not old or not new:
        return old or new
    if "unknown" in old or "unknown" in new:
        return UNKNOWN
    merged = old | new
    if "scalars" in old and "scalars" in new:
        merged["scalars"] = sorted({*old["scalars"], *new["scalars"]}, key=_ORDER.index)
    if "array" in old and "array" in new:
        merged["array"] = _merge(old["array"], new["array"])
    if "map" in old and "map" in new:
        merged["map"] = _merge(old["map"], new["map"])
    if "record" in old and "record" in new:
        merged["record"] = _merge_records(old["record"], new["record"])
    if (record := merged.get("record")) is None:
        return merged
    parts = [record["rest"], *record["fields"].values()]
    # Keys that passed for fields turn out to be data when a map has the same kind of values.
    is_map = "map" in merged and all(_kinds(part) <= _kinds(merged["map"]) for part in parts)
    if is_map or len(record["fields"]) > MAX_FIELDS:
        merged["map"] = reduce(_merge, parts, merged.get("map", {}))
        del merged["record"]
    return merged


def _merge_records(old: RecordShape, new: RecordShape) -> RecordShape:
    """A key that one of them does not name may have been among its `rest`."""
    fields = {
        name: _merge(old["fields"].get(name, old["rest"]), new["fields"].get(name, new["rest"]))
        for name in old["fields"] | new["fields"]
    }
    optional = {*old["optional"], *new["optional"], *(old["fields"].keys() ^ new["fields"].keys())}
    return {
        "fields": fields,
        "optional": sorted(optional),
        "rest": _merge(old["rest"], new["rest"]),
    }


def _kinds(shape: Shape) -> set[str]:
    kinds = {"record" if kind == "map" else kind for kind in shape}
    return kinds.union(shape.get("scalars", ())) - {"scalars", "null"}


def _bounded(shape: Shape) -> Shape:
    levels = MAX_DEPTH
    while _count(shape) > MAX_PARTS:
        shape = _cut(shape, levels := levels - 1)
    return shape


def _count(shape: Shape) -> int:
    parts = [shape.get("array"), shape.get("map")]
    if record := shape.get("record"):
        parts += record["rest"], *record["fields"].values()
    return 1 + sum(map(_count, filter(None, parts)))


def _cut(shape: Shape, levels: int) -> Shape:
    if not levels:
        return shape if shape.keys() <= {"scalars"} else UNKNOWN
    cut = shape.copy()
    if "array" in shape:
        cut["array"] = _cut(shape["array"], levels - 1)
    if "map" in shape:
        cut["map"] = _cut(shape["map"], levels - 1)
    if record := shape.get("record"):
        fields = {name: _cut(part, levels - 1) for name, part in record["fields"].items()}
        cut["record"] = record | {"fields": fields, "rest": _cut(record["rest"], levels - 1)}
    return cut


def says_little(shape: Shape) -> bool:
    """Whether nothing but `null`, `[]` and `{}` went into it."""
    return _count(shape) == 1 and shape.get("scalars", ["null"]) == ["null"]


def as_type(shape: Shape) -> nodes.Type:
    if not shape or "unknown" in shape:
        return nodes.UNKNOWN
    members: list[nodes.Type] = []
    if "array" in shape:
        members.append(nodes.Array(as_type(shape["array"])))
    if record := shape.get("record"):
        fields = [
            nodes.Field(name, as_type(part), name not in record["optional"])
            for name, part in record["fields"].items()
        ]
        has_rest = record["rest"] or not fields
        members.append(nodes.object_of(fields, as_type(record["rest"]) if has_rest else None))
    if "map" in shape:
        members.append(nodes.Object(rest=as_type(shape["map"])))
    return nodes.union([*members, *map(nodes.Atom, shape.get("scalars", ()))])


def as_schema(shape: Shape) -> dict[str, Any] | bool:
    """Of JSON data, it accepts only what the shape admits, which has nothing to teach."""
    if not shape or "unknown" in shape:
        return bool(shape)
    kinds: list[str] = [s for s in shape.get("scalars", ()) if s not in ("bigint", "Uint8Array")]
    schema: dict[str, Any] = {}
    if "array" in shape:
        kinds.append("array")
        schema["items"] = as_schema(shape["array"])
    objects: list[dict[str, Any]] = []
    if record := shape.get("record"):
        objects.append(
            {
                "properties": {name: as_schema(part) for name, part in record["fields"].items()},
                "required": [name for name in record["fields"] if name not in record["optional"]],
                "additionalProperties": as_schema(record["rest"]),
            }
        )
    if "map" in shape:
        objects.append({"additionalProperties": as_schema(shape["map"])})
    if objects:
        kinds.append("object")
        schema |= objects[0] if len(objects) == 1 else {"anyOf": objects}
    return bool(kinds) and schema | {"type": kinds if len(kinds) > 1 else kinds[0]}
