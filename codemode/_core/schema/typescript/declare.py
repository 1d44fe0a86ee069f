"""A tool as TypeScript: in full for the model, or on one short line for an error message."""

import copy
import json
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

from codemode._core.schema.document import EVERY_KIND
from codemode._core.schema.typescript.abridged import abridged
from codemode._core.schema.typescript.names import Namespace, depth_first, type_name
from codemode._core.schema.typescript.nodes import (
    ANY_OBJECT,
    NEVER,
    UNKNOWN,
    Array,
    Intersection,
    Named,
    Note,
    Noted,
    Object,
    Type,
    Union,
    aliases,
    references,
    split_note,
    union,
)
from codemode._core.schema.typescript.printer import (
    NO_COMMENT,
    CompactPrinter,
    Printer,
    comment,
    line_comment,
    method_name,
    tidy,
)
from codemode._core.schema.typescript.reader import Reader
from codemode._core.tools.tool import Schema, Tool
from codemode._core.util.steps import step
from codemode._core.util.tasks import log
from codemode._core.util.text import first_sentence, shorten

MAX_SIGNATURE_LENGTH = 400
MAX_TYPE_LENGTH = 200
MAX_RESULT_LENGTH = 500
MAX_SUMMARY_LENGTH = 120
IN_BRIEF = "// The rest are in brief. A search gives all of a declaration."
_LEGEND = (
    f"// A field of one of these names means this, unless it has a comment ({NO_COMMENT} is none):"
)

_MAX_LEVELS = 3
_MAX_NAMES_INLINED = 8
_PRINTER = Printer(lambda named: type_name(named.name))

_NAMELESS = Printer(lambda named: _plainly(named))

_MAX_FAULTS_SHOWN = 3
# The levels that are kept of the arguments, of the result, and of notes. Arguments matter most.
_CUTS = ((9, 9, 9), (9, 4, 2), (6, 3, 2), (4, 2, 2), (6, 2, -1), (4, 2, -1), (3, 1, -1), (2, 0, -1))
_MAX_ABRIDGED_DOC = 300
_ABRIDGED = "Abridged. A search for its name with `limit: 1` has room for more."

_OBSERVED = "@returns As observed so far. The tool declares no type, so other results may differ."
_VAGUE = (UNKNOWN, ANY_OBJECT, Array(UNKNOWN), Array(ANY_OBJECT))

_abridge = partial(abridged, keep_names=True)


@dataclass(frozen=True, slots=True)
class _Method:
    doc: str
    parameter: str
    """`args`, `args?` or `input`."""
    input: Type
    output: Type

    def text(self, name: str, printer: Printer) -> str:
        parameter = f"{self.parameter}: {printer.type(self.input)}"
        return f"{method_name(name)}({parameter}): Promise<{printer.type(self.output)}>"


def declare(tools: Mapping[str, Tool]) -> str:
    """One `.d.ts` text for `tools`, whose keys are the names that a cell uses."""
    if len(tools) == 1:
        [(name, tool)] = tools.items()
        return declare_tool(name, tool) + "\n"
    namespace = Namespace()
    printer = Printer(namespace.name_of)
    definitions: list[str] = []
    members = []
    for name in sorted(tools):
        method = _method_of(tools[name])
        definitions += map(printer.definition, namespace.add([method.input, method.output]))
        members.append(f"{_doc_line(method)}{method.text(name, printer)};")
    return "\n".join([*definitions, "declare const tools: {", *members, "};\n"])


def declare_tool(name: str, tool: Tool) -> str:
    """The doc comment and declaration of one tool, after the types that it needs."""
    return _declared(name, _method_of(tool))


def compact_size(namespace: Namespace, name: str, tool: Tool) -> tuple[int, list[Named]]:
    """Give the most bytes that a tool adds to `declare_compactly`, and its types that are new."""
    method, printer = _method_of(tool), CompactPrinter(namespace.name_of, {})
    added = namespace.add([method.input, method.output])
    lines = [*map(printer.definition, added), _compact(name, method, printer)]
    return sum(len(line.encode()) + 1 for line in lines), added


