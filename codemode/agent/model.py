"""What the loop needs of a model, and the items that pass between them.

A history is a list of dicts in the form of OpenAI's Responses API, with a few additions.

- An output has `"is_error": True` if its call failed.
- `{"type": "tool_load", "tools": [names], "digests": [...], "by": ...}` says that deferred tools
  became callable. It is by a "search", with that `call_id`; by the "vendor"; or by "compaction".
- An item's `"anthropic"` field holds a block that must go back to that vendor as it came.
- `{"type": "chat", "model": ..., ...}` holds the fields that a Chat server added to its message,
  and a call's `"chat"` field those that it added to the call. They go back only to that model.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal, Protocol, TypeAlias

from codemode import CodemodeError
from codemode._core.formats import neutral

Discovery: TypeAlias = Literal["rebuild", "native"]
Stop: TypeAlias = Literal["done", "cut_off", "unfinished"]
OnText: TypeAlias = Callable[[str], Awaitable[None]]

Item: TypeAlias = dict[str, Any]

FORMAT: Final = "openai-responses"


class ModelError(CodemodeError, RuntimeError):
    """A request failed, after the SDK's own retries. `Agent.resume` tries it again."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolSpec:
    """A tool as a model is offered it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]
    is_freeform: bool = False
    """Whether to offer it as taking bare text, where the vendor has such tools."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a model is asked. `input` is the history, as items of OpenAI's Responses API."""

    instructions: str
    input: list[Item]
    tools: list[ToolSpec]
    deferred_tools: list[ToolSpec]
    """For the vendor's own search. Empty unless discovery is "native"."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """Tokens, as the vendor counted them."""

    input_tokens: int = 0
    """Cached ones included."""
    output_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    """What a model answered, as items of OpenAI's Responses API."""

    items: list[Item]
    usage: Usage = Usage()
    stop: Stop = "done"
    """"cut_off" by a limit or a filter; or "unfinished", if the vendor wants to be asked again."""
    loaded_tools: Sequence[str] = ()
    """The deferred tools that the vendor's search found in this step."""


class Model(Protocol):
    """What `Agent` needs of a model. Implement it for a vendor that has no class here.

    It may also have `max_tools`, the most that one request can list.
    """

    @property
    def discoveries(self) -> Sequence[Discovery]:
        """The kinds of discovery that it supports, with its default first."""

    async def respond(self, request: Request, on_text: OnText) -> Response:
        """Give `on_text` the text as it comes. Raise if the response is not whole."""

    async def compact(self, request: Request) -> Response | None:
        """Give items to stand for `request.input`, or `None` to be asked for a summary."""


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
    return neutral.function_call(call, None, None, call.get("arguments")).input
