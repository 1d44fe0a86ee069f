"""The tool calls of one cell: queued, run a few at a time, answered and recorded."""

import asyncio
import contextvars
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import anyio
import anyio.lowlevel

from codemode._util.tasks import Tasks, asyncio_task, in_context, is_cancellation, log
from codemode.cells.conversation import Conversation
from codemode.cells.events import Events
from codemode.cells.result import CellError
from codemode.dispatch.dispatcher import Dispatch, ResultTooLarge
from codemode.durable import entries
from codemode.durable.recorder import Replay
from codemode.durable.state import call_id
from codemode.durable.writer import Journal
from codemode.sandbox.host.connection import Connection
from codemode.sandbox.protocol import Call, Hold, Reject, Resolve
from codemode.storage.base import StorageError
from codemode.tools import values
from codemode.tools.call import Approval, ToolCall
from codemode.tools.tool import ToolError

_CUT = "[cut: over max_recorded_bytes]"
_MAX_SHORT_MESSAGE = 200
_TIME_SLICE = 0.002  # Handlers that never block would otherwise hold the event loop.


@dataclass(slots=True)
class _Job:
    number: int  # The worker's own name for the call.
    dispatch: Dispatch
    input_bytes: int
    is_marked_started: bool = False
    is_delivered: bool = False


@dataclass(slots=True)
class _IdleRunner:
    woken: anyio.Event
    job: _Job | None = None


