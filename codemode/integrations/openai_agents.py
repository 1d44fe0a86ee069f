"""`exec` for the OpenAI Agents SDK."""

import inspect
import json
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import Any, Unpack

from codemode._util.extras import needs_extra
from codemode.cells.result import Block, ImageBlock, TextBlock
from codemode.formats.neutral import function_call, only_text
from codemode.integrations._adapter import Adapter, Identity, Options
from codemode.integrations._nesting import Nested, cannot_nest, specs_of
from codemode.integrations._run import Halt, NeedsApproval, Run
from codemode.tools import values
from codemode.tools.tool import ToolError

with needs_extra("openai-agents"):
    import agents
    from agents.tool import _invoke_function_tool_with_metadata
    from agents.tool_context import ToolContext
    from agents.util._approvals import evaluate_function_tool_approval

__all__ = ["CodeMode"]


class CodeMode(Adapter):
    """Turns function tools into `exec` and `wait`: give `.tools` to the agent.

    Args:
        conversation: Gives the conversation's id from the run's context wrapper. Without it,
            each run is a conversation of its own.
    """

    def __init__(
        self,
        tools: Iterable[agents.Tool],
        *,
        conversation: Callable[[ToolContext[Any]], Hashable] | None = None,
        **options: Unpack[Options],
    ) -> None:
        nested = [_nestable(tool) for tool in tools if getattr(tool, "is_enabled", True)]
        self._nested = {tool.qualified_name: tool for tool in nested}
        # The SDK has no id for a run, but each run has one `Usage`.
        self._conversation = conversation or (lambda ctx: Identity(ctx.usage))
        super().__init__(**options)
        self._catalog = self._host.catalogs.of(map(_describe, nested))
        self.tools: list[agents.Tool] = [
            agents.FunctionTool(
                spec.name,
                spec.description,
                spec.parameters,
                partial(self._answer, spec.name),
                strict_json_schema=False,
            )
            for spec in specs_of(self._catalog)
        ]

    async def _answer(self, name: str, ctx: ToolContext[Any], arguments: str) -> Any:
        call = function_call(None, ctx.tool_call_id, name, arguments)
        run = Run(self._catalog, partial(self._invoke, ctx), ctx)
        answer = await self._host.answer(self._conversation(ctx), call, run)
        text = only_text(answer.content)
        return list(map(_for_model, answer.content)) if text is None else text

    async def _invoke(
        self, run: ToolContext[Any], name: str, input: Any, call_id: str, is_approved: bool
    ) -> Any:
        tool, input = self._nested[name], values.to_json_data(values.to_plain(input))
        arguments = json.dumps(_defaults(tool) | input if tool.needs_approval else input)
        ctx = ToolContext.from_agent_context(
            run,
            call_id,
            tool_name=tool.name,
            tool_arguments=arguments,
            tool_namespace=tool._tool_namespace,
        )
        agent: Any = run.agent
        if not await _is_enabled(tool, ctx, agent):
            raise ToolError(f"{name} is not enabled in this run.")
        if not is_approved:
            await _check_approval(tool, ctx)
        for before in tool.tool_input_guardrails or ():
            verdict = await before.run(agents.ToolInputGuardrailData(ctx, agent))
            _obey(verdict, agents.ToolInputGuardrailTripwireTriggered, before)
        # The public `invoke_function_tool` does not tell an error's text from a result.
        result = await _invoke_function_tool_with_metadata(
            function_tool=tool, context=ctx, arguments=arguments
        )
        output = result.output
        for after in tool.tool_output_guardrails or ():
            verdict = await after.run(agents.ToolOutputGuardrailData(ctx, agent, output))
            _obey(verdict, agents.ToolOutputGuardrailTripwireTriggered, after)
        if result.is_sdk_generated_error:
            raise ToolError(output)
        return list(map(_for_cell, output)) if isinstance(output, list) else _for_cell(output)


def _nestable(tool: agents.Tool) -> agents.FunctionTool:
    if not isinstance(tool, agents.FunctionTool):
        raise cannot_nest(getattr(tool, "name", repr(tool)), "it is not a FunctionTool")
    if tool._is_agent_tool:
        raise cannot_nest(tool.name, "it is an agent, whose requests for approval would be lost")
    if tool.allowed_callers and "programmatic" not in tool.allowed_callers:
        raise cannot_nest(tool.name, "its allowed_callers leave out 'programmatic'")
    return tool


async def _check_approval(tool: agents.FunctionTool, ctx: ToolContext[Any]) -> None:
    # The SDK's own check, which also asks when parsing would change what the rule has seen.
    check = await evaluate_function_tool_approval(tool, ctx, ctx.tool_arguments, ctx.tool_call_id)
    if check.outcome != "invoke":
        raise NeedsApproval(tool.name)
    ctx._function_tool_arguments = check.prepared


def _defaults(tool: agents.FunctionTool) -> dict[str, Any]:
    """What a model would have had to send, and so what a rule for approval expects to see."""
    fields = tool.params_json_schema.get("properties", {}) if tool.strict_json_schema else {}
    return {name: field.get("default") for name, field in fields.items() if _may_omit(field)}


async def _is_enabled(tool: agents.FunctionTool, ctx: ToolContext[Any], agent: Any) -> bool:
    value = tool.is_enabled(ctx, agent) if callable(tool.is_enabled) else tool.is_enabled
    return bool(await value if inspect.isawaitable(value) else value)


def _obey(
    verdict: agents.ToolGuardrailFunctionOutput, tripwire: Callable[..., Exception], guardrail: Any
) -> None:
    if verdict.behavior["type"] == "reject_content":
        raise ToolError(verdict.behavior["message"])
    if verdict.behavior["type"] != "allow":
        raise Halt(tripwire(guardrail, verdict))


def _describe(tool: agents.FunctionTool) -> Nested:
    schema = tool.params_json_schema
    if tool.strict_json_schema:  # It lists every field as required, which no cell expects.
        required = [name for name, f in schema.get("properties", {}).items() if not _may_omit(f)]
        schema = schema | {"required": required}
    return Nested(tool.qualified_name, tool.description, schema, tool.output_json_schema)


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
