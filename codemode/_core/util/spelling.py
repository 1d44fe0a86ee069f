"""Guesses at what a misspelt name meant."""

import difflib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

MAX_COMPARED = 20

_MAX_GUESSED_LENGTH = 100
_SEPARATORS = re.compile(r"[\W_]+")


class Spellings:
    """Names, indexed by their pairs of letters, so that a guess compares only a few of them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_pair: defaultdict[str, list[str]] = defaultdict(list)
        for name in sorted(names):
            for pair in _pairs(name):
                self._by_pair[pair].append(name)

    def like(self, name: str) -> list[str]:
        """The names that share a pair with `name`, most pairs first."""
        sharers = (self._by_pair.get(pair, ()) for pair in _pairs(name))
        shared = Counter(itertools.chain.from_iterable(sharers))
        # Of names that share as many, the shortest is the most alike.
        return sorted(sorted(shared, key=len), key=shared.__getitem__, reverse=True)


def nearest(name: str, candidates: Collection[str]) -> str | None:
    """Guess what a misspelt name meant, whatever its case and separators."""
    if len(candidates) > MAX_COMPARED:
        candidates = Spellings(candidates).like(name)[:MAX_COMPARED]
    by_letters = {letters(candidate): candidate for candidate in sorted(candidates, reverse=True)}
    wanted = letters(name[:_MAX_GUESSED_LENGTH])
    close = difflib.get_close_matches(wanted, by_letters, n=1, cutoff=0.7) or sorted(
        (each for each in by_letters if len(wanted) > 2 and wanted in each), key=len
    )
    return by_letters[close[0]] if close else None


def _pairs(name: str) -> list[str]:
    spelling = f" {letters(name[:_MAX_GUESSED_LENGTH])} "
    return sorted({spelling[at : at + 2] for at in range(len(spelling) - 1)})


def letters(name: str) -> str:
    """What `list_orders`, `listOrders` and "List orders" have in common."""
    return _SEPARATORS.sub("", name.casefold())
