"""Types as TypeScript text.

Text from a schema is escaped, so that it cannot end a comment, a string or a code fence.
"""

import inspect
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from codemode._core.schema.typescript.nodes import (
    NEVER,
    NULL,
    NUMBER,
    Array,
    Atom,
    Intersection,
    Named,
    Noted,
    Object,
    Tuple,
    Type,
    Union,
    aliases,
    references,
    split_note,
)

_INDENT = "  "
NO_COMMENT = "-"
_LARGEST_EXACT_NUMBER = 2**53
_LARGEST_LITERAL = 10**400

IDENTIFIER = re.compile(r"[A-Za-z_$][A-Za-z0-9_$]*")
# Controls, JavaScript's extra line ends, and lone surrogates, which UTF-8 cannot carry.
_UNPRINTABLE = r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"
_UNSAFE_IN_STRING = re.compile(_UNPRINTABLE + r"|`(?=``)|(?<=\*)/")
_UNSAFE_IN_COMMENT = re.compile(_UNPRINTABLE)
_FENCE = re.compile("`{3,}")


class Printer:
    """An object stays on one line unless there is a comment in it."""

    def __init__(self, name_of: Callable[[Named], str]) -> None:
        self._name_of = name_of

    def type(self, node: Type, indent: str = "") -> str:
        match node:
            case Atom(text):
                return text
            case Named():
                return self._name_of(node)
            case Noted(inner, note):
                return f"{comment(str(note), indent)} {self.type(inner, indent)}"
            case Array(item):
                return self.operand(item, indent) + "[]"
            case Tuple():
                return self._tuple(node, indent)
            case Object():
                return self._object(node, indent)
            case Union(members):
                return " | ".join(self.type(member, indent) for member in members)
            case Intersection(members):
                return " & ".join(self.operand(member, indent) for member in members)

    def definition(self, named: Named) -> str:
        body, note = split_note(named.body)
        statement = f"type {self._name_of(named)} = {self.type(body)};"
        return f"{comment(str(note))}\n{statement}" if note else statement

    def operand(self, node: Type, indent: str = "") -> str:
        text = self.type(node, indent)
        return f"({text})" if isinstance(split_note(node)[0], Union | Intersection) else text

    def _tuple(self, node: Tuple, indent: str) -> str:
        needs_labels = _needs_labels(node)
        items = []
        for place, item in enumerate(node.items):
            mark = "" if place < node.required else "?"
            if needs_labels:
                items.append(f"_{place}{mark}: {self.type(item, indent)}")
            else:
                items.append((self.operand if mark else self.type)(item, indent) + mark)
        if node.rest != NEVER:
            label = "rest: " if needs_labels else ""
            items.append(f"...{label}{self.operand(node.rest, indent)}[]")
        return f"[{', '.join(items)}]"

    def _object(self, node: Object, indent: str) -> str:
        if not node.fields and isinstance(node.rest, Atom):
            # Only for atoms: tsc refuses recursion through `Record`.
            return f"Record<string, {node.rest.text}>"
        members = [
            (property_name(field.name) + ("" if field.required else "?"), field.type)
            for field in node.fields
        ]
        if node.rest:
            members.append(("[key: string]", node.rest))
        inner = indent + _INDENT
        lines = [self._member(key, value, inner) for key, value in members]
        return self._braced(lines, indent)

    def _braced(self, lines: list[str], indent: str) -> str:
        if any("\n" in line for line in lines):
            return "{\n" + "".join(f"{indent}{_INDENT}{line}\n" for line in lines) + indent + "}"
        return f"{{ {' '.join(lines)} }}" if lines else "{}"

    def _member(self, key: str, value: Type, indent: str) -> str:
        value, note = split_note(value)
        if isinstance(value, Named):  # Its definition has a comment of its own.
            note = note.without_prose_of(split_note(value.body)[1])
        return self._commented(key, f"{key}: {self.type(value, indent)};", str(note), indent)

    def _commented(self, key: str, member: str, note: str, indent: str) -> str:
        return f"{comment(note, indent)}\n{indent}{member}" if note else member


class CompactPrinter(Printer):
    """For a model, which pays for each token. A field's usual comment is left to a legend."""

    def __init__(self, name_of: Callable[[Named], str], legend: Mapping[str, str]) -> None:
        super().__init__(name_of)
        self._legend = legend
        self.notes: dict[str, Counter[str]] = defaultdict(Counter)
        """The comments that it has met, by the name of their field."""

    def _braced(self, lines: list[str], indent: str) -> str:
        text = "".join(line if line[-1] == "\n" else f"{line} " for line in lines)
        return f"{{ {text}}}".replace(" \n", "\n") if lines else "{}"

    def _commented(self, key: str, member: str, note: str, indent: str) -> str:
        self.notes[name := key.removesuffix("?")][note] += 1
        if note == self._legend.get(name, ""):
            return member
        if "\n" in member or "\n" in note:
            return f"\n{line_comment(note or NO_COMMENT)}\n{member}\n"
        return f"\n{member} {line_comment(note or NO_COMMENT)}\n"


def _needs_labels(node: Tuple) -> bool:
    """tsc calls `type T = [T[]?]` circular, but neither `[_0?: T[]]` nor `[T?, T[]?]`."""
    if any(any(aliases(item)) for item in (*node.items, node.rest)):
        return False
    return any(any(references(item)) for item in (*node.items[node.required :], node.rest))


def scalar(value: str | float | None) -> Atom:
    match value:
        case None:
            return NULL
        case bool():
            return Atom("true" if value else "false")
        case str():
            return Atom(string_literal(value))
        case int() if abs(value) <= _LARGEST_EXACT_NUMBER:
            return Atom(str(int(value)))
        case int():
            return Atom(f"{int(value)}n" if abs(value) < _LARGEST_LITERAL else "bigint")
    return Atom(repr(float(value)).removesuffix(".0")) if math.isfinite(value) else NUMBER


def string_literal(text: str) -> str:
    return _UNSAFE_IN_STRING.sub(_escape, json.dumps(text, ensure_ascii=False))


def property_name(name: str) -> str:
    return name if IDENTIFIER.fullmatch(name) else string_literal(name)


def method_name(name: str) -> str:
    # Unquoted, `new(...)` would declare a constructor.
    return string_literal(name) if name == "new" else property_name(name)


def comment(text: str, indent: str = "") -> str:
    return "/** " + _safe(text).replace("*/", "*\\/").replace("\n", "\n" + indent) + " */"


def line_comment(text: str) -> str:
    return "// " + _safe(text).replace("\n", "\n// ")


def _safe(text: str) -> str:
    return _FENCE.sub(lambda fence: "'" * len(fence[0]), _UNSAFE_IN_COMMENT.sub(_escape, text))


def tidy(prose: str) -> str:
    """Drop the margin and blank lines that a docstring brings along."""
    lines = prose.strip().splitlines()
    if len(lines) < 2:
        return "".join(lines)
    return inspect.cleandoc("\n".join(line.rstrip() for line in lines if line.strip()))


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"
