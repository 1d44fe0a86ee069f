"""Turns a document's schemas into JSON Schemas that stand alone, one for each tool."""

import json
import re
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

from codemode._util.steps import step
from codemode._util.tasks import log
from codemode._util.text import shorten
from codemode.openapi.document import OBJECT, Document, OpenAPIError, is_true
from codemode.tools.values import Unserialisable, to_plain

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

_MAX_RESULT_DESCRIPTION = 200
_MAX_PARTS = 200
_TYPES = {name: name for name in ("object", "array", "string", "number", "integer", "boolean")}
_TYPES |= {"null": "null", "none": "null", "file": "string", "int": "integer", "bool": "boolean"}
_NUMBERS = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength"}
    | {"maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
)
_PLAIN = _NUMBERS | {"description", "format", "nullable", "x-nullable", "deprecated", "const"}
_PLAIN |= {"enum", "default", "pattern", "uniqueItems"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?")
_COMBINATORS = ("allOf", "anyOf", "oneOf")
_FIELD_KEYWORDS = ("properties", "additionalProperties", "patternProperties", "required")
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
        self._document = document
        self._names: dict[tuple[int, Use], str] = {}
        self._targets: dict[tuple[str, Use], Any] = {}
        self._converted: dict[tuple[int, Use], tuple[Any, Converted]] = {}
        self._named: dict[tuple[str, Use], Converted] = {}
        self._definitions: dict[object, dict[str, Any]] = {}
        self._found: dict[tuple[int, tuple[str, ...]], list[Any]] = {}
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
            if name not in definitions:
                made = self._named.get((name, use)) or self._convert_named(name, use)
                if use == "result" and made.fields and fields > MAX_RESULT_FIELDS:
                    definitions[name] = {"type": "object", "nullable": "nullable" in made.schema}
                else:
                    definitions[name], fields = made.schema, fields + made.fields
                    pending += made.uses
        return definitions

    def properties(self, node: Any) -> dict[str, Any]:
        """The fields of an object, with those of all that it refers to or combines."""
        found = (part.get("properties") for part in self._parts(node))
        return {str(k): v for each in found if isinstance(each, Mapping) for k, v in each.items()}

    def is_text(self, node: Any) -> bool:
        return any(part.get("type") == "string" for part in self._parts(node, ("allOf",)))

    def is_binary(self, node: Any, *, or_items: bool = False) -> bool:
        through = (*_COMBINATORS, "items") if or_items else _COMBINATORS
        return any(map(_is_binary, self._parts(node, through)))

    def _parts(self, node: Any, through: tuple[str, ...] = _COMBINATORS) -> list[Any]:
        """The schema, and those that it leads to by `$ref` and the keywords `through`."""
        if not isinstance(node, OBJECT):
            return []
        if "$ref" not in node and node.keys().isdisjoint(through):
            return [node]
        if (key := (id(node), through)) not in self._found:  # It holds the node, and so its id.
            self._found[key] = self._search(node, through)
        return self._found[key]

    def _search(self, node: Any, through: tuple[str, ...]) -> list[Any]:
        nodes, found = [node], dict[int, Any]()
        while nodes and len(found) < _MAX_PARTS:
            if isinstance(node := nodes.pop(), OBJECT) and id(node) not in found:
                found[id(node)] = node
                for inner in filter(None, map(node.get, through)):
                    nodes += inner if isinstance(inner, list) else [inner]
                if "$ref" in node:
                    with suppress(OpenAPIError):  # The conversion reports it.
                        nodes.append(self._document.target(node["$ref"]))
        return list(found.values())

    def _convert_named(self, name: str, use: Use) -> Converted:
        """A fault in a type that many operations share costs none of them."""
        try:
            made = self.convert(self._with_subtypes(self._targets[name, use]), use)
        except OpenAPIError as error:
            log.warning("%s: the type %s is unknown, as %s.", self._document.source, name, error)
            made = Converted()
        return self._named.setdefault((name, use), made)

    def _with_subtypes(self, base: Any) -> Any:
        """A type that has a discriminator stands for any of its subtypes too."""
        parts = self._parts(base, ("allOf",))
        told = next((part["discriminator"] for part in parts if part.get("discriminator")), None)
        if not told or "oneOf" in base or "anyOf" in base:
            return base
        told = told if isinstance(told, OBJECT) else {"propertyName": told}  # Swagger 2.0.
        mapping = told["mapping"] if isinstance(told.get("mapping"), OBJECT) else {}
        subtypes = {id(node): ref for ref, node in self._heirs.get(id(base), ())}
        values: dict[int, list[str]] = defaultdict(list)
        for value, name in mapping.items():
            ref = name if re.search("[/#]", str(name)) else f"#/components/schemas/{name}"
            with suppress(OpenAPIError):
                values[id(node := self._document.target(ref))].append(str(value))
                if (
                    "discriminator" in base
                    and isinstance(node, OBJECT)
                    and "discriminator" not in node
                ):
                    subtypes[id(node)] = ref
        choices = []
        for key, ref in subtypes.items():
            # With no mapping, servers often use other values than the names of the types.
            usual = {"description": f'Usually "{ref.rpartition("/")[2]}".'}
            tag = {"enum": values[key]} if values[key] else usual
            choices.append({"$ref": ref, "properties": {str(told.get("propertyName")): tag}})
        return {"anyOf": [*choices, base]} if choices else base

    @cached_property
    def _heirs(self) -> dict[int, list[tuple[str, Any]]]:
        """The named types that extend each schema by `allOf`, at any remove, by its id."""
        heirs = defaultdict(list)
        for home in ("#/components/schemas", "#/definitions"):
            with suppress(OpenAPIError):
                named = self._document.target(home)
                for name, node in named.items() if isinstance(named, OBJECT) else ():
                    ref = f"{home}/{quote(str(name).replace('~', '~0').replace('/', '~1'))}"
                    for parent in self._parts(node, ("allOf",))[1:]:
                        heirs[id(parent)].append((ref, node))
        return heirs

    def _parent(self, node: Any, branch: Any) -> Any:
        """A subtype's branch for its parent means that type's own fields, and not its subtypes."""
        if not (isinstance(branch, OBJECT) and "$ref" in branch):
            return branch
        lists_it = any(part is node for part in self._parts(branch))
        if not (lists_it or any("discriminator" in p for p in self._parts(branch, ("allOf",)))):
            return branch
        parent = self._document.target(branch["$ref"])
        if not self._extends(node, parent) or self._extends(parent, node):
            return branch
        own = {k: v for k, v in parent.items() if not (lists_it and k in ("oneOf", "anyOf"))}
        if isinstance(own.get("allOf"), list):
            own["allOf"] = [self._parent(parent, each) for each in own["allOf"]]
        return own

    def _extends(self, node: Any, parent: Any) -> bool:
        return any(heir is node for _, heir in self._heirs.get(id(parent), ()))

    def _name_of(self, ref: Any, use: Use) -> str:
        target = self._document.target(ref)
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
        """`hidden` has the fields that a schema around this one leaves to the server.

        One that `is_merged` with others is left open, or it would refuse their fields.
        """
        step()
        self._count += 1
        if depth > MAX_DEPTH or self._count > MAX_SCHEMAS:
            raise OpenAPIError(f"it has schemas over {MAX_DEPTH} deep, or over {MAX_SCHEMAS:,}")
        if not isinstance(node, OBJECT):
            return node is not False

        def inner(part: Any, hidden: frozenset[str] = frozenset(), is_merged: bool = False) -> Any:
            return self._convert(part, use, made, depth + 1, hidden, is_merged)

        def field(part: Any) -> Any:
            """In a merge patch, null deletes a field."""
            schema = inner(part)
            if use != "patch" or not isinstance(schema, dict):
                return schema
            return {k: v for k, v in schema.items() if k != "default"} | {"nullable": True}

        schema = _plain_keywords(node, use)
        has_fields = "properties" in node or "required" in node or "allOf" in node
        if has_fields and not is_merged and use != "result":
            hidden |= self._stray_names(node)
        is_merged = is_merged or (has_fields and self._merges(node))
        if isinstance(ref := node.get("$ref"), str):
            if is_merged and self._differs_when_merged(node, use, hidden):
                return inner(self._document.resolved(node, "a schema"), hidden, is_merged)
            made.uses.append((name := self._name_of(ref, use), use))
            schema["$ref"] = f"#/$defs/{name}"
        if has_fields:
            hidden |= self._hidden_fields(node, use)
        if "properties" in node and isinstance(properties := node["properties"], OBJECT):
            shown = {str(k): field(v) for k, v in properties.items() if k not in hidden}
            schema["properties"], made.fields = shown, made.fields + len(shown)
        if isinstance(required := node.get("required"), list) and use != "patch":
            schema["required"] = [k for k in dict.fromkeys(map(str, required)) if k not in hidden]
        if (patterns := node.get("patternProperties")) and isinstance(patterns, OBJECT):
            schema["patternProperties"] = {str(k): field(v) for k, v in patterns.items()}
        if "items" in node and isinstance(node["items"], (bool, *OBJECT)):
            # A merge patch replaces a list whole.
            whole = "request" if use == "patch" else use
            schema["items"] = self._convert(node["items"], whole, made, depth + 1)
        others = node.get("additionalProperties")
        if isinstance(others, (bool, *OBJECT)) and not (is_merged and others is False):
            schema["additionalProperties"] = field(others)
            if hidden and others is not True and use != "result":  # What was read can be sent back.
                spared = dict.fromkeys(sorted(hidden), _LEFT_TO_SERVER)
                schema["properties"] = schema.get("properties", {}) | spared
        for keyword in (*_COMBINATORS, "prefixItems"):
            if isinstance(branches := node.get(keyword), list) and branches:
                if keyword == "allOf":
                    branches = [self._parent(node, branch) for branch in branches]
                # The members of a real `oneOf` often overlap, and would refuse every value.
                kept = "anyOf" if keyword == "oneOf" else keyword
                merges = is_merged and keyword != "prefixItems"
                schema[kept] = [inner(branch, hidden, merges) for branch in branches]
        if (
            use != "result"
            and schema.get("type") == "object"
            and node.keys().isdisjoint(_FIELD_KEYWORDS)
        ):
            # Java's generators write this for any value at all.
            del schema["type"]
            if schema.keys().isdisjoint(("$ref", *_COMBINATORS)):
                schema["anyOf"] = [{"type": "object"}, {}]
        if use == "multipart" and _is_binary(node):
            return {k: v for k, v in schema.items() if k not in BINARY} | {"anyOf": [BINARY, FILE]}
        return schema

    def _merges(self, node: Any) -> bool:
        """Whether its fields come from several schemas."""
        if node.keys().isdisjoint(_COMBINATORS):
            return False
        named = sum(map(_names_fields, self._parts(node, ("allOf",))))
        return named > 1 or (named == 1 and sum("properties" in p for p in self._parts(node)) > 1)

    def _stray_names(self, node: Any) -> set[str]:
        """The names that a type with a list of fields requires, and does not list."""
        parts = self._parts(node, ("allOf",))
        lists = (part["required"] for part in parts if isinstance(part.get("required"), list))
        if not (required := {str(name) for names in lists for name in names}):
            return required
        if any(part.get("additionalProperties") or "patternProperties" in part for part in parts):
            return set()
        known = self.properties(node)
        is_closed = any(part.get("additionalProperties") is False for part in parts)
        return required - known.keys() if known or is_closed else set()

    def _differs_when_merged(self, node: Any, use: Use, hidden: frozenset[str]) -> bool:
        """Whether a named type is closed, or requires a field that is hidden around it."""
        newly_hidden = hidden and hidden - self._hidden_fields(node, use)
        return any(
            (use != "result" and part.get("additionalProperties") is False)
            or (
                isinstance(names := part.get("required"), list)
                and newly_hidden & {*map(str, names)}
            )
            for part in self._parts(node, ("allOf",))
        )

    def _hidden_fields(self, node: Any, use: Use) -> set[str]:
        flag = "writeOnly" if use == "result" else "readOnly"
        return {
            name
            for part in self._parts(node, ("allOf",))
            if isinstance(part.get("properties"), OBJECT)
            for name, schema in part["properties"].items()
            for each in self._parts(schema, ("allOf",))
            if flag in each and is_true(each[flag])
        }


def _names_fields(node: Mapping[str, Any]) -> bool:
    return "properties" in node or "required" in node


def _is_binary(node: Mapping[str, Any]) -> bool:
    is_raw = node.get("contentMediaType") and "contentEncoding" not in node
    is_raw = is_raw and not re.search("json|xml|^text/", str(node["contentMediaType"]))
    return bool(is_raw or node.get("type") == "file" or node.get("format") in ("binary", "file"))


def _plain_keywords(node: Mapping[str, Any], use: Use) -> dict[str, Any]:
    """The keywords that hold no schema. Whatever is ill-formed is left to the server to judge."""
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
        elif (keyword, type(value)) in (("pattern", str), ("uniqueItems", bool)):
            schema[keyword] = value
    for bound in ("minimum", "maximum"):
        if bound in schema and node.get(f"exclusive{bound.title()}") is True:
            schema[f"exclusive{bound.title()}"] = schema.pop(bound)
    if re.fullmatch(r"/\^.*/[a-z]*", schema.get("pattern", "")):  # A literal of JavaScript or Ruby.
        del schema["pattern"]
    values, kind = schema.get("enum", ()), schema.get("type")
    if values and kind == "string":  # YAML leaves the quotes off `1`.
        schema["enum"] = [json.dumps(v) if isinstance(v, int | float) else v for v in values]
    elif kind in ("array", "integer", "number", "boolean") and str in map(type, values):
        listed = ", ".join(map(str, schema.pop("enum")))  # It would refuse every value.
        schema["description"] = f"{schema.get('description', '')} Values: {listed}".strip()
    return schema | BINARY if _is_binary(node) else schema


def _data(value: Any) -> Any:
    try:
        return to_plain(value)
    except Unserialisable as error:
        raise OpenAPIError(f"a schema has a value that is no JSON: {error}") from None
