"""Types as TypeScript text."""

from collections.abc import Callable

from codemode.declarations.nodes import (
    NEVER,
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
from codemode.declarations.text import comment, property_name

_INDENT = "  "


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
                return self._operand(item, indent) + "[]"
            case Tuple():
                return self._tuple(node, indent)
            case Object():
                return self._object(node, indent)
            case Union(members):
                return " | ".join(self.type(member, indent) for member in members)
            case Intersection(members):
                return " & ".join(self._operand(member, indent) for member in members)

    def definition(self, named: Named) -> str:
        body, note = split_note(named.body)
        statement = f"type {self._name_of(named)} = {self.type(body)};"
        return f"{comment(str(note))}\n{statement}" if note else statement

    def _operand(self, node: Type, indent: str) -> str:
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
                items.append((self._operand if mark else self.type)(item, indent) + mark)
        if node.rest != NEVER:
            label = "rest: " if needs_labels else ""
            items.append(f"...{label}{self._operand(node.rest, indent)}[]")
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
        if any("\n" in line for line in lines):
            return "{\n" + "".join(f"{inner}{line}\n" for line in lines) + indent + "}"
        return f"{{ {' '.join(lines)} }}" if lines else "{}"

    def _member(self, key: str, value: Type, indent: str) -> str:
        value, note = split_note(value)
        if isinstance(value, Named):  # Its definition has a comment of its own.
            note = note.without_prose_of(split_note(value.body)[1])
        member = f"{key}: {self.type(value, indent)};"
        return f"{comment(str(note), indent)}\n{indent}{member}" if note else member


def _needs_labels(node: Tuple) -> bool:
    """tsc calls `type T = [T[]?]` circular, but neither `[_0?: T[]]` nor `[T?, T[]?]`."""
    if any(any(aliases(item)) for item in (*node.items, node.rest)):
        return False
    return any(any(references(item)) for item in (*node.items[node.required :], node.rest))
