"""The formats, by name."""

from typing import Literal, TypeAlias

from codemode.formats import anthropic, openai_chat, openai_responses
from codemode.formats.neutral import Vendor

Format: TypeAlias = Literal["openai-responses", "openai-chat", "anthropic"]

_VENDORS: dict[str, Vendor] = {
    "openai-responses": openai_responses,
    "openai-chat": openai_chat,
    "anthropic": anthropic,
}


def vendor_of(format: Format) -> Vendor:
    if format not in _VENDORS:
        raise ValueError(f"There is no format {format!r}. Use one of: {', '.join(_VENDORS)}.")
    return _VENDORS[format]
