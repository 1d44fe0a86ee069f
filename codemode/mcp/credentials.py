"""What a connection sends to say who it is, and what to tell the user when that is refused."""

import shlex
from collections.abc import Sequence

from codemode._core.util.extras import needs_extra
from codemode._core.util.redaction import Redactor
from codemode.mcp.login import Login
from codemode.mcp.secrets import secrets_sent
from codemode.mcp.servers import HttpServer, OAuth, Server, has_own_credentials

with needs_extra("mcp"):
    import httpx2
    from mcp.client.oauth import AuthorizationRequiredError, OAuthError

_MAX_SCOPES = 20


class Credentials:
    def __init__(self, name: str, server: Server, redactor: Redactor) -> None:
        self._name, self._server, self._redactor = name, server, redactor
        self.auth: httpx2.Auth | None = None
        self.login: Login | None = None
        if isinstance(server, HttpServer) and isinstance(server.auth, OAuth):
            self.login = Login(server.url, server.auth)
            self.auth = self.login.auth
        elif isinstance(server, HttpServer):
            assert not isinstance(server.auth, OAuth)
            self.auth = server.auth

    async def note(self, request: httpx2.Request) -> None:
        """Learn the tokens in a request, since the server may echo them."""
        for place, secret in secrets_sent(request.headers.items(), request.url.params.items()):
            self._redactor.rotate((self._name, place), secret)

    def explain(self, error: OAuthError) -> str:
        if not isinstance(error, AuthorizationRequiredError):
            if self.login and error.reason in ("store_failed", "server_settings_failed"):
                return f"its saved sign-in cannot be used. Check {self.login.folder}, or delete it"
            return f"its sign-in could not be renewed: {error}"
        if error.challenge and error.challenge.insufficient_scope:
            scopes = error.challenge.scopes[:_MAX_SCOPES]
            return f"it wants more permissions (HTTP 403). {self.advice(scopes)}"
        return f"it needs a sign-in (HTTP 401 Unauthorized). {self.advice()}"

    def advice(self, scopes: Sequence[str] = ()) -> str:
        server = self._server
        assert isinstance(server, HttpServer)
        if server.auth is None and has_own_credentials(server):
            return "Check its Authorization header, or the password in its URL"
        if server.auth is None:
            command = shlex.join(["codemode", "login", server.url])
            return f"To sign in, give the server auth=OAuth() and run `{command}`"
        if not isinstance(server.auth, OAuth):
            return "The user must sign in to it again"
        if entry := server.auth._entry:
            name, config = entry
            target = [server.url if name.startswith("-") else name, "--mcp", config]
        elif server.auth == OAuth():
            target = [server.url]
        else:
            return "The user must sign in to it, by way of OAuth.login()"
        command = shlex.join(
            ["codemode", "login", *target, *(f"--scope={s[:200]}" for s in scopes)]
        )
        return f"Ask the user to run `{command}` in a terminal, then try again"
