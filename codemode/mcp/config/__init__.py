"""Reads the MCP configs of Claude Desktop, Claude Code, Cursor, VS Code and Codex."""

import os
from pathlib import Path

from codemode._util.tasks import log
from codemode.mcp.config.errors import ConfigError
from codemode.mcp.config.survey import survey
from codemode.mcp.servers import Server

__all__ = ["ConfigError", "read_config"]


def read_config(path: str | os.PathLike[str]) -> dict[str, Server]:
    """Give a file's servers by name, without disabled ones and without this gateway itself.

    An entry that cannot work here, say for want of a variable, is left out with a warning.

    Raises:
        ConfigError: The file has a mistake, or such entries are all that it has.
    """
    found = survey(Path(path).expanduser())
    if found.unusable and not found.servers:
        raise ConfigError("\n".join(found.unusable.values()))
    for message in found.unusable.values():
        log.warning("Skipping %s", message)
    return found.servers
