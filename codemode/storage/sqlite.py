"""A SQLite file, for any number of processes on one machine."""

import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from codemode.storage.base import StorageError
from codemode.storage.schema import Sql, migrate, version_of

_BUSY_SECONDS = 30
_MAX_CHECKED_BYTES = 64 << 20  # Reading all of a larger file would slow every start.
_HAS_VERSION = "SELECT 1 FROM sqlite_master WHERE name = 'codemode_version'"

T = TypeVar("T")


class _Connection(sqlite3.Connection):
    def rows(self, statement: str, *parameters: Any) -> list[Any]:
        return self.execute(statement, parameters).fetchall()

    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self.executemany(statement, rows)


class Sqlite:
    connections = 1

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().resolve()
        self._name = f"The storage file {self._path}"
        # Each open runtime holds a lock on a file in here, which the system frees if it dies.
        self._writers = self._path.with_name(self._path.name + "-writers")
        self._presence: tuple[Path, int] | None = None
        self._connection: _Connection | None = None
        self._in_use = threading.Lock()

    def open(self, writer: int) -> None:
        try:
            with self._translating():
                self._create()
                with self._in_use:
                    self._connection = self._connect(is_first=True)
                self._writers.mkdir(mode=0o700, exist_ok=True)
                self._tidy_writers()
                mark = self._writers / str(writer)
                self._presence = mark, os.open(mark, os.O_CREAT | os.O_RDONLY, 0o600)
                fcntl.flock(self._presence[1], fcntl.LOCK_EX)
            self.transact(
                lambda sql: migrate(sql, self._name, is_new=not sql.rows(_HAS_VERSION)), writes=True
            )
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._in_use:
            self._disconnect()
            if self._presence:
                self._presence[0].unlink(missing_ok=True)
                self.disown()

    @contextmanager
    def forking(self) -> Iterator[None]:
        # With a connection inherited, the child's SQLite would believe that it held the parent's
        # locks. The parent would then delete the write-ahead log under it.
        with self._in_use:
            self._disconnect()
            yield

    def disown(self) -> None:
        presence, self._presence = self._presence, None
        if presence:
            os.close(presence[1])

    def transact(self, work: Callable[[Sql], T], *, writes: bool) -> T:
        with self._in_use, self._translating():
            if self._presence is None:
                raise StorageError(f"{self._name} is closed.")
            connection = self._connection = self._connection or self._connect(is_first=False)
            with connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(connection)

    def is_alive(self, sql: Sql, writer: int) -> bool:
        return _is_locked(self._writers / str(writer))

    def _create(self) -> None:
        if not self._path.parent.is_dir():
            raise StorageError(f"{self._name} cannot be made: create its folder first.")
        # Not opened if it exists: closing any descriptor of it would drop this process's locks.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        if (status := self._path.stat()).st_size == 0 and status.st_uid == os.getuid():
            self._path.chmod(0o600)

    def _connect(self, *, is_first: bool) -> _Connection:
        connection = sqlite3.connect(
            f"{self._path.as_uri()}?mode=rw",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
            uri=True,
        )
        try:
            if is_first:
                self._check(connection)
                _use_write_ahead_log(connection)
            for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
                connection.execute(f"PRAGMA {setting}")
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
            version_of(sql, self._name)
        elif tables:
            raise StorageError(
                f"{self._name} is another program's database. It was left as it is. "
                "Give codemode a file of its own."
            )
        is_cut = size % sql.rows("PRAGMA page_size")[0][0]
        if is_cut or (
            size <= _MAX_CHECKED_BYTES and sql.rows("PRAGMA quick_check(1)") != [("ok",)]
        ):
            raise StorageError(
                f"{self._name} is corrupt. It was left as it is. Restore it, or move it away."
            )

    def _tidy_writers(self) -> None:
        for mark in self._writers.iterdir():
            with suppress(FileNotFoundError):
                # A new one may be about to be locked.
                if mark.stat().st_mtime < time.time() - _BUSY_SECONDS and not _is_locked(mark):
                    mark.unlink()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StorageError(f"{self._name} cannot be used: {reason}.") from error


def _use_write_ahead_log(connection: _Connection) -> None:
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:  # This one does not wait its turn by itself.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _is_locked(mark: Path) -> bool:
    try:
        with mark.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
