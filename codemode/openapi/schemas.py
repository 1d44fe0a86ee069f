"""Turns a document's schemas into JSON Schemas that stand alone, one for each tool."""

import json
import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from codemode._core.tools.values import Unserialisable, to_plain
from codemode._core.util.steps import step
from codemode._core.util.tasks import log
from codemode._core.util.text import shorten
from codemode.openapi.composition import COMBINATORS, Composition, is_binary_schema
from codemode.openapi.document import OBJECT, Document, OpenAPIError, is_true

Use: TypeAlias = Literal["request", "multipart", "patch", "result"]

MAX_DEPTH = 64
MAX_SCHEMAS = 1_000_000
MAX_RESULT_FIELDS = 400
"""In some APIs every type leads to all the others, so the farthest of a result are left out."""

BINARY = {"type": "string", "format": "binary"}
_TEXT = {"type": "string"}
FILE = {
    "type": "object",
    "properties": {"content": BINARY, "filename": _TEXT, "content_type": _TEXT},
    "required": ["content"],
    "additionalProperties": False,
}

_MAX_OWN_TYPES = 400
_MAX_RESULT_DESCRIPTION = 200
_TYPES = {name: name for name in ("object", "array", "string", "number", "integer", "boolean")}
_TYPES |= {"null": "null", "none": "null", "file": "string", "int": "integer", "bool": "boolean"}
_NUMBERS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength"}
    | {"maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
)
_PLAIN = _NUMBERS | {"description", "format", "nullable", "x-nullable", "deprecated", "const"}
_PLAIN |= {"enum", "default", "pattern", "uniqueItems"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")
_FIELD_KEYWORDS = ("properties", "additionalProperties", "patternProperties", "required")
_NESTING = frozenset({*_FIELD_KEYWORDS, *COMBINATORS, "items", "prefixItems"})
_SUFFIXES = {"multipart": "Form", "patch": "Patch"}
_LEFT_TO_SERVER = {"description": "Need not be given."}


@dataclass(slots=True)
class Converted:
    schema: Any = True
    uses: list[tuple[str, Use]] = field(default_factory=list)
    """The named types that it refers to."""
    fields: int = 0


class Schemas:
    """Each part of the document is converted once for each use, and shared between tools."""

    def __init__(self, document: Document) -> None:
        self.document, self.composition = document, Composition(document)
        self._names: dict[tuple[int, Use], str] = {}
        self._targets: dict[tuple[str, Use], Any] = {}
        self._converted: dict[tuple[int, Use], tuple[Any, Converted]] = {}
        self._named: dict[tuple[str, Use], Converted] = {}
        self._definitions: dict[object, dict[str, Any]] = {}
        self._shared: dict[str, Any] = {}
        """One `$defs` for all requests that reach many types, or they would cost their square."""
        self._count = 0

    def convert(self, node: Any, use: Use) -> Converted:
        if (key := (id(node), use)) not in self._converted:
            made = Converted()
            made.schema = self._convert(node, use, made, 0)
            self._converted[key] = node, made  # The node is kept, so that its id stays its own.
        return self._converted[key][1]

    def complete(self, schema: dict[str, Any], parts: list[Converted]) -> dict[str, Any]:
        """Add to `schema`, which is made of `parts`, the named types that they need."""
        key = tuple(named for part in parts for named in part.uses), sum(p.fields for p in parts)
        if key not in self._definitions:
            self._definitions[key] = self._reached(*key)
        return schema | {"$defs": self._definitions[key]} if self._definitions[key] else schema

    def _reached(self, uses: tuple[tuple[str, Use], ...], fields: int) -> dict[str, Any]:
        definitions: dict[str, Any] = {}
        pending = deque(uses)
        while pending:
            name, use = pending.popleft()
            if len(definitions) == _MAX_OWN_TYPES and use != "result":
                self._shared |= definitions
                definitions = self._shared
            if name not in definitions:
                made = self._named.get((name, use)) or self._convert_named(name, use)
                if use == "result" and made.fields and fields > MAX_RESULT_FIELDS:
                    definitions[name] = {"type": "object", "nullable": "nullable" in made.schema}
                else:
                    definitions[name], fields = made.schema, fields + made.fields
                    pending += made.uses
        return definitions

    def _convert_named(self, name: str, use: Use) -> Converted:
        """Convert a named type. A fault in it costs none of the operations that share it."""
        try:
            made = self.convert(self.composition.with_subtypes(self._targets[name, use]), use)
        except OpenAPIError as error:
            log.warning("%s: the type %s is unknown, as %s.", self.document.source, name, error)
            made = Converted()
        return self._named.setdefault((name, use), made)

    def _name_of(self, ref: Any, use: Use) -> str:
        target = self.document.target(ref)
        if (id(target), use) not in self._names:
            last = re.sub(r"\.(json|ya?ml)$", "", re.split("[/#]", str(ref).rstrip("/#"))[-1])
            name = re.sub(r"[^\w.-]", "_", last, flags=re.ASCII)[:100] or "Root"
            name += _SUFFIXES.get(use, "")
            if (name, use) in self._targets:
                name += f"_{len(self._targets)}"
            self._names[id(target), use], self._targets[name, use] = name, target
        return self._names[id(target), use]

    def _convert(
        self,
        node: Any,
        use: Use,
        made: Converted,
        depth: int,
        hidden: frozenset[str] = frozenset(),
        is_merged: bool = False,
    ) -> Any:
        """Convert a schema. `hidden` has the fields that one around it leaves to the server.

        One that `is_merged` with others is left open, or it would refuse their fields.
        """
        step()
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_SCHEMAS:
            raise OpenAPIError(f"it has schemas over {MAX_DEPTH} deep, or over {MAX_SCHEMAS:,}")
        if not isinstance(node, OBJECT):
            return node is not False

        schema = _plain_keywords(node, use)
        if is_nesting := not _NESTING.isdisjoint(node):
            if not is_merged and use != "result":
                hidden |= self.composition.stray_names(node)
            is_merged = is_merged or self.composition.merges(node)
        if isinstance(ref := node.get("$ref"), str):
            if is_merged and self._differs_when_merged(node, use, hidden):
                target = self.document.resolved(node, "a schema")
                return self._convert(target, use, made, depth + 1, hidden, is_merged)
            made.uses.append((name := self._name_of(ref, use), use))
            schema["$ref"] = f"#/$defs/{name}"
        if is_nesting:
            hidden |= self._one_way_fields(node, use)
            schema |= self._subschemas(node, use, made, depth + 1, hidden, is_merged)
        if use == "result":
            return schema
        if schema.get("type") == "object" and node.keys().isdisjoint(_FIELD_KEYWORDS):
            del schema["type"]  # Java's generators write it for any value at all.
            if schema.keys().isdisjoint(("$ref", *COMBINATORS)):
                schema["anyOf"] = [{"type": "object"}, {}]
        if use == "multipart" and is_binary_schema(node):
            return {k: v for k, v in schema.items() if k not in BINARY} | {"anyOf": [BINARY, FILE]}
        return schema

    def _subschemas(
        self,
        node: Mapping[str, Any],
        use: Use,
        made: Converted,
        depth: int,
        hidden: frozenset[str],
        is_merged: bool,
    ) -> dict[str, Any]:
        """Convert the keywords that hold schemas or name fields."""

        def field(part: Any) -> Any:
            converted = self._convert(part, use, made, depth)
            if use != "patch" or not isinstance(converted, dict):
                return converted
            converted.pop("default", None)
            return converted | {"nullable": True}  # In a merge patch, null deletes a field.

        schema: dict[str, Any] = {}
        if isinstance(properties := node.get("properties"), OBJECT):
            shown = {str(k): field(v) for k, v in properties.items() if k not in hidden}
            schema["properties"], made.fields = shown, made.fields + len(shown)
        if isinstance(required := node.get("required"), list) and use != "patch":
            schema["required"] = [k for k in dict.fromkeys(map(str, required)) if k not in hidden]
        if (patterns := node.get("patternProperties")) and isinstance(patterns, OBJECT):
            schema["patternProperties"] = {str(k): field(v) for k, v in patterns.items()}
        if "items" in node and isinstance(items := node["items"], (bool, *OBJECT)):
            whole = "request" if use == "patch" else use  # A merge patch replaces a list whole.
            schema["items"] = self._convert(items, whole, made, depth)
        others = node.get("additionalProperties")
        if (others is False and not is_merged) or others is True or isinstance(others, OBJECT):
            schema["additionalProperties"] = field(others)
            if hidden and others is not True and use != "result":  # What was read can go back.
                spared = dict.fromkeys(sorted(hidden), _LEFT_TO_SERVER)
                schema["properties"] = schema.get("properties", {}) | spared
        for keyword in (*COMBINATORS, "prefixItems"):
            if isinstance(branches := node.get(keyword), list) and branches:
                if keyword == "allOf":
                    branches = [self.composition.parent(node, branch) for branch in branches]
                # The members of a real `oneOf` often overlap, and would refuse every value.
                kept = "anyOf" if keyword == "oneOf" else keyword
                merges = is_merged and keyword != "prefixItems"
                schema[kept] = [
                    self._convert(b, use, made, depth, hidden, merges) for b in branches
                ]
        return schema

    def _one_way_fields(self, node: Any, use: Use) -> set[str]:
        return self.composition.flagged_fields(node, "writeOnly" if use == "result" else "readOnly")

    def _differs_when_merged(self, node: Any, use: Use, hidden: frozenset[str]) -> bool:
        """Say whether a named type is closed, or requires a field that is hidden around it."""
        newly_hidden = hidden and hidden - self._one_way_fields(node, use)
        return any(
            (use != "result" and part.get("additionalProperties") is False)
            or (
                isinstance(names := part.get("required"), list)
                and newly_hidden & {*map(str, names)}
            )
            for part in self.composition.parts(node, ("allOf",))
        )


def _plain_keywords(node: Mapping[str, Any], use: Use) -> dict[str, Any]:
    """Convert the keywords that hold no schema. What is ill-formed is left to the server."""
    schema: dict[str, Any] = {}
    if isinstance(kind := node.get("type"), str) and kind in _TYPES:
        schema["type"] = _TYPES[kind]
    elif kind:
        names = [_TYPES.get(str(k).lower()) for k in (kind if isinstance(kind, list) else [kind])]
        if all(names):
            schema["type"] = names[0] if len(set(names)) == 1 else list(dict.fromkeys(names))
    for keyword in filter(_PLAIN.__contains__, node):
        value = node[keyword]
        if keyword in ("description", "format") and isinstance(value, str):
            schema[keyword] = shorten(value, _MAX_RESULT_DESCRIPTION) if use == "result" else value
        elif keyword in ("nullable", "x-nullable", "deprecated") and is_true(value):
            schema[keyword.removeprefix("x-")] = True
        elif keyword == "const" or (keyword == "enum" and isinstance(value, list) and value):
            schema[keyword] = _data(value)
        elif use == "result":
            continue
        elif keyword == "default":
            schema[keyword] = _data(value)
        elif keyword in _NUMBERS and _NUMBER.fullmatch(str(value)):  # It may be in quotes.
            schema[keyword] = json.loads(str(value))
        elif keyword == "pattern" and str(value).startswith("/^"):
            continue  # It is a literal of JavaScript or Ruby, and would match nothing.
        elif (keyword, type(value)) in (("pattern", str), ("uniqueItems", bool)):
            schema[keyword] = value
    if "minimum" in schema and node.get("exclusiveMinimum") is True:
        schema["exclusiveMinimum"] = schema.pop("minimum")
    if "maximum" in schema and node.get("exclusiveMaximum") is True:
        schema["exclusiveMaximum"] = schema.pop("maximum")
    values, kind = schema.get("enum", ()), schema.get("type")
    if values and kind == "string":  # YAML leaves the quotes off `1`.
        schema["enum"] = [json.dumps(v) if isinstance(v, int | float) else v for v in values]
    elif values and kind in ("array", "integer", "number", "boolean") and str in map(type, values):
        listed = ", ".join(map(str, schema.pop("enum")))  # It would refuse every value.
        schema["description"] = f"{schema.get('description', '')} Values: {listed}".strip()
    return schema | BINARY if is_binary_schema(node) else schema


def _data(value: Any) -> Any:
    try:
        return to_plain(value)
    except Unserialisable as error:
        raise OpenAPIError(f"a schema has a value that is no JSON: {error}") from None
