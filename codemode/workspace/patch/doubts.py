"""Refuses a chunk whose lines were found, if the result may not be what the patch says."""

import re
from typing import NamedTuple

from codemode._core.tools.tool import ToolError
from codemode.workspace.patch.search import Search
from codemode.workspace.patch.syntax import MAX_QUOTED, Chunk, quote

_PLAINLY_NEARER = 3  # How many times as far from a wrong line number any other match must be.
_DEFINITION = re.compile(
    r"\s*(?:\w+ ){0,3}(?:def|class|function|fn|func|fun|impl|struct|interface) "
    r"|\s*(?!(?:if|else|for|while|switch|catch)\b)\w[^(]*\(.*\{\s*$"
)


class Placed(NamedTuple):
    name: str
    chunk: Chunk
    start: int
    """Where the search for its lines began."""
    position: int
    anchors: list[int]
    """The line that each `@@` led to."""


class Doubts:
    def __init__(self, lines: list[str], search: Search) -> None:
        self._lines, self._search = lines, search
        self._last: Placed | None = None

    def check(self, placed: Placed) -> None:
        self.require_one_place(before=placed.position)
        if placed.anchors:
            self._require_scope(placed)
        self._require_indentation(placed)
        self._last = placed

    def require_one_place(self, before: int) -> None:
        """Refuse the last chunk if it fits a second place that also keeps the chunks in order."""
        if self._last and (rival := self._rival(self._last, before)) is not None:
            first, second = sorted((self._last.position + 1, rival + 1))
            raise ToolError(
                f"{self._last.name} fits both at line {first} and at line {second}. Give more "
                "lines that stay, or name the function or class that it is in after `@@`."
            )

    def _rival(self, placed: Placed, stop: int) -> int | None:
        _, chunk, start, position, anchors = placed
        search, run = self._search, chunk.old
        if chunk.at_end:
            return None
        if chunk.hint is not None:
            reach = _PLAINLY_NEARER * abs(position - chunk.hint)
            above = search.again(run, position, max(start, chunk.hint - reach + 1), position)
            below = search.again(run, position, position + 1, min(stop, chunk.hint + reach))
            return None if not run else below if above is None else above
        start = position + 1
        if anchors:  # The first match below an anchor is meant, so a rival needs its own anchor.
            text, anchor = chunk.anchors[0], anchors[0]
            start = max(position + len(run) - 1, anchor + 1)
            if search.is_at([text], anchor):
                other = search.again([text], anchor, start, stop)
            else:
                other = search.first_with(text, start, max(start, stop))
            for text in chunk.anchors[1:]:
                other = None if other is None else search.first_with(text, other + 1, stop)
            if other is None or not run:
                return None if other is None else other + 1
            start = max(other, position + 1)
        return search.again(run, position, start, stop)

    def _require_scope(self, placed: Placed) -> None:
        """Refuse a match in the body of another definition than the one that `@@` names."""
        lines, text, anchor = self._lines, placed.chunk.anchors[-1], placed.anchors[-1]
        if not placed.chunk.old and placed.position != anchor + 1:  # Another chunk has passed it.
            raise ToolError(f"{placed.name} has only + lines. Give it a line that stays.")
        if not _DEFINITION.match(lines[anchor][:MAX_QUOTED]):
            return
        depth = len(_indent(lines[anchor]))
        checked = self._last.position if self._last and anchor in self._last.anchors else anchor
        for number in range(min(placed.position, len(lines) - 1), checked, -1):
            line = lines[number]
            if len(_indent(line)) <= depth and line.strip()[:1].isalpha():
                is_other = _DEFINITION.match(line[:MAX_QUOTED]) and text.strip() not in line
                if is_other and number < placed.position:
                    raise ToolError(
                        f"{placed.name} is not in {quote(text)}: its lines are at line "
                        f"{placed.position + 1}, in {quote(line)}. Correct its lines or its @@."
                    )
                return

    def _require_indentation(self, placed: Placed) -> None:
        """Refuse a chunk indented unlike the file, since its new lines are written as given."""
        edits = placed.chunk.edits
        if not any(sign == "+" and text.strip() for sign, text in edits):
            return
        old = enumerate((edit for edit in edits if edit.sign != "+"), placed.position)
        filled = [(number, edit) for number, edit in old if edit.text.strip()]
        for number, (_, text) in [each for each in filled if each[1].sign == "-"] or filled:
            if _indent(line := self._lines[number]) != _indent(text):
                raise ToolError(
                    f"{placed.name} has {quote(text)} where line {number + 1} is {quote(line)}. "
                    "Indent all of its lines as the file does."
                )


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]
