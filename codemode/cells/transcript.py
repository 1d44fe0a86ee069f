"""All that a cell has to tell, handed out once, a look at a time."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codemode.cells import report
from codemode.cells.calls import Calls
from codemode.cells.output import MAX_MEDIA_BLOCKS, MAX_MEDIA_BYTES, Output
from codemode.cells.remarks import Remarks
from codemode.cells.result import CellError, CellResult, CellStatus
from codemode.cells.saved import save_result
from codemode.journal.entries import Entry, Shown, Unread
from codemode.journal.past import Seen
from codemode.journal.writer import Journal
from codemode.tools.call import Approval, ToolCall

MAX_NOTIFICATIONS = 100
MAX_NOTIFICATION_LENGTH = 10_000


@dataclass(frozen=True, slots=True)
class Outcome:
    status: CellStatus
    value: Any = None
    error: CellError | None = None
    approvals: Sequence[Approval] = ()


RUNNING = Outcome("running")
INTERRUPTED = Outcome("terminated")
"""The host left a cell that it had resumed, and may resume it again."""


@dataclass(frozen=True, slots=True)
class News:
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
        remarks: Remarks,
        journal: Journal,
        max_output_tokens: int,
        usual_tokens: int,
    ) -> None:
        self._cell_id = cell_id
        self._calls = calls
        self._max_output_tokens, self._usual_tokens = max_output_tokens, usual_tokens
        self._notifications: deque[str] = deque(maxlen=MAX_NOTIFICATIONS)
        self.output = Output(max_output_tokens)
        self.remarks = remarks
        self.outputs = 0
        """Lines, media and notifications so far, those of a replay too."""
        self.seen = Seen()
        self._journal = journal

    def notify(self, message: str) -> None:
        self._notifications.append(report.clip(message, MAX_NOTIFICATION_LENGTH))

    def take(self) -> News:
        news = self._peek()
        self.output, self._calls.ended = Output(self._max_output_tokens), []
        self._notifications.clear()
        return news

    def _peek(self) -> News:
        return News(self.output, list(self._notifications), self._calls.ended, self.outputs)

    def as_entries(self, outcome: Outcome, seconds: float) -> list[Entry]:
        """The cell's last result, for its journal. The news stay for whoever looks."""
        news = self._peek()
        mark = Unread(*_shown(news)) if outcome.status == "paused" else _shown(news)
        return [mark, save_result(self._result(news, outcome, seconds, self._usual_tokens))]

    def as_shown(self) -> Shown:
        return _shown(self._peek())

    def put_back(self, news: News) -> None:
        """Undo `take`, for a look that was cancelled before it could return."""
        later = self.take()
        self.output = news.output
        self.output.extend(later.output)
        self._notifications += news.notifications + later.notifications
        self._calls.ended = news.calls + later.calls

    def result(self, news: News, outcome: Outcome, seconds: float, max_tokens: int) -> CellResult:
        self.seen.outputs = max(self.seen.outputs, news.outputs_so_far)
        self.seen.calls.update(number for number, _ in news.calls)
        if outcome is RUNNING:
            self._journal.add(_shown(news))
        return self._result(news, outcome, seconds, max_tokens)

    def _result(self, news: News, outcome: Outcome, seconds: float, max_tokens: int) -> CellResult:
        body, trailer = news.output.blocks(max_tokens), self._trailer(news, outcome)
        return CellResult(
            status=outcome.status,
            cell_id=self._cell_id,
            content=report.compose(outcome.status, self._cell_id, seconds, body, trailer),
            value=outcome.value,
            output=report.text_of(body),
            error=outcome.error,
            calls=[call for _, call in sorted(news.calls)],
            notifications=news.notifications,
            approvals=list(outcome.approvals),
        )

    def _trailer(self, news: News, outcome: Outcome) -> list[str]:
        lines = []
        if dropped := news.output.dropped_media:
            lines.append(
                f"Note: {dropped} images or sounds were left out. "
                f"One result holds {MAX_MEDIA_BLOCKS}, of {MAX_MEDIA_BYTES >> 20} MiB in all."
            )
        if outcome.status == "completed":
            lines += self.remarks.on_completion()
        elif outcome.status == "paused":
            lines += report.list_approvals(outcome.approvals)
        elif outcome.status != "running":
            lines += self.remarks.on_failure(outcome.error)
        if outcome is INTERRUPTED:
            lines.append("Note: the host may carry this cell on later. Do not repeat its calls.")
        return lines


def _shown(news: News) -> Shown:
    return Shown(news.outputs_so_far, [number for number, _ in news.calls])
