"""Offers the tools of MCP servers to cells."""

import inspect
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from codemode import Provider, Tool, ToolContext, ToolError
from codemode._core.catalog.names import alias_of
from codemode._core.catalog.patterns import ToolPatterns
from codemode._core.tools.tool import MAX_NAME_LENGTH
from codemode._core.tools.values import to_json_data
from codemode._core.util.tasks import Tasks, log
from codemode.mcp.relay import Relay, current_relay
from codemode.mcp.results import RESOURCE_TOOLS, error_message, result_schema, unwrapped
from codemode.mcp.secrets import LogRedaction, redactor_for
from codemode.mcp.servers import MAX_SERVER_NAME, Server

if TYPE_CHECKING:
    from codemode.mcp.connection import Connection, Definitions, OnNotice

_MAX_INSTRUCTIONS = 8_000
_ALWAYS_ASKS = "anthropic/requiresUserInteraction"
_NAMES_IN_SCHEMAS = ("name", "type", "required", "enum", "const", "$ref")


@dataclass(frozen=True, slots=True, kw_only=True)
class ServerStatus:
    """The state of one server, as `MCPProvider.status` gives it."""

    is_up: bool
    error: str | None
    """Why it is down, with the end of its stderr."""
    tools: tuple[Tool, ...]
    """As last listed, less those filtered out."""
    definitions: tuple[dict[str, Any], ...]
    """The same tools as the server defines them, with the protocol's field names."""
    left_out: Mapping[str, str] = field(default_factory=dict)
    """The tools that no cell could use, each with the reason."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Progress:
    """A server's report on a call that is running."""

    tool: str
    context: ToolContext
    progress: float
    total: float | None
    message: str | None


class OpenWorldTool(Tool):
    """One marked `openWorldHint`. Even if it only reads, its arguments can carry data out."""


