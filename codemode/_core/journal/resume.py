"""A session's cells that are in storage: paused, interrupted, ended, or running elsewhere."""

import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast, get_args

import anyio

from codemode._core.calls.reads import Reads
from codemode._core.catalog.catalog import Catalog
from codemode._core.history.store import HistoryStore, RunWriter
from codemode._core.journal import entries
from codemode._core.journal.decisions import Check, Decisions
from codemode._core.journal.recorder import Recorder, question
from codemode._core.journal.saved_results import save_result, saved_result, saved_usage, terminated
from codemode._core.journal.state import (
    JournalState,
    calls_in,
    new_run,
)
from codemode._core.journal.writer import Journal, State
from codemode._core.limits import Limits
from codemode._core.report import render
from codemode._core.report.render import refused
from codemode._core.results import CellResult, Plan
from codemode._core.storage.claims import Claims, WriteConflict
from codemode._core.storage.sql import Storage
from codemode._core.tools.call import Approval

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.5


@dataclass(slots=True)
class _Found:
    past: JournalState
    length: int
    state: State
    """As it is now: a cell that was saved as "running" may have lost its host."""


@dataclass(frozen=True, slots=True)
class StoredCells:
    _storage: Storage
    _claims: Claims
    _session_id: str
    _limits: Limits
    _catalog: Catalog
    _history: HistoryStore
    _reads: Reads | None = None

    async def pending(self) -> list[Approval]:
        return [
            found.past.approval(asked)
            for found in await self._all("paused")
            for asked in found.past.undecided
            if asked.expires_at > time.time()
        ]

    async def interrupted(self) -> list[str]:
        return [found.past.cell_id for found in await self._all("interrupted", "running")]

    async def text(self, cell_id: str) -> str:
        from codemode._core.journal.files import to_text

        await self._claims.flush((self._session_id, cell_id))
        log = await self._storage.read(self._session_id, cell_id)
        lines = log.entries if log and log.state in get_args(State) else []
        journal = entries.parse(lines, f"cell {cell_id}")
        if not any(isinstance(entry, entries.Issued | entries.Asked) for entry in journal):
            raise LookupError(
                f"Cell {cell_id!r} has no journal. It takes a cell that has paused, or one that "
                "has made a call on a runtime with storage."
            )
        return to_text(journal)

    async def poll(self, cell_id: str, *, terminate: bool) -> CellResult | None:
        """What `wait` says of a cell that is not running here. `None` if there is none."""
        while found := await self._find(cell_id):
            if found.state == "ended":
                return saved_result(found.past)
            if found.state == "running":
                if self._claims.holds((self._session_id, cell_id)):  # A resume is claiming it.
                    return render.bare("running", cell_id)
                message = f"Cell {cell_id} is running on another replica. Wait for it there."
                raise refused("running_elsewhere", message)
            if terminate:
                result = terminated(found.past)
                with suppress(WriteConflict):
                    await self._append(found, "ended", [save_result(result)])
                    await self._record_termination(found, result)
                    return result
            elif found.state == "interrupted":
                message = f"Cell {cell_id} was interrupted. The host must resume it."
                raise refused("interrupted", message)
            elif found.past.unread:
                return await self._hand_out(found)
            else:
                last = saved_result(found.past)
                return replace(render.bare("paused", cell_id, last.approvals), usage=last.usage)
        return None

    async def ended(self, cell_id: str) -> JournalState | None:
        """Give an ended cell's journal, if all of it is here. Refuse one that has not ended."""
        if not (found := await self._find(cell_id)):
            return None
        if found.state != "ended":
            advice = "Let it end, or end it with wait(terminate=True)."
            raise refused("not_ended", f"Cell {cell_id} is {found.state}. {advice}")
        return found.past if saved_usage(found.past).calls <= len(found.past.issued) else None

    async def plan(self, cell_id: str, forecast: Callable[[JournalState], Awaitable[Plan]]) -> Plan:
        """Save what is foreseen in the journal, so that its ids hold on any replica."""
        while (found := await self._find(cell_id)) and found.state == "paused":
            past, now = found.past, time.time()
            pending = [past.approval(a) for a in sorted(past.undecided) if a.expires_at > now]
            plan = await forecast(past)
            new = [each for each in plan.approvals if each.id not in past.asked]
            lines: list[entries.Entry] = [await question(0, each, self._catalog) for each in new]
            with suppress(WriteConflict):
                if lines or not past.has_plan:
                    await self._append(found, "paused", [entries.Planned(), *lines])
                return replace(plan, approvals=pending + plan.approvals)
        state = found.state if found else "not in this session"
        return Plan(
            approvals=[], reason=f"Cell {cell_id} is {state}. Only a paused cell has a plan."
        )

    async def claim(self, cell_id: str, decisions: Decisions) -> Recorder | CellResult:
        """Take the cell, for the caller to run. If another resume took it, give its result."""
        limits, pause = self._limits, _FIRST_POLL_SECONDS
        patience = limits.wall_seconds if limits.yield_seconds is None else limits.yield_seconds
        deadline = anyio.current_time() + patience
        while found := await self._find(cell_id):
            past = found.past
            check = Check(decisions, past, self._catalog, limits)
            open_ids = await check.open_ids(is_running=found.state == "running")
            if decisions.ids and not open_ids:
                place = max(past.decided[id] for id in decisions.ids)
                if place == len(past.results) - 1:
                    return await self._hand_out(found)
                if place < len(past.results):
                    return saved_result(past, place)
            if found.state == "ended" and open_ids:
                raise refused("ended", f"Cell {cell_id} has ended, so {open_ids[0]} is void.")
            if found.state == "running":
                if anyio.current_time() >= deadline:
                    return render.bare("running", cell_id)
                await anyio.sleep(pause := min(2 * pause, _MAX_POLL_SECONDS))
                continue
            if found.state == "ended":
                return saved_result(past)
            reads = await self._reads.all() if decisions.grant and self._reads else {}
            lines = await check.claim(reads, is_interrupted=found.state == "interrupted")
            if found.state == "paused" and not check.has_news:
                return await self._hand_out(found)
            with suppress(WriteConflict):
                return await self._take(found, lines)
        message = f"There is no cell {cell_id!r:.100} to resume in this session."
        raise refused("unknown_cell", message)

    async def _record_termination(self, found: _Found, result: CellResult) -> None:
        if self._history.is_on:
            record = new_run(found.past, found.length + 1, is_claimed=False)
            writer = RunWriter(self._history, result.cell_id, record)
            writer.end("terminated", result, calls_in(found.past))
            await writer.saved()

    async def _hand_out(self, found: _Found) -> CellResult:
        """The cell's last result. If nobody had read it, a resume need not show it again."""
        if found.state == "paused" and (unread := found.past.unread):
            with suppress(WriteConflict):
                await self._append(found, "paused", [entries.Shown(*unread)])
        return saved_result(found.past)

    async def _take(self, found: _Found, decisions: Sequence[entries.Entry]) -> Recorder:
        past = found.past
        self._claims.take(journal := self._journal(found))
        try:
            for entry in decisions:
                journal.add(entry, sum(len(field) for field in entry if type(field) is bytes))
                past.apply(entry)
            recorder = Recorder(journal, past, self._limits, found.state)
            await recorder.claim()
        except BaseException:
            self._claims.release(journal)
            raise
        return recorder

    async def _append(self, found: _Found, state: State, lines: Sequence[entries.Entry]) -> None:
        await self._journal(found).save(state, lines)

    def _journal(self, found: _Found) -> Journal:
        key = self._session_id, found.past.cell_id
        return Journal(self._storage, key, self._limits, found.length)

    async def _all(self, state: State, *also_saved_as: State) -> list[_Found]:
        await self._claims.flush_session(self._session_id)
        names: list[str] = []
        for saved_state in state, *also_saved_as:
            names += await self._storage.names(self._session_id, saved_state)
        cells = [await self._find(name) for name in dict.fromkeys(names)]
        return [found for found in cells if found and found.state == state]

    async def _find(self, cell_id: str) -> _Found | None:
        key = self._session_id, cell_id
        await self._claims.flush(key)
        was_ours = self._claims.holds(key)
        log = await self._storage.read(*key)
        if log is None or log.state not in get_args(State):
            return None
        state = cast("State", log.state)
        if was_ours or self._claims.holds(key):
            state = "running"
        elif state == "running" and log.writer != "alive":
            state = "interrupted"
        past = JournalState(
            cell_id, await entries.parse_all(log.entries, f"cell {cell_id}"), self._session_id
        )
        return _Found(past, len(log.entries), state)
