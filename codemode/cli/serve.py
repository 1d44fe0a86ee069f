"""Offer the tools to any MCP client, as exec and wait."""

import argparse
import math
import os
import signal
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import anyio

from codemode import CellLibrary, Provider, Runtime
from codemode.cli.finding import add_finding_arguments, finding_options
from codemode.cli.loading import (
    add_tool_arguments,
    failed_start,
    load_sources,
    read_limits,
    source_places,
)
from codemode.cli.terminal import Terminal, UsageError, as_usage_error

if TYPE_CHECKING:
    from codemode.mcp.gateway.gateway import Gateway


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    add_finding_arguments(parser)
    parser.add_argument(
        "--share-types",
        action="store_true",
        help="learn types, and over HTTP show each client the field names in the others' results",
    )
    meanings = {
        "--allow": "offer only",
        "--deny": "hide",
        "--ask": "ask the user before running",
        "--ask-after": "ask before writes and open-world reads, once a conversation has read from",
        "--direct": "offer beside exec, as well as in cells,",
    }
    for flag, meaning in meanings.items():
        parser.add_argument(
            flag,
            action="append",
            default=[],
            metavar="PATTERN",
            help=f"{meaning} the tools that match, such as 'git__*'; may be repeated",
        )
    parser.add_argument(
        "--ask-writes",
        action="store_true",
        help="ask the user before running any tool that is not marked read-only",
    )
    parser.add_argument(
        "--keep-variables", action="store_true", help="variables last from cell to cell"
    )
    parser.add_argument(
        "--http",
        nargs="?",
        const="8765",
        metavar="[ADDRESS:]PORT",
        help="serve HTTP, not stdio (default 127.0.0.1:8765); "
        "clients send the bearer token in $CODEMODE_TOKEN, or else the one that is printed",
    )
    parser.add_argument(
        "--storage",
        metavar="URL",
        help="keep stored values and paused cells across restarts, as in sqlite:///gateway.db",
    )
    parser.add_argument(
        "--history",
        action="store_true",
        help="keep a record of every cell in --storage, for `codemode trace`",
    )
    parser.add_argument(
        "--session",
        metavar="ID",
        help="over stdio, which conversation of --storage to carry on (default: this config's)",
    )
    parser.add_argument(
        "--max-conversations",
        type=int,
        default=1000,
        metavar="N",
        help="over HTTP, how many to keep (default %(default)s)",
    )
    parser.add_argument(
        "--idle-seconds",
        type=float,
        default=1800,
        metavar="SECONDS",
        help="over HTTP, when an unused conversation expires (default %(default)s)",
    )


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    if options.max_conversations < 1 or not 0 < options.idle_seconds < math.inf:
        raise UsageError("--max-conversations and --idle-seconds take a number above 0.")
    if not (options.tools or options.cells or options.mcp or options.openapi or options.workspace):
        raise UsageError(
            "There is nothing to serve. Give --mcp, --openapi, --tools, --cells or --workspace."
        )
    if options.session and (options.http or not options.storage):
        raise UsageError("--session needs --storage, and is for stdio only.")
    if options.history and not options.storage:
        raise UsageError("--history needs a place to keep it: --storage sqlite:///gateway.db.")
    options.learn_types |= options.share_types
    if options.http is None:
        return await _over_stdio(options, terminal)
    return await _over_http(options, terminal)


async def _over_stdio(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.mcp.gateway.server import StdioStreams, stdio_transport

    if os.isatty(0):
        terminal.note("Waiting for an MCP client on standard input. Ctrl-C stops it.", "dim")
    streams = StdioStreams()  # First, since a module of tools may print as it is imported.
    gateway = _gateway(options, idle_seconds=math.inf)
    return await _serve(gateway, stdio_transport(gateway, streams))


async def _over_http(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.mcp.gateway.http import TOKEN_VARIABLE, Endpoint, http_transport, read_token

    with as_usage_error(f"--http {options.http}: "):
        endpoint, token = Endpoint.read(options.http), read_token()
    gateway = _gateway(options, idle_seconds=options.idle_seconds)
    try:
        listener = endpoint.listen()
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(f"--http {options.http}: {reason}. Choose another.") from error
    with listener:
        url = f"http://{endpoint.host}:{listener.getsockname()[1]}/mcp"
        shown = f"${TOKEN_VARIABLE}" if TOKEN_VARIABLE in os.environ else token
        terminal.note(f"Serving at {url} to clients that send Authorization: Bearer {shown}")
        return await _serve(gateway, http_transport(gateway, endpoint, listener, token))


def _gateway(options: argparse.Namespace, *, idle_seconds: float) -> "Gateway":
    from codemode.mcp import MCPProvider
    from codemode.mcp.gateway.gateway import Gateway
    from codemode.mcp.gateway.names import Names
    from codemode.mcp.gateway.passthrough import Passthrough
    from codemode.mcp.gateway.rules import GatedProvider, Rules, gated
    from codemode.openapi import OpenAPIProvider  # The `mcp` extra has all that it needs.

    tools, providers = load_sources(options)
    rules = Rules(
        allow=options.allow,
        deny=options.deny,
        ask=options.ask,
        ask_writes=options.ask_writes,
        ask_after=options.ask_after,
        direct=options.direct,
    )
    # A saved cell's own calls are asked about as it makes them.
    for_cells = replace(rules, ask_writes=False)
    with as_usage_error():
        registered = gated(tools, rules)
        # With any provider there is `tool_search`, on which the short description relies.
        runtime = Runtime(
            registered,
            providers=[
                GatedProvider(each, for_cells if isinstance(each, CellLibrary) else rules)
                for each in providers or [Provider()]
            ],
            limits=read_limits(options),
            history=options.history,
            **finding_options(options, is_one_user=options.http is None or options.share_types),
        )
    saved = [t for p in providers if isinstance(p, CellLibrary) for t in p.available_tools()]
    clients = [p for p in providers if isinstance(p, MCPProvider)]
    apis = [p.name for p in providers if isinstance(p, OpenAPIProvider) and p.name]
    config = [source_places(options), sorted(options.allow), sorted(options.deny)]
    return Gateway(
        runtime,
        servers=[name for client in clients for name in client.status()] + apis,
        tools=[tool.name for tool in (*registered, *saved)],
        rules=rules,
        max_conversations=options.max_conversations,
        idle_seconds=idle_seconds,
        passthrough=Passthrough(clients, rules),
        names=Names(runtime, config, options.session),
        keep_variables=options.keep_variables,
    )


async def _serve(gateway: "Gateway", transport: Callable[[], Awaitable[None]]) -> int:
    """Signals are held until every child is gone, so a second one cannot cut that short."""
    code = 0

    async def stop_on_signal(serving: anyio.CancelScope) -> None:
        nonlocal code
        code = 128 + await anext(signals)
        serving.cancel()

    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as signals:
        try:
            async with gateway.running(), anyio.create_task_group() as tasks:
                tasks.start_soon(stop_on_signal, tasks.cancel_scope)
                await transport()
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if isinstance(error, ExceptionGroup):
                raise error from None
            raise failed_start(error) from error
    return code
