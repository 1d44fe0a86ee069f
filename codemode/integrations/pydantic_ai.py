"""`exec` for Pydantic AI.

A cell's calls go through the agent's own tool manager and every toolset that wraps ours, as the
model's calls do. So hooks, approval and retries need no copy here.
"""

import asyncio
import base64
import json
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, TypeAlias, Unpack

import anyio
import anyio.lowlevel
from pydantic_core import SchemaValidator, core_schema

from codemode._util.extras import needs_extra
from codemode._util.tasks import unwrapped
from codemode.catalog.catalog import Catalog
from codemode.cells.result import Block, CellResult, TextBlock
from codemode.formats.neutral import ModelCall, only_text
from codemode.integrations._adapter import Adapter, Options, Resume, specs_of
from codemode.integrations._nesting import NeedsApproval, Run, nest, refuse_if_stopped
from codemode.tools import values
from codemode.tools.call import Middleware
from codemode.tools.tool import Tool as OurTool
from codemode.tools.tool import ToolError

with needs_extra("pydantic-ai"):
    from pydantic_ai import BinaryContent, RunContext, Tool, ToolReturn, exceptions
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.messages import ToolCallPart
    from pydantic_ai.tool_manager import ToolManager
    from pydantic_ai.tools import ToolDefinition, ToolDenied
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset

__all__ = ["CodeMode"]

_Tools: TypeAlias = dict[str, ToolsetTool[Any]]

_UNCHECKED = SchemaValidator(core_schema.any_schema())  # `CallRouter` words the faults itself.


class CodeMode(Adapter):
    """Turns a toolset, or a list of tools, into `exec` and `wait`: give `.toolset` to the agent.

    Tools that run elsewhere, or are loaded on demand, stay direct tools of the agent.

    Args:
        conversation: Gives the conversation's id. The default is the run's `conversation_id`.
    """

    def __init__(
        self,
        tools: AbstractToolset[Any] | Iterable[Tool[Any] | OurTool | Callable[..., Any]],
        *,
        conversation: Callable[[RunContext[Any]], Hashable] | None = None,
        middleware: Iterable[Middleware] = (),
        **options: Unpack[Options],
    ) -> None:
        listed = [] if isinstance(tools, AbstractToolset) else list(tools)
        super().__init__(listed, middleware, **options)
        if not isinstance(tools, AbstractToolset):
            theirs = [tool for tool in listed if not isinstance(tool, OurTool)]
            tools = FunctionToolset(theirs).prepared(_with_agents_timeout)
        self._conversation = conversation
        self._build_catalog = lru_cache(32)(
            lambda listing: self._runtime._catalog_with(nest(*each) for each in json.loads(listing))
        )
        self.toolset: AbstractToolset[Any] = _Toolset(tools, self)

    def _describe_again(self) -> None:
        """The description is made at each step."""

    def _catalog_of(self, definitions: dict[str, ToolDefinition]) -> Catalog:
        """Cached by content, since a toolset lists its tools anew at each step."""
        listing = [
            (
                name,
                d.description or "",
                d.parameters_json_schema,
                d.return_schema or None,
                d.sequential,
            )
            for name, d in definitions.items()
        ]
        return self._build_catalog(json.dumps(listing, default=str))

    async def _on_call(self, name: str, arguments: Any, ctx: RunContext[Any], run: Run) -> Any:
        key = self._conversation(ctx) if self._conversation else ctx.conversation_id or ctx.run_id
        call = ModelCall(id=ctx.tool_call_id, name=name, input=arguments)
        answer = await self._answer(key, call, run)
        text = only_text(answer.content)
        if text is None:  # A failure can carry no images, so its text says it.
            return list(map(_for_model, answer.content))
        if answer.is_error:
            raise exceptions.ToolFailed(text)
        return text

    async def _within_run(
        self, agent: Any, context: Any, key: Hashable, resume: Resume, **options: Any
    ) -> CellResult:
        start = _RunStart()
        options["capabilities"] = [*(options.get("capabilities") or ()), start]
        if context is not None:
            options["deps"] = context
        if self._conversation is None and isinstance(key, str):
            options.setdefault("conversation_id", key)
        async with agent.iter(**options):  # Never iterated, so the model is not asked.
            (ctx,) = start.contexts
            assert ctx.tool_manager
            ctx = replace(ctx, max_retries=ctx.tool_manager.default_max_retries)
            assert ctx.tool_manager
            manager = await ctx.tool_manager.for_run_step(ctx)
            for tool in (manager.tools or {}).values():
                step = getattr(tool.args_validator, "step", None)
                if isinstance(step, _Step) and step.toolset.mode is self:
                    return await resume(await step.run(ctx, manager))
        raise ValueError("This agent does not have the CodeMode's toolset, so nothing was run.")


