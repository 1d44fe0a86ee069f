"""`exec` for the OpenAI Agents SDK.

The SDK has no public way to run one tool under its rules, so this follows its tool executor step
by step. It needs a few private names, for which the extra is capped at one minor version.
"""

import asyncio
import copy
import inspect
import json
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import AsyncExitStack
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, Unpack
from weakref import WeakValueDictionary

from pydantic import TypeAdapter

from codemode import Block, ImageBlock, Middleware, TextBlock, Tool, ToolError
from codemode import ToolContext as OurContext
from codemode._core.catalog.catalog import Catalog
from codemode._core.formats.neutral import function_call, get, only_text
from codemode._core.formats.offer import offer
from codemode._core.tools import values
from codemode._core.util.extras import needs_extra
from codemode.integrations._adapter import Adapter, Options, Resume, T
from codemode.integrations._conversations import Identity, Unnamed, has_earlier_turns, named_in
from codemode.integrations._nesting import (
    Final,
    NeedsApproval,
    Nested,
    Run,
    calling,
    cannot_nest,
    end_run,
    refuse_if_stopped,
)
from codemode.integrations._types import typed_result

with needs_extra("openai-agents"):
    import agents
    from agents.function_schema import function_schema
    from agents.tool import _invoke_function_tool_with_metadata
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval
    from openai.types.responses import ResponseFunctionToolCall

    from codemode.integrations._openai_final import behavior_of, ending, judged

__all__ = ["CodeMode"]


class CodeMode(Adapter):
    """Turns function tools into `exec` and `wait`: give `.tools` to the agent.

    Args:
        conversation: Gives the conversation's id from the run's context wrapper. Without it,
            a run goes on with the conversation that its history or `conversation_id` belongs to.
        hooks: `RunHooks` that see each call of a cell, beside the runner's. `resume` has no runner.
        **options: Those of `Runtime`, such as `storage` and `approver`; a session's `on_event`,
            `events` and `keep_variables`; and `max_conversations`, the most to remember (1,000).
    """

    _tripwires = (
        agents.ToolInputGuardrailTripwireTriggered,
        agents.ToolOutputGuardrailTripwireTriggered,
    )

    def __init__(
        self,
        tools: Iterable[agents.Tool | Tool],
        *,
        conversation: Callable[[ToolContext[Any]], Hashable] | None = None,
        hooks: agents.RunHooks[Any] | None = None,
        middleware: Iterable[Middleware] = (),
        **options: Unpack[Options],
    ) -> None:
        super().__init__(tools := list(tools), middleware, **options)
        theirs = [t for t in tools if not isinstance(t, Tool) and getattr(t, "is_enabled", True)]
        direct = [tool for tool in theirs if _is_for_model_alone(tool)]
        nested = [_NestedTool(tool) for tool in theirs if not _is_for_model_alone(tool)]
        self._nested = {each.tool.qualified_name: each for each in nested}
        self._catalog_for = lru_cache(32)(self._build_catalog)
        self._catalog = self._catalog_for(())
        self._conversation = conversation
        self._slots = WeakValueDictionary[Identity, asyncio.Semaphore]()
        self._hooks = hooks
        self.tools: list[agents.Tool] = [
            agents.FunctionTool(
                spec.name,
                spec.description,
                spec.parameters,
                partial(self._on_invoke, spec.name),
                strict_json_schema=False,
            )
            for spec in offer(self._catalog, (), freeform=False)
        ]
        self.tools += direct

    def _build_catalog(self, stop_at: tuple[str, ...]) -> Catalog:
        return self._catalog_with(
            each.for_cells(final=name in stop_at or each.tool.name in stop_at)
            for name, each in self._nested.items()
        )

    def _describe_again(self) -> None:
        assert isinstance(self.tools[0], agents.FunctionTool)
        self.tools[0].description = self._catalog.description.text

    async def _on_invoke(self, name: str, ctx: ToolContext[Any], arguments: str) -> Any:
        call = function_call(None, ctx.tool_call_id, name, arguments)
        key, run = (self._conversation or self._conversation_of)(ctx), self._run(ctx)
        if isinstance(key, Unnamed):
            run.hides_past = partial(_hides_past, ctx, self._catalog.layout.reserved_names)
        answer = await self._answer(key, call, run)
        if run.final and isinstance(ctx.agent, agents.Agent):
            return ending(ctx.agent, answer.content, run.final)
        text = only_text(answer.content)
        return list(map(_for_model, answer.content)) if text is None else text

    def _conversation_of(self, ctx: ToolContext[Any]) -> Hashable:
        def choose() -> Hashable:
            runner, names = _runner_of(ctx), self._catalog.layout.reserved_names
            if on_server := runner.get("conversation_id"):
                return str(on_server)
            # A run that goes on from a `RunState` has earlier items that are not in its input.
            earlier = runner.get("pre_step_items") or runner.get("original_pre_step_items") or ()
            items = [*ctx.turn_input, *(item.raw_item for item in earlier)]
            outputs = [get(item, "output") for item in _outputs_of(names, items)]
            return named_in(outputs) or Unnamed()

        # The SDK has no id for a run, but each run has one `Usage`.
        return self._ids.for_run(ctx.usage, choose)

    async def _within_run(
        self, agent: Any, context: Any, key: Hashable, resume: Resume[T], *, run_config: Any = None
    ) -> T:
        config = agents.RunConfig() if run_config is None else run_config
        name = self._catalog.layout.exec_name
        ctx = ToolContext(
            context, agents.Usage(), name, "resume", "{}", agent=agent, run_config=config
        )
        return await resume(self._run(ctx))

    def _run(self, ctx: ToolContext[Any]) -> Run:
        behavior = behavior_of(ctx.agent)
        catalog = self._catalog_for(tuple(get(behavior, "stop_at_tool_names") or ()))
        runners = getattr(calling("_FunctionToolBatchExecutor"), "hooks", None)
        hooks = [runners, None if self._hooks is runners else self._hooks]
        invoke = partial(self._invoke, ctx, self._slots_for(ctx), hooks)
        return Run(catalog, invoke, ctx, may_yield=not callable(behavior))

    def _slots_for(self, ctx: ToolContext[Any]) -> list[asyncio.Semaphore]:
        """What each call of a new cell must hold, to keep to the run's limit on concurrency."""
        config, agent = ctx.run_config or agents.RunConfig(), ctx.agent
        limit = config.tool_execution and config.tool_execution.max_function_tool_concurrency
        settings = getattr(agent, "model_settings", agents.ModelSettings())
        if settings.resolve(config.model_settings).parallel_tool_calls is False:
            limit = 1
        if not limit:
            return []
        shared = self._slots.setdefault(Identity(ctx.usage), asyncio.Semaphore(limit))
        # Direct tools may hold the run's other slots, so then a cell has only that of its `exec`.
        has_others = agent and (agent.mcp_servers or any(t not in self.tools for t in agent.tools))
        return [asyncio.Semaphore(1), shared] if has_others else [shared]

    async def _invoke(
        self,
        run: ToolContext[Any],
        slots: list[asyncio.Semaphore],
        hooks: list[Any],
        name: str,
        input: Any,
        call_id: str,
        is_approved: bool,
    ) -> Any:
        async with AsyncExitStack() as held:
            for slot in slots:
                await held.enter_async_context(slot)
            refuse_if_stopped()
            try:
                return await self._nested[name].call(run, input, call_id, is_approved, *hooks)
            except (ToolError, agents.AgentsException):
                raise
            except Exception as error:
                raise agents.UserError(f"Error running tool {name}: {error}") from error


