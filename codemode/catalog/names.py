"""The spellings of a tool's name."""

import difflib
import re
from collections.abc import Iterable

VENDOR_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
"""What every vendor accepts as the name of a tool that is offered directly."""

_NOT_IN_IDENTIFIERS = re.compile(r"[^A-Za-z0-9_$]")


def alias_of(name: str) -> str:
    if name.isidentifier():
        return name
    alias = _NOT_IN_IDENTIFIERS.sub("_", name)
    return "_" + alias if alias[0].isdigit() else alias


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    """Guess what a misspelt name meant, whatever its case and separators."""
    by_letters = {letters(candidate): candidate for candidate in sorted(candidates, reverse=True)}
    wanted = letters(name[:100])
    close = difflib.get_close_matches(wanted, by_letters, n=1, cutoff=0.7) or sorted(
        (each for each in by_letters if len(wanted) > 2 and wanted in each), key=len
    )
    return by_letters[close[0]] if close else None


def letters(name: str) -> str:
    """What `list_orders`, `listOrders` and "List orders" have in common."""
    return "".join(filter(str.isalnum, name.casefold()))
