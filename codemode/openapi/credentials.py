"""Puts the host's credentials where a document's security schemes want them."""

import base64
import inspect
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import anyio.to_thread
import httpx2

from codemode._util.redaction import MIN_GUESSED_LENGTH
from codemode.openapi.document import Document, OpenAPIError
from codemode.openapi.encoding import Pair, escape
from codemode.openapi.operations import TOKEN, Place, member, place_of
from codemode.tools.tool import ToolContext, is_async

T = TypeVar("T")
ForEachCall: TypeAlias = T | Callable[[ToolContext], T | Awaitable[T]]
Credential: TypeAlias = str | tuple[str, str]
Auth: TypeAlias = Credential | Mapping[str, Credential | None] | httpx2.Auth | None

_SECRET_NAME = re.compile(
    r"auth|cookie|credential|(?<!idempotency-)key|pass|secret|session|sig|token", re.I
)
_AUTHORIZATION = ("header", "Authorization")


@dataclass(slots=True, repr=False)
class Credentials:
    """What the host adds to one request."""

    headers: dict[str, str]
    query: list[Pair] = field(default_factory=list)
    cookies: list[Pair] = field(default_factory=list)
    flow: httpx2.Auth | None = None
    secrets: list[str] = field(default_factory=list)


class WatchedAuth(httpx2.Auth):
    """Reports the headers and query parameters that `auth` adds, before they are sent or logged."""

    def __init__(self, auth: httpx2.Auth, on_added: Callable[[set[Pair]], None]) -> None:
        self._auth, self._on_added = auth, on_added

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        before = _named_values(request)
        async with aclosing(self._auth.async_auth_flow(request)) as flow:
            with suppress(StopAsyncIteration):
                request = await anext(flow)
                while True:
                    self._on_added(_named_values(request) - before)
                    request = await flow.asend((yield request))


def _named_values(request: httpx2.Request) -> set[Pair]:
    return {*request.headers.multi_items(), *request.url.params.multi_items()}


@dataclass(frozen=True, slots=True)
class _Scheme:
    location: str
    name: str
    prefix: str = ""


