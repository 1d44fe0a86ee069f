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
_HAS_VERSION = "SELECT 1 FROM sqlite_master WHERE name = 'codemode_version'"

T = TypeVar("T")

# A parent's connections, kept so that closing them cannot disturb its files.
_inherited: list[object] = []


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
                self._connect()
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
            connection, self._connection = self._connection, None
            if connection:
                connection.close()
            if self._presence:
                self._presence[0].unlink(missing_ok=True)
                self._let_go()

    def disown(self) -> None:
        _inherited.append(self._connection)
        self._connection, self._in_use = None, threading.Lock()
        self._let_go()

    def transact(self, work: Callable[[Sql], T], *, writes: bool) -> T:
        with self._in_use, self._translating():
            if (connection := self._connection) is None:
                raise StorageError(f"{self._name} is closed.")
            with connection:
                connection.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
                return work(connection)

    def is_alive(self, sql: Sql, writer: int) -> bool:
        return _is_locked(self._writers / str(writer))

    def _connect(self) -> None:
        # Not opened if it exists: closing any descriptor of it would drop this process's locks.
        with suppress(FileExistsError):
            os.close(os.open(self._path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._connection = connection = sqlite3.connect(
            self._path,
            _BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            factory=_Connection,
        )
        if connection.rows(_HAS_VERSION):  # Before anything is written.
            version_of(connection, self._name)
        elif (status := self._path.stat()).st_size == 0 and status.st_uid == os.getuid():
            self._path.chmod(0o600)
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                connection.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:  # This one does not wait its turn by itself.
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        for setting in ("synchronous = FULL", "foreign_keys = ON", "secure_delete = ON"):
            connection.execute(f"PRAGMA {setting}")

    def _tidy_writers(self) -> None:
        for mark in self._writers.iterdir():
            with suppress(FileNotFoundError):
                # A new one may be about to be locked.
                if mark.stat().st_mtime < time.time() - _BUSY_SECONDS and not _is_locked(mark):
                    mark.unlink()

    def _let_go(self) -> None:
        presence, self._presence = self._presence, None
        if presence:
            os.close(presence[1])

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise StorageError(f"{self._name} cannot be used: {reason}.") from error


def _is_locked(mark: Path) -> bool:
    try:
        with mark.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
