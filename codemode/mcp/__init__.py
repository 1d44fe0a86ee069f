"""The tools of MCP servers, for cells. Connecting needs the `mcp` extra."""

from codemode.mcp.provider import MCPProvider, Progress, ServerStatus
from codemode.mcp.servers import HttpServer, SseServer, StdioServer

__all__ = ["HttpServer", "MCPProvider", "Progress", "ServerStatus", "SseServer", "StdioServer"]
