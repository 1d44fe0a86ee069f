"""The results in a journal, which any replica can give again. This is a stored format."""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any, NamedTuple

from codemode._core.journal.entries import MALFORMED, Result
from codemode._core.journal.state import JournalState, call_in
from codemode._core.journal.upgrade import RESULT_FIELDS
from codemode._core.report import render
from codemode._core.results import (
    AudioBlock,
    CellError,
    CellResult,
    ImageBlock,
    Report,
    TextBlock,
    Usage,
)
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.call import Approval, ToolCall

_BLOCKS: dict[str, Any] = {"text": TextBlock, "image": ImageBlock, "audio": AudioBlock}
_UNUSED = Usage()


class Ending(NamedTuple):
    """What `recall()` needs beside the entries. `None` stands for a part that was too large."""

    value: bytes | None
    """In its wire form, so it is empty for `undefined`."""
    output: str | None
    cut_off: Mapping[int, tuple[str, str]]
    """The status and the message of each call that has no entry for its end."""


def save_result(
    result: CellResult,
    ending: Ending | None = None,
    known_inputs: Container[int] = (),
    known_outputs: Container[int] = (),
) -> Result:
    """The values of the calls with these numbers are in the journal, and are not written again."""
    calls = [
        [
            *(call.id, call.name),
            None if _number(call.id) in known_inputs and not call.cut else _wire(call.input),
            None if _number(call.id) in known_outputs and not call.cut else _wire(call.output),
            *(call.status, call.started_at.isoformat(), call.duration, call.cut),
        ]
        for call in result.calls
    ]
    fields: dict[str, Any] = {
        "status": result.status,
        "content": [asdict(block) for block in result.content],
        "value": _wire(result.value),
        "output": result.output,
        "error": asdict(result.error) if result.error else None,
        "calls": calls,
        "notifications": result.notifications,
        "approvals": [approval.id for approval in result.approvals],
        "seconds": result._report.seconds,
        "trailer": result._report.trailer,
        "usage": asdict(result.usage),
        "is_final": result.is_final,
    }
    if ending:
        fields |= {"is_undefined": ending.value == b"", "cut_off": [*ending.cut_off.items()]}
        if ending.output != result.output:
            fields["printed"] = ending.output
    return Result(json.dumps(fields, separators=(",", ":")).encode())


def read_result(
    saved: Result,
    cell_id: str,
    approval: Callable[[str], Approval],
    past: JournalState | None = None,
) -> CellResult:
    fields = RESULT_FIELDS | json.loads(saved.value)
    content = [_BLOCKS[block.pop("type")](**block) for block in fields["content"]]
    media = [block for block in content if not isinstance(block, TextBlock)]
    body = [TextBlock(fields["output"]), *media] if fields["output"] else media
    return CellResult(
        status=fields["status"],
        cell_id=cell_id,
        content=content,
        value=values.decode(fields["value"].encode()),
        output=fields["output"],
        error=fields["error"] and CellError(**fields["error"]),
        calls=[_call(row, past) for row in fields["calls"]],
        notifications=fields["notifications"],
        approvals=list(map(approval, fields["approvals"])),
        usage=Usage(**fields["usage"]),
        is_final=fields["is_final"],
        _report=Report(fields["seconds"], body, fields["trailer"]),
    )


def saved_result(past: JournalState, place: int = -1) -> CellResult:
    with _reading(past):
        saved = past.results[place]
        result = read_result(saved, past.cell_id, lambda id: past.approval(past.asked[id]), past)
        return replace(result, _source=past.begun.source)


def saved_ending(past: JournalState) -> Ending:
    with _reading(past):
        fields = json.loads(past.results[-1].value)
        is_undefined = fields.get("is_undefined", fields["value"] == "null")
        value = b"" if is_undefined else fields["value"].encode()
        return Ending(
            value, fields.get("printed", fields["output"]), dict(fields.get("cut_off", ()))
        )


def saved_usage(past: JournalState) -> Usage:
    """What the cell had used when it last paused."""
    if not past.results:
        return _UNUSED
    with _reading(past):
        return Usage(**(RESULT_FIELDS | json.loads(past.results[-1].value))["usage"])


def terminated(past: JournalState) -> CellResult:
    """The result of ending a cell that is only in storage. It tells of every call made."""
    calls = {number: call_in(past, number) for number in range(1, len(past.issued) + 1)}
    output = saved_result(past).output if past.unread else ""
    body = [TextBlock(output)] if output else []
    trailer = render.list_calls(render.CALLS_MADE, list(calls.values()))
    return render.result(
        "terminated",
        past.cell_id,
        Report(0, body, trailer),
        calls=[call for number, call in calls.items() if number not in past.seen.calls],
        usage=replace(saved_usage(past), calls=len(calls)),
    )


@contextmanager
def _reading(past: JournalState) -> Iterator[None]:
    try:
        yield
    except MALFORMED as error:
        raise StorageError(f"The saved result of cell {past.cell_id} is corrupt.") from error


def _number(call_id: str) -> int:
    """0 for a direct call, whose values are always written."""
    _, is_nested, number = call_id.rpartition("/code-")
    return int(number) if is_nested and number.isdecimal() else 0


def _call(row: list[Any], past: JournalState | None) -> ToolCall:
    id, name, input, output, status, start, duration, cut = row
    known: Any = call_in(past, _number(id)) if past and None in (input, output) else None
    return ToolCall(
        id=id,
        name=name,
        input=known.input if input is None else values.decode(input.encode()),
        output=known.output if output is None else values.decode(output.encode()),
        status=status,
        started_at=datetime.fromisoformat(start),
        duration=duration,
        cut=cut,
    )


def _wire(value: Any) -> str:
    try:
        return values.wire_of(value).decode()
    except values.Unserialisable:  # Middleware may have put anything in a record.
        return "null"
