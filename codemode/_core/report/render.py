"""Writes the text that the model reads."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

from codemode._core.results import (
    Block,
    CellError,
    CellResult,
    CellStatus,
    Refusal,
    Report,
    TextBlock,
)
from codemode._core.tools.call import Approval, DecisionRecord, ToolCall
from codemode._core.tools.preview import preview
from codemode._core.tools.values import well_formed

CALLS_MADE = "Calls already made (any effects stand):"

_MAX_MESSAGE = 2000
_MAX_FAILURE = 100
_CALLS_LISTED = 12
_CALLS_COUNTED = 10
_EXCERPT = 120


class Refused(Exception):
    """A request that runs nothing, and leaves any cell as it was."""

    def __init__(self, error: CellError, reason: Refusal = "bad_request") -> None:
        self.error, self.reason = error, reason


def refused(reason: Refusal, message: str) -> Refused:
    return Refused(CellError("script", f"{message} Nothing was run."), reason)


def compose(
    status: CellStatus, cell_id: str, seconds: float, body: Sequence[Block], trailer: Sequence[str]
) -> list[Block]:
    """Put the header before the output and the trailer after it, joining neighbouring text."""
    state = f"{status} with cell ID {cell_id}" if status in ("running", "paused") else status
    header = TextBlock(f"Script {state}\nWall time {seconds:.1f} seconds\nOutput:")
    blocks: list[Block] = []
    everything = [header, *body, *map(TextBlock, trailer)]
    for is_text, run in itertools.groupby(everything, lambda block: isinstance(block, TextBlock)):
        neighbours = list(run)
        blocks += [TextBlock(text_of(neighbours))] if is_text else neighbours
    return blocks


def text_of(blocks: Sequence[Block]) -> str:
    return "\n".join(block.text for block in blocks if isinstance(block, TextBlock))


def result(status: CellStatus, cell_id: str, report: Report, **fields: Any) -> CellResult:
    """Every result is made here, so that its text always agrees with its parts."""
    content, output = compose(status, cell_id, *report), text_of(report.body)
    return CellResult(
        status=status, cell_id=cell_id, content=content, output=output, _report=report, **fields
    )


def refusal(cell_id: str, error: CellError, reason: Refusal = "bad_request") -> CellResult:
    """The result of a request that ran nothing."""
    report = Report(trailer=explain_error(error, ""))
    return result("failed", cell_id, report, error=error, refusal=reason)


def bare(status: CellStatus, cell_id: str, approvals: Sequence[Approval] = ()) -> CellResult:
    """The result of a poll that has nothing new to tell."""
    report = Report(trailer=list_approvals(approvals))
    return result(status, cell_id, report, approvals=list(approvals))


def list_approvals(approvals: Sequence[Approval]) -> list[str]:
    if not approvals:
        return []
    lines = [
        f"  {clip(each.tool, 60)}({preview(each.input)})" for each in approvals[:_CALLS_LISTED]
    ]
    if len(approvals) > _CALLS_LISTED:
        lines.append(f"  …and {len(approvals) - _CALLS_LISTED} more")
    advice = "Do not repeat them. Once they are decided, the cell goes on and you get its result."
    return ["These calls await a person's approval, and have not run:", *lines, advice]


def explain_edit(number: int, decision: DecisionRecord) -> str:
    """A model that is not told would report what it asked for as done."""
    before, after = decision.input, decision.edit
    change = f"{preview(after)}, not {preview(before)}"
    if isinstance(before, dict) and isinstance(after, dict):

        def shown(arguments: dict[str, Any], key: str) -> str:
            return preview(arguments[key]) if key in arguments else "left out"

        keys = [
            k for k in before | after if (k in before, before.get(k)) != (k in after, after.get(k))
        ]
        changes = [
            f"{preview(k)} is {shown(after, k)}, not {shown(before, k)}"
            for k in keys[:_CALLS_LISTED]
        ]
        more = len(keys) - len(changes)
        change = "; ".join([*changes, f"and {more} more"] if more else changes)
    call = f"call {number} ({clip(decision.tool, 60)})"
    return f"Note: a person changed the arguments of {call} before approving it: {change}."


def explain_error(error: CellError, source: str) -> list[str]:
    return ["Script error:", clip(error.message, _MAX_MESSAGE), *_excerpt(error, source)]


def _excerpt(error: CellError, source: str) -> list[str]:
    """The cell's own line, with a caret under the place."""
    lines = source.split("\n")
    if not source or not error.line or error.line > len(lines):
        return []
    line, column = well_formed(lines[error.line - 1]).replace("\t", " "), (error.column or 1) - 1
    start = max(len(line) - len(line.lstrip()), min(column - _EXCERPT // 2, len(line) - _EXCERPT))
    label = f"  line {error.line}: " + ("…" if line[:start].strip() else "")
    shown = label + line[start : start + _EXCERPT] + ("…" if len(line) > start + _EXCERPT else "")
    if not error.column:
        return [shown]
    return [shown, " " * (len(label) + max(0, min(column, len(line)) - start)) + "^"]


def list_calls(heading: str, calls: Sequence[ToolCall]) -> list[str]:
    """A bounded account of calls, so that a retry repeats none of them."""
    if len(calls) <= _CALLS_LISTED:
        return [heading, *map(_call_line, calls)] if calls else []
    counts = Counter((call.name, call.status) for call in calls)
    totals = [f"{n} {clip(name, 60)} {status}" for (name, status), n in counts.most_common()]
    if len(totals) > _CALLS_COUNTED:
        totals[_CALLS_COUNTED:] = [f"{len(totals) - _CALLS_COUNTED} more kinds"]
    # The first calls that went wrong, the last that ran, and the first of all.
    troubled = [at for at, call in enumerate(calls) if call.status not in ("ok", "not_started")]
    ran = [at for at, call in enumerate(calls) if call.status != "not_started"]
    chosen = list(dict.fromkeys([*troubled[:5], *ran[-4:], *range(_CALLS_LISTED)]))[:_CALLS_LISTED]
    lines = [f"{heading} {len(calls)} in all ({', '.join(totals)}), among them:"]
    return lines + [_call_line(calls[at]) for at in sorted(chosen)]


def _call_line(call: ToolCall) -> str:
    outcome: str = call.status
    if call.success:
        outcome += f": {preview(call.output)}"
    elif call.status in ("failed", "cancelled", "unknown"):
        outcome += f": {clip(' '.join(call.output[:1000].split()), _MAX_FAILURE)}"
    elif call.status == "aborted":
        outcome += ": it may have taken effect, so check before any retry"
    number = call.id.rpartition("-")[2]
    return f"  {number}. {clip(call.name, 60)}({preview(call.input)}) {outcome}"


def clip(text: str, length: int) -> str:
    if len(text) <= length:
        return text
    return f"{text[: length * 3 // 4]}…truncated…{text[-length // 4 :]}"
