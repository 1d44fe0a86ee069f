"""One cell, from waiting for a worker to announcing its end."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

import anyio
import anyio.lowlevel

from codemode._core.cells.closing import Closing
from codemode._core.cells.conversation import Conversation, Request
from codemode._core.cells.execution import Execution
from codemode._core.cells.nested import NestedCall
from codemode._core.cells.phases import Move
from codemode._core.cells.worker import WorkerLease
from codemode._core.history.record import RecordStatus
from codemode._core.history.store import RunWriter
from codemode._core.journal.entries import Shown
from codemode._core.journal.recorder import Recorder
from codemode._core.journal.state import new_run
from codemode._core.report.printed import Printed
from codemode._core.report.transcript import INTERRUPTED, Outcome, Transcript
from codemode._core.results import CellError, CellResult
from codemode._core.sandbox.host.pool import SandboxError
from codemode._core.tools import amounts
from codemode._core.util.tasks import current_task, log, runs_inside

_RUNNING = Outcome("running")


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
        self.conversation, self.request = conversation, request
        self.is_unwanted = False
        """Nobody will read its result."""
        self._recorder, limits = recorder, conversation.limits
        self._outcome = _RUNNING  # Until it has closed.
        self._task: anyio.CancelScope | None = None
        self._began = time.perf_counter()
        recorder.has_own_inputs = not conversation.dispatcher.middleware
        self._transcript = transcript = Transcript(
            self.id,
            request.source,
            conversation.dispatcher.catalog,
            conversation.resources,
            limits.max_output_tokens,
            past.seen.outputs,
            None
            if conversation.is_for_one_cell
            else Printed(min(limits.max_recall_bytes, limits.max_value_bytes)),
            conversation.dispatcher.observed,
        )
        for number, edit in past.edits().items():
            transcript.note_edit(number, edit)
        self._history: RunWriter | None = None
        if conversation.history.is_on:
            record = new_run(past, recorder.journal.saved)
            self._history = RunWriter(conversation.history, self.id, record)
        events = conversation.events(self.id, past.begun.exec_id, resumed=recorder.is_resumed)
        self._events = events
        self._execution = execution = Execution(
            conversation, recorder, lease, transcript, events, self._history, new_call
        )
        self._polls, self._closing = execution.polls, Closing(execution, request.max_output_tokens)
        self.terminate, self.release = execution.terminate, execution.release
        self.stop_for_writes = execution.stop_for_writes
        self.fail, self.guesses = execution.fail, execution.guesses

    # For those who wait for it.

    @property
    def has_ended(self) -> bool:
        return self._execution.life.is_closed

    @property
    def is_unattended(self) -> bool:
        return self._closing.is_unattended

    async def poll(self, seconds: float | None, max_tokens: int, at_least: float = 0) -> CellResult:
        """Wait until the cell ends, yields or `seconds` pass; with `None`, until it ends.

        With no new output, it lasts `at_least` so long. Cancelling this loses nothing.
        """
        began, execution = time.perf_counter(), self._execution
        if runs_inside(self._task):
            seconds = at_least = 0
        yielded = await self._polls.wait(seconds, at_least)
        outcome = shown = _RUNNING if yielded else self._outcome
        delta = yielded or self._polls.take()
        if outcome is _RUNNING:
            self._recorder.journal.add(Shown(*delta.extent))
            if execution.life.is_overdue:
                shown = replace(execution.life.so_far, writes=execution.calls.writes_in_flight)
        seconds = self._closing.saved_seconds or time.perf_counter() - began
        result = self._transcript.result(delta, shown, seconds, max_tokens, execution.usage())
        if self._history and outcome is _RUNNING:
            self._history.note(result)
        if self._transcript.has_offered_recall:
            self.conversation.state.is_wanted = True
        return result

    async def ended(self) -> None:
        """Wait for the end without taking the result. The cell's own handlers cannot."""
        if not self.has_ended and not runs_inside(self._task):
            await self._polls.wait_for_end()

    # Its own task.

    async def live(self, given_id: str | None) -> None:
        self._task = current_task()
        amounts.note_in(self.conversation.state.whole_decimals)
        tracing = self.conversation.dispatcher.tracing
        span = tracing.start_cell(self.id, given_id, self.request.source)
        outcome, execution = None, self._execution
        try:
            if self._history:
                self._history.start(self._transcript.calls)
            if self._events:
                await self._events.emit("cell_started", text=self.request.source)
            await execution.run()
        except (SandboxError, OSError) as error:
            execution.fail(CellError("crash", f"No worker could be started: {error}"))
        except Exception:
            log.exception("Cell %s failed in the host", self.id)
            execution.fail(
                CellError("crash", "The host failed while it ran the cell; see its log.")
            )
        finally:
            if execution.life.is_live:  # The event loop itself is closing.
                self.release()
                execution.move(Move.STOP)
            try:
                outcome = await self._wind_up()
            except asyncio.CancelledError:
                # A closing loop cancels each task once, through any shield. If the end went
                # unsaved, a resume would repeat calls.
                outcome = await self._wind_up()
                raise
            finally:
                self._outcome = outcome = outcome or execution.life.outcome
                execution.life.move(Move.CLOSE)
                execution.lease.leave()
                if self._transcript.printed:
                    self._transcript.printed.take()
                execution.value_wire = b""
                if span:
                    span.add_usage(self._execution.usage(), execution.used_before, outcome.status)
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
                    "cell_ended", status=status, error=error, usage=self._execution.usage()
                )
        finally:
            self._polls.wake_all()

    def _end_record(self, history: RunWriter) -> None:
        outcome, transcript, usage = self._outcome, self._transcript, self._execution.usage()
        tokens, seconds = self.request.max_output_tokens, time.perf_counter() - self._began
        for delta in self._polls.unread:
            history.note(transcript.result(delta, _RUNNING, seconds, tokens, usage))
        status: RecordStatus = "interrupted" if outcome.note == INTERRUPTED else outcome.status
        calls = transcript.calls
        if outcome.refusal or (status == "interrupted" and self._recorder.is_replaying):
            status = "paused" if self._recorder.undoes_to == "paused" else "interrupted"
            outcome, calls = replace(outcome, refusal=outcome.refusal or "interrupted"), []
        result, _ = self._closing.last_result(outcome, seconds)
        history.end(status, result, calls, self._execution.calls.decisions)

    async def _wind_up(self) -> Outcome:
        with anyio.CancelScope(shield=True):
            await self._execution.stop()
            return await self._closing.save(self._began, is_unwanted=self.is_unwanted)
        raise AssertionError("a shield lets no cancellation in")
