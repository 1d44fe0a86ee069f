"""Shortens a history, by the vendor's endpoint or the model's own summary."""

from dataclasses import replace

from codemode._core.util.tasks import log
from codemode.agent.events import ignore
from codemode.agent.history import History
from codemode.agent.model import (
    Item,
    Model,
    ModelError,
    Request,
    Response,
    is_call,
    is_load,
    is_output,
    message,
    said_in,
    text_of,
)
from codemode.agent.toolbox import Toolbox

_SUMMARY_PROMPT = (
    "Call no tool now. Summarise this conversation for yourself, since you will go on from the "
    "summary alone. Keep what the user asked for, what has been done and must not be done again, "
    "what remains, and exact facts: names, ids, paths, and the keys of stored values."
)
_SUMMARY_HEADING = (
    "[A summary of the conversation so far, by the assistant. It is not from the user.]"
)


async def compacted(
    model: Model, instructions: str, toolbox: Toolbox, history: History, split: int
) -> Response:
    """Shorten what comes before `split`, and merge all loads into one. Raises `ModelError`."""
    head, tail = history.items[:split], history.items[split:]
    response = await _shortened(model, toolbox.request(instructions, head))
    notes, task = [], f"[The user's last message was:]\n{history.task}"
    # OpenAI keeps the user's messages, so each compaction would add a copy.
    kept = {text_of(item) for item in response.items if item.get("role") == "user"}
    if history.last_response and history.awaits_model and kept.isdisjoint([task, history.task]):
        notes.append(task)
    if history.live_cells:
        notes.append(f"[Cells still running: {', '.join(sorted(history.live_cells))}]")
    items = [
        *_paired(response.items),
        *(message("user", note) for note in notes),
        *toolbox.load(toolbox.loaded(history.items), by="compaction"),
        *(item for item in tail if not is_load(item)),
    ]
    return replace(response, items=items)


async def _shortened(model: Model, request: Request) -> Response:
    try:
        if (response := await model.compact(request)) and response.items:
            return response
    except Exception as error:
        log.warning("The vendor did not compact, so the model is asked for a summary. %s", error)
    asking = replace(request, input=[*request.input, message("user", _SUMMARY_PROMPT)])
    try:
        response = await model.respond(asking, ignore)
    except Exception as error:
        raise ModelError(f"The model gave no summary. {error}") from error
    summary = said_in(response.items).strip()
    if not summary or response.stop != "done" or any(map(is_call, response.items)):
        raise ModelError("The model gave no whole summary.")
    return replace(response, items=[message("user", f"{_SUMMARY_HEADING}\n{summary}")])


def _paired(items: list[Item]) -> list[Item]:
    """A vendor may keep calls. One without its output would fail every later request."""
    calls = {item["call_id"] for item in items if is_call(item)}
    whole = calls & {item.get("call_id") for item in items if is_output(item)}
    lone = [i for i in items if (is_call(i) or is_output(i)) and i.get("call_id") not in whole]
    return [item for item in items if not is_load(item) and item not in lone]
