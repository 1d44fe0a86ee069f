"""Stored values and logs in the host's memory, shared fairly among sessions.

The more that a session holds, the more of the cap it must leave free, so the largest is refused
first. To make room, ended journals are dropped and, if they are not enough, idle sessions that have
nothing unfinished.
"""

import heapq
import sys
import time
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from codemode._core.storage.base import Listed, Log, StorageFull, StoreFull, cost_of
from codemode._core.storage.records import MemoryRecords

MAX_TOTAL_BYTES = 1 << 30
"""For all sessions together, as Python allocates them."""
IDLE_SECONDS = 24 * 3600

_LITTLE_BYTES = 64 << 10
_SWEEP_SECONDS = 600
_PENDING = "paused", "interrupted"
_AT_REST = "ended", "free"

# Upper bounds on what is allocated besides the strings and bytes themselves.
_SLOT_BYTES = 256  # For a key of a dict: see `_remove`.
_ENTRY_BYTES = 32
_LOG_BYTES = 1024
_SESSION_BYTES = 6144

_FULL = (
    "The host's memory for stored values and paused cells is full, and this session has had its "
    "share. Free a key with store(key, undefined), finish a paused cell, or fetch less in a cell "
    "before a call that needs approval."
)


@dataclass(slots=True)
class _Log:
    entries: list[str]
    state: str
    expires: float
    size: int
    created: float


@dataclass(slots=True)
class _Session:
    id: str
    size: int
    """Without its ended journals, which any write may drop."""
    values: dict[str, bytes] = field(default_factory=dict)
    logs: dict[str, _Log] = field(default_factory=dict)
    ended: OrderedDict[str, None] = field(default_factory=OrderedDict)
    unfinished: int = 0
    value_cost: int = 0
    used: float = 0.0
    next_sweep: float = 0.0


