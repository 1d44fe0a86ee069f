"""A session's cells that are in storage: paused, interrupted, ended, or running elsewhere."""

import json
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import anyio

from codemode.catalog.approval import schema_digest
from codemode.cells import report
from codemode.cells.cell import Cell
from codemode.cells.conversation import Conversation
from codemode.cells.request import Refused, read_request
from codemode.cells.result import CellError, CellResult
from codemode.cells.saved import save_question, save_result, saved_result
from codemode.cells.supervisor import Supervisor, new_cell_id
from codemode.journal import entries
from codemode.journal.files import to_text
from codemode.journal.past import Past
from codemode.journal.writer import Journal, Taken
from codemode.tools.call import Approval, ToolCall

_FIRST_POLL_SECONDS, _MAX_POLL_SECONDS = 0.005, 0.5
_EXPIRED = "nobody decided before the approval expired"


@dataclass(slots=True)
class _Found:
    past: Past
    length: int
    state: str
    """"paused", "ended", "running" (here or elsewhere), or "interrupted"."""


class SavedCells:
    def __init__(self, supervisor: Supervisor, conversation: Conversation) -> None:
        self._supervisor = supervisor
        self._conversation = conversation
        self._storage = conversation.storage

    async def pending(self) -> list[Approval]:
        return [
            found.past.approval(asked)
            for found in await self._all("paused", "paused")
            for asked in found.past.undecided
            if asked.expires_at > time.time()
        ]

    async def interrupted(self) -> list[str]:
        return [found.past.cell_id for found in await self._all("running", "interrupted")]

    async def look(self, cell_id: str, *, terminate: bool) -> CellResult | None:
        """What `wait` says of a cell that is not running here. `None` if there is none."""
        while found := await self._find(cell_id):
            if found.state == "ended":
                return saved_result(found.past)
            if found.state == "running":
                raise _refused(f"Cell {cell_id} is running on another replica. Wait for it there.")
            if not terminate:
                if found.state == "interrupted":
                    raise _refused(f"Cell {cell_id} was interrupted. The host must resume it.")
                return report.bare("paused", cell_id, saved_result(found.past).approvals)
            result = report.bare("terminated", cell_id)
            try:
                await self._journal(found).save("ended", [save_result(result)])
            except Taken:
                continue
            return result
        return None

    async def resume(
        self, cell_id: str, approve: Iterable[str], deny: Mapping[str, str]
    ) -> Cell | CellResult:
        """Claim the cell and start it again, or give the result of the resume that did."""
        claim = entries.Resumed(os.urandom(8).hex(), list(approve), dict(deny))
        named = [*claim.approved, *claim.denied]
        if both := set(claim.approved) & set(claim.denied):
            raise _refused(f"Approval {min(both)} is both approved and denied.")
        limits, pause = self._conversation.limits, _FIRST_POLL_SECONDS
        patience = limits.wall_seconds if limits.yield_seconds is None else limits.yield_seconds
        deadline = anyio.current_time() + patience
        while found := await self._find(cell_id):
            past = found.past
            if strange := [id for id in named if id not in past.asked]:
                raise _refused(f"Cell {cell_id} has no approval {strange[0]!r:.100}.")
            open_ids = [id for id in named if id not in past.decided]
            if named and not open_ids:
                place = max(past.decided[id] for id in named)
                if place < len(past.results):
                    return saved_result(past, place)
            if found.state == "ended" and open_ids:
                raise _refused(f"Cell {cell_id} has ended, so {open_ids[0]} is void.")
            if found.state == "running":
                if anyio.current_time() >= deadline:
                    return report.bare("running", cell_id)
                await anyio.sleep(pause := min(2 * pause, _MAX_POLL_SECONDS))
                continue
            decisions = self._checked(claim, past, open_ids)
            if found.state == "ended" or (
                found.state == "paused" and not (decisions.approved or decisions.denied)
            ):
                return saved_result(past)
            if cell := await self._claim(found, decisions):
                return cell
        raise _refused(f"There is no cell {cell_id!r:.100} to resume in this session.")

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
        journal.add(save_result(report.bare("paused", cell_id, [approval])))
        await journal.save("paused")

    def _checked(self, claim: entries.Resumed, past: Past, open_ids: list[str]) -> entries.Resumed:
        """The decisions that are new, if they can all be carried out."""
        expired = {a.approval_id for a in past.undecided if a.expires_at <= time.time()}
        if late := expired.intersection(open_ids):
            raise _refused(f"Approval {min(late)} has expired.")
        approved = [id for id in claim.approved if id in open_ids]
        for asked in (past.asked[id] for id in approved):
            tool = self._conversation.dispatcher.catalog.find(asked.tool)
            if tool is None or tool.name != asked.tool:
                raise _refused(
                    f"The tool {asked.tool!r} is gone, or this session does not allow it."
                )
            if schema_digest(tool) != asked.schema_digest:
                raise _refused(f"The schema of {asked.tool!r} has changed since it was asked for.")
        denied = {id: str(reason or "") for id, reason in claim.denied.items() if id in open_ids}
        return claim._replace(approved=approved, denied=denied | dict.fromkeys(expired, _EXPIRED))

    async def _claim(self, found: _Found, decisions: entries.Resumed) -> Cell | None:
        past, conversation = found.past, self._conversation
        request = read_request(past.begun.source, conversation.limits)
        journal = self._journal(found)
        journal.add(decisions)
        # Marked first, or another task could take our claim for that of a cell that died here.
        claims, key = self._supervisor.claims, (conversation.id, past.cell_id)
        claims.append(key)
        try:
            await journal.save()
        except Taken:
            return None
        finally:
            claims.remove(key)
        past.apply(decisions)
        return self._supervisor.resume(conversation, request, journal, past, found.state)

    def _journal(self, found: _Found) -> Journal:
        conversation = self._conversation
        return Journal(
            self._storage, conversation.id, found.past.cell_id, conversation.limits, found.length
        )

    async def _all(self, stored_state: str, state: str) -> list[_Found]:
        names = await self._storage.names(self._conversation.id, stored_state)
        return [
            found for name in names if (found := await self._find(name)) and found.state == state
        ]

    async def _find(self, cell_id: str) -> _Found | None:
        session_id = self._conversation.id
        was_live = self._supervisor.is_live(session_id, cell_id)
        log = await self._storage.read(session_id, cell_id)
        if log is None or log.state not in ("running", "paused", "ended"):
            return None
        state = log.state
        if was_live or self._supervisor.is_live(session_id, cell_id):
            state = "running"
        elif state == "running" and log.writer != "alive":
            state = "interrupted"
        past = Past(cell_id, entries.parse(log.entries, f"cell {cell_id}"))
        return _Found(past, len(log.entries), state)


def _refused(reason: str) -> Refused:
    return Refused(CellError("script", f"{reason} Nothing was run."))
