"""A SQLite file, for any number of processes on one machine."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from codemode._core.storage.base import NotWritten, StorageError
from codemode._core.storage.locks import WriterLock
from codemode._core.storage.schema import Sql, migrate, version_of
from codemode._core.storage.threads import Attempt
from codemode._core.util.processes import STORAGE_FILES, STORAGE_WATCHERS

_MIN_VERSION = 3, 35  # For RETURNING.
_BUSY_SECONDS = 0.1  # Nothing interrupts SQLite's own wait for a lock, so it is short and repeated.
_MAX_CHECKED_BYTES = 64 << 20  # Reading all of a larger file would slow every start.
_HAS_VERSION = "SELECT 1 FROM sqlite_master WHERE name = 'codemode_version'"
# The commit record is written last, so a transaction whose write fails has none.
_FAILED_WRITES = sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE

T = TypeVar("T")


class Connection(sqlite3.Connection):
    def rows(self, statement: str, *parameters: Any) -> list[Any]:
        return self.execute(statement, parameters).fetchall()

    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self.executemany(statement, rows)


class Sqlite:
    connections = 1

    def __init__(self, path: Path) -> None:
        self.name = f"The storage file {path}"
        self.writer = secrets.randbits(63)
        self._path = path
        self._writer_lock = WriterLock(path.with_name(path.name + "-writers"), self.writer)
        self._connection: Connection | None = None
        self._is_checked = self._is_closed = False
        self._in_use = threading.Lock()

    def open(self, attempt: Attempt) -> None:
        STORAGE_FILES[self] = str(self._path)
        if sqlite3.sqlite_version_info < _MIN_VERSION:
            raise StorageError(
                f"{self.name} needs SQLite 3.35 or later, and this Python has "
                f"{sqlite3.sqlite_version}. Use a Python with a newer SQLite, or PostgreSQL."
            )

        def prepare(sql: Sql) -> None:
            migrate(sql, "sqlite", self.name, is_new=not sql.rows(_HAS_VERSION))

        with self._translating():
            self._create()
            self.transact(prepare, writes=True, attempt=attempt)
            with self._in_use:  # A fork must not copy a descriptor that we have yet to note.
                self._writer_lock.acquire()

    def close(self) -> None:
        STORAGE_FILES.pop(self, None)
        with self._in_use:
            self._is_closed = True
            self._writer_lock.remove()
            self._disconnect()

    @contextmanager
    def forking(self) -> Iterator[None]:
        # With a connection inherited, the child's SQLite would believe that it held the parent's
        # locks. The parent would then delete the write-ahead log under it.
        with self._in_use:
            self._disconnect()
            yield

    def disown(self) -> None:
        self._writer_lock.release()

    def transact(
        self, work: Callable[[Sql], T], *, writes: bool, attempt: Attempt | None = None
    ) -> T:
        attempt = attempt or Attempt()
        with self._translating():
            while True:
                try:
                    with self._in_use:
                        return self._try(work, writes, attempt)
                except sqlite3.OperationalError as error:
                    if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY:
                        raise
                time.sleep(0.002)  # Some statements do not wait at all.

    def is_alive(self, sql: Sql, writer: int) -> bool:
        return bool(self._writer_lock.is_held_by(writer))

    def _try(self, work: Callable[[Sql], T], writes: bool, attempt: Attempt) -> T:
        attempt.check()
        if self._is_closed:
            raise StorageError(f"{self.name} is closed.")
        connection = self._connection = self._connection or self._connect()
        with connection, attempt.interrupted_by(connection.interrupt):
            connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            result = work(connection)
            attempt.begin_commit()
        return result

    def _create(self) -> None:
        if not self._path.parent.is_dir():
            raise StorageError(f"{self.name} cannot be made: create its folder first.")
        # Not opened if it exists: closing any descriptor of it would drop this process's locks.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if (status := self._path.stat()).st_size == 0 and status.st_uid == os.getuid():
            self._path.chmod(0o600)

    def _connect(self) -> Connection:
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=Connection,
            uri=True,
        )
        try:
            if not self._is_checked:
                self._check(connection)
                connection.execute("PRAGMA journal_mode = WAL")
                self._is_checked = True
            for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
                connection.execute(f"PRAGMA {setting}")
            connection.rows("SELECT 1 FROM sqlite_master")  # It makes the write-ahead log.
            for watcher in STORAGE_WATCHERS:
                watcher()
        except BaseException:
            connection.close()
            raise
        return connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.close()

    def _check(self, sql: Sql) -> None:
        """Refuse a file that is not ours to write to, before anything is written."""
        tables = sql.rows("SELECT name FROM sqlite_master")
        size = self._path.stat().st_size
        if ("codemode_version",) in tables:
            version_of(sql, "sqlite", self.name)
        elif tables:
            raise StorageError(
                f"{self.name} is another program's database. It was left as it is. "
                "Give codemode a file of its own."
            )
        is_cut = size % sql.rows("PRAGMA page_size")[0][0]
        if is_cut or (
            size <= _MAX_CHECKED_BYTES and sql.rows("PRAGMA quick_check(1)") != [("ok",)]
        ):
            raise StorageError(
                f"{self.name} is corrupt. It was left as it is. Restore it, or move it away."
            )

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            is_unwritten = getattr(error, "sqlite_errorcode", None) in _FAILED_WRITES
            kind = NotWritten if is_unwritten else StorageError
            raise kind(f"{self.name} cannot be used: {reason}.") from error
