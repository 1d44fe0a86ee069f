"""The transports of a server at a URL: streamable HTTP, and the old HTTP+SSE."""

import json
import re
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

import anyio
import anyio.lowlevel
from anyio.abc import ObjectReceiveStream

from codemode._core.util.extras import needs_extra
from codemode._core.util.http import UNPROXIED
from codemode._core.util.parsing import SMALL_BYTES, TooManyValues, ValueCounter, exact_number
from codemode._core.util.steps import offload, step
from codemode.mcp.credentials import Credentials
from codemode.mcp.link import MAX_MESSAGE_BYTES, Link, MessageTooLarge
from codemode.mcp.replies import holds_data, marked_if_garbled
from codemode.mcp.servers import HttpServer

with needs_extra("mcp"):
    import httpx2
    from mcp.client.sse import sse_client
    from mcp.client.streamable_http import streamable_http_client

_PROBE = "codemode_probe"
_LONG_NUMBER = re.compile(rb"\d[\d.]{14}|\d[eE][+-]?\d{3}")
# An event's other fields, and strings, match too, so that what is inside them is left alone.
_NUMBER = re.compile(
    rb'(?m)^(?:id|event)?:.*|"(?:[^"\\]++|\\.)*+"?|-?\d++((?:\.\d++)?(?:[eE][+-]?\d++)?)'
)
_EVENT_END = re.compile(rb"\n\r?\n|\r\r")


@asynccontextmanager
async def open_http(server: HttpServer, credentials: Credentials, link: Link) -> AsyncIterator[Any]:
    http = _new_client(server, credentials, link, is_sse=False)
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


@asynccontextmanager
async def open_sse(server: HttpServer, credentials: Credentials, link: Link) -> AsyncIterator[Any]:
    def new_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
        return _new_client(server, credentials, link, is_sse=True)

    async with sse_client(
        server.url, httpx_client_factory=new_client, max_sse_event_size=MAX_MESSAGE_BYTES
    ) as (incoming, outgoing):
        yield _Events(incoming, link), outgoing


class _Events(ObjectReceiveStream[Any]):
    """The session lasts as long as its event stream, and the SDK tells nobody when that ends."""

    def __init__(self, messages: Any, link: Link) -> None:
        self._messages, self._link = messages, link

    async def receive(self) -> Any:
        try:
            return await self._messages.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            self._link.lose("it closed its event stream")
            raise anyio.EndOfStream from None

    async def aclose(self) -> None:
        await self._messages.aclose()


def _new_client(
    server: HttpServer, credentials: Credentials, link: Link, *, is_sse: bool
) -> httpx2.AsyncClient:
    async def note_status(response: httpx2.Response) -> None:
        if response.request.extensions.get(_PROBE):
            return
        if is_sse or response.request.method == "POST":  # The SDK's errors leave the status out.
            status = f"HTTP {response.status_code} {response.reason_phrase}"
            link.http_error = status if response.is_error else None
            if response.status_code == 401:
                link.http_error = f"{status}. {credentials.advice()}"
            may_retry = credentials.auth and response.status_code in (401, 403)
            if is_sse and link.http_error and not may_retry:
                link.lose(link.http_error)  # The SDK then sends nothing more, and says nothing.
            if response.status_code == 400 and await _is_forgotten(http, response.request):
                response.status_code = 404  # As the specification has it, and the SDK expects.

    http = httpx2.AsyncClient(
        headers=dict(server.headers),
        timeout=httpx2.Timeout(None, connect=server.startup_seconds),
        auth=credentials.auth,
        mounts=UNPROXIED,
        event_hooks={
            "request": [credentials.note] if credentials.auth else [],
            "response": [note_status, _limit_body],
        },
    )
    return http


async def _is_forgotten(http: httpx2.AsyncClient, refused: httpx2.Request) -> bool:
    """Say whether a 400 was about the session. If so, a faultless request gets one too."""
    if "mcp-session-id" not in refused.headers:
        return False
    names = ("accept", "mcp-session-id", "mcp-protocol-version")
    probe = http.stream(
        "POST",
        refused.url,
        headers={name: refused.headers[name] for name in names if name in refused.headers},
        json={"jsonrpc": "2.0", "id": uuid.uuid4().hex, "method": "tools/list"},
        extensions={_PROBE: True},
    )
    with suppress(httpx2.HTTPError):
        async with probe as response:
            return response.status_code in (400, 404)
    return False


async def _limit_body(response: httpx2.Response) -> None:
    """Bound a reply. The SDK would parse one of any size, and unpack it without a pause."""
    original = httpx2.Response(
        response.status_code,
        headers=response.headers,
        stream=response.stream,
        request=response.request,
    )
    response.headers.pop("content-encoding", None)
    response.stream = _LimitedBody(original)


async def with_exact_numbers(message: bytes | bytearray) -> bytes:
    """Quote the decimals that no float holds. The SDK parses the message, and would round them."""

    def exact(found: re.Match[bytes]) -> bytes:
        step()
        return json.dumps(exact_number(found[0].decode())).encode() if found[1] else found[0]

    def rewrite() -> bytes:
        is_long = holds_data(message) and _LONG_NUMBER.search(message)
        return bytes(_NUMBER.sub(exact, message) if is_long else message)

    return await offload(rewrite, len(message))


class _LimitedBody(httpx2.AsyncByteStream):
    """A body, unpacked. In an event stream, the limits hold for each event."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        self._has_events = "text/event-stream" in response.headers.get("content-type", "").lower()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        held, values = bytearray(), ValueCounter()  # Of one event, or else of the whole body.
        async with aclosing(self._response.aiter_bytes()) as pieces:
            async for whole in pieces:
                for start in range(0, len(whole), SMALL_BYTES):
                    seen = len(held)
                    held += whole[start : start + SMALL_BYTES]
                    while self._has_events and (end := _EVENT_END.search(held, seen - 2)):
                        event, values, seen = bytes(held[: end.end()]), ValueCounter(), 0
                        del held[: len(event)]
                        yield await with_exact_numbers(marked_if_garbled(event))
                    try:
                        if len(held) > MAX_MESSAGE_BYTES:
                            raise MessageTooLarge
                        values.feed(held[seen:])
                    except (MessageTooLarge, TooManyValues) as excess:
                        raise httpx2.ReadError(f"it sent a message of {excess}") from None
                    await anyio.lowlevel.checkpoint()
        yield await with_exact_numbers(marked_if_garbled(held))

    async def aclose(self) -> None:
        await self._response.aclose()
