"""A cell's phases, and every move between them. Nothing here waits, so no two moves interleave."""

from enum import IntEnum, auto
from typing import Any

from codemode._core.report.transcript import Outcome
from codemode._core.results import CellError, CellStatus, Refusal


class Phase(IntEnum):
    RUNNING = auto()
    RETURNED = auto()  # The body is done, and calls that it did not await may still be running.
    STOPPING = auto()  # It was terminated. What its worker had already said still counts.
    # The endings. The worker is gone, the calls wind down, and then the ending is saved.
    COMPLETED = auto()
    FAILED = auto()
    TERMINATED = auto()
    PAUSED = auto()
    INTERRUPTED = auto()  # The host let go of a cell that it had resumed, and may resume it again.
    CLOSED = auto()  # The result is final.


class Move(IntEnum):
    RETURN = auto()  # The body returned.
    FINISH = auto()  # After that, no more JavaScript will run.
    FAIL = auto()
    IDLE = auto()  # All that the cell waits for is approval.
    HOLD = auto()  # The cell is over, but calls of it await approval.
    LOSE = auto()  # The pause could not be saved, or a write was cut off.
    CUT = auto()  # A write was cut off because the cell was terminated.
    TERMINATE = auto()
    INTERRUPT = auto()
    STOP = auto()  # There is nothing more to wait for.
    CLOSE = auto()


_WHILE_LIVE = {
    Move.FAIL: Phase.FAILED,
    Move.IDLE: Phase.PAUSED,
    Move.TERMINATE: Phase.STOPPING,
    Move.INTERRUPT: Phase.INTERRUPTED,
    Move.STOP: Phase.TERMINATED,
}
_CLOSE = {Move.CLOSE: Phase.CLOSED}
# A move that a phase does not list is ignored, so the first ending wins.
_MOVES: dict[Phase, dict[Move, Phase]] = {
    Phase.RUNNING: {**_WHILE_LIVE, Move.RETURN: Phase.RETURNED},
    Phase.RETURNED: {**_WHILE_LIVE, Move.FINISH: Phase.COMPLETED},
    Phase.STOPPING: {
        Move.RETURN: Phase.STOPPING,
        Move.FINISH: Phase.COMPLETED,
        Move.FAIL: Phase.FAILED,
        Move.HOLD: Phase.TERMINATED,
        Move.STOP: Phase.TERMINATED,
    },
    Phase.COMPLETED: {
        **_CLOSE,
        Move.HOLD: Phase.PAUSED,
        Move.LOSE: Phase.FAILED,
        Move.CUT: Phase.TERMINATED,
        Move.INTERRUPT: Phase.INTERRUPTED,
    },
    Phase.FAILED: {**_CLOSE, Move.INTERRUPT: Phase.INTERRUPTED},
    Phase.TERMINATED: _CLOSE,
    Phase.PAUSED: {**_CLOSE, Move.TERMINATE: Phase.TERMINATED, Move.LOSE: Phase.FAILED},
    Phase.INTERRUPTED: {**_CLOSE, Move.TERMINATE: Phase.TERMINATED},
    Phase.CLOSED: {},
}
_LIVE = (Phase.RUNNING, Phase.RETURNED, Phase.STOPPING)
_STATUS: dict[Phase, CellStatus] = {
    Phase.COMPLETED: "completed",
    Phase.FAILED: "failed",
    Phase.TERMINATED: "terminated",
    Phase.PAUSED: "paused",
    Phase.INTERRUPTED: "terminated",
}


class Lifecycle:
    def __init__(self) -> None:
        self.phase = Phase.RUNNING
        self.is_overdue = False
        """Its code ended a while ago, and its writes go on."""
        self._returned: Outcome | None = None
        self._failed: Outcome | None = None

    @property
    def is_live(self) -> bool:
        return self.phase in _LIVE

    @property
    def is_closed(self) -> bool:
        return self.phase is Phase.CLOSED

    @property
    def has_returned(self) -> bool:
        return self._returned is not None

    @property
    def so_far(self) -> Outcome:
        """What a cell that waits for its writes has come to."""
        known = self._failed or self._returned or Outcome("running")
        return Outcome("running", known.value, note=known.error.message if known.error else "")

    @property
    def outcome(self) -> Outcome:
        """What the present ending comes to."""
        known = {Phase.COMPLETED: self._returned, Phase.FAILED: self._failed}.get(self.phase)
        return known or Outcome(_STATUS[self.phase])

    def move(self, move: Move) -> bool:
        """Say whether the present phase allows it."""
        if phase := _MOVES[self.phase].get(move):
            self.phase = phase
        return phase is not None

    def return_with(self, value: Any) -> None:
        if self.move(Move.RETURN):
            self._returned = Outcome("completed", value)

    def conclude(self, value: Any, *, is_final: bool) -> None:
        self._returned = Outcome("completed", value, is_final=is_final)

    def fail(self, error: CellError, refusal: Refusal | None = None, by: Move = Move.FAIL) -> None:
        if self.move(by):
            self._failed = Outcome("failed", error=error, refusal=refusal)
