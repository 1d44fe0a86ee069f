"""What a journal says of its cell."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from codemode.durable.entries import (
    Answered,
    Asked,
    Begun,
    ClockRead,
    Ended,
    Entry,
    Issued,
    Result,
    Resumed,
    Shown,
    Started,
    Stored,
    TimerFired,
    Unread,
    Voided,
    Withdrawn,
)
from codemode.storage.base import StorageError
from codemode.tools import values
from codemode.tools.call import Approval


@dataclass(slots=True)
class Seen:
    """What has been handed out in results, and so is not shown again."""

    outputs: int = 0
    calls: set[int] = field(default_factory=set)


class JournalState:
    def __init__(self, cell_id: str, entries: Sequence[Entry]) -> None:
        if not entries or not isinstance(entries[0], Begun):
            raise StorageError(f"The journal of cell {cell_id} is corrupt: it has no beginning.")
        self.cell_id = cell_id
        self.begun = entries[0]
        self.issued: list[Issued] = []
        self.started: set[int] = set()
        self.ended: dict[int, Ended] = {}
        self.answers: list[bytes] = []
        self.stores = 0
        self.clock_reads: list[ClockRead] = []
        self.timers: list[TimerFired] = []
        self.seen = Seen()
        self.unread: Unread | None = None
        self.asked: dict[str, Asked] = {}
        self.denials: dict[str, str] = {}
        self.decided: dict[str, int] = {}
        """For each approval, the place in `results` of what its resume led to, or will."""
        self.results: list[Result] = []
        for entry in _without_voided(entries[1:]):
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        match entry:
            case Issued():
                self.issued.append(entry)
            case Started(call):
                self.started.add(call)
            case Withdrawn(call):
                self.started.discard(call)
            case Ended():
                self.ended[entry.call] = entry
            case Answered(value):
                self.answers.append(value)
            case Stored():
                self.stores += 1
            case ClockRead():
                self.clock_reads.append(entry)
            case TimerFired():
                self.timers.append(entry)
            case Shown(outputs, calls):
                self.seen.outputs = outputs
                self.seen.calls.update(calls)
                self.unread = None
            case Unread():
                self.unread = entry
            case Asked():
                self.asked[entry.approval_id] = entry
                self.started.discard(entry.call)  # That start was of a call that middleware added.
            case Resumed(_, approved, denied):
                self.decided |= dict.fromkeys([*approved, *denied], len(self.results))
                self.denials |= denied
                self.unread = None
            case Result():
                self.results.append(entry)

    @property
    def undecided(self) -> list[Asked]:
        return [asked for asked in self.asked.values() if asked.approval_id not in self.decided]

    def call_id(self, number: int) -> str:
        return self.begun.exec_id if self.begun.is_direct else f"{self.begun.exec_id}/code-{number}"

    def approval(self, asked: Asked) -> Approval:
        return Approval(
            id=asked.approval_id,
            tool=asked.tool,
            input=values.decode(asked.input),
            expires_at=datetime.fromtimestamp(asked.expires_at, UTC),
            cell_id=self.cell_id,
            call_id=self.call_id(asked.call),
        )


def _without_voided(entries: Sequence[Entry]) -> list[Entry]:
    kept: list[Entry] = []
    last_resume = len(entries)
    for entry in entries:
        if isinstance(entry, Resumed):
            last_resume = len(kept)
        if isinstance(entry, Voided):
            del kept[last_resume:]
        else:
            kept.append(entry)
    return kept
