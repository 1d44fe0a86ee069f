"""The tables, the same in SQLite and PostgreSQL. This is a stored format."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from codemode.storage.base import StorageError

# Step n takes a database from version n to n + 1. Released steps are never edited.
MIGRATIONS = [
    [
        """CREATE TABLE codemode_sessions (
            session BYTEA PRIMARY KEY,
            value_bytes BIGINT NOT NULL,
            expires DOUBLE PRECISION NOT NULL
        )""",
        """CREATE TABLE codemode_values (
            session BYTEA NOT NULL REFERENCES codemode_sessions ON DELETE CASCADE,
            key BYTEA NOT NULL,
            value BYTEA NOT NULL,
            cost BIGINT NOT NULL,
            PRIMARY KEY (session, key)
        )""",
        """CREATE TABLE codemode_logs (
            session BYTEA NOT NULL,
            name BYTEA NOT NULL,
            length BIGINT NOT NULL,
            state TEXT NOT NULL,
            writer BIGINT NOT NULL,
            created DOUBLE PRECISION NOT NULL,
            expires DOUBLE PRECISION NOT NULL,
            PRIMARY KEY (session, name)
        )""",
        """CREATE TABLE codemode_entries (
            session BYTEA NOT NULL,
            name BYTEA NOT NULL,
            position BIGINT NOT NULL,
            entry TEXT NOT NULL,
            PRIMARY KEY (session, name, position),
            FOREIGN KEY (session, name) REFERENCES codemode_logs ON DELETE CASCADE
        )""",
        "CREATE INDEX codemode_sessions_by_expiry ON codemode_sessions (expires)",
        "CREATE INDEX codemode_logs_by_expiry ON codemode_logs (expires)",
    ],
]


class Sql(Protocol):
    """An open transaction. Parameters are written `?`."""

    def rows(self, statement: str, *parameters: Any) -> list[Any]: ...
    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None: ...


def version_of(sql: Sql, name: str) -> int:
    """Of a database that has the version table. One that is too new is refused."""
    found = sql.rows("SELECT version FROM codemode_version")
    if len(found) != 1 or not isinstance(version := found[0][0], int) or version < 0:
        raise StorageError(f"{name} is corrupt: it has no version. It was left as it is.")
    if version > len(MIGRATIONS):
        raise StorageError(
            f"{name} has format {version}, and this codemode reads up to {len(MIGRATIONS)}. "
            "It was left as it is. Upgrade codemode."
        )
    return version


def migrate(sql: Sql, name: str, *, is_new: bool) -> None:
    """The caller keeps other migrations out."""
    if is_new:
        sql.rows("CREATE TABLE codemode_version (version INTEGER NOT NULL)")
        sql.rows("INSERT INTO codemode_version VALUES (0)")
    for step in MIGRATIONS[version_of(sql, name) :]:
        for statement in step:
            sql.rows(statement)
        sql.rows("UPDATE codemode_version SET version = version + 1")
