"""Shows the part of a file that a chunk was most likely meant for."""

import heapq
import re
from collections import Counter, defaultdict
from difflib import SequenceMatcher

from codemode._util.text import inert
from codemode.workspace.patch.search import folded
from codemode.workspace.patch.syntax import MAX_QUOTED, quote

_MAX_VOTES = 200_000
_MAX_CANDIDATES = 100
_LINES_AROUND = 5
_WORD = re.compile(r"\w+")


def nearest_lines(lines: list[str], wanted: list[str]) -> str:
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
    """Each line that both have votes for a start, and a rare line's vote counts for more."""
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
