"""A text that remembers its edits, so that a position in it leads back to what the model wrote."""

from collections.abc import Callable, Iterable
from typing import TypeAlias

Edit: TypeAlias = tuple[int, int, str]
"""A start, an end, and the text to put between them."""
Fault: TypeAlias = tuple[str, int, int]
"""The message, line and column of a syntax error."""
Compiler: TypeAlias = Callable[[str], Fault | None]


class Draft:
    def __init__(self, text: str, history: tuple[list[Edit], ...] = ()) -> None:
        self.text = text
        self._history = history  # The latest edits first.

    def edited(self, edits: Iterable[Edit]) -> "Draft":
        """Apply edits that do not overlap. The line breaks of replaced text are kept."""
        pieces: list[str] = []
        applied: list[Edit] = []
        copied = 0
        for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
            new += "\n" * self.text.count("\n", start, end)
            pieces += self.text[copied:start], new
            applied.append((start, end, new))
            copied = end
        if not applied:
            return self
        return Draft("".join(pieces) + self.text[copied:], (applied, *self._history))

    def origin(self, line: int, byte_column: int) -> int:
        """The offset in the first draft of a position that the engine gave in this one."""
        *before, text = self.text.split("\n", line)[:line]
        head = text.encode(errors="surrogatepass")
        characters = sum(byte & 0xC0 != 0x80 for byte in head[: max(byte_column - 1, 0)])
        return self.first_offset(sum(map(len, before)) + len(before) + characters)

    def first_offset(self, offset: int) -> int:
        for edits in self._history:
            offset = _undo(edits, offset)
        return offset


def position(text: str, offset: int) -> tuple[int, int]:
    return text.count("\n", 0, offset) + 1, offset - text.rfind("\n", 0, offset)


def _undo(edits: list[Edit], offset: int) -> int:
    for start, end, new in edits:
        if offset < start:
            break
        if offset < start + len(new):
            return start
        offset += end - start - len(new)
    return offset
