"""The settings outside an entry that say whether its server may run at all."""

import glob
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from codemode._core.catalog.patterns import folded
from codemode.mcp.config.document import Document, as_list, as_names, as_table, dig
from codemode.mcp.config.errors import Omitted
from codemode.mcp.servers import Server, StdioServer


def is_called(name: str, given: object, document: Document) -> bool:
    """Say whether `given` names the entry. One that is no other entry's may be spelt loosely."""
    is_stray = str(given) not in document.entries
    return given == name or (is_stray and folded(str(given)) == folded(name))


def check_switches(name: str, document: Document) -> None:
    """Raise `Omitted` if it is turned off by name."""
    settings = document.settings
    off = as_names(dig(settings, "mcp", "excluded"))
    for key in ("excludeMCPServers", "disabledMcpServers", "disabledMcpjsonServers"):
        off += as_names(settings.get(key))
    allowed = as_names(dig(settings, "mcp", "allowed") or settings.get("allowMCPServers"))
    if (
        any(is_called(name, each, document) for each in off)
        or (allowed and name.lower() not in map(str.lower, allowed))
        or dig(settings, "admin", "mcp", "enabled") is False
        or settings.get("chat.mcp.access") == "none"
    ):
        raise Omitted("its client's settings turn it off")


def check_lists(name: str, server: Server, document: Document) -> None:
    """Raise `Omitted` if a list of names, command lines or URLs keeps it out."""

    def fits(item: Any) -> bool:
        item = item if isinstance(item, dict) else {"serverName": item}
        if isinstance(server, StdioServer):
            has_it = item.get("serverCommand") == [server.command, *server.args]
        else:
            url = glob.escape(str(item.get("serverUrl"))).replace("[*]", "*")
            has_it = any(fnmatchcase(server.url.lower() + end, url.lower()) for end in ("", "/"))
        return has_it or is_called(name, item.get("serverName"), document)

    settings = document.settings
    if any(map(fits, as_list(settings.get("deniedMcpServers")))):
        raise Omitted('it is in "deniedMcpServers"')
    if (allowed := settings.get("allowedMcpServers")) is not None:
        # Where the list has commands or URLs, a name is not enough.
        kind = "serverCommand" if isinstance(server, StdioServer) else "serverUrl"
        exact = [item for item in as_list(allowed) if kind in as_table(item)]
        if not any(map(fits, exact or as_list(allowed))):
            raise Omitted('it is not in "allowedMcpServers"')
    required = settings.get("requiredIdentities")
    if required is not None and not _has_identity(server, dig(required, name)):
        raise Omitted("its client's administrator has not listed it")


def _has_identity(server: Server, required: Any) -> bool:
    """Compare a server with its entry in Codex's requirements. `True` stands for any server."""
    if required is True:
        return True
    if not isinstance(server, StdioServer):
        return _matches(dig(required, "identity", "url"), server.url)
    if not isinstance(command := dig(required, "identity", "command"), dict):
        return _matches(command, server.command)
    wanted, line = [command.get("executable"), *as_list(command.get("args"))], server.args
    return len(wanted) == 1 + len(line) and all(map(_matches, wanted, [server.command, *line]))


def _matches(matcher: Any, text: str) -> bool:
    match matcher:
        case {"match": "prefix", "value": str(start)}:
            return text.startswith(start)
        case {"match": "regex", "expression": str(pattern)}:
            with suppress(re.error):
                return bool(re.fullmatch(pattern, text))
    return matcher in (text, {"match": "exact", "value": text})
