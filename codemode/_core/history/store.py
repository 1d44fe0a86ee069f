"""Writes records in the background, so that storage can neither fail a cell nor hold it long."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypedDict, get_args

import anyio

from codemode._core.history import stored
from codemode._core.history.record import (
    CallRecord,
    Record,
    RecordStatus,
    call_records,
    ended,
    images_in,
    shown_bytes,
)
from codemode._core.history.stored import History
from codemode._core.results import CellResult
from codemode._core.storage.base import StorageError
from codemode._core.storage.pages import (
    MAX_PAGE_SIZE,
    PAGE_SIZE,
    Page,
    check_limit,
    cursor_at,
    place_of,
)
from codemode._core.storage.records import Query
from codemode._core.storage.sql import Storage
from codemode._core.tools.call import DecisionRecord, ToolCall
from codemode._core.util.steps import in_steps, offload
from codemode._core.util.tasks import Tasks, log

WAIT_SECONDS = 1
"""How long a result waits for its record, so that other replicas can find that at once."""
MAX_UNSAVED = 1000
MAX_PAGE_BYTES = 16 << 20

_RETRY_SECONDS = 1, 5, 25
_FLUSH_SECONDS = 2
_THREADS = 4
_MAX_OUTPUT_BYTES = 1 << 20
_MAX_REDACTED_BYTES, _LINE_BYTES = 16 << 20, 64


class Filters(TypedDict, total=False):
    status: RecordStatus | None
    tool: str | None
    since: datetime | None
    until: datetime | None
    newest_first: bool
    after: str | None
    limit: int


@dataclass(eq=False, slots=True)
class _Write:
    session_id: str
    scope: anyio.CancelScope = field(init=False)
    tried: anyio.Event = field(default_factory=anyio.Event)


class HistoryStore:
    """The one way to history, for one runtime. With no settings, it only reads and erases."""

    def __init__(self, storage: Storage, settings: History | None) -> None:
        self.storage, self._records, self._settings = storage, storage.records, settings
        self._tasks = Tasks()
        self._unsaved: set[_Write] = set()
        self._threads = anyio.Semaphore(_THREADS)
        self.live_calls: dict[tuple[str, str], Sequence[ToolCall]] = {}
        """Of the cells that run here, by session and name."""
        self._is_lagging = False  # Then nobody waits, until a write has gone through.

    @property
    def is_on(self) -> bool:
        return self._settings is not None

    @property
    def redacts(self) -> bool:
        return self._settings is not None and self._settings.redact is not None

    def save(
        self, name: str, record: Callable[[History], Record], session_id: str
    ) -> _Write | None:
        """`record` is called later, in a thread."""
        if self._settings is None:
            return None
        if len(self._unsaved) >= MAX_UNSAVED:
            log.error("A record of session %r is lost, since history is too far behind", session_id)
            return None
        self._unsaved.add(write := _Write(session_id))
        write.scope = self._tasks.spawn(partial(self._write, write, name, record, self._settings))
        return write

    async def wait_for(self, write: _Write, deadline: float) -> None:
        if self._is_lagging:
            return
        with anyio.CancelScope(deadline=deadline), anyio.move_on_after(WAIT_SECONDS) as patience:
            await write.tried.wait()
        self._is_lagging |= patience.cancelled_caught

    async def find(
        self,
        session_id: str | None,
        *,
        status: RecordStatus | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        newest_first: bool = False,
        after: str | None = None,
        limit: int = PAGE_SIZE,
    ) -> Page[Record]:
        check_limit(limit)
        if status is not None and status not in get_args(RecordStatus):
            raise ValueError(f"status is one of {get_args(RecordStatus)}, not {status!r:.40}.")
        if not isinstance(tool, str | None):
            raise TypeError(f"tool is the name of one tool, not {tool!r:.40}.")
        lowest, highest = (_seconds(since, 0.0), ""), (_seconds(until, 1e12), "")
        if after is not None and newest_first:
            highest = min(highest, place_of(after, float, str))
        elif after is not None:
            lowest = max(lowest, place_of(after, float, str))
        await self._flush(session_id)
        query = Query(
            session_id=session_id,
            status=status,
            tool=tool,
            lowest=lowest,
            highest=highest,
            newest_first=newest_first,
            count=limit,
            max_bytes=MAX_PAGE_BYTES,
        )
        rows, has_more = await self._records.find(query)

        def read() -> Page[Record]:
            cursor = cursor_at(*rows[-1][0]) if rows and has_more else None
            return Page((stored.from_stored(text) for _, text in rows), cursor)

        return await offload(read, sum(len(text) for _, text in rows))

    async def abandoned(self, session_id: str | None) -> list[tuple[str, Record]]:
        """The records, by name, that say "running" although whoever wrote them is gone."""
        query = Query(
            session_id=session_id, status="running", count=MAX_PAGE_SIZE, max_bytes=MAX_PAGE_BYTES
        )
        found, is_gone, has_more = [], {self.storage.writer: False}, self.storage.is_durable
        while has_more:
            rows, has_more = await self._records.find(query)
            for place, text in rows:
                query = replace(query, lowest=place)
                if (writer := stored.writer_of(text)) is not None and writer not in is_gone:
                    is_gone[writer] = await self.storage.is_gone(writer)
                if writer is None or is_gone[writer]:
                    found.append((place[1], stored.from_stored(text)))
        return found

    async def mark_interrupted(self, name: str, record: Record, calls: list[CallRecord]) -> None:
        """Close a record's last run."""
        new = await self._stored_run(record, status="interrupted", calls=calls)
        await self._records.update(record.session_id, name, partial(stored.interrupted, new), None)

    async def with_calls(self, record: Record, calls: list[CallRecord]) -> Record:
        """Give the last run of a record these calls, as they would be stored."""
        (run,) = stored.from_stored(json.dumps(await self._stored_run(record, calls=calls))).runs
        known = {call.id for call in record.calls if call.status != "paused"}
        last = replace(record.runs[-1], calls=[call for call in run.calls if call.id not in known])
        return replace(record, runs=[*record.runs[:-1], last])

    async def _stored_run(self, record: Record, **changes: Any) -> dict[str, Any]:
        """Values are kept only as our own settings allow."""
        record = replace(record, runs=[replace(record.runs[-1], **changes)])
        return await in_steps(
            partial(stored.to_stored, record, self._settings or History(values=False))
        )

    async def erase(self, session_id: str) -> None:
        await self._flush(session_id)  # A write that is cancelled as it commits could land later.
        for write in self._unsaved:
            if write.session_id == session_id:
                write.scope.cancel()
        await self._records.delete(session_id)

    async def aclose(self) -> None:
        self._settings = None
        try:
            await self._flush(None)
            if self._unsaved:
                log.error(
                    "The runtime closed with %d writes to history unsaved", len(self._unsaved)
                )
        finally:
            await self._tasks.aclose()

    async def _flush(self, session_id: str | None) -> None:
        with anyio.move_on_after(_FLUSH_SECONDS):
            for write in [w for w in self._unsaved if session_id in (None, w.session_id)]:
                await write.tried.wait()

    async def _write(
        self, write: _Write, name: str, record: Callable[[History], Record], settings: History
    ) -> None:
        try:
            async with self._threads:
                new = await in_steps(lambda: stored.to_stored(record(settings), settings))
            change = partial(stored.merged, new | {"writer": self.storage.writer})
            for delay in *_RETRY_SECONDS, None:
                try:
                    await self._records.update(
                        write.session_id, name, change, settings.keep_seconds
                    )
                except StorageError as error:
                    fate = "will be tried again" if delay else "is lost"
                    log.error("A record of session %r %s: %s", write.session_id, fate, error)
                    write.tried.set()
                    await anyio.sleep(delay or 0)
                else:
                    self._is_lagging = False
                    return
        finally:
            self._unsaved.discard(write)
            write.tried.set()


