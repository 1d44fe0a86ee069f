"""The one way to a handler, for nested and direct calls: resolve, validate, admit, run, record."""

import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

import anyio
import anyio.lowlevel

from codemode._core.calls.admission import (
    FairSemaphore,
    ReadWriteLock,
    Ticket,
    current_ticket,
)
from codemode._core.calls.approval import (
    Approver,
    Decision,
    Denied,
    approval_for,
    ask,
    complete,
    what_changed,
    with_schema_defaults,
)
from codemode._core.calls.reads import Reads
from codemode._core.calls.threads import Threads
from codemode._core.calls.tracing import Tracing
from codemode._core.catalog.catalog import Catalog
from codemode._core.catalog.missing import unknown_tool
from codemode._core.learning.learner import ObservedTypes
from codemode._core.limits import Limits
from codemode._core.schema.typescript.declare import signature
from codemode._core.schema.validation import Validation
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.call import (
    Approval,
    CallStatus,
    DecisionRecord,
    Middleware,
    ToolCall,
    decision_on,
)
from codemode._core.tools.results import (
    ResultReader,
    ResultTooLarge,
    cannot_be_serialised,
    is_for_loop,
)
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import InvalidArguments, Tool, ToolContext, ToolError
from codemode._core.util.tasks import is_cancellation, is_only, log, unwrapped
from codemode._core.util.text import shorten

T = TypeVar("T")

_MAX_MESSAGE_LENGTH = 100_000
STATUS_MESSAGES = {
    "aborted": "aborted",
    "cancelled": "cancelled while it ran, so it may have taken effect",
    "not_started": "never started",
    "paused": "awaiting approval",
    "unknown": "cut off when the host stopped, so it may have taken effect. Check before any retry",
}


class Prior(NamedTuple):
    """What is known of a call from before its cell was resumed."""

    may_have_run: bool = False
    approval: Approval | None = None
    decision: Decision | None = None
    settled: bytes | None = None
    """The result that a person has given for it, after a crash."""


NO_PRIOR = Prior()

Fatal: TypeAlias = Literal["script", "limit"]
"""The kind of error with which a call ends its cell."""


class RemoteOutcome(NamedTuple):
    """The fields of the `Dispatch` that ran on another machine."""

    reply: bytes = b""
    fatal: Fatal | None = None
    source: str = ""
    decisions: tuple[DecisionRecord, ...] = ()


