"""Finds runs of lines in a file: exactly, else more loosely, else the nearest for an error message.

Each line that the patch mentions gets a character, and the file becomes a string of those. A run
of lines is then found by `str.find`, which stays linear however much the file repeats itself.
"""

import heapq
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from difflib import SequenceMatcher
from functools import cached_property

from codemode._core.tools.tool import ToolError
from codemode._core.util.text import inert
from codemode.workspace.patch.syntax import MAX_QUOTED, quote

MAX_STEPS = 2_000_000_000
"""Lines that one patch's searches may pass over, in all."""

_STEPS_IN_PYTHON = 50  # What a line costs in a loop of ours, against one in `str.find`.
_MAX_NORMALISED = 1000  # It takes quadratic time on a run of combining marks.
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
_PLAIN = {
    **dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-"),
    **dict.fromkeys(range(0x2018, 0x201C), "'"),
    **dict.fromkeys(range(0x201C, 0x2020), '"'),
    **dict.fromkeys([0xA0, *range(0x2002, 0x200B), 0x202F, 0x205F, 0x3000], " "),
    **dict.fromkeys([0x200B, 0xFEFF], ""),
    0x2026: "...",
}


def folded(line: str) -> str:
    """Strip a line's outer whitespace, and write its typographic punctuation as ASCII."""
    if line.isascii():
        return line.strip()
    if len(line) <= _MAX_NORMALISED:
        line = unicodedata.normalize("NFC", line)
    return line.translate(_PLAIN).strip()


def _masked(line: str) -> str:
    """Give a line as a model saw it, with U+FFFD for the file's own letters."""
    return _NOT_ASCII.sub("\ufffd", line).strip()


class Budget:
    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= max(0, steps)
        if self._left < 0:
            raise ToolError(
                "The patch takes too much searching. Copy its lines exactly, or split it."
            )


class _View:
    """The file under one way of comparing lines."""

    def __init__(self, key: Callable[[str], str], lines: list[str], wanted: set[str]) -> None:
        self._key, self._lines, self._wanted = key, lines, wanted

    @cached_property
    def _letters(self) -> dict[str, str]:
        keys = set(map(self._key, self._wanted))
        return {key: chr(number) for number, key in enumerate(keys, 1)}

    @cached_property
    def text(self) -> str:
        letters = self._letters
        return "".join([letters.get(key, "\0") for key in map(self._key, self._lines)])

    @cached_property
    def _present(self) -> set[str]:
        return set(self.text)

    def spell(self, run: Sequence[str]) -> str | None:
        """Spell a run. `None` if the file lacks one of its lines, which spares a search."""
        word = "".join([self._letters[self._key(line)] for line in run])
        return word if self._present.issuperset(word) else None


