"""The inbox and a page of history among 100,000 records, and what a record costs a cell.

PostgreSQL is measured if CODEMODE_POSTGRES has the URL of a database to make a schema in.
"""

import os
import secrets
import sqlite3
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from harness import header, medians, row

from codemode import Runtime, tool

RECORDS, SESSIONS, PAUSED, PAGE, ROUNDS = 100_000, 500, 200, 100, 15
CELL = "const n = await tools.double({value: 1}); await tools.double({value: n})"


async def double(value: int) -> int:
    return 2 * value


@tool(approval=True)
async def refund(amount: int) -> str:
    return "refunded"


@contextmanager
def sqlite() -> Iterator[tuple[str, Any]]:
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(sqlite3.connect(f"{folder}/codemode.db")) as connection,
    ):
        yield f"sqlite:///{folder}/codemode.db", connection


@contextmanager
def postgres() -> Iterator[tuple[str, Any]]:
    import psycopg

    server, schema = os.environ["CODEMODE_POSTGRES"], f"bench_{secrets.token_hex(6)}"
    url = f"{server}{'&' if '?' in server else '?'}options=-csearch_path%3D{schema}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE SCHEMA {schema}")
        try:
            yield url, connection
        finally:
            connection.execute(f"DROP SCHEMA {schema} CASCADE")


def multiply(database: Any) -> None:
    """Copy the rows of the one real cell, journal included, to each earlier second.

    One copy in 100 has failed, and one in 500 has called `rare`.
    """
    is_sqlite = isinstance(database, sqlite3.Connection)
    key = "CAST({} AS BLOB)" if is_sqlite else "convert_to({}, 'UTF8')"
    copy = ", ".join(map(key.format, [f"'chat-' || (n % {SESSIONS})", "'c' || n"]))
    rare = key.format("'rare'")
    failed = "CASE WHEN n % 100 = 0 THEN 'failed' ELSE status END"
    for table, columns in {
        "records": f"started - n, {failed}, expires, size, record",
        "record_tools": f"CASE WHEN n % 500 = 1 THEN {rare} ELSE tool END, started - n, {failed}",
        "logs": "length, state, writer, created - n, expires",
        "entries": "position, entry",
    }.items():
        database.execute(
            f"""WITH RECURSIVE numbers(n) AS (
                SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {RECORDS}
            ) INSERT INTO codemode_{table} SELECT {copy}, {columns}
            FROM numbers, codemode_{table} WHERE session = {key.format("'original'")}"""
        )
    database.commit() if is_sqlite else database.execute("ANALYZE")


async def time_queries(url: str, database: Any) -> dict[str, str]:
    async with Runtime([double, refund], storage=url, history=True) as runtime:
        assert (await runtime.session("original").exec(CELL)).value == 4
        await runtime.history()  # Its writes have landed.
        multiply(database)
        for number in range(PAUSED):
            await runtime.session(f"chat-{number}").exec("tools.refund({amount: 1})")
        midway = datetime.now(UTC) - timedelta(seconds=RECORDS / 2)
        history, chat = runtime.history, runtime.session("chat-2")
        queries = {
            "The inbox": runtime.pending,
            "The inbox's second page": partial(
                runtime.pending, after=(await runtime.pending()).next
            ),
            "History, newest first": partial(history, newest_first=True),
            "History from midway": partial(history, since=midway),
            "History of one session": chat.history,
            "History by status, 1 in 100": partial(history, status="failed"),
            "History by tool, 1 in 500": partial(history, tool="rare"),
            "One session's, by status and tool": partial(
                chat.history, status="completed", tool="double"
            ),
            "History by status and tool": partial(history, tool="double", status="failed"),
        }

        times: dict[str, list[tuple[float, float]]] = {title: [] for title in queries}
        for _ in range(ROUNDS):
            for title, query in queries.items():
                began, used = time.perf_counter(), time.process_time()
                page = await query()
                times[title].append((time.perf_counter() - began, time.process_time() - used))
                assert len(page) == PAGE
        return {title: summary(samples) for title, samples in times.items()}


def summary(samples: list[tuple[float, float]]) -> str:
    wall, cpu = (statistics.median(each) * 1000 for each in zip(*samples, strict=True))
    return f"{wall:.0f} ms ({cpu:.0f})"


async def time_cells(title: str, url: str | None) -> None:
    async with (
        Runtime([double], storage=url, history=True) as recording,
        Runtime([double], storage=url) as plain,
    ):

        async def run(runtime: Runtime) -> Any:
            return (await runtime.session("chat").exec(CELL)).value

        works = [partial(run, recording), partial(run, plain)]
        on, off = await medians(works, expect=4, rounds=6, in_a_row=8)
    row(title, f"{on:.1f} ms", f"{off:.1f} ms", f"{on / off:.2f}")


async def measure() -> None:
    databases = {"SQLite": sqlite}
    if os.environ.get("CODEMODE_POSTGRES"):
        databases["PostgreSQL"] = postgres
    columns = []
    for new_database in databases.values():
        with new_database() as (url, database):
            columns.append(await time_queries(url, database))
    header(f"A page of {PAGE}, among {RECORDS:,} cells: time (the host's CPU)", *databases)
    for title in columns[0]:
        row(title, *(column[title] for column in columns))

    header("A cell with two calls", "With history", "Without", "Ratio")
    await time_cells("Memory", None)
    for title, new_database in databases.items():
        with new_database() as (url, _):
            await time_cells(title, url)