@dataclass
class _RunStart(AbstractCapability[Any]):
    contexts: list[RunContext[Any]] = field(default_factory=list)

    async def before_run(self, ctx: RunContext[Any]) -> None:
        self.contexts.append(ctx)


@dataclass
class _Allowance:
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


@dataclass
class _Toolset(WrapperToolset[Any]):
    mode: CodeMode
    allowance: _Allowance = field(default_factory=_Allowance)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return _Toolset(await self.wrapped.for_run(ctx), self.mode)

    async def get_tools(self, ctx: RunContext[Any]) -> _Tools:
        if (listing := _listing.get()) and listing.toolset is self:
            return listing.offer()
        tools = await self.wrapped.get_tools(ctx)
        direct = {name: tool for name, tool in tools.items() if _stays_direct(tool.tool_def)}
        definitions = [tool.tool_def for name, tool in tools.items() if name not in direct]
        if ctx.root_capability:  # The agent's own filter would otherwise see only `exec`.
            definitions = await ctx.root_capability.prepare_tools(ctx, definitions)
        direct |= {d.name: tools[d.name] for d in definitions if _stays_direct(d)}
        nested = {d.name: d for d in definitions if d.name not in direct}
        step = _Step(self, {name: tools[name] for name in nested}, nested)
        # No direct call may overlap a sequential tool, or be in flight while calls are counted.
        is_counted = ctx.usage_limits is not None and ctx.usage_limits.tool_calls_limit is not None
        ours: _Tools = {
            spec.name: _CellTool(
                toolset=self,
                tool_def=ToolDefinition(
                    name=spec.name,
                    description=spec.description,
                    parameters_json_schema=spec.parameters,
                    sequential=is_counted or any(d.sequential for d in nested.values()),
                ),
                max_retries=3,
                args_validator=_Marked(_UNCHECKED, step),
                step=step,
            )
            for spec in specs_of(self.mode._catalog_of(nested))
        }
        if clash := sorted(ours.keys() & direct.keys()):
            raise ValueError(f"A tool is named {clash[0]!r}. Set exec_name or wait_name.")
        return ours | direct

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not (isinstance(tool, _CellTool) and tool.step.toolset.mode is self.mode):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        if nested := tool.step.tools.get(name):  # It came by the route of `exec`: see `_Step.run`.
            nested = replace(nested, tool_def=tool.tool_def)
            return await self.wrapped.call_tool(name, tool_args, ctx, nested)
        manager = ctx.tool_manager or ToolManager(self, ctx.root_capability, ctx)
        return await self.mode._on_call(name, tool_args, ctx, await tool.step.run(ctx, manager))


@dataclass(eq=False)
class _Step:
    """The nested tools at one step of a run, with the definitions that the agent prepared."""

    toolset: _Toolset
    tools: _Tools
    definitions: dict[str, ToolDefinition]

    async def run(self, ctx: RunContext[Any], manager: ToolManager[Any]) -> Run:
        """List the agent's tools again with the nested ones in place of `exec`.

        That shows what each wrapping toolset makes of them, and gives tools that route through it.
        """
        direct = manager.tools or {}
        listing = _Listing(
            self.toolset, {n: t for n, t in self.tools.items() if n not in direct}, self
        )
        token = _listing.set(listing)
        try:
            listed = await manager.toolset.get_tools(manager.ctx or ctx)
        finally:
            _listing.reset(token)
        if not listing.was_offered:
            raise exceptions.UserError(
                "A toolset around CodeMode's keeps its list of tools, so its rules cannot be "
                "applied in cells. Wrap the toolset that you give CodeMode instead."
            )
        tools = {
            # Whatever deferred these tools deferred `exec` too, and that has been loaded.
            mark.name: replace(tool, tool_def=replace(tool.tool_def, defer_loading=False))
            for tool in listed.values()
            if isinstance(mark := tool.args_validator, _Marked) and mark.step is self and mark.name
        }
        # A tool that shares its name with a direct one cannot be listed beside it.
        for name in self.tools.keys() & direct.keys():
            route = next(t for t in direct.values() if getattr(t.args_validator, "step", 0) is self)
            own = self.tools[name]
            tools[name] = replace(
                route,
                tool_def=self.definitions[name],
                max_retries=own.max_retries,
                args_validator=own.args_validator,
                args_validator_func=own.args_validator_func,
            )
        tools = {name: tools[name] for name in self.tools if name in tools}
        catalog = self.toolset.mode._catalog_of({n: tool.tool_def for n, tool in tools.items()})
        return Run(catalog, _Caller(ctx, manager, tools, self.toolset.allowance), ctx)


