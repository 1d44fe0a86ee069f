"""Those who wait for a cell to yield or end."""

from contextlib import nullcontext
from dataclasses import dataclass, field

import anyio

from codemode._core.cells.phases import Lifecycle
from codemode._core.report.transcript import OutputDelta, Transcript
from codemode._core.util.tasks import Signal, new_signal

_AFTER_NEWS_SECONDS = 0.25


@dataclass(eq=False, slots=True)
class _Poll:
    may_yield: bool
    reads: bool = True
    wants_output: bool = False
    woken: Signal = field(default_factory=new_signal)
    delta: OutputDelta | None = None
    """All up to the `yield_control()` that woke it."""


class Polls:
    def __init__(self, life: Lifecycle, transcript: Transcript) -> None:
        self._life, self._transcript = life, transcript
        self._polls: list[_Poll] = []
        self._has_yielded = False

    @property
    def has_reader(self) -> bool:
        return any(poll.reads and not poll.woken.is_set() for poll in self._polls)

    @property
    def unread(self) -> list[OutputDelta]:
        """What has been taken for those who have not woken yet."""
        return [poll.delta for poll in self._polls if poll.delta]

    async def wait(self, seconds: float | None, at_least: float) -> OutputDelta | None:
        """Give what came before the `yield_control()` that ended the wait, if one did."""
        poll = _Poll(may_yield=seconds is not None)
        if self._life.is_closed or (poll.may_yield and self._has_yielded):
            return None
        self._polls.append(poll)
        try:
            with nullcontext() if seconds is None else anyio.move_on_after(seconds):
                await poll.woken.wait()
            if at_least > (seconds or 0):
                await self._wait_for_news(poll, at_least - (seconds or 0))
        except BaseException:
            if poll.delta:
                self._transcript.put_back(poll.delta)
                self.hand_over()
            raise
        finally:
            self._polls.remove(poll)
        return poll.delta

    async def wait_for_end(self) -> None:
        """Leave the result for others."""
        self._polls.append(poll := _Poll(may_yield=False, reads=False))
        try:
            await poll.woken.wait()
        finally:
            self._polls.remove(poll)

    def take(self) -> OutputDelta:
        life, self._has_yielded = self._life, False
        # While an ending is being saved, "not started" is not yet sure to stay true.
        return self._transcript.take(with_calls=life.is_live or life.is_overdue or life.is_closed)

    def hand_over(self) -> None:
        """The cell yields: wake one who may take what it has so far, or else the next to come."""
        self._has_yielded = True
        for poll in self._polls:
            if poll.may_yield and not poll.woken.is_set():
                poll.delta = self.take()  # Now, or later output would slip into it.
                poll.woken.set()
                return

    def tell_of_output(self) -> None:
        for poll in self._polls:
            if poll.wants_output and self._transcript.has_news:
                poll.woken.set()

    def wake_all(self) -> None:
        for poll in self._polls:
            poll.woken.set()

    async def _wait_for_news(self, poll: _Poll, seconds: float) -> None:
        """After new output it waits a moment more, since the cell's end often follows."""
        for poll.wants_output in True, False:
            is_moot = poll.wants_output and self._transcript.has_news
            if not (self._life.is_closed or poll.delta or is_moot):
                poll.woken = new_signal()
                with anyio.move_on_after(
                    seconds if poll.wants_output else min(seconds, _AFTER_NEWS_SECONDS)
                ):
                    await poll.woken.wait()
