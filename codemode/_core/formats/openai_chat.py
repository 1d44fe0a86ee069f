"""OpenAI's Chat Completions API, which most other servers speak too."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codemode._core.formats.media import OPENAI_MEDIA
from codemode._core.formats.neutral import (
    CUT_OFF,
    Answer,
    Item,
    ModelCall,
    Spec,
    as_list,
    function_call,
    get,
)
from codemode._core.results import Block, ImageBlock, TextBlock

MEDIA = OPENAI_MEDIA
MAX_TOOLS = 128
CUT_SHORT = (
    "abort",
    "error",
    "model_length",
    "insufficient_system_resource",
    "length",
    "content_filter",
)


def write_specs(specs: Sequence[Spec]) -> list[Item]:
    if len(specs) > MAX_TOOLS:
        raise ValueError(
            f"Chat Completions takes at most {MAX_TOOLS} tools, and these are {len(specs)}. "
            "Offer fewer directly: a cell can call all of them."
        )
    return list(map(_write_spec, specs))


def _write_spec(spec: Spec) -> Item:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": function | {"strict": False}}


def read_calls(output: Any) -> list[ModelCall]:
    """From a completion's first choice, a choice, a message, or its `tool_calls`."""
    choice = (as_list(get(output, "choices")) or [output])[0]
    calls: list[ModelCall] = []
    for part in as_list(get(choice, "message") or choice):
        is_call = get(part, "function") or get(part, "custom")
        calls += map(_read_call, [part] if is_call else as_list(get(part, "tool_calls")))
    if calls and get(choice, "finish_reason") in CUT_SHORT:
        calls[-1] = replace(calls[-1], fault=CUT_OFF)
    return calls


def _read_call(item: Any) -> ModelCall:
    id, function = get(item, "id"), get(item, "function")
    if custom := get(item, "custom"):
        name, text = get(custom, "name"), get(custom, "input")
        return ModelCall(item=item, id=id, name=name, input=text, is_text=True)
    return function_call(item, id, get(function, "name"), get(function, "arguments"))


def write_answers(answers: Sequence[Answer]) -> list[Item]:
    """A tool message is text only, so images and sounds follow in one message from the user."""
    messages: list[Item] = []
    attached: list[Item] = []
    for answer in answers:
        lines = []
        for block in answer.content:
            if isinstance(block, TextBlock):
                lines.append(block.text)
                continue
            label = f"{block.type} {len(attached) // 2 + 1}"
            lines.append(f"[{label}: attached below]")
            heading = f"Output of tool call {answer.call.id}, {label}:"
            attached += {"type": "text", "text": heading}, _part(block)
        messages.append(
            {"role": "tool", "tool_call_id": answer.call.id, "content": "\n".join(lines)}
        )
    return [*messages, {"role": "user", "content": attached}] if attached else messages


def write_message(content: Sequence[Block]) -> Item:
    return {"role": "user", "content": list(map(_part, MEDIA.apply(content)))}


def _part(block: Block) -> Item:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    if isinstance(block, ImageBlock):
        return {
            "type": "image_url",
            "image_url": {"url": block.url, "detail": block.detail or "auto"},
        }
    audio = {"data": block.data, "format": "wav" if block.mime_type == "audio/wav" else "mp3"}
    return {"type": "input_audio", "input_audio": audio}
