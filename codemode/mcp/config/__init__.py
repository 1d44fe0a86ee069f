"""Reads the config files of MCP clients."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from codemode._core.util.files import UnreadableFile
from codemode._core.util.tasks import log
from codemode.mcp.config.document import read_document
from codemode.mcp.config.entry import Entry
from codemode.mcp.config.errors import ConfigError, Malformed, Omitted, Unusable
from codemode.mcp.config.loops import is_looping
from codemode.mcp.servers import MAX_SERVER_NAME, Server

__all__ = ["ConfigError", "read_config"]


def read_config(path: str | os.PathLike[str]) -> dict[str, Server]:
    """Give a file's servers by name, without disabled ones and without this gateway itself.

    An entry that has a mistake, or cannot work here, is left out with a warning. Where a safety
    setting cannot be honoured, its tools need approval or its server is left out, with a warning.

    Raises:
        ConfigError: The file cannot be read, or such entries are all that it has.
    """
    found = survey(Path(path).expanduser())
    if found.unusable and not found.servers:
        raise ConfigError("\n".join(found.unusable.values()))
    for message in found.unusable.values():
        log.warning("Skipping %s", message)
    for name, warnings in found.warnings.items():
        for warning in warnings:
            log.warning("%s, server %r: %s", path, name, warning)
    return found.servers


_MAX_ENTRIES = 1000


@dataclass(frozen=True, slots=True)
class Survey:
    servers: dict[str, Server] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)
    """For each name, a message with the file, the entry and the fault."""
    omitted: dict[str, str] = field(default_factory=dict)
    """For each name, the reason."""
    warnings: dict[str, list[str]] = field(default_factory=dict)
    """For each of `servers`, the settings that are not honoured."""


def survey(path: Path) -> Survey:
    """Sort the entries into those that can be used and those that cannot."""
    try:
        document = read_document(path)
    except (UnreadableFile, OSError) as error:
        raise ConfigError(str(error)) from None
    except Malformed as fault:
        raise ConfigError(f"{path}: {fault}.") from None
    if len(document.entries) > _MAX_ENTRIES:
        raise ConfigError(f"{path}: it lists over {_MAX_ENTRIES:,} servers.")
    if is_looping(path):
        raise ConfigError(
            f"{path}: one of its entries started this process, which would start it again without "
            "end. Remove that entry, or list the other servers in a file of their own."
        )

    found, has_mistakes = Survey(), False
    for name in document.entries:
        place = f"{path}, server {name!r}"
        try:
            if not 0 < len(name) <= MAX_SERVER_NAME:
                raise Malformed(f"its name must have 1 to {MAX_SERVER_NAME} characters")
            entry = Entry(name, document, path)
            found.servers[name] = entry.server()
            found.warnings[name] = entry.warnings()
        except Omitted as reason:
            found.omitted[name] = str(reason)
        except (Unusable, Malformed) as fault:
            found.unusable[name] = f"{place}: {fault}."
            has_mistakes |= isinstance(fault, Malformed)
    if has_mistakes and not found.servers:
        raise ConfigError("\n".join(found.unusable.values()))
    return found
