"""The records of history in a SQL database."""

import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from codemode.storage.records import Change, Found, Query, how_many_fit
from codemode.storage.schema import Sql, key_of

Transact: TypeAlias = Callable[[Callable[[Sql], Any], str], Awaitable[Any]]
"""Runs some work in a transaction, in a session's turn."""

_RECORD = "session = ? AND name = ?"


class SqlRecords:
    def __init__(self, read: Transact, write: Transact) -> None:
        self._read, self._write = read, write

    async def update(self, session_id: str, name: str, change: Change, keep_seconds: float) -> None:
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
            sql.rows(
                "UPDATE codemode_records SET started = ?, status = ?, expires = ?, size = ?,"
                f" record = ? WHERE {_RECORD}",
                *(row.started, row.status, now + keep_seconds, len(row.text), row.text, *place),
            )
            sql.rows(f"DELETE FROM codemode_record_tools WHERE {_RECORD}", *place)
            tools = [(*place, key_of(tool), row.started) for tool in row.tools]
            sql.for_each("INSERT INTO codemode_record_tools VALUES (?, ?, ?, ?)", tools)

        await self._write(replace, session_id)

    async def find(self, query: Query) -> Found:
        tables, ordered = "codemode_records records", "records"
        conditions: dict[str, list[Any]] = {"expires > ?": [time.time()]}
        if query.tool is not None:
            tables += " JOIN codemode_record_tools tools USING (session, name)"
            conditions["tool = ?"] = [key_of(query.tool)]
            ordered = "tools" if query.session_id is None else "records"  # Whose index leads.
        if query.session_id is not None:
            conditions["session = ?"] = [key_of(query.session_id)]
        if query.status is not None:
            conditions["status = ?"] = [query.status]
        place = f"{ordered}.started, {ordered}.name"
        for sign, (started, name) in (">", query.lowest), ("<", query.highest):
            conditions[f"({place}) {sign} (?, ?)"] = [started, key_of(name)]
        order = place.replace(",", " DESC,") + " DESC" if query.newest_first else place
        rest = f"FROM {tables} WHERE {' AND '.join(conditions)} ORDER BY {order} LIMIT ?"
        values = [value for given in conditions.values() for value in given]

        def fetch(sql: Sql) -> Found:
            sizes = [size for (size,) in sql.rows(f"SELECT size {rest}", *values, query.count + 1)]
            count = how_many_fit(sizes, query)
            rows = sql.rows(f"SELECT {place}, record {rest}", *values, count)
            return Found(
                [((at, name.decode()), text) for at, name, text in rows], count < len(sizes)
            )

        found: Found = await self._read(fetch, query.session_id or "")
        return found

    async def delete(self, session_id: str) -> None:
        erase, session = "DELETE FROM codemode_records WHERE session = ?", key_of(session_id)
        await self._write(lambda sql: sql.rows(erase, session), session_id)
