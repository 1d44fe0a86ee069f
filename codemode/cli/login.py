"""Sign in to an MCP server that uses OAuth."""

import argparse
import os
import sys
import threading
import webbrowser
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import anyio

from codemode._core.util.extras import needs_extra
from codemode._core.util.tasks import Tasks
from codemode.cli.terminal import Terminal, UsageError, as_usage_error
from codemode.mcp import HttpServer, MCPProvider, OAuth
from codemode.mcp.config import ConfigError, Survey, survey
from codemode.mcp.servers import is_http

if TYPE_CHECKING:
    from mcp.client.oauth import OAuthError, PendingAuthorization

_USUAL_CONFIGS = (
    *(".mcp.json", ".cursor/mcp.json", ".vscode/mcp.json", ".codex/config.toml"),
    *(".gemini/settings.json", "opencode.json", "opencode.jsonc", ".zed/settings.json"),
    *("~/.claude.json", "~/.cursor/mcp.json", "~/.codex/config.toml", "~/.gemini/settings.json"),
    *("~/.copilot/mcp-config.json", "~/.config/opencode/opencode.json"),
    "~/.config/zed/settings.json",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)
    parser.add_argument(
        "--scope",
        action="append",
        default=[],
        help="a permission to ask for, beside the usual ones; may be repeated",
    )
    parser.add_argument("--no-browser", action="store_true", help="only print the address")


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("server", metavar="SERVER", help="its name in a config, or its URL")
    parser.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="FILE",
        help="the config that lists it (default: the usual ones of this folder, then of your home)",
    )


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.mcp.login import Login

    with needs_extra("mcp"):
        from mcp.client.oauth import OAuthError

    name, server = find_server(options)
    if not isinstance(server.auth, OAuth):
        raise UsageError(
            f'{name} has credentials of its own, or "oauth": false. Remove that first.'
        )
    login, tasks = Login(server.url, server.auth), Tasks()

    async def show(request: "PendingAuthorization", local_url: str) -> None:
        terminal.note(f"To sign in to {name}, open this address:\n\n{request.url}\n")
        if not options.no_browser and _has_browser():
            # Some browsers return only when they are closed.
            threading.Thread(target=webbrowser.open, args=[local_url], daemon=True).start()
        terminal.note("On another machine, the last page fails to load. Paste its address here.")
        tasks.spawn(partial(_take_pasted, request.redirect_uri, terminal))

    try:
        await login.sign_in(show, " ".join(options.scope).split())
    except (OAuthError, ValueError) as error:
        terminal.note(f"codemode: Not signed in to {name}. {_explain(error, login.folder)}")
        return 1
    except OSError as error:
        raise UsageError(f"Cannot write {login.folder}: {error.strerror}.") from error
    finally:
        await tasks.aclose()

    provider = MCPProvider({name: server})
    await provider.start()
    status = provider.status()[name]
    await provider.aclose()
    count = f"{len(status.tools)} tool{'' if len(status.tools) == 1 else 's'}"
    terminal.result(
        f"Signed in to {name}, " + (f"which has {count}." if status.is_up else "but it is down.")
    )
    return int(not status.is_up)


def find_server(options: argparse.Namespace) -> tuple[str, HttpServer]:
    """Find the server that was named. A URL that a config lists gets that entry's settings."""
    wanted, names = options.server.strip(), set[str]()
    for found in _configs(options.mcp):
        for name, server in found.servers.items():
            if isinstance(server, HttpServer) and wanted in (name, server.url):
                return name, server
        if wanted in found.servers:
            raise UsageError(
                f"{wanted} is a local program. Only a server with a URL has a sign-in."
            )
        if wanted in found.unusable:
            raise UsageError(found.unusable[wanted])
        if wanted in found.omitted:
            raise UsageError(f"{wanted} is left out: {found.omitted[wanted]}.")
        names |= {name for name, each in found.servers.items() if isinstance(each, HttpServer)}
    if is_http(wanted):
        with as_usage_error():
            return str(urlsplit(wanted).hostname)[:60], HttpServer(url=wanted, auth=OAuth())
    others = f" These have a URL: {', '.join(sorted(names)[:20])}." if names else ""
    raise UsageError(
        f"There is no server {wanted!r}.{others} Name its config with --mcp FILE, or give its URL."
    )


def _configs(paths: list[str]) -> Iterator[Survey]:
    for path in reversed(paths):  # Of two servers with one name, the later is used.
        with as_usage_error():
            found = survey(Path(path).expanduser())
        yield found
    for path in () if paths else _USUAL_CONFIGS:
        with suppress(ConfigError):
            yield survey(Path(path).expanduser())


def _has_browser() -> bool:
    """Look for a display. Without one, Python would start a text browser in this terminal."""
    return sys.platform != "linux" or any(map(os.getenv, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))


async def _take_pasted(redirect_uri: str, terminal: Terminal) -> None:
    """Hand the answer in a pasted address to our own listener, as the browser would have."""
    import httpx2

    with suppress(OSError):  # The input is closed, or is no terminal or pipe.
        while True:
            await anyio.wait_readable(0)
            if not (line := os.read(0, 65536).decode(errors="replace")):
                return
            query = line.strip().strip("'\"<>").partition("?")[2].partition("#")[0]
            with suppress(httpx2.HTTPError, httpx2.InvalidURL):
                async with httpx2.AsyncClient(trust_env=False) as http:
                    if (await http.get(f"{redirect_uri}?{query}")).is_success:
                        return
            terminal.note(f"That is not it. The address starts with {redirect_uri}?")


def _explain(error: "OAuthError | ValueError", folder: Path) -> str:
    from mcp.client.oauth import PreRegistrationRequiredError

    if isinstance(error, ValueError):
        return f"{error}."
    if isinstance(error, PreRegistrationRequiredError):
        return (
            f"{error.issuer} takes only registered apps. Register one with the redirect URI "
            'http://localhost:8123/callback, and give the entry "oauth": '
            '{"clientId": "...", "clientSecret": "...", "callbackPort": 8123}.'
        )
    if error.reason in ("store_failed", "server_settings_failed"):
        return f"The saved sign-in cannot be used. Check {folder}, or delete it."
    if error.reason == "insecure_server_url":
        return "Tokens are sent only over https://, or to this machine."
    said = f" The server says: {error.description[:300]}" if error.description else ""
    return f"{str(error).removesuffix('.')}.{said}"
