"""Anthropic's Messages API."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from codemode._core.formats.media import COMMON_MEDIA
from codemode._core.formats.neutral import CUT_OFF, Answer, Item, ModelCall, Spec, as_list, get
from codemode._core.formats.offer import properties_of, with_rules
from codemode._core.results import Block, ImageBlock, TextBlock

MEDIA = replace(
    COMMON_MEDIA,
    max_side=8000,
    max_large_count=20,
    max_count=100,
    max_total_bytes=24 << 20,  # A request may have 32 MB, with its text.
)
CUT_SHORT = ("max_tokens", "model_context_window_exceeded")
"""After these stop reasons, the last block may be incomplete."""
DISCARDED = ("refusal", "schema_enforcement_failed", "server_timeout")
"""After these, no call of the response may run."""
THINKING = ("thinking", "redacted_thinking", "connector_text")
"""These blocks are refused once anything before them in the request has changed."""

_PROPERTY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def write_specs(specs: Sequence[Spec]) -> list[Item]:
    return [
        {"name": spec.name, "description": spec.description, "input_schema": spec.parameters}
        for spec in map(_with_plain_properties, specs)
    ]


def _with_plain_properties(spec: Spec) -> Spec:
    """A parameter with a name such as `$top` is refused, so the description declares it."""
    schema, properties = spec.parameters, properties_of(spec.parameters)
    odd = {name: each for name, each in properties.items() if not _PROPERTY_NAME.fullmatch(name)}
    if not odd:
        return spec
    required = as_list(schema.get("required"))
    closing = ("additionalProperties", "unevaluatedProperties")
    opened = {keyword: value for keyword, value in schema.items() if keyword not in closing} | {
        "properties": {name: each for name, each in properties.items() if name not in odd},
        "required": [name for name in required if name not in odd],
    }
    rules = {"properties": odd, "required": [name for name in required if name in odd]}
    return with_rules(spec, opened, rules)


def read_calls(output: Any) -> list[ModelCall]:
    """From a message, or its `content`."""
    parts = as_list(output)
    if not any(get(part, "role") or get(part, "stop_reason") for part in parts):
        return _calls_in(parts, stop_reason=None)
    return [
        call
        for part in parts
        for call in _calls_in(as_list(get(part, "content") or part), get(part, "stop_reason"))
    ]


def _calls_in(content: list[Any], stop_reason: Any) -> list[ModelCall]:
    blocks = without_declined(content)
    calls = [_read_call(block) for block in blocks if get(block, "type") == "tool_use"]
    if stop_reason in DISCARDED:
        fault = f"The response was cut off ({stop_reason}), so none of its calls was run."
        return [replace(call, fault=fault) for call in calls]
    if calls and calls[-1].item is blocks[-1] and stop_reason in CUT_SHORT:
        calls[-1] = replace(calls[-1], fault=CUT_OFF)
    return calls


def without_declined(blocks: Sequence[Any]) -> list[Any]:
    """A model that declined wrote what is before the last `fallback` block.

    Its calls must not run or be answered. They, its thinking and its unfinished server calls must
    not be sent back.
    """
    end = max((i for i, block in enumerate(blocks) if get(block, "type") == "fallback"), default=0)
    finished = [get(block, "tool_use_id") for block in blocks] if end else []

    def is_kept(block: Any) -> bool:
        if get(block, "type") in ("server_tool_use", "mcp_tool_use"):
            return get(block, "id") in finished
        return get(block, "type") not in ("tool_use", *THINKING)

    return [*filter(is_kept, blocks[:end]), *blocks[end:]]


def _read_call(block: Any) -> ModelCall:
    # Ours are in no toolset, so a member of one is another tool of the same name.
    name = None if get(block, "toolset_name") else get(block, "name")
    return ModelCall(item=block, id=get(block, "id"), name=name, input=get(block, "input"))


def write_answers(answers: Sequence[Answer]) -> list[Item]:
    """One message from the user, led by the results."""
    results: list[Item] = []
    afterwards: list[Item] = []
    for answer in answers:
        content = answer.content or [TextBlock("(no output)")]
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
    return {"role": "user", "content": list(map(_block, MEDIA.apply(content)))}


def _block(block: Block) -> Item:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    source = {"type": "base64", "media_type": block.mime_type, "data": block.data}
    return {"type": "image", "source": source}


async def repair_anthropic_history(messages: Iterable[Any]) -> list[Any]:
    """Give a copy of `messages` without what would make Anthropic refuse every later request.

    Images are scaled or left out to meet the limits of a whole request, and the thinking after a
    changed image is dropped. So are the calls and thinking of a model that a `fallback` replaced.
    Keep the result as your history.
    """
    messages = list(messages)
    blocks = (block for message in messages for block in _blocks_of(message))
    images = [image for b in blocks for each in (b, *_blocks_of(b)) if (image := _read_image(each))]
    fitted = iter(await MEDIA.fit(([image] for image in images), is_whole_request=True))
    has_changed, calls, repaired = False, set(), []

    def mended(block: Any) -> list[Any]:
        nonlocal has_changed
        kind = get(block, "type")
        if image := _read_image(block):
            if (content := next(fitted)) != [image]:
                has_changed = True
                return list(map(_block, content))
        elif kind == "tool_result" and (inner := _blocks_of(block)):
            block = {**block, "content": [new for old in inner for new in mended(old)]}
        elif kind == "tool_use":
            calls.add(get(block, "id"))
        is_orphan = kind == "tool_result" and get(block, "tool_use_id") not in calls
        return [] if is_orphan or (has_changed and kind in THINKING) else [block]

    for message in messages:
        if isinstance(get(message, "content"), str):
            repaired.append(message)
        elif content := [new for old in _blocks_of(message) for new in mended(old)]:
            repaired.append({**message, "content": content})
    return repaired


def _blocks_of(holder: Any) -> list[Any]:
    """The content of a message or a tool's result."""
    has_blocks = get(holder, "role") or get(holder, "type") == "tool_result"
    return without_declined(as_list(get(holder, "content"))) if has_blocks else []


def _read_image(block: Any) -> ImageBlock | None:
    source = get(block, "source")
    if get(block, "type") != "image" or not isinstance(get(source, "data"), str):
        return None
    return ImageBlock(mime_type=get(source, "media_type"), data=get(source, "data"))
