"""An MCP server that is its own authorization server, made of the official SDK's parts.

Its user agrees at once. A refresh token works once, and spending it again revokes everything.
"""

import secrets
import socket
import threading
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.routes import build_metadata
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthToken
from sse_starlette.sse import AppStatus
from starlette.responses import Response

# Or the end of one server would end the streams of all later ones in this process.
AppStatus.disable_automatic_graceful_drain()


class Authority:
    def __init__(self, origin):
        self.origin, self.url = origin, f"{origin}/mcp"
        self.clients, self.codes, self.access, self.refresh = {}, {}, {}, {}
        self.issued, self.counts = [], Counter()
        self.lifetime, self.declines, self.extra_scope = 3600, False, None
        self.is_like_entra = False
        """It does not list PKCE, and it refuses `resource`."""
        self.may_refresh = threading.Event()
        self.may_refresh.set()

    def revoke_all(self):
        self.access.clear()
        self.refresh.clear()

    def issue(self, client_id, scopes):
        access, refresh = secrets.token_urlsafe(), secrets.token_urlsafe()
        self.issued += access, refresh
        grant = {"client_id": client_id, "scopes": scopes, "resource": self.url}
        self.access[access] = provider.AccessToken(token=access, **grant)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **grant)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=self.lifetime)

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client.model_copy(update={"scope": "read write"})

    async def authorize(self, client, params):
        code = provider.AuthorizationCode(
            code=secrets.token_hex(),
            client_id=client.client_id,
            expires_at=time.time() + 60,
            **params.model_dump(exclude={"state"}),
        )
        self.codes[code.code] = code
        answer = {"error": "access_denied"} if self.declines else {"code": code.code}
        if self.is_like_entra and params.resource:
            answer = {"error": "invalid_target"}
        return provider.construct_redirect_uri(str(code.redirect_uri), state=params.state, **answer)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def exchange_authorization_code(self, client, code):
        return self.issue(client.client_id, code.scopes)

    async def load_refresh_token(self, client, token):
        if token not in self.refresh:
            self.revoke_all()
        return self.refresh.get(token)

    async def exchange_refresh_token(self, client, token, scopes):
        del self.refresh[token.token]
        self.counts["refresh"] += 1
        await anyio.to_thread.run_sync(self.may_refresh.wait, 30)
        return self.issue(client.client_id, scopes)

    async def load_access_token(self, token):
        self.counts["refused"] += token not in self.access
        return self.access.get(token)

    async def revoke_token(self, token):
        self.revoke_all()


def _app(authority, is_sse, can_register):
    settings = AuthSettings(
        issuer_url=authority.origin,
        resource_server_url=authority.url,
        validate_token_resource=True,
        required_scopes=["read"],
        client_registration_options=ClientRegistrationOptions(enabled=can_register),
        revocation_options=RevocationOptions(enabled=True),
    )
    server = MCPServer("crm", auth_server_provider=authority, auth=settings, log_level="CRITICAL")

    @server.tool()
    def whoami() -> str:
        authority.counts["call"] += 1
        return f"{get_access_token().client_id} with {get_access_token().token}"

    app = server.sse_app(sse_path="/mcp") if is_sse else server.streamable_http_app()

    async def front(scope, receive, send):
        header = dict(scope.get("headers", ())).get(b"authorization", b"").decode()
        token, answer = authority.access.get(header.removeprefix("Bearer ")), app
        if token and (wanted := authority.extra_scope) and wanted not in token.scopes:
            challenge = f'Bearer error="insufficient_scope", scope="{wanted}"'
            answer = Response(status_code=403, headers={"WWW-Authenticate": challenge})
        if authority.is_like_entra and scope.get("path", "").endswith("authorization-server"):
            metadata = build_metadata(
                settings.issuer_url, None, settings.client_registration_options, RevocationOptions()
            )
            unlisted = {"code_challenge_methods_supported"}
            answer = Response(metadata.model_dump_json(exclude=unlisted, exclude_none=True))
        await answer(scope, receive, send)

    return front


@contextmanager
def oauth_server(*, is_sse=False, can_register=True):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        authority = Authority(f"http://127.0.0.1:{listener.getsockname()[1]}")
        app = partial(_app, authority, is_sse, can_register)  # Made on its own event loop.
        config = uvicorn.Config(
            app, factory=True, log_config=None, ws="none", timeout_graceful_shutdown=1
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield authority
        finally:
            authority.may_refresh.set()
            server.should_exit = True
            thread.join(10)
