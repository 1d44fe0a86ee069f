"""What the model reads of a cell's result or a direct call's."""

import re
from typing import Any

import pydantic_core

from codemode.cells.result import AudioBlock, Block, CellResult, ImageBlock, TextBlock
from codemode.report.output import Output
from codemode.report.render import bare, clip
from codemode.tools import values
from codemode.tools.call import ToolCall

_MAX_NOTIFICATIONS_LENGTH = 4000

_DATA_URL = re.compile(r"data:([\w.+-]{1,64}/[\w.+-]{1,64});base64,(.+)", re.ASCII | re.DOTALL)
_URL_FIELDS = {"image_url", "audio_url", "detail", "output_hint"}
_DETAILS = ("auto", "low", "high", "original")


def content_of(result: CellResult | ToolCall, max_tokens: int) -> list[Block]:
    if isinstance(result, ToolCall):
        return _call_content(result, max_tokens)
    if not result.notifications:
        return result.content
    # A call gets one answer, so these travel in it.
    notices = "\n".join(f"Notification: {message}" for message in result.notifications)
    return [*result.content, TextBlock(clip(notices, _MAX_NOTIFICATIONS_LENGTH))]


def resumed_content(result: CellResult) -> list[Block]:
    """It goes in the user's role, so it says that the user did not write it."""
    heading = f"[Tool output, not from the user: cell {result.cell_id} was resumed.]"
    return [TextBlock(heading), *content_of(result, 0)]


def _call_content(call: ToolCall, max_tokens: int) -> list[Block]:
    output = Output(max_tokens)
    parts = call.output if isinstance(call.output, list) else [call.output]
    if call.approval:
        output.add_line(bare("paused", call.approval.cell_id or "", [call.approval]).text)
    elif not call.success:
        output.add_line(f"Error: {call.output}")  # OpenAI's formats have no flag for it.
    elif not any(map(_media, parts)):
        output.add_line(_as_text(call.output))
    else:
        for part in parts:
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
