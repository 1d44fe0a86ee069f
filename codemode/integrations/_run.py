"""Takes a cell's calls to the framework's tools, and the framework's gates to our approval."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from codemode.catalog.catalog import Catalog
from codemode.dispatch.approval import Approver, ask
from codemode.tools.call import Approval, Next, ToolCall
from codemode.tools.tool import ToolContext, ToolError

Invoke: TypeAlias = Callable[[str, Any, str, bool], Awaitable[Any]]
"""Runs a framework's tool, given its name, its arguments, the call's id and if it is approved."""


class NeedsApproval(ToolError):
    """Raised by an `Invoke` in place of running the tool. Once approved, it is invoked again."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was approved, but asked for approval again. Tell the user.")


class Halt(Exception):
    """Raised by an `Invoke` to end the agent's run with `error`, whatever the cell catches."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(frozen=True, slots=True)
class Run:
    """What a cell has from the agent's run that began it. It serves as the session's `deps`."""

    catalog: Catalog
    invoke: Invoke
    context: Any
    """The framework's own, for the approver."""
    gated: set[str] = field(default_factory=set)
    """The ids of the calls that need approval, which reach `forward` only once they have it."""


async def forward(name: str, arguments: Any, ctx: ToolContext[Run]) -> Any:
    return await ctx.deps.invoke(name, arguments, ctx.call_id, is_gated(arguments, ctx))


def is_gated(arguments: Any, ctx: ToolContext[Run]) -> bool:
    return ctx.call_id in ctx.deps.gated


async def gate_on_demand(call: ToolCall, ctx: ToolContext[Run], next: Next) -> Any:
    """A framework may not know that a call needs approval until it has been tried."""
    if ctx.call_id not in ctx.deps.gated:
        try:
            return await next()
        except NeedsApproval:
            ctx.deps.gated.add(ctx.call_id)
    return await next()


async def ask_in_context(approver: Approver, approval: Approval, ctx: ToolContext[Run]) -> bool:
    await ask(approver, approval, replace(ctx, deps=ctx.deps.context))
    return True
