"""One cell's life, from waiting for a worker to its last call's end.

`_settle` alone decides how a cell ends, and the first ending wins. A body that has returned
counts as completed even if the cell is then terminated or runs out of wall time.
"""

import asyncio
import signal
import time
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import assert_never

import anyio
import anyio.lowlevel

from codemode._util.tasks import log, runs_inside
from codemode.cells.bridge import Bridge
from codemode.cells.calls import Calls
from codemode.cells.conversation import Conversation
from codemode.cells.ending import save_ending
from codemode.cells.lease import WorkerLease
from codemode.cells.request import Request
from codemode.cells.result import CellError, CellResult, ErrorKind
from codemode.durable import entries
from codemode.durable.recorder import Diverged, Replay
from codemode.durable.writer import Journal
from codemode.report.diagnostics import Diagnostics
from codemode.report.hints import sharpened
from codemode.report.transcript import INTERRUPTED, RUNNING, Outcome, OutputDelta, Transcript
from codemode.sandbox import protocol
from codemode.sandbox.host.connection import WorkerGone
from codemode.sandbox.host.pool import SPARES, SandboxError, Worker
from codemode.storage.base import StorageError
from codemode.tools import values

_WORKER_KINDS: dict[str, ErrorKind] = {
    "syntax": "syntax",
    "script": "script",
    "memory": "memory",
    "limit": "limit",
}
_MAX_MESSAGE_LENGTH = 20_000
_NO_SLOT = "A cell that a tool started found max_live_cells reached, and cannot wait."


@dataclass(eq=False, slots=True)
class _Look:
    """Someone who waits for the cell to yield or end."""

    may_yield: bool
    reads: bool = True
    woken: anyio.Event = field(default_factory=anyio.Event)
    news: OutputDelta | None = None
    """All up to the `yield_control()` that woke it."""


