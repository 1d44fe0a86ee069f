"""Calls, outcomes and results as the text that workflows carry. This is a stored format."""

import json
from collections.abc import Iterable
from dataclasses import asdict, replace
from datetime import datetime
from typing import Any

from codemode import Approval, CellResult, Limits, TextBlock, ToolCall
from codemode._core.interface import (
    Decision,
    Entered,
    Failed,
    NotStarted,
    Outcome,
    Paused,
    Prior,
    Result,
    Returned,
    cut_off,
    read_result,
    render,
    save_result,
)
from codemode._core.results import Report
from codemode._core.tools import values
from codemode._core.tools.call import DecisionRecord
from codemode.temporal.messages import BATCH_CHARACTERS, LOST, TOO_LONG, digest, packed, unpacked

CEILINGS = {
    "max_source_bytes": 256 << 10,
    "max_value_bytes": 256 << 10,
    "max_recorded_bytes": 256 << 10,
    "max_journal_bytes": 8 << 20,
    "max_concurrent_calls": 1000,
    "max_output_tokens": 25_000,
}
"""What fits in Temporal's payloads, its history and its 2,000 pending activities."""
MAX_STORE_BYTES = 1 << 20

_MAX_MESSAGE_BYTES = 20_000
_MAX_DESCRIPTION, _MAX_SOURCE = 1000, 20_000
_MAX_PLAIN = 2000
"""Longer text is packed. Shorter stays readable in Temporal's own tools."""

_NO_ROOM = "The call was not run: this cell has filled its Temporal history. Go on in a new cell."
_LEFT_OUT = "Note: this result was too large for Temporal, so its images and sounds were left out."


def within_ceilings(limits: Limits, *, has_database: bool) -> Limits:
    ceilings = CEILINGS if has_database else {**CEILINGS, "max_store_bytes": MAX_STORE_BYTES}
    return limits.model_copy(update={n: min(getattr(limits, n), c) for n, c in ceilings.items()})


def room_for_outcome(limits: Limits) -> int:
    """A value that does not compress, or a failure's message here and in the journal."""
    return max(limits.max_value_bytes, 2 * _MAX_MESSAGE_BYTES) * 4 // 3 + _MAX_PLAIN


def cell_id_of(session_id: str, call_id: str) -> str:
    return "c" + digest(json.dumps([session_id, call_id]))[:16]


def workflow_id(task_queue: str, session_id: str, cell_id: str = "") -> str:
    """Temporal limits an id's length, so the readable part is cut and a digest tells them apart."""
    name = values.well_formed(session_id)[:100].replace("\0", "")
    unique = digest(json.dumps([task_queue, session_id]))[:24]
    return f"codemode/{name}/{unique}/{cell_id or 'session'}"


def write_call(call: ToolCall, prior: Prior, ordinal: int) -> str:
    approval, decision = prior.approval, prior.decision
    given = None if approval and approval.input == call.input else values.wire_text(call.input)
    decided = decision and {
        name: values.wire_text(value) for name, value in decision._asdict().items()
    }
    asked = approval and _write_approval(approval)
    return _short(_json([call.id, call.name, given, asked, decided, ordinal]))


def read_call(text: str) -> tuple[ToolCall, Prior, int]:
    id, name, given, asked, decided, *ordinal = _fields(text)  # 0.2 wrote no ordinal.
    approval = asked and _read_approval(asked)
    decision = decided and Decision(**{name: _plain(wire) for name, wire in decided.items()})
    call = ToolCall(id=id, name=name, input=_plain(asked["input"] if given is None else given))
    return call, Prior(approval=approval, decision=decision), max(ordinal, default=1)


def write_outcome(call: ToolCall, outcome: Outcome, decisions: Iterable[DecisionRecord]) -> str:
    """A panic's exception is left out. It may hold a secret, and this goes into the history."""
    message, reply, asked, fatal, source = "" if call.success else call.output, b"", None, None, ""
    match outcome:
        case Returned():
            reply = outcome.wire
        case Failed():
            reply, fatal = outcome.wire, outcome.fatal
        case Entered():
            source, reply = outcome
        case Paused():
            asked = _write_approval(outcome.approval)
    if message and len(data := message.encode()) > _MAX_MESSAGE_BYTES:
        message = data[:_MAX_MESSAGE_BYTES].decode(errors="ignore") + " [cut]"
    decided = list(map(_write_decision, decisions))
    fields = [call.name, call.status, message, reply.decode(), asked, fatal, source, decided]
    return _short(_json(fields))


