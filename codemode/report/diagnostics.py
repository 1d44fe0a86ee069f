"""What the model must know of a cell that has ended, besides its output."""

from collections import deque

from codemode.catalog.catalog import Catalog
from codemode.cells.calls import Calls
from codemode.cells.result import CellError
from codemode.report import render
from codemode.report.hints import advise
from codemode.sandbox.protocol import SawPromise, Unhandled, UnhandledError
from codemode.tools.values import well_formed

_MAX_UNHANDLED = 5
_MAX_UNHANDLED_LENGTH = 500
_MAX_MISSED_TOOLS = 16


class Diagnostics:
    def __init__(self, source: str, calls: Calls, catalog: Catalog) -> None:
        self._source = source
        self._calls = calls
        self._catalog = catalog
        self._saw_promise = False
        self._unhandled: list[UnhandledError] = []
        self._unhandled_total = 0
        self.has_output = self.was_cut_short = False
        self.unfired_timers = 0
        self.missed_tools: deque[str] = deque(maxlen=_MAX_MISSED_TOOLS)

    def note_line(self, line: str) -> None:
        self.has_output = True
        self._saw_promise = self._saw_promise or "[object Promise]" in line

    def hear(self, message: SawPromise | Unhandled | UnhandledError) -> None:
        if isinstance(message, SawPromise):
            self._saw_promise = True
        elif isinstance(message, Unhandled):
            self._unhandled_total, self._unhandled = message.total, []
        elif len(self._unhandled) < _MAX_UNHANDLED:
            text = render.clip(well_formed(message.message), _MAX_UNHANDLED_LENGTH)
            self._unhandled.append(message._replace(message=text))

    def on_completion(self) -> list[str]:
        lines = self._unhandled_errors()
        told = {error.call for error in self._unhandled}
        loose = [call for number, call in sorted(self._calls.loose_ends) if number not in told]
        lines += render.list_calls("Note: the cell ended without awaiting these:", loose)
        if self.was_cut_short and not loose:
            lines.append("Note: work that the cell did not await was stopped before it finished.")
        if self._saw_promise:
            lines.append(
                "Note: a promise was printed in place of its value. "
                "Write `await` before a call, or `await Promise.all(...)` for a list of them."
            )
        if self.unfired_timers:
            lines.append(
                f"Note: {self.unfired_timers} pending timer(s) did not fire. "
                "A cell waits for a timer only if it awaits it."
            )
        if not self.has_output:
            heading = "Note: the cell printed nothing; use text() or return. It made these calls:"
            lines += render.list_calls(heading, self._calls.records)
        return lines + self._reminders()

    def on_failure(self, error: CellError | None) -> list[str]:
        """With no error, the cell was terminated."""
        lines, calls = [], self._calls.records
        if error:
            lines += render.explain_error(error, self._source)
            hints = advise(error, self._source, calls, self._catalog, list(self.missed_tools))
            lines += [f"Hint: {hint}" for hint in hints]
        lines += self._unhandled_errors()
        lines += render.list_calls(render.CALLS_MADE, calls)
        return lines + self._reminders()

    def _reminders(self) -> list[str]:
        return [f"Note: {reminder}" for reminder in self._calls.reminders()]

    def _unhandled_errors(self) -> list[str]:
        if not self._unhandled:
            return []
        lines = ["Note: nothing awaited or caught these errors:"]
        calls = self._calls.records
        for message, line, call in self._unhandled:
            place = [f"line {line}"] if line > 0 else []
            if 0 < call <= len(calls):
                place.append(f"call {call} to {render.clip(calls[call - 1].name, 60)}")
            lines.append(f"  {message}" + (f" ({', '.join(place)})" if place else ""))
        if (more := self._unhandled_total - len(self._unhandled)) > 0:
            lines.append(f"  …and {more} more")
        return lines
