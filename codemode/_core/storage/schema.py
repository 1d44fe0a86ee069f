"""The tables of SQLite and PostgreSQL, and their migrations. This is a stored format."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

from codemode._core.storage.base import StorageError, check_version

HASHED = b"\xff"
"""Begins a key that is a hash. No text does."""
_MAX_KEY_BYTES = 200

_TABLES = [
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
]

_LEASES = ["CREATE TABLE codemode_leases (writer BIGINT PRIMARY KEY, renewed TIMESTAMPTZ NOT NULL)"]
# Format 2 had a trigger, which let it run beside format 1.
_WITHOUT_TRIGGER = ["DROP FUNCTION IF EXISTS codemode_respect_lease CASCADE"]

_INBOX = [
    "CREATE INDEX codemode_logs_unended ON codemode_logs (state, created, name)"
    " WHERE state <> 'ended'",
    # The id of a session whose key is a hash.
    """CREATE TABLE codemode_long_ids (
        session BYTEA NOT NULL,
        name BYTEA NOT NULL,
        id BYTEA NOT NULL,
        PRIMARY KEY (session, name),
        FOREIGN KEY (session, name) REFERENCES codemode_logs ON DELETE CASCADE
    )""",
]

_HISTORY = [
    """CREATE TABLE codemode_records (
        session BYTEA NOT NULL,
        name BYTEA NOT NULL,
        started DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL,
        expires DOUBLE PRECISION NOT NULL,
        size BIGINT NOT NULL,
        record TEXT NOT NULL,
        PRIMARY KEY (session, name)
    )""",
    """CREATE TABLE codemode_record_tools (
        session BYTEA NOT NULL,
        name BYTEA NOT NULL,
        tool BYTEA NOT NULL,
        started DOUBLE PRECISION NOT NULL,
        status TEXT NOT NULL,
        PRIMARY KEY (session, name, tool),
        FOREIGN KEY (session, name) REFERENCES codemode_records ON DELETE CASCADE
    )""",
    "CREATE INDEX codemode_records_by_start ON codemode_records (started, name)",
    "CREATE INDEX codemode_records_by_session ON codemode_records (session, started, name)",
    "CREATE INDEX codemode_records_by_status ON codemode_records (status, started, name)",
    "CREATE INDEX codemode_records_by_expiry ON codemode_records (expires)",
    "CREATE INDEX codemode_records_by_tool ON codemode_record_tools (tool, started, name)",
    "CREATE INDEX codemode_records_by_tool_and_status"
    " ON codemode_record_tools (tool, status, started, name)",
]

Dialect: TypeAlias = Literal["sqlite", "postgres"]

# Step n takes a database from version n to n + 1.
MIGRATIONS: dict[Dialect, list[list[str]]] = {
    "sqlite": [_TABLES, _INBOX + _HISTORY, []],
    "postgres": [_TABLES, _LEASES + _INBOX + _HISTORY, _WITHOUT_TRIGGER],
}


class Sql(Protocol):
    """An open transaction. Parameters are written `?`."""

    def rows(self, statement: str, *parameters: Any) -> list[Any]: ...
    def for_each(self, statement: str, rows: Iterable[Sequence[Any]]) -> None: ...


def key_of(text: str) -> bytes:
    """Any text, NUL included, in a size that an index takes."""
    data = text.encode(errors="surrogatepass")
    return data if len(data) <= _MAX_KEY_BYTES else HASHED + hashlib.sha256(data).digest()


def version_of(sql: Sql, dialect: Dialect, name: str) -> int:
    """Read the version table, and refuse a database that is too new."""
    found = sql.rows("SELECT version FROM codemode_version")
    if len(found) != 1 or not isinstance(version := found[0][0], int) or version < 0:
        raise StorageError(f"{name} is corrupt: it has no version. It was left as it is.")
    check_version(name, version, len(MIGRATIONS[dialect]))
    return version


def migrate(sql: Sql, dialect: Dialect, name: str, *, is_new: bool) -> None:
    """The caller keeps other migrations out."""
    if is_new:
        sql.rows("CREATE TABLE codemode_version (version INTEGER NOT NULL)")
        sql.rows("INSERT INTO codemode_version VALUES (0)")
    for step in MIGRATIONS[dialect][version_of(sql, dialect, name) :]:
        for statement in step:
            sql.rows(statement)
        if dialect == "postgres":  # If it is published, a table with no key cannot be updated.
            sql.rows("ALTER TABLE codemode_version REPLICA IDENTITY FULL")
        sql.rows("UPDATE codemode_version SET version = version + 1")
