"""Takes a cell's calls to a framework's tools, and its requests for approval to ours."""

import asyncio
import copy
import inspect
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from pydantic import TypeAdapter
from pydantic_core import to_json

from codemode import CellResult, Tool, ToolCall, ToolContext, ToolError
from codemode._core.catalog.catalog import Catalog
from codemode._core.tools import values
from codemode._core.tools.call import Next, Transparent
from codemode._core.tools.tool import ApprovalRule, Completed, Handler, Schema
from codemode.integrations._types import ArgumentTypes, with_pinned

T = TypeVar("T")

STOPPED = "The agent's run was stopped."

Invoke: TypeAlias = Callable[[str, Any, ToolContext, bool], Awaitable[Any]]
"""Runs a framework's tool, given its name, its arguments, its context and if it is approved.

A `ToolError` fails the call. Any other error is one that would have ended the agent's run had the
model made the call, so it ends the cell and then the run.
"""


class NeedsApproval(ToolError):
    """Raised by an `Invoke` in place of running the tool. Once approved, it is invoked again."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} was approved, but asked for approval again. Tell the user.")


class Final(NamedTuple):
    """The result of a `final` tool, with which the agent's run is to end."""

    tool: str
    value: Any
    is_output: bool = False
    """Whether the agent's own rule has made the value, which is then not checked."""

    @property
    def text(self) -> str:
        data = values.to_json_data(self.value)
        return data if isinstance(data, str) else to_json(data).decode()


@dataclass(eq=False)
class Run:
    """What one cell has from the agent's run that began or resumed it."""

    catalog: Catalog
    invoke: Invoke
    context: Any
    """The framework's own. Our approver, middleware and tools find it in `ctx.deps`."""
    on_first_call: Callable[[str | None], Awaitable[None]] | None = None
    """Is given the cell's id. No call starts until it has returned."""
    may_yield: bool = True
    """False if a call may give the run something that only the reply to `exec` can carry."""
    needs_agent: bool = False
    """Whether the cell cannot be resumed under this run, once that has ended."""
    hides_past: Callable[[], bool] | None = None
    """If its id comes from its history: whether earlier turns may have had another."""
    history_name: str | None = None
    """That of the history's store. Two names are two conversations, but one may be several."""
    has_called: bool = False
    error: Exception | None = None
    """What stopped the cell, and is to be raised in the agent's run."""
    is_stopped: bool = False
    """Whether the agent's run has ended or is about to, so that no call may start."""
    calls: list[ToolCall] = field(default_factory=list)
    """What a stopped cell had called, which the error cannot tell the model."""
    final: Final | None = None
    asks: dict[str, bool] = field(default_factory=dict)
    """In a plan, whether each of the framework's tools is taken to ask. Only a call would tell."""
    needing_approval: set[str] = field(default_factory=set)
    """The ids of the calls that reach `invoke` only once they have been approved."""
    _starting: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def drive(self, cell: Awaitable[T]) -> T:
        """A cell keeps the context variables of the call that starts it, and so finds its `Run`."""
        token = _current.set(self)
        try:
            result = await cell
        finally:
            _current.reset(token)
        if isinstance(result, CellResult):
            self.calls = result.calls if self.error else []
            names = filter(self._is_final, (call.name for call in result.calls if call.success))
            if result.is_final:
                self.final = Final(next(names, ""), result.value)
        elif isinstance(result, ToolCall) and result.success and self._is_final(result.name):
            self.final = Final(result.name, result.output)
        return result

    def _is_final(self, name: str) -> bool:
        return bool((tool := self.catalog.find(name)) and tool.final)

    async def try_call(self, ctx: ToolContext, next: Next) -> Any:
        """A framework may tell that a call needs approval only when it is tried."""
        if self.on_first_call and not self.has_called:
            async with self._starting:
                if not self.has_called:
                    await self.on_first_call(ctx.cell_id)
        refuse_if_stopped()
        self.has_called = True
        if ctx.call_id not in self.needing_approval:
            try:
                return await next()
            except NeedsApproval:
                self.needing_approval.add(ctx.call_id)
        return await next()


_current = ContextVar[Run]("codemode_agent_run")
arguments_with_defaults = ContextVar[Any]("codemode_arguments")
"""Those of the call that is being made, for the framework's rule to judge."""


def refuse_if_stopped() -> None:
    """Call it after any wait for a turn, since another call may have stopped the cell meanwhile."""
    if (run := _current.get(None)) and (run.error or run.is_stopped):
        raise ToolError(STOPPED, fatal=True)


def end_run(final: Final | None = None) -> None:
    """Let the cell start no more calls, since the one that is being made ends the agent's run."""
    if run := _current.get(None):
        run.is_stopped, run.final = True, run.final or final


class Nested(Tool):
    """A framework's tool as cells see it. Having a rule, it has every call's arguments checked."""

    def __init__(
        self,
        name: str,
        description: str,
        input_schema: Schema,
        output_schema: Schema | None,
        is_exclusive: bool = False,
        *,
        types: Callable[[], TypeAdapter[Any]] | None = None,
        final: bool = False,
    ) -> None:
        self._types = types and ArgumentTypes(types, input_schema)
        super().__init__(
            name,
            description,
            self._types.with_decimals() if self._types else input_schema,
            self._forward,
            approval=partial(_needs_approval, name),
            output_schema=output_schema,
            concurrency="exclusive" if is_exclusive else "cell",
            final=final,
        )

    def alone(self, handler: Handler, rule: bool | ApprovalRule = False) -> Tool:
        """The same tool, with a handler that needs no agent's run."""

        async def checked(arguments: Any, ctx: ToolContext) -> Any:
            self._check_arguments(arguments, ctx)
            return await handler(arguments, ctx)

        twin = copy.copy(self)
        twin.handler, twin.approval = checked, rule
        return twin

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> Completed | None:
        return self._types.complete(arguments) if self._types else None

    async def _forward(self, arguments: Any, ctx: ToolContext) -> Any:
        run = _current.get()
        is_approved = ctx.call_id in run.needing_approval
        if not is_approved and arguments_with_defaults.get(None) is None:
            raise NeedsApproval(self.name)  # A plan's approval took the place of the rule.
        if is_approved and (now := self._check_arguments(arguments, ctx)):
            arguments = with_pinned(arguments, ctx._defaults, now.defaults)
        refuse_if_stopped()
        try:
            return await run.invoke(self.name, arguments, ctx, is_approved)
        except ToolError:
            raise
        except Exception as error:
            run.error = run.error or error
            raise ToolError(STOPPED, fatal=True) from error


def cannot_nest(name: str, reason: str) -> ValueError:
    return ValueError(
        f"Tool {name!r} cannot be called from a cell: {reason}. "
        "Give it to the agent directly, beside exec."
    )


def calling(class_name: str) -> Any:
    """The nearest object of this class among the callers, or `None`.

    A framework shows a tool none of the guards around it, so they are read from what calls it.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_qualname.startswith(f"{class_name}."):
            return frame.f_locals["self"]
    return None


@Transparent
async def retry_with_approval(call: ToolCall, ctx: ToolContext, next: Next) -> Any:
    """The innermost middleware of an adapter's runtime."""
    return await _current.get().try_call(ctx, next)


def _needs_approval(name: str, arguments: Any, ctx: ToolContext) -> bool:
    arguments_with_defaults.set(arguments)
    run = _current.get()
    return run.asks.setdefault(name, False) if ctx.planning else ctx.call_id in run.needing_approval
