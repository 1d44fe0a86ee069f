"""A cell's workflow. It holds the journal and schedules the calls, and understands neither.

The order of its commands is a stored format: see messages.py.
"""

import asyncio
import json
import zlib
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

from codemode.temporal.messages import (
    BATCH_CHARACTERS,
    BUSY,
    CELL,
    CELLS_QUEUE,
    CLOSED,
    LOST,
    POLLED_OUT,
    RUN_CALL,
    RUN_CELL,
    TOO_LONG,
    Attempt,
    AttemptEnd,
    CallOrder,
    CellStart,
    Exchange,
    Inbound,
    check_version,
    pack_state,
    unpack_state,
    unpacked,
)

_MAX_CARRIED = 1_400_000
_MAX_INLINE = 16_000
# A server ends a workflow at 51,200 events or 50 MiB, and takes 2,000 updates.
_MAX_EVENTS, _MAX_HISTORY_BYTES, _MAX_UPDATES = 49_000, 48_000_000, 1900
_EVENTS_PER_CALL, _UPDATES_PER_CALL = 14, 2  # At most.
_MAX_POLLS = 1500
_MAX_PACKED_JOURNAL = 11_500_000
_MAX_TASK_BYTES = 1_000_000  # Of calls. One message of 4 MB holds all that a workflow task does.
# It also takes only ten updates at a time. If clients had them all, the host could answer none.
_MAX_REQUESTS = 5
_MAX_FAULTS = 10
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 30
_IDEMPOTENT_ATTEMPTS = 10
_YEAR = timedelta(days=366)  # The cell's own limits end its activities.
_ONCE = RetryPolicy(maximum_attempts=1)


@dataclass
class _CellState:
    epoch: int = 0
    state: str = ""
    journal: list[str] = field(default_factory=list)
    expires_at: float = 0.0
    queued: dict[str, list[str]] = field(default_factory=dict)
    outcomes: dict[str, str] = field(default_factory=dict)
    """Of the calls whose end the journal does not have yet."""
    requests: dict[str, str] = field(default_factory=dict)
    responses: dict[str, str] = field(default_factory=dict)


