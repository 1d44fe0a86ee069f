"""Keeps a paused cell's worker for a moment, so that a quick resume needs no replay.

Without it, a loop that pauses n times would replay n² / 2 calls. Storage still has the whole pause,
and decides who may resume. A standby that is gone, or out of date, only means a replay.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from codemode._util.tasks import call_later
from codemode.cells.calls import Calls
from codemode.cells.conversation import Conversation
from codemode.cells.worker import Bridge
from codemode.durable.recorder import Recorder
from codemode.durable.state import Known
from codemode.limits import Limits
from codemode.report.transcript import Transcript
from codemode.sandbox.host.pool import Worker

STANDBY_SECONDS = 0.25
MAX_STANDBYS = 8


@dataclass(frozen=True, slots=True)
class Standby:
    """All that a replay would build again."""

    worker: Worker
    known: Known
    limits: Limits
    transcript: Transcript
    calls: Calls
    bridge: Bridge

    def fits(self, conversation: Conversation, recorder: Recorder) -> bool:
        """Whether a replay for this resume would arrive where the worker is."""
        is_alike = conversation.limits == self.limits and conversation.virtual_clock is None
        return is_alike and recorder.past is self.known.past


class Standbys:
    """By the ids of session and cell. It has no task, since a runtime may change event loops."""

    def __init__(self) -> None:
        self._kept: dict[tuple[str, str], tuple[Standby, Callable[[], None]]] = {}

    def keep(self, key: tuple[str, str], standby: Standby) -> None:
        self._drop(key)
        if len(self._kept) == MAX_STANDBYS:
            self._drop(next(iter(self._kept)))
        self._kept[key] = standby, call_later(STANDBY_SECONDS, partial(self._drop, key))

    def take(self, key: tuple[str, str]) -> Standby | None:
        """The caller then owns its worker."""
        if key not in self._kept:
            return None
        standby, cancel_expiry = self._kept.pop(key)
        cancel_expiry()
        return standby

    def clear(self) -> None:
        for key in list(self._kept):
            self._drop(key)

    def _drop(self, key: tuple[str, str]) -> None:
        if standby := self.take(key):
            standby.worker.dispose()