class _NestedTool:
    """One of the SDK's tools, called with the checks that the runner would make."""

    def __init__(self, tool: agents.Tool) -> None:
        if not isinstance(tool, agents.FunctionTool):
            raise cannot_nest(getattr(tool, "name", repr(tool)), "it is not a FunctionTool")
        if tool._is_agent_tool:
            raise cannot_nest(
                tool.name, "it is an agent, whose requests for approval would be lost"
            )
        self.tool = tool
        self._function = getattr(tool, "__wrapped__", None)
        self._signature = typed_result(self._function, unless=("ToolOutput",))

    def for_cells(self, *, final: bool = False) -> Nested:
        tool, schema = self.tool, self.tool.params_json_schema
        if tool.strict_json_schema:  # It lists every field as required, which no cell expects.
            fields = schema.get("properties", {})
            schema = schema | {"required": [name for name in fields if not _may_omit(fields[name])]}
        result = tool.output_json_schema or (self._signature.output if self._signature else None)
        return Nested(
            tool.qualified_name, tool.description, schema, result, types=self._types, final=final
        )

    def _types(self) -> TypeAdapter[Any]:
        if self._function is None:
            raise TypeError("It has only a JSON Schema.")
        read = function_schema(
            self._function,
            name_override=self.tool.name,
            use_docstring_info=False,
            strict_json_schema=False,
        )
        return TypeAdapter(read.params_pydantic_model)

    async def call(
        self, run: ToolContext[Any], input: Any, call_id: str, is_approved: bool, *hooks: Any
    ) -> Any:
        tool, (ctx, call) = self.tool, self._context(run, input, call_id)
        if not await _result_of(tool.is_enabled, ctx, ctx.agent):
            raise ToolError(f"{tool.qualified_name} is not enabled in this run.")
        await self._check_approval(ctx, call, is_approved)
        is_traced = agents.get_current_trace() is not None
        with agents.function_span(tool.qualified_name, disabled=not is_traced) as span:
            output = await self._run(ctx, [*hooks, getattr(ctx.agent, "hooks", None)])
            if ctx.run_config and ctx.run_config.trace_include_sensitive_data:
                span.span_data.input, span.span_data.output = call.arguments, output
        if self._signature:
            output = self._signature.as_declared(output)
        return list(map(_for_cell, output)) if isinstance(output, list) else _for_cell(output)

    async def needs_approval(self, run: ToolContext[Any], input: Any, call_id: str) -> bool:
        ctx, call = self._context(run, input, call_id)
        check = await evaluate_function_tool_approval(self.tool, ctx, call.arguments, call_id)
        return check.outcome != "invoke"

    def _context(
        self, run: ToolContext[Any], input: Any, call_id: str
    ) -> tuple[ToolContext[Any], ResponseFunctionToolCall]:
        tool, input = self.tool, values.to_json_data(values.to_plain(input))
        call = ResponseFunctionToolCall(
            type="function_call",
            call_id=call_id,
            name=tool.name,
            namespace=tool._tool_namespace,
            arguments=json.dumps(_defaults(tool) | input if tool.needs_approval else input),
        )
        return ToolContext.from_agent_context(run, call_id, call), call

    async def _check_approval(
        self, ctx: ToolContext[Any], call: ResponseFunctionToolCall, is_approved: bool
    ) -> None:
        agent: Any = ctx.agent
        item = agents.ToolApprovalItem(agent, call) if agent else None
        standing = ctx.get_approval_status(
            call.name, call.call_id, tool_namespace=call.namespace, current_invocation=item
        )
        if standing is False:
            raise ToolError(f"{ctx.qualified_tool_name} was rejected for the rest of this run.")
        if standing or is_approved:
            return
        # The SDK's own check, which also asks when parsing would change what the rule has seen.
        check = await evaluate_function_tool_approval(self.tool, ctx, call.arguments, call.call_id)
        if check.outcome != "invoke":
            execution = ctx.run_config and ctx.run_config.tool_execution
            if execution and execution.pre_approval_tool_input_guardrails:
                await self._guard_input(ctx)
            raise NeedsApproval(call.name)
        ctx._function_tool_arguments = check.prepared

    async def _guard_input(self, ctx: ToolContext[Any]) -> None:
        agent: Any = ctx.agent
        for guardrail in self.tool.tool_input_guardrails or ():
            verdict = await guardrail.run(agents.ToolInputGuardrailData(ctx, agent))
            if (rejection := _rejection(verdict, guardrail)) is not None:
                raise ToolError(rejection)

    async def _run(self, ctx: ToolContext[Any], hooks: list[Any]) -> Any:
        agent: Any = ctx.agent
        await self._guard_input(ctx)
        for each in filter(None, hooks):
            await each.on_tool_start(ctx, agent, self.tool)
        # The public `invoke_function_tool` does not tell an error's text from a result.
        tool, formatted = _noting_failures(self.tool)
        result = await _invoke_function_tool_with_metadata(
            function_tool=tool, context=ctx, arguments=ctx.tool_arguments
        )
        output, has_failed = result.output, result.is_sdk_generated_error or bool(formatted)
        for guardrail in self.tool.tool_output_guardrails or ():
            verdict = await guardrail.run(agents.ToolOutputGuardrailData(ctx, agent, output))
            if (rejection := _rejection(verdict, guardrail)) is not None:
                output, has_failed = rejection, True
                break
        for each in filter(None, hooks):
            await each.on_tool_end(ctx, agent, self.tool, output)
        if callable(behavior := behavior_of(agent)) and ctx.tool_call:
            raw = agents.ItemHelpers.tool_call_output_item(ctx.tool_call, output)
            item = agents.ToolCallOutputItem(agent, raw, output)
            ruling = await judged(behavior, ctx, [agents.FunctionToolResult(tool, output, item)])
            if ruling.is_final_output:
                end_run(Final(tool.name, ruling.final_output, is_output=True))
        if has_failed:
            raise ToolError(output)
        return output