@workflow.defn(name=CELL, sandboxed=False)
class CellWorkflow:
    @workflow.init
    def __init__(self, start: CellStart) -> None:
        self._start = replace(start, carried="")
        self._cell = _CellState(**unpack_state(start.carried))
        self._running: dict[str, workflow.ActivityHandle[str]] = {}
        self._uncommitted: list[str] = []
        self._exchanges = self._updates = self._journal_bytes = 0
        self._room: dict[str, int] = {}  # What each running call's outcome may take.
        self._task, self._task_bytes = 0, 0  # The workflow task, and the calls that it has started.
        self._next_task: asyncio.Task[None] | None = None
        self._can_continue = True
        self._result: str | None = None  # Set as the run closes, and empty if it continues.

    @workflow.run
    async def run(self, start: CellStart) -> str:
        check_version(start.version)
        cell, faults, delay = self._cell, 0, _FIRST_DELAY_SECONDS
        self._start_queued()
        while True:
            if cell.state == "paused":
                seconds = max(1, cell.expires_at - workflow.time())
                with suppress(TimeoutError):
                    await workflow.wait_condition(lambda: bool(cell.requests), timeout=seconds)
            began = workflow.time()
            try:
                end = await self._attempt()
            except ActivityError as error:
                if workflow.cancellation_reason() is not None:
                    raise
                # A host that dies is no fault of the cell's. An error that keeps coming back is.
                is_fault = isinstance(error.cause, ApplicationError) and error.cause.non_retryable
                if (faults := faults + 1 if is_fault else 0) > _MAX_FAULTS:
                    raise
                cell.expires_at = 0
                if workflow.time() - began > _MAX_DELAY_SECONDS:  # It had been going well.
                    delay = _FIRST_DELAY_SECONDS
                await workflow.sleep(delay)
                delay = min(2 * delay, _MAX_DELAY_SECONDS)
                continue
            if end.result:
                await self._close(end.result)
                return end.result
            cell.expires_at, faults, delay = end.expires_at, 0, _FIRST_DELAY_SECONDS

    @workflow.update
    async def request(self, id: str, request: str, terminates: bool = False) -> str:
        """A client's `exec`, `wait` or `resume`. An empty answer means: ask the next run."""
        self._updates += 1
        cell = self._cell
        if id not in cell.responses:
            cell.requests[id] = request
        await workflow.wait_condition(lambda: id not in cell.requests or self._result is not None)
        return cell.responses.get(id) or (CLOSED if self._result else "")

    @request.validator
    def _check_room(self, id: str, request: str, terminates: bool = False) -> None:
        """The last place is kept for a termination, which long waits must not hold up."""
        room = _MAX_REQUESTS if terminates else _MAX_REQUESTS - 1
        if len(self._cell.requests) >= room and id not in self._cell.requests:
            raise ApplicationError("The cell has too many requests to answer.", type=BUSY)
        is_poll = self._cell.state == "paused" and request.startswith('["wait"') and not terminates
        if is_poll and not self._can_continue and self._updates > _MAX_POLLS:
            message = "It is still paused, and has answered too many waits. Resume or terminate it."
            raise ApplicationError(message, type=POLLED_OUT)

    @workflow.update
    async def exchange(self, exchange: Exchange) -> Inbound:
        """It waits for an outcome or a request, until the host's next exchange takes its place."""
        self._updates += 1
        cell = self._cell
        if exchange.epoch != cell.epoch:  # It has changed since the validator ran.
            return Inbound(is_replaced=True)
        self._exchanges = number = self._exchanges + 1
        for kind, *fields in exchange.messages:
            self._apply(kind, fields)
        self._start_queued()

        def is_over() -> bool:
            return exchange.epoch != cell.epoch or number != self._exchanges

        def inbound() -> Inbound:
            outcomes = {key: cell.outcomes[key] for key in exchange.awaited if key in cell.outcomes}
            requests = {k: v for k, v in cell.requests.items() if k not in exchange.known_requests}
            outcomes = {k: v if len(v) <= _MAX_INLINE else "" for k, v in outcomes.items()}
            return Inbound(_batch(outcomes), _batch(requests))

        await workflow.wait_condition(lambda: is_over() or inbound() != Inbound())
        return Inbound(is_replaced=exchange.epoch != cell.epoch) if is_over() else inbound()

    @exchange.validator
    def _check_epoch(self, exchange: Exchange) -> None:
        if exchange.epoch != self._cell.epoch:
            raise ApplicationError("Another host has taken the cell.")

    @workflow.query
    def journal(self, offset: int) -> list[str]:
        """The cell's state, and one page of its journal's text."""
        text = "".join(f"{line}\n" for line in self._cell.journal)
        return [self._cell.state, text[offset : offset + BATCH_CHARACTERS]]

    @workflow.query
    def outcomes(self, keys: list[str]) -> dict[str, str]:
        """The first of these, as many as fit in one message."""
        return _batch({key: self._cell.outcomes.get(key, LOST) for key in keys})

    def _apply(self, kind: str, fields: list[str]) -> None:
        cell = self._cell
        match kind, *fields:
            case "text", text:
                self._uncommitted.append(text)
            case "packed", text:
                self._uncommitted.append(unpacked(text))
                self._journal_bytes += len(text)
                # Calls must not be held back for a next run that could not be given the journal.
                self._can_continue &= self._journal_bytes <= 2 * _MAX_CARRIED
            case "commit", state, *settled:
                cell.journal += "".join(self._uncommitted).splitlines()
                cell.state, self._uncommitted = state, []
                for key in settled:
                    cell.outcomes.pop(key, None)
            case "call", key, *order if key not in cell.outcomes and key not in self._running:
                cell.queued[key] = order
            case "response", id, response:
                cell.requests.pop(id, None)
                cell.responses[id] = response
                if len(cell.responses) > _MAX_REQUESTS:  # Each client has had its own by now.
                    del cell.responses[next(iter(cell.responses))]

    async def _attempt(self) -> AttemptEnd:
        """Have some host run the cell until it pauses or ends. The epoch fences earlier hosts."""
        cell = self._cell
        cell.epoch += 1
        self._uncommitted = []
        start = replace(self._start, source="") if cell.journal else self._start
        attempt = workflow.start_activity(
            RUN_CELL,
            Attempt(start, cell.epoch, len(cell.journal), _batch(cell.requests)),
            result_type=AttemptEnd,
            task_queue=CELLS_QUEUE.format(workflow.info().task_queue),
            start_to_close_timeout=_YEAR,
            heartbeat_timeout=timedelta(seconds=start.options.heartbeat_seconds),
            retry_policy=_ONCE,
        )
        try:
            while not attempt.done():
                await workflow.wait_condition(
                    lambda: attempt.done() or (self._should_continue() and not self._running)
                )
                if not attempt.done():
                    await self._continue_as_new()
            end: AttemptEnd = await attempt
            return end
        finally:
            cell.epoch += 1

    def _should_continue(self) -> bool:
        """Not before this run has done something, or it could go on continuing for ever."""
        info = workflow.info()
        is_long = info.get_current_history_length() > self._start.events_per_run
        is_due = is_long or info.is_continue_as_new_suggested()
        return is_due and self._can_continue and self._exchanges > 2 and self._cell.state != "ended"

    async def _continue_as_new(self) -> None:
        cell = self._cell
        if not _can_carry(asdict(cell)):
            self._can_continue = False
            self._start_queued()
            return
        await self._close("")
        source = "" if cell.journal else self._start.source
        workflow.continue_as_new(
            replace(self._start, source=source, carried=pack_state(asdict(cell)))
        )

    async def _close(self, result: str) -> None:
        self._cell.epoch += 1
        self._result = result
        for call in list(self._running.values()):
            call.cancel()
        await workflow.wait_condition(workflow.all_handlers_finished)

    def _start_queued(self) -> None:
        """While the run is about to continue as new, calls stay queued, for the next run."""
        cell, info = self._cell, workflow.info()
        if cell.state == "ended" or self._should_continue() or not cell.queued:
            return
        if self._task != info.get_current_history_length():
            self._task, self._task_bytes = info.get_current_history_length(), 0
        options_bytes = len(json.dumps(vars(self._start.options)))
        for key, (name, queue, retry, call, *room) in list(cell.queued.items()):
            size = options_bytes + len(call)
            if not self._has_room_for(size + int(room[0]) if room else None):
                if room and self._running:  # They may leave some of the room that they hold.
                    return
                cell.outcomes[key] = TOO_LONG
            elif room and self._task_bytes and self._task_bytes + size > _MAX_TASK_BYTES:
                self._next_task = self._next_task or asyncio.create_task(self._start_in_next_task())
                return
            else:
                self._task_bytes += size
                self._room |= {key: int(room[0])} if room else {}
                self._start_call(key, name, queue, retry, call)
            del cell.queued[key]

    def _has_room_for(self, call_bytes: int | None) -> bool:
        """Whether the history can take one more call, whatever the running ones then give."""
        info, calls = workflow.info(), len(self._running) + 1
        events, size = info.get_current_history_length(), info.get_current_history_size()
        if call_bytes is None:  # As version 1 judged it.
            return events <= 45_000 and size <= 35_000_000 and self._updates <= 1800
        # The rest of the journal may yet arrive, and its arguments a second time, as calls.
        unsettled = sum(map(len, self._cell.outcomes.values()))
        size += max(unsettled, 2 * (_MAX_PACKED_JOURNAL - self._journal_bytes))
        return (
            size + self._task_bytes + sum(self._room.values()) + call_bytes <= _MAX_HISTORY_BYTES
            and events + calls * _EVENTS_PER_CALL <= _MAX_EVENTS
            and self._updates + calls * _UPDATES_PER_CALL <= _MAX_UPDATES
        )

    async def _start_in_next_task(self) -> None:
        await workflow.sleep(0.001)
        self._next_task = None
        self._start_queued()

    def _start_call(self, key: str, name: str, queue: str, retry: str, call: str) -> None:
        def finish(activity: "asyncio.Future[str]") -> None:
            del self._running[key]
            has_failed = activity.cancelled() or activity.exception()
            self._cell.outcomes[key] = LOST if has_failed else activity.result()
            if self._room.pop(key, None):
                self._start_queued()

        options = self._start.options
        self._running[key] = activity = workflow.start_activity(
            RUN_CALL,
            CallOrder(options, self._start.cell_id, call),
            result_type=str,
            task_queue=queue or None,
            summary=name,
            start_to_close_timeout=_YEAR,
            heartbeat_timeout=timedelta(seconds=options.heartbeat_seconds),
            retry_policy=RetryPolicy(maximum_attempts=_IDEMPOTENT_ATTEMPTS) if retry else _ONCE,
        )
        activity.add_done_callback(finish)


def _batch(texts: dict[str, str]) -> dict[str, str]:
    """As many as fit in one message, and at least one."""
    batch: dict[str, str] = {}
    size = 0
    for key, text in texts.items():
        if (size := size + len(text)) > BATCH_CHARACTERS and batch:
            break
        batch[key] = text
    return batch


def _can_carry(state: dict[str, Any]) -> bool:
    """It stops early, since a workflow that computes for two seconds is taken for stuck."""
    data, packer, size = json.dumps(state).encode(), zlib.compressobj(), 0
    for start in range(0, len(data), _MAX_CARRIED):
        if (size := size + len(packer.compress(data[start : start + _MAX_CARRIED]))) > _MAX_CARRIED:
            return False
    return (size + len(packer.flush())) * 4 <= _MAX_CARRIED * 3
