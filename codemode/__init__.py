"""Give an agent one `exec` tool: JavaScript cells, each in its own process, that call Python."""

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
