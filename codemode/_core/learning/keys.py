"""Tells the names of fields from keys that are data, such as addresses, ids and people's names.

Nothing in JSON marks the difference. Where the evidence is even, keys are taken for data.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Any

from codemode._core.tools.values import walk

MAX_KEY_LENGTH = 48

_SPELLING = re.compile(r"(?:@odata\.|[@$#]|_{0,2})[A-Za-z][A-Za-z0-9]*(?:[_-][A-Za-z0-9]+)*")
_WORD = re.compile(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+|[0-9]+")
_USUAL_NUMBER = re.compile(
    r"(?i)(?:sha|md|utf|base|ipv?|iso|int|float|oauth|line|address|street|alpha|ec|http)_?\d{1,4}"
    r"|(?<![a-z0-9])(?:p\d\d|[svxyz]\d|\d{1,2}[hdwmy]|2fa)(?![a-z0-9])"
)
_UNPRONOUNCEABLE = re.compile("[^aeiouy]{6}")
_SURE_FIELDS = frozenset({"id", "name", "type", "title", "url", "status", "text", "message"})


class Evidence:
    """What one call tells of its result's keys."""

    def __init__(self, definition: str, arguments: Any) -> None:
        """`definition` is the text of the tool, whose words are no secret."""
        self._definition, self._given = definition, arguments

    def fields(self, columns: Mapping[str, Sequence[Any]], parent: str) -> list[str]:
        """Which keys name fields, given the values that each has. `parent` is the key above."""
        spelt = [key for key in columns if len(key) <= MAX_KEY_LENGTH and _is_spelt_as_field(key)]
        plausible = [key for key in spelt if any(map(self._is_familiar, _words(key)))]
        if not plausible or self._are_echoed(columns):
            return []
        if not _SURE_FIELDS.isdisjoint(map(str.casefold, spelt)) or not _are_alike(
            columns.values()
        ):
            # It is a record, though it may have data keys too.
            others = [columns[key] for key in columns.keys() - plausible]
            look_like_a_map = len(others) > max(len(plausible), 2) and _are_alike(others)
            return plausible if look_like_a_map or 10 * len(spelt) < 9 * len(columns) else spelt
        is_keyed = not {"by", "per"}.isdisjoint(_words(parent)[:-1])  # As in `totals_by_user`.
        familiar = [key for key in plausible if all(map(self._is_familiar, _words(key)))]
        return [] if is_keyed or 2 * len(familiar) < len(columns) else plausible

    def _is_familiar(self, word: str) -> bool:
        forms = {word, _singular(word), word.removesuffix("es")}
        return len(word) == 1 or bool(forms & _field_words() or forms & self._own_words)

    @cached_property
    def _own_words(self) -> set[str]:
        return {_singular(word) for word in _words(self._definition)}

    @cached_property
    def _arguments(self) -> set[str]:
        return {value.casefold() for value in walk(self._given) if type(value) is str}

    def _are_echoed(self, columns: Mapping[str, Sequence[Any]]) -> bool:
        """Whether each key was an argument, or is a value in its own entry."""
        return all(
            key.casefold() in self._arguments
            or (type(values[0]) is dict and key in values[0].values())
            for key, values in columns.items()
        )


@lru_cache(maxsize=4096)
def _is_spelt_as_field(key: str) -> bool:
    if not _SPELLING.fullmatch(key):
        return False
    words = _words(_USUAL_NUMBER.sub("_", key))
    if any(word.isdigit() or _UNPRONOUNCEABLE.search(word) for word in words):
        return False
    # Random letters fall apart into scraps where their case changes.
    scraps = [word for word in words if len(word) < 4 and word not in _field_words()]
    return len(scraps) < 3 or key.islower()


def _are_alike(columns: Iterable[Collection[Any]]) -> bool:
    """Whether all the values are of one kind, as those of a map are."""
    kinds = {float if kind is int else kind for values in columns for kind in map(type, values)}
    return len(kinds - {type(None)}) < 2


def _words(text: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(text)]


def _singular(word: str) -> str:
    return word[:-3] + "y" if word.endswith("ies") else word.removesuffix("s")


@cache
def _field_words() -> frozenset[str]:
    return frozenset(files(__package__).joinpath("field_words.txt").read_text("ascii").split())
