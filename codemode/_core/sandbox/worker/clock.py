"""A cell's time and timers, and the trace that lets a replay see the same ones."""

import heapq
import json
import time
from collections import deque
from collections.abc import Callable

from codemode._core.sandbox.protocol import ClockRead, encode

_MAX_CALL_WAIT_SECONDS = 1.0
_SECONDS_PER_READ = 1e-6  # So that a loop that waits for the virtual clock comes to an end.


class Clock:
    """Timers set in one turn fire in order of delay, however slow the turn was, and never early."""

    def __init__(self) -> None:
        self._turn_began = self._seconds()
        self._order: list[tuple[float, int, float]] = []
        self._due: dict[int, float] = {}

    @property
    def pending_timers(self) -> int:
        return len(self._due)

    def now(self) -> float:
        """Milliseconds since the epoch."""
        return time.time() * 1000

    def begin_turn(self) -> None:
        self._turn_began = self._seconds()

    def add_timer(self, timer: int, seconds: float) -> None:
        due = self._due[timer] = self._seconds() + seconds
        heapq.heappush(self._order, (self._turn_began + seconds, timer, due))

    def remove_timer(self, timer: int) -> None:
        self._due.pop(timer, None)

    def seconds_to_wait(self, *, has_calls: bool) -> float | None:
        """How long to wait for a result before the next timer fires. `None` if there is none."""
        while self._order:
            _, timer, due = self._order[0]
            if self._due.get(timer) == due:  # Else it was cleared, or set again.
                return self._wait_for(due, has_calls)
            heapq.heappop(self._order)
        return None

    @property
    def next_timer(self) -> int:
        """The timer to which the last `seconds_to_wait` referred."""
        return self._order[0][1]

    def fire(self, timer: int) -> bool:
        """Say whether the timer was pending."""
        if (due := self._due.pop(timer, None)) is not None:
            self._reach(due)
        return due is not None

    def _seconds(self) -> float:
        return time.monotonic()

    def _wait_for(self, due: float, has_calls: bool) -> float:
        return max(0.0, due - self._seconds())

    def _reach(self, due: float) -> None:
        """Move the clock on to `due`. A real one is there already."""


class VirtualClock(Clock):
    """Jumps to the next timer. Calls take no time on it, unless one runs for over a second."""

    def __init__(self, start: float) -> None:
        self._start = start
        self._elapsed = 0.0
        super().__init__()

    def now(self) -> float:
        self._elapsed += _SECONDS_PER_READ
        return self._start + self._elapsed * 1000

    def _seconds(self) -> float:
        return self._elapsed

    def _wait_for(self, due: float, has_calls: bool) -> float:
        return _MAX_CALL_WAIT_SECONDS if has_calls else 0.0

    def _reach(self, due: float) -> None:
        self._elapsed = max(self._elapsed, due)


_TICKS_PER_MILLISECOND = 10  # Reads within one tick share an entry, so a busy loop makes few.


class Trace:
    """What a cell takes from its clock: sent to the host as it happens, and reused in a replay.

    Results and answers need no trace, since they come from the host and are taken in its order.
    """

    def __init__(self, recorded: str, post: Callable[[bytes], None]) -> None:
        """`recorded` is empty, or the JSON of `[results, clock reads, timers fired]`."""
        results, reads, timers = json.loads(recorded) if recorded else (0, (), ())
        self._results_to_replay: int = results
        self._recorded_reads: deque[list[float]] = deque(reads)
        self._recorded_timers: deque[list[int]] = deque(timers)
        self._post = post
        self._time = 0.0
        self._times = 0
        self.results = 0
        """How many have been delivered."""

    @property
    def is_replaying(self) -> bool:
        return self.results < self._results_to_replay or bool(self._recorded_timers)

    def recorded_timer(self) -> int:
        """The timer that fired at this point the first time, or 0."""
        timers = self._recorded_timers
        return timers.popleft()[0] if timers and timers[0][1] <= self.results else 0

    def read(self, clock: Callable[[], float]) -> float:
        if self._recorded_reads:
            run = self._recorded_reads[0]
            run[1] -= 1
            if run[1] <= 0:
                self._recorded_reads.popleft()
            return run[0]
        time = int(clock() * _TICKS_PER_MILLISECOND) / _TICKS_PER_MILLISECOND
        if time != self._time:
            self.report()
            self._time = time
        self._times += 1
        return time

    def report(self) -> None:
        """Call this before any other frame, so that the host learns causes before effects."""
        if self._times:
            self._post(encode(ClockRead(self._time, self._times)))
            self._times = 0