def declare_compactly(in_full: Mapping[str, Tool], in_brief: Mapping[str, Tool]) -> str:
    """Write one block with all that `declare` says of the first tools, in fewer tokens."""
    namespace, methods = Namespace(), {name: _method_of(tool) for name, tool in in_full.items()}
    types = namespace.add(part for each in methods.values() for part in (each.input, each.output))

    def lines(printer: Printer) -> list[str]:
        members = [_compact(name, method, printer) for name, method in methods.items()]
        return [*map(printer.definition, types), "declare const tools: {", *members]

    text = lines(counting := CompactPrinter(namespace.name_of, {}))
    if legend := _usual_notes(counting.notes):
        entries = [line_comment(f"{field}: {note}") for field, note in legend.items()]
        text = [_LEGEND, *entries, *lines(CompactPrinter(namespace.name_of, legend))]
    briefs = [declare_briefly(name, tool) for name, tool in in_brief.items()]
    block = "\n".join([*text, *[IN_BRIEF] * bool(briefs), *briefs, "};"])
    if len(methods) == 1 and not briefs:  # As `declare_tool` has it, if nothing has a comment.
        block = re.sub(r"tools: \{\n(.*)\n\};$", r"tools: { \1 };", block)
    return block.replace("\n\n", "\n")


def declare_briefly(name: str, tool: Tool) -> str:
    """Write a member of `tools` with no comments but one sentence, and no named types."""
    method = _briefs.get(tool) or _briefs.setdefault(tool, _read(tool, 2, 1))
    for levels in 2, 1, 0:
        takes = _abridge(_inlined(method.input), levels)
        gives = _abridge(_inlined(method.output), min(levels, 1))
        if (
            len(text := replace(method, input=takes, output=gives).text(name, _NAMELESS))
            <= MAX_SIGNATURE_LENGTH
        ):
            break
    doc = " ".join(filter(None, [summary_of(tool), *_conduct(tool)]))
    return f"{text}; {line_comment(doc)}" if doc else f"{text};"


def summary_of(tool: Tool) -> str:
    return shorten(first_sentence(tool.description), MAX_SUMMARY_LENGTH)


def _compact(name: str, method: _Method, printer: Printer) -> str:
    return (
        (line_comment(method.doc) + "\n" if method.doc else "") + method.text(name, printer) + ";"
    )


def _usual_notes(notes: Mapping[str, Counter[str]]) -> dict[str, str]:
    """For each name of a field, the comment that it saves most to give once."""
    savings = {}
    for name, counts in sorted(notes.items()):
        saved, note = max((len(note) * (count - 1), note) for note, count in counts.items())
        savings[name, note] = saved - len(name) - 8 * (counts[""] + 1)
    usual = {key: saved for key, saved in savings.items() if saved > 0}
    return dict(usual.keys()) if sum(usual.values()) > len(_LEGEND) else {}


def _plainly(named: Named) -> str:
    body = _abridge(named.body, 0)
    return "unknown" if any(references(body)) else _NAMELESS.operand(body)


def _conduct(tool: Tool) -> list[str]:
    asks = "May need approval." if callable(tool.approval) else "Needs approval."
    return [asks] * bool(tool.approval) + ["Ends the cell, as your final answer."] * bool(
        tool.final
    )


def fitted(tools: Mapping[str, Tool], declarations: Sequence[str], room: int) -> list[str]:
    """The tools' declarations, cut down to `room` bytes of JSON. The first are cut least."""
    share = room // (2 * len(tools))
    reserved = [min(share, json_size(text)) for text in declarations]
    kept = []
    for (name, tool), whole in zip(tools.items(), declarations, strict=True):
        del reserved[0]
        for text in chain([whole], _shorter_declarations(name, tool, is_alone=len(tools) == 1)):
            step()
            if json_size(text) <= room - sum(reserved):
                break
        kept.append(text)
        room -= json_size(text)
    return kept


def json_size(value: object) -> int:
    return len(json.dumps(value))


def _shorter_declarations(name: str, tool: Tool, *, is_alone: bool) -> Iterator[str]:
    """Ever shorter forms of `declare_tool`'s text. The last is only the signature."""
    method = _method_of(tool)
    doc = f"{shorten(method.doc, _MAX_ABRIDGED_DOC)}\n{'Abridged.' if is_alone else _ABRIDGED}"
    for takes, gives, notes in _CUTS:
        cut = abridged(method.input, takes, notes), abridged(method.output, gives, notes - 1)
        yield _declared(name, _Method(doc, method.parameter, *cut))
    yield comment(f"{doc}\n{signature(name, tool)}")


def _declared(name: str, method: _Method) -> str:
    namespace = Namespace()
    printer = Printer(namespace.name_of)
    added = namespace.add([method.input, method.output])
    declaration = f"{_doc_line(method)}declare const tools: {{ {method.text(name, printer)}; }};"
    return "\n".join([*map(printer.definition, added), declaration])


