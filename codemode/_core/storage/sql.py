"""Storage in a SQL database. The drivers block, so each transaction runs in a thread."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from itertools import groupby
from typing import Literal, Protocol, TypeVar

import anyio
import anyio.lowlevel

from codemode._core.storage.base import (
    DEADLINE_SECONDS,
    OUR_NOTES,
    Listed,
    Log,
    NotWritten,
    StorageError,
    StoreFull,
    cost_of,
)
from codemode._core.storage.records import Records
from codemode._core.storage.schema import HASHED, Sql, key_of
from codemode._core.storage.threads import Attempt, Job, Threads

_DAY = 24 * 3600
VALUE_SECONDS = 30 * _DAY
"""A session's values are kept this long after one was last stored or loaded."""

_CLOSE_SECONDS = 2
_SWEEP_SECONDS = 600
_SWEEP_ROWS = 500
_LOG = "session = ? AND name = ?"
_EXPIRING = {
    "codemode_logs": "session, name",
    "codemode_sessions": "session",
    "codemode_records": "session, name",
}
_CLOSED = "Storage is closed, with its runtime."

T = TypeVar("T")


class Database(Protocol):
    """What differs between databases. Each is opened once. Failures are `StorageError`s."""

    name: str
    writer: int
    """Random, and recorded with each append."""
    connections: int

    def open(self, attempt: Attempt) -> None:
        """Migrate, and show `writer` as alive until it closes or its process dies."""

    def close(self) -> None:
        """Also after `open` has failed."""

    def forking(self) -> AbstractContextManager[None]:
        """Entered before the host forks, and left afterwards in both processes."""

    def disown(self) -> None:
        """In a forked copy of the host: close our copies of its descriptors, and nothing else."""

    def transact(self, work: Callable[[Sql], T], *, writes: bool, attempt: Attempt) -> T: ...
    def is_alive(self, sql: Sql, writer: int) -> bool: ...


