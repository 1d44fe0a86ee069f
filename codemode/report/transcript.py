"""All that a cell has to tell, handed out once, a look at a time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codemode.cells.calls import Calls
from codemode.cells.result import CellError, CellResult, CellStatus, Refusal, Report
from codemode.durable.entries import Entry, Shown, Unread
from codemode.durable.results import save_result
from codemode.durable.state import Seen
from codemode.durable.writer import Journal
from codemode.report import render
from codemode.report.diagnostics import Diagnostics
from codemode.report.output import MAX_MEDIA_BLOCKS, MAX_MEDIA_BYTES, Output
from codemode.tools.call import Approval, ToolCall

MAX_NOTIFICATIONS = 100
MAX_NOTIFICATION_LENGTH = 10_000


@dataclass(frozen=True, slots=True)
class Outcome:
    status: CellStatus
    value: Any = None
    error: CellError | None = None
    approvals: Sequence[Approval] = ()
    refusal: Refusal | None = None


RUNNING = Outcome("running")
INTERRUPTED = Outcome("terminated")
"""The host left a cell that it had resumed, and may resume it again."""


@dataclass(frozen=True, slots=True)
class OutputDelta:
    """What happened between two looks."""

    output: Output
    notifications: list[str]
    calls: list[tuple[int, ToolCall]]
    """Those that ended, each with its place in the order of start."""
    outputs_so_far: int


class Transcript:
    def __init__(
        self,
        cell_id: str,
        calls: Calls,
        diagnostics: Diagnostics,
        journal: Journal,
        max_output_tokens: int,
        usual_tokens: int,
    ) -> None:
        self._cell_id = cell_id
        self._calls = calls
        self._max_output_tokens, self._usual_tokens = max_output_tokens, usual_tokens
        self._notifications: deque[str] = deque(maxlen=MAX_NOTIFICATIONS)
        self.output = Output(max_output_tokens)
        self.diagnostics = diagnostics
        self.outputs = 0
        """Lines, media and notifications so far, those of a replay too."""
        self.seen = Seen()
        self._journal = journal

    def notify(self, message: str) -> None:
        self._notifications.append(render.clip(message, MAX_NOTIFICATION_LENGTH))

    def take(self) -> OutputDelta:
        news = self._peek()
        self.output, self._calls.ended = Output(self._max_output_tokens), []
        self._notifications.clear()
        return news

    def _peek(self) -> OutputDelta:
        return OutputDelta(self.output, list(self._notifications), self._calls.ended, self.outputs)

    def as_entries(self, outcome: Outcome, seconds: float) -> list[Entry]:
        """The cell's last result, for its journal. The news stay for whoever looks."""
        news = self._peek()
        mark = Unread(*_shown(news)) if outcome.status == "paused" else _shown(news)
        return [mark, save_result(self._result(news, outcome, seconds, self._usual_tokens))]

    def as_shown(self) -> Shown:
        return _shown(self._peek())

    def put_back(self, news: OutputDelta) -> None:
        """Undo `take`, for a look that was cancelled before it could return."""
        later = self.take()
        self.output = news.output
        self.output.extend(later.output)
        self._notifications += news.notifications + later.notifications
        self._calls.ended = news.calls + later.calls

    def result(
        self, news: OutputDelta, outcome: Outcome, seconds: float, max_tokens: int
    ) -> CellResult:
        self.seen.outputs = max(self.seen.outputs, news.outputs_so_far)
        self.seen.calls.update(number for number, _ in news.calls)
        if outcome is RUNNING:
            self._journal.add(_shown(news))
        return self._result(news, outcome, seconds, max_tokens)

    def _result(
        self, news: OutputDelta, outcome: Outcome, seconds: float, max_tokens: int
    ) -> CellResult:
        body, trailer = news.output.blocks(max_tokens), self._trailer(news, outcome)
        return render.result(
            outcome.status,
            self._cell_id,
            Report(seconds, body, trailer),
            value=outcome.value,
            refusal=outcome.refusal,
            error=outcome.error,
            calls=[call for _, call in sorted(news.calls)],
            notifications=news.notifications,
            approvals=list(outcome.approvals),
        )

    def _trailer(self, news: OutputDelta, outcome: Outcome) -> list[str]:
        lines = []
        if dropped := news.output.dropped_media:
            lines.append(
                f"Note: {dropped} images or sounds were left out. "
                f"One result holds {MAX_MEDIA_BLOCKS}, of {MAX_MEDIA_BYTES >> 20} MiB in all."
            )
        if outcome.status == "completed":
            lines += self.diagnostics.on_completion()
        elif outcome.status == "paused":
            lines += render.list_approvals(outcome.approvals)
        elif outcome.status != "running":
            lines += self.diagnostics.on_failure(outcome.error)
        if outcome is INTERRUPTED:
            lines.append("Note: the host may carry this cell on later. Do not repeat its calls.")
        return lines


def _shown(news: OutputDelta) -> Shown:
    return Shown(news.outputs_so_far, [number for number, _ in news.calls])
