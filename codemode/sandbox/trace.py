"""What a cell takes from its clock: told to the host as it happens, and given back in a replay.

Results and answers need no trace, since they come from the host and are taken in its order.
"""

import json
from collections import deque
from collections.abc import Callable

from codemode.sandbox.protocol import ClockRead, encode

_TICKS_PER_MILLISECOND = 10  # Reads within one tick share an entry, which bounds a busy loop's.


class Trace:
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
