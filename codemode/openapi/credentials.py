"""Puts the host's credentials where a document's security schemes want them."""

import base64
import inspect
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import anyio.to_thread
import httpx2

from codemode import ToolContext
from codemode._core.tools.tool import is_async
from codemode.openapi.document import Document, OpenAPIError, member
from codemode.openapi.encoding import Pair, escape
from codemode.openapi.operations import TOKEN, Place, place_of
from codemode.openapi.routes import Routes

T = TypeVar("T")
ForEachCall: TypeAlias = T | Callable[[ToolContext], T | Awaitable[T]]
Credential: TypeAlias = str | tuple[str, str]
Auth: TypeAlias = Credential | Mapping[str, Credential | None] | httpx2.Auth | None

_AUTHORIZATION = ("header", "authorization")


@dataclass(slots=True, repr=False)
class Credentials:
    """What the host adds to one request."""

    headers: dict[str, str]
    query: list[Pair] = field(default_factory=list)
    cookies: list[Pair] = field(default_factory=list)
    flow: httpx2.Auth | None = None
    secrets: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _Scheme:
    location: str
    name: str
    prefix: str = ""


class Security:
    """The schemes of one document."""

    def __init__(self, document: Document, routes: Routes) -> None:
        self._root, self._schemes = document.root, {}
        self._is_used = any(s.get("security") for s in [self._root, *(r.spec for r in routes)])
        listed = member(self._root, "securityDefinitions")
        for name, each in (
            listed or member(member(self._root, "components"), "securitySchemes")
        ).items():
            spec = document.resolved(each, f"the security scheme {name!r}")
            kind, location = str(spec.get("type")).lower(), str(spec.get("in")).lower()
            if kind == "apikey" and location in ("header", "query", "cookie") and spec.get("name"):
                self._schemes[name] = _Scheme(*place_of(location, str(spec["name"])))
            elif kind in ("basic", "http", "oauth2", "openidconnect"):
                word = kind if kind == "basic" else spec.get("scheme") if kind == "http" else None
                self._schemes[name] = _Scheme(*_AUTHORIZATION, f"{word or 'bearer'} ".capitalize())
        self.places = {(each.location, each.name) for each in self._schemes.values()}

    def choices(self, spec: Mapping[str, Any], places: Iterable[Place]) -> list[list[str]] | None:
        """List the sets of schemes of which an operation takes any one. `None` if nothing says."""
        holder = spec if spec.get("security") is not None else self._root
        listed = member(holder, "security", list)
        choices = [list(each) for each in listed if isinstance(each, Mapping) and each]
        if holder is not spec and not self._is_used:
            return None
        own = [n for n, s in self._schemes.items() if (s.location, s.name) in places]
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
        given = checked_headers(headers)
        for scheme, credential in self.chosen(choices, auth, given):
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
        made.headers |= given
        made.secrets += [v for k, v in made.headers.items() if ("header", k) in self.places]
        return made

    def chosen(
        self, choices: list[list[str]] | None, auth: Auth, headers: Collection[str]
    ) -> list[tuple[_Scheme, Credential]]:
        """Place each credential. Raise `OpenAPIError` if a lone key has no one place."""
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
        if isinstance(auth, tuple):
            return [(_Scheme(*_AUTHORIZATION, "Basic "), auth)]
        return [(self._place_for(auth, usable, headers), auth)]

    def _place_for(self, key: str, usable: list[list[str]], headers: Collection[str]) -> _Scheme:
        def is_missing(name: str) -> bool:
            scheme = self._schemes.get(name)
            return bool(scheme and not (scheme.location == "header" and scheme.name in headers))

        missing = [list(filter(is_missing, names)) for names in usable]
        # A set that this key completes comes before one that needs more.
        names = [each[0] for each in missing if len(each) == 1] or [n for m in missing for n in m]
        left = {self._schemes[name]: name for name in names}
        word, space, _ = key.strip().partition(" ")
        is_key_header = any(s.location == "header" and not s.prefix for s in left)
        plain_signs: list[Callable[[_Scheme], bool]] = [
            lambda s: s.prefix != "Basic ",  # That takes a pair.
            lambda s: s.location != "cookie",  # That is a browser's session.
            lambda s: s.prefix == word + space,
            lambda s: bool(space) and s == _Scheme(*_AUTHORIZATION),  # As in `Token abc`.
            lambda s: not (is_key_header and s.location == "query"),  # One key, in two ways.
        ]
        for sign in plain_signs:
            left = {scheme: name for scheme, name in left.items() if sign(scheme)} or left
        if len(left) > 1:
            raise OpenAPIError(
                f"the key could be for {' or '.join(map(repr, left.values()))}. The host has to "
                "name its scheme, as auth={SCHEME: key} or --openapi-auth SCHEME=VARIABLE"
            )
        return next(iter(left), _Scheme(*_AUTHORIZATION, "Bearer "))


def check_auth(auth: object) -> object:
    """Check the type of `auth`. No value is quoted, since any may be a secret."""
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


async def for_call(setting: ForEachCall[T], ctx: ToolContext) -> T:
    """Give a setting's value for a call. A plain function may ask a vault, so it gets a thread."""
    if not callable(setting):
        return setting
    given: Any = (
        setting(ctx)
        if is_async(setting)
        else await anyio.to_thread.run_sync(setting, ctx, abandon_on_cancel=True)
    )
    result: T = await given if inspect.isawaitable(given) else given
    return result
