"""The records of history, as rows that can be found by time, status and tool."""

import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from codemode._core.storage.schema import Sql, key_of


class Row(NamedTuple):
    """A record's text, and what it is found by."""

    started: float
    status: str
    tools: Collection[str]
    text: str


Change: TypeAlias = Callable[[str | None], Row]
Place: TypeAlias = tuple[float, str]
"""A record's start and name, by which records are in order."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Query:
    session_id: str | None
    status: str | None
    tool: str | None = None
    lowest: Place = (0.0, "")
    highest: Place = (1e12, "")
    """Neither end is included."""
    newest_first: bool = False
    count: int
    max_bytes: int
    """No more records are added to a page that is this large."""


class Found(NamedTuple):
    rows: list[tuple[Place, str]]
    has_more: bool


Transact: TypeAlias = Callable[[Callable[[Sql], Any], str], Awaitable[Any]]
"""Runs some work in a transaction, in a session's turn."""

_RECORD = "session = ? AND name = ?"


class Records:
    def __init__(self, read: Transact, write: Transact) -> None:
        self._read, self._write = read, write

    async def update(
        self, session_id: str, name: str, change: Change, keep_seconds: float | None
    ) -> None:
        """Replace a record with what `change` makes of its text, with no other write between.

        With no `keep_seconds`, it expires when it would have.
        """
        place = key_of(session_id), key_of(name)

        def replace(sql: Sql) -> None:
            # This locks the row, whether or not it was there.
            ((expires, text),) = sql.rows(
                "INSERT INTO codemode_records VALUES (?, ?, 0, '', 0, 0, '') ON CONFLICT"
                " (session, name) DO UPDATE SET size = 0 RETURNING expires, record",
                *place,
            )
            now = time.time()
            row = change(text if expires > now else None)
            expires = now + keep_seconds if keep_seconds else expires
            sql.rows(
                "UPDATE codemode_records SET started = ?, status = ?, expires = ?, size = ?,"
                f" record = ? WHERE {_RECORD}",
                *(row.started, row.status, expires, len(row.text), row.text, *place),
            )
            sql.rows(f"DELETE FROM codemode_record_tools WHERE {_RECORD}", *place)
            tools = [(*place, key_of(tool), row.started, row.status) for tool in row.tools]
            sql.for_each("INSERT INTO codemode_record_tools VALUES (?, ?, ?, ?, ?)", tools)

        await self._write(replace, session_id)

    async def find(self, query: Query) -> Found:
        selection, values = _selection(query)
        # The page's keys come from one index. Only then is a row's text read.
        page = (
            "SELECT page.started, page.name, size, CASE WHEN size <= ? THEN record END"
            f" FROM ({selection}) page JOIN codemode_records USING (session, name)"
        )

        def fetch(sql: Sql) -> Found:
            def first(count: int, max_size: int) -> list[Any]:
                rows = sql.rows(page, max_size, *values, count)
                return sorted(rows, key=lambda row: row[:2], reverse=query.newest_first)

            rows = first(query.count + 1, query.max_bytes // query.count)
            count = _how_many_fit([size for _, _, size, _ in rows], query)
            has_more = count < len(rows)
            if any(text is None for *_, text in rows[:count]):  # Some are larger than their share.
                rows = first(count, 1 << 30)
            return Found(
                [((at, name.decode()), text) for at, name, _, text in rows[:count]], has_more
            )

        found: Found = await self._read(fetch, query.session_id or "")
        return found

    async def delete(self, session_id: str) -> None:
        erase, session = "DELETE FROM codemode_records WHERE session = ?", key_of(session_id)
        await self._write(lambda sql: sql.rows(erase, session), session_id)


def _selection(query: Query) -> tuple[str, list[Any]]:
    """The keys of the records that match, in order, up to a count that is the last parameter.

    It is written so that only one index can lead, since SQLite has no statistics to choose by.
    """
    same = "other.session = found.session AND other.name = found.name"
    table, status = "codemode_records", "status = ?"
    conditions: dict[str, list[Any]] = {}
    if query.session_id is None and query.tool is not None:
        table = "codemode_record_tools"
        conditions["tool = ?"] = [key_of(query.tool)]
        conditions[f"(SELECT expires FROM codemode_records other WHERE {same}) > ?"] = [time.time()]
    else:
        conditions["expires + 0 > ?"] = [time.time()]
    if query.session_id is not None:
        conditions["session = ?"], status = [key_of(query.session_id)], "status || '' = ?"
        if query.tool is not None:
            called = f"(SELECT 1 FROM codemode_record_tools other WHERE {same} AND tool = ?) = 1"
            conditions[called] = [key_of(query.tool)]
    if query.status is not None:
        conditions[status] = [query.status]
    for sign, (started, name) in (">", query.lowest), ("<", query.highest):
        conditions[f"(started, name) {sign} (?, ?)"] = [started, key_of(name)]
    order = "started DESC, name DESC" if query.newest_first else "started, name"
    return (
        f"SELECT session, name, started FROM {table} found WHERE {' AND '.join(conditions)}"
        f" ORDER BY {order} LIMIT ?",
        [value for given in conditions.values() for value in given],
    )


def _how_many_fit(sizes: list[int], query: Query) -> int:
    total = 0
    for count, size in enumerate(sizes):
        if count == query.count or total >= query.max_bytes:
            return count
        total += size
    return len(sizes)