class MCPProvider(Provider):
    """The tools of MCP servers, each named `<server>__<tool>`.

    Args:
        unwrap: If false, calls give the protocol's envelope, and `isError` does not reject.
        include: Patterns of the full names to offer, like `git__*`. `None` offers all.
        exclude: Patterns of full names to leave out.
        overrides: For each pattern of full names, keyword options of `Tool`. Later ones win.
        on_progress: Is called with each progress report. It may be async.
    """

    _lists_every_tool = True

    def __init__(
        self,
        servers: Mapping[str, Server],
        *,
        unwrap: bool = True,
        include: Iterable[str] | None = None,
        exclude: Iterable[str] = (),
        overrides: Mapping[str, Mapping[str, Any]] | None = None,
        on_progress: Callable[[Progress], Awaitable[None] | None] | None = None,
    ) -> None:
        # Here, so that importing this module is quick and needs no extra.
        from codemode.mcp.connection import Connection

        _check_servers(servers)
        if on_progress is not None and not callable(on_progress):
            raise TypeError(f"on_progress is a function of one Progress, not {on_progress!r}.")
        self._servers: dict[str, Server] = dict(servers)
        self._unwrap, self._on_progress = unwrap, on_progress
        self._patterns = ToolPatterns(include, exclude, overrides)
        self._approval_rules = self._patterns.approval_rules
        self._redactor = redactor_for(self._servers.values())
        self._log_redaction = LogRedaction(self._redactor)
        self._new_connection = Connection
        self._on_notice: OnNotice | None = None
        self._tasks = Tasks()
        self._connections: dict[str, Connection] = {}
        self._described: tuple[Tool, ...] = ()
        self._available: tuple[Tool, ...] | None = None
        self._cache: dict[str, tuple[object, dict[Tool, dict[str, Any]]]] = {}

    @classmethod
    def from_config(cls, path: str | os.PathLike[str], **options: Any) -> Self:
        """Take the servers from an MCP client's config file."""
        from codemode.mcp.config import read_config

        return cls(read_config(path), **options)

    async def start(self) -> None:
        """Start the servers side by side. One that fails does not raise: see `status`."""
        self._log_redaction.install()
        self._cache.clear()
        self._connections = {
            name: self._new_connection(
                name, server, self._redactor, self._invalidate, self._on_notice
            )
            for name, server in sorted(self._servers.items())
        }
        try:
            for connection in self._connections.values():
                self._tasks.spawn(connection.run)
            for connection in self._connections.values():
                await connection.tried.wait()
        except BaseException:
            await self.aclose()
            raise
        # Only each server's first list is described, so that timing cannot change the description.
        self._described = tuple(
            tool for c in self._connections.values() for tool in self._tools(c, c.first_definitions)
        )

    def described_tools(self) -> Sequence[Tool]:
        return self._described

    def available_tools(self) -> Sequence[Tool]:
        if self._available is None:
            self._available = tuple(
                tool
                for c in self._connections.values()
                for tool in (
                    self._placeholder(c) if c.definitions is None else self._tools(c, c.definitions)
                )
            )
        return self._available

    async def aclose(self) -> None:
        try:
            await self._tasks.aclose()
        finally:
            self._log_redaction.remove()

    def status(self) -> dict[str, ServerStatus]:
        """Report how each server stands now."""
        return {name: self._status(self._connections.get(name)) for name in self._servers}

    def _status(self, connection: "Connection | None") -> ServerStatus:
        if connection is None:
            return ServerStatus(is_up=False, error="it was not started.", tools=(), definitions=())
        listed = connection.definitions or ()
        names = {f"{connection.name}__{definition['name']}" for definition in listed}
        tools = {
            t: shown for t, shown in self._tools(connection, listed).items() if t.name in names
        }
        return ServerStatus(
            is_up=connection.is_up,
            error=connection.report,
            tools=tuple(tools),
            definitions=tuple(tools.values()),
            left_out={each["name"]: reason for each in listed if (reason := _why_not(each))},
        )

    def _serve_through(self, on_notice: "OnNotice") -> None:
        """Tell servers that their questions can reach a user. Call it before `start`."""
        self._on_notice = on_notice

    def _may_supply(self, name: str) -> bool:
        return "__" in name

    def _why_missing(self, name: str) -> str | None:
        for server, connection in self._connections.items():
            is_its = name.startswith((f"{server}__", f"{alias_of(server)}__"))
            if is_its and connection.definitions is None and connection.error:
                return f"MCP server {server!r} is down: {connection.error}"
        return None

    def _invalidate(self) -> None:
        self._available = None

    def _tools(self, connection: "Connection", listed: "Definitions") -> dict[Tool, dict[str, Any]]:
        """Give each tool with its definition. They are made again only if the list has changed."""
        has_resources = "resources" in connection.capabilities
        source = listed, has_resources, connection.instructions
        if (cached := self._cache.get(connection.name)) and cached[0] == source:
            return cached[1]
        taken = {definition["name"] for definition in listed}
        ours = [each for each in RESOURCE_TOOLS if has_resources and each["name"] not in taken]
        instructions, tools = self._instructions(connection), {}
        for definition in *listed, *ours:
            own_name = definition["name"]
            name = f"{connection.name}__{own_name}"
            is_denied = connection.permission(own_name) == "deny"
            if len(name) > MAX_NAME_LENGTH:
                log.warning("The MCP tool %.80r is left out, as its name is too long.", name)
            elif self._patterns.offers(name) and not is_denied and not _why_not(definition):
                shown = self._redactor.data(definition, names=_NAMES_IN_SCHEMAS)
                tool = self._tool(connection, own_name, shown, is_ours=own_name not in taken)
                tool._instructions, tool._mask = instructions, self._redactor.used_mask
                tools[tool] = shown
        self._cache[connection.name] = source, tools
        return tools

    def _instructions(self, connection: "Connection") -> str:
        text = self._redactor.text(connection.instructions)
        if len(text) > _MAX_INSTRUCTIONS:
            text = f"{text[:_MAX_INSTRUCTIONS]}… [cut at {_MAX_INSTRUCTIONS:,} characters]"
        # Quoted, so that it cannot pass for our own words.
        quoted = "".join(f"\n> {line}".rstrip(" ") for line in text.splitlines())
        return quoted and f"The server of the `{alias_of(connection.name)}__` tools says:{quoted}"

    def _tool(
        self, connection: "Connection", own_name: str, definition: dict[str, Any], *, is_ours: bool
    ) -> Tool:
        name, unwrap = f"{connection.name}__{own_name}", self._unwrap or is_ours
        overrides, hints = self._patterns.options(name), definition.get("annotations", {})
        is_read_only = overrides.get("read_only", hints.get("readOnlyHint") is True)
        call = self._get_resources if is_ours else self._call
        handler = partial(call, connection, own_name)
        options: dict[str, Any] = {
            "output_schema": result_schema(definition.get("outputSchema"), unwrap=unwrap),
            "concurrency": "parallel" if is_read_only else "cell",
            "destructive": not is_read_only,
            "read_only": is_read_only and overrides.get("idempotent", True),  # It implies that.
        }
        permission = connection.permission(own_name)
        if (
            permission == "ask"
            or (permission == "ask_writes" and not is_read_only)
            or definition.get("_meta", {}).get(_ALWAYS_ASKS) is True
        ):
            options["approval"] = True
        options |= overrides
        description = definition.get("description") or definition.get("title", "")
        kind = OpenWorldTool if hints.get("openWorldHint") is True else Tool
        return kind(name, description, definition["inputSchema"], handler, **options)

    def _placeholder(self, connection: "Connection") -> list[Tool]:
        """Make the one tool of a server that has never answered, which says what is wrong."""

        async def check(args: Any, ctx: ToolContext) -> str:
            await connection.ready()
            return "The server is up. ALL_TOOLS lists its tools."

        name = f"{connection.name}__server_is_down"
        description = f"MCP server {connection.name!r} is down: {connection.error}"
        schema = {"type": "object", "properties": {}}
        is_offered = connection.error and self._patterns.offers(name)
        tool = Tool(name, description, schema, check, destructive=True, read_only=True)
        return [tool] if is_offered else []

    async def _call(self, connection: "Connection", tool: str, args: Any, ctx: ToolContext) -> Any:
        from codemode.mcp.requests import call_tool

        relay = current_relay.get()
        report = partial(self._report, relay, f"{connection.name}__{tool}", ctx)
        send = partial(
            call_tool, tool, to_json_data(args), report if self._on_progress or relay else None
        )
        envelope = await connection.call(send)
        if not self._unwrap:
            return await connection.redacted(envelope)
        if envelope.get("isError"):
            failure = [error_message(envelope), envelope.get("structuredContent")]
            raise ToolError(*await connection.redacted(failure))
        return await connection.redacted(await unwrapped(envelope))

    async def _get_resources(
        self, connection: "Connection", tool: str, args: Any, ctx: ToolContext
    ) -> Any:
        from codemode.mcp.requests import list_resources, read_resource

        send = partial(read_resource, args["uri"]) if tool == "read_resource" else list_resources
        return await connection.redacted(await connection.call(send))

    async def _report(
        self,
        relay: Relay | None,
        tool: str,
        ctx: ToolContext,
        progress: float,
        total: float | None,
        message: str | None,
    ) -> None:
        message = self._redactor.data(message)
        if relay:
            relay.progress(progress, total, message)
        if self._on_progress is None:
            return
        report = Progress(tool=tool, context=ctx, progress=progress, total=total, message=message)
        try:
            if inspect.isawaitable(pending := self._on_progress(report)):
                await pending
        except Exception:
            log.exception("on_progress failed for %r", tool)


def _why_not(definition: dict[str, Any]) -> str | None:
    ui = definition.get("_meta", {}).get("ui")
    audience = ui.get("visibility") if isinstance(ui, dict) else None
    if isinstance(audience, list | str) and "model" not in audience:
        return "its server keeps it from the model"
    if definition.get("execution", {}).get("taskSupport") == "required":
        return "it can only be run as a task, which codemode does not do"
    return None


def _check_servers(servers: object) -> None:
    if not isinstance(servers, Mapping):
        raise TypeError("MCPProvider takes a dict of servers by name. For a file, use from_config.")
    for name, server in servers.items():
        if not isinstance(name, str) or not 0 < len(name) <= MAX_SERVER_NAME:
            raise ValueError(
                f"A server's name has 1 to {MAX_SERVER_NAME} characters, not {name!r}."
            )
        if not isinstance(server, Server):
            kind = type(server).__name__
            raise TypeError(f"Server {name!r} must be a StdioServer or HttpServer, not a {kind}.")
