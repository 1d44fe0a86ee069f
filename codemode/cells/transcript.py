"""All that a cell has to tell, handed out once, a look at a time."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from codemode.cells import report
from codemode.cells.calls import Calls
from codemode.cells.output import MAX_MEDIA_BLOCKS, MAX_MEDIA_BYTES, Output
from codemode.cells.remarks import Remarks
from codemode.cells.result import CellError, CellResult, CellStatus
from codemode.tools.call import ToolCall

MAX_NOTIFICATIONS = 100
MAX_NOTIFICATION_LENGTH = 10_000


@dataclass(frozen=True, slots=True)
class Outcome:
    status: CellStatus
    value: Any = None
    error: CellError | None = None


RUNNING = Outcome("running")


@dataclass(frozen=True, slots=True)
class News:
    """What happened between two looks."""

    output: Output
    notifications: list[str]
    calls: list[tuple[int, ToolCall]]
    """Those that ended, each with its place in the order of start."""


class Transcript:
    def __init__(
        self, cell_id: str, calls: Calls, remarks: Remarks, max_output_tokens: int
    ) -> None:
        self._cell_id = cell_id
        self._calls = calls
        self._max_output_tokens = max_output_tokens
        self._notifications: deque[str] = deque(maxlen=MAX_NOTIFICATIONS)
        self.output = Output(max_output_tokens)
        self.remarks = remarks

    def notify(self, message: str) -> None:
        self._notifications.append(report.clip(message, MAX_NOTIFICATION_LENGTH))

    def take(self) -> News:
        news = News(self.output, list(self._notifications), self._calls.ended)
        self.output, self._calls.ended = Output(self._max_output_tokens), []
        self._notifications.clear()
        return news

    def put_back(self, news: News) -> None:
        """Undo `take`, for a look that was cancelled before it could return."""
        later = self.take()
        self.output = news.output
        self.output.extend(later.output)
        self._notifications += news.notifications + later.notifications
        self._calls.ended = news.calls + later.calls

    def result(self, news: News, outcome: Outcome, seconds: float, max_tokens: int) -> CellResult:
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
        elif outcome.status != "running":
            lines += self.remarks.on_failure(outcome.error)
        return lines
