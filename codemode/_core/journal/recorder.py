"""All that a cell takes from outside, or does to it, passes through its recorder.

What the journal already has is checked and given back, and nothing is run for it. The rest is
done for real, and added. A new cell is the case in which the journal has nothing yet.
"""

import json
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

import anyio

from codemode._core.calls.approval import Decision, meaning_of
from codemode._core.calls.dispatcher import NO_PRIOR, Prior
from codemode._core.calls.outcome import Answer, Entered, Failed, Returned
from codemode._core.catalog.catalog import Catalog
from codemode._core.journal import entries
from codemode._core.journal.consent import Consents
from codemode._core.journal.saved_results import Ending, save_result
from codemode._core.journal.state import JournalState, fill_in
from codemode._core.journal.writer import Journal, State, finishing_by
from codemode._core.limits import Limits
from codemode._core.results import CellResult
from codemode._core.sandbox import protocol
from codemode._core.sandbox.protocol import (
    Call,
    CallResult,
    Conclude,
    Enter,
    Forget,
    Reject,
    Resolve,
)
from codemode._core.storage.base import StorageError
from codemode._core.storage.claims import WriteConflict
from codemode._core.tools import values
from codemode._core.tools.call import Approval, ToolCall
from codemode._core.tools.preview import preview
from codemode._core.util.steps import offload
from codemode._core.util.text import size_of

_LONG_TEXT_BYTES = 1 << 14
_RECALLABLE = frozenset(
    {
        entries.Begun,
        entries.Issued,
        entries.Started,
        entries.Withdrawn,
        entries.Ran,
        entries.Gave,
        entries.Ended,
        entries.SavedEnded,
    }
)


class Diverged(Exception):
    def __init__(self, difference: str) -> None:
        super().__init__(f"The replay diverged from the journal: {difference}. Nothing was run.")


