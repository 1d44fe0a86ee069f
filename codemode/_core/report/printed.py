"""All that a cell has printed, before any cut, for `recall()` in later cells."""


class Printed:
    """If it does not fit, none of it is kept."""

    def __init__(self, max_bytes: int) -> None:
        self._lines: list[str] = []
        self._room = max_bytes

    @property
    def is_whole(self) -> bool:
        return self._room >= 0

    def add_line(self, line: str, size: int) -> None:
        self._room -= 1 + size
        if self._room >= 0:
            self._lines.append(line)
        else:
            self._lines.clear()

    def take(self) -> str | None:
        """Give it up, since an unread result may be held for long."""
        lines, self._lines = self._lines, []
        return "\n".join(lines) if self.is_whole else None
