"""The tool calls of a cell: how each is begun, answered and recorded."""

import math
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

from codemode._core.calls.dispatcher import NO_PRIOR, Prior
from codemode._core.calls.outcome import (
    Entered,
    Failed,
    NotStarted,
    Paused,
    Returned,
    cut_off,
    record,
)
from codemode._core.calls.runner import Runner
from codemode._core.catalog.names import alias_of
from codemode._core.cells.conversation import Conversation
from codemode._core.cells.events import Events
from codemode._core.cells.nested import NestedCall, storage_failure
from codemode._core.cells.worker import WorkerLease
from codemode._core.journal import entries
from codemode._core.journal.recorder import Recorder
from codemode._core.report.transcript import Transcript
from codemode._core.results import CellError
from codemode._core.sandbox.protocol import (
    Call,
    CallResult,
    Conclude,
    Hold,
    ProtocolError,
    SavedEnded,
)
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.call import Approval, DecisionRecord, ToolCall
from codemode._core.util import steps
from codemode._core.util.long_json import USUAL_GROWTH, footprint
from codemode._core.util.tasks import log
from codemode._core.util.text import shorten

_CUT = "[cut: over max_recorded_bytes]"
_MAX_MESSAGE = 21_000
_MAX_WEIGHED_AT_ONCE = 2 << 20
_MAX_SHORT_MESSAGE = 200
_TOO_MANY = (
    "The cell went over max_calls ({:,}). Make fewer calls, or spread them over several cells."
)
_NO_ROOM = (
    "Arguments of unfinished calls are over memory_bytes ({:,}) in the host. "
    "Send less, or await some calls before making more."
)
_POSTPONED = "it may yet run, if the host carries this cell on. Do not repeat it"


