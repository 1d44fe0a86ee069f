"""Show what a session did, or list the sessions and pending approvals of a database."""

import argparse
import json
import os
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_args

import pydantic_core

from codemode import Limits, Page, Runtime, StorageError
from codemode._core.interface import (
    MAX_PAGE_SIZE,
    Host,
    Storage,
    as_record,
    count_cells,
    latest_sessions,
    unrecorded_journals,
)
from codemode._core.tools.preview import preview
from codemode._core.tools.values import to_plain
from codemode._core.util.tasks import log
from codemode.agent import records
from codemode.agent.history import Checkpoints
from codemode.cli.loading import start_runtime
from codemode.cli.terminal import Terminal, UsageError
from codemode.cli.tree import draw_record, draw_turns, in_utc
from codemode.history import Record, RecordStatus, to_html

T = TypeVar("T")

_DEFAULT_COUNT, _MAX_COUNT = 200, 100_000
_NONE_IN_HISTORY = (
    "No cell in the history matches. Cells that ran without history=True or `serve --history` are "
    "found only if you name their session."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("session", nargs="?", metavar="SESSION", help="a session's id")
    parser.add_argument("--storage", required=True, metavar="URL", help="as the runtime had it")
    parser.add_argument("--status", choices=get_args(RecordStatus), help="only cells that have it")
    parser.add_argument("--tool", metavar="NAME", help="only cells that called this tool")
    parser.add_argument(
        "-n", type=int, default=_DEFAULT_COUNT, help="the most to show (default: %(default)s)"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print each record as a line of JSON")
    form.add_argument(
        "--html", nargs="?", const="-", metavar="FILE", help="write a page, to FILE or the output"
    )


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    path = options.storage.removeprefix("sqlite:///")
    if path != options.storage and not Path(path).expanduser().is_file():
        raise UsageError(f"There is no database at {path}.")  # A runtime would make one.
    if not 1 <= options.n <= _MAX_COUNT:
        raise UsageError(f"-n is from 1 to {_MAX_COUNT:,}, not {options.n}.")
    is_filtered = bool(options.status or options.tool)
    if options.html and not (options.session or is_filtered):
        raise UsageError("Name a session first: codemode trace SESSION --storage URL --html FILE.")
    async with start_runtime([], [], Limits(), storage=options.storage) as runtime:
        trace = _Trace(runtime, options, terminal)
        if not (options.session or is_filtered):
            await trace.show_database()
        elif is_filtered or options.html or not await trace.show_agent():
            await trace.show_cells()
    return 0


class _Trace:
    def __init__(self, runtime: Runtime, options: argparse.Namespace, terminal: Terminal) -> None:
        storage = Host(runtime).storage
        assert isinstance(storage, Storage)
        self._runtime, self._storage = runtime, storage
        self._options, self._terminal = options, terminal
        self._wanted: int = options.n + 1  # One more tells whether any are left out.

    async def show_database(self) -> None:
        latest = await self._storage.inspect(partial(latest_sessions, count=self._wanted))
        sessions = self._first(latest, "latest sessions")
        approvals = self._first(await self._read(self._runtime.pending), "oldest approvals")
        cells = self._first(await self._read(self._runtime.interrupted), "oldest interrupted cells")
        if self._options.json:
            self._print_json(
                {
                    "sessions": [
                        {"session_id": id, "cells": count, "last_started_at": _at(at).isoformat()}
                        for id, count, at in sessions
                    ],
                    "pending": [approval.to_dict() for approval in approvals],
                    "interrupted": [cell.to_dict() for cell in cells],
                }
            )
            return
        session_rows = [
            [repr(id) if id else "(an id too long to be kept)", f"{count:,}", in_utc(_at(at))]
            for id, count, at in sessions
        ]
        asked = [
            [
                *(repr(each.session_id), str(each.cell_id), each.id, in_utc(each.expires_at)),
                f"{each.tool}({preview(each.input)})",
            ]
            for each in approvals
        ]
        cell_rows = [
            [repr(cell.session_id), cell.cell_id, *call]
            for cell in cells
            for call in [(c.id, f"{c.name}({preview(c.input)})") for c in cell.unknown_calls]
            or [("none", "")]
        ]
        tables = [
            _table("Sessions", ["Session", "Cells", "Latest"], session_rows),
            _table("Pending approvals", ["Session", "Cell", "Approval", "Expires", "Call"], asked),
            _table("Interrupted cells", ["Session", "Cell", "Unknown call", ""], cell_rows),
        ]
        self._terminal.result("\n\n".join("\n".join(table) for table in tables))

    async def show_agent(self) -> bool:
        """`False` if the session is not one of our agent's."""
        session = self._runtime.session(self._options.session)
        if not (entries := await session.log(records.LOG_NAME).read()):
            return False
        if self._options.json:
            self._terminal.result("\n".join(map(json.dumps, entries)))
        else:
            await Checkpoints(session).refresh()  # Refuses records that do not fit together.
            self._terminal.result("\n".join(draw_turns(records.parse(entries, session.id))))
        return True

    async def show_cells(self) -> None:
        options, id = self._options, self._options.session
        source = self._runtime.session(id) if id else self._runtime
        history = partial(source.history, status=options.status, tool=options.tool)
        found = await self._read(partial(history, newest_first=True))
        found += await self._from_journals(id) if id else []
        found.sort(key=lambda record: record.started_at, reverse=True)
        found = self._first(found, "latest cells")[::-1]
        if not found and not (options.status or options.tool):
            raise UsageError(
                f"No agent has saved a session {id!r} there, and no cell of it is kept. To keep "
                "every cell, use Runtime(history=True). To list the sessions, leave its name out."
            )
        if options.html:
            title, scope = f"Session {id}" if id else "Cells", await self._scope(len(found))
            self._write_page(to_html(found, title=title, scope=scope))
        elif not found:
            self._terminal.note("No cell matches." if id else _NONE_IN_HISTORY)
        else:
            for record in found:
                if options.json:
                    self._print_json(record.to_dict())
                else:
                    self._terminal.result("\n".join(draw_record(record, with_session=not id)))

    async def _scope(self, shown: int) -> str:
        options = self._options
        total = await self._storage.inspect(partial(count_cells, session_id=options.session))
        filters = [f"have the status {options.status}"] * bool(options.status)
        filters += [f"called {options.tool}"] * bool(options.tool)
        if filters:
            return f"Of {total:,} cells, the latest {shown:,} that {' and '.join(filters)}"
        return f"The latest {shown:,} of {total:,}" if shown < total else ""

    async def _from_journals(self, id: str) -> list[Record]:
        status, tool = self._options.status, self._options.tool
        count = _MAX_COUNT if status or tool else self._wanted
        names = await self._storage.inspect(
            partial(unrecorded_journals, session_id=id, count=count)
        )
        found: list[Record] = []
        for name, created in names:
            if len(found) == self._wanted or not (journal := await self._storage.read(id, name)):
                continue
            try:
                record = as_record(id, name, journal, _at(created))
            except StorageError as error:
                log.error("A cell is left out: %s", error)
                continue
            if status in (None, record.status) and tool in (None, *(c.name for c in record.calls)):
                found.append(record)
        return found

    async def _read(self, list_page: Callable[..., Awaitable[Page[T]]]) -> list[T]:
        items: list[T] = []
        after = None
        while room := self._wanted - len(items):
            page = await list_page(after=after, limit=min(room, MAX_PAGE_SIZE))
            items += page
            if (after := page.next) is None:
                break
        return items

    def _first(self, items: list[T], which: str) -> list[T]:
        if len(items) > self._options.n:
            self._terminal.note(f"These are the {self._options.n:,} {which}. For more, raise -n.")
        return items[: self._options.n]

    def _print_json(self, data: Any) -> None:
        try:
            line = json.dumps(data)
        except ValueError:  # An integer with more digits than Python will print.
            line = pydantic_core.to_json(to_plain(data), ensure_ascii=True).decode()
        self._terminal.result(line)

    def _write_page(self, page: str) -> None:
        if self._options.html == "-":  # As ASCII, since the output may not be in UTF-8.
            self._terminal.result(page.encode("ascii", "xmlcharrefreplace").decode(), end="")
            return
        path = Path(self._options.html).expanduser()
        try:  # It has what the database has, so a new file is as private as that.
            with open(path, "w", encoding="utf-8", opener=partial(os.open, mode=0o600)) as file:
                file.write(page)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def _at(timestamp: float) -> datetime:
    return datetime.fromtimestamp(timestamp, UTC)


def _table(title: str, heads: list[str], rows: list[list[str]]) -> Iterator[str]:
    yield title if rows else f"{title}: none"
    widths = [min(40, max(map(len, column))) for column in zip(heads, *rows, strict=True)]
    for row in [heads, *rows] if rows else []:
        yield "  " + "  ".join(map(str.ljust, row, widths)).rstrip()