def _doc_line(method: _Method) -> str:
    return comment(method.doc) + "\n" if method.doc else ""


def signature(name: str, tool: Tool) -> str:
    """Such as `add(args: { a: number; b: number; }): Promise<number>`."""
    method = _method_of(tool)

    def line(levels: int) -> str:
        takes = _abridge(_inlined(method.input), levels)
        gives = _abridge(method.output, levels if levels > 1 else 0)
        return replace(method, input=takes, output=gives).text(name, _PRINTER)

    return _fullest(line, MAX_SIGNATURE_LENGTH)


def type_text(schema: Schema, root: Schema) -> str:
    """The type of `schema`, which is a part of `root`, such as `"asc" | "desc"`."""
    node = _inlined(Reader(root, "args").read(schema))
    return _fullest(lambda levels: _PRINTER.type(_abridge(node, levels)), MAX_TYPE_LENGTH)


def declares_result(tool: Tool) -> bool:
    """Whether it says more of its result than that it is an object or a list."""
    if tool.output_schema is None:
        return False
    output = _method_of(tool).output
    members = output.members if isinstance(output, Union) else (output,)
    return not any(split_note(member)[0] in _VAGUE for member in members)


def with_observed_result(tool: Tool, result: Type) -> Tool:
    """A copy that is declared with this result. Its schemas, and so its calls, are as before."""
    method, shown = _method_of(tool), copy.copy(tool)
    doc = f"{method.doc}\n{_OBSERVED}".lstrip()
    _methods[shown] = _briefs[shown] = replace(method, doc=doc, output=result)
    return shown


def result_text(result: Type) -> str:
    """On one short line."""
    if len(whole := _PRINTER.type(result)) <= MAX_RESULT_LENGTH:
        return whole
    return _fullest(lambda levels: _PRINTER.type(_abridge(result, levels)), MAX_RESULT_LENGTH)


def _fullest(line: Callable[[int], str], length: int) -> str:
    """The line with the most levels of objects that fits in `length`."""
    for levels in range(_MAX_LEVELS, 1, -1):
        if len(text := line(levels)) <= length:
            return text
    return shorten(line(1), length)


def _inlined(root: Type) -> Type:
    """Put definitions in place of the outermost names, since a name alone explains nothing."""
    allowance = _MAX_NAMES_INLINED

    def visit(node: Type) -> Type:
        nonlocal allowance
        match node:
            case Named() if allowance:
                allowance -= 1
                return visit(node.body)
            case Noted(inner):
                return visit(inner)
            case Union(members):
                return union([visit(member) for member in members])
        return node

    return visit(root)


_methods: WeakKeyDictionary[Tool, _Method] = WeakKeyDictionary()
_briefs: WeakKeyDictionary[Tool, _Method] = WeakKeyDictionary()


def _method_of(tool: Tool) -> _Method:
    if tool not in _methods:
        _methods[tool] = _read(tool)
    return _methods[tool]


def _read(tool: Tool, input_levels: float = math.inf, output_levels: float = math.inf) -> _Method:
    input_schema = tool.input_schema
    output_schema = True if tool.output_schema is None else tool.output_schema
    inputs = Reader(input_schema, f"{tool.name} args", input_levels)
    outputs = Reader(output_schema, f"{tool.name} result", output_levels)
    kinds = ("object",) if _lists_arguments(input_schema) else EVERY_KIND
    takes, input_note = split_note(inputs.read(input_schema, kinds))
    gives, output_note = split_note(outputs.read(output_schema))
    if faults := list(dict.fromkeys(inputs.faults + outputs.faults)):
        reasons = "; ".join(faults[:_MAX_FAULTS_SHOWN])
        log.warning("Part of the schema of tool %r is shown as unknown: %s.", tool.name, reasons)

    if takes == Object(rest=NEVER) or (takes == ANY_OBJECT and _lists_none(input_schema)):
        takes = Object()
    parameter = "input" if tool.is_freeform else "args?" if _admits_empty(takes) else "args"
    description = "\n".join([tidy(tool.description), *_conduct(tool)]).strip()
    return _Method(_doc(description, input_note, output_note), parameter, takes, gives)


def _doc(description: str, input_note: Note, output_note: Note) -> str:
    lines = [description] if description else []
    for tag, note in (("@param args", input_note), ("@returns", output_note)):
        if unsaid := Note(tuple(p for p in note.prose if p not in description), note.facts):
            lines.append(f"{tag} {unsaid}")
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
