"""What an agent tells its host."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from codemode import Approval, ToolCall
from codemode.agent.model import Usage

TurnStatus: TypeAlias = Literal["completed", "paused", "step_limit", "cut_off"]
EventKind: TypeAlias = Literal[
    "text",
    "call_started",
    "call_ended",
    "notify",
    "approval",
    "usage",
    "compacted",
    "turn_complete",
]


@dataclass(frozen=True, slots=True, kw_only=True)
class Turn:
    """Where `run` or `resume` stopped. `resume` goes on from "paused" and "step_limit"."""

    status: TurnStatus
    text: str
    """What the model said in its last response."""
    value: Any = None
    """The result of the `final` tool that completed it, if one did."""
    approvals: list[Approval] = field(default_factory=list)
    steps: int = 0
    """The requests that it made, apart from compactions."""
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True, slots=True, kw_only=True)
class AgentEvent:
    """One event of `Agent.stream`. `kind` says which of the other fields are set."""

    kind: EventKind
    text: str | None = None
    """A piece of the model's "text", or the message of "notify"."""
    call: ToolCall | None = None
    """The call of "call_started" and "call_ended"."""
    parent_id: str | None = None
    """For what happens in a cell, the id of the `exec` call that began it."""
    approval: Approval | None = None
    usage: Usage | None = None
    turn: Turn | None = None


Emit: TypeAlias = Callable[[AgentEvent], Awaitable[None]]


async def ignore(event: object) -> None:
    pass