class Security:
    """The schemes of one document."""

    def __init__(self, document: Document) -> None:
        self._root, self._schemes = document.root, {}
        listed = member(self._root, "securityDefinitions")
        for name, each in (
            listed or member(member(self._root, "components"), "securitySchemes")
        ).items():
            spec = document.resolved(each, f"the security scheme {name!r}")
            kind, location = str(spec.get("type")).lower(), str(spec.get("in")).lower()
            if kind == "apikey" and location in ("header", "query", "cookie") and spec.get("name"):
                self._schemes[name] = _Scheme(location, str(spec["name"]))
            elif kind in ("basic", "http", "oauth2", "openidconnect"):
                word = kind if kind == "basic" else spec.get("scheme") if kind == "http" else None
                self._schemes[name] = _Scheme(*_AUTHORIZATION, f"{word or 'bearer'} ".capitalize())
        self.places = {place_of(each.location, each.name) for each in self._schemes.values()}

    def choices(
        self, spec: Mapping[str, Any], places: Iterable[Place], *, is_used: bool
    ) -> list[list[str]] | None:
        """The sets of schemes of which an operation takes any one. `None` if nothing says."""
        holder = spec if spec.get("security") is not None else self._root
        listed = member(holder, "security", list)
        choices = [list(each) for each in listed if isinstance(each, Mapping) and each]
        if holder is not spec and not is_used:
            return None
        own = [n for n, s in self._schemes.items() if place_of(s.location, s.name) in places]
        return choices + [[name] for name in own]

    def check(self, auth: object) -> None:
        if isinstance(auth, Mapping) and (strays := auth.keys() - self._schemes.keys()):
            raise OpenAPIError(
                f"auth names the scheme {min(strays)!r:.40}, but the document has "
                f"{', '.join(map(repr, self._schemes)) or 'none'}. Or give the key in headers"
            )

    def credentials(
        self, choices: list[list[str]] | None, auth: Auth, headers: Mapping[str, str] | None
    ) -> Credentials:
        self.check(check_auth(auth))
        made = Credentials({}, flow=auth if isinstance(auth, httpx2.Auth) else None)
        for scheme, credential in self._chosen(choices, auth):
            if scheme.prefix == "Basic " or isinstance(credential, tuple):
                pair = ":".join(credential) if isinstance(credential, tuple) else credential
                user, _, password = pair.partition(":")
                made.secrets += [password, user] if len(password) < 2 else [password]
                credential = base64.b64encode(f"{user}:{password}".encode()).decode()
            credential = credential.strip().removeprefix(scheme.prefix)
            made.secrets += [credential, credential.rpartition(" ")[2]]
            if scheme.location == "header":
                made.headers |= checked_headers({scheme.name: scheme.prefix + credential})
            elif scheme.location == "query":
                made.query.append((escape(scheme.name), escape(credential)))
            else:
                made.cookies.append(
                    (scheme.name, checked_headers({"cookie": credential})["cookie"])
                )
        made.headers |= checked_headers(headers)
        made.secrets += [v for k, v in made.headers.items() if ("header", k) in self.places]
        return made

    def _chosen(
        self, choices: list[list[str]] | None, auth: Auth
    ) -> list[tuple[_Scheme, Credential]]:
        usable = [[name] for name in self._schemes] if choices is None else choices
        if isinstance(auth, Mapping):
            given = {name: each for name, each in auth.items() if each}
            # The first set that is complete, or else the fullest: `headers` may hold the rest.
            names = max(
                usable,
                key=lambda names: len(given.keys() & names) / len(names),
                default=[],
            )
            return [(self._schemes[name], given[name]) for name in names if name in given]
        if not auth or isinstance(auth, httpx2.Auth) or choices == []:
            return []
        schemes = [self._schemes[n] for names in usable for n in names if n in self._schemes]
        is_pair = isinstance(auth, tuple)
        fitting = [each for each in schemes if (each.prefix == "Basic ") == is_pair]
        fallback = _Scheme(*_AUTHORIZATION, "Basic " if is_pair else "Bearer ")
        return [((fitting or ([] if is_pair else schemes) or [fallback])[0], auth)]


def check_auth(auth: object) -> object:
    """No value is quoted, since any may be a secret."""
    for each in auth.values() if isinstance(auth, Mapping) else [auth]:
        is_pair = isinstance(each, tuple) and list(map(type, each)) == [str, str]
        is_flow = each is auth and isinstance(each, httpx2.Auth)
        if not (each is None or isinstance(each, str) or is_pair or is_flow):
            raise TypeError(
                "auth is a key, a (user, password) pair, a dict of those by security scheme, "
                f"or an httpx2.Auth, or a function that gives one. Got a {type(each).__name__}."
            )
    return auth


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(headers, Mapping | None):
        raise TypeError(
            "headers is a dict of strings, or a function of ToolContext that gives one."
        )
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and TOKEN.fullmatch(name)):
            raise ValueError("The name of a header has only letters, digits and signs such as `-`.")
        if not (isinstance(value, str) and value.strip().isprintable()):
            raise ValueError(f"The header {name} must be a string of one line.")
    return {name.lower(): value.strip() for name, value in (headers or {}).items()}


def secrets_in(named: Iterable[Pair]) -> Iterator[str]:
    """Values that their names give away, and their parts: a token, or a cookie's value."""
    for name, value in named:
        if _SECRET_NAME.search(name):
            parts = [
                value,
                *(part.partition("=")[2] for part in value.split(";")),
                *value.split()[1:],
            ]
            yield from (part for part in parts if len(part) >= MIN_GUESSED_LENGTH)


async def for_call(setting: ForEachCall[T], ctx: ToolContext) -> T:
    """A plain function runs in a thread, since it may well ask a vault."""
    if not callable(setting):
        return setting
    given: Any = (
        setting(ctx)
        if is_async(setting)
        else await anyio.to_thread.run_sync(setting, ctx, abandon_on_cancel=True)
    )
    result: T = await given if inspect.isawaitable(given) else given
    return result
