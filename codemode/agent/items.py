"""A history is a list of dicts in the form of OpenAI's Responses API, with a few additions.

- An output has `"is_error": True` if its call failed.
- `{"type": "tool_load", "tools": [names], "digests": [...], "by": ...}` says that deferred tools
  became callable. It is by a "search", with that `call_id`; by the "vendor"; or by "compaction".
- An item's `"anthropic"` field holds a block that must go back to that vendor as it came.
- `{"type": "chat", "model": ..., "reasoning_content": ...}` goes back only to that `ChatModel`.
"""

import json
from collections.abc import Iterable
from typing import Any, Final, TypeAlias

Item: TypeAlias = dict[str, Any]

FORMAT: Final = "openai-responses"


def message(role: str, text: str) -> Item:
    return {"type": "message", "role": role, "content": text}


def function_call(call_id: str, name: str, arguments: str) -> Item:
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def checked(item: Item) -> Item:
    """An item that lacks what the loop reads of it would fail every later request."""
    item = {"type": "message"} | item if "role" in item else item
    match item:
        case {"type": "message", "role": str(), "content": str() | list()}:
            return item
        case {"type": "tool_load", "tools": list(), "digests": list(), "by": str()}:
            return item
        case {"call_id": str(), "name": str()} if is_call(item):
            return item
        case {"call_id": str(), "output": str() | list()} if is_output(item):
            return item
        case {"type": str(kind)} if kind != "message" and not (
            is_call(item) or is_output(item) or is_load(item)
        ):
            return item
    raise ValueError("This is no whole item of OpenAI's Responses API")


def is_call(item: Item) -> bool:
    return item.get("type") in ("function_call", "custom_tool_call")


def is_output(item: Item) -> bool:
    return item.get("type") in ("function_call_output", "custom_tool_call_output")


def is_load(item: Item) -> bool:
    return item.get("type") == "tool_load"


def parts_of(item: Item) -> list[Item]:
    """The text and media of a message or an output."""
    content = item.get("output" if is_output(item) else "content") or []
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


def text_of(item: Item) -> str:
    texts = (part.get("text", part.get("refusal")) for part in parts_of(item))
    return "\n".join(text for text in texts if text is not None)


def said_in(items: Iterable[Item]) -> str:
    return "\n".join(text_of(item) for item in items if item.get("role") == "assistant")


def input_of(call: Item) -> Any:
    """A freeform call's text, or a function call's arguments. `None` if those are no JSON."""
    if call["type"] == "custom_tool_call":
        return call.get("input")
    try:
        return json.loads(call.get("arguments") or "{}", strict=False)
    except (ValueError, TypeError, RecursionError):
        return None