class Storage:
    """Stored values, logs and history. Any method may raise `StorageError`, within its deadline.

    A method that is cancelled returns at once. A write that failed or was cancelled is
    unconfirmed: it may have landed, or land later, unless it raised `NotWritten`. To settle an
    unconfirmed append, send the same one again and, if that gives `False`, read the log back.
    """

    is_durable = True
    """Whether it outlives the process, so that a running cell's journal is worth writing."""

    def __init__(self, new_database: Callable[[], Database]) -> None:
        self._new_database = new_database
        self._database = new_database()  # A bad URL is refused now.
        self._opener: Threads | None = None  # One thread, so that closing waits for opening.
        self._threads: Threads | None = None
        self._starting = anyio.Lock()
        self._next_sweep, self._sweep_rows = 0.0, _SWEEP_ROWS
        _storages.add(self)

    @property
    def records(self) -> Records:
        """History, which outlasts the values and logs of its session."""
        return Records(self._read, self._write)

    @property
    def writer(self) -> int:
        return self._database.writer

    async def is_gone(self, writer: int) -> bool:
        """Whether the runtime that had this `writer` has closed or died."""
        return await self._read(partial(self._standing, writer=writer)) == "gone"

    async def start(self) -> None:
        """Open it, also after `aclose` or in a fork. If it is open, this does nothing."""
        deadline = _deadline()
        async with self._starting:
            if self._threads:
                return
            database = self._database = self._new_database()
            opener = self._opener = Threads(1)
            _databases.add(database)
            try:
                await self._run(opener, "", Job(database.open), deadline)
            except BaseException as error:
                await self._close(_CLOSE_SECONDS if isinstance(error, Exception) else 0)
                raise
            if self._opener is opener:
                self._threads = Threads(database.connections)

    async def aclose(self) -> None:
        """Release everything and erase nothing, within two seconds. Our writer is then gone."""
        await self._close(_CLOSE_SECONDS)

    async def load(self, session_id: str, key: str) -> bytes:
        """Give a value's wire form, which is empty for a missing key."""
        session, now, deadline = key_of(session_id), time.time(), _deadline()
        found = await self._read(
            lambda sql: sql.rows(
                "SELECT value, expires FROM codemode_values JOIN codemode_sessions USING (session)"
                " WHERE session = ? AND key = ? AND expires > ?",
                *(session, key_of(key), now),
            ),
            session_id,
        )
        if found and found[0][1] < now + VALUE_SECONDS - _DAY:
            with suppress(StorageError):  # The next load puts off the expiry.
                await self._write(lambda sql: _use_session(sql, session), session_id, deadline)
        return bytes(found[0][0]) if found else b""

    async def store_all(
        self,
        session_id: str,
        values: Mapping[str, bytes],
        *,
        max_bytes: int,
        only_if: tuple[str, bytes] | None = None,
    ) -> bool:
        """Write all or nothing. `False` if the key in `only_if` has another value now.

        An empty value deletes its key. Growth past `max_bytes` raises `StoreFull`.
        """
        session = key_of(session_id)
        rows = [(session, key_of(key), value, cost_of(key, value)) for key, value in values.items()]
        where = "FROM codemode_values WHERE session = ? AND key = ?"

        def replace(sql: Sql) -> bool:
            size = _use_session(sql, session)
            if only_if:
                found = sql.rows(f"SELECT value {where}", session, key_of(only_if[0]))
                if (bytes(found[0][0]) if found else b"") != only_if[1]:
                    return False
            growth = 0
            for *place, _, cost in rows:
                old = sql.rows(f"DELETE {where} RETURNING cost", *place)
                growth += cost - (old[0][0] if old else 0)
            if growth > 0 and size + growth > max_bytes:
                raise StoreFull
            for row in rows:
                if row[2]:
                    sql.rows("INSERT INTO codemode_values VALUES (?, ?, ?, ?)", *row)
            sql.rows(
                "UPDATE codemode_sessions SET value_bytes = ? WHERE session = ?",
                *(size + growth, session),
            )
            return True

        return await self._write(replace, session_id)

    async def has_values(self, session_id: str) -> bool:
        """Say whether it has any, beside our notes."""
        query = (
            "SELECT 1 FROM codemode_values JOIN codemode_sessions USING (session)"
            f" WHERE session = ? AND expires > ? AND substr(key, 1, {len(OUR_NOTES)}) <> ? LIMIT 1"
        )
        given = key_of(session_id), time.time(), key_of(OUR_NOTES)
        return bool(await self._read(lambda sql: sql.rows(query, *given), session_id))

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
        """Add to a log, all or nothing, only if it has exactly `position` entries now.

        That condition is the claim on a cell: of several writers one wins, and the rest get
        `False`. The whole log expires `keep_seconds` after its last append.
        """
        log, length = (key_of(session_id), key_of(name)), position + len(entries)
        writer, entries = self.writer, tuple(entries)  # The thread may outlast us.

        def extend(sql: Sql) -> bool:
            now = time.time()
            if position == 0:
                sql.rows(f"DELETE FROM codemode_logs WHERE {_LOG} AND expires <= ?", *log, now)
                won = sql.rows(
                    "INSERT INTO codemode_logs VALUES (?, ?, ?, ?, ?, ?, ?)"
                    " ON CONFLICT DO NOTHING RETURNING 1",
                    *(*log, length, state, writer, now, now + keep_seconds),
                )
                if won and log[0].startswith(HASHED):
                    whole = session_id.encode(errors="surrogatepass")
                    sql.rows("INSERT INTO codemode_long_ids VALUES (?, ?, ?)", *log, whole)
            else:
                won = sql.rows(
                    "UPDATE codemode_logs SET length = ?, state = ?, writer = ?, expires = ?"
                    f" WHERE {_LOG} AND length = ? AND expires > ? RETURNING 1",
                    *(length, state, writer, now + keep_seconds, *log, position, now),
                )
            if won:
                rows = ((*log, at, entry) for at, entry in enumerate(entries, position))
                sql.for_each("INSERT INTO codemode_entries VALUES (?, ?, ?, ?)", rows)
            return bool(won)

        return await self._write(extend, session_id)

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        """Give a log's entries from `start` on, with its state at the same instant."""
        log = key_of(session_id), key_of(name)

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
            return Log([entry for (entry,) in rows], state, self._standing(sql, writer))

        return await self._read(fetch, session_id)

    async def names(self, session_id: str, state: str) -> list[str]:
        """List the session's logs that are in this state, oldest first."""
        rows = await self._read(
            lambda sql: sql.rows(
                "SELECT name FROM codemode_logs WHERE session = ? AND state = ? AND expires > ?"
                " ORDER BY created",
                *(key_of(session_id), state, time.time()),
            ),
            session_id,
        )
        return [bytes(name).decode(errors="replace") for (name,) in rows]

    async def latest(self, session_id: str, state: str, count: int) -> list[tuple[str, float]]:
        """List the logs in this state that expire last, from the last, each with when."""
        rows = await self._read(
            lambda sql: sql.rows(
                "SELECT name, expires FROM codemode_logs"
                " WHERE session = ? AND state = ? AND expires > ? ORDER BY expires DESC LIMIT ?",
                *(key_of(session_id), state, time.time(), count),
            ),
            session_id,
        )
        return [(bytes(name).decode(errors="replace"), expires) for name, expires in rows]

    async def scan(
        self,
        states: Sequence[str],
        start: tuple[float, str],
        count: int,
        prefixes: Sequence[str],
        *,
        session_prefix: str = "",
        holding: str = "",
    ) -> list[Listed]:
        """List every session's unended logs from `start` on, by creation and then by name.

        Each has only its entries with these prefixes. `holding` is text that one of those has.
        """
        wanted = " OR ".join(f"substr(entry, 1, {len(prefix)}) = ?" for prefix in prefixes)
        same, narrowed = "it.session = log.session AND it.name = log.name", ""
        given: list[object] = []
        if head := session_prefix.encode(errors="surrogatepass"):
            whole = f"coalesce((SELECT id FROM codemode_long_ids it WHERE {same}), session)"
            narrowed, given = f" AND substr({whole}, 1, {len(head)}) = ?", [head]
        if holding:
            narrowed += f""" AND EXISTS (SELECT 1 FROM codemode_entries it
                WHERE {same} AND ({wanted}) AND replace(entry, ?, '') <> entry)"""
            given += *prefixes, holding
        query = f"""
            SELECT created, logs.name, coalesce(id, logs.session), state, writer, entry
            FROM (
                SELECT * FROM codemode_logs log
                WHERE state <> 'ended' AND state IN ({", ".join("?" * len(states))})
                    AND (created, name) >= (?, ?) AND expires > ?{narrowed}
                ORDER BY created, name LIMIT ?
            ) logs
            LEFT JOIN codemode_long_ids ids ON ids.session = logs.session AND ids.name = logs.name
            LEFT JOIN codemode_entries entries
                ON entries.session = logs.session AND entries.name = logs.name
                AND position < {"length" if wanted else 0} AND ({wanted or "FALSE"})
            ORDER BY created, logs.name, logs.session, position
        """

        def fetch(sql: Sql) -> list[Listed]:
            standing = cache(partial(self._standing, sql))
            rows = sql.rows(
                query, *states, start[0], key_of(start[1]), time.time(), *given, count, *prefixes
            )
            found = []
            for (created, name, id, state, writer), group in groupby(rows, lambda row: row[:5]):
                log = Log([row[5] for row in group if row[5]], state, standing(writer))
                session_id = "" if id.startswith(HASHED) else id.decode(errors="surrogatepass")
                found.append(Listed(session_id, name.decode(errors="replace"), created, log))
            return found

        return await self._read(fetch)

    async def delete(self, session_id: str) -> None:
        def erase(sql: Sql) -> None:
            for table in ("codemode_logs", "codemode_sessions"):
                sql.rows(f"DELETE FROM {table} WHERE session = ?", key_of(session_id))

        await self._write(erase, session_id)

    async def inspect(self, query: Callable[[Sql], T]) -> T:
        """Run a query of `overview`."""
        return await self._read(query)

    def _standing(self, sql: Sql, writer: int) -> Literal["us", "alive", "gone"]:
        if writer == self._database.writer:
            return "us"
        return "alive" if self._database.is_alive(sql, writer) else "gone"

    async def _read(self, work: Callable[[Sql], T], session_id: str = "") -> T:
        return await self._run(
            self._threads, session_id, self._job(work, writes=False), _deadline()
        )

    async def _write(
        self, work: Callable[[Sql], T], session_id: str, deadline: float | None = None
    ) -> T:
        deadline = deadline or _deadline()
        if time.monotonic() >= self._next_sweep:
            await self._sweep(session_id)
        job = self._job(work, writes=True)
        try:
            return await self._run(self._threads, session_id, job, deadline)
        except StorageError as error:
            if job.attempt.is_committing or isinstance(error, NotWritten):
                raise
            raise NotWritten(*error.args) from error.__cause__

    async def _sweep(self, session_id: str) -> None:
        """Delete some of what has expired, in a part of a write's time."""
        self._next_sweep, rows = time.monotonic() + _SWEEP_SECONDS, self._sweep_rows
        job = self._job(lambda sql: delete_expired(sql, rows), writes=True)
        try:
            if await self._run(self._threads, session_id, job, _deadline(share=0.5)):
                self._next_sweep = 0
            self._sweep_rows = min(2 * rows, _SWEEP_ROWS)
        except StorageError:  # The logs may be too large, or two replicas' sweeps may collide.
            self._sweep_rows = max(rows // 8, 1)

    def _job(self, work: Callable[[Sql], T], *, writes: bool) -> Job[T]:
        database = self._database
        return Job(lambda attempt: database.transact(work, writes=writes, attempt=attempt))

    async def _run(
        self, threads: Threads | None, session_id: str, job: Job[T], deadline: float
    ) -> T:
        await anyio.lowlevel.checkpoint_if_cancelled()
        if threads is None:
            raise StorageError(_CLOSED)
        threads.submit(session_id, job)
        try:
            if await job.wait(deadline):
                return job.result()
        finally:
            job.abandon()
        if anyio.current_time() < deadline:
            raise StorageError(_CLOSED)
        raise StorageError(
            f"{self._database.name} did not answer in {DEADLINE_SECONDS:g} seconds. "
            "It is locked, overloaded or out of reach."
        )

    async def _close(self, seconds: float) -> None:
        """Wait this long, even if cancelled. If that is not enough, the thread goes on alone."""
        database, opener, threads = self._database, self._opener, self._threads
        self._opener = self._threads = None
        if threads:
            threads.stop()
        if opener:
            opener.stop()
            opener.submit("", job := Job(lambda _: database.close()))
            with anyio.CancelScope(shield=True):
                await job.wait(anyio.current_time() + seconds)

    def _forget_parent(self) -> None:
        self._opener, self._threads, self._starting = None, None, anyio.Lock()


def _deadline(share: float = 1) -> float:
    return anyio.current_time() + share * DEADLINE_SECONDS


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


def delete_expired(sql: Sql, rows: int) -> bool:
    """Delete up to so many rows of each table, and say whether there may be more."""
    now, most = time.time(), 0
    for table, key in _EXPIRING.items():
        stale = f"SELECT {key} FROM {table} WHERE expires <= ? LIMIT {rows}"
        erase = f"DELETE FROM {table} WHERE expires <= ? AND ({key}) IN ({stale}) RETURNING 1"
        most = max(most, len(sql.rows(erase, now, now)))
    return most == rows


def _before_fork() -> None:
    _one_fork.acquire()
    for database in list(_databases):
        _during_fork.enter_context(database.forking())


def _after_fork() -> None:
    _during_fork.close()
    _one_fork.release()


def _after_fork_in_child() -> None:
    _after_fork()
    while _databases:
        _databases.pop().disown()
    for storage in _storages:
        storage._forget_parent()


_storages = weakref.WeakSet[Storage]()
_databases = weakref.WeakSet[Database]()  # One that is still closing has no storage.
_one_fork, _during_fork = threading.Lock(), ExitStack()
os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
)