class Calls:
    def __init__(
        self,
        conversation: Conversation,
        cell_id: str,
        begun: entries.Begun,
        journal: Journal,
        replay: Replay | None,
        events: Events | None,
        on_breach: Callable[[CellError], None],
    ) -> None:
        self._conversation = conversation
        self._limits = conversation.limits
        self._cell_id, self._begun = cell_id, begun
        self._journal, self._replay = journal, replay
        self._deferred: deque[_Job] = deque()  # Until the replay has caught up.
        self._unsaved: deque[tuple[int, Resolve | Reject]] = deque()  # With the journal's length.
        self._paused: deque[_Job] = deque()
        self._events = events
        self._on_breach = on_breach
        self._runners = Tasks()
        self._idle: _IdleRunner | None = None
        self._expects_more = True
        self._queue: deque[_Job] = deque()
        self._taken: set[Dispatch] = set()
        self._accepting = self._running = True
        self._pending_bytes = self._recorded_bytes = 0
        self.records: list[ToolCall] = []
        self.ended: list[tuple[int, ToolCall]] = []
        """Those that nobody has been told of, each with its number."""
        self.body_has_returned = False
        self.loose_ends: list[tuple[int, ToolCall]] = []
        """Those that came to nothing after the body had returned, so it cannot have known."""
        self.worker: Connection | None = None
        """Where results go, for as long as someone is there to read them."""

    def submit(self, message: Call) -> None:
        if breach := self._breach(message):
            self._on_breach(breach)
            return
        conversation = self._conversation
        call = ToolCall(
            id=call_id(self._begun, message.call),
            name=values.well_formed(message.name),
            input=values.decode(message.value) if message.value else {},
        )
        ctx = conversation.context(self._cell_id, call.id)
        job = _Job(message.call, Dispatch(conversation.dispatcher, call, ctx), len(message.value))
        replay = self._replay
        if not (replay and replay.recognises(message)):
            self._journal.add(entries.Issued(message.name, message.value), job.input_bytes)
        self.records.append(call)
        self._pending_bytes += job.input_bytes
        if replay is None or replay.has_caught_up:
            self._launch(job)
        elif replay.restore(job.number, job.dispatch):
            self._pending_bytes -= job.input_bytes
            self._keep(job, is_news=job.number not in replay.past.seen.calls)
        else:
            replay.prepare(job.number, job.dispatch)
            self._deferred.append(job)

    def catch_up(self) -> None:
        """The replay has matched the journal so far, so the calls that never ended may go on."""
        if self._replay and not self._replay.has_caught_up:
            self._replay.catch_up(len(self.records))
            for job in self._deferred:
                self._launch(job)
            self._deferred.clear()

    def reminders(self) -> list[str]:
        """Of what these calls have left running."""
        return self._conversation.resources.reminders(self._cell_id)

    @property
    def has_paused(self) -> bool:
        return bool(self._paused)

    @property
    def approvals(self) -> dict[int, Approval]:
        """What the paused calls await, by their numbers."""
        calls = sorted((job.number, job.dispatch.call) for job in self._paused)
        return {number: call.approval for number, call in calls if call.approval}

    def _launch(self, job: _Job) -> None:
        if self._journal.is_durable:
            job.dispatch.before_start = partial(self._save_start, job)
        if self._accepting and self._idle:
            self._taken.add(job.dispatch)
            self._wake_idle_runner(job)
        elif self._accepting and len(self._runners) < self._limits.max_concurrent_calls:
            self._taken.add(job.dispatch)
            self._runners.spawn(partial(self._run_from, job))
        else:
            self._queue.append(job)

    def stop_queue(self) -> None:
        """Calls that have started go on. The others never start."""
        self._accepting = False
        for dispatch in self._taken:
            dispatch.withdraw()

    def cancel(self) -> None:
        self._accepting = self._running = False
        self._runners.cancel()

    async def join(self) -> None:
        self._expects_more = False
        self._wake_idle_runner(None)
        await self._runners.join()

    async def aclose(self) -> None:
        """Cancel what is left, and close every record."""
        self.cancel()
        await self._runners.aclose()
        while jobs := self._queue or self._deferred:
            await self._abandon(jobs.popleft())
        # It refers to the cell, and that cycle would keep every record until a full collection.
        self._on_breach = lambda error: None

    async def abandon_paused(self) -> None:
        while self._paused:
            await self._abandon(self._paused.popleft())

    async def _abandon(self, job: _Job) -> None:
        job.dispatch.call.approval = None
        job.dispatch.abandon()
        await self._record(job)

    def _breach(self, message: Call) -> CellError | None:
        limits = self._limits
        if message.call != len(self.records) + 1:
            return CellError("crash", "The worker numbered its calls out of order.")
        if len(self.records) >= limits.max_calls:
            advice = "Make fewer calls, or spread them over several cells."
            return CellError(
                "limit", f"The cell went over max_calls ({limits.max_calls:,}). {advice}"
            )
        if self._pending_bytes > limits.memory_bytes:
            return CellError(
                "memory",
                f"Arguments of unfinished calls are over memory_bytes ({limits.memory_bytes:,}). "
                "Await some calls before making more.",
            )
        return None

    async def _run_from(self, job: _Job) -> None:
        """Run `job`, then queued ones. A task for each call would double the cost of a fan-out.

        If a handler cancels this task, another takes over, so that the next call is not hit.
        """
        task, slice_end = asyncio_task(), time.perf_counter() + _TIME_SLICE
        try:
            while True:
                await in_context(contextvars.copy_context(), self._run(job))
                if task and task.cancelling():
                    break
                if not self._queue:
                    if not (following := await self._wait_for_job()):
                        return
                    job, slice_end = following, time.perf_counter() + _TIME_SLICE
                    continue
                if self.worker and self.worker.is_congested:
                    await self.worker.flushed()  # Unread results must not pile up in the host.
                elif time.perf_counter() > slice_end:
                    await anyio.lowlevel.checkpoint()
                    slice_end = time.perf_counter() + _TIME_SLICE
                if not (self._queue and self._accepting):
                    return
                job = self._queue.popleft()
                self._taken.add(job.dispatch)
        except asyncio.CancelledError as error:
            if is_cancellation(error):
                raise
        if self._queue and self._accepting:
            job = self._queue.popleft()
            self._taken.add(job.dispatch)
            self._runners.spawn(partial(self._run_from, job))

    async def _wait_for_job(self) -> _Job | None:
        """One runner stays, since a new task costs more than a quick call does."""
        if self._idle or not (self._accepting and self._expects_more):
            return None
        self._idle = idle = _IdleRunner(anyio.Event())
        try:
            await idle.woken.wait()
        except BaseException:
            if idle.job:
                self._queue.appendleft(idle.job)
            else:
                self._idle = None
            raise
        return idle.job

    def _wake_idle_runner(self, job: _Job | None) -> None:
        if idle := self._idle:
            self._idle, idle.job = None, job
            idle.woken.set()

    async def _run(self, job: _Job) -> None:
        dispatch, call = job.dispatch, job.dispatch.call
        try:
            if self._events and self._running:
                await self._events.emit("call_started", call=call)
            if self._running:
                await dispatch.run()
            else:
                dispatch.abandon()
            if isinstance(call.exception, ResultTooLarge):
                self._on_breach(CellError("limit", call.output))
            elif call.status not in ("paused", "not_started"):
                await self._deliver(job)
            elif self.worker and call.status == "paused":
                self.worker.send(Hold())
        finally:
            self._taken.discard(dispatch)
            if not job.is_delivered and dispatch.has_started != job.is_marked_started:
                # A resume runs a call that has no result if, and only if, it never began.
                mark = entries.Started if dispatch.has_started else entries.Withdrawn
                self._journal.add(mark(job.number))
            if call.status == "paused":
                self._paused.append(job)
            else:
                await self._record(job)

    async def _save_start(self, job: _Job) -> None:
        self._journal.add(entries.Started(job.number))
        job.is_marked_started = True
        try:
            await self._journal.save()
        except StorageError as error:
            log.error("A call of cell %s was not run: %s", self._cell_id, error)
            cause = "max_journal_bytes is used up" if self._journal.is_full else "storage failed"
            raise ToolError(
                f"The call was not run, since it could not be recorded: {cause}."
            ) from error
        await anyio.lowlevel.checkpoint_if_cancelled()

    async def _deliver(self, job: _Job) -> None:
        """Journal a result, then give it to the cell. Both see results in the same order."""
        call, reply, journal = job.dispatch.call, job.dispatch.reply, self._journal
        message = "" if call.success else call.output
        began = call.started_at.timestamp()
        ended = entries.Ended(
            job.number, call.name, call.status, message, reply, began, call.duration
        )
        journal.add(ended, len(reply) + len(message))
        job.is_delivered = True
        result = Resolve(job.number, reply) if call.success else Reject(job.number, message, reply)
        self._unsaved.append((place := journal.length, result))
        try:
            if journal.is_durable:
                await journal.save()
        except StorageError as error:
            log.error("A result of cell %s is not saved yet: %s", self._cell_id, error)
        finally:
            # Even unsaved, the cell may see it: no later call starts until it has been saved.
            while self._unsaved and self._unsaved[0][0] <= place:
                result = self._unsaved.popleft()[1]
                if self.worker:
                    self.worker.send(result)

    async def _record(self, job: _Job) -> None:
        call = job.dispatch.call
        self._pending_bytes -= job.input_bytes
        if self.body_has_returned and not call.success:
            self.loose_ends.append((job.number, call))
        try:
            if self._events:
                await self._events.emit("call_ended", call=call)
        finally:
            self._keep(job, is_news=True)

    def _keep(self, job: _Job, *, is_news: bool) -> None:
        call = job.dispatch.call
        output_bytes = len(job.dispatch.reply if call.success else call.output)
        self._recorded_bytes += job.input_bytes + output_bytes
        if self._recorded_bytes > self._limits.max_recorded_bytes:
            call.cut, call.input, call.exception = True, _CUT, None
            call.output = _CUT if call.success else call.output[:_MAX_SHORT_MESSAGE]
        if is_news:
            self.ended.append((job.number, call))
