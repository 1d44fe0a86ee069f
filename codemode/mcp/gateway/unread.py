"""A cell that has not been read to its end."""

from collections import deque
from dataclasses import replace

from codemode.cells.result import Block, CellResult, TextBlock
from codemode.limits import BYTES_PER_TOKEN
from codemode.mcp.gateway.progress import Progress
from codemode.report import render
from codemode.report.output import Output
from codemode.report.transcript import MAX_NOTIFICATIONS

_END_OF_HEADER = "Output:"


class Unread:
    """The model never sees a pause, so the news of one go into the next result that it does see."""

    def __init__(self, max_tokens: int) -> None:
        self.progress = Progress()
        self._max_tokens = max_tokens
        self._output = Output(max_tokens)
        self._notifications: deque[str] = deque(maxlen=MAX_NOTIFICATIONS)

    def hold(self, paused: CellResult) -> None:
        listing = "\n".join(render.list_approvals(paused.approvals))
        for block in _split(paused)[1]:
            if not isinstance(block, TextBlock):
                self._output.add_media(block)
            elif text := block.text.removesuffix(listing).removesuffix("\n"):
                self._output.add_line(text)
        self._notifications += paused.notifications

    def release_into(self, result: CellResult) -> CellResult:
        room = self._max_tokens - len(result.output.encode()) // BYTES_PER_TOKEN
        held = self._output.blocks(max(room, self._max_tokens // 10))
        notifications = [*self._notifications, *result.notifications]
        self._output = Output(self._max_tokens)
        self._notifications.clear()
        if not held:
            return replace(result, notifications=notifications)
        header, rest = _split(result)
        return replace(result, content=[header, *held, *rest], notifications=notifications)


def _split(result: CellResult) -> tuple[TextBlock, list[Block]]:
    """Into its header, and what follows."""
    first, *rest = result.content
    assert isinstance(first, TextBlock)
    header, end, body = first.text.partition(_END_OF_HEADER)
    return TextBlock(header + end), [TextBlock(body[1:]), *rest] if body else rest
