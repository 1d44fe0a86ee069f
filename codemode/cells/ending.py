"""Puts a cell's pause or end in storage."""

from codemode._util.tasks import log
from codemode.catalog.catalog import Catalog
from codemode.cells.calls import Calls
from codemode.cells.result import CellError
from codemode.durable.entries import Voided
from codemode.durable.recorder import Replay
from codemode.durable.results import save_question
from codemode.durable.writer import Journal
from codemode.report.transcript import INTERRUPTED, Outcome, Transcript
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
    is_terminated = outcome.status == "terminated" and outcome is not INTERRUPTED
    if replay and not replay.has_caught_up and not is_terminated:
        await journal.close(replay.state_before, [Voided()])
        return outcome
    if outcome is INTERRUPTED and not journal.is_full:
        await journal.close("interrupted", [])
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
        try:
            await journal.save("paused", [*questions, *transcript.as_entries(outcome, seconds)])
            return outcome
        except StorageError as error:
            log.error("A cell could not pause: %s", error)
        cause = "it is over max_journal_bytes" if journal.is_full else "storage failed"
        message = f"Calls need approval, but the cell could not pause, since {cause}."
        outcome = Outcome(
            "failed", error=CellError("limit" if journal.is_full else "crash", message)
        )
    await calls.abandon_paused()
    if journal.may_be_saved:
        await journal.close("ended", transcript.as_entries(outcome, seconds))
    return outcome