class RunWriter:
    """Records one run of a cell, or a direct call. Only `saved` waits, and nothing raises."""

    def __init__(self, store: HistoryStore, name: str, record: Record) -> None:
        """`record` has one run, which has just begun. Every run of a cell has the same `name`."""
        self._store, self._name, self._record = store, name, record
        self._output: list[str] = []
        self._images: list[str] = []
        self._lines: list[str] | None = []  # Before any cut, for `redact`. `None` if too many.
        self._shown_bytes = self._line_bytes = 0
        self._write: _Write | None = None

    def start(self, calls: Sequence[ToolCall] = ()) -> None:
        """So that a cell is on record while it runs, and if its host dies. `calls` may grow."""
        record = self._record
        self._store.live_calls[record.session_id, self._name] = calls
        self._store.save(self._name, lambda _: record, record.session_id)

    def add_line(self, line: str, *, is_whole: bool) -> None:
        if self._store.redacts and self._lines is not None:
            self._line_bytes += len(line) + _LINE_BYTES
            self._lines.append(line if is_whole else stored.TOO_LONG)
            if self._line_bytes > _MAX_REDACTED_BYTES:
                self._lines = None

    def note(self, result: CellResult) -> None:
        """Count a result as given to the model."""
        if result.output and self._shown_bytes < _MAX_OUTPUT_BYTES:
            self._output.append(result.output)
        self._shown_bytes += shown_bytes(result)
        self._images += images_in(result)[: stored.MAX_IMAGES - len(self._images)]

    def end(
        self,
        status: RecordStatus,
        result: CellResult,
        calls: Sequence[ToolCall] = (),
        decisions: Sequence[DecisionRecord] = (),
    ) -> None:
        """A resume that was refused has decided nothing."""
        self.note(result)
        record, (begun,) = self._record, self._record.runs
        self._store.live_calls.pop((record.session_id, self._name), None)
        run = replace(
            ended(begun, status, datetime.now(UTC), result),
            decisions=[] if result.refusal else [*begun.decisions, *decisions],
            output=self._whole_output() if self._store.redacts else "\n".join(self._output),
            shown_bytes=self._shown_bytes,
            images=self._images,
        )

        def whole(settings: History) -> Record:
            made = call_records(calls, with_messages=settings.values)
            return replace(record, cell_id=result.cell_id or None, runs=[replace(run, calls=made)])

        self._write = self._store.save(self._name, whole, record.session_id)

    def _whole_output(self) -> str:
        """A secret that a cut has split would no longer match."""
        if self._lines is None:
            return stored.TOO_LONG
        return "\n".join(self._lines) or stored.uncut("\n".join(self._output))

    async def saved(self, deadline: float = math.inf) -> None:
        if self._write:
            await self._store.wait_for(self._write, deadline)


def _seconds(time: datetime | None, default: float) -> float:
    if not isinstance(time, datetime | None):
        raise TypeError(f"since and until are datetimes, not {time!r:.40}.")
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp() if time else default
