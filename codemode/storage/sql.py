"""Storage in a SQL database. The drivers block, so each transaction runs in a thread."""

import hashlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Protocol, TypeVar

import anyio
import anyio.to_thread

from codemode.storage.base import Log, StorageError, StoreFull, cost_of
from codemode.storage.schema import Sql

_DAY = 24 * 3600
VALUE_SECONDS = 30 * _DAY
"""A session's values are kept this long after one was last stored or loaded."""

_SWEEP_SECONDS = 600
_SWEEP_ROWS = 500
_MAX_KEY_BYTES = 200
_LOG = "session = ? AND name = ?"

T = TypeVar("T")


class Database(Protocol):
    """What differs between databases. Failures are `StorageError`s."""

    connections: int

    def open(self, writer: int) -> None:
        """Migrate, and take a lock in the name of `writer` that lapses if this process dies."""

    def close(self) -> None: ...

    def forking(self) -> AbstractContextManager[None]:
        """Entered before the host forks, and left afterwards in both processes."""

    def disown(self) -> None:
        """In a forked copy of the host: let go of the parent's lock, and touch nothing of its."""

    def transact(self, work: Callable[[Sql], T], *, writes: bool) -> T: ...
    def is_alive(self, sql: Sql, writer: int) -> bool: ...


class SqlStorage:
    is_durable = True

    def __init__(self, database: Database) -> None:
        self._database = database
        self._writer = 0
        self._threads: anyio.CapacityLimiter | None = None
        self._starting = anyio.Lock()
        self._next_sweep = 0.0
        _instances.add(self)

    async def start(self) -> None:
        async with self._starting:
            if self._threads is None:
                self._writer = secrets.randbits(63)
                await anyio.to_thread.run_sync(self._database.open, self._writer)
                self._threads = anyio.CapacityLimiter(self._database.connections)

    async def aclose(self) -> None:
        self._threads = None
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self._database.close)

    async def load(self, session_id: str, key: str) -> bytes:
        session, now = _key(session_id), time.time()
        found = await self._read(
            lambda sql: sql.rows(
                "SELECT value, expires FROM codemode_values JOIN codemode_sessions USING (session)"
                " WHERE session = ? AND key = ? AND expires > ?",
                *(session, _key(key), now),
            )
        )
        if found and found[0][1] < now + VALUE_SECONDS - _DAY:
            await self._write(lambda sql: _use_session(sql, session))
        return bytes(found[0][0]) if found else b""

    async def store(self, session_id: str, key: str, value: bytes, *, max_bytes: int) -> None:
        session, cost = _key(session_id), cost_of(key, value)
        place = session, _key(key)

        def replace(sql: Sql) -> None:
            size = _use_session(sql, session)
            old = sql.rows(
                "DELETE FROM codemode_values WHERE session = ? AND key = ? RETURNING cost", *place
            )
            growth = cost - (old[0][0] if old else 0)
            if growth > 0 and size + growth > max_bytes:
                raise StoreFull
            if value:
                sql.rows("INSERT INTO codemode_values VALUES (?, ?, ?, ?)", *place, value, cost)
            sql.rows(
                "UPDATE codemode_sessions SET value_bytes = ? WHERE session = ?",
                *(size + growth, session),
            )

        await self._write(replace)

    async def has_values(self, session_id: str) -> bool:
        query = "SELECT value_bytes FROM codemode_sessions WHERE session = ? AND expires > ?"
        found = await self._read(lambda sql: sql.rows(query, _key(session_id), time.time()))
        return bool(found and found[0][0])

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
        log, length = (_key(session_id), _key(name)), position + len(entries)

        def extend(sql: Sql) -> bool:
            now = time.time()
            if position == 0:
                sql.rows(f"DELETE FROM codemode_logs WHERE {_LOG} AND expires <= ?", *log, now)
                won = sql.rows(
                    "INSERT INTO codemode_logs VALUES (?, ?, ?, ?, ?, ?, ?)"
                    " ON CONFLICT DO NOTHING RETURNING 1",
                    *(*log, length, state, self._writer, now, now + keep_seconds),
                )
            else:
                won = sql.rows(
                    "UPDATE codemode_logs SET length = ?, state = ?, writer = ?, expires = ?"
                    f" WHERE {_LOG} AND length = ? AND expires > ? RETURNING 1",
                    *(length, state, self._writer, now + keep_seconds, *log, position, now),
                )
            if won:
                rows = [(*log, at, entry) for at, entry in enumerate(entries, position)]
                sql.for_each("INSERT INTO codemode_entries VALUES (?, ?, ?, ?)", rows)
            return bool(won)

        return await self._write(extend)

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        log = _key(session_id), _key(name)

        def fetch(sql: Sql) -> Log | None:
            found = sql.rows(
                f"SELECT length, state, writer FROM codemode_logs WHERE {_LOG} AND expires > ?",
                *(*log, time.time()),
            )
            if not found:
                return None
            length, state, writer = found[0]
            rows = sql.rows(
                f"SELECT entry FROM codemode_entries WHERE {_LOG}"
                " AND position >= ? AND position < ? ORDER BY position",
                *(*log, start, length),
            )
            if len(rows) != max(0, length - start):  # A replay with a gap could repeat a call.
                raise StorageError(f"The log {name!r} is corrupt, or is being deleted.")
            entries = [entry for (entry,) in rows]
            if writer == self._writer:
                return Log(entries, state, "us")
            return Log(entries, state, "alive" if self._database.is_alive(sql, writer) else "gone")

        return await self._read(fetch)

    async def names(self, session_id: str, state: str) -> list[str]:
        rows = await self._read(
            lambda sql: sql.rows(
                "SELECT name FROM codemode_logs WHERE session = ? AND state = ? AND expires > ?"
                " ORDER BY created",
                *(_key(session_id), state, time.time()),
            )
        )
        return [bytes(name).decode(errors="replace") for (name,) in rows]

    async def sessions(self, state: str) -> list[str]:
        rows = await self._read(
            lambda sql: sql.rows(
                "SELECT session FROM codemode_logs WHERE state = ? AND expires > ?"
                " GROUP BY session ORDER BY MIN(created)",
                *(state, time.time()),
            )
        )
        keys = (bytes(key) for (key,) in rows)
        return [key.decode(errors="surrogatepass") for key in keys if not key.startswith(b"\xff")]

    async def delete(self, session_id: str) -> None:
        def erase(sql: Sql) -> None:
            for table in ("codemode_logs", "codemode_sessions"):
                sql.rows(f"DELETE FROM {table} WHERE session = ?", _key(session_id))

        await self._write(erase)

    async def _read(self, work: Callable[[Sql], T]) -> T:
        return await self._transact(work, writes=False)

    async def _write(self, work: Callable[[Sql], T]) -> T:
        if time.monotonic() >= self._next_sweep:
            self._next_sweep = time.monotonic() + _SWEEP_SECONDS
            with suppress(StorageError):  # Two replicas' sweeps may collide.
                if await self._transact(_sweep, writes=True):
                    self._next_sweep = 0
        return await self._transact(work, writes=True)

    async def _transact(self, work: Callable[[Sql], T], *, writes: bool) -> T:
        if self._threads is None:
            raise StorageError("Storage is closed, with its runtime.")
        return await anyio.to_thread.run_sync(
            lambda: self._database.transact(work, writes=writes), limiter=self._threads
        )

    def _disown(self) -> None:
        self._threads, self._starting = None, anyio.Lock()
        self._database.disown()


