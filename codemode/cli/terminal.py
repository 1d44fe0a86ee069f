"""Talks to a person: results, errors and calls. No cell's or tool's text acts on the terminal."""

import codecs
import logging
import os
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from io import TextIOWrapper
from pathlib import Path
from typing import TextIO

import codemode
from codemode import ToolCall
from codemode._core.tools.preview import preview
from codemode._core.util.text import inert

_STYLES = {"dim": "2", "red": "31", "green": "32", "yellow": "33"}
_PACKAGE = Path(codemode.__file__).parent

MAX_ROWS = 200
_MAX_NAME = 32


class UsageError(Exception):
    """A mistake that the user can fix. It is shown with no traceback."""


@contextmanager
def as_usage_error(prefix: str = "") -> Iterator[None]:
    """Report arguments that the library refuses as the user's mistake."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise UsageError(f"{prefix}{error}") from error


def describe_exception(error: BaseException) -> str:
    """One line: the exception, and the last place in the user's own code that it passed."""
    summary = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_library = "site-packages" in path.parts or path.is_relative_to(Path(os.__file__).parent)
        if path.is_file() and not is_library and not path.is_relative_to(_PACKAGE):
            return f"{summary} ({os.path.relpath(path)}, line {frame.lineno})"
    return summary


class Terminal:
    """Results go to standard output, and everything else to standard error."""

    def __init__(self, results: TextIO, notes: TextIO) -> None:
        self._results, self._notes = results, notes
        self.is_interactive = notes.isatty()
        self._has_colour = (
            self.is_interactive and not os.environ.get("NO_COLOR") and os.getenv("TERM") != "dumb"
        )

    @property
    def width(self) -> int:
        return shutil.get_terminal_size().columns

    def result(self, text: str, end: str = "\n") -> None:
        _write(self._results, inert(text), end)

    def note(self, text: str, style: str | None = None) -> None:
        text = inert(text)
        if style and self._has_colour:
            text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
        _write(self._notes, text)

    def status(self, text: str) -> None:
        """Draw a line that the next one replaces. An empty one clears it."""
        if self.is_interactive and os.getenv("TERM") != "dumb":
            line = " ".join(inert(text).split())[: self.width - 1]
            _write(self._notes, f"\x1b[K{line}", end="\r")

    @contextmanager
    def showing_logs(self) -> Iterator[None]:
        logger, handler = logging.getLogger("codemode"), _LogHandler(self)
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)


class _LogHandler(logging.Handler):
    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        cause = f": {describe_exception(error)}" if error else ""
        self._terminal.note(f"codemode: {record.getMessage()}{cause}", "yellow")


def _write(stream: TextIO, line: str, end: str = "\n") -> None:
    encoding = stream.encoding or "utf-8"
    if isinstance(stream, TextIOWrapper) and codecs.lookup(encoding).name == "ascii":
        encoding = "utf-8"  # ASCII means that no locale is set, as under cron.
        stream.reconfigure(encoding=encoding, errors=stream.errors)
    print(
        line.encode(encoding, "backslashreplace").decode(encoding), end=end, file=stream, flush=True
    )


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def call_line(call: ToolCall, label: str, *, has_ended: bool) -> tuple[str, str]:
    """The line, and its style."""
    if not has_ended:
        return f"→ {label}({preview(call.input)})", "dim"
    if call.success:
        return f"✓ {label} {milliseconds(call.duration)}", "green"
    return f"✗ {label} {call.status}: {preview(call.output)}", "red"


def timeline(calls: Sequence[ToolCall], began: datetime, ended: datetime, width: int) -> str:
    total = max((ended - began).total_seconds(), 1e-6)
    shown = calls[:MAX_ROWS]
    names = [" ".join(call.name.split())[:_MAX_NAME] for call in shown]
    name_width = max(map(len, names), default=0)
    columns = max(10, width - name_width - 33)

    rows = [f"{len(calls)} call{'' if len(calls) == 1 else 's'} in {milliseconds(total)}"]
    for number, (name, call) in enumerate(zip(names, shown, strict=True), start=1):
        offset = (call.started_at - began).total_seconds()
        start = min(columns - 1, max(0, int(offset / total * columns)))
        length = min(columns - start, max(1, round(call.duration / total * columns)))
        bar = (" " * start + "█" * length).ljust(columns)
        duration = milliseconds(call.duration)
        rows.append(f"{number:>3} {name:<{name_width}} │{bar}│ {duration:>11} {call.status}")
    if len(calls) > MAX_ROWS:
        rows.append(f"… and {len(calls) - MAX_ROWS} more; --json lists them all")
    return "\n".join(rows)
