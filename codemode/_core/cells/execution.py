"""Runs a cell's code: serves its worker, and gives its calls their time once the code has ended."""

import signal
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio
import anyio.lowlevel

from codemode._core.catalog.missing import unknown_tool
from codemode._core.cells.calls import Calls
from codemode._core.cells.conversation import Conversation
from codemode._core.cells.events import Events
from codemode._core.cells.nested import NestedCall
from codemode._core.cells.phases import Lifecycle, Move, Phase
from codemode._core.cells.polls import Polls
from codemode._core.cells.worker import Bridge, WorkerLease
from codemode._core.history.store import RunWriter
from codemode._core.journal.recorder import Diverged, Recorder
from codemode._core.journal.saved_results import saved_usage
from codemode._core.report.hints import sharpened
from codemode._core.report.transcript import Transcript
from codemode._core.results import CellError, ErrorKind, Usage
from codemode._core.sandbox import protocol
from codemode._core.sandbox.host.connection import WorkerGone
from codemode._core.sandbox.host.pool import SPARES, Worker
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.util.tasks import call_later, log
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
_MIN_CHECK_SECONDS = 0.1


class Execution:
    def __init__(
        self,
        conversation: Conversation,
        recorder: Recorder,
        lease: WorkerLease,
        transcript: Transcript,
        events: Events | None,
        history: RunWriter | None,
        new_call: Callable[..., NestedCall],
    ) -> None:
        self.conversation, self._limits = conversation, conversation.limits
        self.recorder, self.lease, self.transcript = recorder, lease, transcript
        self.life = Lifecycle()
        self.polls = Polls(self.life, transcript)
        self.calls = Calls(conversation, recorder, lease, transcript, events, self.fail, new_call)
        self.bridge = Bridge(conversation, recorder, transcript, events, history)
        self.used_before = saved_usage(recorder.past)
        self.guesses = Counter[int]()
        """In a forecast, by call: how much the cell may have gone by its unknown result."""
        self.value_wire = b""
        self.has_failed_soundly = False
        """It failed in a way that leaves its variables worth keeping."""
        self._scope = anyio.CancelScope(deadline=recorder.deadline)
        self._is_terminated = False
        self._stop_lingering: Callable[[], None] | None = None

    def terminate(self) -> None:
        """Kill the worker and cancel the calls, with no `await`. The cell ends soon after."""
        self._is_terminated = True
        if self.calls.has_paused:
            self.life.move(Move.HOLD)
        self.life.move(Move.TERMINATE)
        self.lease.kill_worker()
        self.calls.cancel()
        self._scope.cancel()

    def stop_for_writes(self) -> list[str]:
        """Name its writes in flight. If it has any, stop its code: it ends when they have."""
        writes = [call.name for call in self.calls.writes_in_flight]
        if writes and self.recorder.is_resumed:
            self.move(Move.INTERRUPT)
        elif writes and self.life.is_live and not self.calls.has_paused:
            self.fail(CellError("script", "The host closed before the cell had ended."))
        return writes

    def release(self) -> None:
        """The host has no more use for the cell, which ends soon after.

        One that was resumed is only interrupted, since a decision must outlive the request that
        brought it. Its calls in flight get `linger_seconds`.
        """
        if self.recorder.is_resumed:
            if self.life.is_live or self.calls.writes_in_flight:
                self.move(Move.INTERRUPT)
            seconds = 0 if self.recorder.is_replaying else self._limits.linger_seconds
            self._scope.deadline = min(self._scope.deadline, anyio.current_time() + seconds)
        elif self.life.phase is not Phase.PAUSED:
            self.terminate()

    def usage(self) -> Usage:
        """A replay makes the earlier calls and reads again, but in a new worker."""
        before, lease, calls, bridge = self.used_before, self.lease, self.calls, self.bridge
        return Usage(
            cpu_seconds=before.cpu_seconds + lease.cpu_seconds,
            peak_memory_bytes=max(before.peak_memory_bytes, lease.peak_memory_bytes),
            calls=max(before.calls, len(self.transcript.calls)),
            bytes_in=max(before.bytes_in, calls.bytes_in + bridge.bytes_in),
            bytes_out=max(before.bytes_out, calls.bytes_out + bridge.bytes_out),
        )

    async def run(self) -> None:
        """Return once the cell has reached an ending, and its calls have had their time."""
        with self._scope:
            if not await self.lease.take_slot():
                self.fail(CellError("limit", _NO_SLOT))
            await self._serve_worker()
            await self.calls.join()
        if self.life.is_live:
            await self._cut_short()

    async def stop(self) -> None:
        """After `run`, whatever became of it: let go of the worker, and close every call."""
        if self._stop_lingering:
            self._stop_lingering()
        self.life.is_overdue = False
        await self.lease.release_worker()
        await self.calls.aclose()
        if self.calls.cut_writes:
            self._answer_for_cut_writes()

    async def _serve_worker(self) -> None:
        life = self.life
        attempts = SPARES + 2  # Every spare may have died with the launcher.
        while life.phase in (Phase.RUNNING, Phase.RETURNED):
            worker = await self._start_worker()
            try:
                with self._guarded():
                    while life.is_live:
                        if life.has_returned:
                            self._linger()
                        if self._scope.cancel_called:
                            # anyio cannot cancel a wait that is over, as each is in a flood.
                            await anyio.lowlevel.checkpoint_if_cancelled()
                        await self._handle(await worker.receive(self._try_handle), worker)
            except WorkerGone as gone:
                if self.life.phase is Phase.STOPPING:
                    return
                attempts -= 1
                exit_code = await self.lease.release_worker()
                if not (gone.before_start and attempts and exit_code != -signal.SIGPROF):
                    self.fail(self.lease.cause_of_death(exit_code))

    async def _start_worker(self) -> Worker:
        worker = await self.lease.running_worker()
        for result in self.recorder.past_results():
            worker.send(result, expect_more=True)
        return worker

    async def _cut_short(self) -> None:
        """Terminated, or out of time. What the worker had already said still counts."""
        self.calls.cancel()
        if worker := self.lease.worker:
            self.lease.kill_worker()
            with self._guarded():
                for message in worker.drain():
                    await self._handle(message, worker)
        if self.life.has_returned and self.life.is_live:
            self.transcript.note_cut_short()
            self._finish()
        elif self.life.phase is Phase.STOPPING:
            self.move(Move.STOP)
        else:
            cause = "ran" if worker else "waited for one of max_live_cells"
            limit = f"wall_seconds ({self._limits.wall_seconds:g})"
            self.fail(CellError("timeout", f"The cell {cause} for longer than {limit}."))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """End the cell for what may go wrong with a message."""
        try:
            yield
        except (protocol.ProtocolError, values.Unserialisable) as error:
            self.fail(CellError("crash", f"The cell's worker sent what cannot be read: {error}."))
        except Diverged as error:
            self.life.fail(CellError("script", str(error)), "diverged")
            self._wind_down()
        except StorageError as error:
            log.error("Cell %s lost its storage: %s", self.recorder.past.cell_id, error)
            self.fail(CellError("crash", "The host's storage failed while the cell used it."))

    def _try_handle(self, message: protocol.WorkerMessage) -> bool:
        """Deal with the kinds that come in floods, if that needs no waiting."""
        if not self.life.is_live or self._scope.cancel_called:
            return False
        if type(message) is protocol.Call:
            return self.calls.try_issue(message)
        if is_printed := type(message) is protocol.Print and self.bridge.try_print(message):
            self.polls.tell_of_output()
        return is_printed

    async def _handle(self, message: protocol.WorkerMessage, worker: Worker) -> None:
        match message:
            case _ if not self.life.is_live:
                return
            case protocol.Call():
                await self.calls.issue(message)
            case protocol.Print():
                await self.bridge.print(message)
            case protocol.SavedEnded():
                await self.calls.end_saved(message)
            case protocol.Media():
                await self.bridge.show(message)
            case protocol.Notify():
                await self.bridge.notify(message)
            case protocol.Returned(value):
                self.value_wire = value
                await self._take_returned(value)
                self.transcript.hear(message)
            case protocol.Finished():
                if not self.life.has_returned:
                    raise protocol.ProtocolError("an end with no result")
                self.calls.catch_up()
                self.transcript.hear(message)
                worker.retire(message)
                self._finish(message.dropped_call)
            case protocol.Failed("missing_tool", name, line, column) if min(line, column) > 0:
                fault = unknown_tool(values.well_formed(name), self.conversation.dispatcher.catalog)
                self.fail(CellError("script", f"Nothing was run. {fault}", line, column))
            case protocol.Failed(kind, text, line, column):
                if kind not in _WORKER_KINDS or min(line, column) < 0:
                    raise protocol.ProtocolError("a malformed failure")
                text = values.well_formed(shorten(text, _MAX_MESSAGE_LENGTH))
                self.recorder.check_failure(len(self.transcript.calls), text)
                self.has_failed_soundly = message.keeps_variables
                error = CellError(_WORKER_KINDS[kind], text, line or None, column or None)
                self.fail(sharpened(error, self.recorder.past.begun.source))
            case protocol.Unhandled() | protocol.UnhandledError():
                self.transcript.hear(message)
            case protocol.Guessed(call, change):
                self.guesses[min(call, len(self.transcript.calls))] += change
            case protocol.Yield():
                if not self.recorder.is_replaying:
                    self.polls.hand_over()
            case protocol.ClockRead() | protocol.TimerFired():
                self.recorder.note(message)
            case protocol.CaughtUp():
                self.calls.catch_up()
            case protocol.Idle():
                if not self.calls.has_paused:
                    raise protocol.ProtocolError("a pause that nothing asked for")
                self.move(Move.IDLE)
            case protocol.Store():
                if breach := await self.bridge.store(message):
                    self.fail(breach)
            case (
                protocol.KeepBundle()
                | protocol.KeepVariable()
                | protocol.DropVariable()
                | protocol.KeptAll()
            ):
                self.bridge.hear(message)
            case _:
                if not self._scope.cancel_called:
                    await self.bridge.answer(message, worker)
        self.polls.tell_of_output()

    async def _take_returned(self, wire: bytes) -> None:
        limit = self._limits.memory_bytes
        try:
            self.life.return_with((await values.decode_within(wire or b"null", limit))[0])
        except values.TooLarge:
            text = f"The returned value is over memory_bytes ({limit:,}) in the host. Return less."
            self.fail(CellError("memory", text))

    # Endings.

    def move(self, move: Move) -> None:
        if self.life.move(move):
            self._wind_down()

    def fail(self, error: CellError) -> None:
        self.life.fail(error)
        self._wind_down()

    def _finish(self, dropped_call: str = "") -> None:
        """`dropped_call` names the tool that a timer would have called, had it fired."""
        tool = dropped_call and self.conversation.dispatcher.catalog.find(dropped_call)
        if tool and not tool.read_only:
            self.has_failed_soundly = True
            self.fail(CellError("script", _DROPPED.format(tool.name)))
        if self.calls.has_paused:
            self.move(Move.HOLD)
        self.move(Move.FINISH)

    def _wind_down(self) -> None:
        """On reaching an ending."""
        self.lease.kill_worker()
        self.calls.stop(may_start=not self.recorder.is_replaying)
        if self.calls.unfinished:
            self._linger()

    def _linger(self) -> None:
        """The cell's code has ended. Start the time that its calls get, unless that is running."""
        if not self._stop_lingering:
            self.calls.limit_reads(seconds := self._limits.linger_seconds)
            self._stop_lingering = call_later(seconds, self._check_on_writes)

    def _check_on_writes(self) -> None:
        """Go on while writes do, since each may lead to the next, and tell whoever waits."""
        has_written, is_writing = self.calls.take_write_news(), self.calls.writes_in_flight
        if not (has_written or is_writing):
            self._scope.cancel()
            return
        if is_writing and not self.life.is_overdue and self.life.phase is not Phase.INTERRUPTED:
            self.life.is_overdue = True
            self.polls.hand_over()
        seconds = max(self._limits.linger_seconds, _MIN_CHECK_SECONDS)
        self._stop_lingering = call_later(seconds, self._check_on_writes)

    def _answer_for_cut_writes(self) -> None:
        """A cell that left work undone has not completed."""
        if self._is_terminated:
            self.life.move(Move.CUT)
        elif self.life.phase is Phase.COMPLETED and not self.calls.has_paused:
            is_late = anyio.current_time() >= self.recorder.deadline
            limit = f"It passed wall_seconds ({self._limits.wall_seconds:g})"
            text = _CUT_WRITES.format(limit if is_late else "The cell ended", self.calls.cut_writes)
            self.has_failed_soundly = True
            self.life.fail(CellError("timeout" if is_late else "script", text), by=Move.LOSE)
