"""Serves many clients over streamable HTTP."""

import ipaddress
import os
import secrets
import socket
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

import anyio

from codemode._core.util.extras import needs_extra
from codemode._core.util.files import read_text
from codemode.mcp.gateway.gateway import Gateway
from codemode.mcp.gateway.resources import Context, is_stateless
from codemode.mcp.gateway.server import mcp_server

with needs_extra("mcp"):
    import uvicorn
    from mcp.server.transport_security import TransportSecuritySettings
    from sse_starlette.sse import AppStatus
    from starlette.datastructures import Headers
    from starlette.responses import PlainTextResponse
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

TOKEN_VARIABLE = "CODEMODE_TOKEN"

# Not from XDG_STATE_HOME, which one way of starting the gateway may have and the next lack.
_TOKEN_FILE = "~/.local/state/codemode/gateway-token"
_TOKEN_VERSION = "cm1_"
_MIN_TOKEN_LENGTH = 16
_SESSION_HEADER = "mcp-session-id"


@dataclass(frozen=True, slots=True)
class Endpoint:
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def read(cls, text: str) -> Self:
        """From `PORT` or `ADDRESS:PORT`. Raises `ValueError` before anything is bound."""
        host, _, port = text.rpartition(":")
        try:
            host = "127.0.0.1" if host in ("", "localhost") else host.strip("[]")
            endpoint = cls(ipaddress.ip_address(host), int(port))
        except ValueError:
            raise ValueError("write a port, or an IP address and a port: 127.0.0.1:8765.") from None
        if not 0 <= endpoint.port <= 65535:
            raise ValueError("a port is from 0 to 65535.")
        return endpoint

    @property
    def host(self) -> str:
        return f"[{self.address}]" if self.address.version == 6 else str(self.address)

    def listen(self) -> socket.socket:
        family = socket.AF_INET6 if self.address.version == 6 else socket.AF_INET
        listener = socket.create_server((str(self.address), self.port), family=family)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
        return listener


def read_token() -> str:
    """Give the variable's token, or else the user's own, which is made on first use."""
    source, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE)
    if token is None:
        source = str(path := Path(_TOKEN_FILE).expanduser())
        try:
            token = _kept_token(path)
        except OSError as error:
            raise ValueError(
                f"no token can be kept in {path}: {error.strerror}. Set {TOKEN_VARIABLE} instead."
            ) from error
    if len(token) < _MIN_TOKEN_LENGTH or not all("!" <= letter <= "~" for letter in token):
        raise ValueError(
            f"{source} needs {_MIN_TOKEN_LENGTH} or more ASCII characters, with no spaces. "
            "Remove it, and a token is made for you."
        )
    return token


def _kept_token(path: Path) -> str:
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # It appears whole and private, and of two gateways that start at once, one wins.
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft, suppress(FileExistsError):
            print(_TOKEN_VERSION + secrets.token_hex(24), file=draft, flush=True)
            os.link(draft.name, path)
    if path.stat().st_mode & 0o077:
        raise ValueError(f"other users may have read {path}. Delete it, and a new token is made.")
    return read_text(path).strip()


def http_transport(
    gateway: Gateway, endpoint: Endpoint, listener: socket.socket, token: str
) -> Callable[[], Awaitable[None]]:
    """It serves until cancelled."""
    app = mcp_server(gateway, _client_of).streamable_http_app(
        transport_security=_security(endpoint), session_idle_timeout=gateway.idle_seconds
    )
    config = uvicorn.Config(
        _Middleware(app, gateway, token),
        interface="asgi3",
        log_config=None,
        access_log=False,
        ws="none",
        timeout_graceful_shutdown=1,
    )
    return partial(_serve, _Uvicorn(config), listener)


async def _serve(server: uvicorn.Server, listener: socket.socket) -> None:
    async def stop_when_cancelled() -> None:
        try:
            await anyio.sleep_forever()
        finally:
            server.should_exit = AppStatus.should_exit = True  # The second ends open streams.

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(stop_when_cancelled)
        with anyio.CancelScope(shield=True):
            await server.serve([listener])
        tasks.cancel_scope.cancel()


class _Uvicorn(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()  # It would raise them again, before our children are stopped.


@dataclass(frozen=True, slots=True)
class _Middleware:
    """Checks the token, and ends a conversation when its client ends the session."""

    app: ASGIApp
    gateway: Gateway
    token: str = field(repr=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        if not self._admits(headers.get("authorization", "")):
            advice = "Send the header Authorization: Bearer <token>."
            refusal = PlainTextResponse(advice, 401, {"WWW-Authenticate": "Bearer"})
            await refusal(scope, receive, send)
            return

        async def watch(message: Message) -> None:
            if message.get("status") == 200:
                self.gateway.clients.end_session(headers.get(_SESSION_HEADER, ""))
            await send(message)

        await self.app(scope, receive, watch if scope["method"] == "DELETE" else send)

    def _admits(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        is_right = secrets.compare_digest(given.strip().encode(), self.token.encode())
        return is_right and scheme.lower() == "bearer"


def _client_of(ctx: Context) -> str | None:
    # The SDK issues and checks session ids only on the handshake protocols.
    if is_stateless(ctx) or ctx.request is None:
        return None
    session_id: str | None = ctx.request.headers.get(_SESSION_HEADER)
    return session_id


def _security(endpoint: Endpoint) -> TransportSecuritySettings:
    if not endpoint.address.is_loopback:
        # Its names are unknown here, so the token stands in for Host. No web page is let in.
        return TransportSecuritySettings(validate_host=False, allowed_origins=[])
    names = {endpoint.host, "127.0.0.1", "localhost", "[::1]"}
    hosts = [*names, *(f"{name}:*" for name in names)]
    return TransportSecuritySettings(
        allowed_hosts=hosts, allowed_origins=[f"http://{host}" for host in hosts]
    )
