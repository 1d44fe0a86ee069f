"""What a SQL database holds, for a person who looks into it."""

import json
import time
from typing import Any, NamedTuple

from codemode._core.storage.schema import HASHED, Sql, key_of

_IS_JOURNAL = "state IN ('running', 'paused', 'interrupted', 'ended')"  # Or it is a host's log.


class SessionSummary(NamedTuple):
    id: str | None
    """`None` if only a hash of it was kept."""
    cells: int
    last_started: float


def latest_sessions(sql: Sql, count: int) -> list[SessionSummary]:
    """Those with a record, a journal or a log, the latest first. It visits every row's key."""
    now = time.time()
    rows = sql.rows(
        f"""SELECT session, count(DISTINCT cell), max(started) FROM (
            SELECT session, name AS cell, started FROM codemode_records WHERE expires > ?
            UNION ALL
            SELECT session, CASE WHEN {_IS_JOURNAL} THEN name END, created FROM codemode_logs
            WHERE expires > ?
        ) kept GROUP BY session ORDER BY 3 DESC LIMIT ?""",
        *(now, now, count),
    )
    return [SessionSummary(_id_of(sql, bytes(key)), cells, at) for key, cells, at in rows]


def count_cells(sql: Sql, session_id: str | None) -> int:
    """Count those in history, and of one session also those that have only a journal."""
    query, given = "SELECT session, name FROM codemode_records WHERE expires > ?", [time.time()]
    if session_id:
        own: list[Any] = [*given, key_of(session_id)]
        journals = f"SELECT session, name FROM codemode_logs WHERE {_IS_JOURNAL} AND expires > ?"
        query, given = f"{query} AND session = ? UNION {journals} AND session = ?", own * 2
    return int(sql.rows(f"SELECT count(*) FROM ({query}) cells", *given)[0][0])


def unrecorded_journals(sql: Sql, session_id: str, count: int) -> list[tuple[str, float]]:
    """The session's latest cells that are not in history, each with when it was first saved."""
    now = time.time()
    rows = sql.rows(
        f"""SELECT name, created FROM codemode_logs logs
        WHERE session = ? AND {_IS_JOURNAL} AND expires > ? AND NOT EXISTS (
            SELECT 1 FROM codemode_records records
            WHERE records.session = logs.session AND records.name = logs.name AND expires > ?
        ) ORDER BY created DESC LIMIT ?""",
        *(key_of(session_id), now, now, count),
    )
    return [(bytes(name).decode(errors="replace"), created) for name, created in rows]


def _id_of(sql: Sql, key: bytes) -> str | None:
    if not key.startswith(HASHED):
        return key.decode(errors="surrogatepass")
    for (id,) in sql.rows("SELECT id FROM codemode_long_ids WHERE session = ? LIMIT 1", key):
        return bytes(id).decode(errors="surrogatepass")
    for (text,) in sql.rows("SELECT record FROM codemode_records WHERE session = ? LIMIT 1", key):
        return str(json.loads(text)["session_id"])
    return None
