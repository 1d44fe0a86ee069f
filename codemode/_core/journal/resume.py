"""A session's cells that are in storage: paused, interrupted, ended, or running elsewhere."""

import os
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, cast, get_args

import anyio

from codemode._core.calls.approval import checked_edit, meaning_of, what_changed
from codemode._core.catalog.catalog import Catalog
from codemode._core.history.store import HistoryStore, RunWriter
from codemode._core.journal import entries
from codemode._core.journal.recorder import Recorder
from codemode._core.journal.saved_results import save_result, saved_result, terminated
from codemode._core.journal.state import (
    EXPIRED,
    JournalState,
    calls_in,
    new_run,
)
from codemode._core.journal.writer import Journal, State
from codemode._core.limits import Limits
from codemode._core.report import render
from codemode._core.results import CellError, CellResult, Refusal
from codemode._core.storage.claims import Claims, WriteConflict
from codemode._core.storage.sql import Storage
from codemode._core.tools import values
from codemode._core.tools.call import Approval
from codemode._core.tools.tool import InvalidArguments, Tool, ToolContext

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.5
_MAX_REASON_LENGTH = 100_000
_MAX_NAME_LENGTH = 1000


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
                raise _refused("running_elsewhere", message)
            if terminate:
                result = terminated(found.past)
                with suppress(WriteConflict):
                    await self._append(found, "ended", [save_result(result)])
                    await self._record_termination(found, result)
                    return result
            elif found.state == "interrupted":
                message = f"Cell {cell_id} was interrupted. The host must resume it."
                raise _refused("interrupted", message)
            elif found.past.unread:
                return await self._hand_out(found)
            else:
                last = saved_result(found.past)
                return replace(render.bare("paused", cell_id, last.approvals), usage=last.usage)
        return None

    async def claim(
        self,
        cell_id: str,
        approve: Iterable[str],
        deny: Mapping[str, str],
        by: str | None = None,
        edit: Mapping[str, Any] | None = None,
    ) -> Recorder | CellResult:
        """Take the cell, for the caller to run. If another resume took it, give its result."""
        if not isinstance(edit := {} if edit is None else edit, Mapping):
            raise TypeError("edit maps the id of an approval to all its new arguments.")
        if by is not None and not (isinstance(by, str) and len(by) <= _MAX_NAME_LENGTH):
            raise TypeError(f"by is a string of up to {_MAX_NAME_LENGTH:,} characters.")
        approve = list(approve)
        approve += [id for id in edit if id not in approve]
        claim = entries.Resumed(os.urandom(8).hex(), approve, dict(deny))
        named = [*claim.approved, *claim.denied]
        if not all(isinstance(id, str) for id in named):
            raise TypeError("approve and deny take the ids of approvals, as in [approval.id].")
        if both := set(claim.approved) & set(claim.denied):
            raise _refused("bad_request", f"Approval {min(both)} is both approved and denied.")
        limits, pause = self._limits, _FIRST_POLL_SECONDS
        patience = limits.wall_seconds if limits.yield_seconds is None else limits.yield_seconds
        deadline = anyio.current_time() + patience
        while found := await self._find(cell_id):
            past = found.past
            if strange := [id for id in named if id not in past.asked]:
                message = f"Cell {cell_id} has no approval {strange[0]!r:.100}."
                raise _refused("unknown_approval", message)
            _refuse_contrary(claim, past)
            edits = [await self._edited(past, id, given) for id, given in edit.items()]
            open_ids = [id for id in named if id not in past.decided]
            if named and not open_ids:
                place = max(past.decided[id] for id in named)
                if place == len(past.results) - 1:
                    return await self._hand_out(found)
                if place < len(past.results):
                    return saved_result(past, place)
            if found.state == "ended" and open_ids:
                raise _refused("ended", f"Cell {cell_id} has ended, so {open_ids[0]} is void.")
            if found.state == "running":
                if anyio.current_time() >= deadline:
                    return render.bare("running", cell_id)
                await anyio.sleep(pause := min(2 * pause, _MAX_POLL_SECONDS))
                continue
            if found.state == "ended":
                return saved_result(past)
            decisions = await self._checked(claim, found, {e.approval_id for e in edits if e})
            if found.state == "paused" and not (decisions.approved or decisions.denied):
                return await self._hand_out(found)
            with suppress(WriteConflict):
                signature = [] if by is None else [entries.Signed(values.well_formed(by))]
                return await self._take(found, [decisions, *signature, *filter(None, edits)])
        message = f"There is no cell {cell_id!r:.100} to resume in this session."
        raise _refused("unknown_cell", message)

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

    async def _edited(self, past: JournalState, id: str, given: Any) -> entries.Edited | None:
        """`None` if the arguments are those that the approval already has."""
        asked = past.asked[id]
        if id in past.decided and given == values.decode(asked.input):
            return None  # A repeated resume gives its result again, even if the tool is gone.
        tool = self._tool_of(asked)
        call_id = past.call_key(asked.call)
        ctx = ToolContext(
            session_id=past.session_id, cell_id=past.cell_id, call_id=call_id, deps=None
        )
        try:
            wire = await checked_edit(tool, given, ctx, self._limits.max_value_bytes)
        except InvalidArguments as error:
            message = f"The edit of {id} has invalid arguments for {tool.name}: {error}."
            raise _refused("bad_request", message) from error
        is_same = values.decode(wire) == values.decode(asked.input)
        if id in past.decided and not is_same:  # Or its author would believe that it had been run.
            raise _refused("bad_request", f"Approval {id} is already decided, without this edit.")
        if is_same:
            return None
        return entries.Edited(id, wire, await meaning_of(tool, values.decode(wire)))

    def _tool_of(self, asked: entries.Asked) -> Tool:
        tool = self._catalog.find(asked.tool)
        if tool is None or tool.name != asked.tool:
            message = f"The tool {asked.tool!r} is gone, or this session does not allow it."
            raise _refused("tool_changed", message)
        return tool

    async def _checked(
        self, claim: entries.Resumed, found: _Found, edited: Container[str]
    ) -> entries.Resumed:
        """The decisions that are new, if they can all be carried out. A denial always can."""
        past = found.past
        approved = [id for id in claim.approved if id not in past.decided]
        denied = {
            id: str(reason or "")[:_MAX_REASON_LENGTH]
            for id, reason in claim.denied.items()
            if id not in past.decided
        }
        expired = {a.approval_id for a in past.undecided if a.expires_at <= time.time()}
        if late := expired.intersection(approved):
            raise _refused("expired", f"Approval {min(late)} has expired.")
        due = [past.asked[id] for id in approved if id not in edited]
        if found.state == "interrupted" and not denied:
            # Its last resume may not have got as far as the calls that it approved.
            earlier = (past.asked[id] for id in past.decided if id not in past.denials)
            due += [a for a in earlier if a.call not in past.started and a.call not in past.ended]
        for asked in due:
            tool = self._tool_of(asked)
            if change := await what_changed(tool, values.decode(asked.input), asked.schema_digest):
                raise _refused("tool_changed", change)
        return claim._replace(approved=approved, denied=dict.fromkeys(expired, EXPIRED) | denied)

    async def _take(self, found: _Found, decisions: Sequence[entries.Entry]) -> Recorder:
        past = found.past
        self._claims.take(journal := self._journal(found))
        try:
            for entry in decisions:
                journal.add(entry, len(entry.input) if isinstance(entry, entries.Edited) else 0)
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


def _refuse_contrary(claim: entries.Resumed, past: JournalState) -> None:
    """Or the second person would believe that their decision had gone through."""
    for id in filter(past.denials.__contains__, claim.approved):
        if past.denials[id] == EXPIRED:
            raise _refused("expired", f"Approval {id} has expired.")
        raise _refused("bad_request", f"Approval {id} is already decided: it was denied.")
    for id in claim.denied:
        if id in past.decided and id not in past.denials:
            raise _refused("bad_request", f"Approval {id} is already decided: it was approved.")


def _refused(reason: Refusal, message: str) -> render.Refused:
    return render.Refused(CellError("script", f"{message} Nothing was run."), reason)
