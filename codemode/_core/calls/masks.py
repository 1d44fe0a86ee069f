"""Keeps the mask that stood for a secret in a result from being written in that secret's place."""

from contextlib import suppress
from functools import partial
from typing import Any

from codemode._core.calls.outcome import Failed, Returned
from codemode._core.calls.reads import Reads
from codemode._core.sandbox.protocol import has_tag
from codemode._core.storage.base import StorageError
from codemode._core.tools import values
from codemode._core.tools.tool import Tool, ToolError
from codemode._core.util.steps import offload
from codemode._core.util.text import MASKS

_LOWER, _UPPER = (mask.encode() for mask in MASKS)
_BRACKET = ord("[")  # One byte is much quicker to find.


def shown_by(tool: Tool | None, outcome: Returned | Failed) -> list[str]:
    if not (tool and tool._mask and (mask := tool._mask())):
        return []
    is_in_message = type(outcome) is Failed and mask in outcome.message
    return [mask] if is_in_message or outcome.wire.find(mask.encode()) >= 0 else []


def may_write_mask(tool: Tool, wire: bytes) -> bool:
    """An answer may quote one. The wire form may be unknown, or hide it in bytes."""
    if tool.read_only or tool.final or tool._only_asks:
        return False
    is_quoted = _BRACKET in wire and (wire.find(_LOWER) >= 0 or wire.find(_UPPER) >= 0)
    return not wire or is_quoted or has_tag(wire)


async def refuse_masks(tool: Tool, arguments: Any, shown: Reads) -> None:
    """The same word is only a word, unless this session or this tool's source has used it so."""
    for mask in await offload(partial(_masks_in, arguments), values.size_of(arguments)):
        with suppress(StorageError):
            if not (tool._mask and tool._mask() == mask) and mask not in await shown.all():
                continue
        raise ToolError(
            f"{tool.name} was not run: its arguments hold {mask}, which stood for a secret in an "
            "earlier result, and would overwrite it. Leave that part as it is, and send only what "
            "changes."
        )


def _masks_in(arguments: Any) -> set[str]:
    found = set[str]()
    for value in values.walk(arguments):
        for text in value if type(value) is dict else [value]:
            if type(text) is str:
                found.update(mask for mask in MASKS if mask in text)
            elif type(text) is bytes:
                found.update(mask for mask in MASKS if mask.encode() in text)
    return found
