"""The OAuth tokens of one server, kept in a file that every codemode process of this user shares.

The SDK does the protocol, and lets only one process at a time spend a refresh token.
"""

import hashlib
import re
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import anyio

from codemode._core.util.extras import needs_extra
from codemode._core.util.http import UNPROXIED
from codemode.mcp.servers import OAuth

with needs_extra("mcp"):
    import httpx2
    from mcp.client import oauth

# Not from XDG_STATE_HOME, which MCP clients keep from the gateway that they start.
_FOLDER = "~/.local/state/codemode/logins"
_USER = "local"
_REGISTERED_REDIRECT = "http://127.0.0.1:0/callback"
_POLL_SECONDS = 0.2
_WAIT_SECONDS = 300
_tls = cache(httpx2.create_ssl_context)  # Slow to make, and the SDK wants a client a request.

Show = Callable[[oauth.PendingAuthorization, str], Awaitable[object]]
"""Gets the request, and a loopback address that leads a browser on this machine to it."""


class Login:
    def __init__(self, url: str, options: OAuth) -> None:
        self._url, self._options = url, options
        name = hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]
        self.folder = Path(options.folder or _FOLDER).expanduser().absolute() / name
        self._mark = self.folder / "signed-in"
        self._store = _Store(self.folder)
        self._issuer: str | None = None
        self._steps = _Steps()
        app = oauth.OAuthApp(
            "codemode",
            store=self._store,
            server_settings=self._settings,
            steps=self._steps,
            http_client_factory=lambda: httpx2.AsyncClient(verify=_tls(), mounts=UNPROXIED),
        )
        self.auth = app.auth(url, user_id=_USER)

    async def sign_in(self, show: Show, more_scopes: Sequence[str] = ()) -> None:
        """Sign in, or raise the SDK's `OAuthError`, or `OSError` if the folder is unwritable."""
        self._issuer = ""  # The server may have moved to another since the last time.
        params = {"error": "insufficient_scope", "scope": " ".join(more_scopes)}
        try:
            self._issuer = (await self.auth.discover()).authorization_server.issuer
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.chmod(0o700)
            await oauth.authorize_in_browser(
                self.auth,
                oauth.Challenge(server_url=self._url, params=params) if more_scopes else None,
                open_url=lambda local: show(self._steps.pending, local),
                timeout=_WAIT_SECONDS,
            )
        except oauth.OAuthError as error:
            error.args = (_with_our_options(error),)
            raise
        self._mark.touch(0o600)

    async def sign_out(self) -> bool | None:
        """Delete the tokens, and say whether the server revoked them. `None`: there were none."""
        try:
            return await self.auth.delete_tokens() if await self.auth.get_tokens() else None
        except oauth.OAuthError:  # The file is damaged.
            return False
        finally:
            with suppress(FileNotFoundError):
                shutil.rmtree(self.folder)

    def signed_in_at(self) -> int | None:
        try:
            return self._mark.stat().st_mtime_ns
        except OSError:
            return None

    async def signed_in_since(self, before: int | None) -> None:
        while self.signed_in_at() in (before, None):
            await anyio.sleep(_POLL_SECONDS)

    async def _settings(self, context: oauth.AuthContext) -> oauth.ServerSettings:
        options, client = self._options, None
        if options.client_id and (issuer := await self._issuer_of(context)):
            client = oauth.RegisteredClient(
                issuer=issuer, client_id=options.client_id, client_secret=options.client_secret
            )
        redirect_uri = options.redirect_uri or (_REGISTERED_REDIRECT if client else None)
        left_out = {"resource": None} if options.resource is False else {}
        return oauth.ServerSettings(
            client=client,
            scopes=options.scopes,
            # With none sent, there is no resource in the server's metadata to agree with.
            resource=self._url if options.resource is False else options.resource or None,
            authorization_params=left_out,
            token_params=left_out,
            assume_pkce_support=options.assume_pkce,
            redirect_uri=redirect_uri,
            allow_fixed_redirect_uri=redirect_uri is not None,
        )

    async def _issuer_of(self, context: oauth.AuthContext) -> str | None:
        """Find the issuer that was seen at sign-in. A client's secret goes to no other."""
        if self._issuer is not None:
            return self._issuer
        stored = await self._store.get(oauth.StoreKey(kind="tokens", context=context))
        tokens = oauth.StoredTokens.model_validate_json(stored).tokens if stored else None
        return tokens.authorization_server.issuer if tokens else None


def _with_our_options(error: oauth.OAuthError) -> str:
    """Reword the SDK's advice, which names settings that our users cannot reach."""
    message = re.sub(r"\. (If|To) [^.]*ServerSettings.*", "", str(error)).removesuffix(".")
    if error.reason == "pkce_not_advertised":
        case, name, key, value = "supports it", "assume_pkce", "assumePkce", "true"
    elif error.reason == "resource_mismatch":
        case, name, key, value = "is the right one", "resource", "resource", '"<its URI>"'
    elif error.error_code == "invalid_target" or "resource" in (error.description or "").lower():
        case, name, key, value = "refuses any resource", "resource", "resource", "false"
    else:
        return message
    in_python = f"OAuth({name}={value.capitalize() if value.isalpha() else value})"
    return f'{message}. If it {case}, use {in_python}, or "oauth": {{"{key}": {value}}} in a config'


class _Store(oauth.FileOAuthStore):
    """It makes no file for a server that needs no sign-in, so the home folder may be read-only."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, encryption_key=None)
        self._folder = folder

    async def get(self, key: oauth.StoreKey) -> str | None:
        try:
            self._folder.stat()
        except OSError:
            return None
        return await super().get(key)


class _Steps(oauth.OAuthSteps):
    """Notes the request, whose address a user with no browser here needs."""

    pending: oauth.PendingAuthorization

    async def start_authorization(self, *args: Any, **options: Any) -> oauth.PendingAuthorization:
        self.pending = await super().start_authorization(*args, **options)
        return self.pending
