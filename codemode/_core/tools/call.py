"""The record of one call, and the middleware that wraps it."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

from codemode._core.tools.tool import ToolContext
from codemode._core.tools.values import to_json_data

CallStatus: TypeAlias = Literal[
    "running", "ok", "failed", "aborted", "cancelled", "not_started", "denied", "unknown", "paused"
]

How: TypeAlias = Literal["asked", "plan", "grant", "settle", "retry", "undo"]

OTHER_CONTENT = "mcpContent"
"""The key of a result that holds the blocks beside its structured content. Printing skips it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Approval:
    """A call that awaits a decision."""

    id: str
    """What to name in the `approve`, `deny` or `edit` of `resume`."""
    tool: str
    """The tool's name."""
    input: Any
    """The validated arguments. If approved, the call runs with exactly these."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults that the call relies on, each in the place where `input` leaves it out."""
    expires_at: datetime
    cell_id: str | None
    """What to pass to `resume`. `None` only when an approver is asked about a direct call."""
    call_id: str
    """Empty for a call that a plan has only foreseen."""
    session_id: str
    description: str = ""
    """What the tool does."""
    source: str = field(default="", repr=False)
    """The cell's code. It is empty for a direct call."""
    reason: str = ""
    """The read that raised the question, if the tool's rule is `after`."""
    asked_at: datetime | None = None
    """`None` for one that release 0.2.0 or earlier stored."""

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Bytes are written as base64."""
        return {
            "id": self.id,
            "tool": self.tool,
            "input": to_json_data(self.input),
            "defaults": to_json_data(self.defaults),
            "expires_at": self.expires_at.isoformat(),
            "cell_id": self.cell_id,
            "call_id": self.call_id,
            "session_id": self.session_id,
            "description": self.description,
            "source": self.source,
            "reason": self.reason,
            "asked_at": self.asked_at and self.asked_at.isoformat(),
        }


@dataclass(frozen=True, slots=True, kw_only=True)
class DecisionRecord:
    """What a person decided about one call."""

    approval_id: str
    call_id: str
    tool: str
    approved: bool
    by: str | None = None
    """What `resume` was given. `None` for an approver, and for an approval that expired."""
    reason: str | None = None
    """Of a denial."""
    input: Any
    """What was asked about."""
    edit: Any = None
    """What was approved in its place."""
    is_edited: bool = False
    """True even where history has left the values out."""
    how: How = "asked"
    """An answer to this call's own question, or to a plan; a grant; the `settle` or `retry` of a
    call that a crash cut off; or the `undo` that ran it."""
    decided_at: datetime = field(default_factory=partial(datetime.now, UTC))


def decision_on(approval: Approval, denial: str | None, **others: Any) -> DecisionRecord:
    decision = DecisionRecord(
        approval_id=approval.id,
        call_id=approval.call_id,
        tool=approval.tool,
        approved=denial is None,
        reason=denial,
        input=approval.input,
    )
    return replace(decision, **others)


def decision_for(call: "ToolCall", how: How, by: str | None) -> DecisionRecord:
    """Record a decision that answers no question."""
    return DecisionRecord(
        approval_id="",
        call_id=call.id,
        tool=call.name,
        approved=True,
        by=by,
        input=call.input,
        how=how,
    )


@dataclass(slots=True, kw_only=True)
class ToolCall:
    """One call to a tool. `input` and `output` are plain data, as the cell saw them."""

    id: str
    name: str
    input: Any
    output: Any = None
    """The handler's result, or the message of a call that did not succeed."""
    status: CallStatus = "running"
    """Only middleware and `call_started` events see "running".

    "aborted" is a panic. A "cancelled" call may have taken effect, as may one whose end is
    "unknown" after a crash. A "not_started", "denied" or "paused" one has not."""
    started_at: datetime = field(default_factory=partial(datetime.now, UTC))
    duration: float = 0.0
    """Seconds."""
    queued: float = field(default=0.0, compare=False)
    """Those of them that it spent waiting for a lock, a thread or an approver."""
    cut: bool = False
    """Whether `max_recorded_bytes` replaced the input or the output with a notice."""
    approval: Approval | None = None
    """What a "paused" call awaits."""
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    """For the host alone: never shown to the model, and never serialised."""
    _other_content: Sequence[Any] = field(default=(), init=False, repr=False, compare=False)
    """The blocks beside a direct call's result, which the model reads before it."""

    @property
    def success(self) -> bool:
        return self.status == "ok"

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Bytes are written as base64."""
        return {
            "id": self.id,
            "name": self.name,
            "input": to_json_data(self.input),
            "output": to_json_data(self.output),
            "success": self.success,
            "status": self.status,
            "started_at": self.started_at.isoformat(),
            "duration": self.duration,
            "cut": self.cut,
        }


class Next(Protocol):
    """The rest of the chain. It gives the tool's output, or raises what the handler raised."""

    def __call__(self, call: ToolCall = ..., ctx: ToolContext = ...) -> Awaitable[Any]: ...


Middleware: TypeAlias = Callable[[ToolCall, ToolContext, Next], Awaitable[Any]]
"""An `async (call, ctx, next)` that wraps every call. `await next()` gives the tool's result."""


@dataclass(frozen=True, slots=True)
class Transparent:
    """Marks middleware of ours that never redirects a call, nor answers for a missing tool."""

    middleware: Middleware

    async def __call__(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
        return await self.middleware(call, ctx, next)
