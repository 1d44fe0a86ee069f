"""Calls a tool of the OpenAI Agents SDK from a cell.

The SDK has no public way to run one tool under its rules, so this follows its tool executor step
by step. It needs a few private names, for which the extra is capped at one minor version.
"""

import copy
import inspect
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import agents
from agents.function_schema import function_schema
from agents.tool import _invoke_function_tool_with_metadata
from agents.tool_context import ToolContext
from agents.util._approvals import evaluate_function_tool_approval
from openai.types.responses import ResponseFunctionToolCall
from pydantic import TypeAdapter

from codemode import ToolError
from codemode._core.tools import values
from codemode.integrations._nesting import Final, NeedsApproval, Nested, cannot_nest, end_run
from codemode.integrations._openai_final import behavior_of, judged
from codemode.integrations._types import converted, typed_result


class NestedTool:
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
        return converted(output, _for_cell)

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
