"""One call of a cell: what its journal adds to its way through the dispatcher."""

import math
from collections.abc import Awaitable
from dataclasses import replace
from decimal import Decimal
from functools import partial
from typing import Any

import anyio.lowlevel

from codemode._core.calls.approval import complete
from codemode._core.calls.dispatch import Dispatch, encoded
from codemode._core.calls.dispatcher import Dispatcher, Prior, Remote
from codemode._core.calls.outcome import Answer, Outcome, Paused
from codemode._core.journal import entries
from codemode._core.journal.recorder import Recorder
from codemode._core.results import CellError
from codemode._core.sandbox.protocol import CallResult
from codemode._core.storage.base import StorageError, StorageFull
from codemode._core.tools import values
from codemode._core.tools.call import Approval, ToolCall
from codemode._core.tools.defaults import with_defaults
from codemode._core.tools.tool import Tool, ToolContext, ToolError
from codemode._core.util.tasks import is_only, log


class NestedCall(Dispatch):
    place = math.inf
    """How long the journal was once it had the call's result."""
    _running: entries.Ran | None = None
    _foreseen: Approval | None = None

    def __init__(
        self,
        dispatcher: Dispatcher,
        call: ToolCall,
        ctx: ToolContext,
        prior: Prior,
        recorder: Recorder,
        number: int,
        wire: bytes,
        footprint: int,
    ) -> None:
        Dispatch.__init__(self, dispatcher, call, ctx, prior)
        self.number, self.input_wire, self.footprint = number, wire, footprint
        self._recorder, self._run = recorder, recorder.run
        if recorder.past.begun.is_direct:
            self._caller = "model"

    def _before_start(self, tool: Tool | None) -> Awaitable[None] | None:
        is_due = self._is_noted or self._running or self._recorder.journal.is_durable
        return self._mark_start(tool) if is_due else None

    async def _mark_start(self, tool: Tool | None) -> None:
        if noting := super()._before_start(tool):
            await noting
        if self._running:
            self._recorder.add(self._running)
        if not self._recorder.journal.is_durable:
            return
        try:
            await self._recorder.start(self.number)
        except StorageError as error:
            log.error("Call %s was not run: %s", self.call.id, error)
            failure = storage_failure("The call was not run", self._recorder, error)
            raise ToolError(failure.message) from error
        await anyio.lowlevel.checkpoint_if_cancelled()

    def record_result(self, answer: Answer) -> CallResult:
        recorder, is_ok = self._recorder, self.call.status == "ok"
        if self.has_returned and not is_ok:
            recorder.add(entries.Gave(self.number, b""))
        is_final = is_ok and self._tool is not None and self._tool.final
        result = recorder.end(self.number, self.call, answer, is_final=is_final)
        self.place = recorder.journal.length
        return result

    def _output(self) -> Awaitable[Any]:
        has_edits = self._recorder.past.unedited
        return self._output_after_edit() if has_edits else self._through(0, self.call, self._ctx)

    async def _output_after_edit(self) -> Any:
        try:
            return await self._through(0, self.call, self._ctx)
        except BaseException as error:
            if not (is_only(_Edited, error) and self._prior.approval):
                raise
        self.call.input = await values.copied(self._prior.approval.input)
        return await self._through(0, self.call, replace(self._ctx, resumed=True))

    def _take_decision(self, tool: Tool, arguments: Any) -> bool:
        recorder = self._recorder
        if not (asked := recorder.consents.take(tool.name, arguments)):
            return False
        approval, decision, id = *recorder.prior_of(asked)[1:3], asked.approval_id
        if approval and not decision:  # If it asks, it does so under the id that the plan gave it.
            self._foreseen = replace(approval, call_id=self.call.id)
        if not decision:
            return False
        self._prior = self._prior._replace(approval=approval, decision=decision)
        if decision.denial is None:
            recorder.add(entries.Used(self.number, id))
            self.is_approved = True
        self.decisions += (replace(recorder.past.decision(id), call_id=self.call.id),)
        if decision.is_edited:
            raise _Edited
        return True

    async def _ask(self, approval: Approval, ctx: ToolContext) -> Any:
        foreseen, self._foreseen = self._foreseen, None
        if decision := self._recorder.consents.granted(approval):
            self.decisions += (decision,)
            return approval.defaults
        return await self._put(foreseen or self._with_source(approval), ctx)

    def _with_source(self, approval: Approval) -> Approval:
        return replace(approval, source=self._recorder.past.shown_source)

    async def _run_remotely(self, remote: Remote) -> Outcome:
        outcome = await super()._run_remotely(remote)
        return Paused(self._with_source(outcome.approval)) if type(outcome) is Paused else outcome

    def _put(self, approval: Approval, ctx: ToolContext) -> Awaitable[Any]:
        return super()._ask(approval, ctx)

    def _handle(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Awaitable[Any]:
        handle = NestedCall._handle_for_undo if tool.undo else Dispatch._handle
        return handle(self, tool, arguments, ctx)

    async def _handle_for_undo(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Any:
        """Journal what the handler was given and gave, since middleware may change either."""
        in_thread = partial(self._dispatcher.threads.call, ctx.session_id)
        typed, defaults = await complete(tool, arguments, ctx, in_thread)
        ctx = replace(ctx, _defaults=with_defaults(ctx._defaults or {}, defaults))
        wire = values.encode(_with_digits(with_defaults(arguments, ctx._defaults), typed))[1]
        self._running = entries.Ran(self.number, tool.name, wire)
        try:
            plain, wire = await encoded(tool.name, await super()._handle(tool, arguments, ctx))
        finally:
            self._running = None
        if len(wire) <= self._dispatcher.limits.max_value_bytes:
            self._recorder.add(entries.Gave(self.number, wire))
        return values.Encoded(plain, wire)


def _with_digits(given: Any, typed: Any) -> Any:
    """Replace each float that the handler took as a `Decimal`, which it would not equal."""
    if type(given) is dict and type(typed) is dict:
        return {key: _with_digits(item, typed.get(key)) for key, item in given.items()}
    if type(given) is list and type(typed) is list and len(given) == len(typed):
        return list(map(_with_digits, given, typed))
    return str(typed) if type(given) is float and isinstance(typed, Decimal) else given


class _Edited(BaseException):
    """A person changed this call's arguments in a plan, so it goes through the middleware again."""


def storage_failure(what: str, recorder: Recorder, error: StorageError) -> CellError:
    """For the model, which is told nothing of the database."""
    if recorder.journal.is_full:
        return CellError("limit", f"{what}, since its journal is over max_journal_bytes.")
    if isinstance(error, StorageFull):
        return CellError("limit", f"{what}. {error}")
    return CellError("crash", f"{what}, since the host's storage failed.")
