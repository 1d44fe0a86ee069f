"""Tools, calls and answers in no vendor's form, and what the model reads of a result."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import pydantic_core

from codemode._core.formats.media import MediaRules
from codemode._core.report.output import Output
from codemode._core.report.render import bare, clip, text_of
from codemode._core.results import AudioBlock, Block, CellResult, ImageBlock, TextBlock
from codemode._core.tools import values
from codemode._core.tools.call import ToolCall

Item: TypeAlias = dict[str, Any]

_MAX_NOTIFICATIONS_LENGTH = 4000

_DATA_URL = re.compile(r"data:([\w.+-]{1,64}/[\w.+-]{1,64});base64,(.+)", re.ASCII | re.DOTALL)
_URL_FIELDS = {"image_url", "audio_url", "detail", "output_hint"}
_DETAILS = ("auto", "low", "high", "original")


@dataclass(frozen=True, slots=True)
class Spec:
    name: str
    description: str
    parameters: Item
    prefers_text: bool = False
    """Where a vendor has tools that take bare text, it is offered as one."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelCall:
    item: Any = None
    """As the vendor gave it."""
    id: Any
    name: Any
    """`None` for a call of a kind that we never offer."""
    input: Any = None
    is_text: bool = False
    """Whether `input` is the bare text of a freeform call."""
    fault: str | None = None
    """Why it cannot be run as it stands."""


@dataclass(frozen=True, slots=True)
class Answer:
    call: ModelCall
    content: list[Block]
    is_error: bool
    is_final: bool = False


class Vendor(Protocol):
    """What the module of each format has."""

    MEDIA: MediaRules
    """The content of answers must have been fitted to these before they are written."""

    def write_specs(self, specs: Sequence[Spec]) -> list[Item]: ...
    def read_calls(self, output: Any) -> list[ModelCall]: ...
    def write_answers(self, answers: Sequence[Answer]) -> list[Item]: ...
    def write_message(self, content: Sequence[Block]) -> Item: ...


CUT_OFF = "This call was cut off before its end, so it was not run. Send a shorter one."


async def fitted(
    answers: Sequence[Answer], rules: MediaRules, *, is_whole_request: bool = False
) -> list[Answer]:
    contents = await rules.fit((a.content for a in answers), is_whole_request=is_whole_request)
    return [replace(a, content=content) for a, content in zip(answers, contents, strict=True)]


def only_text(content: Sequence[Block]) -> str | None:
    """The content as one string, or `None` if it has media."""
    return text_of(content) if all(isinstance(block, TextBlock) for block in content) else None


def get(item: Any, name: str) -> Any:
    """A field of an SDK's object or of a plain dict, or `None`."""
    return item.get(name) if isinstance(item, Mapping) else getattr(item, name, None)


def as_list(items: Any) -> list[Any]:
    if isinstance(items, list | tuple):
        return list(items)
    return [] if items is None or isinstance(items, str) else [items]


def function_call(item: Any, id: Any, name: Any, arguments: Any) -> ModelCall:
    """Read arguments that come as JSON text. Some servers send them parsed, or empty."""
    if not isinstance(arguments, str):
        return ModelCall(item=item, id=id, name=name, input={} if arguments is None else arguments)
    try:
        # Models often leave the line ends of their code unescaped.
        parsed = json.loads(arguments.strip() or "{}", strict=False)
    except (ValueError, RecursionError) as error:
        fault = f"The arguments are not valid JSON ({error}), so nothing was run. Send them again."
        return ModelCall(item=item, id=id, name=name, fault=fault)
    return ModelCall(item=item, id=id, name=name, input=parsed)


def content_of(result: CellResult | ToolCall, max_tokens: int) -> list[Block]:
    if isinstance(result, ToolCall):
        return _call_content(result, max_tokens)
    if not result.notifications:
        return result.content
    # A call gets only one answer, so notifications are added to it.
    notices = "\n".join(f"Notification: {message}" for message in result.notifications)
    return [*result.content, TextBlock(clip(notices, _MAX_NOTIFICATIONS_LENGTH))]


def resumed_content(result: CellResult) -> list[Block]:
    """The message has the user's role, so a heading says that the user did not write it."""
    heading = f"[Tool output, not from the user: cell {result.cell_id} was resumed.]"
    return [TextBlock(heading), *content_of(result, 0)]


def _call_content(call: ToolCall, max_tokens: int) -> list[Block]:
    output = Output(max_tokens)
    parts = call.output if isinstance(call.output, list) else [call.output]
    if call.approval:
        output.add_line(bare("paused", call.approval.cell_id or "", [call.approval]).text)
    elif not call.success:
        output.add_line(f"Error: {call.output}")  # OpenAI's formats have no flag for it.
    elif not (call._other_content or any(map(_media, parts))):
        output.add_line(_as_text(call.output))
    else:
        own = parts if any(map(_media, parts)) else [_as_text(call.output)]
        for part in *call._other_content, *own:
            if media := _media(part):
                output.add_media(media)
                part = part.get("output_hint")
            elif isinstance(part, dict) and part.get("type") == "text":
                part = part.get("text")
            if part is not None:
                output.add_line(_as_text(part))
    return output.blocks(max_tokens)


def _as_text(output: Any) -> str:
    """A host's own record may hold any value, and `json` refuses an integer of many digits."""
    data = values.to_json_data(values.to_plain(output))
    return data if isinstance(data, str) else pydantic_core.to_json(data).decode()


def _media(part: Any) -> ImageBlock | AudioBlock | None:
    """Read what `image()` and `audio()` accept in a cell."""
    if not isinstance(part, dict):
        return None
    if part.keys() <= _URL_FIELDS:
        kind = "image" if "image_url" in part else "audio"
        url = part.get(f"{kind}_url")
    elif (kind := part.get("type", "")) in ("image", "audio") and part.get("data"):
        url = f"data:{part.get('mimeType')};base64,{values.to_json_data(part['data'])}"
    else:
        return None
    if not (found := isinstance(url, str) and _DATA_URL.match(url)):
        return None
    if kind == "audio":
        return AudioBlock(mime_type=found[1], data=found[2])
    detail = part["detail"] if part.get("detail") in _DETAILS else None
    return ImageBlock(mime_type=found[1], data=found[2], detail=detail)