def read_outcome(text: str, call: ToolCall) -> tuple[Outcome, tuple[DecisionRecord, ...]]:
    """It also gives the call the name that it was resolved to."""
    if text in (LOST, TOO_LONG):
        return cut_off("unknown") if text == LOST else Failed("failed", _NO_ROOM, fatal="limit"), ()
    call.name, status, message, reply, asked, fatal, source, decided = _fields(text)
    outcome: Outcome
    match status:
        case "ok":
            outcome = Returned(_plain(reply), reply.encode())
        case "running":
            outcome = Entered(source, reply.encode())
        case "paused":
            outcome = Paused(_read_approval(asked))
        case "not_started":
            outcome = NotStarted()
        case _:
            outcome = Failed(status, message, reply.encode(), fatal)
    return outcome, tuple(map(_read_decision, decided))


def write_result(result: CellResult, source: str) -> str:
    """If it is too large, it loses its media, and then the values of its calls."""
    text = _write_result(result, source)
    seconds, body, trailer = result._report
    lines = [block for block in body if isinstance(block, TextBlock)]
    if len(text) > BATCH_CHARACTERS and len(lines) < len(body):
        report = Report(seconds, lines, [*trailer, _LEFT_OUT])
        content = render.compose(result.status, result.cell_id, *report)
        text = _write_result(result := replace(result, content=content, _report=report), source)
    if len(text) > BATCH_CHARACTERS:
        calls = [
            replace(call, cut=True, input=None, output=None if call.success else call.output[:60])
            for call in result.calls
        ]
        approvals = [replace(approval, input=None, defaults={}) for approval in result.approvals]
        if len(text := _write_result(replace(result, calls=calls), source)) > BATCH_CHARACTERS:
            text = _write_result(replace(result, calls=calls[-1000:], approvals=approvals), source)
    return text


def read_answer(text: str) -> tuple[CellResult, str]:
    """Give the result, and the digest of its cell's source."""
    cell_id, source_digest, refusal, asked, saved = _fields(text)
    source = {"source": asked[0].get("source", "") if asked else ""}
    approvals = {fields["id"]: _read_approval(fields | source) for fields in asked}
    result = read_result(Result(json.dumps(saved).encode()), cell_id, approvals.__getitem__)
    return replace(result, refusal=refusal), source_digest


def _write_result(result: CellResult, source: str) -> str:
    saved = json.loads(save_result(result).value)
    asked = list(map(_write_approval, result.approvals))
    if asked and len(source) <= _MAX_SOURCE:  # Once for all. A client looks a longer one up.
        asked[0]["source"] = source
    return _short(_json([result.cell_id, digest(source), result.refusal, asked, saved]))


def _write_approval(approval: Approval) -> dict[str, Any]:
    fields = replace(approval, input=None, defaults={}, source="").to_dict()
    fields["description"] = approval.description[:_MAX_DESCRIPTION]
    return fields | {
        "input": values.wire_text(approval.input),
        "defaults": values.wire_text(approval.defaults),
    }


def _read_approval(fields: dict[str, Any]) -> Approval:
    expiry = datetime.fromisoformat(fields["expires_at"])
    given, defaults = _plain(fields["input"]), _plain(fields.get("defaults", "{}"))
    asked_at = datetime.fromisoformat(fields["asked_at"]) if fields.get("asked_at") else None
    return replace(
        Approval(**fields), input=given, defaults=defaults, expires_at=expiry, asked_at=asked_at
    )


def _write_decision(decision: DecisionRecord) -> dict[str, Any]:
    fields = asdict(replace(decision, input=values.wire_text(decision.input)))
    return fields | {"decided_at": decision.decided_at.isoformat()}


def _read_decision(fields: dict[str, Any]) -> DecisionRecord:
    time = datetime.fromisoformat(fields["decided_at"])
    return replace(DecisionRecord(**fields), input=_plain(fields["input"]), decided_at=time)


def _json(fields: Any) -> str:
    return json.dumps(fields, separators=(",", ":"))


def _short(text: str) -> str:
    return text if len(text) <= _MAX_PLAIN else packed(text)


def _fields(text: str) -> Any:
    return json.loads(text if text.startswith("[") else unpacked(text))


def _plain(wire: str) -> Any:
    return values.decode(wire.encode())
