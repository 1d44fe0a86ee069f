"""Chooses how much exec's description says of each tool: all, a signature, or only its name."""

import heapq
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum

from codemode._core.schema.typescript.declare import compact_size, declare_briefly
from codemode._core.schema.typescript.names import Namespace
from codemode._core.schema.typescript.nodes import Named
from codemode._core.tools.tool import Tool
from codemode._core.util.text import size_of

MAX_SKIPPED, MAX_SKIPPED_IN_ALL = 16, 200
"""After so many tools that did not fit, the rest are not even rendered."""

_PREFIX = re.compile(r"[\w$.-]{1,128}?__(?=.)|[\w$]{1,40}?[_.-](?=.)")


class Detail(IntEnum):
    NONE, NAME, BRIEF, FULL = range(4)


def prefix_of(name: str) -> str:
    """Give a source's, such as `github__`; or else the name's first word, such as `get_`."""
    return match[0] if (match := _PREFIX.match(name)) else ""


class _Selection:
    def __init__(self, tools: Mapping[str, Tool], room: float) -> None:
        self._tools, self._namespace, self.room = tools, Namespace(), room
        self.details = dict.fromkeys(tools, Detail.NONE)
        self._sizes = dict.fromkeys(tools, 0)

    def raise_to(self, detail: Detail, name: str, keep_free: float = 0) -> int | None:
        """Give the bytes that it took, or `None` if it does not fit."""
        if self.details[name] >= detail:
            return 0
        size, added = size_of(name) + len(", "), list[Named]()
        if detail is Detail.FULL:
            size, added = compact_size(self._namespace, name, self._tools[name])
        elif detail is Detail.BRIEF:
            size = size_of(declare_briefly(name, self._tools[name])) + 1
        if (growth := size - self._sizes[name]) > self.room - keep_free:
            self._namespace.undo(added)
            return None
        self.details[name], self._sizes[name] = detail, size
        self.room -= growth
        return growth

    def share(self, detail: Detail, names: Iterable[str], keep_free: float = 0) -> None:
        """Give each turn to the source that has had least. Tools of no source count as one."""
        sources: dict[str, deque[str]] = {}
        for name in names:
            sources.setdefault(_source_of(name), deque()).append(name)
        turns, skipped_in_all = [(0, source, 0) for source in sorted(sources)], 0
        while turns and skipped_in_all < MAX_SKIPPED_IN_ALL:
            spent, source, skipped = heapq.heappop(turns)
            size = self.raise_to(detail, sources[source].popleft(), keep_free)
            skipped, skipped_in_all = skipped + (size is None), skipped_in_all + (size is None)
            if sources[source] and skipped < MAX_SKIPPED:
                heapq.heappush(turns, (spent + (size or 0), source, skipped))


def could_all_fit(tools: Mapping[str, Tool], room: int) -> bool:
    """Say whether they are worth writing out. Comments that are given once may halve them."""
    selection = _Selection(tools, 2 * room)
    return all(selection.raise_to(Detail.FULL, name) is not None for name in tools)


def shared_fairly(tools: Mapping[str, Tool], always: Sequence[str], room: int) -> dict[str, Detail]:
    """Name every tool before any gets more. `always` are in full, even if they do not fit."""
    selection, names = _Selection(tools, room), sorted(tools)
    for name in always:
        selection.raise_to(Detail.FULL, name, keep_free=-float("inf"))
    own = [name for name in names if not _source_of(name)]
    for_names = sum(size_of(name) + len(", ") for name in names)
    if len(own) < len(names):  # These are mostly the host's own, so they may claim a third.
        reserved = max(selection.room * 2 // 3, for_names if for_names <= selection.room else 0)
        selection.share(Detail.FULL, own, keep_free=reserved)
    for detail in Detail.NAME, Detail.BRIEF, Detail.FULL:
        selection.share(detail, names)
        if min(selection.details.values(), default=detail) < detail:
            break
    return selection.details


def _source_of(name: str) -> str:
    return prefix if (prefix := prefix_of(name)).endswith("__") else ""
