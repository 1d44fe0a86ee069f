"""Calls a Pydantic AI tool from a cell, within the run's limits.

The tool manager applies hooks, approval and retries. The agent's graph applies the limits on the
number and overlap of calls, and a cell's calls do not pass through it, so that is done here.
"""

import asyncio
import inspect
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeAlias, get_args, get_origin

import anyio
from pydantic import TypeAdapter
from pydantic_ai import BinaryContent, RunContext, ToolReturn, exceptions
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.tool_manager import ToolManager
from pydantic_ai.tools import ToolDenied
from pydantic_ai.toolsets import ToolsetTool

from codemode import ToolContext, ToolError
from codemode._core.tools import values
from codemode._core.tools.signature import Signature, _adapter_for
from codemode._core.util.tasks import unwrapped
from codemode.integrations._nesting import NeedsApproval, end_run, refuse_if_stopped
from codemode.integrations._types import converted, typed_result

Tools: TypeAlias = dict[str, ToolsetTool[Any]]


@dataclass
class RunLimits:
    """What the cells of one agent run may use of the run's limits."""

    counted: int = 0
    """The run's tool calls, with those in flight. `RunUsage` counts only finished ones."""
    lent_slot: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Stands for the slot of `max_tool_concurrency` that `exec` itself holds."""

    @asynccontextmanager
    async def counting(self, ctx: RunContext[Any], later_calls: int) -> AsyncIterator[None]:
        counted = max(self.counted, ctx.usage.tool_calls) + 1
        if ctx.usage_limits:
            ctx.usage_limits.check_before_tool_call(
                replace(ctx.usage, tool_calls=counted + later_calls)
            )
        self.counted = counted
        try:
            yield
        except Exception:
            self.counted -= 1
            raise

    @asynccontextmanager
    async def slot(self, other: AbstractAsyncContextManager[None] | None) -> AsyncIterator[None]:
        """Hold the lent slot or the `other`, whichever is free first."""

        async def take(slot: AbstractAsyncContextManager[None]) -> None:
            await held.enter_async_context(slot)
            race.cancel_scope.cancel()

        async with AsyncExitStack() as held:
            if other is None or not self.lent_slot.locked():
                await held.enter_async_context(self.lent_slot)
            else:
                try:
                    async with anyio.create_task_group() as race:
                        race.start_soon(take, other)
                        race.start_soon(take, self.lent_slot)
                except ExceptionGroup as group:
                    raise unwrapped(group) from None
            yield


class Caller:
    """Makes one cell's calls, as the agent would make those of one response."""

    def __init__(
        self,
        ctx: RunContext[Any],
        manager: ToolManager[Any],
        tools: Tools,
        run_limits: RunLimits,
        unwrapped_tools: Tools,
    ) -> None:
        self._unwrapped_tools = unwrapped_tools
        self._ctx, self._tools, self._allowance = ctx, tools, run_limits
        self._manager = replace(
            manager, ctx=ctx, tools={t.tool_def.name: t for t in tools.values()}
        )
        self._is_sequential = manager.get_parallel_execution_mode() == "sequential" or (
            (ctx.model_settings or {}).get("parallel_tool_calls") is False
        )
        parts = ctx.messages[-1].parts if ctx.messages else ()
        ids = [part.tool_call_id for part in parts if isinstance(part, ToolCallPart)]
        self._later_calls = ids[::-1].index(ctx.tool_call_id) if ctx.tool_call_id in ids else 0
        self._refused_at: dict[tuple[str, str], list[float]] = {}
        """For a tool and its arguments, when each try first met a `ModelRetry`."""

    async def __call__(self, name: str, input: Any, our: ToolContext, is_approved: bool) -> Any:
        ctx, listed_name = self._ctx, self._tools[name].tool_def.name
        plain = values.to_plain(input)
        # As text, which is how a model sends it: a strict model takes a date only from JSON.
        # Bytes have no such form, so arguments that hold any stay as they are.
        text = json.dumps(data := values.to_json_data(plain))
        call = ToolCallPart(listed_name, text if data == plain else plain, our.call_id)
        # The same call again after a `ModelRetry` is a retry, as in the model's next response.
        # One that the cell had made by then is not, however long it has queued.
        repeats = sum(at < our._issued_at for at in self._refused_at.get((name, text), ()))
        retries = ctx.retries.get(listed_name, 0) + repeats
        manager = replace(
            self._manager, ctx=replace(ctx, retries=ctx.retries | {listed_name: retries})
        )
        other = None if self._is_sequential else manager.acquire_tool_call_capacity(listed_name)
        try:
            async with (
                self._allowance.counting(ctx, self._later_calls),
                self._allowance.slot(other),
            ):
                refuse_if_stopped()
                output = await manager.handle_call(call, approved=is_approved)
        except exceptions.ApprovalRequired as error:
            raise NeedsApproval(name) from error
        except exceptions.CallDeferred as error:
            raise ToolError(f"{name} deferred its result, which a cell cannot wait for.") from error
        except (exceptions.ToolRetryError, exceptions.ToolFailedError) as error:
            if isinstance(error, exceptions.ToolRetryError):
                times = self._refused_at.setdefault((name, text), [])
                if len(times) <= repeats:
                    times.append(time.perf_counter())
            raise ToolError(str(error.__cause__ or error)) from error
        self._refused_at.pop((name, text), None)
        _pass_on_submission(ctx, our.call_id)
        if isinstance(output, ToolDenied):
            raise ToolError(output.message)
        extra: Any = None
        if isinstance(output, ToolReturn):
            extra = [output.content] if isinstance(output.content, str) else output.content
            output = output.return_value
        function = function_of(self._unwrapped_tools[name])
        if signature := function and function.result:
            output = signature.as_declared(output)
        return converted([output, *extra] if extra else output, _for_cell)


