"""Checks values against a schema as its author meant it, which the dispatcher may not do."""

import re
from typing import Any, NamedTuple

from codemode._core.schema.compiling import compile_schema, subschemas
from codemode._core.schema.guards import GuardedValidator
from codemode._core.tools import values
from codemode._core.tools.tool import InvalidArguments, Schema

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


class Misfit(NamedTuple):
    message: str
    rule: tuple[str | int, ...]


class Oracle:
    def __init__(self, name: str, given: Schema) -> None:
        meant = values.to_plain(given)
        for node in subschemas(meant):
            _fix_typos(node)
            if isinstance(node.get("$ref"), str):
                node[WRITTEN_REF] = node["$ref"]
        self.schema, self._validator = compile_schema(name, meant)
        self.judge = GuardedValidator(self.schema, "ecma262")

    def accepts(self, value: Any) -> bool:
        return self._validator.is_valid(_bytes_as_text(value))

    def misfit(self, value: Any) -> Misfit | None:
        if not self._validator.is_valid(value := _bytes_as_text(value)):
            try:
                self.judge.check(value)
            except InvalidArguments as faults:
                rule = tuple(next(self._validator.iter_errors(value)).schema_path)
                return Misfit(str(faults).removeprefix("the argument: "), rule)
        return None


def _bytes_as_text(value: Any) -> Any:
    return values.map_bytes(value, lambda data: data.decode("latin-1"))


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