class Search:
    def __init__(
        self, lines: list[str], wanted: set[str], budget: Budget, *, is_guessed: bool
    ) -> None:
        """`wanted` has every line that will be looked for."""
        keys: list[Callable[[str], str]] = [str, str.rstrip, str.strip, folded]
        self._views = [_View(key, lines, wanted) for key in keys + [_masked] * is_guessed]
        self._lines, self._budget = lines, budget

    def first(self, run: Sequence[str], start: int) -> int | None:
        for text, word in self._spellings(run):
            if (found := self._find(text, word, start)) is not None:
                return found
        return None

    def nearest(self, run: Sequence[str], start: int, hint: int) -> int | None:
        hint = max(start, min(hint, len(self._lines)))
        for text, word in self._spellings(run):
            after = self._find(text, word, hint)
            low = start if after is None else max(start, 2 * hint - after)
            behind = text[low : hint + len(word)]
            self._budget.spend(len(behind))
            # Reversed, since `str.rfind` can take quadratic time.
            if (back := behind[::-1].find(word[::-1])) >= 0:
                return low + len(behind) - back - len(word)
            if after is not None:
                return after
        return None

    def is_at(self, run: Sequence[str], position: int) -> bool:
        return any(text.startswith(word, position) for text, word in self._spellings(run))

    def again(self, run: Sequence[str], position: int, start: int, stop: int) -> int | None:
        """Find a match in `start:stop` that is as close as the one at `position`."""
        for text, word in self._spellings(run):
            if text.startswith(word, position):
                return self._find(text, word, start, stop + len(word) - 1)
        return None

    def first_line(self, line: str, start: int) -> int | None:
        return self.first([line], start)

    def first_with(self, words: str, start: int, stop: int | None = None) -> int | None:
        """Find the first line that holds these whole words."""
        words = words.strip()
        whole = re.compile(rf"(?<!\w){re.escape(words)}(?!(?<=\w)\w)")
        for position in range(start, len(self._lines) if stop is None else stop):
            line = self._lines[position]
            self._budget.spend(_STEPS_IN_PYTHON + len(line))
            if words in line:
                self._budget.spend(len(words) * len(line))  # The most that the pattern can take.
                if whole.search(line):
                    return position
        return None

    def _spellings(self, run: Sequence[str]) -> Iterator[tuple[str, str]]:
        for view in self._views:
            if (word := view.spell(run)) is not None:
                yield view.text, word

    def _find(self, text: str, word: str, start: int, stop: int | None = None) -> int | None:
        stop = len(text) if stop is None else min(max(stop, 0), len(text))
        found = text.find(word, start, stop)
        self._budget.spend((stop if found < 0 else found) - start)
        return None if found < 0 else found


_MAX_VOTES = 200_000
_MAX_CANDIDATES = 100
_LINES_AROUND = 5
_WORD = re.compile(r"\w+")


def nearest_lines(lines: list[str], wanted: list[str]) -> str:
    """Show the part of a file that a chunk was most likely meant for."""
    if not lines:
        return "The file is empty."
    have, want = list(map(folded, lines)), list(map(folded, wanted))
    start = _start_by_equal_lines(have, want)
    if start is None:
        start = _start_by_similar_line(have, want)
    differing = (n for n, line in enumerate(want) if have[start + n : start + n + 1] != [line])
    offset = next(differing, 0)
    position = start + offset
    if position < len(lines):
        found = f"line {position + 1} is {quote(lines[position])}"
    else:
        found = f"the file ends at line {len(lines)}"
    shown = range(max(0, position - _LINES_AROUND), min(len(lines), position + _LINES_AROUND + 1))
    return "\n".join(
        [
            f"It expects {quote(wanted[offset])} where {found}. The nearest lines:",
            *(f"{n + 1:>5} | {inert(lines[n][:MAX_QUOTED])}" for n in shown),
        ]
    )


def _start_by_equal_lines(have: list[str], want: list[str]) -> int | None:
    """Elect a start: each line that both have votes for one, and a rare line counts for more."""
    telling = {line for line in want if _WORD.search(line)}
    places = defaultdict(list)
    for position, line in enumerate(have):
        if line in telling:
            places[line].append(position)
    votes: Counter[int] = Counter()
    for offset, line in enumerate(want[:_MAX_VOTES]):
        for position in places[line][: max(1, _MAX_VOTES // len(want))]:
            votes[max(0, position - offset)] += _MAX_VOTES + _MAX_VOTES // len(places[line])
    return votes.most_common(1)[0][0] if votes else None


def _start_by_similar_line(have: list[str], want: list[str]) -> int:
    longest = max(want, key=len)
    sought = longest[:MAX_QUOTED]
    words = set(_WORD.findall(sought))

    def shared_words(position: int) -> int:
        return len(words.intersection(_WORD.findall(have[position], 0, MAX_QUOTED)))

    def likeness(position: int) -> float:
        return SequenceMatcher(None, have[position][:MAX_QUOTED], sought).ratio()

    candidates = heapq.nlargest(_MAX_CANDIDATES, range(len(have)), key=shared_words)
    return max(0, max(candidates, key=likeness) - want.index(longest))
