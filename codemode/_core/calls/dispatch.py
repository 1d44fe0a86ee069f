"""The one way to a handler, for every kind of call: resolve, validate, approve, run, record."""

import signal
import threading
import time
from collections.abc import Awaitable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from codemode._core.calls import masks
from codemode._core.calls.admission import Ticket
from codemode._core.calls.approval import (
    Denied,
    approval_for,
    ask,
    complete,
    what_changed,
    with_schema_defaults,
)
from codemode._core.calls.dispatcher import NO_PRIOR, Dispatcher, Prior, Remote
from codemode._core.calls.invocation import Invocation
from codemode._core.calls.outcome import (
    Entered,
    Failed,
    NotStarted,
    Outcome,
    Paused,
    Returned,
    Stop,
    cut_off,
    failure,
    record,
)
from codemode._core.catalog.missing import unknown_tool
from codemode._core.schema.typescript.declare import signature
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.call import Approval, DecisionRecord, ToolCall, decision_on
from codemode._core.tools.results import ResultTooLarge, cannot_be_serialised
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import InvalidArguments, Tool, ToolContext, ToolError
from codemode._core.util.tasks import is_cancellation, is_only, log, unwrapped


class Dispatch(Invocation):
    """One call's way through the dispatcher. `call` is its record."""

    outcome: Outcome = NotStarted()
    decisions: tuple[DecisionRecord, ...] = ()
    """The approver's answers."""
    was_queued = False
    """Whether it came when `max_concurrent_calls` were already running."""
    input_wire = b""
    _prior = NO_PRIOR
    _caller = "cell"
    _given_id: str | None = None
    _bad_input: str | None = None
    _run = ""
    """Names this run of its cell, for `after`."""
    _is_noted = False
    """Whether some tool has a rule, so that `after` is to be told of its result."""

    def __init__(
        self, dispatcher: Dispatcher, call: ToolCall, ctx: ToolContext, prior: Prior = NO_PRIOR
    ) -> None:
        self.call, self._dispatcher, self._ctx = call, dispatcher, ctx
        if prior is not NO_PRIOR:
            self._prior = prior
            self.is_approved = prior.decision is not None and prior.decision.denial is None

    @property
    def reply(self) -> bytes:
        """The wire form of its result, of a failure's `data`, or of a saved cell's arguments."""
        return b"" if isinstance(self.outcome, (Paused, NotStarted)) else self.outcome.wire

    def abandon(self) -> None:
        """Close the record of a call that will never be run."""
        self.call.approval = None
        self._end(self._unless_run_before(NotStarted()))

    async def run(self) -> None:
        """End it with an outcome, whatever happens. Only cancellation passes on."""
        call, dispatcher = self.call, self._dispatcher
        if self._prior is not NO_PRIOR and (preset := self._preset()):
            self._end(preset)
            return
        called = None
        call.started_at, began = datetime.now(UTC), time.perf_counter()
        remote = dispatcher.remote
        span = None if remote else dispatcher.tracing.start_call(call, self._ctx, self._given_id)
        try:
            called = self._tool = dispatcher.catalog.resolve(call.name)
            if called:
                call.name = called.name
                if called.callers != "both":
                    self._check_caller(called)
            if self._prior is not NO_PRIOR:
                await self._take_edit()
            if remote:
                self._end(await self._run_remotely(remote))
            else:
                if dispatcher.catalog.approval_rules():
                    self._is_noted = True
                output = await self._output()
                plain, wire = values.encode_simple(output) or await encoded(call.name, output)
                if len(wire) > (limit := dispatcher.limits.max_value_bytes):
                    raise ResultTooLarge.of(call.name, self._tool, limit, plain, len(wire))
                self._end(Returned(plain, wire))
        except BaseException as error:
            if _interrupts_the_host(error):
                self._end(self._unless_run_before(self._cut_short()))
                raise
            self._end(self._outcome_of(error))
        finally:
            call.duration = time.perf_counter() - began
            if span:
                span.end_call(call, self._tool)
        if not remote and (self._is_noted or (self._tool and self._tool._mask)):
            await self._note_read(called)
        observed, outcome = dispatcher.observed, self.outcome
        if observed and called and type(outcome) is Returned:
            await observed.observe(called, call.input, *outcome)

    def _end(self, outcome: Outcome) -> None:
        self.outcome = outcome
        record(self.call, outcome)

    def _outcome_of(self, error: BaseException) -> Outcome:
        if is_only(Stop, error) and isinstance(stop := unwrapped(error), Stop):
            return self._unless_run_before(stop.outcome)
        exposed = (self._tool and self._tool.expose_errors) or self._dispatcher.expose_errors
        return failure(self.call, error, exposed, self._dispatcher.limits.max_value_bytes)

    def _unless_run_before(self, outcome: Outcome) -> Outcome:
        is_unsure = type(outcome) is NotStarted and self._prior.may_have_run
        return cut_off("unknown") if is_unsure else outcome

    def _preset(self) -> Paused | Failed | None:
        """The outcome of a resumed call that must not be run now."""
        may_have_run, approval, decision, _ = self._prior
        if approval and not decision:
            return Paused(approval)
        if may_have_run and not self._dispatcher.remote:
            tool = self._dispatcher.catalog.find(approval.tool if approval else self.call.name)
            return None if tool and tool.idempotent else cut_off("unknown")
        return None

    async def _take_edit(self) -> None:
        """Middleware must judge what a person has put in place of the cell's arguments."""
        _, approval, decision, _ = self._prior
        if approval and decision and decision.is_edited and approval.tool == self.call.name:
            self.call.input = await values.copied(approval.input)

    def _handle(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Awaitable[Any]:
        if (settled := self._prior.settled) is None:
            return self._run_handler(tool, arguments, ctx)
        self.has_started = True
        return _given(values.decode(settled))

    def _check_caller(self, tool: Tool) -> None:
        if tool.callers not in ("both", self._caller):
            how = "from a cell" if tool.callers == "cell" else "directly, and not from a cell"
            raise ToolError(f"{tool.name} was not run. Call it {how}.")

    async def _run_remotely(self, remote: Remote) -> Outcome:
        ticket = Ticket(self._ctx.session_id)
        alone = self._tool is not None and self._tool.concurrency == "exclusive"
        try:
            await self._take_turn(self._dispatcher.lock, ticket, alone=alone)
            if last_step := self._before_start(None):
                await last_step
            self.has_started = True
            asked = remote(self.call, self._prior, self._ctx._ordinal)
            outcome, self.decisions = await self._as_read(asked)
            return outcome
        finally:
            ticket.release()

    # From the middleware to the handler.

    def _output(self) -> Awaitable[Any]:
        return self._through(0, self.call, self._ctx)

    def _through(self, position: int, call: ToolCall, ctx: ToolContext) -> Awaitable[Any]:
        chain = self._dispatcher.middleware
        if position == len(chain):
            return self._execute(call, ctx)

        async def rest(call: ToolCall = call, ctx: ToolContext = ctx) -> Any:
            output = await self._through(position + 1, call, ctx)
            return (await encoded(call.name, output))[0] if position + 1 == len(chain) else output

        return chain[position](call, ctx, rest)

    async def _execute(self, call: ToolCall, ctx: ToolContext) -> Any:
        catalog, tool = self._dispatcher.catalog, self._tool
        if tool is None or call.name != tool.name:  # Middleware may have redirected it.
            if tool := catalog.resolve(call.name):
                self._check_caller(tool)
            self._tool = tool
        _, approval, decision, settled = self._prior
        is_approved = False
        if approval and decision and (tool is None or tool.name == approval.tool):
            if decision.denial is not None:
                raise Denied(approval.tool, decision.denial)
            if tool and (change := await what_changed(tool, approval.input, decision.meaning)):
                raise ToolError(f"{change} It was not run.")
            # Exactly what was approved, whatever middleware has made of it now.
            is_approved, call.input = True, approval.input
        if tool is None:
            raise ToolError(unknown_tool(call.name, catalog))
        try:
            if self._bad_input:
                raise InvalidArguments(self._bad_input)
            wire = b"" if self._dispatcher.middleware or approval else self.input_wire
            validation = self._dispatcher.validation
            arguments = validation.at_once(tool, call.input, wire)
            if arguments is None:
                arguments = await validation.validated(tool, call.input, wire)
            if settled is None and masks.may_write_mask(tool, wire):
                await masks.refuse_masks(tool, arguments, self._dispatcher.masks)
            if approval and is_approved:
                ctx = replace(ctx, _defaults=approval.defaults)
            elif tool.approval and settled is None:
                if not approval and self._take_decision(tool, arguments):
                    return await self._execute(call, ctx)
                ctx = replace(ctx, _defaults=await self._seek_approval(tool, arguments, ctx))
            if isinstance(tool, SavedTool) and ctx.cell_id:
                self.call.name = tool.name
                # The declaration promises them, and the body has no signature to supply them.
                completed = await with_schema_defaults(tool, arguments)
                self.has_started = True
                raise Stop(Entered(tool.source, values.encode(completed.arguments)[1]))
            return await self._handle(tool, arguments, ctx)
        except InvalidArguments as error:
            name = catalog.cell_name(tool)
            message = f"Invalid arguments for {name}: {error}. Signature: {signature(name, tool)}"
            # Its frames hold copies of the arguments, which the call's record would keep.
            raise ToolError(message) from error.with_traceback(None)

    async def _seek_approval(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Any:
        """Give the defaults that the rule, and any approver, was shown."""
        dispatcher, seconds = self._dispatcher, self._dispatcher.limits.approval_seconds
        in_thread = partial(dispatcher.threads.call, ctx.session_id)
        completed = await complete(tool, arguments, ctx, in_thread)
        approval = await approval_for(tool, arguments, completed, self.call.id, ctx, seconds)
        return await self._ask(approval, ctx) if approval else completed.defaults

    def _take_decision(self, tool: Tool, arguments: Any) -> bool:
        """For a subclass: put in `_prior` what was decided ahead of this call, if anything was."""
        return False

    async def _ask(self, approval: Approval, ctx: ToolContext) -> Any:
        """Give the defaults that were approved."""
        dispatcher = self._dispatcher
        if dispatcher.approver is None:
            raise Stop(Paused(approval))
        in_thread = partial(dispatcher.threads.call, ctx.session_id)
        defaults = await values.copied(approval.defaults)  # The approver could change its own.
        try:
            await self._wait_for_turn(partial(ask, dispatcher.approver, approval, ctx, in_thread))
        except Denied as denied:
            self.decisions += (decision_on(approval, denied.reason),)
            raise
        self.decisions += (decision_on(approval, None),)
        self.is_approved = True
        return defaults

    # What the session's later calls must know of this one.

    def _before_start(self, tool: Tool | None) -> Awaitable[None] | None:
        is_due = self.is_write if self._is_noted else self._dispatcher.reads.is_durable
        return self._note_ahead(tool) if tool and is_due else None

    async def _note_ahead(self, tool: Tool) -> None:
        """Tell `after` now, so that a fault in storage cannot cost an effect its result."""
        run = (self._run or self._ctx.call_id) if self._is_noted else None
        try:
            await self._dispatcher.reads.note(tool.name, run)
        except StorageError as error:
            log.error("Call %r could not be noted: %s", self.call.id, error)
            if self._is_noted:
                self._is_noted = False
                raise ToolError("The call was not run, since the host's storage failed.") from error
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _note_read(self, called: Tool | None) -> None:
        """Note that it gave a result, or an error. If that fails, neither goes any further."""
        call, outcome, dispatcher = self.call, self.outcome, self._dispatcher
        may_have_answer = self.has_started or (called and dispatcher.middleware)
        has_answer = call.success or (call.status == "failed" and may_have_answer)
        if not (has_answer and isinstance(outcome, Returned | Failed)):
            return
        names = {call.name, self._tool.name if self._tool else call.name} if self._is_noted else ()
        if not ((shown := masks.shown_by(self._tool, outcome)) or names):
            return
        try:
            with anyio.CancelScope(shield=True):  # Its result must be recorded.
                for name in names:
                    await dispatcher.reads.note(name, self._run or self._ctx.call_id)
                for mask in shown:
                    await dispatcher.masks.save(mask)
        except StorageError as error:
            log.error("The result of call %r is withheld: %s", call.id, error)
            message = f"{call.name} ran, but its result is withheld: the host's storage failed."
            fatal = outcome.fatal if isinstance(outcome, Failed) else None
            self._end(Failed("unknown" if self.is_write else "failed", message, fatal=fatal))


async def _given(value: Any) -> Any:
    return value


async def encoded(name: str, output: Any) -> tuple[Any, bytes]:
    try:
        return await values.encode_result(output)
    except values.Unserialisable as error:
        raise cannot_be_serialised(name, error) from error


def _interrupts_the_host(error: BaseException) -> bool:
    if isinstance(error, KeyboardInterrupt):
        # Event loops take over Ctrl-C. Where none has, it lands in whatever code is running.
        return (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
    return isinstance(error, GeneratorExit) or is_cancellation(error)
