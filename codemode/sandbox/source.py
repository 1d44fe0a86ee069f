"""From the text of a cell to the body of an async function, line for line."""

import re
from collections.abc import Callable
from typing import TypeAlias

from codemode.sandbox.outline import outline

Fault: TypeAlias = tuple[str, int, int]
"""The message, line and column of a syntax error."""
Compiler: TypeAlias = Callable[[str], Fault | None]

# A declaration is illegal as the body of an `if` or a loop, and in mid-expression, so the engine
# refuses this anywhere but at the start of a statement of the top level.
# The `0` makes it note the line.
_KEEP_VALUE, _RETURN_VALUE = "let __last__; 0; return (", "\n)"

# These read an outline.
_BOUNDARY = re.compile(r"[;}\n]\s*")
_ENDS_UNFINISHED = re.compile(
    r"(?:[=*/%&|^<>?:,.!~]|(?<!\+)\+|(?<!-)-|(?<![\w$.])(?:await|new|typeof|void|in|instanceof))\Z"
)
_CONTINUES = re.compile(r"[=*/%&|^<>?:,.]|!=|(?:in|instanceof)(?![\w$])")
_MAY_CONTINUE = re.compile(r"[(\[`]|\+(?!\+)|-(?!-)")
_NO_EXPRESSION = re.compile(
    r"(?:return|const|let|var|if|else|for|while|do|switch|try|catch|finally|throw|class"
    r"|(?:async\s+)?function)(?![\w$])|\{"
)
_PARENTHESISED = re.compile(r"\(_*\)")
_ASSIGNMENT = re.compile(
    r"(?:[=!]==?|(?<![<>])[<>]=|\?[.?]|[^=?])*+=(?!>)|\+\+|--|.*(?:\+\+|--)\Z", re.DOTALL
)

# `tools.x` read without being called, or `tools` handed on whole.
_TOOL_TEST = re.compile(r"\btools\b(?!\s*(?:\.\s*[\w$]++|\[[^\]\n]*+\])\s*\()")


class Program:
    def __init__(self, source: str) -> None:
        self._source = source
        self._insertion = (0, 0)  # The line and column where `_KEEP_VALUE` went in.
        self.tests_for_tools = _TOOL_TEST.search(source) is not None
        """Whether the cell could notice that `tools.missing` is not `undefined`."""

    def compile(self, compiler: Compiler) -> Fault | None:
        """Leave the engine holding the compiled cell, or say why it cannot."""
        source = self._source
        if span := _last_expression(source, compiler):
            start, end = span
            if not compiler(source[:start] + _KEEP_VALUE + source[start:end] + _RETURN_VALUE):
                line_start = source.rfind("\n", 0, start)
                self._insertion = source.count("\n", 0, start) + 1, start - line_start
                return None
        return compiler(source)

    def locate(self, line: int, column: int) -> tuple[int, int]:
        """Turn a position in the compiled text into one in the cell."""
        inserted_line, inserted_column = self._insertion
        if line == inserted_line and column > inserted_column:
            column = max(inserted_column, column - len(_KEEP_VALUE))
        return line, column


def _last_expression(source: str, compiler: Compiler) -> tuple[int, int] | None:
    """Find the last statement, if it looks like an expression and is no assignment."""
    shape = outline(source).rstrip("; \t\n")
    start = len(shape) - len(shape.lstrip())
    for boundary in reversed(list(_BOUNDARY.finditer(shape))):
        if boundary.end() < len(shape) and _starts_statement(source, shape, boundary, compiler):
            start = boundary.end()
            break
    statement = shape[start:]
    if not statement or _NO_EXPRESSION.match(statement):
        return None
    if _PARENTHESISED.fullmatch(statement):  # As in `({ a, b } = pair)`.
        statement = outline(source[start + 1 : len(shape) - 1]).strip()
    return None if _ASSIGNMENT.match(statement) else (start, len(shape))


def _starts_statement(source: str, shape: str, boundary: re.Match[str], compiler: Compiler) -> bool:
    start, end = boundary.end(), boundary.start() + 1
    while end and shape[end - 1].isspace():
        end -= 1
    if end == 0 or shape[end - 1] == ";":
        return True
    if _ENDS_UNFINISHED.search(shape, max(0, end - 16), end) or _CONTINUES.match(shape, start):
        return False
    if _MAY_CONTINUE.match(shape, start):
        # Only after a block, and only the engine can tell a block from an object or a function.
        return shape[end - 1] == "}" and compiler(source[:end] + "*0") is not None
    return True
