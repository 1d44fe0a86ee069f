"""The formats, by name."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from codemode._core.formats import anthropic, openai_chat, openai_responses
from codemode._core.formats.neutral import ModelCall, Vendor, resumed_content
from codemode._core.results import CellResult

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


def formats_with_calls(output: Any, is_ours: Callable[[ModelCall], bool]) -> list[str]:
    return [
        name for name, vendor in _VENDORS.items() if any(map(is_ours, vendor.read_calls(output)))
    ]


def as_message(format: Format, result: CellResult) -> Any:
    """Write a resumed cell's result as a new message, since its call has had its one answer."""
    return vendor_of(format).write_message(resumed_content(result))