def _is_for_model_alone(tool: agents.Tool) -> bool:
    return "programmatic" not in (getattr(tool, "allowed_callers", None) or ["programmatic"])


def _runner_of(ctx: ToolContext[Any]) -> dict[str, Any]:
    """Give the variables of the runner that waits for this call, in a task of its own.

    Nothing else tells a tool that the run's history is on the server, or has been trimmed.
    """
    variables: dict[str, Any] = {}
    for task in asyncio.all_tasks():
        waiting: Any = task.get_coro()
        while frame := getattr(waiting, "cr_frame", None):
            is_runner = frame.f_globals.get("__name__", "").startswith("agents.run")
            if is_runner and get(frame.f_locals.get("context_wrapper"), "usage") is ctx.usage:
                variables |= {k: v for k, v in frame.f_locals.items() if v is not None}
            waiting = waiting.cr_await
    return variables


def _hides_past(ctx: ToolContext[Any], names: Container[str]) -> bool:
    """Whether the run has earlier turns of which its input may lack some outputs."""
    runner, items = _runner_of(ctx), ctx.turn_input
    settings = getattr(ctx.run_config, "session_settings", None)
    settings = settings or getattr(runner.get("session"), "session_settings", None)
    if runner.get("previous_response_id") or len(items) > (get(settings, "limit") or len(items)):
        return True
    first = next(_outputs_of(names, items), None)
    opening = takewhile(lambda item: item is not first, items)
    # A compaction stands for what the user has said.
    roles = ("user" if get(i, "type") == "compaction" else get(i, "role") for i in opening)
    return has_earlier_turns(filter(None, roles))


