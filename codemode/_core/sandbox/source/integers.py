"""Makes a BigInt of an integer that is written past 2^53, as a model copies an id from output."""

import re

from codemode._core.sandbox.source.draft import Edit
from codemode._core.sandbox.source.typescript import descendants, parse

_MAX_SAFE_INTEGER = 2**53 - 1
_LONG = re.compile(r"\d[\d_]{15}|0[xX][\da-fA-F_]{14}")
_INTEGER = re.compile(r"[1-9][\d_]*|0[xX][\da-fA-F_]+")
_ROUND = re.compile(r"\d{1,13}0{6,}")  # guest/values.js reads JSON by the same rule.
_KEEP_EXACT = {"===", "!==", "==", "!=", "<", ">", "<=", ">=", "&&", "||", "??", "in"}


def exact_integers(source: str) -> list[Edit]:
    """A quantity stays a number: one that is round, a power of two, or used in arithmetic."""
    if not _LONG.search(source):
        return []
    edits, operands = [], set()
    for node in descendants(parse(source)):
        operator = node.child_by_field_name("operator")
        if (operator and node.type != "unary_expression" and operator.type not in _KEEP_EXACT) or (
            node in operands and node.type in ("unary_expression", "parenthesized_expression")
        ):
            operands.update(node.children)
        elif node.type == "number" and node not in operands:
            text = source[node.start_byte : node.end_byte]
            if (
                _INTEGER.fullmatch(text)
                and len(text) < 1000
                and _is_id(int(text.replace("_", ""), 0))
            ):
                edits.append((node.end_byte, node.end_byte, "n"))
    return edits


def _is_id(number: int) -> bool:
    return (
        number > _MAX_SAFE_INTEGER and number.bit_count() > 1 and not _ROUND.fullmatch(str(number))
    )
