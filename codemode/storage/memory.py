"""Stored values and logs in the host's memory."""

import time
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

from codemode.storage.base import ENTRY_BYTES, Log, StoreFull, cost_of

IDLE_SECONDS = 24 * 3600
MAX_TOTAL_BYTES = 1 << 30
"""For all sessions together. Past it, those that were used longest ago are forgotten."""
_SWEEP_SECONDS = 600


@dataclass(slots=True)
class _Log:
    entries: list[str] = field(default_factory=list)
    state: str = ""
    expires: float = 0.0
    size: int = 0


@dataclass(slots=True)
class _Session:
    values: dict[str, bytes] = field(default_factory=dict)
    logs: dict[str, _Log] = field(default_factory=dict)
    value_bytes: int = 0
    next_sweep: float = 0.0
    expires: float = 0.0


class MemoryStorage:
    is_durable = False

    def __init__(self) -> None:
        self._sessions: OrderedDict[str, _Session] = OrderedDict()  # Least recently used first.
        self._size = 0

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def load(self, session_id: str, key: str) -> bytes:
        return self._use(session_id).values.get(key, b"") if session_id in self._sessions else b""

    async def store(self, session_id: str, key: str, value: bytes, *, max_bytes: int) -> None:
        session = self._use(session_id)
        growth = cost_of(key, value) - cost_of(key, session.values.get(key, b""))
        if growth > 0 and session.value_bytes + growth > max_bytes:
            raise StoreFull
        if value:
            session.values[key] = value
        else:
            session.values.pop(key, None)
        session.value_bytes += growth
        self._grow(growth, sparing=session_id)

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
        log = self._log(session_id, name) or _Log()
        if len(log.entries) != position:
            return False
        session, growth = self._use(session_id), sum(ENTRY_BYTES + len(e) for e in entries)
        if time.time() >= session.next_sweep:
            session.next_sweep = time.time() + _SWEEP_SECONDS
            self._logs(session_id)
        session.logs[name] = log
        log.entries += entries
        log.state, log.expires, log.size = state, time.time() + keep_seconds, log.size + growth
        session.expires = max(session.expires, log.expires)
        self._grow(growth, sparing=session_id)
        return True

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        log = self._log(session_id, name)
        return Log(log.entries[start:], log.state, "us") if log else None

    async def names(self, session_id: str, state: str) -> list[str]:
        return [name for name, log in self._logs(session_id).items() if log.state == state]

    async def sessions(self, state: str) -> list[str]:
        return [id for id in list(self._sessions) if await self.names(id, state)]

    async def delete(self, session_id: str) -> None:
        self._drop(session_id)

    def _use(self, session_id: str) -> _Session:
        session = self._sessions.setdefault(session_id, _Session())
        session.expires = max(session.expires, time.time() + IDLE_SECONDS)
        self._sessions.move_to_end(session_id)
        return session

    def _log(self, session_id: str, name: str) -> _Log | None:
        logs = self._sessions[session_id].logs if session_id in self._sessions else {}
        if name in logs and logs[name].expires <= time.time():
            self._size -= logs.pop(name).size
        return logs.get(name)

    def _logs(self, session_id: str) -> dict[str, _Log]:
        """Those that have expired are dropped on the way."""
        names = list(self._sessions[session_id].logs) if session_id in self._sessions else []
        return {name: log for name in names if (log := self._log(session_id, name))}

    def _drop(self, session_id: str) -> None:
        if session := self._sessions.pop(session_id, None):
            self._size -= session.value_bytes + sum(log.size for log in session.logs.values())

    def _grow(self, growth: int, *, sparing: str) -> None:
        self._size += growth
        while (oldest := next(iter(self._sessions))) != sparing and (
            self._size > MAX_TOTAL_BYTES or self._sessions[oldest].expires < time.time()
        ):
            self._drop(oldest)
