"""The tools that a request offers the model."""

from collections.abc import Iterable
from typing import Any

from codemode.catalog.catalog import Catalog, Layout
from codemode.catalog.names import VENDOR_NAME
from codemode.dispatch.dispatcher import unknown_tool
from codemode.formats.neutral import Item, Spec
from codemode.tools import values

CODE_FIELD, TEXT_FIELD = "code", "input"

_WAIT = (
    "Get more output from a cell that is still running, or stop it. "
    "Use it only after a result that says `Script running with cell ID`."
)


def offer(catalog: Catalog, direct: Iterable[str], *, freeform: bool) -> list[Spec]:
    """The tools of cells, then the direct ones in order of name."""
    if isinstance(direct, str):
        raise TypeError(f"direct must be a list of names, as in [{direct!r}].")
    specs = cell_specs(catalog.layout, catalog.description.text, freeform=freeform)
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
    return Spec(name, tool.description, {"type": "object", "properties": {}} | schema)


def _field(kind: str, description: str) -> Item:
    return {"type": kind, "description": description}


def _record(fields: dict[str, Any]) -> Item:
    """An object that requires its first field."""
    required = list(fields)[:1]
    return {
        "type": "object",
        "properties": fields,
        "required": required,
        "additionalProperties": False,
    }
