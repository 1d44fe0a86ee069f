"""`update_plan`. It keeps nothing: a host reads each plan from the record of its call."""

from typing import Any

from codemode import Tool, ToolContext
from codemode._core.tools.tool import InvalidArguments

_DESCRIPTION = (
    "Show the user your plan for a task of several steps. Send the whole plan each time, with at "
    "most one step in progress."
)
_STEP = {
    "type": "object",
    "properties": {
        "step": {"type": "string"},
        "status": {"enum": ["pending", "in_progress", "completed"]},
    },
    "required": ["step", "status"],
    "additionalProperties": False,
}
_ARGUMENTS = {
    "type": "object",
    "properties": {
        "explanation": {"type": ["string", "null"]},
        "plan": {"type": "array", "items": _STEP},
    },
    "required": ["plan"],
    "additionalProperties": False,
}
_RESULT = {"type": "object", "additionalProperties": False}


def plan_tool() -> Tool:
    return Tool(
        "update_plan", _DESCRIPTION, _ARGUMENTS, _update, output_schema=_RESULT, read_only=True
    )


async def _update(arguments: dict[str, Any], ctx: ToolContext) -> object:
    steps = {f"plan[{index}]": step for index, step in enumerate(arguments["plan"])}
    for name, step in steps.items():
        if not step["step"].strip():
            raise InvalidArguments(f"{name}.step is blank")
    begun = [name for name, step in steps.items() if step["status"] == "in_progress"]
    if len(begun) > 1:
        raise InvalidArguments(f"at most one step is in_progress, not {begun[0]} and {begun[1]}")
    # The declared result is a script's. A model that calls it directly reads a sentence.
    return "Plan updated" if ctx.cell_id is None else {}
