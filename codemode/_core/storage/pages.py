"""Long lists, a page at a time. A cursor names a place, so a list may change between pages."""

import base64
import json
from collections.abc import Iterable
from typing import Any, TypeVar

T = TypeVar("T")

PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000


class Page(list[T]):
    """A list, with the way to what follows it."""

    def __init__(self, items: Iterable[T] = (), next: str | None = None) -> None:
        super().__init__(items)
        self.next = next
        """Pass it as `after` for the next page. `None` on the last one."""


def check_limit(limit: int) -> None:
    if type(limit) is not int or not 1 <= limit <= MAX_PAGE_SIZE:
        raise ValueError(f"limit is a whole number from 1 to {MAX_PAGE_SIZE:,}, not {limit!r:.40}.")


def cursor_at(*place: float | str) -> str:
    """It is safe in a URL."""
    return base64.urlsafe_b64encode(json.dumps(place).encode()).decode().rstrip("=")


def place_of(cursor: str, *types: type) -> Any:
    """A cursor may have been through a client's hands, so each part is checked."""
    try:
        place = json.loads(base64.urlsafe_b64decode(cursor + "=="))
        if list(map(type, place)) == list(types):
            return tuple(place)
    except (ValueError, TypeError, RecursionError):
        pass
    raise ValueError(f"after is the `next` of an earlier page of this list, not {cursor!r:.40}.")
