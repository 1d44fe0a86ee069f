"""Ends a run of the OpenAI Agents SDK with a cell's final answer.

Only the agent's `tool_use_behavior` can end a run, so the first such answer wraps that.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import agents
from agents.run_internal.turn_resolution import check_for_final_output_from_tools
from pydantic import TypeAdapter

from codemode import Block, TextBlock
from codemode.integrations._nesting import Final


class _FinalReport(str):
    """What the history keeps of the call."""

    output: Any


@dataclass(frozen=True)
class _StopAtFinal:
    own: Any
    """The agent's own behaviour, which decides every other step."""

    async def __call__(
        self, ctx: agents.RunContextWrapper[Any], results: list[agents.FunctionToolResult]
    ) -> agents.ToolsToFinalOutputResult:
        for result in results:
            if isinstance(result.output, _FinalReport):
                return agents.ToolsToFinalOutputResult(True, result.output.output)
        return await judged(self.own, ctx, results)


async def judged(
    behavior: Any, ctx: agents.RunContextWrapper[Any], results: list[agents.FunctionToolResult]
) -> agents.ToolsToFinalOutputResult:
    plain = agents.Agent[Any]("", tool_use_behavior=behavior)
    return await check_for_final_output_from_tools(plain, results, ctx)


def ending(agent: agents.Agent[Any], content: Iterable[Block], final: Final) -> str:
    """Give the call's output. It ends the run if the answer fits the agent's `output_type`."""
    text = "\n".join(block.text for block in content if isinstance(block, TextBlock))
    report = _FinalReport(text)
    try:
        report.output = final.value if final.is_output else _as_output(agent.output_type, final)
    except (ValueError, agents.ModelBehaviorError) as error:
        return f"{text}\nThe answer was not accepted. Give the output yourself. {error!s:.500}"
    if not isinstance(agent.tool_use_behavior, _StopAtFinal):
        agent.tool_use_behavior = _StopAtFinal(agent.tool_use_behavior)
    return report


def _as_output(kind: Any, final: Final) -> Any:
    kind = kind.output_type if isinstance(kind, agents.AgentOutputSchema) else kind
    if kind is None or kind is str:
        return final.text
    if isinstance(kind, agents.AgentOutputSchemaBase):
        return kind.validate_json(final.text)
    return TypeAdapter(kind).validate_python(final.value)


def behavior_of(agent: object) -> Any:
    """The `tool_use_behavior` that the agent was given."""
    behavior = getattr(agent, "tool_use_behavior", None)
    return behavior.own if isinstance(behavior, _StopAtFinal) else behavior
