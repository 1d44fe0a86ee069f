"""What `exec`, `wait` and `resume` give back."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import pydantic_core

from codemode._core.tools.call import Approval, ToolCall
from codemode._core.tools.values import to_json_data

CellStatus: TypeAlias = Literal["completed", "failed", "running", "terminated", "paused"]
ErrorKind: TypeAlias = Literal["syntax", "script", "timeout", "memory", "limit", "crash"]
Refusal: TypeAlias = Literal[
    "bad_request",
    "unknown_cell",
    "unknown_approval",
    "running_elsewhere",
    "interrupted",
    "ended",
    "not_ended",
    "expired",
    "tool_changed",
    "diverged",
    "replay_failed",
]


@dataclass(frozen=True, slots=True)
class CellError:
    """Why a cell failed. It is a part of the result, and is never raised."""

    kind: ErrorKind
    message: str
    line: int | None = None
    """In the text that the model wrote, counting from 1."""
    column: int | None = None


@dataclass(frozen=True, slots=True)
class TextBlock:
    """Text for the model."""

    text: str
    type: Literal["text"] = field(default="text", init=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class _MediaBlock:
    mime_type: str
    data: str = field(repr=False)
    """Base64."""

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.data}"


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageBlock(_MediaBlock):
    """An image for the model."""

    detail: str | None = None
    type: Literal["image"] = field(default="image", init=False)


@dataclass(frozen=True, slots=True, kw_only=True)
class AudioBlock(_MediaBlock):
    """A sound for the model."""

    type: Literal["audio"] = field(default="audio", init=False)


Block: TypeAlias = TextBlock | ImageBlock | AudioBlock
"""One part of `CellResult.content`."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """What a cell has used since it began, across its yields and pauses."""

    cpu_seconds: float = 0.0
    """The kernel's count for its workers. A worker is counted once it has stopped."""
    peak_memory_bytes: int = 0
    """The most that one of those workers held, the engine's own memory included."""
    calls: int = 0
    bytes_in: int = 0
    """Results of calls, and what it loaded."""
    bytes_out: int = 0
    """Arguments of calls, what it stored, and its output before any cut."""


class Report(NamedTuple):
    """The parts of a result's content, for a host that has to put them together anew."""

    seconds: float = 0.0
    body: Sequence[Block] = ()
    """What the cell printed."""
    trailer: Sequence[str] = ()
    """The lines after that: errors, hints and notes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class CellResult:
    """A cell's state, with what it printed and called since its last result."""

    status: CellStatus
    cell_id: str
    """What to pass to `wait` or `resume`. It is empty if the source was refused."""
    content: list[Block] = field(repr=False)
    """All that the model should see."""
    value: Any = None
    """What a completed cell returned, as plain data."""
    output: str = ""
    """The lines that it printed and returned, with no header."""
    error: CellError | None = None
    calls: list[ToolCall] = field(default_factory=list)
    """The calls that ended since the last result, in order of start."""
    notifications: list[str] = field(default_factory=list)
    """What it passed to `notify`, for a host that has no `on_event`."""
    approvals: list[Approval] = field(default_factory=list)
    """What a paused cell awaits."""
    is_final: bool = False
    """Whether `value` is the result of a `final` tool, and nothing is left to tell the model."""
    refusal: Refusal | None = None
    """Why the request itself was refused. Then nothing was run, and any cell is as it was."""
    usage: Usage = field(default=Usage(), repr=False, compare=False)
    """The cell's totals so far, so its last result has the whole cost."""
    _source: str | None = field(default=None, repr=False, compare=False)
    _report: Report = field(default=Report(), repr=False, compare=False)

    @property
    def success(self) -> bool:
        """True unless it failed, so also for a cell that is running, paused or terminated."""
        return self.status != "failed"

    @property
    def text(self) -> str:
        """The text of `content`, as one string."""
        return "\n".join(block.text for block in self.content if isinstance(block, TextBlock))

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Bytes are written as base64."""
        return {
            "status": self.status,
            "success": self.success,
            "cell_id": self.cell_id,
            "value": to_json_data(self.value),
            "output": self.output,
            "text": self.text,
            "content": [asdict(block) for block in self.content],
            "error": asdict(self.error) if self.error else None,
            "calls": [call.to_dict() for call in self.calls],
            "notifications": self.notifications,
            "approvals": [approval.to_dict() for approval in self.approvals],
            "is_final": self.is_final,
            "refusal": self.refusal,
            "usage": asdict(self.usage),
        }

    def to_json(self) -> str:
        """`to_dict` as JSON text."""
        data = self.to_dict()
        try:
            return json.dumps(data)
        except ValueError:  # An integer with more digits than Python will print.
            return pydantic_core.to_json(data).decode()


@dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    """What a paused cell is going to ask. `resume` takes these ids like any others."""

    approvals: list[Approval]
    """Those that are pending, and then those that were foreseen, in order."""
    reason: str | None = None
    """Why the cell may ask for more than these."""
    source: str = ""
    reads: list[ToolCall] = field(default_factory=list)
    """The calls that were really run to make it."""

    @property
    def is_complete(self) -> bool:
        return self.reason is None

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Bytes are written as base64."""
        return {
            "approvals": [replace(each, source="").to_dict() for each in self.approvals],
            "is_complete": self.is_complete,
            "reason": self.reason,
            "source": self.source,
            "reads": [call.to_dict() for call in self.reads],
        }
