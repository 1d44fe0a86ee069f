"""`exec` for Pydantic AI.

A cell's calls go through the agent's own tool manager and every toolset that wraps ours, as the
model's calls do. So hooks, approval and retries need no copy here.
"""

import base64
import json
import re
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, Unpack

from pydantic_core import SchemaValidator, core_schema

from codemode import Block, Middleware, TextBlock, ToolContext, ToolError
from codemode import Tool as OurTool
from codemode._core.catalog.catalog import Catalog
from codemode._core.formats.neutral import ModelCall, only_text
from codemode._core.formats.offer import offer
from codemode._core.schema.compiling import compile_schema
from codemode._core.tools import values
from codemode._core.util.extras import needs_extra
from codemode.integrations._adapter import Adapter, Options, Resume, T, Verdict
from codemode.integrations._nesting import Final, NeedsApproval, Nested, Run

with needs_extra("pydantic-ai"):
    from pydantic_ai import BinaryContent, RunContext, Tool, exceptions
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models.test import TestModel
    from pydantic_ai.tool_manager import ToolManager
    from pydantic_ai.tools import ToolApproved, ToolDefinition, ToolDenied
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
    from pydantic_ai.usage import RunUsage

    from codemode.integrations._pydantic_ai_calls import (
        Caller,
        Function,
        RunLimits,
        Tools,
        function_of,
    )

__all__ = ["CodeMode"]

_UNCHECKED = SchemaValidator(core_schema.any_schema())  # `CallRouter` words the faults itself.
_UUID_7 = re.compile("[0-9a-f-]{14}7[0-9a-f-]{21}")
_LOADED: dict[str, Any] = {"defer_loading": False, "with_native": None}


class CodeMode(Adapter):
    """Turns a toolset, or a list of tools, into `exec` and `wait`: give `.toolset` to the agent.

    Tools that run elsewhere, or are loaded on demand, stay direct tools of the agent.

    Args:
        conversation: Gives the conversation's id. The default is the run's `conversation_id`.
        **options: Those of `Runtime`, such as `storage` and `approver`; a session's `on_event`,
            `events` and `keep_variables`; and `max_conversations`, the most to remember (1,000).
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
        self._catalog_for = lru_cache(32)(self._build_catalog)
        self.toolset: AbstractToolset[Any] = _Toolset(tools, self)

    def _describe_again(self) -> None:
        """The description is made at each step."""

    def _read_decision(self, decision: Any) -> Verdict:
        match decision:
            case True | False:
                return Verdict(denial=None if decision else "")
            case ToolApproved():
                return Verdict(edit=decision.override_args)
            case ToolDenied():
                return Verdict(denial=decision.message)
        raise ValueError(
            f"A decision is True, False, a ToolApproved or a ToolDenied, not {decision!r:.200}."
        )

    def _catalog_of(self, definitions: dict[str, ToolDefinition], tools: Tools) -> Catalog:
        """Cached by content, since a toolset lists its tools anew at each step."""
        listing = [
            (name, d.description, d.parameters_json_schema, d.return_schema, d.sequential)
            for name, d in definitions.items()
        ]
        functions = tuple(function_of(tools.get(name)) for name in definitions)
        return self._catalog_for(json.dumps(listing, default=str), functions)

    def _build_catalog(self, listing: str, functions: tuple[Function | None, ...]) -> Catalog:
        pairs = zip(json.loads(listing), functions, strict=True)
        return self._catalog_with(_for_cells(function, *each) for each, function in pairs)

    async def _on_call(self, name: str, arguments: Any, ctx: RunContext[Any], run: Run) -> Any:
        key = self._conversation(ctx) if self._conversation else ctx.conversation_id or ctx.run_id
        if not self._conversation:
            run.hides_past = partial(_has_lost_its_id, ctx)
        call = ModelCall(id=ctx.tool_call_id, name=name, input=arguments)
        answer = await self._answer(key, call, run)
        text = only_text(answer.content)
        if run.final and (feedback := await _submit(run.final, ctx)):
            raise exceptions.ToolFailed(f"{text or ''}\nThe answer was not accepted. {feedback}")
        if text is None:  # A failure can carry no images, so its text says it.
            return list(map(_for_model, answer.content))
        if answer.is_error and not run.is_stopped:  # A failure would void a tool's submission.
            raise exceptions.ToolFailed(text)
        return text

    async def _within_run(
        self, agent: Any, context: Any, key: Hashable, resume: Resume[T], **options: Any
    ) -> T:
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
class _Toolset(WrapperToolset[Any]):
    mode: CodeMode
    run_limits: RunLimits = field(default_factory=RunLimits)

    async def for_run(self, ctx: RunContext[Any]) -> AbstractToolset[Any]:
        return _Toolset(await self.wrapped.for_run(ctx), self.mode)

    async def get_tools(self, ctx: RunContext[Any]) -> Tools:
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
        ours: Tools = {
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
            for spec in offer(self.mode._catalog_of(nested, tools), (), freeform=False)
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
        return await tool.step.answer(name, tool_args, ctx, manager)


@dataclass(eq=False)
class _Step:
    """The nested tools at one step of a run, with the definitions that the agent prepared."""

    toolset: _Toolset
    tools: Tools
    definitions: dict[str, ToolDefinition]
    _errors: dict[str | None, Exception] = field(default_factory=dict)

    async def answer(
        self, name: str, arguments: Any, ctx: RunContext[Any], manager: ToolManager[Any]
    ) -> Any:
        """A hook that retries a failed `exec` gets the error again, so that no call is repeated."""
        if ctx.tool_call_id in self._errors:
            raise self._errors[ctx.tool_call_id]
        run = await self.run(ctx, manager)
        try:
            return await self.toolset.mode._on_call(name, arguments, ctx, run)
        except Exception as error:
            if run.has_called:
                self._errors[ctx.tool_call_id] = error
            raise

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
            mark.name: replace(tool, tool_def=replace(tool.tool_def, **_LOADED))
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
        definitions = {name: tool.tool_def for name, tool in tools.items()}
        catalog = self.toolset.mode._catalog_of(definitions, self.tools)
        return Run(catalog, Caller(ctx, manager, tools, self.toolset.run_limits, self.tools), ctx)


@dataclass
class _Listing:
    toolset: _Toolset
    tools: Tools
    step: _Step
    was_offered: bool = False

    def offer(self) -> Tools:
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


def _for_cells(
    function: Function | None,
    name: str,
    description: str | None,
    parameters: Any,
    result: Any,
    is_sequential: bool,
) -> Nested:
    if result and function and (signature := function.result):
        result = signature.output  # Only ours tells a decimal from any other string.
    types = function.types if function else None
    return Nested(name, description or "", parameters, result or None, is_sequential, types=types)


def _has_lost_its_id(ctx: RunContext[Any]) -> bool:
    """Whether the run's id was made up, for a history that the application has rewritten."""
    is_made_up = _UUID_7.fullmatch(ctx.conversation_id or "")
    return bool(is_made_up and ctx.messages[0].conversation_id is None)


