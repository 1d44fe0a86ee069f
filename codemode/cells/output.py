"""What a cell has printed and nobody has read yet, in bounded memory."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from codemode.cells.result import AudioBlock, Block, ImageBlock, TextBlock
from codemode.limits import BYTES_PER_TOKEN

MAX_MEDIA_BLOCKS = 100
MAX_MEDIA_BYTES = 64 << 20


class _Line(NamedTuple):
    position: int
    data: bytes

    @property
    def size(self) -> int:
        return len(self.data) + 1


class Output:
    """Keeps both ends of the text, each at least as long as the largest budget."""

    def __init__(self, max_tokens: int) -> None:
        self._max_bytes = max_tokens * BYTES_PER_TOKEN
        self._head: list[_Line] = []
        self._tail: deque[_Line] = deque()
        self._media: list[tuple[int, ImageBlock | AudioBlock]] = []
        self._head_bytes = self._tail_bytes = self._media_bytes = 0
        self._dropped_bytes = self._position = 0
        self.dropped_media = 0

    def add_line(self, text: str, omitted: int = 0) -> None:
        data, end = text.encode(), self._max_bytes
        if len(data) > 2 * end:  # No budget reaches the middle of this line.
            self._dropped_bytes += len(data) - 2 * end
            data = data[:end] + data[-end:]
        self._dropped_bytes += max(0, omitted)
        self._add(data)

    def _add(self, data: bytes) -> None:
        line = _Line(self._next_position(), data)
        if self._head_bytes <= self._max_bytes:
            self._head.append(line)
            self._head_bytes += line.size
            return
        self._tail.append(line)
        self._tail_bytes += line.size
        while self._tail_bytes - self._tail[0].size > self._max_bytes:
            size = self._tail.popleft().size
            self._tail_bytes -= size
            self._dropped_bytes += size

    def add_media(self, block: ImageBlock | AudioBlock) -> None:
        size = len(block.data)
        if len(self._media) < MAX_MEDIA_BLOCKS and self._media_bytes + size <= MAX_MEDIA_BYTES:
            self._media.append((self._next_position(), block))
            self._media_bytes += size
        else:
            self.dropped_media += 1

    def extend(self, later: "Output") -> None:
        self._dropped_bytes += later._dropped_bytes
        self.dropped_media += later.dropped_media
        for _, item in sorted([*later._head, *later._tail, *later._media]):
            if isinstance(item, bytes):
                self._add(item)
            else:
                self.add_media(item)

    def blocks(self, max_tokens: int) -> list[Block]:
        """One block for each line, image and sound, in order, with the text within the budget."""
        budget = min(max_tokens * BYTES_PER_TOKEN, self._max_bytes)
        lines = [*self._head, *self._tail]
        if self._head_bytes + self._tail_bytes - 1 > budget:
            lines = _without_middle(lines, budget, self._dropped_bytes)
        texts = [(line.position, TextBlock(line.data.decode(errors="ignore"))) for line in lines]
        return [block for _, block in sorted([*texts, *self._media], key=lambda item: item[0])]

    def _next_position(self) -> int:
        self._position += 1
        return self._position


def _without_middle(lines: list[_Line], budget: int, dropped_bytes: int) -> list[_Line]:
    head = _first_bytes(lines, budget // 2, from_end=False)
    tail = _first_bytes(reversed(lines), budget // 2, from_end=True)[::-1]
    cut = dropped_bytes + sum(line.size for line in lines) - sum(line.size for line in head + tail)
    notice = f"…{max(1, cut // BYTES_PER_TOKEN):,} tokens truncated (max_output_tokens)…"
    return [*head, _Line(head[-1].position if head else 0, notice.encode()), *tail]


def _first_bytes(lines: Iterable[_Line], room: int, *, from_end: bool) -> list[_Line]:
    kept = []
    for line in lines:
        if room <= 0:
            break
        kept.append(line._replace(data=line.data[-room:] if from_end else line.data[:room]))
        room -= line.size
    return kept
