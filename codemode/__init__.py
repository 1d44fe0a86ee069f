"""Give an agent one `exec` tool: JavaScript cells, each in its own process, that call Python."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from codemode import formats, sync
    from codemode.cells.events import Event
    from codemode.cells.result import (
        AudioBlock,
        Block,
        CellError,
        CellResult,
        ImageBlock,
        TextBlock,
        Usage,
    )
    from codemode.dispatch.approval import Approver
    from codemode.durable.inbox import InterruptedCell
    from codemode.errors import CodemodeError
    from codemode.history import History
    from codemode.library.provider import CellLibrary
    from codemode.limits import Limits
    from codemode.log import Log, LogInUse
    from codemode.runtime import Runtime
    from codemode.sandbox.host.pool import SandboxError
    from codemode.session import Session
    from codemode.storage.base import StorageError
    from codemode.storage.pages import Page
    from codemode.sync import run
    from codemode.tools.call import Approval, Middleware, ToolCall
    from codemode.tools.function import ToolLike, tool, tools_of
    from codemode.tools.provider import Provider
    from codemode.tools.tool import Tool, ToolContext, ToolError

__all__ = [
    "Approval",
    "Approver",
    "AudioBlock",
    "Block",
    "CellError",
    "CellLibrary",
    "CellResult",
    "CodemodeError",
    "Event",
    "History",
    "ImageBlock",
    "InterruptedCell",
    "Limits",
    "Log",
    "LogInUse",
    "Middleware",
    "Page",
    "Provider",
    "Runtime",
    "SandboxError",
    "Session",
    "StorageError",
    "TextBlock",
    "Tool",
    "ToolCall",
    "ToolContext",
    "ToolError",
    "ToolLike",
    "Usage",
    "formats",
    "run",
    "sync",
    "tool",
    "tools_of",
]

# Each name is imported when it is first used, so a program loads only the parts that it needs.
_NAMES_IN = {
    "cells.events": ("Event",),
    "cells.result": (
        "AudioBlock",
        "Block",
        "CellError",
        "CellResult",
        "ImageBlock",
        "TextBlock",
        "Usage",
    ),
    "dispatch.approval": ("Approver",),
    "durable.inbox": ("InterruptedCell",),
    "errors": ("CodemodeError",),
    "history": ("History",),
    "library.provider": ("CellLibrary",),
    "limits": ("Limits",),
    "log": ("Log", "LogInUse"),
    "runtime": ("Runtime",),
    "sandbox.host.pool": ("SandboxError",),
    "session": ("Session",),
    "storage.base": ("StorageError",),
    "storage.pages": ("Page",),
    "sync": ("run",),
    "tools.call": ("Approval", "Middleware", "ToolCall"),
    "tools.function": ("ToolLike", "tool", "tools_of"),
    "tools.provider": ("Provider",),
    "tools.tool": ("Tool", "ToolContext", "ToolError"),
}

if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_IN.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"codemode.{module}"), name)
                return value
        if name.isidentifier() and not name.startswith("_") and find_spec(f"codemode.{name}"):
            return import_module(f"codemode.{name}")
        raise AttributeError(f"module 'codemode' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
