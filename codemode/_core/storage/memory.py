"""Storage in the host's memory: SQLite, with the same queries, run on the event loop.

Nothing that a session still needs is ever dropped to make room. When it is nearly full, ended
journals go, and then the writes of sessions that hold more than a little are refused.
"""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from codemode._core.storage.base import StorageFull
from codemode._core.storage.schema import Sql, key_of, migrate
from codemode._core.storage.sql import Storage, delete_expired

if TYPE_CHECKING:
    from codemode._core.storage.sqlite import Connection

T = TypeVar("T")

MAX_TOTAL_BYTES = 1 << 30
MAX_RECORD_BYTES = 128 << 20
"""Of history. The sessions that have the most then lose their oldest records."""

_LITTLE_BYTES = 64 << 10
_SWEEP_SECONDS = 600
_FULL = (
    "The host's memory for stored values and paused cells is full, and this session has had its "
    "share. Free a key with store(key, undefined), finish a paused cell, or fetch less in a cell "
    "before a call that needs approval."
)
_PAGE_BYTES = 4096
_SHARE = """SELECT coalesce(sum(size), 0) FROM (
    SELECT value_bytes AS size FROM codemode_sessions WHERE session = ?1
    UNION ALL SELECT length(entry) FROM codemode_entries WHERE session = ?1
)"""
_DROP_OLD_RECORDS = """DELETE FROM codemode_records WHERE rowid IN (SELECT rowid FROM (
    SELECT rowid, sum(size) OVER (ORDER BY share, started DESC) AS total FROM (
        SELECT rowid, size, started,
            sum(size) OVER (PARTITION BY session ORDER BY started DESC) AS share
        FROM codemode_records
    )
) WHERE total > ?)"""

_in_use = threading.Lock()  # A fork must not copy a database in mid-transaction.
os.register_at_fork(
    before=_in_use.acquire, after_in_parent=_in_use.release, after_in_child=_in_use.release
)


class MemoryStorage(Storage):
    is_durable = False
    writer = 0

    def __init__(self) -> None:
        self._connection: Connection | None = None  # Many hosts never store anything.
        self._next_sweep, self._swept_size = 0.0, 0
        self._is_owed = False

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def append(
        self, session_id: str, name: str, position: int, entries: Sequence[str], **how: Any
    ) -> bool:
        # A full session must still be able to answer its approvals, and to end its cells.
        is_decision = position > 0 and sum(map(len, entries)) <= _LITTLE_BYTES
        self._is_owed = is_decision or (position > 0 and how["state"] == "ended")
        return await super().append(session_id, name, position, entries, **how)

    async def latest(self, session_id: str, state: str, count: int) -> list[tuple[str, float]]:
        return await super().latest(session_id, state, count) if self._connection else []

    async def names(self, session_id: str, state: str) -> list[str]:
        return await super().names(session_id, state) if self._connection else []

    async def delete(self, session_id: str) -> None:
        if self._connection:
            await super().delete(session_id)

    def _standing(self, sql: Sql, writer: int) -> Literal["us"]:
        return "us"

    async def _read(self, work: Callable[[Sql], T], session_id: str = "") -> T:
        with _in_use, self._connection or self._connect() as connection:
            connection.execute("BEGIN")
            return work(connection)

    async def _write(
        self, work: Callable[[Sql], T], session_id: str, deadline: float | None = None
    ) -> T:
        is_owed, self._is_owed = self._is_owed, False

        def within_cap(sql: Sql) -> T:
            before = self._make_room(sql)
            result = work(sql)
            if not is_owed and (size := _size(sql)) > max(before, MAX_TOTAL_BYTES * 15 // 16):
                ((share,),) = sql.rows(_SHARE, key_of(session_id))
                if share > _LITTLE_BYTES or size > MAX_TOTAL_BYTES:
                    raise StorageFull(_FULL)
            return result

        return await self._read(within_cap)

    def _make_room(self, sql: Sql) -> int:
        """Drop what has expired or can be spared, now and then. Give the size that is left."""
        size, now = _size(sql), time.monotonic()
        has_grown = size > self._swept_size + MAX_RECORD_BYTES // 8
        if now >= self._next_sweep or has_grown or size > MAX_TOTAL_BYTES * 3 // 4:
            delete_expired(sql, 1 << 30)
            sql.rows(_DROP_OLD_RECORDS, MAX_RECORD_BYTES * 7 // 8)
            self._next_sweep, self._swept_size = now + _SWEEP_SECONDS, _size(sql)
        if size > MAX_TOTAL_BYTES * 3 // 4:
            sql.rows("DELETE FROM codemode_logs WHERE state = 'ended'")
        return _size(sql)

    def _connect(self) -> "Connection":
        from codemode._core.storage.sqlite import Connection

        connection = Connection(":memory:", isolation_level=None, check_same_thread=False)
        weakref.finalize(self, connection.close).atexit = False
        for setting in f"page_size = {_PAGE_BYTES}", "auto_vacuum = FULL", "foreign_keys = ON":
            connection.execute(f"PRAGMA {setting}")
        migrate(connection, "sqlite", "Memory", is_new=True)
        self._connection = connection
        return connection


def _size(sql: Sql) -> int:
    ((pages,),), ((free,),) = sql.rows("PRAGMA page_count"), sql.rows("PRAGMA freelist_count")
    return int(pages - free) * _PAGE_BYTES
