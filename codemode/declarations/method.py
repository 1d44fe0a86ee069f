"""A tool as a TypeScript method, read once from its schemas."""

from collections.abc import Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from codemode._util.tasks import log
from codemode.declarations.kinds import EVERY_KIND
from codemode.declarations.linking import depth_first
from codemode.declarations.nodes import (
    ANY_OBJECT,
    NEVER,
    UNKNOWN,
    Intersection,
    Named,
    Note,
    Noted,
    Object,
    Type,
    Union,
    aliases,
    split_note,
)
from codemode.declarations.printer import Printer
from codemode.declarations.reader import Reader
from codemode.declarations.text import method_name, tidy
from codemode.tools.tool import Tool

_MAX_FAULTS_SHOWN = 3


@dataclass(frozen=True, slots=True)
class Method:
    doc: str
    parameter: str
    """`args`, `args?` or `input`."""
    input: Type
    output: Type

    def text(self, name: str, printer: Printer) -> str:
        parameter = f"{self.parameter}: {printer.type(self.input)}"
        return f"{method_name(name)}({parameter}): Promise<{printer.type(self.output)}>"


_methods: WeakKeyDictionary[Tool, Method] = WeakKeyDictionary()


def method_of(tool: Tool) -> Method:
    if tool not in _methods:
        _methods[tool] = _read(tool)
    return _methods[tool]


def _read(tool: Tool) -> Method:
    input_schema = tool.input_schema
    output_schema = True if tool.output_schema is None else tool.output_schema
    inputs = Reader(input_schema, f"{tool.name} args")
    outputs = Reader(output_schema, f"{tool.name} result")
    kinds = ("object",) if _lists_arguments(input_schema) else EVERY_KIND
    takes, input_note = split_note(inputs.read(input_schema, kinds))
    gives, output_note = split_note(outputs.read(output_schema))
    if faults := list(dict.fromkeys(inputs.faults + outputs.faults)):
        reasons = "; ".join(faults[:_MAX_FAULTS_SHOWN])
        log.warning("Part of the schema of tool %r is shown as unknown: %s.", tool.name, reasons)

    if takes == Object(rest=NEVER) or (takes == ANY_OBJECT and _lists_none(input_schema)):
        takes = Object()
    parameter = "input" if tool.is_freeform else "args?" if _admits_empty(takes) else "args"
    return Method(_doc(tidy(tool.description), input_note, output_note), parameter, takes, gives)


def _doc(description: str, input_note: Note, output_note: Note) -> str:
    lines = [description] if description else []
    for tag, note in (("@param args", input_note), ("@returns", output_note)):
        if news := Note(tuple(p for p in note.prose if p not in description), note.facts):
            lines.append(f"{tag} {news}")
    return "\n".join(lines)


def _lists_arguments(schema: object) -> bool:
    """Authors leave `"type": "object"` out of an input schema, since it goes without saying."""
    if not isinstance(schema, Mapping) or "type" in schema:
        return False
    choices = [schema.get(keyword) for keyword in ("allOf", "anyOf", "oneOf")]
    return _has_fields(schema) or any(
        isinstance(branches, list) and branches and all(map(_has_fields, branches))
        for branches in choices
    )


def _lists_none(schema: object) -> bool:
    """The usual way to write a tool without arguments."""
    if not isinstance(schema, Mapping):
        return False
    return schema.get("properties") == {} and "additionalProperties" not in schema


def _has_fields(schema: object) -> bool:
    return isinstance(schema, Mapping) and ("properties" in schema or "required" in schema)


def _admits_empty(root: Type) -> bool:
    """Whether `{}`, which a call with no argument passes, is of this type."""
    verdicts: dict[Named, bool] = {}

    def admits(node: Type) -> bool:
        match node:
            case Named():
                return verdicts[node]
            case Noted(inner):
                return admits(inner)
            case Object(fields):
                return not any(field.required for field in fields)
            case Union(members):
                return any(map(admits, members))
            case Intersection(members):
                return all(map(admits, members))
        return node == UNKNOWN

    for named in depth_first(aliases(root), lambda named: aliases(named.body), set()):
        verdicts[named] = admits(named.body)
    return admits(root)
