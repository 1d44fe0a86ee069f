"""A tool with which a cell asks a model about data that the agent's own model never reads."""

import json
import re
from functools import lru_cache
from typing import Any

from codemode import Tool, ToolContext, ToolError
from codemode._core.schema.compiling import compile_schema
from codemode._core.schema.validation import Validation
from codemode._core.tools import values
from codemode._core.util.tasks import log
from codemode.agent.events import ignore
from codemode.agent.model import Model, ModelError, Request, is_call, message, parts_of, said_in

_MAX_SCHEMA_LENGTH = 100_000
_FENCED = re.compile(r"\s*```(?:json)?\s*?\n(.*)```\s*", re.DOTALL | re.IGNORECASE)
_AS_JSON = "Answer with one JSON value that fits this JSON Schema, and with nothing else.\n"
_DESCRIPTION = (
    "Ask a language model that sees only `prompt`. Gives its text or, with a JSON Schema, a value "
    "that fits. Use Promise.all for many. At most {:,} calls in a cell."
)
_INPUT = {
    "type": "object",
    "properties": {"prompt": {"type": "string", "minLength": 1}, "schema": {"type": "object"}},
    "required": ["prompt"],
    "additionalProperties": False,
}


def model_tool(model: Model, *, name: str = "ask_model", max_calls: int = 100) -> Tool:
    """Make a tool that takes `{prompt, schema?}` and gives text, or JSON that fits the schema.

    Each call is one request, with no tools and no history. A call fails if its answer is cut off
    or does not fit. A resume repeats only requests that a crash left unanswered. The tool is not
    `read_only`, since it spends money and sends data out, so a plan never runs it.

    Args:
        max_calls: The most in one cell. Later ones fail, and make no request.
    """
    if not hasattr(model, "respond"):
        raise TypeError(f"model is a Model, such as ResponsesModel(name), not {model!r}.")
    if type(max_calls) is not int or max_calls < 1:
        raise ValueError(f"max_calls is 1 or more, not {max_calls!r}.")

    async def ask(arguments: dict[str, Any], ctx: ToolContext) -> Any:
        if ctx._ordinal > max_calls:  # The cell's own count, which holds over resumes and workers.
            raise ToolError(
                f"A cell may call {name} {max_calls:,} times, so this was not asked. "
                "Put several items in one prompt."
            )
        if "schema" not in arguments:
            return await _answer(model, "", arguments["prompt"])
        schema = json.dumps(values.to_json_data(arguments["schema"]), ensure_ascii=False)
        checker = _checker(schema)  # Before the request is paid for.
        text = await _answer(model, _AS_JSON + schema, arguments["prompt"])
        try:
            return await Validation().validated(checker, _parsed(text))
        except (ValueError, RecursionError, ToolError) as error:
            raise ToolError(f"The answer does not fit the schema: {error}", text) from error

    description = _DESCRIPTION.format(max_calls)
    made = Tool(name, description, _INPUT, ask, idempotent=True, concurrency="parallel")
    made._only_asks = True  # A prompt may quote a mask, since nothing is written over.
    return made


@lru_cache(32)
def _checker(schema: str) -> Tool:
    """The core validates a tool's arguments, so this makes a tool that takes the answer."""
    if len(schema) > _MAX_SCHEMA_LENGTH:
        raise ToolError(
            f"The schema is over {_MAX_SCHEMA_LENGTH:,} characters. Send a shorter one."
        )
    enforced, _ = compile_schema("the answer", json.loads(schema), is_strict=True)
    return Tool("answer", "", enforced, lambda answer, ctx: answer)


async def _answer(model: Model, instructions: str, prompt: str) -> str:
    instructions, prompt = values.well_formed(instructions), values.well_formed(prompt)
    request = Request(
        instructions=instructions, input=[message("user", prompt)], tools=[], deferred_tools=[]
    )
    try:
        response = await model.respond(request, ignore)
    except ModelError as error:
        log.warning("%s", error)  # A vendor's message may quote an address or part of a key.
        raise ToolError("The request to the model failed. The host's log says why.") from error
    said = [item for item in response.items if item.get("role") == "assistant"]
    if any("refusal" in part for item in said for part in parts_of(item)):
        raise ToolError("The model refused to answer.", said_in(said))
    if response.stop != "done" or not said or any(map(is_call, response.items)):
        raise ToolError("The model gave no whole answer. Ask for less at once.", said_in(said))
    return said_in(said)


def _parsed(text: str) -> Any:
    fenced = _FENCED.fullmatch(text)
    return json.loads(fenced[1] if fenced else text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return fields
