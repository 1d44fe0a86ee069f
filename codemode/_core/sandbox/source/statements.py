"""Finds the top-level statements of a JavaScript text without parsing it.

A full parse of every cell would cost more than running it. This scan only matches brackets, and
whatever is concluded from it is put to the engine before it runs.
"""

import re
from typing import NamedTuple

from codemode._core.sandbox.source.draft import Compiler

PARENTHESISED = re.compile(r"\(_*\)")
"""Matches an outline."""

_LANDMARK = re.compile(
    r"""//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]++|\\.)*+"|'(?:[^'\\\n]++|\\.)*+'|[`/()\[\]{}]""", re.DOTALL
)
_TEMPLATE_TEXT = re.compile(r"(?:[^`\\$]++|\\.|\$(?!\{))*+(`|\$\{|\\?\Z)", re.DOTALL)
_REGEX = re.compile(r"/(?:[^/\\\[\n]++|\\.|\[(?:[^\]\\\n]++|\\.)*+\])++/[a-z]*")
_ENDS_IN_OPERAND = re.compile(r"(?:[\w$)\]\"'`]|\+\+|--)\Z")
_ENDS_IN_KEYWORD = re.compile(
    r"(?<![\w$.])(?:return|typeof|instanceof|in|of|new|delete|void|throw|case|do|else|await|yield)\Z"
)
_ENDS_IN_CONDITION = re.compile(r"(?<![\w$.])(?:if|while|for)\s*\Z")
_LOOK_BACK = 16


class Literal(NamedTuple):
    """A string, or one stretch of text in a template."""

    opening: int
    start: int
    end: int
    is_tagged: bool


def outline(source: str, literals: list[Literal] | None = None) -> str:
    """Keep the length of `source`, and so its offsets.

    Comments become spaces. Brackets and templates keep their ends, filled with `_`. Strings and
    regular expressions become `"___"`. Strings and templates of any depth go into `literals`.
    """
    pieces: list[str] = []
    opened: list[int] = []  # Offsets of the brackets and templates that are still open.
    copied = position = 0
    code_end = 0  # Where the last token that is no comment ended.
    closed = 0  # Where the group that closed last was opened.
    tagged: set[int] = set()

    while landmark := _LANDMARK.search(source, position):
        start, token = landmark.start(), landmark[0]
        if code := source[position:start].rstrip():
            code_end = position + len(code)
        position = landmark.end()
        is_comment = token.startswith(("//", "/*"))
        if token in "([{`":
            opened.append(start)
        if literals is not None and token == "`" and not _expects_operand(source, code_end, closed):
            tagged.add(start)
        elif literals is not None and token[0] in "'\"":
            literals.append(Literal(start, start, position, is_tagged=False))
        if token == "`" or (token == "}" and opened and source[opened[-1]] == "`"):
            text = _TEMPLATE_TEXT.match(source, position)
            assert text
            position = text.end()
            if literals is not None:
                literals.append(Literal(opened[-1], *text.span(), opened[-1] in tagged))
            if text[1] == "`":
                start = opened.pop()
        elif token in ")]}" and opened:
            start = closed = opened.pop()
        elif token == "/" and _expects_operand(source, code_end, closed):
            regex = _REGEX.match(source, start)
            position = regex.end() if regex else position
        if not is_comment:
            code_end = position
        if not opened:
            pieces += source[copied:start], _blank(source[start:position], is_comment)
            copied = position
    rest = source[copied:]
    return "".join(pieces) + ("_" * len(rest) if opened else rest)


def _expects_operand(source: str, end: int, last_group: int) -> bool:
    """Whether a slash after `end` starts a regular expression."""
    recent = max(0, end - _LOOK_BACK)
    if source[end - 1 : end] == ")":
        return bool(_ENDS_IN_CONDITION.search(source, max(0, last_group - _LOOK_BACK), last_group))
    return not _ENDS_IN_OPERAND.search(source, recent, end) or bool(
        _ENDS_IN_KEYWORD.search(source, recent, end)
    )


def _blank(text: str, is_comment: bool) -> str:
    if is_comment:
        return ("\n" if "\n" in text else " ").ljust(len(text))
    if len(text) == 1:
        return text
    first, last = (text[0], text[-1]) if text[0] in "([{`" else '""'
    return first + "_" * (len(text) - 2) + last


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
