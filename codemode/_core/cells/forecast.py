"""Makes a plan: replays a paused cell in a throwaway worker, and lets it go on without its writes.

A plan is only a forecast. What makes it safe is that journal/consent.py holds the real run to it.
"""

import os
import time
from collections import Counter
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, cast

from codemode._core.calls.approval import Decision
from codemode._core.calls.outcome import Entered
from codemode._core.cells.conversation import Conversation, new_cell_id
from codemode._core.cells.nested import NestedCall
from codemode._core.cells.supervisor import Supervisor
from codemode._core.history.store import HistoryStore
from codemode._core.journal.recorder import Recorder
from codemode._core.journal.state import EXPIRED, JournalState
from codemode._core.results import Plan
from codemode._core.storage.base import StoreFull
from codemode._core.storage.sql import Storage
from codemode._core.tools.call import Approval, ToolCall
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import Tool, ToolContext, ToolError
from codemode._core.tools.values import Encoded
from codemode._core.util.tasks import is_only

_UNKNOWN = b"730518642901"  # guest/placeholder.js writes it. Digits survive escapes and case.
_MAX_REPEATS = 3
_LOOPING = "The cell keeps reading {}, and may be waiting for a write that a plan does not run."


@dataclass(slots=True)
class _Findings:
    redirected: set[str]
    """Tools whose calls have asked, if only because middleware sent them on to another."""
    approvals: dict[int, Approval] = field(default_factory=dict)
    reads: dict[int, ToolCall] = field(default_factory=dict)
    skipped: dict[int, str] = field(default_factory=dict)
    doubt: str | None = None
    seen: set[tuple[str, bytes]] = field(default_factory=set)
    last_new: int = 0
    repeats: Counter[tuple[str, bytes]] = field(default_factory=Counter)
    """Of each read, since the last call that was unlike any before."""

    def note(self, number: int, name: str, wire: bytes, *, is_read: bool) -> None:
        if (name, wire) not in self.seen:
            self.seen.add((name, wire))
            self.repeats.clear()
            self.last_new = number
        elif is_read and self.skipped:
            self.repeats[name, wire] += 1
        if self.repeats[name, wire] > _MAX_REPEATS:
            self.approvals = {n: each for n, each in self.approvals.items() if n <= self.last_new}
            raise ToolError(_LOOPING.format(name), fatal=True)


class _Skipped(BaseException):
    """Like a pause, it passes middleware that would go on to work on the result."""


class _ForeseenCall(NestedCall):
    _is_skipped = False

    def __init__(self, findings: _Findings, *args: Any) -> None:
        super().__init__(*args)
        self._findings, prior = findings, self._prior
        if prior.approval and not prior.decision:  # It is pending, and the plan supposes a yes.
            has_expired = prior.approval.expires_at.timestamp() <= time.time()
            self._prior = prior._replace(decision=Decision(EXPIRED if has_expired else None, ""))
            self.is_approved = not has_expired

    async def run(self) -> None:
        await super().run()
        if self._is_skipped:
            self._findings.skipped[self.number] = self.call.name
        elif self.has_started and type(self.outcome) is not Entered:
            self._findings.reads[self.number] = self.call

    async def _note_read(self, called: Tool | None) -> None:
        if not self._is_skipped:
            await super()._note_read(called)

    async def _output(self) -> Any:
        tool, findings = self._tool, self._findings
        may_ask = tool is not None and bool(tool.approval or isinstance(tool, SavedTool))
        may_ask |= self.call.name in findings.redirected
        is_read = tool is not None and tool.read_only
        findings.note(self.number, self.call.name, self.input_wire, is_read=is_read)
        has_unknown_input = _UNKNOWN in self.input_wire
        if has_unknown_input and may_ask:
            findings.doubt = findings.doubt or (
                f"The arguments of a call to {self.call.name} come from the result of a call "
                "that has not run, so it cannot be approved ahead."
            )
        # Middleware sees a write only as it does one that pauses: it must not charge for it.
        is_unseen = self._dispatcher.middleware and not (may_ask or is_read)
        key = self._ctx.call_id + (f"/plan-{os.urandom(6).hex()}" if is_read else "")
        resumed = self._ctx.resumed or may_ask
        self._ctx = replace(self._ctx, call_id=key, planning=True, resumed=resumed)
        try:
            if not (has_unknown_input or is_unseen):
                return await super()._output()
        except BaseException as error:
            if not is_only(_Skipped, error):
                raise
        self._is_skipped = True
        return Encoded(None, b'"\\u0000p%d"' % self.number)

    async def _ask(self, approval: Approval, ctx: ToolContext) -> Any:
        self.is_approved = True  # So even a read that is granted is not run.
        return await super()._ask(approval, ctx)

    async def _put(self, approval: Approval, ctx: ToolContext) -> Any:
        self._findings.approvals[self.number] = replace(approval, call_id="")
        return approval.defaults

    def _handle(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Awaitable[Any]:
        if self.is_write or tool.final:
            raise _Skipped
        return super()._handle(tool, arguments, ctx)


class _Scratch:
    """Storage that keeps what a forecast stores for that forecast alone."""

    is_durable = False

    def __init__(self, storage: Storage) -> None:
        self.read, self.latest, self._load = storage.read, storage.latest, storage.load
        self._values: dict[str, bytes] = {}
        self._size = 0

    async def load(self, session_id: str, key: str) -> bytes:
        return self._values[key] if key in self._values else await self._load(session_id, key)

    async def store_all(self, session_id: str, values: Mapping[str, bytes], **how: Any) -> bool:
        self._size += sum(len(new) - len(self._values.get(key, b"")) for key, new in values.items())
        if self._size > how["max_bytes"]:
            raise StoreFull
        self._values |= values
        return True


async def forecast(supervisor: Supervisor, real: Conversation, past: JournalState) -> Plan:
    """Run the cell as if all were approved. The plan has only the approvals that were foreseen."""
    conversation = replace(
        real,
        dispatcher=replace(real.dispatcher, observed=None),
        storage=cast("Storage", _Scratch(real.storage)),
        history=HistoryStore(real.storage, None),
        listener=None,
        virtual_clock=real.virtual_clock or datetime.now(UTC),  # Nobody should wait for its timers.
        is_for_one_cell=True,
    )
    recorder = Recorder(conversation.new_journal(new_cell_id()), past, real.limits, "paused")
    numbers = {asked.call for asked in past.asked.values()}
    findings = _Findings({call.name for n, call in enumerate(past.issued, 1) if n in numbers})
    cell = supervisor.resume(conversation, recorder, partial(_ForeseenCall, findings))
    try:
        result = await cell.poll(None, 1)
    finally:
        cell.terminate()
        await real.state.end_cells([cell.id])
        supervisor.forget(cell)
    reason = findings.doubt
    if guessed := [number for number in findings.skipped if cell.guesses[number] > 0]:
        name = findings.skipped[min(guessed)]
        reason = (
            reason or f"The cell goes by the result of {name}, which is not known until it runs."
        )
    if result.status != "completed":
        cause = result.error.message[:500] if result.error else "it was terminated."
        reason = f"{reason or ''} The forecast stopped early: {cause}".strip()
    return Plan(
        approvals=[approval for _, approval in sorted(findings.approvals.items())],
        reason=reason,
        source=past.shown_source,
        reads=[call for _, call in sorted(findings.reads.items())],
    )
