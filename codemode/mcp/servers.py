"""How to reach an MCP server. This module works without the `mcp` package."""

import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args
from urllib.parse import urlsplit

from codemode._core.catalog.patterns import folded, matching, restricting
from codemode._core.tools.tool import MAX_NAME_LENGTH

if TYPE_CHECKING:
    import httpx2

MAX_SERVER_NAME = MAX_NAME_LENGTH // 2
"""The rest is for the names of its tools."""

_NETWORK_VARIABLES = {
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "NODE_USE_ENV_PROXY"),
    *("NPM_CONFIG_PROXY", "NPM_CONFIG_HTTPS_PROXY", "NPM_CONFIG_NOPROXY", "NPM_CONFIG_CAFILE"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"),
    *("NODE_EXTRA_CA_CERTS", "NODE_USE_SYSTEM_CA", "DENO_CERT", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("UV_NATIVE_TLS", "UV_SYSTEM_CERTS"),
}

_LOOPBACK_REDIRECT = re.compile(r"http://(localhost|127\.0\.0\.1|\[::1\]):\d{1,5}(/[\w./~%-]*)?")

Permission: TypeAlias = Literal["allow", "ask_writes", "ask", "deny"]
"""From the mildest to the strictest."""


@dataclass(frozen=True, kw_only=True)
class _Server:
    startup_seconds: float = 30
    """Time to start the server and list its tools."""
    call_seconds: float = 300
    """Time for one call, after which the server is told to cancel it."""
    include: Sequence[str] | None = None
    """Patterns of the server's own tool names, like `read_*`. `None` takes every tool."""
    exclude: Sequence[str] = ()
    """Patterns of tools to leave out, even if they are included."""
    permissions: Mapping[str, Permission] | Sequence[Mapping[str, Permission]] = field(
        default_factory=dict
    )
    """By pattern of tool names; the last match wins. "ask_writes" spares read-only tools. Of a
    list of such mappings, the strictest wins."""
    secrets: Sequence[str] = field(default=(), repr=False)
    """Strings to redact from whatever the server says."""

    def __post_init__(self) -> None:
        for name in ("startup_seconds", "call_seconds"):
            if not 0 < getattr(self, name) < math.inf:
                raise ValueError(f"{name} must be a positive number of seconds.")
        for name in ("args", "include", "exclude", "secrets"):
            if isinstance(getattr(self, name, None), str):
                raise TypeError(f"{name} takes a list of strings, not one string.")
        given = [each for rules in permission_lists(self) for each in rules.values()]
        if strays := [each for each in given if each not in get_args(Permission)]:
            raise ValueError(f"A permission is one of {get_args(Permission)}, not {strays[0]!r}.")


@dataclass(frozen=True, kw_only=True)
class StdioServer(_Server):
    """A program that speaks MCP on its standard input and output."""

    command: str
    args: Sequence[str] = field(default=(), repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Added to HOME, LOGNAME, PATH, SHELL, TERM, USER, and the proxy and CA variables."""
    cwd: str | os.PathLike[str] | None = None


@dataclass(frozen=True, kw_only=True)
class OAuth:
    """Use the tokens that `codemode login` has saved for the server's URL, and refresh them."""

    scopes: Sequence[str] | None = None
    """To ask for, in place of those that the server suggests."""
    client_id: str | None = None
    """Of an app that you have registered. Without it, codemode registers itself."""
    client_secret: str | None = field(default=None, repr=False)
    redirect_uri: str | None = None
    """As registered, such as `http://localhost:8123/callback`."""
    resource: str | Literal[False] | None = None
    """What the tokens are for (RFC 8707), if that is not the server's URL. `False` leaves it out,
    for servers that refuse it, such as Entra ID."""
    assume_pkce: bool = False
    """Sign in at a server that supports PKCE but does not list it, such as Entra ID or Cognito."""
    folder: str | os.PathLike[str] | None = None
    """Where tokens are kept, in place of `~/.local/state/codemode/logins`."""
    _entry: tuple[str, str] | None = field(default=None, repr=False, compare=False)
    """Its name and its config file, for the command that signs in."""

    def __post_init__(self) -> None:
        if isinstance(self.scopes, str):
            raise TypeError("scopes takes a list of strings, not one string.")
        if not all(re.fullmatch(r"[!#-\[\]-~]+", scope) for scope in self.scopes or ()):
            raise ValueError("A scope is one word of ASCII, with no quote or backslash.")
        if not isinstance(self.resource or "", str) or not isinstance(self.assume_pkce, bool):
            raise TypeError("resource is a URI or false, and assume_pkce is true or false.")
        if self.client_secret and not self.client_id:
            raise ValueError("A client secret needs its client ID.")
        if self.redirect_uri and not _LOOPBACK_REDIRECT.fullmatch(self.redirect_uri):
            raise ValueError("The redirect URI must be like http://localhost:8123/callback.")

    async def login(self, url: str, *, show: Callable[[str], Awaitable[object]]) -> None:
        """Sign in as `codemode login` does. `show` gets the address to open on this machine."""
        from codemode.mcp.login import Login

        await Login(url, self).sign_in(lambda request, _: show(request.url))

    async def logout(self, url: str) -> bool:
        """Delete the saved tokens, and say whether the server has revoked them too."""
        from codemode.mcp.login import Login

        return bool(await Login(url, self).sign_out())


@dataclass(frozen=True, kw_only=True)
class HttpServer(_Server):
    """A server that speaks MCP over streamable HTTP."""

    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    auth: "httpx2.Auth | OAuth | None" = field(default=None, repr=False, compare=False)
    """Signs each request. Without `OAuth()`, nobody gets to use your saved sign-in."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.auth, OAuth):
            if not is_http(self.url):
                raise ValueError("url must start with http:// or https://.")
            if has_own_credentials(self):
                raise ValueError("OAuth would replace the Authorization header or the URL's user.")
        elif self.auth is not None:
            import httpx2

            if not isinstance(self.auth, httpx2.Auth):
                kind = f"{type(self.auth).__module__}.{type(self.auth).__name__}"
                raise TypeError(f"auth takes OAuth() or an httpx2.Auth, not {kind}.")


@dataclass(frozen=True, kw_only=True)
class SseServer(HttpServer):
    """A server that speaks MCP over the old HTTP+SSE transport. `url` is its event stream."""


Server: TypeAlias = StdioServer | HttpServer


def is_http(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def has_own_credentials(server: HttpServer) -> bool:
    has_user = bool(re.match(r"\w+://[^/?#]*@", server.url))
    return has_user or "authorization" in map(str.lower, server.headers)


def permission_for(server: Server, tool: str, server_name: str = "") -> Permission:
    """Work out what `include`, `exclude` and `permissions` come to for one tool."""

    def fits(pattern: str, permission: Permission = "allow") -> bool:
        # A pattern may name the server too. It is cut off, or `git*` would match all of `git__`.
        own = pattern.removeprefix("mcp__")
        size = len(prefix := f"{server_name}__")
        own = own[size:] if folded(own[:size]) == folded(prefix) else pattern
        return bool((matching if permission == "allow" else restricting)([pattern, own], tool))

    is_included = server.include is None or any(map(fits, server.include))
    if not is_included or any(fits(pattern, "deny") for pattern in server.exclude):
        return "deny"
    verdicts: list[Permission] = ["allow"]
    for rules in permission_lists(server):
        # A loose match may tighten what the exact ones come to, and never loosen it.
        verdicts += [each for pattern, each in rules.items() if fits(pattern)][-1:]
        verdicts += [each for pattern, each in rules.items() if fits(pattern, each)][-1:]
    return max(verdicts, key=get_args(Permission).index)


def permission_lists(server: _Server) -> Sequence[Mapping[str, Permission]]:
    return [server.permissions] if isinstance(server.permissions, Mapping) else server.permissions


def network_variables(server: StdioServer) -> dict[str, str]:
    """Pick the variables that a server inherits. Its `https_proxy` replaces our `HTTPS_PROXY`."""
    wanted = _NETWORK_VARIABLES - {name.upper() for name in server.env}
    return {name: value for name, value in os.environ.items() if name.upper() in wanted}
