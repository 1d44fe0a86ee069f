"""MCP both ways. Needs the `mcp` extra."""
