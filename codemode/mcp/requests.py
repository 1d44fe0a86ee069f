"""Sends requests through the SDK's client, and takes each result before the SDK checks it.

The SDK refuses a whole list or result for one irregular part, and checks a large one twice over
without a pause. So its middleware hands it an empty result, and we read the real one.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, TypeAlias

import anyio

from codemode._core.tools.values import is_small
from codemode._core.util.extras import needs_extra
from codemode._core.util.steps import in_steps
from codemode._core.util.tasks import log
from codemode.mcp import replies

with needs_extra("mcp"):
    import mcp_types as types
    from mcp import Client
    from mcp.shared.dispatcher import ProgressFnT
    from mcp.shared.exceptions import MCPError

Data: TypeAlias = dict[str, Any]

_MAX_ITEMS = 10_000
_MAX_PAGES = 1_000
_ITEMS_OF = {
    "tools/list": "tools",
    "tools/call": "content",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
    "resources/read": "contents",
    "prompts/list": "prompts",
    "prompts/get": "messages",
}

_taken = ContextVar[list[Data]]("codemode_mcp_results")


class Middleware:
    """For one attempt to connect."""

    def __init__(self, probe_seconds: float) -> None:
        self._probe_seconds: float | None = probe_seconds

    async def __call__(self, message: Any, call_next: Callable[[Any], Awaitable[Data]]) -> Data:
        if message.method == "server/discover":
            # At an error the SDK sends the handshake. A new server that was only slow to start
            # refuses that, and is probed again with no hurry.
            seconds, self._probe_seconds = self._probe_seconds, None
            with anyio.move_on_after(seconds):
                return await call_next(message)
            raise MCPError(types.METHOD_NOT_FOUND, "it did not answer server/discover")
        result = await call_next(message)
        if message.method == "initialize":
            return replies.read_handshake(result)
        key = _ITEMS_OF.get(message.method)
        if key is None or result.get("resultType") == "input_required":
            return result
        if key != "tools" and replies.GARBLED in result:  # A description can spare a letter.
            raise MCPError(types.PARSE_ERROR, "its reply is not UTF-8, so letters would be lost")
        _taken.get([]).append(result)
        items = _for_headers(result.get("tools")) if key == "tools" else []
        return {key: items, "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}


def _for_headers(tools: Any) -> list[Data]:
    """List the tools for the SDK, which copies the arguments that a schema marks into headers."""
    listed = []
    for tool in filter(None, map(replies.read_tool, tools if isinstance(tools, list) else ())):
        fields = tool["inputSchema"].get("properties", {})
        properties = {name: field for name, field in fields.items() if isinstance(field, dict)}
        schema = {"type": "object", "properties": properties}
        listed.append({"name": tool["name"], "inputSchema": schema})
    return listed


async def result_of(request: Awaitable[object]) -> Data:
    results: list[Data] = []
    token = _taken.set(results)
    try:
        await request
    finally:
        _taken.reset(token)
    return results[-1]


async def all_pages(list_page: Callable[..., Awaitable[object]], key: str) -> list[Any]:
    """Read a whole list. Some servers end with an empty cursor, or with their last one again."""
    items: list[Any] = []
    names: set[str] = set()
    cursors: list[str | None] = [None]
    for _ in range(_MAX_PAGES):
        try:
            page = await result_of(list_page(cursor=cursors[-1]))
        except MCPError as error:
            if cursors[-1] == "" and error.code != types.CONNECTION_CLOSED:
                return items
            raise
        listed = page[key] if isinstance(page.get(key), list) else []
        items += (new := [item for item in listed if _identity(item) not in names])
        names.update(map(_identity, new))
        if len(items) > _MAX_ITEMS:
            break
        cursor = page.get("nextCursor")
        if cursor is None or cursor is False or (str(cursor) in cursors and not new):
            return items
        cursors.append(str(cursor))
    raise ValueError(f"its list goes on past {_MAX_ITEMS:,} {key} or {_MAX_PAGES:,} pages")


def _identity(item: Any) -> str:
    fields = item if isinstance(item, dict) else {}
    return str(fields.get("uri") or fields.get("uriTemplate") or fields.get("name") or item)


async def list_items(
    list_page: Callable[..., Awaitable[object]], key: str, client: Client
) -> list[Data]:
    """List resources, templates or prompts. A server that has one kind often lacks the next."""
    try:
        items = await all_pages(partial(list_page, client), key)
    except MCPError as error:
        if error.code == types.METHOD_NOT_FOUND:
            return []
        raise
    return [item for item in items if isinstance(item, dict)]


async def list_resources(client: Client) -> Data:
    pages = {
        "resources": Client.list_resources,
        "resourceTemplates": Client.list_resource_templates,
    }
    return {key: await list_items(list_page, key, client) for key, list_page in pages.items()}


async def read_resource(uri: str, client: Client) -> Data:
    return {"contents": (await result_of(client.read_resource(uri))).get("contents") or []}


async def subscribe(uri: str, client: Client) -> Data:
    request = types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri))
    return replies.as_data(await client.session.send_request(request, types.EmptyResult))


async def list_tools(client: Client, server: str) -> tuple[Data, ...]:
    try:
        listed = await all_pages(client.list_tools, "tools")
    except MCPError as error:
        if error.code == types.METHOD_NOT_FOUND and not client.server_capabilities.tools:
            return ()
        raise
    tools = list(filter(None, map(replies.read_tool, listed)))
    if nameless := len(listed) - len(tools):
        log.warning("MCP server %r lists %d tool(s) with no name.", server, nameless)
    return tuple(sorted(tools, key=lambda tool: tool["name"]))


async def call_tool(
    tool: str, arguments: Data, on_progress: ProgressFnT | None, client: Client
) -> Data:
    result = await result_of(client.call_tool(tool, arguments, None, on_progress))
    read = partial(replies.read_envelope, result)
    return read() if is_small(result) else await in_steps(read)
