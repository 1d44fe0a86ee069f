"""Finds backslashes that were meant for a file, a shell or a pattern, and that JavaScript takes."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from codemode.sandbox.source.statements import Literal, outline

HOW_TO_ESCAPE = r"In a template literal, escape a backslash as \\, a backtick as \` and ${ as \${."

_ESCAPE = re.compile(r"\\.", re.DOTALL)
_PATCH = re.compile(r"\*\*\* (?:Begin Patch|(?:Add|Update) File:)")
_HAS_A_USE = frozenset("nrtbfvxu0123456789\\'\"`${}/\n")
_CONTROLS = frozenset("bfv0")
_COMMON_IN_CODE = frozenset("nrtxu'\"/")


class Escape(NamedTuple):
    kind: str
    """"spoils_patch", or the kind of a `Habit`."""
    text: str
    offset: int


def has_patch(source: str) -> bool:
    return "`" in source and _PATCH.search(source) is not None


def doubtful_escape(source: str) -> Escape | None:
    """The first that spoils a patch, or else the first of any kind."""
    first = None
    for escape in _doubtful_escapes(source):
        if escape.kind == "spoils_patch":
            return escape
        first = first or escape
    return first


def _doubtful_escapes(source: str) -> Iterator[Escape]:
    literals: list[Literal] = []
    outline(source, literals)
    patches = {each.opening for each in literals if _PATCH.search(source, each.start, each.end)}
    for opening, start, end, is_raw in literals:
        in_patch = opening in patches
        # With real line breaks, it was written as the file is to read.
        is_pasted = in_patch and source[opening] == "`" and source.find("\n", start, end) >= 0
        for escape in _ESCAPE.finditer(source, start, end):
            letter = escape[0][1]
            if is_raw:
                kind = "kept_backslash" if in_patch and letter in "`$" else None
            elif letter not in _HAS_A_USE or (is_pasted and letter in _CONTROLS):
                kind = "spoils_patch" if in_patch else "lost_backslash"
            else:
                kind = "escape_in_patch" if is_pasted and letter in _COMMON_IN_CODE else None
            if kind:
                yield Escape(kind, escape[0], escape.start())
