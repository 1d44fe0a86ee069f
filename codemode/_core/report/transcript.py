"""All that a cell has to tell the model: its output and calls, each once, and notes at its end."""

import itertools
import re
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from codemode._core.catalog.catalog import Catalog
from codemode._core.learning.learner import ObservedTypes
from codemode._core.report import render
from codemode._core.report.hints import advise, unseen_shapes
from codemode._core.report.output import MAX_MEDIA_BLOCKS, MAX_MEDIA_BYTES, Output
from codemode._core.report.printed import Printed
from codemode._core.results import (
    AudioBlock,
    CellError,
    CellResult,
    CellStatus,
    ImageBlock,
    Refusal,
    Report,
    Usage,
)
from codemode._core.sandbox.protocol import (
    Finished,
    Returned,
    Unhandled,
    UnhandledError,
)
from codemode._core.tools.call import OTHER_CONTENT, Approval, DecisionRecord, ToolCall
from codemode._core.tools.preview import preview
from codemode._core.tools.resources import ResourceScope
from codemode._core.tools.values import well_formed

MAX_NOTIFICATIONS = 100
MAX_NOTIFICATION_LENGTH = 10_000
INTERRUPTED = "the host may carry this cell on later. Do not repeat its calls."
UNSAVED = (
    "the host's storage failed to record this end, so the cell may yet be carried on. Do not "
    "repeat or finish its work. Wait for cell {cell_id} again, until that gives a result without "
    "this note."
)
VARIABLES_VOID = "what this cell assigned is not kept. Variables are as they were before it."
VARIABLES_UNSAVED = (
    "the host's storage failed, or is full, so what this cell assigned may not be kept. "
    "Variables may be as they were before it."
)

_MAX_OTHER_CONTENT = 1000
_MAX_UNHANDLED = 5
_MAX_UNHANDLED_LENGTH = 500
_MAX_MISSING_TOOLS = 16
_MAX_EDITS = 20
_MAX_SHAPES = 8
_RECALL = re.compile(r"(?<![\w$.])recall\((\d{0,3})\)")


@dataclass(frozen=True, slots=True)
class Outcome:
    status: CellStatus
    value: Any = None
    error: CellError | None = None
    approvals: Sequence[Approval] = ()
    refusal: Refusal | None = None
    note: str = ""
    writes: Sequence[ToolCall] = ()
    """Those that a running cell waits for, though its code has ended. `note` has any error."""
    is_final: bool = False


@dataclass(frozen=True, slots=True)
class OutputDelta:
    """What happened between two polls."""

    output: Output
    notifications: list[str]
    calls: list[tuple[int, ToolCall]]
    """Those that ended, each with its number."""
    outputs_so_far: int

    @property
    def extent(self) -> tuple[int, list[int]]:
        """What a resume must not show again, once this has been read."""
        return self.outputs_so_far, [number for number, _ in self.calls]


