"""The record of one cell or direct call. A value that was left out of it is `None`."""

import traceback
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeAlias

from codemode._core.results import CellError, CellResult, ImageBlock, Refusal, TextBlock, Usage
from codemode._core.tools.call import CallStatus, DecisionRecord, ToolCall
from codemode._core.tools.tool import ToolError
from codemode._core.tools.values import to_json_data
from codemode._core.util.steps import step

RecordStatus: TypeAlias = Literal[
    "running", "paused", "interrupted", "completed", "failed", "terminated"
]


@dataclass(frozen=True, slots=True, kw_only=True)
class CallRecord:
    """As `ToolCall`, with its exception as text."""

    id: str
    name: str
    input: Any
    output: Any
    status: CallStatus
    started_at: datetime
    duration: float
    queued: float = 0.0
    expires_at: datetime | None = None
    """Of the approval that a paused call awaits."""
    cut: bool = False
    """Whether a limit cut its input or output short."""
    exception: str | None = None
    """The type and message of what the handler raised, unless that was a `ToolError`."""
    traceback: str | None = field(default=None, repr=False)

    @property
    def success(self) -> bool:
        return self.status == "ok"


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    """A cell from its start, or from a resume, until it paused or ended."""

    number: int = field(repr=False)
    """It rises from run to run, and is the same on every replica."""
    status: RecordStatus = "running"
    started_at: datetime
    ended_at: datetime | None = None
    decisions: list[DecisionRecord] = field(default_factory=list)
    """Those that it was resumed with, and those of an approver."""
    calls: list[CallRecord] = field(default_factory=list)
    """Without those that it only replayed."""
    usage: Usage = field(default_factory=Usage)
    """The cell's totals at the end of this run."""
    value: Any = None
    output: str | None = None
    """As the model was given it."""
    shown_bytes: int = 0
    """The size of all the text and media of its results."""
    images: list[str] = field(default_factory=list, repr=False)
    """The first that it showed, as `data:` URLs. Each is empty if it was left out."""
    error: CellError | None = None
    refusal: Refusal | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Record:
    """One cell or direct call, through all its pauses."""

    session_id: str
    cell_id: str | None
    """`None` if the source was refused, and for a direct call that never paused."""
    call_id: str
    """The id of the `exec` call, or of the direct call."""
    source: str | None
    is_direct: bool = False
    runs: list[Run] = field(repr=False)

    @property
    def status(self) -> RecordStatus:
        return self.runs[-1].status

    @property
    def started_at(self) -> datetime:
        return self.runs[0].started_at

    @property
    def ended_at(self) -> datetime | None:
        """When it last ended or paused. `None` while it runs."""
        return self.runs[-1].ended_at

    @property
    def usage(self) -> Usage:
        return next((run.usage for run in reversed(self.runs) if run.ended_at), Usage())

    @property
    def calls(self) -> list[CallRecord]:
        """Each call once, as it last stood."""
        return list({call.id: call for run in self.runs for call in run.calls}.values())

    @property
    def decisions(self) -> list[DecisionRecord]:
        return [decision for run in self.runs for decision in run.decisions]

    @property
    def value(self) -> Any:
        return self.runs[-1].value

    @property
    def output(self) -> str:
        return "\n".join(str(run.output) for run in self.runs if run.output)

    @property
    def error(self) -> CellError | None:
        return self.runs[-1].error

    @property
    def refusal(self) -> Refusal | None:
        return self.runs[-1].refusal

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Bytes are written as base64, and times in ISO 8601."""
        names = [each.name for each in fields(self) if each.name != "runs"]
        names += [name for name, member in vars(Record).items() if isinstance(member, property)]
        return {name: _as_json(getattr(self, name)) for name in names}

    def __repr__(self) -> str:
        return f"<Record {self.cell_id or self.call_id} of {self.session_id!r}: {self.status}>"


def _as_json(member: Any) -> Any:
    match member:
        case datetime():
            return member.isoformat()
        case Usage() | CellError():
            return asdict(member)
        case [CallRecord() | DecisionRecord(), *_]:
            return [{f.name: _as_json(getattr(m, f.name)) for f in fields(m)} for m in member]
    return to_json_data(member)


def call_records(calls: Iterable[ToolCall], *, with_messages: bool = True) -> list[CallRecord]:
    """Without messages, an exception is only its type and its frames."""
    records = []
    for call in calls:
        step()
        error, summary, trace = call.exception, None, None
        if error is not None and not isinstance(error, ToolError):
            if with_messages:
                summary = "".join(traceback.format_exception_only(error)).strip()
                trace = "".join(traceback.format_exception(error))
            else:
                summary = type(error).__name__
                trace = "".join(traceback.format_tb(error.__traceback__))
        records.append(
            CallRecord(
                id=call.id,
                name=call.name,
                input=call.input,
                output=call.output,
                status=call.status,
                started_at=call.started_at,
                duration=call.duration,
                queued=call.queued,
                expires_at=call.approval.expires_at if call.approval else None,
                cut=call.cut,
                exception=summary,
                traceback=trace,
            )
        )
    return records


def shown_bytes(result: CellResult) -> int:
    media = sum(len(block.data) for block in result.content if not isinstance(block, TextBlock))
    return len(result.text.encode(errors="replace")) + media


def images_in(result: CellResult) -> list[str]:
    return [block.url for block in result.content if isinstance(block, ImageBlock)]


def ended(run: Run, status: RecordStatus, at: datetime, result: CellResult) -> Run:
    return replace(
        run,
        status=status,
        ended_at=at,
        usage=result.usage,
        value=result.value,
        output=result.output,
        shown_bytes=shown_bytes(result),
        images=images_in(result),
        error=result.error,
        refusal=result.refusal,
    )


def record_of(result: CellResult) -> Record:
    """As much as one result tells. When it ran is known only from its calls."""
    calls = call_records(result.calls)
    began = min((call.started_at for call in calls), default=datetime.now(UTC))
    last = max(
        (call.started_at + timedelta(seconds=call.duration) for call in calls), default=began
    )
    end = began + timedelta(seconds=result._report.seconds)
    waiting = [
        ToolCall(
            id=each.call_id,
            name=each.tool,
            input=each.input,
            status="paused",
            started_at=last,
            approval=each,
        )
        for each in result.approvals
    ]
    calls += call_records(waiting)
    run = ended(Run(number=0, started_at=began, calls=calls), result.status, end, result)
    return Record(
        session_id="", cell_id=result.cell_id or None, call_id="", source=result._source, runs=[run]
    )
