"""Chooses the tools that exec's description declares, and gives their texts in that order."""

import heapq
import re
from collections import deque
from collections.abc import Mapping, Sequence

from codemode._core.schema.typescript.declare import declare_in, declare_tool
from codemode._core.schema.typescript.names import Namespace
from codemode._core.tools.tool import Tool

BREAK = "\n\n"

MAX_GROUPS = 600
MAX_COMPARED, MAX_COMPARED_IN_ALL = 16, 280
"""How many of a group's tools are rendered to find its smallest."""
MAX_SKIPPED, MAX_SKIPPED_IN_ALL = 16, 200
"""After so many tools that did not fit, the rest are not even rendered."""

_PREFIX = re.compile(r"[\w$.-]{1,128}?__(?=.)|[\w$]{1,40}?[_.-](?=.)")


def prefix_of(name: str) -> str:
    """A source's, such as `github__`; or else the name's first word, such as `get_`."""
    return match[0] if (match := _PREFIX.match(name)) else ""


def size_of(text: str) -> int:
    return len(text.encode())


class _Selection:
    def __init__(self, tools: Mapping[str, Tool], always: Sequence[str], room: int) -> None:
        self._tools, self._namespace = tools, Namespace()
        self.shown = {name: declare_in(self._namespace, name, tools[name])[0] for name in always}
        self.room = room - sum(size_of(BREAK + text) for text in self.shown.values())
        self.candidates = sorted(n for n in tools.keys() - always if not tools[n].deferred)

    def add(self, name: str, keep_free: int = 0) -> int:
        """Give the bytes that it took, or 0 if it does not fit."""
        if self.room <= keep_free:
            return 0
        text, added = declare_in(self._namespace, name, self._tools[name])
        if (size := size_of(BREAK + text)) > self.room - keep_free:
            self._namespace.undo(added)
            return 0
        self.shown[name] = text
        self.room -= size
        return size

    def fill(self, groups: Sequence[deque[str]], keep_free: int = 0) -> None:
        """A tool for each group, the smallest first. Then more for whichever has had least."""
        count = max(min(MAX_COMPARED, MAX_COMPARED_IN_ALL // max(len(groups), 1)), 1)
        # Each is: whether it has had a turn, its bytes, its number, and its tools that did not fit.
        turns = [
            (False, self._put_smallest_first(group, count), number, 0)
            for number, group in enumerate(groups[:MAX_GROUPS])
        ]
        heapq.heapify(turns)
        skipped_in_all, smallest = 0, turns[0][1] if turns else 0
        while turns and skipped_in_all < MAX_SKIPPED_IN_ALL and self.room - keep_free >= smallest:
            has_had_turn, spent, number, skipped = heapq.heappop(turns)
            size = self.add(groups[number].popleft(), keep_free)
            skipped, skipped_in_all = skipped + (not size), skipped_in_all + (not size)
            if groups[number] and skipped < MAX_SKIPPED:
                heapq.heappush(
                    turns, (True, size + (spent if has_had_turn else 0), number, skipped)
                )

    def groups(self) -> dict[str, deque[str]]:
        """Tools of no source are grouped by their first word."""
        groups: dict[str, deque[str]] = {}
        for name in self.candidates:
            groups.setdefault(prefix_of(name), deque()).append(name)
        return groups

    def _put_smallest_first(self, group: deque[str], count: int) -> int:
        names = [group[at] for at in range(min(count, len(group)))]
        size, smallest = min((size_of(declare_tool(n, self._tools[n])), n) for n in names)
        group.remove(smallest)
        group.appendleft(smallest)
        return size


def in_order(tools: Mapping[str, Tool], always: Sequence[str], room: int) -> dict[str, str] | None:
    """Every tool that is not deferred, if all of them fit."""
    selection = _Selection(tools, always, room)
    return selection.shown if all(map(selection.add, selection.candidates)) else None


def shared_fairly(tools: Mapping[str, Tool], always: Sequence[str], room: int) -> dict[str, str]:
    """Tools of no source are mostly the host's own, so they have first claim on a third."""
    selection = _Selection(tools, always, room)
    groups = selection.groups()
    own = [group for prefix, group in groups.items() if not prefix.endswith("__")]
    if sources := [group for prefix, group in groups.items() if prefix.endswith("__")]:
        own_names = [name for group in own for name in group]
        selection.fill(own, keep_free=selection.room * 2 // 3)
        unshown = deque(name for name in own_names if name not in selection.shown)
        own = [unshown] if unshown else []  # From here on, they count as one source.
    selection.fill([*own, *sources])
    return selection.shown