class Transcript:
    def __init__(
        self,
        cell_id: str,
        source: str,
        catalog: Catalog,
        resources: ResourceScope,
        max_output_tokens: int,
        outputs_shown: int,
        printed: Printed | None,
        observed: ObservedTypes | None,
    ) -> None:
        """`outputs_shown` is how many outputs were read before the cell was resumed.

        There is no `printed` if no later cell could recall this one.
        """
        self.printed = printed
        self.can_recall_calls = True
        self.has_offered_recall = False
        self._cell_id, self._source = cell_id, source
        self._catalog, self._resources, self._observed = catalog, resources, observed
        self._max_output_tokens, self._outputs_shown = max_output_tokens, outputs_shown
        self.calls: list[ToolCall] = []
        """All that the cell has made, in order."""
        self.notes: list[str] = []
        """More to say at its end."""
        self._outputs = self._outputs_taken = 0
        # What nobody has read yet.
        self._output = Output(max_output_tokens)
        self._notifications: deque[str] = deque(maxlen=MAX_NOTIFICATIONS)
        self._ended: list[tuple[int, ToolCall]] = []
        # For the notes at the end.
        self._has_output = self._saw_promise = self._has_returned = self._was_cut_short = False
        self._loose_ends: list[tuple[int, ToolCall]] = []  # They failed after the body returned.
        self._edits: dict[int, str] = {}
        self._unhandled: list[UnhandledError] = []
        self._unhandled_total = self._unfired_timers = 0
        self._variables: set[str] | None = None
        self._unkept_variables = ""
        self._missing_tools: deque[str] = deque(maxlen=_MAX_MISSING_TOOLS)

    # What the cell does.

    def count_output(self) -> bool:
        """Count a line, image, sound or notification, and say whether it is new to the model."""
        self._outputs += 1
        return self._outputs > self._outputs_shown

    def may_shorten(self, line: str) -> bool:
        return len(line) > self._max_output_tokens

    async def shortened(self, line: str) -> str:
        return await self._output.shortened(line)

    def add_line(self, line: str, omitted: int) -> None:
        """`line` comes from `shortened`."""
        self._output.add_plain_line(line, omitted)
        self._has_output = True
        self._saw_promise = (
            self._saw_promise or "[object Promise]" in line or "[Promise: await it first]" in line
        )

    def add_media(self, block: ImageBlock | AudioBlock) -> None:
        self._output.add_media(block)
        self._has_output = True

    def notify(self, message: str) -> None:
        self._notifications.append(render.clip(message, MAX_NOTIFICATION_LENGTH))

    def end_call(self, number: int, call: ToolCall) -> None:
        self._ended.append((number, call))
        if self._has_returned and not call.success:
            self._loose_ends.append((number, call))

    def hear(self, message: Returned | Finished | Unhandled | UnhandledError) -> None:
        match message:
            case Returned():
                self._has_returned = True
            case Finished(unfired_timers):
                self._unfired_timers = unfired_timers
            case Unhandled(total):
                self._unhandled_total, self._unhandled = total, []
            case UnhandledError() if len(self._unhandled) < _MAX_UNHANDLED:
                text = render.clip(well_formed(message.message), _MAX_UNHANDLED_LENGTH)
                self._unhandled.append(message._replace(message=text))

    def note_missing_tool(self, name: str) -> None:
        self._missing_tools.append(name)

    def note_edit(self, number: int, decision: DecisionRecord) -> None:
        self._edits[number] = render.explain_edit(number, decision)

    def note_variables(self, names: set[str]) -> None:
        self._variables = names

    def note_unkept_variables(self, note: str) -> None:
        self._unkept_variables = note

    def note_shapes(self, told: set[str]) -> None:
        """Call it once, as a cell completes. Learned types have notes of their own."""
        if self.calls and self._has_output and not self._observed:
            printed = render.text_of(self._output.blocks(self._max_output_tokens, may_join=True))
            shapes = unseen_shapes(self.calls, printed, self._catalog, told)
            self.notes += itertools.islice(shapes, _MAX_SHAPES)

    def note_cut_short(self) -> None:
        self._was_cut_short = True

    # What the model reads.

    @property
    def has_news(self) -> bool:
        return self._outputs > max(self._outputs_taken, self._outputs_shown)

    @property
    def has_loose_ends(self) -> bool:
        return bool(self._unhandled or self.notes)

    def peek(self, *, with_calls: bool = True) -> OutputDelta:
        calls, outputs = self._ended if with_calls else [], max(self._outputs, self._outputs_shown)
        return OutputDelta(self._output, list(self._notifications), calls, outputs)

    def take(self, *, with_calls: bool = True) -> OutputDelta:
        delta, self._outputs_taken = self.peek(with_calls=with_calls), self._outputs
        self._output = Output(self._max_output_tokens)
        self._ended = [] if with_calls else self._ended
        self._notifications.clear()
        return delta

    def put_back(self, delta: OutputDelta) -> None:
        """Undo `take`, for a poll that was cancelled before it could return."""
        later = self.take()
        self._output = delta.output
        self._output.extend(later.output)
        self._notifications += delta.notifications + later.notifications
        self._ended = delta.calls + later.calls

    def result(
        self, delta: OutputDelta, outcome: Outcome, seconds: float, max_tokens: int, usage: Usage
    ) -> CellResult:
        trailer = self._trailer(delta, outcome) + self._offer_recall(delta, outcome, max_tokens)
        return render.result(
            outcome.status,
            self._cell_id,
            Report(seconds, delta.output.blocks(max_tokens, may_join=True), trailer),
            value=outcome.value,
            error=outcome.error,
            refusal=outcome.refusal,
            is_final=outcome.is_final,
            usage=usage,
            _source=self._source,
            calls=[call for _, call in sorted(delta.calls)],
            notifications=delta.notifications,
            approvals=list(outcome.approvals),
        )

    def _trailer(self, delta: OutputDelta, outcome: Outcome) -> list[str]:
        lines = self._edit_notes(delta) if self._edits else []
        if dropped := delta.output.dropped_media:
            lines.append(
                f"Note: {dropped} images or sounds were left out. "
                f"One result holds {MAX_MEDIA_BLOCKS}, of {MAX_MEDIA_BYTES >> 20} MiB in all."
            )
        if outcome.status == "completed":
            lines += self._on_completion()
        elif outcome.status == "paused":
            lines += render.list_approvals(outcome.approvals)
            lines += (f"Note: {note}" for note in self.notes)
        elif outcome.writes:
            end = f"failed ({render.clip(outcome.note, 300)})" if outcome.note else "ended"
            heading = f"Note: the code has {end}, but these calls go on. Do not repeat them:"
            return lines + render.list_calls(heading, outcome.writes)
        elif outcome.status != "running":
            lines += self._on_failure(outcome.error)
        if self._observed:
            used = (call.name for _, call in delta.calls if call.success)
            lines += self._observed.notes(used, self._catalog.cell_name)
        return [*lines, f"Note: {outcome.note}"] if outcome.note else lines

    def _offer_recall(self, delta: OutputDelta, outcome: Outcome, max_tokens: int) -> list[str]:
        if self.printed is None or outcome.note or outcome.refusal:
            return []
        lines = []
        if delta.output.is_cut(max_tokens) and self.printed.is_whole:
            when = "once this cell has ended, " if outcome.status in ("running", "paused") else ""
            lines.append(f"Note: {when}recall().output in the next cell has the output uncut.")
        if outcome.status in ("failed", "terminated"):
            shown = [n for n, call in enumerate(self.calls, 1) if self._catalog.allows(call.name)]
            kept = [n for n in shown if self.calls[n - 1].success]
            if kept and self.can_recall_calls:
                lines.append(
                    f"Note: in the next cell, recall().calls[{shown.index(kept[0])}].result is "
                    f"the whole result of call {kept[0]}, and so on. No need to call again."
                )
        self.has_offered_recall |= bool(lines)
        if (lines or outcome.status == "failed") and (used := _RECALL.search(self._source)):
            lines.append(f"Note: this cell's {used[0]} will be recall({int(used[1] or 1) + 1}).")
        return lines

    def _edit_notes(self, delta: OutputDelta) -> list[str]:
        """Each comes with the result that has its call, and so comes once."""
        notes = [self._edits[number] for number, _ in sorted(delta.calls) if number in self._edits]
        if (more := len(notes) - _MAX_EDITS) > 0:
            notes[_MAX_EDITS:] = [f"Note: the arguments of {more} more calls were changed too."]
        return notes

    def _on_completion(self) -> list[str]:
        lines = self._unhandled_errors()
        told = {error.call for error in self._unhandled}
        loose = [call for number, call in sorted(self._loose_ends) if number not in told]
        lines += render.list_calls("Note: the cell ended without awaiting these:", loose)
        if self._was_cut_short and not loose:
            lines.append("Note: work that the cell did not await was stopped before it finished.")
        if self._saw_promise:
            lines.append(
                "Note: a promise was printed in place of its value. "
                "Write `await` before a call, or `await Promise.all(...)` for a list of them."
            )
        lines += self._other_content()
        if self._unfired_timers:
            lines.append(
                f"Note: {self._unfired_timers} pending timer(s) did not fire. "
                "A cell waits for a timer only if it awaits it."
            )
        if not self._has_output:
            heading = "Note: the cell printed nothing; use text() or return. It made these calls:"
            lines += render.list_calls(heading, self.calls)
        elif panics := [call for call in self.calls if call.status == "aborted"]:
            lines += render.list_calls("Note: these calls broke down inside their tools:", panics)
        return lines + self._reminders()

    def _on_failure(self, error: CellError | None) -> list[str]:
        """With no error, the cell was terminated."""
        lines, calls = [], self.calls
        if error:
            lines += render.explain_error(error, self._source)
            missing = list(self._missing_tools)
            hints = advise(error, self._source, calls, self._catalog, missing, self._variables)
            lines += [f"Hint: {hint}" for hint in hints]
        lines += self._other_content()
        lines += self._unhandled_errors()
        lines += render.list_calls(render.CALLS_MADE, calls)
        return lines + self._reminders()

    def _other_content(self) -> list[str]:
        sent = {
            (call.name, render.clip(" ".join(map(_words_of, blocks)), _MAX_OTHER_CONTENT)): None
            for call in (self.calls if OTHER_CONTENT not in self._source else ())
            if type(call.output) is dict
            and type(blocks := call.output.get(OTHER_CONTENT)) is list
            and blocks
        }
        notes = [
            f"Note: beside its result, {render.clip(name, 60)} sent this (an object or array has "
            f"it in .{OTHER_CONTENT}): {text}"
            for name, text in list(sent)[:_MAX_UNHANDLED]
        ]
        more = len(sent) - len(notes)
        return notes + [f"Note: {more:,} more results came with such blocks."] * bool(more)

    def _reminders(self) -> list[str]:
        notes = [*self.notes, self._unkept_variables, *self._resources.reminders(self._cell_id)]
        return [f"Note: {note}" for note in notes if note]

    def _unhandled_errors(self) -> list[str]:
        if not self._unhandled:
            return []
        lines = ["Note: nothing awaited or caught these errors:"]
        calls = self.calls
        for message, line, call in self._unhandled:
            place = [f"line {line}"] if line > 0 else []
            if 0 < call <= len(calls):
                place.append(f"call {call} to {render.clip(calls[call - 1].name, 60)}")
            lines.append(f"  {message}" + (f" ({', '.join(place)})" if place else ""))
        if (more := self._unhandled_total - len(self._unhandled)) > 0:
            lines.append(f"  …and {more} more")
        return lines


def _words_of(block: object) -> str:
    text = block.get("text") if isinstance(block, dict) else None
    return text if isinstance(text, str) else preview(block)
