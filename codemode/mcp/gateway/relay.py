"""Carries a cell's progress, and its servers' questions, to the request that waits for the cell."""

from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import anyio

from codemode import Event
from codemode.mcp.relay import Unanswered

ReportProgress: TypeAlias = Callable[[float, float | None, str | None], Awaitable[None]]
Elicit: TypeAlias = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]

_HEARTBEAT_SECONDS = 2
_MIN_SECONDS_APART = 0.1
_MAX_PROGRESS_LENGTH = 500
_MAX_UNSENT_REPORTS = 100
_MAX_OPEN_QUESTIONS = 32
_SMALL_STEP = 0.001
"""Progress must rise. Our own reports add so little that a server's numbers still come after."""


class Progress:
    """What a cell is doing. Events are only noted, so a slow client cannot hold the cell up."""

    def __init__(self) -> None:
        self._calls = 0
        self._notice: str | None = None
        self._reports: deque[tuple[float, float | None, str | None]] = deque(
            maxlen=_MAX_UNSENT_REPORTS
        )
        self._noticed = anyio.Event()

    def on_event(self, event: Event) -> None:
        if event.kind == "call_ended":
            self._calls += 1
        elif event.kind == "notify" and event.text:
            self._notice = event.text[:_MAX_PROGRESS_LENGTH]
            self._noticed.set()

    def progress(self, progress: float, total: float | None, message: str | None) -> None:
        self._reports.append((progress, total, message and message[:_MAX_PROGRESS_LENGTH]))
        self._noticed.set()

    async def send(self, report: ReportProgress) -> None:
        """Until cancelled: servers' reports, notices, and a heartbeat when there is neither."""
        last = -_SMALL_STEP
        try:
            while True:
                with anyio.move_on_after(_HEARTBEAT_SECONDS) as quiet:
                    await self._noticed.wait()
                notice, self._notice, self._noticed = self._notice, None, anyio.Event()
                last = await self._pass_on(report, last)
                if notice or quiet.cancelled_caught:
                    last = max(last, 0) + _SMALL_STEP
                    await report(
                        last, None, notice or f"Running. Tool calls so far: {self._calls}."
                    )
                await anyio.sleep(_MIN_SECONDS_APART)
        finally:
            if self._reports:  # A server's last report comes just before its result.
                with anyio.move_on_after(1, shield=True):
                    await self._pass_on(report, last)

    async def _pass_on(self, report: ReportProgress, last: float) -> float:
        for _ in range(len(self._reports)):
            progress, total, message = self._reports.popleft()
            if progress <= last:  # Of a second call, which counts from the start again.
                count = f"{progress:g} of {total:g}" if total else f"{progress:g}"
                progress, total, message = last + _SMALL_STEP, None, message or count
            last = progress
            with anyio.move_on_after(1, shield=True):
                await report(progress, total, message)
            if anyio.current_effective_deadline() < anyio.current_time():
                break
        return last


@dataclass(eq=False)
class ServerQuestion:
    params: dict[str, Any]
    answer: dict[str, Any] | Unanswered | None = None
    answered: anyio.Event = field(default_factory=anyio.Event)
    """Also set when the server no longer waits."""

    def settle(self, answer: dict[str, Any] | Unanswered) -> None:
        if not self.answered.is_set():
            self.answer = answer
            self.answered.set()

    async def put_to(self, elicit: Elicit) -> None:
        async def ask() -> None:
            try:
                self.settle(await elicit(self.params))
            except Unanswered as reason:
                self.settle(reason)

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask)
            await self.answered.wait()
            tasks.cancel_scope.cancel()


class CellRelay(Progress):
    def __init__(self, owner: Hashable) -> None:
        super().__init__()
        self.owner = owner
        self._questions: list[ServerQuestion] = []
        self._changed = anyio.Event()

    async def elicit(self, params: dict[str, Any]) -> dict[str, Any]:
        if len(self._questions) >= _MAX_OPEN_QUESTIONS:
            raise Unanswered(f"{_MAX_OPEN_QUESTIONS} questions already wait for the user.")
        self._questions.append(question := ServerQuestion(params))
        self.wake()
        try:
            await question.answered.wait()
        finally:
            self._questions.remove(question)
            question.answered.set()
        if not isinstance(question.answer, dict):
            raise question.answer or Unanswered("The question was withdrawn.")
        return question.answer

    @property
    def question(self) -> ServerQuestion | None:
        return next((each for each in self._questions if not each.answered.is_set()), None)

    async def changed(self) -> None:
        await self._changed.wait()

    def wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()
