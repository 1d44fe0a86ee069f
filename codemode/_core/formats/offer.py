"""The tools that a request offers the model."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from codemode._core.catalog.catalog import Catalog, Layout
from codemode._core.catalog.missing import unknown_tool
from codemode._core.catalog.names import VENDOR_NAME
from codemode._core.formats.neutral import Item, Spec, as_list
from codemode._core.schema.document import BadSchemaError, Document
from codemode._core.tools import values

CODE_FIELD, TEXT_FIELD = "code", "input"

# A vendor refuses the whole request if a tool's schema has one of these at its root.
_NOT_AT_ROOT = ("allOf", "anyOf", "oneOf", "not", "enum", "const")
_MAX_BRANCH_DEPTH = 32

_WAIT = (
    "Get more output from a cell that is still running, or stop it. "
    "Use it only after a result that says `Script running with cell ID`."
)


def offer(catalog: Catalog, direct: Iterable[str], *, freeform: bool) -> list[Spec]:
    """The tools of cells, then the direct ones in order of name."""
    if isinstance(direct, str):
        raise TypeError(f"direct must be a list of names, as in [{direct!r}].")
    specs = cell_specs(catalog.layout, catalog.description.text, freeform=freeform)
    direct = [*direct, *catalog.for_model_alone()]
    chosen = {spec.name: spec for spec in (_direct_spec(catalog, n, freeform) for n in direct)}
    return specs + [chosen[name] for name in sorted(chosen)]


def cell_specs(layout: Layout, description: str, *, freeform: bool = False) -> list[Spec]:
    """`exec`, then `wait` if cells can yield."""
    code = _record({CODE_FIELD: _field("string", "The cell's JavaScript.")})
    specs = [Spec(layout.exec_name, description, code, prefers_text=freeform)]
    if layout.can_yield:
        fields = {
            "cell_id": _field("string", "From the result that said it is running."),
            "yield_time_ms": _field("integer", "How long to wait for it."),
            "max_tokens": _field("integer", "The most output to give."),
            "terminate": _field("boolean", "Stop the cell now."),
        }
        specs.append(Spec(layout.wait_name, _WAIT, _record(fields)))
    return specs


def _direct_spec(catalog: Catalog, wanted: str, freeform: bool) -> Spec:
    if (tool := catalog.find(wanted)) is None:
        raise ValueError(unknown_tool(wanted, catalog))
    if tool.callers == "cell":
        raise ValueError(f"Tool {tool.name!r} cannot be offered directly: it is for cells alone.")
    name = tool.name if VENDOR_NAME.fullmatch(tool.name) else catalog.cell_name(tool)
    if not VENDOR_NAME.fullmatch(name) or name in catalog.layout.reserved_names:
        raise ValueError(
            f"Tool {tool.name!r} cannot be offered directly. That takes a name of up to 64 "
            "letters, digits, _ and -, other than those of exec and wait."
        )
    if tool.is_freeform:
        parameters = _record({TEXT_FIELD: {"type": "string"}})
        return Spec(name, tool.description, parameters, prefers_text=freeform)
    schema = values.to_json_data(values.to_plain(tool.input_schema))
    schema = schema if isinstance(schema, dict) else {}
    if schema.get("type", "object") != "object":
        raise ValueError(f"Tool {tool.name!r} cannot be offered directly: it takes no object.")
    return _flattened(Spec(name, tool.description, {"type": "object", "properties": {}} | schema))


def properties_of(schema: Item) -> Item:
    properties = schema.get("properties")
    return properties if isinstance(properties, dict) else {}


def with_rules(spec: Spec, schema: Item, rules: Item) -> Spec:
    """Offer a looser schema, and put what it omits in the description.

    Calls are still validated against the tool's own schema.
    """
    text = json.dumps(rules, ensure_ascii=False, separators=(",", ":"))
    description = f"{spec.description}\n\nThe input must also match this JSON Schema: {text}"
    return replace(spec, description=description.lstrip(), parameters=schema)


def _flattened(spec: Spec) -> Spec:
    """Offer a union or an intersection as one object, with the properties of all its branches."""
    rules = {key: value for key, value in spec.parameters.items() if key in _NOT_AT_ROOT}
    if not rules:
        return spec
    fields = _FieldReader(spec.parameters).read(spec.parameters)
    schema = {key: value for key, value in spec.parameters.items() if key not in rules}
    schema.pop("unevaluatedProperties", None)  # Its meaning depends on the branches.
    schema["properties"] = {
        name: {"anyOf": list(variants.values())}
        if len(variants) > 1
        else next(iter(variants.values()))
        for name, variants in fields.variants.items()
    }
    schema["required"] = list(fields.required)
    into_rules = re.compile(rf'(?<="\$ref": "#/)(?=({"|".join(rules)})/)')
    if into_rules.search(json.dumps(schema)):  # Those references must still find their target.
        schema["$defs"] = {**schema.get("$defs", {}), "_root": rules}
        schema = json.loads(into_rules.sub("$defs/_root/", json.dumps(schema)))
    return with_rules(spec, schema, rules)


class _Fields(NamedTuple):
    variants: dict[str, Item]
    """For each property, the schemas that it may match, keyed by their JSON."""
    required: dict[str, None]
    """An ordered set."""


class _FieldReader:
    """Finds the properties that a schema's branches declare, and those that all inputs need."""

    def __init__(self, root: Item) -> None:
        self._document = Document(root)
        self._known: dict[int, _Fields] = {}

    def read(self, schema: object, depth: int = 0) -> _Fields:
        if not isinstance(schema, dict) or depth > _MAX_BRANCH_DEPTH:
            return _Fields({}, {})
        if id(schema) not in self._known:
            self._known[id(schema)] = _Fields({}, {})  # In case it refers to itself.
            self._known[id(schema)] = self._read(schema, depth + 1)
        return self._known[id(schema)]

    def _read(self, schema: Item, depth: int) -> _Fields:
        own = {name: {json.dumps(each): each} for name, each in properties_of(schema).items()}
        parts = [_Fields(own, dict.fromkeys(map(str, as_list(schema.get("required")))))]
        parts += (self.read(each, depth) for each in as_list(schema.get("allOf")))
        with suppress(BadSchemaError):
            if target := self._document.target(schema):
                parts.append(self.read(target[0], depth))
        for keyword in "anyOf", "oneOf":
            if options := [self.read(each, depth) for each in as_list(schema.get(keyword))]:
                parts.append(_any_of(options))
        # An input matches every part, so the first to declare a property is enough.
        variants: dict[str, Item] = {}
        for part in parts:
            variants |= {name: each for name, each in part.variants.items() if name not in variants}
        return _Fields(variants, dict.fromkeys(name for part in parts for name in part.required))


def _any_of(options: list[_Fields]) -> _Fields:
    variants: dict[str, Item] = {}
    for option in options:
        for name, schemas in option.variants.items():
            variants.setdefault(name, {}).update(schemas)
    always = (name for name in options[0].required if all(name in o.required for o in options))
    return _Fields(variants, dict.fromkeys(always))


def _field(kind: str, description: str) -> Item:
    return {"type": kind, "description": description}


def _record(fields: Item) -> Item:
    """An object that requires its first field."""
    required = list(fields)[:1]
    return {
        "type": "object",
        "properties": fields,
        "required": required,
        "additionalProperties": False,
    }