def _pass_on_submission(ctx: RunContext[Any], call_id: str) -> None:
    """Make what the call gave `submit_output` that of `exec`, as the agent reads no other's."""
    with suppress(AttributeError, KeyError):  # The run has ended, or nothing was submitted.
        submissions = vars(ctx)["_output_submitter"].deps().output_submissions
        if (submitted := submissions.pop(call_id)).status == "accepted":
            submissions.setdefault(ctx.tool_call_id, submitted)
            end_run()


class Function(NamedTuple):
    """The Python function behind a tool."""

    function: Callable[..., Any]
    takes_ctx: bool
    single_arg_name: str | None
    """The one parameter whose own fields are the tool's arguments."""

    @classmethod
    def of(cls, schema: Any) -> "Function":
        return cls(schema.function, schema.takes_ctx, schema.single_arg_name)

    @property
    def result(self) -> Signature | None:
        return _typed_result(self.function)

    def types(self) -> TypeAdapter[Any]:
        function = partial(self.function, None) if self.takes_ctx else self.function
        signature = Signature("", function, {})
        if self.single_arg_name is None:
            return signature._validator
        annotation = inspect.signature(function).parameters[self.single_arg_name].annotation
        return _adapter_for(signature._resolve(annotation))


def function_of(tool: Any) -> Function | None:
    while hasattr(tool, "source_tool"):  # Of a combined toolset.
        tool = tool.source_tool
    schema = getattr(getattr(tool, "call_func", None), "__self__", None)
    return Function.of(schema) if hasattr(schema, "takes_ctx") else None


@lru_cache(1024)
def _typed_result(function: Callable[..., Any]) -> Signature | None:
    """Read the declared result, of which a `ToolReturn[T]` gives a cell only the `T`."""

    def stand_in() -> None: ...

    with suppress(NameError, TypeError, ValueError):
        declared = inspect.signature(function, eval_str=True).return_annotation
        if get_origin(declared) is ToolReturn:
            stand_in.__annotations__["return"], function = get_args(declared)[0], stand_in
    return typed_result(function, unless=("ToolReturn", "BinaryContent", "BinaryImage"))


def _for_cell(output: Any) -> Any:
    if isinstance(output, BinaryContent) and output.is_image:
        return {"image_url": output.data_uri}
    return converted(output, _for_cell) if isinstance(output, list) else output
