"""`codemode serve`: a runtime's tools, offered to any MCP client as `exec` and `wait`."""