class Recorder:
    def __init__(
        self, journal: Journal, past: JournalState, limits: Limits, resumed_from: State | None
    ) -> None:
        self.journal, self.past = journal, past
        self.is_resumed = resumed_from is not None
        self.deadline = anyio.current_time() + limits.wall_seconds
        self._undo_to = resumed_from  # Until the replay has caught up.
        self._answers = deque(past.answers)
        self._writes_to_skip = past.stores
        self._asked = {asked.call: asked for asked in past.asked.values()}
        self.consents = Consents(past)
        self.run = f"{journal.key[1]}/{journal.saved}"
        """No other run of any cell has it."""
        self.has_effects = False
        """Whether it has added a call that can be taken back."""
        self._marked_started: set[int] = set()
        self.outcomes: set[int] = set()
        """The calls whose handlers' results it has added."""
        self.has_own_inputs = True
        """False where middleware may have changed the input in a call's record."""
        self._sources: dict[str, str] = {}  # The last that was added for each saved cell.

    @classmethod
    def begin(cls, journal: Journal, begun: entries.Begun, limits: Limits) -> "Recorder":
        journal.add(begun, len(begun.source))
        return cls(journal, JournalState(journal.key[1], [begun], journal.key[0]), limits, None)

    # The replay.

    @property
    def is_replaying(self) -> bool:
        return self._undo_to is not None

    @property
    def undoes_to(self) -> State | None:
        """What the cell goes back to, if its replay does not catch up."""
        return self._undo_to

    def trace(self) -> str:
        """What the worker needs to repeat its clock and timers. Empty for a new cell."""
        past = self.past
        trace = [len(past.ended), past.clock_reads, past.timers]
        return json.dumps(trace) if self.is_resumed else ""

    def past_results(self) -> Iterator[CallResult]:
        return map(_as_message, self.past.ended.values())

    def catch_up(self, calls_made: int) -> None:
        if calls_made < len(self.past.issued):
            missing = _shown(*self.past.issued[calls_made])
            raise Diverged(f"call {calls_made + 1} was {missing}, and is now not made")
        self._undo_to = None

    def check_failure(self, calls_made: int, message: str) -> None:
        """A cell may have been about to fail when its host died, but not one that paused."""
        if self._undo_to == "paused" or calls_made < len(self.past.issued):
            raise Diverged(f"the cell now fails after {calls_made} calls ({message[:200]})")
        self._undo_to = None

    # Calls.

    def issue(self, number: int, message: Call, call: ToolCall) -> Prior | entries.Ended:
        """Say what is known of a call. If it had ended, its record is given to `fill_in`."""
        past = self.past
        if number > len(past.issued):
            self.journal.add(tuple.__new__(entries.Issued, message), len(message.value))
        elif not _is_same(before := past.issued[number - 1], message):
            was, now = _shown(*before), _shown(message.name, message.value)
            raise Diverged(f"call {number} was {was}, and is now {now}")
        if not self.is_resumed:
            return NO_PRIOR
        asked = self._asked.get(number)
        is_edited = asked is not None and asked.approval_id in past.unedited
        if ended := past.ended.get(number):
            fill_in(call, ended)
            if asked and is_edited and asked.tool == ended.name:
                call.input = values.decode(asked.input)
            return ended
        may_have_run, settled = number in past.started, past.settled.get(number)
        if asked is None:
            is_new = not may_have_run and settled is None
            return NO_PRIOR if is_new else Prior(may_have_run, settled=settled or None)
        prior = self.prior_of(asked)._replace(may_have_run=may_have_run, settled=settled or None)
        if past.begun.is_direct and prior.approval:
            call.input = prior.approval.input
        return prior

    def prior_of(self, asked: entries.Asked) -> Prior:
        past, id = self.past, asked.approval_id
        decision = Decision(past.denials.get(id), asked.schema_digest, id in past.unedited)
        return Prior(False, past.approval(asked), decision if id in past.decided else None)

    def add(self, entry: entries.Used | entries.Ran | entries.Gave) -> None:
        self.journal.add(entry, len(entry[-1]))
        if isinstance(entry, entries.Used):
            self.past.apply(entry)
        self.has_effects |= isinstance(entry, entries.Ran)

    async def start(self, number: int) -> None:
        """A handler may run only once this has returned, so that no crash can make it run twice."""
        self.journal.add(entries.Started(number))
        self._marked_started.add(number)
        await self.journal.save()

    def end(self, number: int, call: ToolCall, answer: Answer, *, is_final: bool) -> CallResult:
        """Add a call's result, or a saved cell's source, and give it as the worker takes it."""
        match answer:
            case Returned():
                message = entries.FINAL if is_final else ""
                self.outcomes.add(number)
            case Failed():
                message = answer.message
            case Entered(source):
                message = "" if self._sources.get(call.name) == source else source
                self._sources[call.name] = source
        wire, began = answer.wire, call.started_at.timestamp()
        ended = entries.Ended(number, call.name, call.status, message, wire, began, call.duration)
        self.journal.add(ended, len(wire) + size_of(message) if message else len(wire))
        self._marked_started.discard(number)
        is_long = len(wire) > _LONG_TEXT_BYTES and not is_final
        text = answer.value if is_long and type(answer) is Returned else None
        if type(text) is str and "\0" not in text:
            return protocol.ResolveText(number, text)
        return _as_message(ended)

    def end_saved(self, number: int, call: ToolCall, reply: bytes) -> bool:
        """Add how a saved cell ended. False if it had ended before the replay."""
        if is_new := number not in self.past.outcomes:
            message = "" if call.success else call.output
            ended = entries.SavedEnded(number, call.status, message, reply, call.duration)
            self.journal.add(ended, len(reply) + size_of(message))
        return is_new

    def leave_open(self, number: int, *, has_started: bool) -> None:
        """A resume runs a call that has no result if, and only if, it never began."""
        if has_started != (number in self._marked_started):
            self.journal.add(entries.Started(number) if has_started else entries.Withdrawn(number))

    # The rest that a cell takes or changes.

    def note(self, message: protocol.ClockRead | protocol.TimerFired) -> None:
        kind = entries.ClockRead if isinstance(message, protocol.ClockRead) else entries.TimerFired
        self.journal.add(kind._make(message))

    async def read(self, look_up: Callable[[], Awaitable[bytes]]) -> bytes:
        if self._answers:
            return self._answers.popleft()
        answer = await look_up()
        self.journal.add(entries.Answered(answer), len(answer))
        return answer

    async def write(self, apply: Callable[[], Awaitable[object]]) -> None:
        if self._writes_to_skip:
            self._writes_to_skip -= 1
            return
        journal = self.journal
        with finishing_by(self.deadline):
            if journal.is_durable and journal.may_be_saved and not journal.is_full:
                await journal.save()  # A replay must arrive at this same write.
            await apply()
        journal.add(entries.Stored())

    # Claims and endings.

    async def claim(self) -> None:
        """Take a saved cell. Of several who try, all but one get `WriteConflict`."""
        assert self._undo_to
        try:
            await self.journal.save()
        except BaseException as error:
            if self.journal.unconfirmed and not isinstance(error, WriteConflict):
                self.journal.close_later(self._undo_to, [entries.Voided()])
            raise

    async def undo_claim(self) -> None:
        """The replay did not catch up, so the cell goes back to what it was."""
        assert self._undo_to
        await self.journal.close(self._undo_to, [entries.Voided()], self.deadline)

    async def interrupt(self) -> None:
        await self.journal.close("interrupted", [], self.deadline)

    async def pause(
        self,
        approvals: Mapping[int, Approval],
        catalog: Catalog,
        result: CellResult,
        *marks: entries.Unread,
    ) -> None:
        with finishing_by(self.deadline):
            questions = [
                await question(number, approval, catalog)
                for number, approval in approvals.items()
                if approval.id not in self.past.asked or approval.id in self.past.foreseen
            ]
            await self.journal.save("paused", [*questions, *marks, await self._saved(result)])

    async def mark_read(self, shown: entries.Shown) -> None:
        """Someone has read the result of the pause. If this fails, it is shown twice."""
        with suppress(StorageError), finishing_by(self.deadline):
            await self.journal.save("paused", [shown])

    async def finish(
        self, result: CellResult, *marks: entries.Shown, ending: Ending | None = None
    ) -> bool:
        """Save the end. If this gives `False`, someone may yet carry the cell on."""
        with anyio.CancelScope(shield=True):
            closing: list[entries.Entry] = [*marks, await self._saved(result, ending)]
        if self.journal.may_be_saved:
            return await self.journal.close("ended", closing, self.deadline)
        if ending:  # Nothing can resume it, so only some entries are worth the write.
            self.journal.unsaved[:] = recallable(self.journal.unsaved)
            await self.journal.close("ended", closing, 0)
        return True

    async def _saved(self, result: CellResult, ending: Ending | None = None) -> entries.Result:
        is_whole = not (self.journal.is_full or self.past.begun.is_direct)
        outputs = self.outcomes if is_whole else set()
        inputs = outputs if self.has_own_inputs else ()
        parts = [result.value, *([call.input, call.output] for call in result.calls)]
        return await offload(
            partial(save_result, result, ending, inputs, outputs), values.size_of(parts)
        )


