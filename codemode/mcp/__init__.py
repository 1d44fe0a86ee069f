"""The tools of MCP servers, for cells. Connecting needs the `mcp` extra."""

from codemode.mcp.provider import MCPProvider, Progress, ServerStatus
from codemode.mcp.servers import HttpServer, OAuth, SseServer, StdioServer

__all__ = [
    "HttpServer",
    "MCPProvider",
    "OAuth",
    "Progress",
    "ServerStatus",
    "SseServer",
    "StdioServer",
]
