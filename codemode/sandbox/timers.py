"""The timers of one cell."""

import heapq
import time


class Timers:
    """Timers set in one turn fire in order of delay, however slow the turn was, and never early."""

    def __init__(self) -> None:
        self._turn_began = time.monotonic()
        self._order: list[tuple[float, int]] = []
        self._due: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._due)

    def begin_turn(self) -> None:
        self._turn_began = time.monotonic()

    def add(self, timer: int, seconds: float) -> None:
        heapq.heappush(self._order, (self._turn_began + seconds, timer))
        self._due[timer] = time.monotonic() + seconds

    def remove(self, timer: int) -> None:
        self._due.pop(timer, None)

    def seconds_to_next(self) -> float | None:
        while self._order:
            due = self._due.get(self._order[0][1])
            if due is not None:
                return max(0.0, due - time.monotonic())
            heapq.heappop(self._order)
        return None

    def pop_next(self) -> int:
        """Take the timer that `seconds_to_next` spoke of."""
        timer = heapq.heappop(self._order)[1]
        del self._due[timer]
        return timer
