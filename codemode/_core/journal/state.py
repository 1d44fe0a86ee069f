"""What a journal says of its cell. The records of its calls are views of this."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, cast

from codemode._core.calls.outcome import STATUS_MESSAGES
from codemode._core.history.record import Record, Run
from codemode._core.journal.entries import (
    Answered,
    Asked,
    Begun,
    ClockRead,
    Edited,
    Ended,
    Entry,
    Gave,
    Granted,
    Issued,
    Planned,
    Ran,
    Result,
    Resumed,
    SavedEnded,
    Settled,
    Shown,
    Signed,
    Started,
    Stored,
    TimerFired,
    Unread,
    Used,
    Voided,
    Withdrawn,
)
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.call import (
    Approval,
    CallStatus,
    DecisionRecord,
    How,
    ToolCall,
    decision_for,
    decision_on,
)

EXPIRED = "nobody decided before the approval expired"


@dataclass(slots=True)
class Seen:
    """What has been handed out in results, and so is not shown again."""

    outputs: int = 0
    calls: set[int] = field(default_factory=set)


class Effect(NamedTuple):
    ran: Ran
    result: bytes
    claim: Resumed | None
    """Of the run that had it."""


class JournalState:
    def __init__(self, cell_id: str, entries: Sequence[Entry], session_id: str = "") -> None:
        if not entries or not isinstance(entries[0], Begun):
            raise StorageError(f"The journal of cell {cell_id} is corrupt: it has no beginning.")
        self.cell_id, self.session_id = cell_id, session_id
        self.begun = entries[0]
        self.issued: list[Issued] = []
        self.started: set[int] = set()
        self.ended: dict[int, Ended] = {}
        self.outcomes: dict[int, Ended] = {}
        """Like `ended`, but for a saved cell it has the end, or nothing, in place of the start."""
        self.answers: list[bytes] = []
        self.stores = 0
        self.clock_reads: list[ClockRead] = []
        self.timers: list[TimerFired] = []
        self.seen = Seen()
        self.unread: Unread | None = None
        self.asked: dict[str, Asked] = {}
        """With the arguments that were approved, where a person edited them."""
        self.unedited: dict[str, bytes] = {}
        """For each of those, the arguments that were asked about."""
        self.claim: Resumed | None = None
        self.signers: dict[str, str] = {}
        """Who made each claim, by its token."""
        self.claims: dict[str, str] = {}
        """For each approval or cut-off call that was decided, the token of that claim."""
        self.has_plan = False
        self.foreseen: set[str] = set()
        self.grants: dict[str, tuple[Granted, str | None]] = {}
        """By tool, each with who gave it."""
        self.granted: set[str] = set()
        """The ids of the pending approvals that a grant answered."""
        self.ever_granted: set[str] = set()
        self.settled: dict[int, bytes] = {}
        self.settlements: dict[str, Settled] = {}
        """By the id of the call, and by that of the attempt."""
        self._attempts = Counter[int]()
        self._gave_before: set[int] = set()
        self.running: dict[int, Ran] = {}
        self.effects: list[Effect] = []
        """What can be taken back, oldest first."""
        self.returned: set[int] = set()
        """Calls whose handlers returned, though the cell may have got an error."""
        self.ends_before: list[int] = []
        """For each call, how many had ended when it was made."""
        self.denials: dict[str, str] = {}
        self.decided: dict[str, int] = {}
        """For each approval, the place in `results` of what its resume led to, or will."""
        self.results: list[Result] = []
        for entry in without_voided(entries[1:]):
            self.apply(entry)

    def apply(self, entry: Entry) -> None:
        match entry:
            case Issued():
                self.issued.append(entry)
                self.ends_before.append(len(self.ended))
            case Started(call):
                self.started.add(call)
            case Ran(call):
                self.running[call] = entry
            case Gave(call, value):
                self.returned.add(call)
                if value and (ran := self.running.pop(call, None)):
                    if call in self._gave_before:  # Done again after a crash, it is one effect.
                        self.effects = [
                            e for e in self.effects if e.ran != ran or e.claim is self.claim
                        ]
                    self.effects.append(Effect(ran, value, self.claim))
            case Withdrawn(call):
                self.started.discard(call)
            case Ended():
                self.ended[entry.call] = entry
                if entry.status != "running":
                    self.outcomes[entry.call] = entry
            case SavedEnded(call) if call in self.ended:
                self.outcomes[call] = self.ended[call]._replace(**entry._asdict())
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
                (self.foreseen.discard if entry.call else self.foreseen.add)(entry.approval_id)
            case Planned():
                self.has_plan = True
            case Used(call, id):
                self.asked[id] = self.asked[id]._replace(call=call)
            case Resumed(token, approved, denied):
                self._gave_before = self.returned - self.ended.keys()
                self.claims |= dict.fromkeys([*approved, *denied], token)
                for id in denied:
                    self.grants.pop(self.asked[id].tool, None)
                self.decided |= dict.fromkeys([*approved, *denied], len(self.results))
                self.denials |= denied
                self.unread, self.claim = None, entry
            case Signed(by) if self.claim:
                self.signers[self.claim.token] = by
            case Granted(tools, approved) if self.claim:
                self.grants |= dict.fromkeys(tools, (entry, self.signers.get(self.claim.token)))
                self.granted.update(approved)
                self.ever_granted.update(tools)
            case Settled(call, value) if self.claim:
                self.settled[call] = value
                self.started.discard(call)
                for id in self.call_id(call), self.attempt_id(call):
                    self.settlements[id] = entry
                    self.claims[id], self.decided[id] = self.claim.token, len(self.results)
                self._attempts[call] += 1
            case Edited(id, input, digest):
                self.grants.pop(self.asked[id].tool, None)
                self.unedited[id] = self.asked[id].input
                self.asked[id] = self.asked[id]._replace(input=input, schema_digest=digest)
            case Result():
                self.results.append(entry)

    @property
    def undecided(self) -> list[Asked]:
        """The questions at which the cell has stopped."""
        return [a for a in self.asked.values() if a.call and a.approval_id not in self.decided]

    @property
    def shown_source(self) -> str:
        """The code that a person is shown. That of a direct call is ours, and so is left out."""
        return "" if self.begun.is_direct else self.begun.source

    @property
    def cut_off(self) -> dict[str, int]:
        """The calls that began and have no end, by their ids."""
        return {self.call_id(number): number for number in sorted(self.started - set(self.ended))}

    def attempt_id(self, number: int) -> str:
        """Give what `retry` must name. A request that is repeated thus runs nothing twice."""
        before = self._attempts[number]
        return f"{self.call_id(number)}/{before + 1}" if before else self.call_id(number)

    def signer_of(self, id: str) -> str | None:
        return None if self.denials.get(id) == EXPIRED else self.signers.get(self.claims[id])

    def call_key(self, number: int) -> str:
        """The call's `ctx.call_id`."""
        key = self.begun.key
        return key if self.begun.is_direct else f"{key}/code-{number}"

    def call_id(self, number: int) -> str:
        """The id of the call's record."""
        return self.begun.exec_id if self.begun.is_direct else self.call_key(number)

    def approval(self, asked: Asked) -> Approval:
        return Approval(
            id=asked.approval_id,
            tool=asked.tool,
            input=values.decode(asked.input),
            defaults=values.decode(asked.defaults),
            expires_at=datetime.fromtimestamp(asked.expires_at, UTC),
            cell_id=self.cell_id,
            call_id=self.call_id(asked.call) if asked.call else "",
            session_id=self.session_id,
            description=asked.description,
            source=self.shown_source,
            reason=asked.reason,
            asked_at=datetime.fromtimestamp(asked.asked_at, UTC) if asked.asked_at else None,
        )

    def edited_input(self, number: int, tool: str) -> bytes | None:
        """The arguments with which a call ran, if they were edited or it was a direct one."""
        for asked in map(self.asked.get, self.asked if self.begun.is_direct else self.unedited):
            if asked and (asked.call, asked.tool) == (number, tool):
                return asked.input
        return None

    def input_of(self, number: int, tool: str) -> bytes:
        return self.edited_input(number, tool) or self.issued[number - 1].input or b"{}"

    def decisions(self) -> list[DecisionRecord]:
        """List those of the last claim. One that was made ahead counts once a call has used it."""
        if not (claim := self.claim):
            return []
        records = [
            self.decision(id) for id in [*claim.approved, *claim.denied] if self.asked[id].call
        ]
        for number, value in self.settled.items():
            if self.claims[id := self.call_id(number)] == claim.token:
                how: How = "settle" if value else "retry"
                records.append(decision_for(call_in(self, number), how, self.signer_of(id)))
        return records

    def decision(self, id: str) -> DecisionRecord:
        approval = self.approval(self.asked[id])
        how = "plan" if id in self.foreseen else "grant" if id in self.granted else "asked"
        others: dict[str, Any] = {"by": self.signer_of(id), "how": how}
        if id in self.unedited:
            others |= {
                "input": values.decode(self.unedited[id]),
                "edit": approval.input,
                "is_edited": True,
            }
        return decision_on(approval, self.denials.get(id), **others)

    def edits(self) -> dict[int, DecisionRecord]:
        """By call, each decision that changed its arguments."""
        return {n: self.decision(id) for id in self.unedited if (n := self.asked[id].call)}


