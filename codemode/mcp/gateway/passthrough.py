"""Passes the servers' resources and prompts on to the gateway's clients.

Each keeps its URI or name, unless an earlier server has the same one.
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

import anyio

from codemode import ToolError
from codemode._core.catalog.patterns import restricting
from codemode._core.util.extras import needs_extra
from codemode._core.util.tasks import log
from codemode.mcp import requests
from codemode.mcp.connection import Connection, OnNotice
from codemode.mcp.gateway.rules import Rules
from codemode.mcp.provider import MCPProvider
from codemode.mcp.requests import Data
from codemode.mcp.servers import permission_for

with needs_extra("mcp"):
    from mcp import Client, MCPError, types
    from mcp.shared.uri_template import InvalidUriTemplate, UriTemplate

_LIST_SECONDS = 20


class Kind(NamedTuple):
    capability: str
    items: str
    """The field of a list's result."""
    key: str
    """The field of an item by which a client asks for it."""
    list_page: Callable[..., Awaitable[object]]
    tool: str
    """The name under which `--allow`, `--deny` and `--ask` govern it."""

    def prefix(self, server: str) -> str:
        return f"{server}__" if self.key == "name" else f"codemode://{quote(server, safe='')}/"


RESOURCES = Kind("resources", "resources", "uri", Client.list_resources, "read_resource")
TEMPLATES = RESOURCES._replace(
    items="resourceTemplates", key="uriTemplate", list_page=Client.list_resource_templates
)
PROMPTS = Kind("prompts", "prompts", "name", Client.list_prompts, "get_prompt")


class Passthrough:
    def __init__(self, providers: Sequence[MCPProvider], rules: Rules) -> None:
        self._providers, self._rules = providers, rules
        self._listed: dict[tuple[Kind, str], set[str]] = {}
        """What each server last listed, for routing."""

    def __bool__(self) -> bool:
        return bool(self._providers)

    def connections(self) -> Iterator[Connection]:
        for provider in self._providers:
            yield from provider._connections.values()

    def listen(self, on_notice: OnNotice) -> None:
        """Before the servers start."""
        for provider in self._providers:
            provider._serve_through(on_notice)

    def names(self) -> list[str]:
        """Those that a pattern may match here, beside the names of tools."""
        return [f"{each.name}__{PROMPTS.tool}" for each in self.connections()]

    def offers(self, connection: Connection, kind: Kind) -> bool:
        """Nobody could be asked about a request that is no call, so `--ask` hides it too.

        So does `--ask-after`, since no conversation would note the read.
        """
        name = f"{connection.name}__{kind.tool}"
        is_free = self._rules.permits(name) and not self._rules.asks(name)
        is_free &= not restricting(self._rules.ask_after, name)
        # A list of the tools to keep says nothing of these, and only a user picks a prompt.
        own = permission_for(replace(connection.server, include=None), kind.tool, connection.name)
        is_free &= own != "deny" and (own != "ask" or kind is PROMPTS)
        return is_free and kind.capability in connection.capabilities

    async def items(self, kind: Kind) -> list[Data]:
        """A server that fails to list them costs only its own."""
        lists: dict[Connection, list[Data]] = {each: [] for each in self._offering(kind)}

        async def fetch(connection: Connection) -> None:
            try:
                with anyio.fail_after(_LIST_SECONDS):
                    items = await connection.call(
                        partial(requests.list_items, kind.list_page, kind.items)
                    )
            except (ToolError, TimeoutError) as error:
                log.warning("The %s of %r are left out: %s", kind.items, connection.name, error)
                return
            items = [item for item in items if isinstance(item.get(kind.key), str)]
            self._listed[kind, connection.name] = {item[kind.key] for item in items}
            lists[connection] = await connection.redacted(items)

        async with anyio.create_task_group() as tasks:
            for connection in lists:
                tasks.start_soon(fetch, connection)
        merged: list[Data] = []
        for connection, items in lists.items():
            taken = {item[kind.key] for item in merged}
            for item in items:
                prefix = kind.prefix(connection.name) if item[kind.key] in taken else ""
                merged.append({"name": item[kind.key]} | item | {kind.key: prefix + item[kind.key]})
        return merged

    async def ask(
        self, kind: Kind, key: str, send: Callable[[str, Client], Awaitable[Data]]
    ) -> Data:
        """Give what `send(key, client)` gets from the server that has this resource or prompt."""
        failure = ToolError(f"No server behind the gateway has {key[:200]!r}.")
        for connection, own_key in await self._owners(kind, key):
            try:
                result: Data = await connection.redacted(
                    await connection.call(partial(send, own_key))
                )
            except ToolError as error:
                failure = error
            else:
                if send is requests.subscribe:
                    connection.subscriptions.add(own_key)
                return result
        raise MCPError(types.INVALID_PARAMS, failure.message, failure.data)

    def _offering(self, kind: Kind) -> list[Connection]:
        return [each for each in self.connections() if self.offers(each, kind)]

    async def _owners(self, kind: Kind, key: str) -> list[tuple[Connection, str]]:
        offering = self._offering(kind)
        if not any(self._has(each, kind, key) for each in offering):
            for each in offering:
                if key.startswith(prefix := kind.prefix(each.name)):
                    return [(each, key.removeprefix(prefix))]
            if len(offering) > 1:
                for each_kind in (PROMPTS,) if kind is PROMPTS else (RESOURCES, TEMPLATES):
                    await self.items(each_kind)
        owners = [each for each in offering if self._has(each, kind, key)][:1]
        if not owners and (kind is not PROMPTS or len(offering) == 1):
            owners = offering  # What a tool links to need not be listed, so each server is tried.
        return [(each, key) for each in owners]

    def _has(self, connection: Connection, kind: Kind, key: str) -> bool:
        if key in self._listed.get((kind, connection.name), ()):
            return True
        templates = () if kind is PROMPTS else self._listed.get((TEMPLATES, connection.name), ())
        for template in templates:
            with suppress(InvalidUriTemplate):  # A completion names the template itself.
                if key == template or UriTemplate.parse(template).match(key) is not None:
                    return True
        return False