def _outputs_of(names: Container[str], items: list[Any]) -> Iterator[Any]:
    called = {}  # Ids may repeat, so an output belongs to the last call that had its id.
    for item in items:
        if get(item, "type") == "function_call":
            called[get(item, "call_id")] = get(item, "name")
        elif called.get(get(item, "call_id")) in names:
            yield item


def _noting_failures(tool: agents.FunctionTool) -> tuple[agents.FunctionTool, list[Exception]]:
    """The tool, and a list that gets any error which its own error functions turn into text."""
    errors: list[Exception] = []

    def noting(format: Callable[..., Any], ctx: Any, error: Exception) -> Any:
        errors.append(error)
        return format(ctx, error)

    for name in ("_failure_error_function", "timeout_error_function"):
        if format := getattr(tool, name):
            setattr(tool := copy.copy(tool), name, partial(noting, format))
    return tool, errors


def _rejection(verdict: agents.ToolGuardrailFunctionOutput, guardrail: Any) -> str | None:
    """A guardrail's message, if it rejects. A tripwire is raised."""
    if verdict.behavior["type"] == "allow":
        return None
    if verdict.behavior["type"] == "reject_content":
        return verdict.behavior["message"]
    if isinstance(guardrail, agents.ToolInputGuardrail):
        raise agents.ToolInputGuardrailTripwireTriggered(guardrail, verdict)
    raise agents.ToolOutputGuardrailTripwireTriggered(guardrail, verdict)


async def _result_of(setting: Any, *arguments: Any) -> Any:
    value = setting(*arguments) if callable(setting) else setting
    return await value if inspect.isawaitable(value) else value


def _defaults(tool: agents.FunctionTool) -> dict[str, Any]:
    """What a model would have had to send, and so what a rule for approval expects to see."""
    fields = tool.params_json_schema.get("properties", {}) if tool.strict_json_schema else {}
    return {name: field.get("default") for name, field in fields.items() if _may_omit(field)}


def _may_omit(field: Any) -> bool:
    return isinstance(field, dict) and (
        "default" in field or {"type": "null"} in field.get("anyOf", ())
    )


def _for_cell(output: Any) -> Any:
    if isinstance(output, agents.ToolOutputImage) and output.image_url:
        return {"image_url": output.image_url}
    return output.text if isinstance(output, agents.ToolOutputText) else output


def _for_model(block: Block) -> agents.ToolOutputText | agents.ToolOutputImage:
    if isinstance(block, TextBlock):
        return agents.ToolOutputText(text=block.text)
    assert isinstance(block, ImageBlock)
    detail: Any = "high" if block.detail == "original" else block.detail
    return agents.ToolOutputImage(image_url=block.url, detail=detail)


def _standalone(given: agents.FunctionTool) -> list[Tool]:
    """A tool with no agent around it. `ctx.deps` is its context."""
    tool = copy.copy(given)
    tool._use_default_failure_error_function = False  # It would hide a crash from the test.
    nested, agent = _NestedTool(tool), agents.Agent("test")

    def run_of(ctx: OurContext) -> ToolContext[Any]:
        return ToolContext(ctx.deps, agents.Usage(), tool.name, ctx.call_id, "{}", agent=agent)

    async def handle(arguments: Any, ctx: OurContext) -> Any:
        try:
            return await nested.call(run_of(ctx), arguments, ctx.call_id, True)
        except (agents.ModelBehaviorError, *CodeMode._tripwires) as error:
            raise ToolError(str(error), fatal=isinstance(error, CodeMode._tripwires)) from error

    def rule(arguments: Any, ctx: OurContext) -> Any:
        return nested.needs_approval(run_of(ctx), arguments, ctx.call_id)

    return [nested.for_cells().alone(handle, rule if tool.needs_approval else False)]
