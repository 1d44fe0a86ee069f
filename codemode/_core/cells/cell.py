"""Runs one cell, from waiting for a worker to saving its end, and tells those who wait for it."""

import asyncio
import signal
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace

import anyio
import anyio.lowlevel

from codemode._core.catalog.missing import unknown_tool
from codemode._core.cells.calls import Calls
from codemode._core.cells.conversation import Conversation, Request
from codemode._core.cells.nested import NestedCall, storage_failure
from codemode._core.cells.phases import Lifecycle, Move, Phase
from codemode._core.cells.undo import notices
from codemode._core.cells.worker import Bridge, WorkerLease
from codemode._core.history.record import RecordStatus
from codemode._core.history.store import RunWriter
from codemode._core.journal.entries import Shown, Unread
from codemode._core.journal.recorder import Diverged, Recorder, recallable
from codemode._core.journal.saved_results import Ending, saved_usage
from codemode._core.journal.state import new_run
from codemode._core.report import render
from codemode._core.report.hints import sharpened
from codemode._core.report.printed import Printed
from codemode._core.report.transcript import INTERRUPTED, UNSAVED, Outcome, OutputDelta, Transcript
from codemode._core.results import CellError, CellResult, ErrorKind, Usage
from codemode._core.sandbox import protocol
from codemode._core.sandbox.host.connection import WorkerGone
from codemode._core.sandbox.host.pool import SPARES, SandboxError, Worker
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.util.tasks import Signal, call_later, current_task, log, new_signal, runs_inside
from codemode._core.util.text import shorten

_WORKER_KINDS: dict[str, ErrorKind] = {
    "syntax": "syntax",
    "script": "script",
    "memory": "memory",
    "limit": "limit",
}
_MAX_MESSAGE_LENGTH = 20_000
_NO_SLOT = "A cell that a tool started found max_live_cells reached, and cannot wait."
_CUT_WRITES = (
    "{} before {} of its calls had finished, and they were stopped. Await every call, "
    "as in `await Promise.all(items.map(...))`, and do only what is left."
)
_DROPPED = (
    "The cell ended while a timer was pending, which would have gone on to call {}. That call was "
    "not made. Await the work that sets the timer, and do only what is left."
)
_MIN_CHECK_SECONDS, _AFTER_NEWS_SECONDS = 0.1, 0.25
_RUNNING = Outcome("running")


@dataclass(eq=False, slots=True)
class _Poll:
    """Someone who waits for the cell to yield or end."""

    may_yield: bool
    reads: bool = True
    wants_output: bool = False
    woken: Signal = field(default_factory=new_signal)
    delta: OutputDelta | None = None
    """All up to the `yield_control()` that woke it."""


