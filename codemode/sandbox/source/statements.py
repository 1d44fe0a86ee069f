"""Splits the top level of a JavaScript text into statements, from its outline."""

import re
from typing import NamedTuple

from codemode.sandbox.source.draft import Compiler
from codemode.sandbox.source.outline import outline

_MAX_PROBES = 16  # Each one compiles the text.

_BOUNDARY = re.compile(r"[;}\n][\s;]*")
_ENDS_UNFINISHED = re.compile(
    r"(?:[=*/%&|^<>?:,.!~]|(?<!\+)\+|(?<!-)-|(?<![\w$.])"
    r"(?:await|new|typeof|void|delete|in|instanceof|const|let|var|function|class|extends))\Z"
)
_CONTINUES = re.compile(r"[=*/%&|^<>?:,.]|!=|(?:in|instanceof)(?![\w$])")
_MAY_CONTINUE = re.compile(r"[(\[`]|\+(?!\+)|-(?!-)")
_ENDS_IN_SIGNATURE = re.compile(r"(?<![\w$.])function[\s*]*+[\w$]*+\s*+\(_*+\)\Z")


class Statement(NamedTuple):
    """A head and its body, as in `if (x)` and `y()` on two lines, may come as two of these."""

    start: int
    end: int
    shape: str


def split(source: str, compiler: Compiler) -> list[Statement]:
    shape = outline(source)
    end = len(shape.rstrip("; \t\n"))
    first = len(shape) - len(shape.lstrip("; \t\n"))
    found = []
    probes = 0
    for boundary in reversed(list(_BOUNDARY.finditer(shape, first, end))):
        start, before = boundary.end(), boundary.start() + (boundary[0][0] == "}")
        while before and shape[before - 1].isspace():
            before -= 1
        if start == end or (";" not in boundary[0] and _runs_on(shape, before, start)):
            continue
        if ";" not in boundary[0] and _MAY_CONTINUE.match(shape, start):
            # Only after a block, and only the engine can tell a block from an object or a function.
            if shape[before - 1] != "}":
                continue
            probes += 1
            if probes > _MAX_PROBES or not compiler(source[:before] + "*0"):
                continue
        found.append(Statement(start, end, shape[start:end]))
        end = before
    if first < end:
        found.append(Statement(first, end, shape[first:end]))
    return found[::-1]


def _runs_on(shape: str, end: int, start: int) -> bool:
    """Whether what begins at `start` must belong to what stops at `end`."""
    if _ENDS_UNFINISHED.search(shape, max(0, end - 16), end) or _CONTINUES.match(shape, start):
        return True
    if shape[start] != "{" or shape[end - 1] != ")":
        return False
    return bool(_ENDS_IN_SIGNATURE.search(shape, max(0, shape.rfind("(", 0, end) - 128), end))
