"""Finds a promise that stands where its value is meant, and that no running code could notice.

The engine has no hook for testing an object's truth or for listing its keys. guest/awaits.js
catches the other uses.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from tree_sitter import Node

from codemode._core.sandbox.source.typescript import descendants, parse

_UNAWAITED = re.compile(r"tools(?<!await tools)\b|async\b")
_MAY_TEST = re.compile(
    r"\b(?:if|while|for|switch|Boolean|Object|find\w*|filter|some|every)\b"
    r"|[?!]|&&|\|\||==|\.\.\."
)
_PREDICATE = re.compile(r"\.\s*(?:filter|find(?:Last)?(?:Index)?|some|every)\s*(?:\(|\Z)")
_CALLEE = re.compile(r"tools\s*(?:\.\s*[\w$]+|\[[^\]]+\])")
_LISTS_KEYS = re.compile(r"Boolean|Object\s*\.\s*(?:keys|values|entries)")
_FUNCTIONS = {"arrow_function", "function_expression", "function_declaration"}
_LITERALS = {"true", "false", "number", "string", "template_string"}
_BINDERS = {
    *("required_parameter", "optional_parameter", "for_in_statement", "catch_clause"),
    *("array_pattern", "pair_pattern", "assignment_pattern", "rest_pattern"),
    *("assignment_expression", "augmented_assignment_expression", "arrow_function"),
}
_PROMISE_METHODS = {"then", "catch", "finally"}


def has_predicate(source: str) -> bool:
    return _PREDICATE.search(source) is not None


def may_hold_promise(source: str) -> bool:
    return _UNAWAITED.search(source) is not None


def missing_await(source: str) -> tuple[str, int] | None:
    """The fault and its offset. `source` is the body of a function, and compiles."""
    if not (may_hold_promise(source) and _MAY_TEST.search(source)):
        return None
    cell = _Cell(source)
    for node, fault in cell.uses():
        if cell.is_promise(node):
            shown = cell.text(node).partition("(")[0][:100]
            advice = "Await the call first: const r = await tools.name(args)"
            return f"`{shown}` gives a promise, which {fault}. {advice}", node.start_byte
    return None


class _Cell:
    def __init__(self, source: str) -> None:
        self._source = source
        self._nodes = list(descendants(parse(source)))
        # Scopes are not told apart, so only a name that is bound once is known.
        self._bindings = defaultdict[str, list[Node | None]](list)
        self._handled: set[str] = set()
        for node in self._nodes:
            self._note(node)

    def text(self, node: Node | None) -> str:
        return self._source[node.start_byte : node.end_byte] if node else ""

    def _note(self, node: Node) -> None:
        field = node.child_by_field_name
        if node.type == "variable_declarator":
            self._bindings[self.text(field("name"))].append(field("value"))
        elif node.type == "function_declaration":
            self._bindings[self.text(field("name"))].append(node)
        elif node.type == "shorthand_property_identifier_pattern":
            self._bindings[self.text(node)].append(None)
        elif node.type in _BINDERS:
            targets = map(field, ("pattern", "left", "parameter"))
            is_pattern = node.type in ("array_pattern", "pair_pattern", "rest_pattern")
            for target in node.named_children if is_pattern else filter(None, targets):
                self._bindings[self.text(target)].append(None)
        elif node.type == "await_expression" or (
            node.type == "member_expression" and self.text(field("property")) in _PROMISE_METHODS
        ):
            self._handled.add(self.text(node.named_children[0]))

    def uses(self) -> Iterator[tuple[Node, str]]:
        """The expressions whose value is looked at, each with what would go wrong."""
        for node in self._nodes:
            for used in self._tested_by(node):
                # As in `if (pending) await pending`, which is needless and does no harm.
                if f"await {self.text(used)}" not in self.text(node):
                    yield from ((each, "always counts as true") for each in _outcomes(used))
            yield from ((used, "has none of the result's fields") for used in self._listed_by(node))

    def _tested_by(self, node: Node) -> list[Node]:
        field, kind = node.child_by_field_name, node.type
        operator, found = self.text(field("operator")), [field("condition")]
        if kind == "switch_statement":
            found = [field("value")]
        elif kind == "unary_expression" and operator == "!":
            found = [field("argument")]
        elif kind == "binary_expression" and operator in ("&&", "||", "??"):
            found = [field("left")]
        elif kind == "binary_expression" and operator in ("===", "!==", "==", "!="):
            sides = node.named_children
            found = [*sides] if any(side.type in _LITERALS for side in sides) else []
        elif kind == "call_expression" and _PREDICATE.search(self.text(field("function"))[-16:]):
            found = [each.child_by_field_name("body") for each in _arguments(node)[:1]]
        return [_bare(each) for each in found if each]

    def _listed_by(self, node: Node) -> list[Node]:
        field = node.child_by_field_name
        if node.type == "object":
            spreads = (each for each in node.named_children if each.type == "spread_element")
            return [_bare(each.named_children[0]) for each in spreads]
        if node.type == "for_in_statement" and self.text(field("operator")) == "in":
            return [_bare(each) for each in [field("right")] if each]
        if node.type == "call_expression" and _LISTS_KEYS.fullmatch(self.text(field("function"))):
            return _arguments(node)[:1]
        if (
            node.type == "member_expression"
            and self.text(field("property")) not in _PROMISE_METHODS
        ):
            # guest/awaits.js takes a field that the cell assigns for a mark on the promise.
            holder = node.named_children[0]
            is_named = holder.type == "identifier" and self.is_promise(holder)
            return [holder] if is_named and not self._is_passed_on(self.text(holder)) else []
        return []

    def _is_passed_on(self, name: str) -> bool:
        alone = rf"(?:[\[(,=:]|return)\s*{re.escape(name)}(?![\w$.?])"
        return name in self._handled or re.search(alone, self._source) is not None

    def is_promise(self, node: Node | None, depth: int = 4) -> bool:
        if node is None or not depth:
            return False
        node = _bare(node)
        if node.type == "identifier":
            return self.is_promise(self._value_of(node), depth - 1)
        if node.type != "call_expression" or not (callee := node.child_by_field_name("function")):
            return False
        if _CALLEE.fullmatch(self.text(callee)):
            return "tools" not in self._bindings
        if callee.type == "member_expression":
            is_chained = self.text(callee.child_by_field_name("property")) in _PROMISE_METHODS
            is_combined = re.fullmatch(r"Promise\.(?:all|allSettled|any|race)", self.text(callee))
            return bool(is_combined) or (is_chained and self.is_promise(callee.children[0], depth))
        function = self._value_of(callee)
        if function is None or function.type not in _FUNCTIONS:
            return False
        body = function.child_by_field_name("body")
        if body and body.type == "statement_block" and body.named_child_count == 1:
            only = body.named_children[0]
            body = (
                only.named_child(0)
                if only.type == "return_statement" and only.named_child_count
                else None
            )
        return function.children[0].type == "async" or self.is_promise(body, depth - 1)

    def _value_of(self, name: Node) -> Node | None:
        bound = self._bindings.get(self.text(name), ())
        return bound[0] if len(bound) == 1 else None


def _bare(node: Node) -> Node:
    while node.type in ("parenthesized_expression", "expression_statement") and node.named_children:
        node = node.named_children[-1]
    return node


def _arguments(call: Node) -> list[Node]:
    arguments = call.child_by_field_name("arguments")
    return list(map(_bare, arguments.named_children)) if arguments else []


def _outcomes(condition: Node) -> Iterator[Node]:
    """In a condition, the right side of `&&` is tested too."""
    yield condition
    while condition.type == "binary_expression" and condition.children[1].type in ("&&", "||"):
        yield (condition := _bare(condition.children[-1]))
