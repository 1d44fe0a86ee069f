"""Types on one short line without comments, for error messages."""

from collections.abc import Callable
from dataclasses import replace

from codemode.declarations.method import method_of
from codemode.declarations.names import type_name
from codemode.declarations.nodes import (
    OBJECT,
    Array,
    Intersection,
    Named,
    Noted,
    Object,
    Tuple,
    Type,
    Union,
    intersection,
    union,
)
from codemode.declarations.printer import Printer
from codemode.declarations.reader import Reader
from codemode.declarations.text import shorten
from codemode.tools.tool import Schema, Tool

MAX_SIGNATURE_LENGTH = 400
MAX_TYPE_LENGTH = 200

_MAX_LEVELS = 3
_MAX_NAMES_SPELLED_OUT = 8
_PRINTER = Printer(lambda named: type_name(named.name))


def signature(name: str, tool: Tool) -> str:
    """Such as `add(args: { a: number; b: number; }): Promise<number>`."""
    method = method_of(tool)

    def line(levels: int) -> str:
        takes = _sketch(_spell_out(method.input), levels)
        gives = _sketch(method.output, levels if levels > 1 else 0)
        return replace(method, input=takes, output=gives).text(name, _PRINTER)

    return _fullest(line, MAX_SIGNATURE_LENGTH)


def type_text(schema: Schema, root: Schema) -> str:
    """The type of `schema`, which is a part of `root`, such as `"asc" | "desc"`."""
    node = _spell_out(Reader(root, "args").read(schema))
    return _fullest(lambda levels: _PRINTER.type(_sketch(node, levels)), MAX_TYPE_LENGTH)


def _fullest(line: Callable[[int], str], length: int) -> str:
    """The line with the most levels of objects that fits in `length`."""
    for levels in range(_MAX_LEVELS, 1, -1):
        if len(text := line(levels)) <= length:
            return text
    return shorten(line(1), length)


def _spell_out(root: Type) -> Type:
    """Put definitions in place of the outermost names, since a name alone explains nothing."""
    allowance = _MAX_NAMES_SPELLED_OUT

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


def _sketch(node: Type, levels: int) -> Type:
    """`node` without notes, and with `object` for the objects below `levels`."""
    match node:
        case Noted(inner):
            return _sketch(inner, levels)
        case Array(item):
            return Array(_sketch(item, levels))
        case Tuple(items, required, rest):
            return Tuple(tuple(_sketch(i, levels) for i in items), required, _sketch(rest, levels))
        case Object(fields, _) if fields and levels <= 0:
            return OBJECT
        case Object(fields, rest):
            sketched = (replace(field, type=_sketch(field.type, levels - 1)) for field in fields)
            return Object(tuple(sketched), rest and _sketch(rest, levels - 1))
        case Union(members):
            return union(_sketch(member, levels) for member in members)
        case Intersection(members):
            return intersection(_sketch(member, levels) for member in members)
    return node
