"""Sends `+` and `<` through guest/amounts.js, wherever they could meet an amount that is text."""

import re

from tree_sitter import Node

from codemode._core.sandbox.source.draft import Edit
from codemode._core.sandbox.source.typescript import descendants, parse

_TAKES_DATA = re.compile(r"\b(?:tools|load|recall|args)\b")
_OPERATOR = re.compile(
    r"""(?x) (?<![+"'`]) (?<!["'`][ ]) \+ (?! \+ | [ ]?["'`] )
    | (?: < | (?<!=)> ) =?+ (?! \s* (?: \d | [\w$.]+ \.length \b ) )
    | \. (?: sort | toSorted ) \( \)"""
)
_COMPARISONS = ("<", ">", "<=", ">=")
_ARITHMETIC = ("-", "*", "/", "%", "**")
_GIVES_NUMBER = re.compile(r"(?:Number|parseFloat|parseInt|Math\.\w+)\(|[\w$.]+\.(?:length|size)")
_PLACE = re.compile(r"""(?:[\w$.#\[\] ]|"\w*"|'\w*')+""")  # To name it twice has no effect.


def may_mistake_amounts(source: str, *, keeps_variables: bool) -> bool:
    return bool((keeps_variables or _TAKES_DATA.search(source)) and _OPERATOR.search(source))


def checked_operators(source: str) -> list[Edit]:
    edits: list[Edit] = []
    for node in descendants(parse(source)):
        if node.type not in ("binary_expression", "augmented_assignment_expression"):
            continue
        left, operator, right = map(node.child_by_field_name, ("left", "operator", "right"))
        if not (left and operator and right) or node.has_error:
            continue
        kind, are_numbers = operator.type, [_is_number(side, source) for side in (left, right)]
        is_sum = kind in ("+", "+=") and not (_is_text(left) or _is_text(right))
        if not (is_sum and not all(are_numbers)) and (kind not in _COMPARISONS or any(are_numbers)):
            continue
        if kind != "+=":
            edits.append((node.start_byte, node.start_byte, f' "".__checked__["{kind}"]('))
            edits.append((operator.start_byte, operator.end_byte, ","))
        elif _PLACE.fullmatch(place := source[left.start_byte : left.end_byte]):
            edits.append(
                (operator.start_byte, operator.end_byte, f'= "".__checked__["+"]({place},')
            )
        else:
            continue
        edits.append((node.end_byte, node.end_byte, ")"))
    return edits


def _is_text(node: Node) -> bool:
    """Whether it is written as text, or ends in that, and so is surely meant to be joined."""
    is_sum = node.type == "binary_expression" and node.children[1].type == "+"
    ends = (node.children[0], node.children[-1]) if is_sum else (node,)
    return any(end.type in ("string", "template_string") for end in ends)


def _is_number(node: Node, source: str) -> bool:
    if node.type in ("binary_expression", "unary_expression"):
        operator = node.child_by_field_name("operator")
        return operator is not None and operator.type in _ARITHMETIC
    named = node.child_by_field_name("function") if node.type == "call_expression" else None
    end = named.end_byte + 1 if named else node.end_byte
    return node.type == "number" or bool(_GIVES_NUMBER.fullmatch(source, node.start_byte, end))
