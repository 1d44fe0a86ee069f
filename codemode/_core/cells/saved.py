"""A direct call to a saved cell, which needs a cell to run in."""

import json
import time
from collections.abc import Awaitable, Callable
from typing import Any

from codemode._core.calls.admission import Ticket, current_ticket
from codemode._core.calls.dispatcher import Dispatch
from codemode._core.report import render
from codemode._core.results import CellResult


class CallInCell(Dispatch):
    """The cell's one call passes through validation, middleware and approval, so this does not."""

    def __init__(self, run_cell: Callable[[str], Awaitable[CellResult]], *args: Any, **kw: Any):
        super().__init__(*args, **kw)
        self._run_cell = run_cell

    async def run(self) -> None:
        call, order = self.call, self._order
        if self._bad_input or not order:
            return await super().run()
        began, ticket = time.perf_counter(), Ticket(self._ctx.session_id, current_ticket.get())
        self._end("not_started")
        try:
            if not self._dispatcher.lock.is_nested(ticket):
                await order.enter(ticket, alone=True)
            self._end("cancelled")
            source = f"return await tools[{_literal(call.name)}]({_literal(call.input)})"
            self._record(await self._run_cell(source))
        finally:
            ticket.release()
            call.duration = time.perf_counter() - began

    def _record(self, result: CellResult) -> None:
        call = self.call
        if result.status == "paused":
            call.approval = result.approvals[0]
            self._end("paused")
        elif result.status == "terminated":
            self._end("cancelled")
        elif result.success:
            has_only_printed = result.value is None and result.output not in ("", "null")
            call.status, call.output = "ok", result.output if has_only_printed else result.value
        elif result.error:
            own = result.calls[0] if result.calls else None
            if own and own.status in ("failed", "denied", "aborted"):
                call.status, call.output, call.exception = own.status, own.output, own.exception
            else:
                call.status, call.output = "failed", result.error.message
            if call.status == "failed":
                made = render.list_calls(render.CALLS_MADE, result.calls[1:])
                call.output = "\n".join([call.output, *made])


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