def recallable(journal: Iterable[entries.Entry]) -> list[entries.Entry]:
    """Keep what `recall()` and `undo` read."""
    return [entry for entry in journal if type(entry) in _RECALLABLE]


async def question(number: int, approval: Approval, catalog: Catalog) -> entries.Asked:
    tool, wire = catalog.find(approval.tool), values.encode(approval.input)[1]
    meaning = await meaning_of(tool, approval.input) if tool else ""
    expiry, defaults = approval.expires_at.timestamp(), values.encode(approval.defaults)[1]
    about = (
        approval.description,
        str(approval.reason),
        approval.asked_at.timestamp() if approval.asked_at else 0.0,
    )
    return entries.Asked(
        number, approval.id, approval.tool, wire, meaning, expiry, defaults, *about
    )


def _as_message(ended: entries.Ended) -> CallResult:
    if ended.status == "ok":
        return (Conclude if ended.message == entries.FINAL else Resolve)(ended.call, ended.value)
    if ended.status == "running":
        return Enter(ended.call, ended.name, ended.message, ended.value)
    if ended.status == "cancelled":
        return Forget(ended.call)
    return Reject(ended.call, ended.message, ended.value)


def _is_same(before: entries.Issued, now: Call) -> bool:
    """A journal that has been through a file may spell the same JSON otherwise."""
    is_equal = before.input == now.value or _respelt(before.input) == _respelt(now.value)
    return before.name == now.name and is_equal


def _respelt(wire: bytes) -> str:
    return repr(json.loads(wire or "{}", parse_int=float))


def _shown(name: str, wire: bytes) -> str:
    return f"{values.well_formed(name)}({preview(values.decode(wire)) if wire else ''})"
