"""A PostgreSQL database, for replicas on many machines."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

from codemode._util.extras import needs_extra
from codemode.storage.base import StorageError
from codemode.storage.schema import Sql, migrate

with needs_extra("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

_MIGRATION_LOCK = int.from_bytes(b"codemode")
_CLIENT_DEFAULTS = {
    "connect_timeout": 10,
    "tcp_user_timeout": 30_000,
    "keepalives_idle": 15,
    "keepalives_interval": 5,
    "client_encoding": "utf8",  # Or a database in SQL_ASCII would give bytes for text.
    "application_name": "codemode",
}
# With these the server notices within half a minute that a machine is gone, and frees its lock.
_SESSION_SETTINGS = """
    SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET statement_timeout = '30s'; SET idle_in_transaction_session_timeout = '30s';
    SET default_transaction_isolation = 'read committed';
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""
# libpq would take the rest of such a password for the host or database, and name it in errors.
_UNESCAPED_PASSWORD = re.compile(r"\w+://[^/@]*[/@][^?]*@")
_MALFORMED = (
    "The PostgreSQL URL of storage is malformed. In a password, write @ as %40, / as %2F and % "
    "as %25."
)

T = TypeVar("T")


class _Connection(psycopg.Connection[Any]):
    def rows(self, statement: str, *parameters: Any) -> list[Any]:
        cursor = self.execute(statement.replace("?", "%s"), parameters or None)
        return cursor.fetchall() if cursor.description else []

    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self.cursor().executemany(statement.replace("?", "%s"), rows)


class Postgres:
    connections = 8

    def __init__(self, url: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except psycopg.Error:  # Its message may quote the password.
            raise ValueError(_MALFORMED) from None
        if _UNESCAPED_PASSWORD.match(url):
            raise ValueError(_MALFORMED)
        self._settings: dict[str, Any] = {**_CLIENT_DEFAULTS, **given}
        self._name = f"The PostgreSQL database {given.get('dbname', '(default)')}"
        self._writer = 0
        self._idle: list[_Connection] = []
        self._all: set[_Connection] = set()

    def open(self, writer: int) -> None:
        def prepare(sql: Sql) -> None:
            sql.rows("SELECT pg_advisory_xact_lock(?)", _MIGRATION_LOCK)
            # A plain query, since the cache behind to_regclass may predate the lock.
            is_new = not sql.rows(
                "SELECT 1 FROM pg_class"
                " WHERE relname = 'codemode_version' AND pg_table_is_visible(oid)"
            )
            migrate(sql, self._name, is_new=is_new)

        self._writer = writer
        try:
            self.transact(prepare, writes=True)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._writer = 0
        while self._idle:
            connection = self._idle.pop()
            with suppress(psycopg.Error):  # Closing alone frees the lock a moment later.
                connection.rows("SELECT pg_advisory_unlock_all()")
            self._discard(connection)

    def forking(self) -> AbstractContextManager[None]:
        return nullcontext()

    def disown(self) -> None:
        with open(os.devnull, "rb") as nothing:  # noqa: PTH123
            for connection in self._all:
                with suppress(psycopg.Error):
                    os.dup2(nothing.fileno(), connection.fileno(), inheritable=False)
                    connection.close()  # Its farewell now goes nowhere.
        self._idle, self._all = [], set()

    def transact(self, work: Callable[[Sql], T], *, writes: bool) -> T:
        try:
            while True:
                connection, is_reused = self._take()
                is_committing = False
                try:
                    result = work(connection)
                    is_committing = True
                    connection.commit()
                    return result
                except psycopg.OperationalError:
                    # The server may have restarted since. Nothing was committed, so try another.
                    if is_committing or not (is_reused and connection.broken):
                        raise
                finally:
                    self._give_back(connection)
        except psycopg.Error as error:
            reason = str(error).partition("\n")[0]
            raise StorageError(f"{self._name} cannot be used: {reason}") from error

    def is_alive(self, sql: Sql, writer: int) -> bool:
        return bool(
            sql.rows(
                "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1"
                " AND classid::bigint = ? AND objid::bigint = ? LIMIT 1",
                *divmod(writer, 1 << 32),
            )
        )

    def _take(self) -> tuple[_Connection, bool]:
        with suppress(IndexError):
            return self._idle.pop(), True
        connection = _Connection.connect(**self._settings)
        self._all.add(connection)
        try:
            connection.rows(_SESSION_SETTINGS)
            # Every connection holds it, so we count as alive for as long as any is open.
            connection.rows("SELECT pg_advisory_lock_shared(?)", self._writer)
            connection.commit()
        except BaseException:
            self._discard(connection)
            raise
        return connection, False

    def _give_back(self, connection: _Connection) -> None:
        with suppress(psycopg.Error):
            connection.rollback()
        if connection.closed or not self._writer:
            self._discard(connection)
        else:
            self._idle.append(connection)

    def _discard(self, connection: _Connection) -> None:
        self._all.discard(connection)
        connection.close()
