"""A result as an entry of a journal, from which any replica can give it again."""

import json
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any, cast

from codemode.cells.result import (
    AudioBlock,
    CellError,
    CellResult,
    ImageBlock,
    Report,
    TextBlock,
)
from codemode.dispatch.dispatcher import STATUS_MESSAGES
from codemode.durable.entries import Ended, Result
from codemode.durable.state import JournalState
from codemode.report import render
from codemode.storage.base import StorageError
from codemode.tools import values
from codemode.tools.call import CallStatus, ToolCall

_BLOCKS: dict[str, Any] = {"text": TextBlock, "image": ImageBlock, "audio": AudioBlock}


def save_result(result: CellResult) -> Result:
    calls = [
        [
            *(call.id, call.name, _wire(call.input), _wire(call.output), call.status),
            *(call.started_at.isoformat(), call.duration, call.cut),
        ]
        for call in result.calls
    ]
    fields = {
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
    }
    return Result(json.dumps(fields, separators=(",", ":")).encode())


def saved_result(past: JournalState, place: int = -1) -> CellResult:
    try:
        fields = json.loads(past.results[place].value)
        content = [_BLOCKS[block.pop("type")](**block) for block in fields["content"]]
        # Release 0.1.0 saved neither of these.
        seconds, trailer = fields.get("seconds", 0.0), fields.get("trailer", [])
        media = [block for block in content if not isinstance(block, TextBlock)]
        body = [TextBlock(fields["output"]), *media] if fields["output"] else media
        return CellResult(
            status=fields["status"],
            cell_id=past.cell_id,
            content=content,
            value=_plain(fields["value"]),
            output=fields["output"],
            error=fields["error"] and CellError(**fields["error"]),
            calls=[_call(*call) for call in fields["calls"]],
            notifications=fields["notifications"],
            approvals=[past.approval(past.asked[id]) for id in fields["approvals"]],
            _report=Report(seconds, body, trailer),
        )
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise StorageError(f"The saved result of cell {past.cell_id} is corrupt.") from error


def terminated(past: JournalState) -> CellResult:
    """The result of ending a cell that is only in storage. It tells of every call made."""
    calls = {number: _call_in(past, number) for number in range(1, len(past.issued) + 1)}
    output = saved_result(past).output if past.unread else ""
    body = [TextBlock(output)] if output else []
    trailer = render.list_calls(render.CALLS_MADE, list(calls.values()))
    return render.result(
        "terminated",
        past.cell_id,
        Report(0, body, trailer),
        calls=[call for number, call in calls.items() if number not in past.seen.calls],
    )


def _call_in(past: JournalState, number: int) -> ToolCall:
    name, wire = past.issued[number - 1]
    given = values.decode(wire) if wire else {}
    call = ToolCall(id=past.call_id(number), name=values.well_formed(name), input=given)
    if ended := past.ended.get(number):
        fill_in(call, ended)
    else:
        call.status = "unknown" if number in past.started else "not_started"
        call.output = STATUS_MESSAGES[call.status]
    return call


def fill_in(call: ToolCall, ended: Ended) -> None:
    call.name, call.status = ended.name, cast("CallStatus", ended.status)
    call.output = values.decode(ended.value) if call.success else ended.message
    call.started_at = datetime.fromtimestamp(ended.started_at, UTC)
    call.duration = ended.duration


def _call(
    id: str, name: str, input: str, output: str, status: Any, start: str, duration: float, cut: bool
) -> ToolCall:
    return ToolCall(
        id=id,
        name=name,
        input=_plain(input),
        output=_plain(output),
        status=status,
        started_at=datetime.fromisoformat(start),
        duration=duration,
        cut=cut,
    )


def _wire(value: Any) -> str:
    try:
        return values.encode(value)[1].decode()
    except values.Unserialisable:  # Middleware may have put anything in a record.
        return "null"


def _plain(wire: str) -> Any:
    return values.decode(wire.encode())
