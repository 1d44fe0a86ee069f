"""Finds a call to a missing tool that must fail its cell, after something else has taken effect.

Whatever is in doubt runs: a branch, a loop's body, a `try`, a callback, and all that follows a
`return` or an `exit`.
"""

import re
from bisect import bisect
from collections.abc import Collection, Iterator

from tree_sitter import Node

from codemode._core.sandbox.source.typescript import descendants, parse

_MAX_SOURCE_LENGTH = 100_000  # The tree of a longer one would count against the cell's limits.
_MAX_NESTING = 2  # Of entry points, such as `main`.

_FUNCTIONS = {
    *("arrow_function", "function_expression", "function_declaration", "method_definition"),
    *("generator_function", "generator_function_declaration"),
}
_WHOLE = {
    *("expression_statement", "lexical_declaration", "variable_declaration", "return_statement"),
    *("parenthesized_expression", "sequence_expression", "unary_expression", "await_expression"),
    *("array", "object", "pair", "spread_element", "template_string", "template_substitution"),
    "arguments",
}
_FIELDS = {
    "variable_declarator": ("value",),
    "assignment_expression": ("right",),
    "binary_expression": ("left", "right"),
    "ternary_expression": ("condition",),
    "member_expression": ("object",),
    "subscript_expression": ("object",),
    "call_expression": ("function", "arguments"),
    "new_expression": ("arguments",),
    "if_statement": ("condition",),
    "while_statement": ("condition",),
    "for_in_statement": ("right",),
}
"""The parts of a node that are evaluated whenever it is."""
_CALLEE = re.compile(r"tools\s*\.\s*([\w$]+)")
_METHOD_CALL = re.compile(r"\s*\.\s*[\w$]+\s*\(")
_ESCAPE_HATCHES = {"eval", "Function", "globalThis"}


def doomed_call(source: str, missing: Collection[str]) -> tuple[str, int] | None:
    """The name and the offset of the call. `source` is the body of a function, and compiles."""
    if len(source) > _MAX_SOURCE_LENGTH or (root := parse(source)).has_error:
        return None
    cell = _Cell(source, root)
    if not cell.is_plain():
        return None
    for call in cell.awaited_in(root, _MAX_NESTING):
        callee = _CALLEE.fullmatch(cell.text(call.child_by_field_name("function")))
        if callee and callee[1] in missing and cell.has_effect_before(call):
            return callee[1], call.start_byte + callee.start(1)
    return None


class _Cell:
    def __init__(self, source: str, root: Node) -> None:
        self._source, self._root = source, root
        self._mentions: dict[str, list[Node]] = {}
        for node in descendants(root):
            if "identifier" in node.type and node.type != "property_identifier":
                self._mentions.setdefault(self.text(node), []).append(node)
        self._starts = [statement.start_byte for statement in root.named_children]
        self._functions = dict(self._top_level_functions())
        self._with_functions = {self._statement_at(each) for each in self._functions.values()}

    def text(self, node: Node | None) -> str:
        return self._source[node.start_byte : node.end_byte] if node else ""

    def is_plain(self) -> bool:
        """Whether `tools` is surely ours, and unchanged: the cell only calls its methods."""
        return _ESCAPE_HATCHES.isdisjoint(self._mentions) and all(
            _METHOD_CALL.match(self._source, node.end_byte)
            for node in self._mentions.get("tools", ())
        )

    def has_effect_before(self, call: Node) -> bool:
        """If not, the cell may as well run, and its report then has all that it printed."""
        effects = (*self._mentions["tools"], *self._mentions.get("store", ()))
        return any(
            node.start_byte != call.start_byte and self._may_precede(node, call) for node in effects
        )

    def awaited_in(self, body: Node, nesting: int) -> Iterator[Node]:
        """The calls that `body` is sure to await, with nothing to catch their failure."""
        for statement in body.named_children:
            for call in self._awaited(statement):
                if any(self._may_precede(node, call) for node in self._mentions.get("exit", ())):
                    return
                yield call
                if nesting and (inner := self._body_of(call.child_by_field_name("function"))):
                    yield from self.awaited_in(inner, nesting - 1)
            if _may_return(statement):
                return

    def _awaited(self, statement: Node) -> Iterator[Node]:
        pending = [(statement, False)]
        while pending:
            node, is_awaited = pending.pop()
            parts = [(part, False) for part in self._sure_parts(node)]
            if node.type in ("await_expression", "return_statement") or (
                is_awaited and node.type == "parenthesized_expression"
            ):
                parts = [(part, True) for part, _ in parts]
            elif is_awaited and node.type == "call_expression":
                yield node
                parts = [(item, True) for item in self._items_of_all(node)] or parts
            pending += reversed(parts)

    def _sure_parts(self, node: Node) -> list[Node]:
        if node.type in _WHOLE:
            return node.named_children
        parts = [part for f in _FIELDS.get(node.type, ()) if (part := node.child_by_field_name(f))]
        if len(parts) == 2:
            head = self._source[node.start_byte : parts[1].start_byte]
            operator = self.text(node.child_by_field_name("operator"))
            if "?." in head or operator in ("&&", "||", "??"):
                return parts[:1]
        return parts

    def _items_of_all(self, call: Node) -> list[Node]:
        """Of `Promise.all([a, b])`, which fails if any of them does."""
        callee, arguments = map(call.child_by_field_name, ("function", "arguments"))
        if self.text(callee) != "Promise.all" or not (arguments and arguments.named_children):
            return []
        items = arguments.named_children[0]
        return items.named_children if items.type == "array" else []

    def _body_of(self, callee: Node | None) -> Node | None:
        """Of a function that is called where it is written, or whose name has no other use."""
        if callee and callee.type == "parenthesized_expression":
            callee = callee.named_children[0]
        elif len(self._mentions.get(name := self.text(callee), ())) == 2:
            callee = self._functions.get(name)
        if not callee or callee.type not in _FUNCTIONS or "generator" in callee.type:
            return None
        body = callee.child_by_field_name("body")
        return body if body and body.type == "statement_block" else None

    def _top_level_functions(self) -> Iterator[tuple[str, Node]]:
        for statement in self._root.named_children:
            if statement.type in _FUNCTIONS:
                yield self.text(statement.child_by_field_name("name")), statement
            elif statement.type == "lexical_declaration":
                for declarator in statement.named_children:
                    value = declarator.child_by_field_name("value")
                    if value and value.type in _FUNCTIONS:
                        yield self.text(declarator.child_by_field_name("name")), value

    def _may_precede(self, node: Node, call: Node) -> bool:
        """Later text may run first in the same statement, or where either is in a function."""
        if node.start_byte < call.end_byte:
            return True
        here, there = self._statement_at(call), self._statement_at(node)
        return here == there or not self._with_functions.isdisjoint((here, there))

    def _statement_at(self, node: Node) -> int:
        return bisect(self._starts, node.start_byte)


def _may_return(statement: Node) -> bool:
    pending = [statement]
    while pending:
        node = pending.pop()
        if node.type == "return_statement":
            return True
        if node.type not in _FUNCTIONS:
            pending += node.named_children
    return False
