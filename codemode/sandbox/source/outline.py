"""A JavaScript text with all but its top level blanked out.

A full parse of every cell would cost more than running it. This scan only matches brackets, and
whatever is concluded from it is put to the engine before it runs.
"""

import re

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


def outline(source: str) -> str:
    """Keep the length of `source`, and so its offsets.

    Comments become spaces. Brackets and templates keep their ends, filled with `_`. Strings and
    regular expressions become `"___"`.
    """
    pieces: list[str] = []
    opened: list[int] = []  # Offsets of the brackets and templates that are still open.
    copied = position = 0
    code_end = 0  # Where the last token that is no comment ended.
    closed = 0  # Where the group that closed last was opened.

    while landmark := _LANDMARK.search(source, position):
        start, token = landmark.start(), landmark[0]
        if code := source[position:start].rstrip():
            code_end = position + len(code)
        position = landmark.end()
        is_comment = token.startswith(("//", "/*"))
        if token in "([{`":
            opened.append(start)
        if token == "`" or (token == "}" and opened and source[opened[-1]] == "`"):
            text = _TEMPLATE_TEXT.match(source, position)
            assert text
            position = text.end()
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
