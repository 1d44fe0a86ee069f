"""Reads a journal as a record, for a cell that ran without history.

A journal has no tracebacks, and has times only for calls that ended. The rest are estimated.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta

from codemode._core.history.record import CallRecord, Record, RecordStatus, Run, call_records, ended
from codemode._core.history.store import Filters, HistoryStore
from codemode._core.journal.entries import (
    Asked,
    Ended,
    Entry,
    Issued,
    Result,
    Resumed,
    SavedEnded,
    parse,
)
from codemode._core.journal.saved_results import saved_result
from codemode._core.journal.state import (
    JournalState,
    call_in,
    calls_in,
    new_run,
    without_voided,
)
from codemode._core.results import Usage
from codemode._core.storage.base import Log, NotWritten
from codemode._core.storage.pages import Page
from codemode._core.tools.call import ToolCall


def as_record(session_id: str, cell_id: str, journal: Log, created: datetime) -> Record:
    entries = parse(journal.entries, f"cell {cell_id}")
    past = JournalState(cell_id, entries[:1], session_id)
    runs: list[Run] = []
    for part in _by_run(without_voided(entries[1:])):
        runs.append(_run(past, part, len(runs), runs[-1] if runs else None, created))
    if journal.state == "running" and journal.writer == "alive":
        calls = [
            replace(call, status="running", output=None) if call.status == "unknown" else call
            for call in runs[-1].calls
        ]
        runs[-1] = replace(runs[-1], status="running", ended_at=None, calls=calls)
    return replace(new_run(past, 0), runs=runs)


async def find_records(
    history: HistoryStore, session_id: str | None, filters: Filters
) -> Page[Record]:
    """A host that dies leaves its cells on record as running, so correct those first."""
    for name, record in await history.abandoned(session_id):
        journal = await history.storage.read(record.session_id, name)
        if journal and journal.state == "running" and journal.writer != "gone":
            continue
        began = record.runs[0].started_at
        calls = as_record(record.session_id, name, journal, began).runs[-1].calls if journal else []
        with suppress(NotWritten):  # Whoever may only read sees it as it was.
            await history.mark_interrupted(name, record, calls)
    page = await history.find(session_id, **filters)
    for at, record in enumerate(page):
        if record.status == "running" and record.cell_id:
            page[at] = await history.with_calls(
                record, await _so_far(history, record, record.cell_id)
            )
    return page


async def _so_far(history: HistoryStore, record: Record, cell_id: str) -> list[CallRecord]:
    if (calls := history.live_calls.get((record.session_id, cell_id))) is not None:
        return call_records(calls)
    journal = await history.storage.read(record.session_id, cell_id)
    return (
        as_record(record.session_id, cell_id, journal, record.started_at).runs[-1].calls
        if journal
        else []
    )


def _by_run(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    part: list[Entry] = []
    has_result = False
    for entry in entries:
        # A second result is that of ending the cell while it was paused.
        if isinstance(entry, Resumed) or (has_result and isinstance(entry, Result)):
            yield part
            part, has_result = [], False
        part.append(entry)
        has_result |= isinstance(entry, Result)
    yield part


def _run(
    past: JournalState, part: Sequence[Entry], number: int, before: Run | None, created: datetime
) -> Run:
    results, touched = len(past.results), set()
    for entry in part:
        past.apply(entry)
        if isinstance(entry, Issued):
            touched.add(len(past.issued))
        elif isinstance(entry, Asked | Ended | SavedEnded) and entry.call:
            touched.add(entry.call)
    result = saved_result(past) if len(past.results) > results else None
    waiting = {asked.call: past.approval(asked) for asked in past.undecided}
    if result and result.status != "paused":
        touched, waiting = touched | set(waiting), {}
    calls = _calls(past, sorted(touched))
    timed = [call for at, call in calls.items() if at in past.outcomes]
    earliest = (before.ended_at or before.started_at) if before else created
    began = min((call.started_at for call in timed), default=earliest)
    finished = max((c.started_at + timedelta(seconds=c.duration) for c in timed), default=began)
    for at, call in calls.items():
        if at not in past.outcomes:
            call.started_at = finished
        if at in waiting:
            call.status, call.output, call.approval = "paused", None, waiting[at]
    decisions = past.decisions() if part and isinstance(part[0], Resumed) else []
    # A direct call pauses with no result.
    status: RecordStatus = "paused" if past.begun.is_direct and waiting else "interrupted"
    run = Run(
        number=number,
        status=status,
        started_at=began,
        ended_at=finished,
        decisions=[replace(decision, decided_at=began) for decision in decisions],
        calls=call_records(calls.values()),
        usage=before.usage if before else Usage(),
    )
    if result is None:
        return run
    end = max(finished, began + timedelta(seconds=result._report.seconds))
    return ended(run, result.status, end, result)


def _calls(past: JournalState, numbers: Sequence[int]) -> dict[int, ToolCall]:
    if past.begun.is_direct and not past.issued:
        return dict(enumerate(calls_in(past), start=1))
    return {number: call_in(past, number) for number in numbers}
