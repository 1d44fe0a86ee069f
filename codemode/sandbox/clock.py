"""The time and the timers of one cell."""

import heapq
import time

_CALLS_GET_SECONDS = 1.0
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
            if self._due.get(timer) == due:  # Else it was cleared, or has fired and come round.
                return self._wait_for(due, has_calls)
            heapq.heappop(self._order)
        return None

    @property
    def next_timer(self) -> int:
        """The one that `seconds_to_wait` spoke of."""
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
        """Real time has got there by itself."""


class VirtualClock(Clock):
    """Jumps to the next timer. Calls take no time on it, unless they stay silent for long."""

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
        return _CALLS_GET_SECONDS if has_calls else 0.0

    def _reach(self, due: float) -> None:
        self._elapsed = max(self._elapsed, due)
