"""A worker's life: wait for one cell, run it, exit."""

import json
import os
from contextlib import suppress
from typing import NoReturn

from codemode._core.sandbox.protocol import (
    CallResult,
    CaughtUp,
    Conclude,
    Enter,
    Failed,
    Finished,
    Forget,
    Hold,
    Idle,
    ListVariables,
    Reject,
    Resolve,
    ResolveText,
    Start,
    TimerFired,
    encode,
    encode_for_worker,
    frame,
)
from codemode._core.sandbox.source import Program
from codemode._core.sandbox.worker import confinement
from codemode._core.sandbox.worker.channel import Channel
from codemode._core.sandbox.worker.clock import Clock, Trace, VirtualClock
from codemode._core.sandbox.worker.engine import Engine, EngineError
from codemode._core.sandbox.worker.variables import SourceReader

# The stack, and the interpreter's own pages, count as growth though the cell did not allocate them.
_MEMORY_SLACK = 12 << 20
_EXIT_DELAY_SECONDS = 0.05
_LINES_ADDED = 16  # More than the rewrites of a source ever add to its end.
_TIMER_TRIES, _MAX_TIMER_TRIES = 4, 1000  # For each that is left, since one may set another.
_HEAP_TO_TOUCH = 1 << 15
# What a failed allocation looks like when the engine has no memory left for an error object.
_UNCAUGHT_NULL = "Uncaught null"
_OUT_OF_MEMORY = "InternalError: out of memory"
_STUCK = (
    "The cell awaits a promise that can never settle: no tool call or timer is pending. "
    "Check that every `new Promise` calls resolve or reject."
)

_WARM_UP = Start(
    'const reply = await tools.echo({ a: [1, "b"] }); // A typical cell.\ntext(reply);\nreply',
    cpu_seconds=1.0,
    memory_bytes=1 << 30,
    max_value_bytes=1024,
    seed="",
)
_WARM_UP_FRAMES = encode_for_worker(_WARM_UP) + encode_for_worker(Resolve(1, b'{"a":[1,"b"]}'))


def serve(engine: Engine) -> NoReturn:
    channel = Channel()
    if not channel.is_readable():
        confinement.limit(*confinement.OVER_ANY_LIMIT)
        warm_up(engine)
    cell = _Execution(engine, channel)
    confinement.limit(cell.start.cpu_seconds, cell.start.memory_bytes)
    cell.run()
    cell.try_timers()
    cell.finish()


def warm_up(engine: Engine) -> None:
    """Run a dummy cell, so that the real one finds its pages copied and its code paths warm."""
    _Execution(engine, Channel(_WARM_UP_FRAMES)).run()
    encode(Finished(0, *confinement.cost()))
    del engine.host  # The real cell's objects then take the same memory.
    b"".ljust(_HEAP_TO_TOUCH)  # Freed at once, for the real cell to allocate from.


