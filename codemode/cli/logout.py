"""Revoke and delete the tokens of an MCP server."""

import argparse

from codemode.cli.login import add_server_arguments, find_server
from codemode.cli.terminal import Terminal, UsageError
from codemode.mcp import OAuth


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser)


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.mcp.login import Login

    name, server = find_server(options)
    login = Login(server.url, server.auth if isinstance(server.auth, OAuth) else OAuth())
    try:
        is_revoked = await login.sign_out()
    except OSError as error:
        raise UsageError(f"Cannot delete {login.folder}: {error.strerror}.") from error
    if is_revoked is None:
        terminal.result(f"You were not signed in to {name}.")
    elif is_revoked:
        terminal.result(f"Signed out of {name}.")
    else:
        terminal.result(f"Signed out of {name}. Its tokens are deleted here, but were not revoked.")
    return 0