class Calls(Runner[NestedCall]):
    def __init__(
        self,
        conversation: Conversation,
        recorder: Recorder,
        lease: WorkerLease,
        transcript: Transcript,
        events: Events | None,
        fail_cell: Callable[[CellError], None],
        new_call: Callable[..., NestedCall],
    ) -> None:
        super().__init__(conversation.limits.max_concurrent_calls, events)
        self._conversation, self._limits = conversation, conversation.limits
        self._recorder, self._lease, self._transcript = recorder, lease, transcript
        self._fail_cell, self._new_call = fail_cell, new_call
        self._undelivered: deque[tuple[NestedCall, CallResult]] = deque()
        self._paused: deque[NestedCall] = deque()
        # Saved cells that are under way, each with the bytes and the footprint of its input.
        self._entered: dict[int, tuple[int, int]] = {}
        self._unstarted: list[tuple[float, ToolCall]] = []  # Each with its place in the journal.
        self._read_seconds: float | None = None
        self._has_written = False
        self._made: dict[str, int] = {}  # Calls so far, by tool.
        self.cut_off: list[tuple[int, ToolCall]] = []
        """The calls whose end is not in the journal, each with its number."""
        self.cut_writes = 0
        """How many were cancelled, or never started."""
        self.final: tuple[int, bytes] | None = None
        """The number and the result of the first call to a `final` tool that succeeded."""
        past = recorder.past
        self._ends, self._ends_before = list(past.ended), list(past.ends_before)
        for ended in reversed(past.ended.values()):
            if (ended.status, ended.message) == ("ok", entries.FINAL):
                self.final = ended.call, ended.value
        self._recorded_bytes = 0
        # As Python objects: what is left for unfinished calls, and what the records take.
        self._room, self._recorded_footprint = self._limits.memory_bytes, 0
        self.bytes_in = self.bytes_out = 0
        self.decisions: list[DecisionRecord] = []
        if not recorder.is_replaying:
            self.open()

    def try_issue(self, message: Call) -> bool:
        """Do what `issue` does, unless that has to wait."""
        is_replayed = len(self._transcript.calls) < len(self._recorder.past.issued)
        if is_replayed or len(message.value) >= steps.LARGE_BYTES:
            return False
        try:
            self._begin(message, *values.decode_at_once(message.value or b"{}", self._room))
        except values.TooLarge:
            return False
        return True

    async def issue(self, message: Call) -> None:
        try:
            given, size = await values.decode_within(message.value or b"{}", self._room)
        except values.TooLarge:
            self._fail_cell(CellError("memory", _NO_ROOM.format(self._limits.memory_bytes)))
            return
        if not (ended := self._begin(message, given, size)):
            return
        call = self._transcript.calls[-1]
        if call.success:
            call.output = (await values.decode_within(ended.value, sys.maxsize))[0]
        self._record(call, len(message.value), size, ended.value)
        if ended.call not in self._recorder.past.seen.calls:
            self._transcript.end_call(ended.call, call)

    def _begin(self, message: Call, given: Any, size: int) -> entries.Ended | None:
        """If the journal has the call's end, give that."""
        recorder, calls, (name, wire) = self._recorder, self._transcript.calls, message
        if (number := len(calls) + 1) > self._limits.max_calls:
            self._fail_cell(CellError("limit", _TOO_MANY.format(self._limits.max_calls)))
            return None
        self.bytes_out += len(wire)
        past, name = recorder.past, values.well_formed(name)
        call = ToolCall(id=past.call_id(number), name=name, input=given)
        alias = alias_of(name)
        ordinal = self._made[alias] = self._made.get(alias, 0) + 1
        known = recorder.issue(number, message, call)
        calls.append(call)
        if number > len(self._ends_before):
            self._ends_before.append(len(self._ends))
        if isinstance(known, Prior):
            ours = self._conversation
            ctx = ours.context(past.cell_id, past.call_key(number), known is not NO_PRIOR, ordinal)
            dispatch = self._new_call(
                ours.dispatcher, call, ctx, known, recorder, number, wire, size
            )
            if self._read_seconds is not None:
                dispatch.limit_read(self._read_seconds)
            self.submit(dispatch)
        elif call.status == "running":
            self._entered[number] = len(wire), size
        else:
            return known
        self._room -= size
        return None

    async def end_saved(self, message: SavedEnded) -> None:
        if message.call not in self._entered:
            raise ProtocolError("the end of a saved cell that was not begun")
        call = self._transcript.calls[message.call - 1]
        reply = message.value
        if message.error:
            call.status, call.output = (
                "failed",
                values.well_formed(shorten(message.error, _MAX_MESSAGE)),
            )
        else:
            reply = reply or b"null"
            try:
                call.output = (await values.decode_within(reply, self._limits.memory_bytes))[0]
            except values.TooLarge:  # The cell has it all the same.
                call.cut, call.output = True, _CUT
            call.status = "ok"
            await self._observe_saved(call, reply)
        call.duration = (datetime.now(UTC) - call.started_at).total_seconds()
        await self._leave(message.call, reply, self._recorder.end_saved(message.call, call, reply))

    async def _observe_saved(self, call: ToolCall, reply: bytes) -> None:
        dispatcher = self._conversation.dispatcher
        if (observed := dispatcher.observed) and not call.cut:
            tool = dispatcher.catalog.find(call.name)
            if tool:
                await observed.observe(tool, call.input, call.output, reply)

    def catch_up(self) -> None:
        """The replay has matched the journal so far, so the calls that never ended may go on."""
        self._recorder.catch_up(len(self._transcript.calls))
        self.open()

    @property
    def late_failures(self) -> list[ToolCall]:
        """The writes that went wrong after the final call was made, too late to change it."""
        since = self._ends_before[self.final[0] - 1] if self.final else 0
        numbers = {*self._ends[since:], *(number for number, _ in self.cut_off)}
        calls = [call for n in sorted(numbers) for call in self._transcript.calls[n - 1 : n]]
        find = self._conversation.dispatcher.catalog.find
        return [c for c in calls if not (c.success or ((tool := find(c.name)) and tool.read_only))]

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    def limit_reads(self, seconds: float) -> None:
        """The cell's code has ended, so each call that only reads gets this long."""
        self._read_seconds = seconds
        for dispatch in self.unfinished + list(self._held):
            dispatch.limit_read(seconds)

    @property
    def writes_in_flight(self) -> list[ToolCall]:
        return [d.call for d in sorted(self.unfinished, key=lambda d: d.number) if d.is_write]

    def take_write_news(self) -> bool:
        """Whether a write has ended since this was last asked."""
        has_written, self._has_written = self._has_written, False
        return has_written

    @property
    def approvals(self) -> dict[int, Approval]:
        """What the paused calls await, by their numbers."""
        calls = sorted((paused.number, paused.call) for paused in self._paused)
        return {number: call.approval for number, call in calls if call.approval}

    async def aclose(self) -> None:
        await super().aclose()
        if not self._paused:
            await self._cancel_saved()
        # It refers to the cell, and that cycle would keep every record until a full collection.
        self._fail_cell = lambda error: None

    async def abandon_paused(self) -> None:
        while self._paused:
            await self._abandon(self._paused.popleft())
        await self._cancel_saved()

    async def _cancel_saved(self) -> None:
        for number in list(self._entered):
            call = self._transcript.calls[number - 1]
            if self.final and not self.cut_writes:  # It was waiting for the final call.
                call.status = "ok"
            else:
                self.cut_writes += 1
                record(call, cut_off("cancelled"))
            await self._leave(number, b"", is_news=not self._recorder.is_replaying)

    async def _leave(self, number: int, reply: bytes, is_news: bool) -> None:
        """Close the record of a saved cell."""
        call, (input_bytes, held) = self._transcript.calls[number - 1], self._entered.pop(number)
        self._room += held
        try:
            if self._events and is_news:
                await self._events.emit("call_ended", call=call)
        finally:
            self._record(call, input_bytes, held, reply)
            if number not in self._recorder.past.seen.calls:
                self._transcript.end_call(number, call)

    def mark_may_still_run(self, *, after: int) -> bool:
        """Report unstarted calls as "unknown" if storage has only so many entries.

        A resume could still run them, so the model must not retry.
        """
        calls = [call for place, call in self._unstarted if place > after]
        for call in calls:
            call.status = "failed" if call.status == "failed" else "unknown"
            call.output = _POSTPONED
        return bool(calls)

    def congestion(self) -> Awaitable[None] | None:
        return self._lease.congestion()  # Unread results must not pile up in the host.

    def deliver(self, dispatch: NestedCall) -> Awaitable[None] | None:
        match answer := dispatch.outcome:
            case Returned():
                pass
            case Failed() if answer.fatal:
                self._fail_cell(CellError(answer.fatal, answer.message))
                if answer.fatal == "script":
                    self.limit_reads(0)
                return None
            case Entered():
                self._entered[dispatch.number] = len(dispatch.input_wire), dispatch.footprint
            case Paused():
                self._lease.send(Hold())
                return None
            case NotStarted():
                return None
        result = dispatch.record_result(answer)
        self._ends.append(dispatch.number)
        if type(result) is Conclude and not self.final:
            self.final = result
        if self._recorder.journal.is_durable:
            return self._send_once_saved(dispatch, result)
        self._lease.send(result, expect_more=len(self._queue) + len(self._taken) > 1)
        return None

    async def _send_once_saved(self, dispatch: NestedCall, result: CallResult) -> None:
        self._undelivered.append((dispatch, result))
        failure = None
        try:
            await self._recorder.journal.save()
        except StorageError as error:
            log.error("The result of call %s is not saved yet: %s", dispatch.call.id, error)
            failure = error
        finally:
            self._send_results(dispatch.place, failure)

    def _send_results(self, up_to: float, failure: StorageError | None) -> None:
        """In the journal's order, so that a replay sees the same.

        A handler's result goes to the cell even if it is unsaved, as no later call can start
        before it is. That a call was not run goes only once no resume could run it.
        """
        journal = self._recorder.journal
        while self._undelivered and self._undelivered[0][0].place <= up_to:
            dispatch, result = self._undelivered.popleft()
            if dispatch.has_started or not journal.may_be_saved or dispatch.place <= journal.saved:
                self._lease.send(result)
            elif failure:
                self._fail_cell(storage_failure("The cell was stopped", self._recorder, failure))
            else:  # The save was cancelled, and the cell is ending.
                self._undelivered.clear()

    async def finish(self, dispatch: NestedCall) -> None:
        call = dispatch.call
        for decision in dispatch.decisions:
            self.decisions.append(decision)
            if decision.edit is not None:
                self._transcript.note_edit(dispatch.number, decision)
        if dispatch.place == math.inf:
            self._recorder.leave_open(dispatch.number, has_started=dispatch.has_started)
        if call.status == "paused":
            self._paused.append(dispatch)
            if self._events:
                await self._events.emit("call_paused", call=call)
            return
        if call.status == "running":  # A saved cell ends in the worker.
            return
        self._room += dispatch.footprint
        if dispatch.place == math.inf and not call.success:
            self.cut_off.append((dispatch.number, call))
        if self._read_seconds is not None and dispatch.is_write:
            self._has_written = True
        if call.status in ("cancelled", "not_started") and dispatch.is_write:
            self.cut_writes += 1
        if not (dispatch.has_started or call.success or call.status == "unknown"):
            self._unstarted.append((dispatch.place, call))
        reply, weight = dispatch.reply, 0
        try:
            if self._events:
                await super().finish(dispatch)
            if len(reply) > _MAX_WEIGHED_AT_ONCE and isinstance(call.output, list | dict):
                weight = await steps.in_steps(lambda: footprint(reply))
        finally:
            self._record(call, len(dispatch.input_wire), dispatch.footprint, reply, weight)
            self._transcript.end_call(dispatch.number, call)

    def _record(
        self,
        call: ToolCall,
        input_bytes: int,
        held: int,
        reply: bytes,
        weight: int = 0,
    ) -> None:
        """`held` is the footprint of the input, and `weight` that of the reply, if it is known."""
        limits, is_ok = self._limits, call.status == "ok"
        output = reply if is_ok else call.output
        self.bytes_in += len(reply) if is_ok else len(output) + len(reply)
        self._recorded_bytes += input_bytes + len(output)
        if is_kept := self._recorded_bytes <= limits.max_recorded_bytes:
            if type(call.output) not in (list, dict):
                held += len(output)
            elif self._recorded_bytes > limits.memory_bytes // 64:
                held += weight or footprint(reply)
            else:  # Too little so far to be worth weighing.
                held += USUAL_GROWTH * len(reply)
            self._recorded_footprint += held
        if not is_kept or self._recorded_footprint > limits.memory_bytes:
            call.cut, call.input, call.exception = True, _CUT, None
            call.output = _CUT if call.success else shorten(call.output, _MAX_SHORT_MESSAGE)
