"""Give an agent one `exec` tool: JavaScript cells, each in its own process, that call Python."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from codemode import formats, sync
    from codemode._core.calls.approval import Approver
    from codemode._core.calls.reads import after
    from codemode._core.cells.events import Event
    from codemode._core.errors import CodemodeError
    from codemode._core.history.stored import History
    from codemode._core.journal.inbox import InterruptedCell
    from codemode._core.limits import Limits
    from codemode._core.log import Log, LogInUse
    from codemode._core.results import (
        AudioBlock,
        Block,
        CellError,
        CellResult,
        ImageBlock,
        Plan,
        TextBlock,
        Usage,
    )
    from codemode._core.runtime import Runtime
    from codemode._core.sandbox.host.pool import SandboxError
    from codemode._core.session import Session
    from codemode._core.storage.base import StorageError
    from codemode._core.storage.pages import Page
    from codemode._core.tools.call import Approval, Middleware, ToolCall
    from codemode._core.tools.function import ToolLike, tool, tools_of
    from codemode._core.tools.provider import Provider
    from codemode._core.tools.tool import Tool, ToolContext, ToolError
    from codemode.library.provider import CellLibrary
    from codemode.sync import run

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
    "Plan",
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
    "after",
    "formats",
    "run",
    "sync",
    "tool",
    "tools_of",
]

# Each name is imported when it is first used, so a program loads only the parts that it needs.
_NAMES_IN = {
    "_core.cells.events": ("Event",),
    "_core.results": (
        "AudioBlock",
        "Block",
        "CellError",
        "CellResult",
        "ImageBlock",
        "Plan",
        "TextBlock",
        "Usage",
    ),
    "_core.calls.approval": ("Approver",),
    "_core.calls.reads": ("after",),
    "_core.journal.inbox": ("InterruptedCell",),
    "_core.errors": ("CodemodeError",),
    "_core.history.stored": ("History",),
    "library.provider": ("CellLibrary",),
    "_core.limits": ("Limits",),
    "_core.log": ("Log", "LogInUse"),
    "_core.runtime": ("Runtime",),
    "_core.sandbox.host.pool": ("SandboxError",),
    "_core.session": ("Session",),
    "_core.storage.base": ("StorageError",),
    "_core.storage.pages": ("Page",),
    "_core.run": ("run",),
    "_core.tools.call": ("Approval", "Middleware", "ToolCall"),
    "_core.tools.function": ("ToolLike", "tool", "tools_of"),
    "_core.tools.provider": ("Provider",),
    "_core.tools.tool": ("Tool", "ToolContext", "ToolError"),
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
