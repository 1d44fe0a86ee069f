"""Sends `+` and `<` through guest/amounts.js, wherever they could meet an amount that is text."""

import re
from bisect import bisect_left

from tree_sitter import Node

from codemode._core.sandbox.source.draft import Edit
from codemode._core.sandbox.source.typescript import descendants, parse

_TAKES_DATA = re.compile(r"\b(?:tools|load|recall|args)\b")
_OPERATOR = re.compile(
    r"""(?x) (?<![+"'`]) (?<!["'`][ ]) \+ (?! \+ | [ ]?["'`] )
    | (?: < | (?<!=)> ) =?+ (?! \s* (?: \d | [\w$.]+ \.length \b ) )
    | \. (?: sort | toSorted ) \( \) | localeCompare"""
)
_COMPARISONS = ("<", ">", "<=", ">=")
_ARITHMETIC = ("-", "*", "/", "%", "**")
_GIVES_NUMBER = re.compile(r"(?:Number|parseFloat|parseInt|Math\.\w+)\(|[\w$.]+\.(?:length|size)")
_FIGURE = re.compile(r"""["'`]-?\d[\d.]*["'`]""")
# guest/amounts.js knows these forms, and takes them out of a function's text.
_OPEN, _COMMA, _CLOSE = ' "".__checked__["{}"](', ",/*{}__checked__*/", "/*__checked__*/)"


def may_mistake_amounts(source: str, *, keeps_variables: bool) -> bool:
    return bool((keeps_variables or _TAKES_DATA.search(source)) and _OPERATOR.search(source))


def checked_operators(source: str, *, takes_amounts: bool) -> list[Edit]:
    nodes = list(descendants(parse(source)))
    numbers, edits, chained = _Numbers(source, nodes), list[Edit](), set[Node]()
    has_decimals = "Decimal" in source
    # The source is JavaScript, so this parser has misread `a < b > c` wherever it finds a type.
    misread = [node.start_byte for node in nodes if node.type == "type_arguments"]
    for node in nodes:
        if bisect_left(misread, node.start_byte) < bisect_left(misread, node.end_byte):
            continue
        kind = _operator_of(node)
        if has_decimals:
            edits += (edit for part in _spelt_in(node, source) for edit in _around(part, "spelt"))
        if not takes_amounts or kind not in ("+", "+=", *_COMPARISONS) or node.has_error:
            continue
        left, operator, right = map(node.child_by_field_name, ("left", "operator", "right"))
        assert left and operator and right
        if kind not in _COMPARISONS:
            is_safe = _is_text(left) or _is_text(right) or (left in numbers and right in numbers)
        elif inner := {side for side in (left, right) if _operator_of(side) in _COMPARISONS}:
            chained |= inner  # This parser nests `a <= b < c` the wrong way.
            is_safe = True
        else:
            is_safe = node in chained or left in numbers or right in numbers
        if is_safe:
            continue
        edits += _around(node, kind)
        if kind == "+=":  # Its target must be evaluated only once.
            edits += _around(right, "addend")
        else:
            edits.append((operator.start_byte, operator.end_byte, _COMMA.format(kind)))
    return edits


def _spelt_in(node: Node, source: str) -> list[Node]:
    """The parts where a `Decimal`, which refuses operators, plainly stands for its digits."""
    if node.type == "call_expression" and source.startswith("Number(", node.start_byte):
        given = node.children[-1].named_children if node.children[0].type == "identifier" else []
        return [part for part in given if part.type not in ("spread_element", "comment")]
    sides = [node.children[0], node.children[-1]] if _operator_of(node) == "+" else []
    texts = [side for side in sides if _is_text(side)]
    is_figure = any(_FIGURE.fullmatch(source, side.start_byte, side.end_byte) for side in texts)
    return [side for side in sides if side not in texts] if texts and not is_figure else []


def _around(node: Node, name: str) -> list[Edit]:
    start, end = node.start_byte, node.end_byte
    return [(start, start, _OPEN.format(name)), (end, end, _CLOSE)]


def _operator_of(node: Node) -> str:
    has_one = node.type in ("binary_expression", "augmented_assignment_expression")
    return operator.type if has_one and (operator := node.child_by_field_name("operator")) else ""


def _is_text(node: Node) -> bool:
    """Whether it is written as text, or ends in that, and so is surely meant to be joined."""
    ends = (node.children[0], node.children[-1]) if _operator_of(node) == "+" else (node,)
    return any(end.type in ("string", "template_string") for end in ends)


class _Numbers:
    """The expressions that plainly give one. To check those would only slow a loop down."""

    def __init__(self, source: str, nodes: list[Node]) -> None:
        self._source, self._names = source, set[str]()
        numbers, others = set[str](), set[str]()
        for node in nodes:
            if node.type in ("variable_declarator", "assignment_expression", "required_parameter"):
                name, value = node.children[0], node.children[-1]
                (numbers if value in self else others).add(source[name.start_byte : name.end_byte])
        self._names = numbers - others

    def __contains__(self, node: Node) -> bool:
        if node.type == "identifier":
            return self._source[node.start_byte : node.end_byte] in self._names
        if node.type == "unary_expression":
            return node.children[0].type in ("+", "-")
        named = node.child_by_field_name("function") if node.type == "call_expression" else None
        end = named.end_byte + 1 if named else node.end_byte
        is_known = node.type == "number" or _operator_of(node) in _ARITHMETIC
        return is_known or bool(_GIVES_NUMBER.fullmatch(self._source, node.start_byte, end))
