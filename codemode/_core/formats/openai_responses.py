"""OpenAI's Responses API."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from codemode._core.formats.media import IMAGE_TYPES, OPENAI_MEDIA
from codemode._core.formats.neutral import (
    CUT_OFF,
    Answer,
    Item,
    ModelCall,
    Spec,
    as_list,
    function_call,
    get,
    only_text,
)
from codemode._core.results import AudioBlock, Block, ImageBlock, TextBlock

MEDIA = OPENAI_MEDIA
_MESSAGE_MEDIA = replace(MEDIA, types=IMAGE_TYPES)

# Other calls that the client must answer. The server runs and answers the rest.
_FOR_THE_CLIENT = (
    "apply_patch_call",
    "computer_call",
    "local_shell_call",
    "mcp_approval_request",
    "shell_call",
)


def write_specs(specs: Sequence[Spec]) -> list[Item]:
    return list(map(_write_spec, specs))


def _write_spec(spec: Spec) -> Item:
    if spec.prefers_text:
        return {"type": "custom", "name": spec.name, "description": spec.description}
    return {
        "type": "function",
        "name": spec.name,
        "description": spec.description,
        "parameters": spec.parameters,
        "strict": False,  # Left out, the server would make every optional field required.
    }


def read_calls(output: Any) -> list[ModelCall]:
    """From a response, or its `output`."""
    is_response = get(output, "type") is None and get(output, "output") is not None
    items = as_list(get(output, "output") if is_response else output)
    calls = [call for item in items if (call := _read_call(item))]
    # A custom call need not have a status of its own, and half of a script may well run.
    is_cut_short = get(output, "status") in ("incomplete", "failed", "cancelled")
    ends_in_call = calls and calls[-1].item is items[-1]
    if is_cut_short and ends_in_call and get(items[-1], "status") != "completed":
        calls[-1] = replace(calls[-1], fault=CUT_OFF)
    return calls


def _read_call(item: Any) -> ModelCall | None:
    kind, id, name = get(item, "type"), get(item, "call_id"), get(item, "name")
    if get(item, "namespace") not in (None, name):
        name = None  # Ours are in no namespace, so this is another tool of the same name.
    if kind == "function_call":
        call = function_call(item, id, name, get(item, "arguments"))
    elif kind == "custom_tool_call":
        call = ModelCall(item=item, id=id, name=name, input=get(item, "input"), is_text=True)
    elif kind in _FOR_THE_CLIENT or (
        str(kind).endswith("_call") and get(item, "execution") == "client"
    ):
        return ModelCall(item=item, id=id, name=None)
    else:
        return None
    return replace(call, fault=CUT_OFF) if get(item, "status") == "incomplete" else call


def write_answers(answers: Sequence[Answer]) -> list[Item]:
    return [_write_answer(answer) for answer in answers]


def write_message(content: Sequence[Block]) -> Item:
    return {"role": "user", "content": list(map(_part, _MESSAGE_MEDIA.apply(content)))}


def _write_answer(answer: Answer) -> Item:
    call, content = answer.call, answer.content
    text = only_text(content)
    item = {
        "type": "custom_tool_call_output" if call.is_text else "function_call_output",
        "call_id": call.id,
        "output": list(map(_part, content)) if text is None else text,
    }
    if caller := get(call.item, "caller"):
        fields = {name: get(caller, name) for name in ("type", "caller_id")}
        item["caller"] = {name: value for name, value in fields.items() if value is not None}
    return item


def _part(block: Block) -> Item:
    if isinstance(block, TextBlock):
        return {"type": "input_text", "text": block.text}
    if isinstance(block, ImageBlock):
        return {"type": "input_image", "image_url": block.url, "detail": block.detail or "auto"}
    return {"type": "input_audio", "audio_url": block.url}


def read_part(part: Item) -> Block:
    """Read back one part of a message or an output."""
    label, _, data = (part.get("image_url") or part.get("audio_url") or "").partition(";base64,")
    mime_type = label.removeprefix("data:")
    if not data:
        return TextBlock(str(part.get("text", part.get("refusal", "[A file was left out.]"))))
    if "audio_url" in part:
        return AudioBlock(mime_type=mime_type, data=data)
    return ImageBlock(mime_type=mime_type, data=data, detail=part.get("detail"))