class Cell:
    def __init__(
        self,
        conversation: Conversation,
        request: Request,
        recorder: Recorder,
        lease: WorkerLease,
        new_call: Callable[..., NestedCall] = NestedCall,
    ) -> None:
        past = recorder.past
        self.id = recorder.journal.key[1]
        self.guesses = Counter[int]()
        """In a forecast, by call: how much the cell may have gone by its unknown result."""
        self.conversation, self.request = conversation, request
        self.is_unwanted = False
        """Nobody will read its result."""
        self.is_unattended = False
        """It paused with nobody waiting, so its result is in storage, for any replica."""
        self._limits = conversation.limits
        self._recorder, self._lease = recorder, lease
        self._life = Lifecycle()
        self._outcome = _RUNNING  # Until it has closed.
        self._task: anyio.CancelScope | None = None
        self._scope = anyio.CancelScope(deadline=recorder.deadline)
        self._began = time.perf_counter()
        self._saved_seconds: float | None = None
        self._has_yielded = self._has_failed_soundly = self._is_terminated = False
        self._stop_lingering: Callable[[], None] | None = None
        self._is_overdue = False  # Its code ended a while ago, and its writes go on.
        self._polls: list[_Poll] = []
        self._value_wire = b""
        recorder.has_own_inputs = not conversation.dispatcher.middleware
        self._transcript = transcript = Transcript(
            self.id,
            request.source,
            conversation.dispatcher.catalog,
            conversation.resources,
            self._limits.max_output_tokens,
            past.seen.outputs,
            None
            if conversation.is_for_one_cell
            else Printed(min(self._limits.max_recall_bytes, self._limits.max_value_bytes)),
            conversation.dispatcher.observed,
        )
        for number, edit in past.edits().items():
            transcript.note_edit(number, edit)
        self._history: RunWriter | None = None
        if conversation.history.is_on:
            record = new_run(past, recorder.journal.saved)
            self._history = RunWriter(conversation.history, self.id, record)
        self._used_before = saved_usage(past)
        events = conversation.events(self.id, past.begun.exec_id, resumed=recorder.is_resumed)
        self._events = events
        self._calls = Calls(conversation, recorder, lease, transcript, events, self._fail, new_call)
        self._bridge = Bridge(conversation, recorder, transcript, events, self._history)

    # For those who wait for it.

    @property
    def has_ended(self) -> bool:
        return self._life.phase is Phase.CLOSED

    async def poll(self, seconds: float | None, max_tokens: int, at_least: float = 0) -> CellResult:
        """Wait until the cell ends, yields or `seconds` pass; with `None`, until it ends.

        With no new output, it lasts `at_least` so long. Cancelling this loses nothing.
        """
        poll, began = _Poll(may_yield=seconds is not None), time.perf_counter()
        if not self.has_ended and not (poll.may_yield and self._has_yielded):
            self._polls.append(poll)
            try:
                if runs_inside(self._task):
                    seconds = at_least = 0
                with nullcontext() if seconds is None else anyio.move_on_after(seconds):
                    await poll.woken.wait()
                if at_least > (seconds or 0):
                    await self._wait_for_news(poll, at_least - (seconds or 0))
            except BaseException:
                if poll.delta:
                    self._transcript.put_back(poll.delta)
                    self._yield()
                raise
            finally:
                self._polls.remove(poll)
        outcome = _RUNNING if poll.delta else self._outcome
        delta = poll.delta or self._take_delta()
        if outcome is _RUNNING:
            self._recorder.journal.add(Shown(*delta.extent))
        seconds = self._saved_seconds or time.perf_counter() - began
        shown = self._while_overdue() if outcome is _RUNNING and self._is_overdue else outcome
        result = self._transcript.result(delta, shown, seconds, max_tokens, self._usage())
        if self._history and outcome is _RUNNING:
            self._history.note(result)
        if self._transcript.has_offered_recall:
            self.conversation.state.is_wanted = True
        return result

    async def _wait_for_news(self, poll: _Poll, seconds: float) -> None:
        """After new output it waits a moment more, since the cell's end often follows."""
        for poll.wants_output in True, False:
            is_moot = poll.wants_output and self._transcript.has_news
            if not (self.has_ended or poll.delta or is_moot):
                poll.woken = new_signal()
                with anyio.move_on_after(
                    seconds if poll.wants_output else min(seconds, _AFTER_NEWS_SECONDS)
                ):
                    await poll.woken.wait()

    def terminate(self) -> None:
        """Kill the worker and cancel the calls, with no `await`. The cell ends soon after."""
        self._is_terminated = True
        if self._calls.has_paused:
            self._life.move(Move.HOLD)
        self._life.move(Move.TERMINATE)
        self._lease.kill_worker()
        self._calls.cancel()
        self._scope.cancel()

    def release(self) -> None:
        """The host has no more use for the cell, which ends soon after.

        One that was resumed is only interrupted, since a decision must outlive the request that
        brought it. Its calls in flight get `linger_seconds`.
        """
        if self._recorder.is_resumed:
            if self._life.is_live or self._calls.writes_in_flight:
                self._move(Move.INTERRUPT)
            seconds = 0 if self._recorder.is_replaying else self._limits.linger_seconds
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + seconds)
        elif self._life.phase is not Phase.PAUSED:
            self.terminate()

    async def ended(self) -> None:
        """Wait for the end without taking the result. The cell's own handlers cannot."""
        if not self.has_ended and not runs_inside(self._task):
            self._polls.append(poll := _Poll(may_yield=False, reads=False))
            try:
                await poll.woken.wait()
            finally:
                self._polls.remove(poll)

    def _usage(self) -> Usage:
        """A replay makes the earlier calls and reads again, but in a new worker."""
        before, lease, calls, bridge = self._used_before, self._lease, self._calls, self._bridge
        return Usage(
            cpu_seconds=before.cpu_seconds + lease.cpu_seconds,
            peak_memory_bytes=max(before.peak_memory_bytes, lease.peak_memory_bytes),
            calls=max(before.calls, len(self._transcript.calls)),
            bytes_in=max(before.bytes_in, calls.bytes_in + bridge.bytes_in),
            bytes_out=max(before.bytes_out, calls.bytes_out + bridge.bytes_out),
        )

    def _while_overdue(self) -> Outcome:
        return replace(self._life.so_far, writes=self._calls.writes_in_flight)

    def _take_delta(self) -> OutputDelta:
        self._has_yielded = False
        # While an ending is being saved, "not started" is not yet sure to stay true.
        return self._transcript.take(
            with_calls=self._life.is_live or self._is_overdue or self.has_ended
        )

    def _yield(self) -> None:
        self._has_yielded = True
        for poll in self._polls:
            if poll.may_yield and not poll.woken.is_set():
                poll.delta = self._take_delta()  # Now, or later output would slip into it.
                poll.woken.set()
                return

    # Its own task.

    async def live(self, given_id: str | None) -> None:
        self._task = current_task()
        tracing = self.conversation.dispatcher.tracing
        span = tracing.start_cell(self.id, given_id, self.request.source)
        outcome = None
        try:
            if self._history:
                self._history.start(self._transcript.calls)
            if self._events:
                await self._events.emit("cell_started", text=self.request.source)
            with self._scope:
                if not await self._lease.take_slot():
                    self._fail(CellError("limit", _NO_SLOT))
                await self._serve_worker()
                await self._calls.join()
            if self._life.is_live:
                await self._cut_short()
        except (SandboxError, OSError) as error:
            self._fail(CellError("crash", f"No worker could be started: {error}"))
        except Exception:
            log.exception("Cell %s failed in the host", self.id)
            self._fail(CellError("crash", "The host failed while it ran the cell; see its log."))
        finally:
            if self._life.is_live:  # The event loop itself is closing.
                self.release()
                self._move(Move.STOP)
            try:
                outcome = await self._wind_up()
            except asyncio.CancelledError:
                # A closing loop cancels each task once, through any shield. If the end went
                # unsaved, a resume would repeat calls.
                outcome = await self._wind_up()
                raise
            finally:
                self._outcome = outcome = outcome or self._life.outcome
                self._life.move(Move.CLOSE)
                self._lease.leave()
                if self._transcript.printed:
                    self._transcript.printed.take()
                self._value_wire = b""
                if span:
                    span.add_usage(self._usage(), self._used_before, outcome.status)
                    span.end_cell(outcome.status, outcome.value, outcome.error)

    async def announce_end(self) -> None:
        """After `live`. The result is final, so nothing here can change it."""
        try:
            if self._history:
                self._end_record(self._history)
                await self._history.saved(self._recorder.deadline)
            if self._events:
                status, error = self._outcome.status, self._outcome.error
                await self._events.emit(
                    "cell_ended", status=status, error=error, usage=self._usage()
                )
        finally:
            for poll in self._polls:
                poll.woken.set()

    def _end_record(self, history: RunWriter) -> None:
        outcome, transcript, usage = self._outcome, self._transcript, self._usage()
        tokens, seconds = self.request.max_output_tokens, time.perf_counter() - self._began
        for delta in filter(None, (poll.delta for poll in self._polls)):  # Taken, but not yet read.
            history.note(transcript.result(delta, _RUNNING, seconds, tokens, usage))
        status: RecordStatus = "interrupted" if outcome.note == INTERRUPTED else outcome.status
        calls = transcript.calls
        if outcome.refusal or (status == "interrupted" and self._recorder.is_replaying):
            status = "paused" if self._recorder.undoes_to == "paused" else "interrupted"
            outcome, calls = replace(outcome, refusal=outcome.refusal or "interrupted"), []
        history.end(status, self._last_result(outcome, seconds)[0], calls, self._calls.decisions)

    async def _serve_worker(self) -> None:
        life = self._life
        attempts = SPARES + 2  # Every spare may have died with the launcher.
        while life.phase in (Phase.RUNNING, Phase.RETURNED):
            worker = await self._start_worker()
            try:
                while life.is_live:
                    if life.has_returned:
                        self._linger()
                    if self._scope.cancel_called:
                        # anyio cannot cancel a wait that is already over, as each is in a flood.
                        await anyio.lowlevel.checkpoint_if_cancelled()
                    await self._handle_all(await worker.receive(), worker)
            except WorkerGone as gone:
                if self._life.phase is Phase.STOPPING:
                    return
                attempts -= 1
                exit_code = await self._lease.release_worker()
                if not (gone.before_start and attempts and exit_code != -signal.SIGPROF):
                    self._fail(self._lease.cause_of_death(exit_code))

    async def _start_worker(self) -> Worker:
        worker = await self._lease.running_worker()
        for result in self._recorder.past_results():
            worker.send(result, expect_more=True)
        return worker

    async def _cut_short(self) -> None:
        """Terminated, or out of time. What the worker had already said still counts."""
        self._calls.cancel()
        if worker := self._lease.worker:
            self._lease.kill_worker()
            await self._handle_all(worker.drain(), worker)
        if self._life.has_returned and self._life.is_live:
            self._transcript.note_cut_short()
            self._finish()
        elif self._life.phase is Phase.STOPPING:
            self._move(Move.STOP)
        else:
            cause = "ran" if worker else "waited for one of max_live_cells"
            limit = f"wall_seconds ({self._limits.wall_seconds:g})"
            self._fail(CellError("timeout", f"The cell {cause} for longer than {limit}."))

    async def _handle_all(self, messages: Iterable[protocol.WorkerMessage], worker: Worker) -> None:
        try:
            for message in messages:
                if not self._life.is_live:
                    return
                await self._handle(message, worker)
            for poll in self._polls:
                if poll.wants_output and self._transcript.has_news:
                    poll.woken.set()
        except (protocol.ProtocolError, values.Unserialisable) as error:
            self._fail(CellError("crash", f"The cell's worker sent what cannot be read: {error}."))
        except Diverged as error:
            self._life.fail(CellError("script", str(error)), "diverged")
            self._wind_down()
        except StorageError as error:
            log.error("Cell %s lost its storage: %s", self.id, error)
            self._fail(CellError("crash", "The host's storage failed while the cell used it."))

    async def _handle(self, message: protocol.WorkerMessage, worker: Worker) -> None:
        match message:
            case protocol.Call():
                await self._calls.issue(message)
            case protocol.Print():
                await self._bridge.print(message)
            case protocol.SavedEnded():
                await self._calls.end_saved(message)
            case protocol.Media():
                await self._bridge.show(message)
            case protocol.Notify():
                await self._bridge.notify(message)
            case protocol.Returned(value):
                self._value_wire = value
                await self._take_returned(value)
                self._transcript.hear(message)
            case protocol.Finished():
                if not self._life.has_returned:
                    raise protocol.ProtocolError("an end with no result")
                self._calls.catch_up()
                self._transcript.hear(message)
                worker.retire(message)
                self._finish(message.dropped_call)
            case protocol.Failed("missing_tool", name, line, column) if min(line, column) > 0:
                fault = unknown_tool(values.well_formed(name), self.conversation.dispatcher.catalog)
                self._fail(CellError("script", f"Nothing was run. {fault}", line, column))
            case protocol.Failed(kind, text, line, column):
                if kind not in _WORKER_KINDS or min(line, column) < 0:
                    raise protocol.ProtocolError("a malformed failure")
                text = values.well_formed(shorten(text, _MAX_MESSAGE_LENGTH))
                self._recorder.check_failure(len(self._transcript.calls), text)
                self._has_failed_soundly = message.keeps_variables
                error = CellError(_WORKER_KINDS[kind], text, line or None, column or None)
                self._fail(sharpened(error, self.request.source))
            case protocol.Unhandled() | protocol.UnhandledError():
                self._transcript.hear(message)
            case protocol.Guessed(call, change):
                self.guesses[min(call, len(self._transcript.calls))] += change
            case protocol.Yield():
                if not self._recorder.is_replaying:
                    self._yield()
            case protocol.ClockRead() | protocol.TimerFired():
                self._recorder.note(message)
            case protocol.CaughtUp():
                self._calls.catch_up()
            case protocol.Idle():
                if not self._calls.has_paused:
                    raise protocol.ProtocolError("a pause that nothing asked for")
                self._move(Move.IDLE)
            case protocol.Store():
                if breach := await self._bridge.store(message):
                    self._fail(breach)
            case (
                protocol.KeepBundle()
                | protocol.KeepVariable()
                | protocol.DropVariable()
                | protocol.KeptAll()
            ):
                self._bridge.hear(message)
            case _:
                if not self._scope.cancel_called:
                    await self._bridge.answer(message, worker)

    async def _take_returned(self, wire: bytes) -> None:
        limit = self._limits.memory_bytes
        try:
            self._life.return_with((await values.decode_within(wire or b"null", limit))[0])
        except values.TooLarge:
            text = f"The returned value is over memory_bytes ({limit:,}) in the host. Return less."
            self._fail(CellError("memory", text))

    # Endings.

    def _move(self, move: Move) -> None:
        if self._life.move(move):
            self._wind_down()

    def _fail(self, error: CellError) -> None:
        self._life.fail(error)
        self._wind_down()

    def _finish(self, dropped_call: str = "") -> None:
        """`dropped_call` names the tool that a timer would have called, had it fired."""
        tool = dropped_call and self.conversation.dispatcher.catalog.find(dropped_call)
        if tool and not tool.read_only:
            self._has_failed_soundly = True
            self._fail(CellError("script", _DROPPED.format(tool.name)))
        if self._calls.has_paused:
            self._move(Move.HOLD)
        self._move(Move.FINISH)

    def _wind_down(self) -> None:
        """On reaching an ending."""
        self._lease.kill_worker()
        self._calls.stop(may_start=not self._recorder.is_replaying)
        if self._calls.unfinished:
            self._linger()

    def _linger(self) -> None:
        """The cell's code has ended. Start the time that its calls get, unless that is running."""
        if not self._stop_lingering:
            self._calls.limit_reads(seconds := self._limits.linger_seconds)
            self._stop_lingering = call_later(seconds, self._check_on_writes)

    def _check_on_writes(self) -> None:
        """Go on while writes do, since each may lead to the next, and tell whoever waits."""
        has_written, is_writing = self._calls.take_write_news(), self._calls.writes_in_flight
        if not (has_written or is_writing):
            self._scope.cancel()
            return
        if is_writing and not self._is_overdue and self._life.phase is not Phase.INTERRUPTED:
            self._is_overdue = True
            self._yield()
        seconds = max(self._limits.linger_seconds, _MIN_CHECK_SECONDS)
        self._stop_lingering = call_later(seconds, self._check_on_writes)

    def _answer_for_cut_writes(self) -> None:
        """A cell that left work undone has not completed."""
        if self._is_terminated:
            self._life.move(Move.CUT)
        elif self._life.phase is Phase.COMPLETED and not self._calls.has_paused:
            is_late = anyio.current_time() >= self._recorder.deadline
            limit = f"It passed wall_seconds ({self._limits.wall_seconds:g})"
            text = _CUT_WRITES.format(
                limit if is_late else "The cell ended", self._calls.cut_writes
            )
            self._has_failed_soundly = True
            self._life.fail(CellError("timeout" if is_late else "script", text), by=Move.LOSE)

    async def _wind_up(self) -> Outcome:
        with anyio.CancelScope(shield=True):
            if self._stop_lingering:
                self._stop_lingering()
            self._is_overdue = False
            await self._lease.release_worker()
            await self._calls.aclose()
            if self._calls.cut_writes:
                self._answer_for_cut_writes()
            await self._tell_of_undo()
            if self._calls.final and self._life.phase is Phase.COMPLETED:
                await self._conclude(self._calls.final[1])
            elif self._life.phase is Phase.COMPLETED and not self._calls.has_paused:
                ours = self.conversation  # A forecast's notes are never read.
                self._transcript.note_shapes(
                    set() if ours.is_for_one_cell else ours.state.shapes_told
                )
            journal = self._recorder.journal
            self._transcript.can_recall_calls = journal.size <= self._limits.max_recall_bytes
            if not (self._calls.has_paused or journal.may_be_saved):
                return await self._save_end(time.perf_counter() - self._began)
            seconds = time.perf_counter() - self._began
            # So that every resume gives the same text.
            self._saved_seconds = seconds if self._recorder.is_resumed else None
            return await self._save_resumable(seconds) or await self._save_end(seconds)
        raise AssertionError("a shield lets no cancellation in")

    async def _tell_of_undo(self) -> None:
        ours = self.conversation
        is_unread = self.is_unwanted or self._life.phase is Phase.INTERRUPTED
        is_read = not (
            is_unread or self._recorder.is_replaying or ours.is_for_one_cell or ours.is_known
        )
        if is_read and ours.dispatcher.catalog.has_undo:
            with suppress(StorageError):  # The next cell is told.
                self._transcript.notes += (await notices(ours).update(lambda _: {})).values()

    async def _conclude(self, wire: bytes) -> None:
        """Make a final tool's result the value. It is final if the model has nothing to hear."""
        transcript, self._value_wire = self._transcript, wire
        if failures := self._calls.late_failures:
            heading = "the answer is not final, since these calls did not succeed:"
            transcript.notes.append("\n".join(render.list_calls(heading, failures)))
        elif transcript.has_loose_ends:
            transcript.notes.append("the answer is not final. Read the notes above.")
        value = (await values.decode_within(wire, 1 << 60))[0]
        self._life.conclude(value, is_final=not transcript.has_loose_ends)

    async def _save_resumable(self, seconds: float) -> Outcome | None:
        """Save a cell that can go on later. `None` if it cannot, or was terminated meanwhile."""
        life, recorder = self._life, self._recorder
        if self._calls.has_paused:
            life.move(Move.HOLD)
        phase, outcome = life.phase, life.outcome
        if phase is Phase.INTERRUPTED and not recorder.journal.is_full:
            self._calls.mark_may_still_run(after=recorder.journal.length)
            await (recorder.undo_claim() if recorder.is_replaying else recorder.interrupt())
            outcome = replace(outcome, note=INTERRUPTED)
        elif recorder.is_replaying and phase is not Phase.TERMINATED:
            await recorder.undo_claim()
            outcome = replace(outcome, refusal=outcome.refusal or "replay_failed")
        elif phase is Phase.PAUSED:
            outcome = await self._save_pause(seconds)
        else:
            return None
        return outcome if life.phase is phase else None

    async def _save_pause(self, seconds: float) -> Outcome:
        recorder, approvals = self._recorder, self._calls.approvals
        self._calls.mark_may_still_run(after=recorder.journal.length)
        outcome = Outcome("paused", approvals=list(approvals.values()))
        result, extent = self._last_result(outcome, seconds)
        try:
            catalog = self.conversation.dispatcher.catalog
            await recorder.pause(approvals, catalog, result, Unread(*extent))
        except StorageError as error:
            log.error("Cell %s could not pause: %s", self.id, error)
            what = "Calls need approval, but the cell could not pause"
            self._life.fail(storage_failure(what, recorder, error), by=Move.LOSE)
        if self._life.phase is Phase.PAUSED:
            if any(poll.reads and not poll.woken.is_set() for poll in self._polls):
                await recorder.mark_read(Shown(*extent))
            else:
                self.is_unattended = True
        return outcome

    async def _save_end(self, seconds: float) -> Outcome:
        await self._calls.abandon_paused()
        await self._write_variables()
        outcome, journal = self._life.outcome, self._recorder.journal
        self.is_unattended = False
        ending = self._ending()
        is_worth_saving = ending and (journal.is_durable or self._recorder.has_effects)
        if not (journal.may_be_saved or (is_worth_saving and not journal.is_full)):
            self._hold_for_recall(ending)
            return outcome
        result, extent = self._last_result(outcome, seconds)
        is_saved = await self._recorder.finish(result, Shown(*extent), ending=ending)
        if journal.last_write or not journal.saved or journal.is_full:
            self._hold_for_recall(ending)
        if is_saved:
            return outcome
        # If this host dies now, another will carry the cell on from what storage has.
        has_postponed = self._calls.mark_may_still_run(after=journal.saved)
        is_settled = outcome.status == "completed" and not has_postponed
        return outcome if is_settled else replace(outcome, note=UNSAVED.format(cell_id=self.id))

    async def _write_variables(self) -> None:
        if (error := self._life.outcome.error) and error.kind == "syntax":
            return
        is_sound = self._life.phase is Phase.COMPLETED or self._has_failed_soundly
        await self._bridge.write_variables(is_sound=is_sound)

    def _ending(self) -> Ending | None:
        """`None` if no later cell could recall this one."""
        if (printed := self._transcript.printed) is None:
            return None
        value = self._value_wire if self._life.phase is Phase.COMPLETED else b""
        cut_off = {number: (call.status, call.output) for number, call in self._calls.cut_off}
        is_kept = len(value) <= self._limits.max_recall_bytes
        return Ending(value if is_kept else None, printed.take(), cut_off)

    def _hold_for_recall(self, ending: Ending | None) -> None:
        if ending:
            journal = self._recorder.journal
            is_whole = not (journal.saved or journal.is_full)
            entries = recallable(journal.unsaved) if is_whole else []
            self.conversation.hold(self.id, entries, ending, journal.size)

    def _last_result(
        self, outcome: Outcome, seconds: float
    ) -> tuple[CellResult, tuple[int, list[int]]]:
        """The result for the journal. It takes nothing from whoever polls next."""
        delta, tokens = self._transcript.peek(), self.request.max_output_tokens
        return self._transcript.result(delta, outcome, seconds, tokens, self._usage()), delta.extent
