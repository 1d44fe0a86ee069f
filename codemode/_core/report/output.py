"""What a cell has printed and nobody has read yet, in bounded memory."""

from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import anyio

from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.results import AudioBlock, Block, ImageBlock, TextBlock
from codemode._core.sandbox.shorten import DECODER, MAX_LABEL, OPENING, shorten_json
from codemode._core.tools.values import MAX_DEPTH, well_formed
from codemode._core.util.long_json import PIECE_BYTES, read_in_pieces
from codemode._core.util.steps import in_steps

MAX_MEDIA_BLOCKS = 100
MAX_MEDIA_BYTES = 64 << 20
MAX_SHORTENED_BYTES = 32 << 20
"""Of long lines that are read as JSON for one result. Later ones just lose their middle."""

_LEAST_SHORTENED_BYTES = 1 << 20  # Writing a line out again costs as much as reading this many.
_BUDGETS_KEPT = 8  # At each end, so that several large lines can each be shortened.
_MIN_JSON_BYTES = 60  # Less would hold little but the notice.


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
        # Of each end. No budget shows more lines than this, since each counts its line break.
        self._most_lines = self._max_bytes // 2 + 1
        self._most_bytes = _BUDGETS_KEPT * self._max_bytes
        self._head: list[_Line] = []
        self._tail: deque[_Line] = deque()
        self._media: list[tuple[int, ImageBlock | AudioBlock]] = []
        self._head_bytes = self._tail_bytes = self._media_bytes = 0
        self._dropped_bytes = self._shortened_bytes = self._position = 0
        self._has_gap = False
        self.dropped_media = 0
        self._printed_bytes = 0

    def add_line(self, text: str) -> None:
        short = _shortened(data := text.encode(), 2 * self._max_bytes)
        self._printed_bytes += len(data) - len(short)
        self.add_plain_line(short.decode(), 0)

    async def shortened(self, text: str) -> str:
        """A cell's line, ready for `add_plain_line`. Long JSON is shortened off the event loop."""
        room = 2 * self._max_bytes
        is_due = 4 * len(text) > room and self._shortened_bytes < MAX_SHORTENED_BYTES
        if is_due and OPENING.search(text, 0, MAX_LABEL) and len(data := text.encode()) > room:
            self._shortened_bytes += max(len(data), _LEAST_SHORTENED_BYTES)
            with anyio.CancelScope(shield=True):  # What was printed is never lost.
                short = await in_steps(partial(_shortened, data, room))
            self._printed_bytes += len(data) - len(short)
            return short.decode()
        return text

    def add_plain_line(self, text: str, omitted: int) -> None:
        data, end = text.encode(), self._max_bytes
        self._printed_bytes += len(data) + 1
        if len(data) > 2 * end:  # No budget reaches the middle of this line.
            self._dropped_bytes += len(data) - 2 * end
            data = data[:end] + data[-end:]
        self._dropped_bytes += omitted
        self._add(data)

    def _add(self, data: bytes) -> None:
        self._position += 1
        line = tuple.__new__(_Line, (self._position, data))
        most_lines, most_bytes = self._most_lines, self._most_bytes
        if self._head_bytes <= most_bytes and len(self._head) < most_lines:
            self._head.append(line)
            self._head_bytes += len(data) + 1
            return
        self._tail.append(line)
        self._tail_bytes += line.size
        while self._tail_bytes - self._tail[0].size > most_bytes or len(self._tail) > most_lines:
            size = self._tail.popleft().size
            self._tail_bytes -= size
            self._dropped_bytes += size
            self._has_gap = True

    def add_media(self, block: ImageBlock | AudioBlock) -> None:
        size = len(block.data)
        if len(self._media) < MAX_MEDIA_BLOCKS and self._media_bytes + size <= MAX_MEDIA_BYTES:
            self._position += 1
            self._media.append((self._position, block))
            self._media_bytes += size
        else:
            self.dropped_media += 1

    def extend(self, later: "Output") -> None:
        self._dropped_bytes += later._dropped_bytes
        self._printed_bytes += later._printed_bytes
        self._has_gap |= later._has_gap
        self.dropped_media += later.dropped_media
        for _, item in sorted([*later._head, *later._tail, *later._media]):
            if isinstance(item, bytes):
                self._add(item)
            else:
                self.add_media(item)

    def is_cut(self, max_tokens: int) -> bool:
        return self._printed_bytes - 1 > min(max_tokens * BYTES_PER_TOKEN, self._max_bytes)

    def blocks(self, max_tokens: int, *, may_join: bool = False) -> list[Block]:
        """Give the lines, images and sounds in order, with the text within the budget."""
        budget = min(max_tokens * BYTES_PER_TOKEN, self._max_bytes)
        lines = [*self._head, *self._tail]
        if self._head_bytes + self._tail_bytes - 1 > budget:
            lines = self._within(budget, lines)
        if may_join and lines and not self._media:
            return [TextBlock(b"\n".join([line.data for line in lines]).decode(errors="ignore"))]
        texts = [(line.position, TextBlock(line.data.decode(errors="ignore"))) for line in lines]
        return [block for _, block in sorted([*texts, *self._media], key=lambda item: item[0])]

    def _within(self, budget: int, lines: list[_Line]) -> list[_Line]:
        """Shorten large JSON by its structure. If that is not enough, cut the middle."""
        share = max(_fair_share([line.size for line in lines], budget), budget // 16)
        lines = [
            line if len(line.data) <= share else _Line(line.position, _shortened(line.data, share))
            for line in lines
        ]
        total = sum(line.size for line in lines)
        if total - 1 <= budget and not self._has_gap:
            return lines
        gap = len(self._head)
        first, last = (lines[:gap], lines[gap:]) if self._has_gap else (lines, lines)
        head = _first_bytes(first, budget // 2, from_end=False)
        tail = _first_bytes(reversed(last), budget // 2, from_end=True)[::-1]
        cut = self._dropped_bytes + total - sum(line.size for line in head + tail)
        notice = f"…{max(1, cut // BYTES_PER_TOKEN):,} tokens truncated (max_output_tokens)…"
        return [*head, _Line(head[-1].position if head else 0, notice.encode()), *tail]


def _shortened(data: bytes, room: int) -> bytes:
    if len(data) <= room or room < _MIN_JSON_BYTES:
        return data
    shortened = shorten_json(data.decode(errors="ignore"), room, _read)
    return well_formed(shortened).encode() if shortened else data


def _read(line: str, start: int) -> tuple[Any, int]:
    if len(line) <= 4 * PIECE_BYTES:
        return DECODER.raw_decode(line, start)
    end = line.rfind("]" if line[start] == "[" else "}") + 1
    text = line[start:end].encode()
    return read_in_pieces(text, lambda piece: DECODER.decode(piece.decode()), MAX_DEPTH), end


def _fair_share(sizes: list[int], budget: int) -> int:
    """The room for each long line, once the short ones have what they need."""
    for placed, size in enumerate(sorted(sizes)):
        share = budget // (len(sizes) - placed)
        if size > share:
            return share - 1
        budget -= size
    return max(sizes)


def _first_bytes(lines: Iterable[_Line], room: int, *, from_end: bool) -> list[_Line]:
    kept = []
    for line in lines:
        if room <= 0:
            break
        kept.append(_Line(line.position, line.data[-room:] if from_end else line.data[:room]))
        room -= line.size
    return kept
