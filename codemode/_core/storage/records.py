"""The records of history: the interface to them, and their place in memory."""

import heapq
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

MAX_MEMORY_BYTES = 128 << 20
"""For all sessions together. It is apart from the cap on values, so history never crowds them."""

_ROW_BYTES, _TOOL_BYTES, _SESSION_BYTES = 1024, 128, 1024  # Beside the strings themselves.
_SWEEP_SECONDS = 600


class Row(NamedTuple):
    """A record's text, and what it is found by."""

    started: float
    status: str
    tools: Collection[str]
    text: str


Change: TypeAlias = Callable[[str | None], Row]
Place: TypeAlias = tuple[float, str]
"""A record's start and name, by which records are in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Query:
    session_id: str | None
    status: str | None
    tool: str | None
    lowest: Place
    highest: Place
    """Neither end is included."""
    newest_first: bool
    count: int
    max_bytes: int
    """No more records are added to a page that is this large."""


class Found(NamedTuple):
    rows: list[tuple[Place, str]]
    has_more: bool


class Records(Protocol):
    """Its methods fail, and are cancelled, as those of `Storage` are."""

    async def update(self, session_id: str, name: str, change: Change, keep_seconds: float) -> None:
        """Replace a record with what `change` makes of its text, with no other write between."""

    async def find(self, query: Query) -> Found: ...
    async def delete(self, session_id: str) -> None: ...


def how_many_fit(sizes: list[int], query: Query) -> int:
    total = 0
    for count, size in enumerate(sizes):
        if count == query.count or total >= query.max_bytes:
            return count
        total += size
    return len(sizes)


class _Kept(NamedTuple):
    row: Row
    expires: float
    size: int


@dataclass(slots=True)
class _Session:
    size: int
    records: dict[str, _Kept] = field(default_factory=dict)


class MemoryRecords:
    """Past the cap, the session that holds the most loses its oldest."""

    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}
        self._size = 0
        self._next_sweep = 0.0

    async def update(self, session_id: str, name: str, change: Change, keep_seconds: float) -> None:
        now, session = time.time(), self._sessions.get(session_id)
        old = session.records.get(name) if session else None
        row = change(old.row.text if old and old.expires > now else None)
        if session is None:
            session = self._sessions[session_id] = _Session(_size_of(session_id))
            self._size += session.size
        tools = sum(_TOOL_BYTES + sys.getsizeof(tool) for tool in row.tools)
        size = _ROW_BYTES + sys.getsizeof(row.text) + tools
        session.records[name] = _Kept(row, now + keep_seconds, size)
        session.size += (growth := size - (old.size if old else 0))
        self._size += growth
        if self._size > MAX_MEMORY_BYTES or now >= self._next_sweep:
            self._sweep(now)

    async def find(self, query: Query) -> Found:
        now, ids = time.time(), self._sessions if query.session_id is None else [query.session_id]
        matches = (
            ((row.started, name), row.text)
            for session in filter(None, map(self._sessions.get, ids))
            for name, (row, expires, _) in session.records.items()
            if query.status in (None, row.status)
            and (query.tool is None or query.tool in row.tools)
            and query.lowest < (row.started, name) < query.highest
            and expires > now
        )
        rows = (heapq.nlargest if query.newest_first else heapq.nsmallest)(query.count + 1, matches)
        count = how_many_fit([len(text) for _, text in rows], query)
        return Found(rows[:count], count < len(rows))

    async def delete(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            self._size -= session.size

    def _sweep(self, now: float) -> None:
        """It visits every record, so a full store frees an eighth at once, and sweeps are rare."""
        self._next_sweep = now + _SWEEP_SECONDS
        wanted = MAX_MEMORY_BYTES * 7 // 8
        live = {  # Each from its newest record to its oldest.
            id: [item for item in reversed(session.records.items()) if item[1].expires > now]
            for id, session in self._sessions.items()
        }
        sizes = {
            id: _size_of(id) + sum(kept.size for _, kept in live[id]) for id in live if live[id]
        }
        self._size = sum(sizes.values())
        largest = [(-size, age, id) for age, (id, size) in enumerate(sizes.items())]
        heapq.heapify(largest)
        while self._size > wanted:
            _, age, id = heapq.heappop(largest)
            freed = live[id].pop()[1].size + (0 if live[id] else _size_of(id))
            sizes[id] -= freed
            self._size -= freed
            if live[id]:
                heapq.heappush(largest, (-sizes[id], age, id))
        self._sessions = {id: _Session(sizes[id], dict(live[id][::-1])) for id in live if live[id]}


def _size_of(session_id: str) -> int:
    return _SESSION_BYTES + sys.getsizeof(session_id)