class _Execution:
    """One cell. Whatever it takes from outside comes through a method of this class."""

    def __init__(self, engine: Engine, channel: Channel) -> None:
        start = channel.receive()
        assert isinstance(start, Start)
        self.start = start
        self._engine = engine
        self._channel = channel
        self._program = Program(start.source, start.dialect, keeps_variables=start.keeps_variables)
        self._clock = VirtualClock(start.clock_start) if start.clock_is_virtual else Clock()
        self._trace = Trace(start.replay, channel.post)
        self._is_catching_up = bool(start.replay)
        self._calls_made = self._calls_held = self._background_work = 0
        self._has_returned = self._has_unsaved_variables = False
        self._unfired_timers = 0  # Until `try_timers`.
        self._unsent_return = b""
        self._last_source, self._lines = start.source, 0  # And the lines above it.
        self._memory_at_start = confinement.peak_memory()
        engine.host = self
        engine.reader = SourceReader(self._program)
        engine.limit_memory(start.memory_bytes)

    def run(self) -> None:
        """Return once the body is done and no call is in flight. A failure exits the process."""
        try:
            missing = self.start.missing_tools
            if self.start.keeps_variables:
                self._post(encode(ListVariables()))
                listing = self._channel.answer()
                self._engine.keep_variables(listing)
                missing = () if b'"tools"' in listing else missing  # A variable hides them.
            if fault := self._program.compile(self._engine.compile):
                self._fail(Failed("syntax", *fault))
            if missing and (call := self._program.doomed_call(missing)):
                self._fail(Failed("missing_tool", *call))
            if fault := self._program.missing_await():
                self._fail(Failed("script", f"Nothing was run. {fault[0]}", *fault[1:]))
            self._has_unsaved_variables = self.start.keeps_variables
            self._engine.run(self.start.dialect, self._program)
            while self._end_turn():
                self._begin_turn()
        except MemoryError:
            self._fail_for_memory()
        except EngineError as error:  # Thrown from a job, outside any promise.
            self._fail(Failed("script", str(error).partition("\n")[0] or _UNCAUGHT_NULL))

    def try_timers(self) -> None:
        """Fire those that are left, unheard by the host, to learn whether one would make a call."""
        if not (timers := self._clock.pending_timers):
            return
        self._save_variables()
        self._unfired_timers = timers
        with suppress(EngineError, MemoryError):
            for _ in range(min(_TIMER_TRIES * timers, _MAX_TIMER_TRIES)):
                if self._clock.seconds_to_wait(has_calls=False) is not None:
                    self._fire(self._clock.next_timer)
                    self._engine.drain_jobs()

    def _end_turn(self) -> bool:
        """Run the jobs that are ready, and say whether the cell goes on."""
        self._engine.drain_jobs()
        if self._has_returned or not self._channel.inbox:  # Once for a batch of results.
            self._check_memory(_MEMORY_SLACK)
        if self._unsent_return:
            self._save_variables()
        if self._is_catching_up and not self._trace.is_replaying:
            self._is_catching_up = False
            self._post(encode(CaughtUp()))
        if self._calls_made == self._trace.results:
            if self._has_returned and not (self._background_work and self._clock.pending_timers):
                return False
            if not self._clock.pending_timers:
                self._fail(Failed("script", _STUCK))
        elif self._calls_made == self._trace.results + self._calls_held:
            self._post(encode(Idle()))  # The host kills the worker now.
            self._channel.flush()
        if not self._is_catching_up:
            self._channel.flush()
        return True

    def _begin_turn(self) -> None:
        """Deliver one result or timer. One at a time, so that a race has one order to replay."""
        self._has_unsaved_variables = self.start.keeps_variables
        if timer := self._trace.recorded_timer():
            self._fire(timer)
            return
        delay = None
        if not (self._channel.inbox or self._is_catching_up or self._calls_held):
            delay = self._clock.seconds_to_wait(has_calls=self._calls_made > self._trace.results)
        message = self._channel.receive(delay)
        if isinstance(message, (Resolve, ResolveText, Conclude, Reject, Enter, Forget)):
            self._deliver(message)
        elif isinstance(message, Hold):
            self._calls_held += 1
        else:
            self._post(encode(TimerFired(self._clock.next_timer, self._trace.results)))
            self._fire(self._clock.next_timer)

    def _deliver(self, result: CallResult) -> None:
        if result.call > self._calls_made:
            self._fail(Failed("script", f"call {result.call} has not been made"))
        self._trace.results += 1
        self._clock.begin_turn()
        if isinstance(result, Resolve):
            self._engine.resolve(*result)
        elif isinstance(result, ResolveText):
            self._engine.resolve_text(*result)
        elif isinstance(result, Conclude):
            self._engine.conclude(result.value)
        elif isinstance(result, Reject):
            self._engine.reject(*result)
        elif isinstance(result, Enter):
            if result.source:
                self._lines += self._last_source.count("\n") + _LINES_ADDED
                self._last_source = result.source
                self._engine.load_saved(result.name, result.source, self._lines)
            self._engine.enter(result.call, result.name, result.value)

    def _fire(self, timer: int) -> None:
        if not self._clock.fire(timer):
            self._fail(Failed("script", f"timer {timer} has not been set"))
        self._clock.begin_turn()
        self._engine.fire(timer)

    def _post(self, message: bytes) -> None:
        if not self._unfired_timers:
            self._trace.report()
            self._channel.post(message)

    def _save_variables(self) -> None:
        """The host hears of a return only after this, since it then gives the cell little time."""
        if self._has_unsaved_variables:
            self._has_unsaved_variables = False
            with suppress(EngineError, MemoryError):  # The host tells the model that none is kept.
                self._engine.save_variables(self.start.max_value_bytes)
        if returned := self._unsent_return:
            self._unsent_return = b""
            self._post(returned)

    def _frame(self, header: str, value: str) -> bytes:
        encoded = value.encode()
        if len(encoded) > self.start.max_value_bytes:
            size, limit = len(encoded), self.start.max_value_bytes
            message = f"A value of {size:,} bytes is over max_value_bytes ({limit:,}). Send less."
            self._exit(Failed("limit", message))
        return frame(header.encode(), encoded)

    # The guest calls these. A header is the JSON text of a message's name and fields.

    def post(self, header: str, value: str = "") -> None:
        self._post(self._frame(header, value))

    def offer(self, header: str, value: str) -> bool:
        """Post it only if it is within the limit."""
        if fits := len(value.encode()) <= self.start.max_value_bytes:
            self.post(header, value)
        return fits

    def send(self, header: str, value: str = "") -> None:
        """Write through at once, so that the message survives a kill."""
        self._post(self._frame(header, value))
        self._channel.flush()

    def print(self, quoted: str, omitted: int, is_urgent: bool) -> None:
        """Lines come in floods, and the engine is slow to write a header."""
        self._post(frame(b'["Print",%b,%d]' % (quoted.encode(), omitted)))
        if is_urgent:
            self._channel.flush()

    def ask(self, header: str) -> str:
        if self._unfired_timers:
            self.finish()
        self.post(header)
        return self._channel.answer().decode()

    def call(self, header: str, arguments: str) -> None:
        if self._unfired_timers:
            self.finish(json.loads(header)[1])
        self._calls_made += 1
        self._post(self._frame(header, arguments))

    def background(self, change: int) -> None:
        self._background_work += change

    def returned(self, header: str, value: str) -> None:
        self._has_returned = True
        if self.start.keeps_variables:
            self._unsent_return = self._unsent_return or self._frame(header, value)
        else:
            self.post(header, value)

    def fail(self, report: str) -> NoReturn:
        message, line, column = json.loads(report)
        self._fail(Failed("script", message, *self._program.locate(line, column)))

    def finish(self, dropped_call: str = "") -> NoReturn:
        timers = self._unfired_timers or self._clock.pending_timers
        microseconds, peak = confinement.cost()
        microseconds -= int(self._channel.polled_seconds * 1e6)
        self._exit(Finished(timers, microseconds, peak, dropped_call))

    def now(self) -> float:
        return self._clock.now() if self._unfired_timers else self._trace.read(self._clock.now)

    def seed(self) -> str:
        return self.start.seed

    def schedule(self, timer: int, milliseconds: float) -> None:
        self._clock.add_timer(timer, milliseconds / 1000)

    def unschedule(self, timer: int) -> None:
        self._clock.remove_timer(timer)

    # Endings.

    def _check_memory(self, slack: int) -> None:
        if confinement.peak_memory() - self._memory_at_start > self.start.memory_bytes + slack:
            self._fail_for_memory()

    def _fail(self, failure: Failed) -> NoReturn:
        if failure.message.startswith(_OUT_OF_MEMORY):
            self._fail_for_memory()
        could_be_memory = failure.message in (_UNCAUGHT_NULL, _STUCK) or not failure.line
        self._check_memory(0 if could_be_memory else _MEMORY_SLACK)
        self._exit(failure)

    def _fail_for_memory(self) -> NoReturn:
        message = (
            f"The cell used more than memory_bytes ({self.start.memory_bytes:,}). "
            "Work through the data in smaller pieces, and keep only what you need."
        )
        self._exit(Failed("memory", message))

    def _exit(self, final: Finished | Failed) -> NoReturn:
        if isinstance(final, Failed) and self._unfired_timers:  # That timer never really fired.
            self.finish()
        if isinstance(final, Finished) or (isinstance(final, Failed) and final.keeps_variables):
            self._save_variables()
        self._trace.report()
        self._channel.post(encode(final))
        self._channel.flush()
        # Exiting takes a millisecond of CPU, so let the host deliver the result first.
        self._channel.is_readable(_EXIT_DELAY_SECONDS)
        os._exit(0)