class MemoryStorage:
    is_durable = False

    def __init__(self) -> None:
        self._sessions = OrderedDict[str, _Session]()  # The next to be swept comes first.
        self._at_rest = OrderedDict[str, _Session]()  # The least recently used comes first.
        self._with_ended = OrderedDict[str, _Session]()
        self._size = self._ended_size = 0
        self.records = MemoryRecords()

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def load(self, session_id: str, key: str) -> bytes:
        if not (session := self._sessions.get(session_id)):
            return b""
        self._use(session)
        return session.values.get(key, b"")

    async def store_all(
        self,
        session_id: str,
        values: Mapping[str, bytes],
        *,
        max_bytes: int,
        only_if: tuple[str, bytes] | None = None,
    ) -> bool:
        session = self._for_writing(session_id)
        if only_if and session.values.get(only_if[0], b"") != only_if[1]:
            return False
        changes = [(key, session.values.get(key, b""), new) for key, new in values.items()]
        cost = sum(cost_of(key, new) - cost_of(key, old) for key, old, new in changes)
        if cost > 0 and session.value_cost + cost > max_bytes:
            raise StoreFull
        if not any(old or new for _, old, new in changes):
            return True
        growth = sum(_size_of(key, new) - _size_of(key, old) for key, old, new in changes)
        self._make_room(session, growth)
        for key, value in values.items():
            if value:
                session.values[key] = value
            else:
                _remove(session.values, key)
        session.value_cost += cost
        session.size += growth
        self._size += growth
        self._use(session)
        return True

    async def has_values(self, session_id: str) -> bool:
        return session_id in self._sessions and bool(self._sessions[session_id].values)

    async def append(
        self,
        session_id: str,
        name: str,
        position: int,
        entries: Sequence[str],
        *,
        state: str,
        keep_seconds: float,
    ) -> bool:
        session = self._for_writing(session_id)
        log = self._log(session, name)
        if position != (len(log.entries) if log else 0):
            return False
        growth = sum(map(sys.getsizeof, entries)) + _ENTRY_BYTES * len(entries)
        if log is None:
            log = _Log([], state, 0, 0, time.time())
            growth += _LOG_BYTES + 2 * sys.getsizeof(name)
            self._make_room(session, growth)
        else:
            if state != "ended":
                # A full session must still be able to answer its approvals.
                is_decision = log.state in _PENDING and growth <= _LITTLE_BYTES
                self._make_room(session, growth, is_decision=is_decision)
            if name not in session.logs:  # It had ended, and has been dropped to make room.
                return False
            self._count(session, name, -1)
        session.logs[name] = log
        log.entries += entries
        log.state, log.expires, log.size = state, time.time() + keep_seconds, log.size + growth
        self._count(session, name, +1)
        self._use(session)
        while self._size > MAX_TOTAL_BYTES and self._with_ended:  # An ending is never refused.
            self._drop_ended(session)
        return True

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        session = self._sessions.get(session_id)
        log = session and self._log(session, name)
        return Log(log.entries[start:], log.state, "us") if log else None

    async def names(self, session_id: str, state: str) -> list[str]:
        if not (session := self._sessions.get(session_id)):
            return []
        self._drop_expired(session)
        return [name for name, log in session.logs.items() if log.state == state]

    async def latest(self, session_id: str, state: str, count: int) -> list[tuple[str, float]]:
        names = await self.names(session_id, state)
        logs = [(name, self._sessions[session_id].logs[name].expires) for name in names]
        return sorted(logs, key=lambda log: log[1], reverse=True)[:count]

    async def sessions(self, state: str) -> list[str]:
        return [id for id in list(self._sessions) if await self.names(id, state)]

    async def scan(
        self, states: Sequence[str], start: tuple[float, str], count: int, prefixes: Sequence[str]
    ) -> list[Listed]:
        now, wanted = time.time(), tuple(prefixes)
        places = (
            (log.created, name, session.id)
            for session in self._sessions.values()
            if session.unfinished
            for name, log in session.logs.items()
            if log.state in states and log.expires > now and (log.created, name) >= start
        )
        found = []
        for created, name, session_id in heapq.nsmallest(count, places):
            log = self._sessions[session_id].logs[name]
            entries = [entry for entry in log.entries if entry.startswith(wanted)]
            found.append(Listed(session_id, name, created, Log(entries, log.state, "us")))
        return found

    async def delete(self, session_id: str) -> None:
        if session := self._sessions.get(session_id):
            self._drop(session)

    def _for_writing(self, session_id: str) -> _Session:
        """A new session is not kept until `_use`, so that a refused write leaves nothing."""
        self._sweep()
        size = _SESSION_BYTES + sys.getsizeof(session_id)
        return self._sessions.get(session_id) or _Session(session_id, size)

    def _use(self, session: _Session) -> None:
        if session.id not in self._sessions:
            self._sessions[session.id] = session
            self._size += _SESSION_BYTES + sys.getsizeof(session.id)
        session.used = time.time()
        if not session.unfinished:
            self._at_rest[session.id] = session
            self._at_rest.move_to_end(session.id)

    def _make_room(self, session: _Session, growth: int, *, is_decision: bool = False) -> None:
        if growth <= 0:
            return
        size = session.size + growth
        wanted = growth if session.id in self._sessions else size
        limit = MAX_TOTAL_BYTES - wanted - (0 if is_decision else _must_leave_free(size))
        # Nothing is dropped for a write that is refused all the same.
        excess, idle = self._size - self._ended_size - limit, []
        used_before = time.time() - _may_evict_after(size)
        for other in self._at_rest.values():
            if excess <= 0 or other.used > used_before:
                break
            if other is not session:
                idle.append(other)
                excess -= other.size
        if excess > 0:
            raise StorageFull(_FULL)
        for other in idle:
            self._drop(other)
        while self._size > limit:
            self._drop_ended(session)

    def _count(self, session: _Session, name: str, sign: int) -> None:
        """Add a log to the totals and indexes for its state, or take it out of them."""
        log = session.logs[name]
        self._size += sign * log.size
        if log.state != "ended":
            session.size += sign * log.size
        elif sign > 0:
            self._ended_size += log.size
            session.ended[name] = None
            self._with_ended[session.id] = session
        else:
            self._ended_size -= log.size
            _remove(session.ended, name)
            if not session.ended:
                _remove(self._with_ended, session.id)
        if log.state not in _AT_REST:
            session.unfinished += sign
            if session.unfinished:
                _remove(self._at_rest, session.id)
            else:
                self._at_rest[session.id] = session

    def _log(self, session: _Session, name: str) -> _Log | None:
        if name in session.logs and session.logs[name].expires <= time.time():
            self._drop_log(session, name)
        return session.logs.get(name)

    def _sweep(self) -> None:
        """Each write looks at two sessions in turn, so none has to look at them all."""
        for _ in range(min(2, len(self._sessions))):
            session, now = next(iter(self._sessions.values())), time.time()
            self._sessions.move_to_end(session.id)
            if now >= session.next_sweep:
                session.next_sweep = now + _SWEEP_SECONDS
                self._drop_expired(session)
            if not session.logs and (not session.values or now > session.used + IDLE_SECONDS):
                self._drop(session)

    def _drop_expired(self, session: _Session) -> None:
        now = time.time()
        for name in [name for name, log in session.logs.items() if log.expires <= now]:
            self._drop_log(session, name)

    def _drop_ended(self, writer: _Session) -> None:
        """Drop one ended journal: the writer's own oldest, if it has any."""
        session = writer if writer.ended else next(iter(self._with_ended.values()))
        self._drop_log(session, next(iter(session.ended)))

    def _drop_log(self, session: _Session, name: str) -> None:
        self._count(session, name, -1)
        _remove(session.logs, name)

    def _drop(self, session: _Session) -> None:
        for name in list(session.logs):
            self._drop_log(session, name)
        self._size -= session.size
        _remove(self._sessions, session.id)
        _remove(self._at_rest, session.id)


def _must_leave_free(size: int) -> int:
    """How much of the cap a session of this size must leave to others."""
    for_decisions, reserve = MAX_TOTAL_BYTES // 4096, MAX_TOTAL_BYTES // 64
    return for_decisions if size <= _LITTLE_BYTES else min(16 * size, reserve)


def _may_evict_after(size: int) -> float:
    """How long another session must have been idle to make room for a session of this size."""
    if size <= _LITTLE_BYTES:
        return 0
    return 3600 if size <= MAX_TOTAL_BYTES // 16 else IDLE_SECONDS


def _size_of(key: str, value: bytes) -> int:
    return _SLOT_BYTES + sys.getsizeof(key) + sys.getsizeof(value) if value else 0


def _remove(table: dict[str, Any], key: str) -> None:
    """A dict keeps its table as keys leave, so one that has become mostly empty is rebuilt."""
    table.pop(key, None)
    if sys.getsizeof(table) > _SLOT_BYTES * (len(table) + 4):
        items = list(table.items())
        table.clear()
        table.update(items)
