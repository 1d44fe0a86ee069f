"""Calls that no cell made. One that pauses, or that is to a saved cell, gets a cell."""

import json
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from codemode._core.calls.admission import ReadWriteLock, Ticket, current_ticket
from codemode._core.calls.dispatch import Dispatch
from codemode._core.calls.outcome import Failed, NotStarted, Outcome, Paused, Returned, cut_off
from codemode._core.calls.runner import Runner
from codemode._core.cells.conversation import Conversation, new_cell_id
from codemode._core.cells.nested import storage_failure
from codemode._core.journal import entries
from codemode._core.journal.recorder import Recorder
from codemode._core.report import render
from codemode._core.results import CellError, CellResult, CellStatus, Usage
from codemode._core.sandbox.protocol import DIALECT
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.call import ToolCall

_AS_CELL: dict[str, CellStatus] = {
    "ok": "completed",
    "paused": "paused",
    "cancelled": "terminated",
    "not_started": "terminated",
}


class DirectDispatch(Dispatch):
    _caller = "model"

    def __init__(
        self, conversation: Conversation, name: str, given: Any, given_id: str | None, key: str
    ) -> None:
        """It records the Python values that are `given` as a cell would have sent them."""
        call = ToolCall(id=given_id or key, name=values.well_formed(str(name)), input=None)
        super().__init__(conversation.dispatcher, call, conversation.context(None, key))
        state, limits = conversation.state, conversation.limits
        state.direct_order = state.direct_order or ReadWriteLock(limits.max_concurrent_calls)
        self._given_id, self._order = given_id, state.direct_order
        try:
            call.input, self.input_wire = values.encode(values.to_arguments(given)[0])
        except values.Unserialisable as error:
            self._bad_input = str(error)
        if (size := len(self.input_wire)) > (limit := limits.max_value_bytes):
            self._bad_input = f"their {size:,} bytes are over max_value_bytes ({limit:,})"


class DirectCall(Runner[Dispatch]):
    """A runner for one call that no cell made."""

    def __init__(self, conversation: Conversation, call_id: str, key: str) -> None:
        super().__init__(1, conversation.events(None, call_id))
        self._conversation, self._key = conversation, key
        self._cell_id = new_cell_id()  # If it pauses. Its record has this name either way.
        self._history = conversation.run_without_journal(
            self._cell_id, call_id, None, is_direct=True
        )
        if self._history:
            self._history.start()
        self.open()

    async def join(self) -> None:
        await super().join()
        if self._history:
            await self._history.saved()

    async def deliver(self, dispatch: Dispatch) -> None:
        """Save a call that needs approval as a paused cell, so that `resume` serves both."""
        call, conversation = dispatch.call, self._conversation
        if call.status != "paused" or not call.approval or call.approval.cell_id:
            return
        cell_id, limits = self._cell_id, conversation.limits
        approval = call.approval = replace(call.approval, cell_id=cell_id)
        source = f"return await tools[{json.dumps(approval.tool)}]()"
        begun = entries.Begun(
            entries.VERSION, call.id, source, "0" * 32, True, False, self._key, DIALECT
        )
        journal = conversation.new_journal(cell_id)
        recorder = Recorder.begin(journal, begun, limits)
        try:
            result = render.bare("paused", cell_id, [approval])
            await recorder.pause({1: approval}, conversation.dispatcher.catalog, result)
        except StorageError as error:
            call.status, call.approval, call.exception = "failed", None, error
            if await recorder.finish(render.bare("terminated", cell_id)):
                what = "The call needs approval, and was not run"
                call.output = storage_failure(what, recorder, error).message
            else:
                call.output = "Storage failed. The call may yet be approved, so do not repeat it."
        finally:
            conversation.claims.release(journal)

    async def finish(self, dispatch: Dispatch) -> None:
        if self._history:
            result = self._as_result(dispatch)
            self._history.end(result.status, result, [dispatch.call], dispatch.decisions)
        if self._events and dispatch.call.status == "paused":
            await self._events.emit("call_paused", call=dispatch.call)
        await super().finish(dispatch)

    def _as_result(self, dispatch: Dispatch) -> CellResult:
        call = dispatch.call
        status = _AS_CELL.get(call.status, "failed")
        # A saved cell's call pauses in a cell of its own.
        has_paused = call.approval is not None and call.approval.cell_id == self._cell_id
        return CellResult(
            status="completed" if status == "paused" and not has_paused else status,
            cell_id=self._cell_id if has_paused else "",
            content=[],
            error=CellError("script", call.output) if status == "failed" else None,
            usage=Usage(calls=1, bytes_in=len(dispatch.reply), bytes_out=len(dispatch.input_wire)),
        )


class CallInCell(DirectDispatch):
    """A direct call to a saved cell. The cell's one call is what is validated and approved."""

    def __init__(self, run_cell: Callable[[str], Awaitable[CellResult]], *args: Any):
        super().__init__(*args)
        self._run_cell = run_cell

    async def run(self) -> None:
        call, order = self.call, self._order
        if self._bad_input or not order:
            return await super().run()
        began, ticket = time.perf_counter(), Ticket(self._ctx.session_id, current_ticket.get())
        self._end(NotStarted())
        try:
            if not self._dispatcher.lock.is_nested(ticket):
                await order.enter(ticket, alone=True)
            self._end(cut_off("cancelled"))
            source = f"return await tools[{_literal(call.name)}]({_literal(call.input)})"
            self._end(_as_outcome(await self._run_cell(source)))
        finally:
            ticket.release()
            call.duration = time.perf_counter() - began


def _as_outcome(result: CellResult) -> Outcome:
    if result.status == "paused":
        return Paused(result.approvals[0])
    if result.status == "terminated":
        return cut_off("cancelled")
    if not result.error:
        has_only_printed = result.value is None and result.output not in ("", "null")
        return Returned(result.output if has_only_printed else result.value, b"")
    failed, own = Failed("failed", result.error.message), result.calls[0] if result.calls else None
    if own and own.status in ("failed", "denied", "aborted"):
        failed = Failed(own.status, own.output, exception=own.exception)
    made = render.list_calls(
        render.CALLS_MADE, result.calls[1:] if failed.status == "failed" else []
    )
    return failed._replace(message="\n".join([failed.message, *made]))


def _literal(plain: Any) -> str:
    if isinstance(plain, dict):  # With computed keys, `__proto__` is one like any other.
        return "{" + ",".join(f"[{_literal(k)}]:{_literal(v)}" for k, v in plain.items()) + "}"
    if isinstance(plain, list):
        return "[" + ",".join(map(_literal, plain)) + "]"
    if isinstance(plain, bytes):
        return f"Uint8Array.fromHex('{plain.hex()}')"
    if isinstance(plain, int) and abs(plain) >= 2**53:
        return f"{plain:#x}n"
    return json.dumps(plain)
