"""Stored values in the host's memory."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

IDLE_SECONDS = 24 * 3600
MAX_TOTAL_BYTES = 1 << 30
"""For all sessions together. Past it, those that were used longest ago are forgotten."""

_ENTRY_BYTES = 64  # Charged for each key, so that tiny entries are bounded too.


class StoreFull(Exception):
    pass


@dataclass(slots=True)
class _Values:
    by_key: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    last_used: float = 0.0


class MemoryStorage:
    def __init__(self) -> None:
        self._sessions: OrderedDict[str, _Values] = OrderedDict()  # Least recently used first.
        self._size = 0

    def load(self, session_id: str, key: str) -> bytes:
        """Give the value's wire form, which is empty for a missing key."""
        return self._use(session_id).by_key.get(key, b"") if session_id in self._sessions else b""

    def store(self, session_id: str, key: str, value: bytes, *, max_bytes: int) -> None:
        """An empty value deletes the key. A write that does not fit changes nothing."""
        values = self._use(session_id)
        growth = _cost(key, value) - _cost(key, values.by_key.get(key, b""))
        if growth > 0 and values.size + growth > max_bytes:
            raise StoreFull
        if value:
            values.by_key[key] = value
        else:
            values.by_key.pop(key, None)
        values.size += growth
        self._size += growth
        self._expire(sparing=session_id)

    def delete(self, session_id: str) -> None:
        if values := self._sessions.pop(session_id, None):
            self._size -= values.size

    def _use(self, session_id: str) -> _Values:
        values = self._sessions.setdefault(session_id, _Values())
        values.last_used = time.monotonic()
        self._sessions.move_to_end(session_id)
        return values

    def _expire(self, *, sparing: str) -> None:
        stale = time.monotonic() - IDLE_SECONDS
        while (oldest := next(iter(self._sessions))) != sparing and (
            self._size > MAX_TOTAL_BYTES or self._sessions[oldest].last_used < stale
        ):
            self.delete(oldest)


def _cost(key: str, value: bytes) -> int:
    return _ENTRY_BYTES + len(key) + len(value) if value else 0
