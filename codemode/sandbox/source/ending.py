"""How a cell ends: with the value of its last expression, and perhaps with work still going on."""

import re

from codemode.sandbox.source.draft import Edit
from codemode.sandbox.source.entry import NAMED_FUNCTION, named_functions
from codemode.sandbox.source.outline import PARENTHESISED, outline
from codemode.sandbox.source.statements import Statement

# A declaration is illegal as the body of an `if` or a loop, and in mid-expression, so the engine
# refuses this anywhere but at the start of a statement of the top level.
# The `0` makes it note the line.
_GUARD = "let __last__; 0; "
_BACKGROUND = "__cell__.background = "  # A setter, in guest/cell.js.

# These read an outline.
_NO_EXPRESSION = re.compile(
    r"(?:return|const|let|var|if|else|for|while|do|switch|try|catch|finally|throw|class"
    r"|(?:async\s+)?function)(?![\w$])"
)
_ASSIGNMENT = re.compile(
    r"(?:[=!]==?|(?<![<>])[<>]=|\?[.?]|[^=?])*+=(?!>)|\+\+|--|.*(?:\+\+|--)\Z", re.DOTALL
)
_START = re.compile(
    r"(?P<void>void\b\s*)?(?:(?P<name>[\w$]++)\s*\(_*+\)|\(_*+\)(?:\s*\(_*+\))?)"
    r"(?:\s*\.\s*(?:then|catch|finally)\s*\(_*+\))*"
)

# These read the source.
_ASYNC_FUNCTION = re.compile(r"(?:void\s*)?\(\s*async\b")
# `{ if (x) { y() } }` would also pass for an object, with a method named `if`.
_BLOCK = re.compile(r"\{(?:\s++|//.*+|/\*(?s:.*?)\*/|[\w$]++\s*:\s*\{)*+[\w$]++\s*\(")


def ending(source: str, statements: list[Statement]) -> list[list[Edit]]:
    """Ways to end the cell, best first. The engine refuses those that misread it."""
    if not statements:
        return []
    last, edits = statements[-1], []
    for statement, void in _unawaited_starts(source, statements):
        # Awaiting an earlier one would change the order in which the rest runs.
        prefix = "void await " if statement is last else _BACKGROUND
        edits.append((statement.start, statement.start + void, prefix))
    ways = [edits] if edits else []
    if _has_value(source, last) and not (edits and edits[-1][0] == last.start):
        keep = [(last.start, last.start, f"{_GUARD}return ("), (last.end, last.end, ")")]
        ways.insert(0, edits + keep)
    return ways


def _has_value(source: str, statement: Statement) -> bool:
    start, end, shape = statement
    if _NO_EXPRESSION.match(shape):
        return False
    if shape.startswith("{"):
        return bool(source[start + 1 : end - 1].strip()) and not _BLOCK.match(source, start)
    if PARENTHESISED.fullmatch(shape):  # As in `({ a, b } = pair)`.
        shape = outline(source[start + 1 : end - 1]).strip()
    return not _ASSIGNMENT.match(shape)


def _unawaited_starts(source: str, statements: list[Statement]) -> list[tuple[Statement, int]]:
    """Statements such as `main();`, each with the length of its `void`."""
    if "async" not in source:
        return []
    names = {
        name
        for name, statement in named_functions(statements).items()
        if name == "main" or ((match := NAMED_FUNCTION.match(statement.shape)) and match["async"])
    }
    return [
        (statement, len(call["void"] or ""))
        for statement in statements
        if (call := _START.fullmatch(statement.shape))
        and (call["name"] in names or _ASYNC_FUNCTION.match(source, statement.start))
        and (call["void"] or statement is not statements[-1])
    ]