@dataclass
class _Listing:
    toolset: _Toolset
    tools: _Tools
    step: _Step
    was_offered: bool = False

    def offer(self) -> _Tools:
        self.was_offered = True
        return {
            name: replace(tool, args_validator=_Marked(tool.args_validator, self.step, name))
            for name, tool in self.tools.items()
        }


_listing = ContextVar[_Listing | None]("codemode_listing", default=None)


@dataclass(kw_only=True)
class _CellTool(ToolsetTool[Any]):
    """`exec` or `wait`."""

    step: _Step


@dataclass
class _Marked:
    """A tool's validator. Toolsets copy and rename tools but keep this, so it identifies one."""

    validator: Any
    step: _Step
    name: str | None = None

    def validate_json(self, *arguments: Any, **options: Any) -> Any:
        return self.validator.validate_json(*arguments, **options)

    def validate_python(self, *arguments: Any, **options: Any) -> Any:
        return self.validator.validate_python(*arguments, **options)


class _Caller:
    """Makes one cell's calls, as the agent would make those of one response."""

    def __init__(
        self, ctx: RunContext[Any], manager: ToolManager[Any], tools: _Tools, allowance: _Allowance
    ) -> None:
        self._ctx, self._tools, self._allowance = ctx, tools, allowance
        self._manager = replace(
            manager, ctx=ctx, tools={t.tool_def.name: t for t in tools.values()}
        )
        self._is_sequential = manager.get_parallel_execution_mode() == "sequential" or (
            (ctx.model_settings or {}).get("parallel_tool_calls") is False
        )
        parts = ctx.messages[-1].parts if ctx.messages else ()
        ids = [part.tool_call_id for part in parts if isinstance(part, ToolCallPart)]
        self._later_calls = ids[::-1].index(ctx.tool_call_id) if ctx.tool_call_id in ids else 0
        self._repeats = Counter[tuple[str, str]]()

    async def __call__(self, name: str, input: Any, call_id: str, is_approved: bool) -> Any:
        ctx, listed_name = self._ctx, self._tools[name].tool_def.name
        plain = values.to_plain(input)
        # As text, which is how a model sends it: a strict model takes a date only from JSON.
        # Bytes have no such form, so arguments that hold any stay as they are.
        text = json.dumps(data := values.to_json_data(plain))
        call = ToolCallPart(listed_name, text if data == plain else plain, call_id)
        # The same call again after a `ModelRetry` is a retry, as in the model's next response.
        retries = ctx.retries.get(listed_name, 0) + self._repeats[name, text]
        manager = replace(
            self._manager, ctx=replace(ctx, retries=ctx.retries | {listed_name: retries})
        )
        await anyio.lowlevel.checkpoint()  # So that calls made together are not each other's retry.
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
                self._repeats[name, text] = retries - ctx.retries.get(listed_name, 0) + 1
            raise ToolError(str(error.__cause__ or error)) from error
        del self._repeats[name, text]
        if isinstance(output, ToolDenied):
            raise ToolError(output.message)
        if isinstance(output, ToolReturn):
            extra = [output.content] if isinstance(output.content, str) else output.content
            output = [output.return_value, *extra] if extra else output.return_value
        return _for_cell(output)


def _with_agents_timeout(ctx: RunContext[Any], tools: list[ToolDefinition]) -> list[ToolDefinition]:
    """`Agent(tool_timeout=)` covers the agent's list of tools, which our list stands in for."""
    own = ctx.agent.toolsets[0] if ctx.agent else None
    timeout = own.timeout if isinstance(own, FunctionToolset) else None
    return [tool if tool.timeout else replace(tool, timeout=timeout) for tool in tools]


def _stays_direct(definition: ToolDefinition) -> bool:
    return definition.kind not in ("function", "unapproved") or definition.defer_loading


def _for_cell(output: Any) -> Any:
    if isinstance(output, BinaryContent) and output.is_image:
        return {"image_url": output.data_uri}
    return list(map(_for_cell, output)) if isinstance(output, list) else output


def _for_model(block: Block) -> str | BinaryContent:
    if isinstance(block, TextBlock):
        return block.text
    return BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)