def _key(text: str) -> bytes:
    """Any text, NUL included, in a size that an index takes."""
    data = text.encode(errors="surrogatepass")
    return data if len(data) <= _MAX_KEY_BYTES else b"\xff" + hashlib.sha256(data).digest()


def _use_session(sql: Sql, session: bytes) -> int:
    """Lock the session's values and put off their expiry. Give their size."""
    now = time.time()
    sql.rows("DELETE FROM codemode_sessions WHERE session = ? AND expires <= ?", session, now)
    rows = sql.rows(
        "INSERT INTO codemode_sessions VALUES (?, 0, ?)"
        " ON CONFLICT (session) DO UPDATE SET expires = excluded.expires RETURNING value_bytes",
        *(session, now + VALUE_SECONDS),
    )
    return int(rows[0][0])


def _sweep(sql: Sql) -> bool:
    """Delete some of what has expired, and say whether there may be more."""
    now, most = time.time(), 0
    for table, key in ("codemode_logs", "session, name"), ("codemode_sessions", "session"):
        stale = f"SELECT {key} FROM {table} WHERE expires <= ? LIMIT {_SWEEP_ROWS}"
        erase = f"DELETE FROM {table} WHERE expires <= ? AND ({key}) IN ({stale}) RETURNING 1"
        most = max(most, len(sql.rows(erase, now, now)))
    return most == _SWEEP_ROWS


def _before_fork() -> None:
    _one_fork.acquire()
    for storage in list(_instances):
        _during_fork.enter_context(storage._database.forking())


def _after_fork() -> None:
    _during_fork.close()
    _one_fork.release()


def _after_fork_in_child() -> None:
    _after_fork()
    for storage in _instances:
        storage._disown()


_instances: weakref.WeakSet[SqlStorage] = weakref.WeakSet()
_one_fork, _during_fork = threading.Lock(), ExitStack()
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
