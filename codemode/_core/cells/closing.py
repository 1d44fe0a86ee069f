"""Saves how a cell ended: as a pause, as an interruption, or for good."""

import time
from contextlib import suppress
from dataclasses import replace

from codemode._core.cells.execution import Execution
from codemode._core.cells.nested import storage_failure
from codemode._core.cells.phases import Move, Phase
from codemode._core.cells.undo import notices
from codemode._core.journal.entries import Shown, Unread
from codemode._core.journal.recorder import recallable
from codemode._core.journal.saved_results import Ending
from codemode._core.journal.writer import finishing_by
from codemode._core.report import render
from codemode._core.report.transcript import INTERRUPTED, UNSAVED, Outcome
from codemode._core.results import CellResult
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.util.tasks import log


class Closing:
    is_unattended = False
    """It paused with nobody waiting, so its result is in storage, for any replica."""
    saved_seconds: float | None = None

    def __init__(self, execution: Execution, max_tokens: int) -> None:
        self._execution, self._polls, self._max_tokens = execution, execution.polls, max_tokens
        self._conversation, self._limits = execution.conversation, execution.conversation.limits
        self._life, self._calls = execution.life, execution.calls
        self._recorder, self._transcript = execution.recorder, execution.transcript
        self._id = execution.recorder.journal.key[1]

    async def save(self, began: float, *, is_unwanted: bool) -> Outcome:
        """Call it once the execution has stopped, inside a shield."""
        await self._tell_of_undo(is_unwanted)
        ours = self._conversation
        if ours.storage.is_durable and ours.state.whole_decimals and self._transcript.calls:
            with suppress(StorageError), finishing_by(0):
                await ours.state.save_decimals()
        if self._calls.final and self._life.phase is Phase.COMPLETED:
            await self._conclude(self._calls.final[1])
        elif self._life.phase is Phase.COMPLETED and not self._calls.has_paused:
            # A forecast's notes are never read.
            self._transcript.note_shapes(set() if ours.is_for_one_cell else ours.state.shapes_told)
        journal = self._recorder.journal
        self._transcript.can_recall_calls = journal.size <= self._limits.max_recall_bytes
        if not (self._calls.has_paused or journal.may_be_saved):
            return await self._save_end(time.perf_counter() - began)
        seconds = time.perf_counter() - began
        # So that every resume gives the same text.
        self.saved_seconds = seconds if self._recorder.is_resumed else None
        return await self._save_resumable(seconds) or await self._save_end(seconds)

    async def _tell_of_undo(self, is_unwanted: bool) -> None:
        ours = self._conversation
        is_unread = is_unwanted or self._life.phase is Phase.INTERRUPTED
        is_read = not (
            is_unread or self._recorder.is_replaying or ours.is_for_one_cell or ours.is_known
        )
        if is_read and ours.dispatcher.catalog.has_undo:
            with suppress(StorageError):  # The next cell is told.
                self._transcript.notes += (await notices(ours).update(lambda _: {})).values()

    async def _conclude(self, wire: bytes) -> None:
        """Make a final tool's result the value. It is final if the model has nothing to hear."""
        transcript, self._execution.value_wire = self._transcript, wire
        if failures := self._calls.late_failures:
            heading = "the answer is not final, since these calls did not succeed:"
            transcript.notes.append("\n".join(render.list_calls(heading, failures)))
        elif transcript.has_loose_ends:
            transcript.notes.append("the answer is not final. Read the notes above.")
        value = (await values.decode_within(wire, 1 << 60))[0]
        self._life.conclude(value, is_final=not transcript.has_loose_ends)

    async def _save_resumable(self, seconds: float) -> Outcome | None:
        """Save a cell that can go on later. `None` if it cannot, or was terminated meanwhile."""
        life, recorder = self._life, self._recorder
        if self._calls.has_paused:
            life.move(Move.HOLD)
        phase, outcome = life.phase, life.outcome
        if phase is Phase.INTERRUPTED and not recorder.journal.is_full:
            self._calls.mark_may_still_run(after=recorder.journal.length)
            await (recorder.undo_claim() if recorder.is_replaying else recorder.interrupt())
            outcome = replace(outcome, note=INTERRUPTED)
        elif recorder.is_replaying and phase is not Phase.TERMINATED:
            await recorder.undo_claim()
            outcome = replace(outcome, refusal=outcome.refusal or "replay_failed")
        elif phase is Phase.PAUSED:
            outcome = await self._save_pause(seconds)
        else:
            return None
        return outcome if life.phase is phase else None

    async def _save_pause(self, seconds: float) -> Outcome:
        recorder, approvals = self._recorder, self._calls.approvals
        self._calls.mark_may_still_run(after=recorder.journal.length)
        outcome = Outcome("paused", approvals=list(approvals.values()))
        result, extent = self.last_result(outcome, seconds)
        try:
            catalog = self._conversation.dispatcher.catalog
            await recorder.pause(approvals, catalog, result, Unread(*extent))
        except StorageError as error:
            log.error("Cell %s could not pause: %s", self._id, error)
            what = "Calls need approval, but the cell could not pause"
            self._life.fail(storage_failure(what, recorder, error), by=Move.LOSE)
        if self._life.phase is Phase.PAUSED:
            if self._polls.has_reader:
                await recorder.mark_read(Shown(*extent))
            else:
                self.is_unattended = True
        return outcome

    async def _save_end(self, seconds: float) -> Outcome:
        await self._calls.abandon_paused()
        await self._write_variables()
        outcome, journal = self._life.outcome, self._recorder.journal
        self.is_unattended = False
        ending = self._ending()
        is_worth_saving = ending and (journal.is_durable or self._recorder.has_effects)
        if not (journal.may_be_saved or (is_worth_saving and not journal.is_full)):
            self._hold_for_recall(ending)
            return outcome
        result, extent = self.last_result(outcome, seconds)
        is_saved = await self._recorder.finish(result, Shown(*extent), ending=ending)
        if journal.last_write or not journal.saved or journal.is_full:
            self._hold_for_recall(ending)
        if is_saved:
            return outcome
        # If this host dies now, another will carry the cell on from what storage has.
        has_postponed = self._calls.mark_may_still_run(after=journal.saved)
        is_settled = outcome.status == "completed" and not has_postponed
        return outcome if is_settled else replace(outcome, note=UNSAVED.format(cell_id=self._id))

    async def _write_variables(self) -> None:
        if (error := self._life.outcome.error) and error.kind == "syntax":
            return
        is_sound = self._life.phase is Phase.COMPLETED or self._execution.has_failed_soundly
        await self._execution.bridge.write_variables(is_sound=is_sound)

    def _ending(self) -> Ending | None:
        """`None` if no later cell could recall this one."""
        if (printed := self._transcript.printed) is None:
            return None
        value = self._execution.value_wire if self._life.phase is Phase.COMPLETED else b""
        cut_off = {number: (call.status, call.output) for number, call in self._calls.cut_off}
        is_kept = len(value) <= self._limits.max_recall_bytes
        return Ending(value if is_kept else None, printed.take(), cut_off)

    def _hold_for_recall(self, ending: Ending | None) -> None:
        if ending:
            journal = self._recorder.journal
            is_whole = not (journal.saved or journal.is_full)
            entries = recallable(journal.unsaved) if is_whole else []
            self._conversation.hold(self._id, entries, ending, journal.size)

    def last_result(
        self, outcome: Outcome, seconds: float
    ) -> tuple[CellResult, tuple[int, list[int]]]:
        """The result for the journal. It takes nothing from whoever polls next."""
        delta, tokens = self._transcript.peek(), self._max_tokens
        return self._transcript.result(
            delta, outcome, seconds, tokens, self._execution.usage()
        ), delta.extent