async def _submit(final: Final, ctx: RunContext[Any]) -> str | None:
    """Make it the run's output, under the agent's own checks. If that fails, say why."""
    data, fitting, textual = values.to_json_data(final.value), [], []
    for name, output in ctx.output_tools.items():
        schema = output.parameters_json_schema
        is_text = (
            schema.get("properties") == {"response": {"type": "string"}} and "title" not in schema
        )
        key = "response" if is_text else output.outer_typed_dict_key
        validator = compile_schema(name, schema)[1]
        if validator.is_valid(arguments := {key: data} if key else data):
            fitting.append((name, arguments))
        elif is_text:
            textual.append((name, {"response": final.text}))
    if len(choices := fitting or textual) != 1:
        return f"It fits {len(choices)} of the types of output. Give the output yourself."
    try:
        await ctx.submit_output(*choices[0])
    except exceptions.ToolRetryError as error:  # Passed on, it would hide what the cell did.
        return str(error)
    return None


def _with_agents_timeout(ctx: RunContext[Any], tools: list[ToolDefinition]) -> list[ToolDefinition]:
    """`Agent(tool_timeout=)` covers the agent's list of tools, which our list stands in for."""
    own = ctx.agent.toolsets[0] if ctx.agent else None
    timeout = own.timeout if isinstance(own, FunctionToolset) else None
    return [tool if tool.timeout else replace(tool, timeout=timeout) for tool in tools]


def _stays_direct(definition: ToolDefinition) -> bool:
    return definition.kind not in ("function", "unapproved") or definition.defer_loading


def _for_model(block: Block) -> str | BinaryContent:
    if isinstance(block, TextBlock):
        return block.text
    return BinaryContent(base64.b64decode(block.data), media_type=block.mime_type)


def _standalone(given: Any) -> list[OurTool]:
    """A tool or toolset with no agent around it. `ctx.deps` are its `deps`."""
    toolset = given if isinstance(given, FunctionToolset) else FunctionToolset([given])

    async def handle(tool: Tool[Any], arguments: Any, our: ToolContext) -> Any:
        ctx = RunContext(deps=our.deps, model=TestModel(), usage=RunUsage(), max_retries=1)
        manager = await ToolManager(toolset).for_run_step(ctx)
        if not manager.tools or tool.name not in manager.tools:
            raise ToolError(f"{tool.name} is hidden by its `prepare`.")
        call = Caller(ctx, manager, manager.tools, RunLimits(), manager.tools)
        try:
            return await call(tool.name, arguments, our, tool.requires_approval)
        except NeedsApproval as error:
            raise ToolError(f"{tool.name} asks for approval, which takes a CodeMode.") from error

    return [
        _for_cells(
            Function.of(tool.function_schema),
            tool.name,
            tool.description,
            tool.tool_def.parameters_json_schema,
            tool.tool_def.return_schema,
            tool.sequential,
        ).alone(partial(handle, tool), tool.requires_approval)
        for tool in toolset.tools.values()
    ]
