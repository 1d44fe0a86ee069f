"""The streamable HTTP transport: a server at a URL."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from codemode._util.extras import needs_extra
from codemode.mcp.link import MAX_MESSAGE_BYTES, Link
from codemode.mcp.servers import HttpServer

with needs_extra("mcp"):
    import httpx2
    from mcp.client.streamable_http import streamable_http_client


@asynccontextmanager
async def open_http(server: HttpServer, link: Link) -> AsyncIterator[Any]:
    async def note_status(response: httpx2.Response) -> None:
        if response.request.method == "POST":  # The SDK's errors leave the status out.
            status = f"HTTP {response.status_code} {response.reason_phrase}"
            link.http_error = status if response.is_error else None

    http = httpx2.AsyncClient(
        headers=dict(server.headers),
        timeout=httpx2.Timeout(None, connect=server.startup_seconds),
        event_hooks={"response": [note_status]},
    )
    try:
        async with streamable_http_client(
            server.url,
            http_client=http,
            max_sse_event_size=MAX_MESSAGE_BYTES,
            keep_open_on_network_error=True,
        ) as streams:
            yield streams
    finally:
        with anyio.CancelScope(shield=True), suppress(httpx2.HTTPError):
            await http.aclose()