class Cell:
    def __init__(
        self,
        conversation: Conversation,
        cell_id: str,
        request: Request,
        begun: entries.Begun,
        journal: Journal,
        lease: WorkerLease,
        replay: Replay | None = None,
    ) -> None:
        self.id = cell_id
        self.conversation = conversation
        self.request = request
        self.has_ended = False
        self.is_parked = False
        """It paused with nobody looking, so what it has to tell is in storage, for any replica."""
        self.task: anyio.CancelScope | None = None
        self._limits = conversation.limits
        events = conversation.events(cell_id, begun.exec_id)
        self._journal, self._replay = journal, replay
        self._began = time.perf_counter()
        self._saved_seconds: float | None = None
        self._calls = Calls(conversation, cell_id, begun, journal, replay, events, self._fail)
        self._diagnostics = Diagnostics(
            request.source, self._calls, conversation.dispatcher.catalog
        )
        self._transcript = Transcript(
            cell_id,
            self._calls,
            self._diagnostics,
            journal,
            self._limits.max_output_tokens,
            request.max_output_tokens,
        )
        self._bridge = Bridge(conversation, self._transcript, events, journal, replay)
        if replay:
            self._transcript.seen = replay.past.seen
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + self._limits.wall_seconds)
        self._lease = lease
        self._returned: Outcome | None = None
        self._outcome: Outcome | None = None
        self._is_terminated = self._has_yielded = self._is_saving = False
        self._looks: list[_Look] = []

    # For those who watch it.

    async def look(self, seconds: float | None, max_tokens: int) -> CellResult:
        """Wait until the cell ends, yields or `seconds` pass; with `None`, until it ends.

        Cancelling this loses nothing.
        """
        look, began = _Look(may_yield=seconds is not None), time.perf_counter()
        if not self.has_ended and not (look.may_yield and self._has_yielded):
            self._looks.append(look)
            try:
                seconds = 0 if runs_inside(self.task) else seconds
                with nullcontext() if seconds is None else anyio.move_on_after(seconds):
                    await look.woken.wait()
            except BaseException:
                if look.news:
                    self._transcript.put_back(look.news)
                    self._yield()
                raise
            finally:
                self._looks.remove(look)
        outcome = self._outcome if self.has_ended and self._outcome and not look.news else RUNNING
        news = look.news or self._take_news()
        seconds = self._saved_seconds or time.perf_counter() - began
        return self._transcript.result(news, outcome, seconds, max_tokens)

    def terminate(self) -> None:
        """Kill the worker and cancel the calls, with no `await`. The cell ends soon after."""
        self._is_terminated = True
        self._kill_worker()
        self._calls.cancel()
        self._scope.cancel()

    def release(self) -> None:
        """The host has no more use for the cell, which ends soon after.

        One that was resumed is only interrupted, since a decision must outlive the request that
        brought it. Its calls in flight get `linger_seconds`.
        """
        if self._replay:
            self._settle(INTERRUPTED)
            if not self._replay.has_caught_up:
                self._scope.cancel()
        elif not self._is_saving:
            self.terminate()

    def refuse(self, error: CellError) -> None:
        """In place of `live`, for a cell that may not run."""
        self._fail(error)
        self._end()

    async def ended(self) -> None:
        """Wait for the end without taking the result. The cell's own handlers cannot."""
        if not self.has_ended and not runs_inside(self.task):
            self._looks.append(look := _Look(may_yield=False, reads=False))
            try:
                await look.woken.wait()
            finally:
                self._looks.remove(look)

    def _take_news(self) -> OutputDelta:
        self._has_yielded = False
        return self._transcript.take()

    def _yield(self) -> None:
        self._has_yielded = True
        for look in self._looks:
            if look.may_yield and not look.woken.is_set():
                look.news = self._take_news()  # Now, or later output would slip into it.
                look.woken.set()
                return

    # Its own task.

    async def live(self, given_id: str | None) -> None:
        tracing = self.conversation.dispatcher.tracing
        span = tracing.start_cell(self.id, given_id, self.request.source)
        try:
            with self._scope:
                if not await self._lease.take_slot():
                    self._fail(CellError("limit", _NO_SLOT))
                await self._run()
                await self._calls.join()
            if self._outcome is None:
                await self._cut_short()
        except (SandboxError, OSError) as error:
            self._fail(CellError("crash", f"No worker could be started: {error}"))
        except Exception:
            log.exception("Cell %s failed in the host", self.id)
            self._fail(CellError("crash", "The host failed while it ran the cell; see its log."))
        finally:
            # If the event loop itself is closing.
            self._settle(INTERRUPTED if self._replay else Outcome("terminated"))
            try:
                await self._wind_up()
            except asyncio.CancelledError:
                # A closing loop cancels each task once, through any shield. If the end went
                # unsaved, a resume would repeat calls.
                await self._wind_up()
                raise
            finally:
                if span and (outcome := self._outcome):
                    span.end_cell(outcome.status, outcome.value, outcome.error)
                self._lease.leave()
                self._end()

    async def _wind_up(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._lease.release_worker()
            await self._calls.aclose()
            if self._calls.has_paused or self._journal.may_be_saved:
                await self._save()
                await self._follow_pause()

    def _end(self) -> None:
        self.has_ended = True
        for look in self._looks:
            look.woken.set()

    async def _run(self) -> None:
        """Serve a worker until the cell's outcome is settled."""
        attempts = SPARES + 2  # Every spare may have died with the launcher.
        while self._outcome is None and not self._is_terminated:
            self._calls.worker = worker = await self._lease.running_worker()
            for result in self._replay.results() if self._replay else ():
                worker.send(result)
            try:
                while self._outcome is None:
                    if self._returned:
                        self._linger()
                    if self._scope.cancel_called:
                        # anyio cannot cancel a wait that is already over, as each is in a flood.
                        await anyio.lowlevel.checkpoint_if_cancelled()
                    await self._handle_all(await worker.receive(), worker)
            except WorkerGone as gone:
                if self._is_terminated:
                    return
                attempts -= 1
                self._calls.worker = None
                exit_code = await self._lease.release_worker()
                if not (gone.before_start and attempts and exit_code != -signal.SIGPROF):
                    self._fail(self._lease.cause_of_death(exit_code))

    async def _cut_short(self) -> None:
        """Terminated, or out of time. What the worker had already said still counts."""
        self._calls.cancel()
        if worker := self._lease.worker:
            self._kill_worker()
            await self._handle_all(worker.last_words(), worker)
        if self._returned or self._is_terminated:
            self._diagnostics.was_cut_short = self._outcome is None
            self._settle(self._returned or Outcome("terminated"))
            return
        cause = "ran" if worker else "waited for one of max_live_cells"
        message = f"The cell {cause} for longer than wall_seconds ({self._limits.wall_seconds:g})."
        self._fail(CellError("timeout", message))

    async def _handle_all(self, messages: Iterable[protocol.WorkerMessage], worker: Worker) -> None:
        try:
            for message in messages:
                if self._outcome:
                    return
                await self._handle(message, worker)
        except (protocol.ProtocolError, values.Unserialisable) as error:
            self._fail(CellError("crash", f"The cell's worker sent what cannot be read: {error}."))
        except Diverged as error:
            self._settle(
                Outcome("failed", error=CellError("script", str(error)), refusal="diverged")
            )
        except StorageError as error:
            log.error("Cell %s lost its storage: %s", self.id, error)
            self._fail(CellError("crash", "The host's storage failed in store() or load()."))

    async def _handle(self, message: protocol.WorkerMessage, worker: Worker) -> None:
        match message:
            case protocol.Call():
                self._calls.submit(message)
            case protocol.Print() | protocol.Media() | protocol.Notify():
                await self._bridge.show(message)
            case protocol.Returned(value):
                self._returned = Outcome("completed", values.decode(value) if value else None)
                self._calls.body_has_returned = True
            case protocol.Finished(unfired_timers):
                if self._returned is None:
                    raise protocol.ProtocolError("an end with no result")
                self._calls.catch_up()
                self._diagnostics.unfired_timers = unfired_timers
                worker.retire()
                self._settle(self._returned)
            case protocol.Failed(kind, text, line, column):
                if kind not in _WORKER_KINDS or min(line, column) < 0:
                    raise protocol.ProtocolError("a malformed failure")
                text = values.well_formed(text[:_MAX_MESSAGE_LENGTH])
                if self._replay and not self._replay.has_caught_up:
                    self._replay.check_failure(len(self._calls.records), text)
                error = CellError(_WORKER_KINDS[kind], text, line or None, column or None)
                self._fail(sharpened(error, self.request.source))
            case protocol.SawPromise() | protocol.Unhandled() | protocol.UnhandledError():
                self._diagnostics.hear(message)
            case protocol.Yield():
                if not self._replay or self._replay.has_caught_up:
                    self._yield()
            case protocol.ClockRead():
                self._journal.add(entries.ClockRead(*message))
            case protocol.TimerFired():
                self._journal.add(entries.TimerFired(*message))
            case protocol.CaughtUp():
                self._calls.catch_up()
            case protocol.Idle():
                if not self._calls.has_paused:
                    raise protocol.ProtocolError("a pause that nothing asked for")
                self._settle(Outcome("paused"))
            case protocol.Store():
                if breach := await self._bridge.store(message):
                    self._fail(breach)
            case protocol.Load() | protocol.HasTool() | protocol.ListTools() | protocol.TimeZone():
                if not self._scope.cancel_called:
                    await self._bridge.answer(message, worker)
            case _:
                assert_never(message)

    # Endings.

    def _settle(self, outcome: Outcome) -> None:
        # No await here: the first ending wins, and nothing interleaves.
        if self._outcome is None:
            self._outcome = outcome
            self._kill_worker()
            if outcome.status != "completed":
                self._calls.stop_queue()
            if self._calls.records:
                self._linger()

    async def _save(self) -> None:
        """The one revision of an outcome: a cell with calls that await approval is not done."""
        assert self._outcome
        self._is_saving = True
        outcome, seconds = self._outcome, time.perf_counter() - self._began
        if outcome is INTERRUPTED and self._is_terminated:
            outcome = Outcome("terminated")
        elif self._calls.has_paused and outcome.status in ("completed", "paused"):
            outcome = Outcome("terminated" if self._is_terminated else "paused")
        self._outcome = await save_ending(
            outcome,
            seconds,
            calls=self._calls,
            transcript=self._transcript,
            journal=self._journal,
            replay=self._replay,
            catalog=self.conversation.dispatcher.catalog,
        )
        if self._replay:
            self._saved_seconds = seconds  # So that every resume gives the same text.

    async def _follow_pause(self) -> None:
        """Only now that a pause is saved do we know whether anyone is there to hear of it."""
        if not self._outcome or self._outcome.status != "paused":
            return
        if self._is_terminated:
            await self._save()
        elif any(look.reads and not look.woken.is_set() for look in self._looks):
            with suppress(StorageError):  # At worst, the output is shown twice.
                await self._journal.save("paused", [self._transcript.as_shown()])
        else:
            self.is_parked = True

    def _fail(self, error: CellError) -> None:
        self._settle(Outcome("failed", error=error))

    def _linger(self) -> None:
        """Start the time that calls in flight are given, unless it is already running."""
        linger_end = anyio.current_time() + self._limits.linger_seconds
        if linger_end < self._scope.deadline:
            self._scope.deadline = linger_end

    def _kill_worker(self) -> None:
        self._calls.worker = None
        self._lease.kill_worker()
