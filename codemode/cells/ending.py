"""Puts a cell's pause or end in storage."""

from codemode._tasks import log
from codemode.catalog.catalog import Catalog
from codemode.cells.calls import Calls
from codemode.cells.replay import Replay
from codemode.cells.result import CellError
from codemode.cells.saved import save_question
from codemode.cells.transcript import Outcome, Transcript
from codemode.journal.entries import Entry, Voided
from codemode.journal.writer import Journal, State
from codemode.storage.base import StorageError


async def save_ending(
    outcome: Outcome,
    seconds: float,
    *,
    calls: Calls,
    transcript: Transcript,
    journal: Journal,
    replay: Replay | None,
    catalog: Catalog,
) -> Outcome:
    """Give the outcome that holds: a cell that cannot be saved cannot pause."""
    if replay and not replay.has_caught_up:
        await _save(journal, replay.state_before, [Voided()])
        return outcome
    if outcome.status == "paused":
        asked_before = replay.past.asked if replay else {}
        approvals = calls.approvals
        outcome = Outcome("paused", approvals=list(approvals.values()))
        questions = [
            save_question(number, approval, catalog)
            for number, approval in approvals.items()
            if approval.id not in asked_before
        ]
        if await _save(journal, "paused", [*questions, *transcript.as_entries(outcome, seconds)]):
            return outcome
        cause = "it is over max_journal_bytes" if journal.is_full else "storage failed"
        message = f"Calls need approval, but the cell could not pause, since {cause}."
        outcome = Outcome(
            "failed", error=CellError("limit" if journal.is_full else "crash", message)
        )
    await calls.abandon_paused()
    if journal.saved:
        await _save(journal, "ended", transcript.as_entries(outcome, seconds))
    return outcome


async def _save(journal: Journal, state: State, closing: list[Entry]) -> bool:
    try:
        await journal.save(state, closing)
    except StorageError as error:
        log.error("The end of a cell could not be saved: %s", error)
        return False
    return True