Remote: TypeAlias = Callable[[ToolCall, Prior], Awaitable[RemoteOutcome]]
"""Has another machine dispatch a call, at most once however often it is asked, and fills in its
record."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Dispatcher:
    """What all the calls of one session share."""

    catalog: Catalog
    middleware: Sequence[Middleware]
    threads: Threads
    lock: ReadWriteLock
    """An "exclusive" tool holds it alone."""
    tracing: Tracing
    limits: Limits
    approver: Approver | None
    reads: Reads
    remote: Remote | None = None
    expose_errors: tuple[type[Exception], ...] = ()
    """For a tool that lists none."""
    validation: Validation = field(default_factory=Validation)
    observed: ObservedTypes | None = None


class Dispatch:
    """One call's way through the dispatcher. `call` is its record."""

    _input_wire = b""
    """What a cell sent."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        call: ToolCall,
        ctx: ToolContext,
        *,
        given_id: str | None = None,
        order: ReadWriteLock | None = None,
        prior: Prior = NO_PRIOR,
    ) -> None:
        """`order` keeps a session's direct calls in the order in which they were made."""
        self.call = call
        self.input_bytes = 0
        self.reply = b""
        """The wire form of the result, or of a failure's `data`."""
        self.source = ""
        """Of a saved cell, for the calling cell to run. `reply` is then its arguments."""
        self.has_started = self.has_returned = False
        self.fatal: Fatal | None = None
        self.decisions: tuple[DecisionRecord, ...] = ()
        """The approver's answers."""
        self._dispatcher, self._ctx = dispatcher, ctx
        self._given_id, self._order, self._prior = given_id, order, prior
        self._tool: Tool | None = None
        self._caller, self._run = "cell" if ctx.cell_id else "model", ctx.call_id
        self._bad_input: str | None = None
        self._is_withdrawn = False
        self._queuing: anyio.CancelScope | None = None
        self._reading: anyio.CancelScope | None = None
        self._read_seconds = math.inf
        self.is_approved = prior.decision is not None and prior.decision.denial is None
        """A person's consent outlives the cell's code, so such a call is never withdrawn."""
        self.was_queued = False
        """Whether it came when `max_concurrent_calls` were already running."""

    @property
    def is_write(self) -> bool:
        tool = self._tool or self._dispatcher.catalog.find(self.call.name)
        return self.is_approved or not (tool and tool.read_only)

    @property
    def is_final(self) -> bool:
        return self._tool is not None and self._tool.final and self.call.status == "ok"

    def set_input(self, given: Any) -> None:
        """Record the Python values of a direct call as a cell would have sent them."""
        try:
            self.call.input, wire = values.encode(values.to_arguments(given)[0])
        except values.Unserialisable as error:
            self._bad_input = str(error)
            return
        self.input_bytes = len(wire)
        if len(wire) > (limit := self._dispatcher.limits.max_value_bytes):
            self._bad_input = f"their {len(wire):,} bytes are over max_value_bytes ({limit:,})"

    def withdraw(self) -> None:
        """If the call has to queue for its turn, now or later, it never starts."""
        self._is_withdrawn = True
        if self._queuing:
            self._queuing.cancel()

    def limit_read(self, seconds: float) -> None:
        """Give a call that only reads so much more time to run. Then it is cancelled."""
        self._read_seconds = min(seconds, self._read_seconds)
        if reading := self._reading:
            reading.deadline = min(reading.deadline, anyio.current_time() + seconds)

    def abandon(self) -> None:
        """Close the record of a call that will never be run."""
        self.call.approval = None
        self._end("not_started")

    async def before_start(self) -> None:
        """For a subclass: the last step before the handler. If it raises, that does not run."""

    async def run(self) -> None:
        """Fill in the record, whatever happens. Only cancellation passes on."""
        call = self.call
        if self._prior is not NO_PRIOR and (status := self._preset_status()):
            self._end(status)
            return
        called = None
        call.started_at, began = datetime.now(UTC), time.perf_counter()
        tracing, remote = self._dispatcher.tracing, self._dispatcher.remote
        span = None if remote else tracing.start_call(call, self._ctx, self._given_id)
        try:
            called = self._tool = self._dispatcher.catalog.resolve(call.name)
            if called:
                call.name = called.name
                if called.callers != "both":
                    self._check_caller(called)
            _, approval, decision, _ = self._prior
            if approval and decision and decision.is_edited and approval.tool == call.name:
                call.input = await values.copied(approval.input)  # Middleware must judge these.
            if remote:
                await self._run_remotely(remote)
            else:
                output = await self._outcome()
                self._succeed(*values.encode_simple(output) or await encoded(call.name, output))
        except BaseException as error:
            if is_only(_Withdrawn, error):
                self._end("cancelled" if self.has_started else "not_started")
            elif is_only(Paused, error):
                self._end("paused")
            elif is_only(_Entered, error):
                call.status, self.has_started = "running", True
            elif _interrupts_the_host(error):
                self._end("cancelled" if self.has_started else "not_started")
                raise
            else:
                self._fail(error)
        finally:
            if call.status != "running":  # Middleware may have made something else of it.
                self.source = ""
            call.duration = time.perf_counter() - began
            if span:
                span.end_call(call, self._tool)
        if not remote and self._dispatcher.catalog.approval_rules():
            await self._note_read(called)
        observed = self._dispatcher.observed
        if (
            observed
            and call.success
            and called
            and observed.is_news(called, call.output, self.reply)
        ):
            await observed.learn(called, call.input, call.output)

    def _outcome(self) -> Awaitable[Any]:
        return self._through(0, self.call, self._ctx)

    async def _note_write(self, tool: Tool) -> None:
        """Tell `after` ahead, so that a fault in storage cannot cost an effect its result."""
        try:
            await self._dispatcher.reads.note(tool.name, self._run)
        except StorageError as error:
            log.error("Call %r was not run: %s", self.call.id, error)
            raise _Unnoted("The call was not run, since the host's storage failed.") from error
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _note_read(self, called: Tool | None) -> None:
        """Tell `after` of the result, or of the error. If that fails, neither goes any further."""
        call = self.call
        may_have_answer = self.has_started or (called and self._dispatcher.middleware)
        is_ours = isinstance(call.exception, _Unnoted)
        if is_ours or not (call.success or (call.status == "failed" and may_have_answer)):
            return
        try:
            for name in {call.name, self._tool.name if self._tool else call.name}:
                await self._dispatcher.reads.note(name, self._run)
        except StorageError as error:
            log.error("The result of call %r is withheld: %s", call.id, error)
            call.status = "unknown" if self.is_write else "failed"
            call.output = f"{call.name} ran, but its result is withheld: the host's storage failed."
            self.reply = b""

    def _check_caller(self, tool: Tool) -> None:
        if tool.callers not in ("both", self._caller):
            how = "from a cell" if tool.callers == "cell" else "directly, and not from a cell"
            raise ToolError(f"{tool.name} was not run. Call it {how}.")

    async def _run_remotely(self, remote: Remote) -> None:
        ticket = Ticket(self._ctx.session_id)
        alone = self._tool is not None and self._tool.concurrency == "exclusive"
        try:
            await self._take_turn(self._dispatcher.lock, ticket, alone=alone)
            await self.before_start()
            self.has_started = True
            outcome = await self._as_read(remote(self.call, self._prior))
            self.reply, self.fatal, self.source, self.decisions = outcome
        finally:
            ticket.release()

    def _preset_status(self) -> CallStatus | None:
        """The status of a resumed call that must not be run now."""
        may_have_run, approval, decision, _ = self._prior
        if approval and not decision:
            self.call.approval = approval
            return "paused"
        if may_have_run and not self._dispatcher.remote:
            tool = self._dispatcher.catalog.find(approval.tool if approval else self.call.name)
            return None if tool and tool.idempotent else "unknown"
        return None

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
            wire = b"" if self._dispatcher.middleware or approval else self._input_wire
            arguments = await self._dispatcher.validation.validated(tool, call.input, wire)
            if approval and is_approved:
                ctx = replace(ctx, _defaults=approval.defaults)
            elif tool.approval and settled is None:
                if not approval and self._take_decision(tool, arguments):
                    return await self._execute(call, ctx)
                ctx = replace(ctx, _defaults=await self._seek_approval(tool, arguments, ctx))
            if isinstance(tool, SavedTool) and ctx.cell_id:
                self.call.name, self.source = tool.name, tool.source
                # The declaration promises them, and the body has no signature to supply them.
                completed = await with_schema_defaults(tool, arguments)
                self.reply = values.encode(completed.arguments)[1]
                raise _Entered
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
            self.call.approval = approval
            raise Paused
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

    async def _handle(self, tool: Tool, arguments: Any, ctx: ToolContext) -> Any:
        if (settled := self._prior.settled) is not None:
            self.has_started = True
            return values.decode(settled)
        dispatcher, ticket = self._dispatcher, Ticket(ctx.session_id, current_ticket.get())
        ticket.cell_id = ctx.cell_id
        lock, order = dispatcher.lock, self._order
        token = current_ticket.set(ticket)
        try:
            # A handler's direct call skips the line, whose head may be waiting for that handler.
            if order and not lock.is_nested(ticket):
                await self._take_turn(order, ticket, alone=tool.concurrency != "parallel")
            if not lock.try_enter(ticket, alone=(alone := tool.concurrency == "exclusive")):
                await self._take_turn(lock, ticket, alone=alone)
            if not tool._is_async:
                await self._take_turn(dispatcher.threads.semaphore(ticket), ticket)
            if dispatcher.catalog.approval_rules() and self.is_write:
                await self._note_write(tool)
            await self.before_start()
            self.has_started = True
            work = self._invoke(tool, arguments, ctx, ticket)
            if tool.cancellable and tool.timeout is None:
                return await (self._as_read(work) if tool.read_only else work)
            timeout = tool.timeout if tool.cancellable else None
            with anyio.move_on_after(timeout, shield=not tool.cancellable):
                return await (self._as_read(work) if tool.cancellable else work)
            raise ToolError(f"{tool.name} timed out after {timeout:g} s. It may have taken effect.")
        finally:
            ticket.release()
            current_ticket.reset(token)

    async def _as_read(self, work: Awaitable[T]) -> T:
        """Await it, within what `limit_read` allows if the call only reads."""
        if self.is_write:
            return await work
        with anyio.CancelScope(deadline=anyio.current_time() + self._read_seconds) as self._reading:
            return await work
        raise _Withdrawn

    async def _invoke(self, tool: Tool, arguments: Any, ctx: ToolContext, ticket: Ticket) -> Any:
        reader = ResultReader(tool, self._dispatcher.limits.max_value_bytes)
        if tool._is_async:
            output = tool.handler(arguments, ctx)
        else:

            def work() -> Any:
                output = tool.handler(arguments, ctx)
                self.has_returned = not is_for_loop(output)
                return reader.read_in_thread(output)

            try:
                output = await self._dispatcher.threads.run(work, ticket)
            finally:
                reader.abandon()
            if not is_for_loop(output):
                return output
        output = await output if inspect.isawaitable(output) else output
        self.has_returned = True
        return await reader.read(output)

    async def _take_turn(
        self, place: ReadWriteLock | FairSemaphore, ticket: Ticket, **how: bool
    ) -> None:
        if not place.try_enter(ticket, **how):
            await self._wait_for_turn(partial(place.enter, ticket, **how))

    async def _wait_for_turn(self, wait: Callable[[], Awaitable[None]]) -> None:
        """`withdraw` ends the wait, and the call with it."""
        began = time.perf_counter()
        try:
            if self.is_approved:
                await wait()
                return
            if not self._is_withdrawn:
                with anyio.CancelScope() as self._queuing:
                    await wait()
                    await anyio.lowlevel.checkpoint_if_cancelled()
        finally:
            self.call.queued += time.perf_counter() - began
        if self._is_withdrawn:
            raise _Withdrawn

    def _succeed(self, plain: Any, wire: bytes) -> None:
        call, limit = self.call, self._dispatcher.limits.max_value_bytes
        if len(wire) > limit:
            raise ResultTooLarge.of(call.name, self._tool, limit, plain, len(wire))
        call.status, call.output, self.reply = "ok", plain, wire

    def _fail(self, error: BaseException) -> None:
        call = self.call
        call.exception = error
        exposed: tuple[type[BaseException], ...]
        own = self._tool.expose_errors if self._tool else ()
        exposed = (ToolError, *(own or self._dispatcher.expose_errors))
        if isinstance(error, BaseExceptionGroup) and error.split(exposed)[1] is None:
            error = unwrapped(error)
            exposed = (type(error),)
        if not isinstance(error, exposed):
            log.error("Tool %r panicked in call %r", call.name, call.id, exc_info=error)
            self._end("aborted")
            return
        message = type(error).__name__
        with suppress(Exception):
            message = str(error) if isinstance(error, ToolError) else str(error) or message
        call.status = "denied" if isinstance(error, Denied) else "failed"
        call.output = values.well_formed(shorten(message, _MAX_MESSAGE_LENGTH))
        if isinstance(error, ToolError) and error.fatal:
            self.fatal = "limit" if isinstance(error, ResultTooLarge) else "script"
        if isinstance(error, ToolError) and error.data is not None:
            try:
                wire = values.encode(error.data)[1]
                if len(wire) > self._dispatcher.limits.max_value_bytes:
                    raise ValueError("it is over max_value_bytes")
                self.reply = wire
            except Exception as fault:
                log.warning("The data of a ToolError from %r was left out: %s", call.name, fault)

    def _end(self, status: CallStatus) -> None:
        if status == "not_started" and self._prior.may_have_run:
            status = "unknown"
        self.call.status, self.call.output = status, STATUS_MESSAGES[status]


class _Unnoted(ToolError):
    """A write was not run, since `after` could not be told of it."""


class _Withdrawn(BaseException):
    """Like a cancellation, it passes middleware that retries on `Exception`."""


class Paused(BaseException):
    """The call awaits approval. It will pass through the middleware again when it is resumed."""


class _Entered(BaseException):
    """The call is to a saved cell. It goes on in the worker, and holds no turn or lock here."""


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