def without_voided(entries: Sequence[Entry]) -> list[Entry]:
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


def new_run(past: JournalState, number: int, *, is_claimed: bool = True) -> Record:
    """The cell's record for history, with only a run that begins now."""
    decisions = past.decisions() if is_claimed else []
    return Record(
        session_id=past.session_id,
        cell_id=past.cell_id,
        call_id=past.begun.exec_id,
        source=None if past.begun.is_direct else past.begun.source,
        is_direct=past.begun.is_direct,
        runs=[Run(number=number, started_at=datetime.now(UTC), decisions=decisions)],
    )


def calls_in(past: JournalState) -> list[ToolCall]:
    """A direct call has only its question in the journal, until it is resumed."""
    if past.begun.is_direct and not past.issued:
        status: CallStatus = "not_started"
        return [
            ToolCall(
                id=a.call_id,
                name=a.tool,
                input=a.input,
                output=STATUS_MESSAGES[status],
                status=status,
            )
            for a in (past.approval(asked) for asked in past.asked.values() if asked.call)
        ]
    return [call_in(past, number) for number in range(1, len(past.issued) + 1)]


def call_in(past: JournalState, number: int) -> ToolCall:
    name = values.well_formed(past.issued[number - 1].name)
    call = ToolCall(id=past.call_id(number), name=name, input=None)
    if ended := past.outcomes.get(number):
        fill_in(call, ended)
        if call.success:
            call.output = values.decode(ended.value)
    else:
        call.status = open_status(past, number)
        call.output = STATUS_MESSAGES[call.status]
    call.input = values.decode(past.input_of(number, call.name))
    return call


def open_status(past: JournalState, number: int) -> CallStatus:
    """Of a call that has no result."""
    if number in past.ended:
        return "cancelled"  # A saved cell that was under way.
    return "unknown" if number in past.started or past.settled.get(number) else "not_started"


def fill_in(call: ToolCall, ended: Ended) -> None:
    """All but the output of a call that succeeded, which may be long to decode."""
    call.name, call.status = ended.name, cast("CallStatus", ended.status)
    if call.status not in ("running", "ok"):
        call.output = ended.message
    call.started_at = datetime.fromtimestamp(ended.started_at, UTC)
    call.duration = ended.duration
