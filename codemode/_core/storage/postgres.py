"""A PostgreSQL database, for replicas on many machines.

No setting, lock or prepared statement outlasts its transaction. So any connection may be lost or
replaced, and a pooler may give each transaction to another backend.
"""

import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from codemode._core.storage.base import DEADLINE_SECONDS, StorageError
from codemode._core.storage.lease import Lease
from codemode._core.storage.schema import Sql, migrate
from codemode._core.storage.threads import Attempt
from codemode._core.util.extras import needs_extra

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

_MIGRATION_LOCK = int.from_bytes(b"codemode")
_CLIENT_DEFAULTS = {
    "connect_timeout": 5,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "client_encoding": "utf8",  # Or a database in SQL_ASCII would give bytes for text.
    "application_name": "codemode",
}
# One message. With the timeouts, the server frees the locks of a transaction that we have left.
_BEGIN = f"""
    BEGIN ISOLATION LEVEL READ COMMITTED;
    SET LOCAL statement_timeout = '{DEADLINE_SECONDS}s';
    SET LOCAL idle_in_transaction_session_timeout = '{DEADLINE_SECONDS}s';
    SELECT set_config('synchronous_commit', 'on', true)
        WHERE current_setting('synchronous_commit') = 'off'
"""
_STUCK_SECONDS = 1
# libpq would take the rest of such a password for the host or database, and name it in errors.
_UNESCAPED_PASSWORD = re.compile(r"\w+://[^/@]*[/@][^?]*@")
_MALFORMED = (
    "The PostgreSQL URL of storage is malformed. In a password, write @ as %40, / as %2F and % "
    "as %25."
)

T = TypeVar("T")


class _Connection:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.driver = psycopg.connect(**settings, autocommit=True, prepare_threshold=None)
        self.is_interrupted = self.was_lost = False
        try:
            # A descriptor of our own, since libpq may close its one at any moment.
            self._socket = socket.socket(fileno=os.dup(self.driver.fileno()))
        except OSError:
            self.driver.close()
            raise

    def rows(self, statement: str, *parameters: Any) -> list[Any]:
        cursor = self.driver.execute(statement.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.description else []

    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self.driver.cursor().executemany(statement.replace("?", "%s"), rows)

    def interrupt(self) -> None:
        """Unlike a request to cancel, this needs nothing of the server."""
        self.is_interrupted = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.was_lost = self.driver.broken
        self.driver.close()
        self._socket.close()

    def disown(self) -> None:
        """Close a fork's copy. The goodbye that libpq sends must not reach the server."""
        with suppress(psycopg.Error), open(os.devnull, "rb") as nothing:  # noqa: PTH123
            os.dup2(nothing.fileno(), self.driver.fileno(), inheritable=False)
        self.close()


class _Pool:
    """Callers connect for themselves, so a failure reaches them at once, with its reason."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        self._name, self._settings = name, settings
        self._idle: list[_Connection] = []
        self._all: set[_Connection] = set()
        self._is_closed = False

    def transact(self, work: Callable[[Sql], T], attempt: Attempt) -> T:
        try:
            while True:
                attempt.check()
                connection, is_reused = self._take()
                try:
                    return self._try(work, connection, attempt)
                except psycopg.Error:
                    # The server may have dropped it while it was idle. If so, try another.
                    if attempt.is_committing or not (is_reused and connection.was_lost):
                        raise
        except (psycopg.Error, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise StorageError(f"{self._name} cannot be used: {reason}") from error

    def close(self) -> None:
        self._is_closed = True
        self._discard_idle()

    def disown(self) -> None:
        while self._all:
            self._all.pop().disown()
        self._idle.clear()

    def _try(self, work: Callable[[Sql], T], connection: _Connection, attempt: Attempt) -> T:
        began, is_sound = time.monotonic(), True
        try:
            with attempt.interrupted_by(connection.interrupt):
                try:
                    connection.rows(_BEGIN)
                    result = work(connection)
                    attempt.begin_commit()
                    connection.driver.commit()
                    return result
                finally:
                    with suppress(psycopg.Error):
                        connection.driver.rollback()
        except psycopg.Error:
            is_sound = False  # After a failover, it may lead to a server that is now read-only.
            raise
        finally:
            if is_sound and not (connection.is_interrupted or connection.driver.closed):
                self._idle.append(connection)
            else:
                self._discard(connection)
            # The idle ones are probably stuck too, and each would cost a caller its deadline.
            is_stuck = connection.is_interrupted and time.monotonic() - began > _STUCK_SECONDS
            if is_stuck or self._is_closed:
                self._discard_idle()

    def _take(self) -> tuple[_Connection, bool]:
        with suppress(IndexError):
            return self._idle.pop(), True
        self._all.add(connection := _Connection(self._settings))
        return connection, False

    def _discard_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._discard(self._idle.pop())

    def _discard(self, connection: _Connection) -> None:
        self._all.discard(connection)
        connection.close()


class Postgres:
    connections = 7  # An eighth renews the lease.

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # Its message may quote the password.
            raise ValueError(_MALFORMED) from None
        if _UNESCAPED_PASSWORD.match(url):
            raise ValueError(_MALFORMED)
        self.name = f"The PostgreSQL database {given.get('dbname', '(default)')}"
        self.writer = secrets.randbits(63)
        self._pool = _Pool(self.name, {**_CLIENT_DEFAULTS, **given})
        self._lease = Lease(self.writer, self._pool.transact)

    def open(self, attempt: Attempt) -> None:
        def prepare(sql: Sql) -> None:
            sql.rows("SELECT pg_advisory_xact_lock(?)", _MIGRATION_LOCK)
            # A plain query, since the cache behind to_regclass may predate the lock.
            is_new = not sql.rows(
                "SELECT 1 FROM pg_class"
                " WHERE relname = 'codemode_version' AND pg_table_is_visible(oid)"
            )
            migrate(sql, "postgres", self.name, is_new=is_new)

        self._pool.transact(prepare, attempt)
        self._lease.acquire(attempt, holder=self)

    def close(self) -> None:
        try:
            self._lease.release()
        finally:
            self._pool.close()

    def forking(self) -> AbstractContextManager[None]:
        return nullcontext()

    def disown(self) -> None:
        self._lease.disown()
        self._pool.disown()

    def transact(
        self, work: Callable[[Sql], T], *, writes: bool, attempt: Attempt | None = None
    ) -> T:
        return self._pool.transact(work, attempt or Attempt())

    def is_alive(self, sql: Sql, writer: int) -> bool:
        return self._lease.is_held_by(sql, writer)
