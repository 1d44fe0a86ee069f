"""Give an agent one `exec` tool: JavaScript cells, each in its own process, that call Python."""

from codemode import formats, sync
from codemode.cells.events import Event
from codemode.cells.result import AudioBlock, CellError, CellResult, ImageBlock, TextBlock
from codemode.limits import Limits
from codemode.log import Log
from codemode.runtime import Runtime
from codemode.sandbox.pool import SandboxError
from codemode.session import Session
from codemode.storage.base import StorageError
from codemode.sync import run
from codemode.tools.call import Approval, ToolCall
from codemode.tools.function import tool
from codemode.tools.provider import Provider
from codemode.tools.tool import Tool, ToolContext, ToolError

__all__ = [
    "Approval",
    "AudioBlock",
    "CellError",
    "CellResult",
    "Event",
    "ImageBlock",
    "Limits",
    "Log",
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
    "formats",
    "run",
    "sync",
    "tool",
]
