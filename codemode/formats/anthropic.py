"""Anthropic's Messages API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codemode.cells.result import Block, TextBlock
from codemode.formats.media import COMMON_MEDIA
from codemode.formats.neutral import CUT_OFF, Answer, Item, ModelCall, Spec, as_list, get

CUT_SHORT = ("max_tokens", "model_context_window_exceeded", "refusal")


def write_spec(spec: Spec) -> Item:
    return {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}


def read_calls(output: Any) -> list[ModelCall]:
    """From a message, or its `content`."""
    blocks = [
        block
        for part in as_list(output)
        for block in (as_list(get(part, "content")) if get(part, "role") else [part])
    ]
    calls = [_read_call(block) for block in blocks if get(block, "type") == "tool_use"]
    if calls and calls[-1].item is blocks[-1] and get(output, "stop_reason") in CUT_SHORT:
        calls[-1] = replace(calls[-1], fault=CUT_OFF)
    return calls


def _read_call(block: Any) -> ModelCall:
    # Ours are in no toolset, so a member of one is another tool of the same name.
    name = None if get(block, "toolset_name") else get(block, "name")
    return ModelCall(item=block, id=get(block, "id"), name=name, input=get(block, "input"))


def write_answers(answers: Sequence[Answer]) -> list[Item]:
    """One message from the user, led by the results."""
    results: list[Item] = []
    afterwards: list[Item] = []
    for answer in answers:
        content = COMMON_MEDIA.apply(answer.content) or [TextBlock("(no output)")]
        blocks = list(map(_block, content))
        result: Item = {"type": "tool_result", "tool_use_id": answer.call.id, "content": blocks}
        if answer.is_error:
            # An error may hold only text.
            result |= {"content": [b for b in blocks if b["type"] == "text"], "is_error": True}
            if images := [block for block in blocks if block["type"] == "image"]:
                heading = TextBlock(f"Images from tool call {answer.call.id}:")
                afterwards += _block(heading), *images
        results.append(result)
    return [{"role": "user", "content": results + afterwards}] if results else []


def write_message(content: Sequence[Block]) -> Item:
    return {"role": "user", "content": list(map(_block, COMMON_MEDIA.apply(content)))}


def _block(block: Block) -> Item:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    source = {"type": "base64", "media_type": block.mime_type, "data": block.data}
    return {"type": "image", "source": source}
