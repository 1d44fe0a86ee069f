"""How to reach an MCP server. This module works without the `mcp` package."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from codemode.tools.tool import MAX_NAME_LENGTH

MAX_SERVER_NAME = MAX_NAME_LENGTH // 2
"""The rest is for the names of its tools."""


@dataclass(frozen=True, kw_only=True)
class _Server:
    startup_seconds: float = 30
    """Time to start the server and list its tools."""
    call_seconds: float = 300
    """Time for one call, after which the server is told to cancel it."""
    include: Sequence[str] | None = None
    """Patterns of the server's own tool names, like `read_*`. `None` takes every tool."""
    exclude: Sequence[str] = ()
    """Patterns of tools to leave out, even if they are included."""
    secrets: Sequence[str] = field(default=(), repr=False)
    """Strings to redact from whatever the server says."""

    def __post_init__(self) -> None:
        for name in ("startup_seconds", "call_seconds"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds.")
        for name in ("args", "include", "exclude", "secrets"):
            if isinstance(getattr(self, name, None), str):
                raise TypeError(f"{name} takes a list of strings, not one string.")


@dataclass(frozen=True, kw_only=True)
class StdioServer(_Server):
    """A program that speaks MCP on its standard input and output."""

    command: str
    args: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to HOME, LOGNAME, PATH, SHELL, TERM and USER. Nothing else is inherited."""
    cwd: str | os.PathLike[str] | None = None


@dataclass(frozen=True, kw_only=True)
class HttpServer(_Server):
    """A server that speaks MCP over streamable HTTP."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)


Server: TypeAlias = StdioServer | HttpServer
