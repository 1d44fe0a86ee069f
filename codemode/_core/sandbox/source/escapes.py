"""Finds backslashes that were meant for a file, a shell or a pattern, and that JavaScript takes."""

import re

from codemode._core.sandbox.source.statements import Literal, outline

HOW_TO_ESCAPE = r"In a template literal, escape a backslash as \\, a backtick as \` and ${ as \${."

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_PATCH = re.compile(r"\*\*\* (?:Begin Patch|(?:Add|Update) File:)")
_HAS_A_USE = frozenset("nrtbfvxu0123456789\\'\"`${}/\n\u2028\u2029")
_CONTROLS = frozenset("bfv0")
_COMMON_IN_CODE = frozenset("nrtxu")
_SPECIAL_IN_PATTERN = frozenset("b${}")
_PATTERN = re.compile(r"RegExp\(\s*\Z")
_BACKREFERENCE = re.compile(r"\\[1-9](?![0-7]{2})")
_WORD_BOUNDARIES = re.compile(r"\\b[\w(\[][^\s\\]{0,200}\\b")
_MAX_LINE_LENGTH = 1000


def has_patch(source: str) -> bool:
    return "`" in source and _PATCH.search(source) is not None


def lost_backslash(source: str, *, in_patches_only: bool) -> tuple[str, int] | None:
    """The fault and its offset."""
    literals: list[Literal] = []
    outline(source, literals)
    patches = {each.opening for each in literals if _PATCH.search(source, each.start, each.end)}
    for literal in literals:
        if (in_patch := literal.opening in patches) or not in_patches_only:
            for escape in _ESCAPE.finditer(source, literal.start, literal.end):
                if fault := (_in_patch if in_patch else _in_string)(source, literal, escape):
                    return fault, escape.start()
    return None


def _in_string(source: str, literal: Literal, escape: re.Match[str]) -> str | None:
    letter, at = escape[0][1], escape.start()
    is_pattern = _PATTERN.search(source, max(0, literal.opening - 16), literal.opening)
    is_lost = (
        letter not in _HAS_A_USE
        or (is_pattern and letter in _SPECIAL_IN_PATTERN and escape[0] + source[at + 2] != r"\${")
        or _BACKREFERENCE.match(source, at)
        or _WORD_BOUNDARIES.match(source, at)
    )
    if literal.is_tagged or not is_lost:
        return None
    return (
        rf"{escape[0]} would lose its backslash. To keep it, write \{escape[0]}; if not, drop it."
    )


def _in_patch(source: str, literal: Literal, escape: re.Match[str]) -> str | None:
    letter, at = escape[0][1], escape.start()
    if literal.is_tagged:
        advice = f"Use a plain template literal. {HOW_TO_ESCAPE}"
        is_forced = source.startswith((r"\`", r"\${"), at)
        return (
            f"String.raw would keep the backslash of {escape[0]}. {advice}" if is_forced else None
        )
    # With real line breaks, it was written as the file is to read.
    is_pasted = (
        source[literal.opening] == "`" and source.find("\n", literal.start, literal.end) >= 0
    )
    line = source[max(literal.start, at - _MAX_LINE_LENGTH) : at].rpartition("\n")[2]
    is_quoted = line.count('"') % 2 or line.count("'") % 2
    if letter not in _HAS_A_USE or (
        is_pasted and (letter in _CONTROLS or (letter in _COMMON_IN_CODE and is_quoted))
    ):
        return f"{escape[0]} would lose its backslash, and spoil the patch. {HOW_TO_ESCAPE}"
    return None
