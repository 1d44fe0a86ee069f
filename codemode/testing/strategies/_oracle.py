"""Checks values with the `jsonschema` package, which shares no code with the dispatcher."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema
import jsonschema_rs
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from codemode._core.schema.compiling import compile_schema, subschemas
from codemode._core.tools import values
from codemode._core.tools.tool import Schema

WRITTEN_REF = "x-written-ref"
"""Keeps the text of a `$ref`, which compiling drops if it leads nowhere."""

_PYTHON_TYPES = {
    "int": "integer",
    "float": "number",
    "str": "string",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}
_BOUND = re.compile(r"(min|max)(imum|Length|Items|Properties)|exclusiveM(in|ax)imum")


class Oracle:
    """Holds a schema as its author meant it. An empty registry never fetches a `$ref`."""

    def __init__(self, name: str, given: Schema) -> None:
        meant = values.to_plain(given)
        for node in subschemas(meant):
            _fix_typos(node)
            if isinstance(node.get("$ref"), str):
                node[WRITTEN_REF] = node["$ref"]
        self.schema = compile_schema(name, meant)[0]
        draft = jsonschema.validators.validator_for(self.schema, jsonschema.Draft202012Validator)
        for node in subschemas(self.schema):
            node.pop("$schema", None)  # Or a `$ref` to it would switch back to the plain class.
        judge = jsonschema.validators.extend(draft, {"pattern": _pattern})  # type: ignore[no-untyped-call]
        self._validator = judge(self.schema, registry=Registry())
        self._resolver = Registry().resolver_with_root(DRAFT202012.create_resource(self.schema))

    def follow(self, ref: str) -> Any:
        return self._resolver.lookup(ref).contents

    def accepts(self, value: Any) -> bool:
        return bool(self._validator.is_valid(_bytes_as_text(value)))

    def fault(self, value: Any) -> jsonschema.ValidationError | None:
        errors = self._validator.iter_errors(_bytes_as_text(value))
        found: jsonschema.ValidationError | None = jsonschema.exceptions.best_match(errors)
        return found


def _bytes_as_text(value: Any) -> Any:
    return values.map_leaves(value, lambda v: v.decode("latin-1") if type(v) is bytes else v)


def _fix_typos(node: dict[str, Any]) -> None:
    """The dispatcher drops these keywords, and so lets in what their author meant to keep out."""
    if isinstance(kind := node.get("type"), str):
        node["type"] = _PYTHON_TYPES.get(kind.lower(), kind.lower())
    for keyword, bound in node.items():
        if _BOUND.fullmatch(keyword) and isinstance(bound, str) and re.fullmatch(r"-?\d+", bound):
            node[keyword] = int(bound)
    if isinstance(node.get("required"), str):
        node["required"] = [node["required"]]
    if isinstance(fields := node.get("properties"), dict):
        marked = [k for k, v in fields.items() if isinstance(v, dict) and v.get("required") is True]
        for name in marked:
            del fields[name]["required"]
        if marked and isinstance(listed := node.get("required", []), list):
            node["required"] = [*listed, *(name for name in marked if name not in listed)]


def _pattern(_: Any, pattern: str, value: Any, __: Any) -> Iterator[jsonschema.ValidationError]:
    """Python's `re` is another dialect than JSON Schema's, and can backtrack for minutes."""
    if not _matcher(pattern).is_valid(value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.validator_for({"pattern": pattern})
