"""A session's cells that are in storage: paused, interrupted, ended, or running elsewhere."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast, get_args

import anyio

from codemode.cells.cell import Cell
from codemode.cells.conversation import Conversation
from codemode.cells.request import Refused, read_request
from codemode.cells.result import CellError, CellResult, Refusal
from codemode.cells.supervisor import Supervisor, new_cell_id
from codemode.dispatch.approval import schema_digest
from codemode.durable import entries
from codemode.durable.files import to_text
from codemode.durable.results import save_question, save_result, saved_result, terminated
from codemode.durable.state import JournalState
from codemode.durable.writer import Journal, State, WriteConflict
from codemode.report import render
from codemode.tools.call import Approval, ToolCall

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.5
_MAX_REASON_LENGTH = 100_000
_EXPIRED = "nobody decided before the approval expired"


@dataclass(slots=True)
class _Found:
    past: JournalState
    length: int
    state: State
    """As it is now: a cell that was saved as "running" may have lost its host."""


class SavedCells:
    def __init__(self, supervisor: Supervisor, conversation: Conversation) -> None:
        self._supervisor = supervisor
        self._conversation = conversation
        self._storage = conversation.storage

    async def pending(self) -> list[Approval]:
        return [
            found.past.approval(asked)
            for found in await self._all("paused")
            for asked in found.past.undecided
            if asked.expires_at > time.time()
        ]

    async def interrupted(self) -> list[str]:
        return [found.past.cell_id for found in await self._all("interrupted", "running")]

    async def look(self, cell_id: str, *, terminate: bool) -> CellResult | None:
        """What `wait` says of a cell that is not running here. `None` if there is none."""
        while found := await self._find(cell_id):
            if found.state == "ended":
                return saved_result(found.past)
            if found.state == "running":
                raise _refused(
                    "running_elsewhere",
                    f"Cell {cell_id} is running on another replica. Wait for it there.",
                )
            if terminate:
                result = terminated(found.past)
                with suppress(WriteConflict):
                    await self._journal(found).save("ended", [save_result(result)])
                    return result
            elif found.state == "interrupted":
                raise _refused(
                    "interrupted", f"Cell {cell_id} was interrupted. The host must resume it."
                )
            elif found.past.unread:
                return await self._hand_out(found)
            else:
                return render.bare("paused", cell_id, saved_result(found.past).approvals)
        return None

    async def resume(
        self, cell_id: str, approve: Iterable[str], deny: Mapping[str, str]
    ) -> Cell | CellResult:
        """Claim the cell and start it again, or give the result of the resume that did."""
        claim = entries.Resumed(os.urandom(8).hex(), list(approve), dict(deny))
        named = [*claim.approved, *claim.denied]
        if not all(isinstance(id, str) for id in named):
            raise TypeError("approve and deny take the ids of approvals, as in [approval.id].")
        if both := set(claim.approved) & set(claim.denied):
            raise _refused("bad_request", f"Approval {min(both)} is both approved and denied.")
        limits, pause = self._conversation.limits, _FIRST_POLL_SECONDS
        patience = limits.wall_seconds if limits.yield_seconds is None else limits.yield_seconds
        deadline = anyio.current_time() + patience
        while found := await self._find(cell_id):
            past = found.past
            if strange := [id for id in named if id not in past.asked]:
                raise _refused(
                    "unknown_approval", f"Cell {cell_id} has no approval {strange[0]!r:.100}."
                )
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
            decisions = self._checked(claim, found)
            if found.state == "paused" and not (decisions.approved or decisions.denied):
                return await self._hand_out(found)
            if cell := await self._claim(found, decisions):
                return cell
        raise _refused(
            "unknown_cell", f"There is no cell {cell_id!r:.100} to resume in this session."
        )

    async def text(self, cell_id: str) -> str:
        log = await self._storage.read(self._conversation.id, cell_id)
        if log is None:
            raise LookupError(
                f"Cell {cell_id!r} has no journal. It takes a cell that has paused, or one that "
                "has made a call on a runtime with storage."
            )
        return to_text(entries.parse(log.entries, f"cell {cell_id}"))

    async def keep_direct(self, call: ToolCall) -> None:
        """Save a direct call that needs approval as a paused cell, so that `resume` serves both."""
        assert call.approval
        cell_id, conversation = new_cell_id(), self._conversation
        approval = call.approval = replace(call.approval, cell_id=cell_id)
        journal = Journal(self._storage, conversation.id, cell_id, conversation.limits)
        source = f"return await tools[{json.dumps(approval.tool)}]()"
        journal.add(entries.Begun(entries.VERSION, call.id, source, "0" * 32, is_direct=True))
        journal.add(save_question(1, approval, conversation.dispatcher.catalog))
        journal.add(save_result(render.bare("paused", cell_id, [approval])))
        await journal.save("paused")

    async def _hand_out(self, found: _Found) -> CellResult:
        """The cell's last result. If it was news, a resume need not show it again."""
        if found.state == "paused" and (unread := found.past.unread):
            with suppress(WriteConflict):
                await self._journal(found).save("paused", [entries.Shown(*unread)])
        return saved_result(found.past)

    def _checked(self, claim: entries.Resumed, found: _Found) -> entries.Resumed:
        """The decisions that are new, if they can all be carried out."""
        past = found.past
        approved = [id for id in claim.approved if id not in past.decided]
        denied = {
            id: str(reason or "")[:_MAX_REASON_LENGTH]
            for id, reason in claim.denied.items()
            if id not in past.decided
        }
        expired = {a.approval_id for a in past.undecided if a.expires_at <= time.time()}
        if late := expired.intersection([*approved, *denied]):
            raise _refused("expired", f"Approval {min(late)} has expired.")
        due = [past.asked[id] for id in approved]
        if found.state == "interrupted":  # Its last resume may not have got as far as its calls.
            earlier = (past.asked[id] for id in past.decided if id not in past.denials)
            due += [a for a in earlier if a.call not in past.started and a.call not in past.ended]
        for name, digest in dict.fromkeys((asked.tool, asked.schema_digest) for asked in due):
            tool = self._conversation.dispatcher.catalog.find(name)
            if tool is None or tool.name != name:
                raise _refused(
                    "tool_changed", f"The tool {name!r} is gone, or this session does not allow it."
                )
            if schema_digest(tool) != digest:
                raise _refused(
                    "tool_changed", f"The schema of {name!r} has changed since it was asked for."
                )
        return claim._replace(approved=approved, denied=denied | dict.fromkeys(expired, _EXPIRED))

    async def _claim(self, found: _Found, decisions: entries.Resumed) -> Cell | None:
        past, conversation = found.past, self._conversation
        if self._supervisor.is_closed:
            raise _refused(
                "unavailable", f"The runtime has closed. Resume cell {past.cell_id} on another."
            )
        request = read_request(past.begun.source, conversation.limits)
        journal = self._journal(found)
        journal.add(decisions)
        past.apply(decisions)
        try:
            return await self._supervisor.resume(conversation, request, journal, past, found.state)
        except WriteConflict:
            return None

    def _journal(self, found: _Found) -> Journal:
        conversation = self._conversation
        return Journal(
            self._storage, conversation.id, found.past.cell_id, conversation.limits, found.length
        )

    async def _all(self, state: State, *also_saved_as: State) -> list[_Found]:
        names: list[str] = []
        for saved_state in state, *also_saved_as:
            names += await self._storage.names(self._conversation.id, saved_state)
        cells = [await self._find(name) for name in dict.fromkeys(names)]
        return [found for found in cells if found and found.state == state]

    async def _find(self, cell_id: str) -> _Found | None:
        session_id = self._conversation.id
        was_live = self._supervisor.is_live(session_id, cell_id)
        log = await self._storage.read(session_id, cell_id)
        if log is None or log.state not in get_args(State):
            return None
        state = cast("State", log.state)
        if was_live or self._supervisor.is_live(session_id, cell_id):
            state = "running"
        elif state == "running" and log.writer != "alive":
            state = "interrupted"
        past = JournalState(cell_id, entries.parse(log.entries, f"cell {cell_id}"))
        return _Found(past, len(log.entries), state)


def _refused(reason: Refusal, message: str) -> Refused:
    return Refused(CellError("script", f"{message} Nothing was run."), reason)
