"""For kept variables: the names that a cell declares, and how to make its functions again.

The engine does not say what a function has closed over. So its text is found in the code that has
run, and it is refused if it uses a name that any scope around it binds, but for the top level.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tree_sitter import Node

from codemode._core.sandbox.source.draft import Draft, Edit
from codemode._core.sandbox.source.statements import Literal, outline
from codemode._core.sandbox.source.typescript import descendants, parse

_MAYBE_DECLARED = re.compile(
    r"(?:\b(?:const|let|var|function|class)\b|[,:\[{*/\n]|\.\.\.)\s*+(?=((?!\d)[\w$]++))"
)

_DECLARATIONS = {"function_declaration", "generator_function_declaration"}
_EXPRESSIONS = {"function_expression", "generator_function"}
_FUNCTIONS = {*_DECLARATIONS, *_EXPRESSIONS, "arrow_function", "method_definition"}
_CLASSES = {"class", "class_declaration"}
_NAMES = {
    *("identifier", "type_identifier", "private_property_identifier"),
    *("shorthand_property_identifier", "shorthand_property_identifier_pattern"),
    *("this", "super", "meta_property"),
}
_TARGETS = {
    "variable_declarator": "name",
    "required_parameter": "pattern",
    "pair_pattern": "value",
    "assignment_pattern": "left",
    "object_assignment_pattern": "left",
}
"""The part of a node that holds the names that it binds."""
_WELL_KNOWN_KEY = re.compile(r"\[\s*(?:Symbol\.\w+|\"[^\"]*\"|'[^']*'|\d+)\s*\]")
_ANY_NAME = "with"


def maybe_declared(source: str) -> list[str]:
    """Every name that the top level declares, among others. The engine tells which are which."""
    literals: list[Literal] = []
    outline(source, literals)
    code = Draft(source).edited((each.start, each.end, "") for each in literals).text
    return list(dict.fromkeys(_MAYBE_DECLARED.findall(code)))


def is_assigned_first(source: str, name: str) -> bool:
    """Whether the first statement to mention a name gives it a value, and does not read it."""
    word = rf"(?<![\w$.]){re.escape(name)}(?![\w$])"
    first = re.search(word + r"(\s*=(?![=>])|\s+(?:of|in)\b)?([^;\n]*)", source)
    return bool(first and first[1] and not re.search(word, first[2]))


class Recipe(NamedTuple):
    kind: str
    """For a "class", `code` gives a function of its parent; for a "method", an object with it."""
    code: str
    has_private_members: bool = False


class Unkeepable(Exception):
    """The message names a kind of value, such as "a function that..."."""


class Scopes:
    """The code that one worker has run: its cell, and the functions that it has made again."""

    def __init__(self, cell: str) -> None:
        self._cell = _Code(cell)
        self._restored: list[_Code] = []

    def add(self, code: str) -> None:
        self._restored.append(_Code(code))

    def recipe(self, text: str, line: int) -> Recipe:
        """For the function with this text. `line` is within it, if it was written in the cell."""
        in_cell = list(self._cell.find(text))
        found = [
            each
            for each in in_cell
            if each.node.start_point[0] < line <= each.node.end_point[0] + 1
        ]
        found = found or [each for code in self._restored for each in code.find(text)] or in_cell
        if not found:
            raise Unkeepable("a function that was bound, built in, or made from a string")
        for function in found:  # It could be any of them.
            function.check()
        return found[0].recipe()


class _Code:
    def __init__(self, source: str) -> None:
        self.source = source
        self._bindings: dict[Node, set[str]] = {}

    @cached_property
    def _root(self) -> Node:
        return parse(self.source)

    def text(self, node: Node | None) -> str:
        return self.source[node.start_byte : node.end_byte] if node else ""

    def find(self, text: str) -> Iterator["_Function"]:
        start = -1
        while (start := self.source.find(text, start + 1)) >= 0:
            end = start + len(text)
            node = self._root.descendant_for_byte_range(start, end)
            if node is None or node.type not in _FUNCTIONS | _CLASSES:
                continue
            # The text of a method leaves out its `static`.
            before = self.source[node.start_byte : start].strip()
            if before in ("", "static") and _end_of(node) == end:
                yield _Function(self, node, start, end)

    def bindings(self, scope: Node) -> set[str]:
        """The names that a node binds for the code inside it."""
        if scope not in self._bindings:
            self._bindings[scope] = set(self._bound_by(scope))
        return self._bindings[scope]

    def _bound_by(self, node: Node) -> Iterator[str]:
        kind, field = node.type, node.child_by_field_name
        if kind in _FUNCTIONS:
            yield from self._names_in(field("parameters") or field("parameter"))
            yield from self._hoisted_in(field("body"))
            yield from () if kind == "arrow_function" else ("this", "arguments", "new.target")
        if kind in (*_EXPRESSIONS, "class"):
            yield self.text(field("name"))
        elif kind in ("statement_block", "switch_body", "for_statement"):
            yield from self._declared_in(node)
        elif kind == "for_in_statement" and self.text(field("kind")) in ("let", "const"):
            yield from self._names_in(field("left"))
        elif kind == "catch_clause":
            yield from self._names_in(field("parameter"))
        elif kind == "class_static_block":
            yield from self._hoisted_in(node)
        elif kind == "class_body":
            yield from ("this", "super", *self.private_names(node))
        elif kind == "object":
            yield "super"
        elif kind == "with_statement":
            yield _ANY_NAME

    def private_names(self, body: Node) -> list[str]:
        names = (self.text(member.child_by_field_name("name")) for member in body.named_children)
        return [name for name in names if name.startswith("#")]

    def _declared_in(self, block: Node) -> Iterator[str]:
        for child in block.named_children:
            if child.type == "lexical_declaration":
                yield from self._names_in(child)
            elif child.type in (*_DECLARATIONS, "class_declaration"):
                yield self.text(child.child_by_field_name("name"))
            elif child.type in ("switch_case", "switch_default"):
                yield from self._declared_in(child)

    def _hoisted_in(self, body: Node | None) -> Iterator[str]:
        pending = [body] if body else []
        while pending:
            node = pending.pop()
            field = node.child_by_field_name
            if node.type == "variable_declaration":
                yield from self._names_in(node)
            elif node.type == "for_in_statement" and self.text(field("kind")) == "var":
                yield from self._names_in(field("left"))
            elif node.type == "function_declaration":
                yield self.text(field("name"))
            if node.type not in _FUNCTIONS:
                pending += node.named_children

    def _names_in(self, pattern: Node | None) -> Iterator[str]:
        pending = [pattern]
        while pending:
            if (node := pending.pop()) is None:
                continue
            if node.type in _NAMES:
                yield self.text(node)
            elif node.type in _TARGETS:
                pending.append(node.child_by_field_name(_TARGETS[node.type]))
            else:
                pending += node.named_children


class _Function:
    """A function or a class, where it was written."""

    def __init__(self, code: _Code, node: Node, start: int, end: int) -> None:
        self.node = node
        self._code, self._start, self._end = code, start, end
        self._around: list[Node] = []  # From the inside out.
        while parent := (self._around[-1] if self._around else node).parent:
            self._around.append(parent)

    def check(self) -> None:
        if self.node.has_error or any(scope.is_error for scope in self._around):
            raise Unkeepable("a function whose text could not be read")
        local = set[str]().union(*map(self._code.bindings, self._around))
        for name in self._free_names() if local else ():
            if name in local or _ANY_NAME in local or name == "eval":
                raise Unkeepable(f"a function that uses `{name[:60]}` of a local scope")

    def recipe(self) -> Recipe:
        node, code = self.node, self._code
        name, body = map(node.child_by_field_name, ("name", "body"))
        if node.type in _CLASSES and body:
            text = self._edited(list(self._without_effects(body)))
            return Recipe("class", f"(__parent__) => ({text})", bool(code.private_names(body)))
        kind, edits = "function", []
        if name and node.type == "method_definition":
            kind, edits = "method", [(name.start_byte, name.end_byte, " method")]
        elif name and node.type in _DECLARATIONS and self._mentions(code.text(name)) > 1:
            # Inside an expression, its name would no longer stand for the variable.
            edits = [(name.start_byte, name.end_byte, "")]
        text = self._edited(edits)
        text = f"({{{text}}})" if kind == "method" else f"({text})"
        if any(map(self._is_strict, self._around)):
            text = f'(() => {{ "use strict"; return {text} }})()'
        return Recipe(kind, text)

    def _free_names(self) -> Iterator[str]:
        code = self._code
        pending: list[tuple[Node, tuple[set[str], ...]]] = [(self.node, ())]
        while pending:
            node, scopes = pending.pop()
            if node.type in _NAMES and not any(code.text(node) in scope for scope in scopes):
                yield code.text(node)
            # The parent class is kept by value, and a declaration's own name is no use of it.
            is_own = node == self.node
            name = node.child_by_field_name("name") if is_own else None
            inner = (*scopes, bound) if (bound := code.bindings(node)) else scopes
            pending += (
                (child, inner)
                for child in node.named_children
                if child != name and not (is_own and child.type == "class_heritage")
            )

    def _without_effects(self, body: Node) -> Iterator[Edit]:
        """Defining a class again must run none of its code. Its static fields are kept by value."""
        for child in self.node.named_children:
            if child.type == "class_heritage":
                yield child.start_byte, child.end_byte, "extends __parent__ "
        for member in body.named_children:
            key, value = map(member.child_by_field_name, ("name", "value"))
            name = self._code.text(key)
            if name.startswith("[") and not _WELL_KNOWN_KEY.fullmatch(name):
                raise Unkeepable("a class with a computed key")
            if member.type == "class_static_block":
                yield member.start_byte, member.end_byte, ";"
            elif member.type == "public_field_definition" and member.children[0].type == "static":
                if name.startswith("#"):
                    raise Unkeepable(f"a class with the private static field `{name[:60]}`")
                if value:
                    yield value.start_byte, value.end_byte, "undefined;"

    def _mentions(self, name: str) -> int:
        names = (node for node in descendants(self.node) if node.type in _NAMES)
        return sum(self._code.text(node) == name for node in names)

    def _is_strict(self, scope: Node) -> bool:
        if scope.type not in ("program", "statement_block"):
            return scope.type == "class_body"
        first = next((child for child in scope.named_children if child.type != "comment"), None)
        return self._code.text(first).rstrip("; ") in ('"use strict"', "'use strict'")

    def _edited(self, edits: list[Edit]) -> str:
        text, start = self._code.source[self._start : self._end], self._start
        return Draft(text).edited((at - start, end - start, new) for at, end, new in edits).text


def _end_of(node: Node) -> int:
    """The parser counts a comment that follows a block as part of it."""
    while children := [child for child in node.children if child.type != "comment"]:
        node = children[-1]
    return node.end_byte
