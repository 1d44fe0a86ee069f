"""Chooses the server that an operation's requests, and so the host's key, go to."""

import re
from collections.abc import Mapping
from typing import Any

import httpx2

from codemode._core.util.http import LOOPBACK
from codemode.openapi.document import Document, OpenAPIError, member
from codemode.openapi.paths import SLOT

GIVE_BASE_URL = "The host has to give base_url, or --openapi-url"


class Servers:
    """The first server that is listed, unless the document was `fetched`.

    Then only a server on its origin will do: a staging API often serves production's document.
    """

    def __init__(self, document: Document, fetched: httpx2.Response | None) -> None:
        self._document, self._home = document, fetched and [*fetched.history, fetched][0].url
        self._address = shown(fetched.url) if fetched else "https:"  # What a URL is relative to.
        self._chosen: dict[tuple[str, ...], httpx2.URL | None] = {}
        self._root = self._listed({})
        self._chosen[self._root] = self._choose(self._root)

    def of(self, operation: Mapping[str, Any]) -> httpx2.URL | None:
        """Choose an operation's server. Raise `OpenAPIError` where it would be a guess."""
        if (listed := self._listed(operation)) not in self._chosen:
            self._chosen[listed] = self._choose(listed)
        return self._chosen[listed]

    def _choose(self, listed: tuple[str, ...]) -> httpx2.URL | None:
        if not (home := self._home):
            return base_of(listed[0], self._address)
        urls = [url for each in listed if (url := base_of(each, self._address))]
        if at_home := [moved for url in urls if (moved := _at_home(url, home))]:
            # One host may have both /live and /sandbox.
            above = [url for url in at_home if home.path.startswith(url.path.rstrip("/") + "/")]
            return max(above, key=lambda url: len(url.path)) if above else at_home[0]
        # A document that names only the API that served it knows that API's host for uploads.
        if listed != self._root and len(self._root) == len(listed) == 1 and "//" in self._root[0]:
            return next(iter(urls), None)
        named = ", ".join(map(str, urls)) or "no usable server"
        raise OpenAPIError(
            f"it came from {home.netloc.decode()}, but names {named:.300}. {GIVE_BASE_URL}"
        )

    def _listed(self, operation: Mapping[str, Any]) -> tuple[str, ...]:
        root = self._document.root
        if self._document.is_swagger:
            path = "/" + str(root.get("basePath") or "").removeprefix("/")
            schemes = member(operation, "schemes", list) or member(root, "schemes", list)
            starts = [f"{each}:" for each in ("https", "http") if each in schemes] or [""]
            return (f"{starts[0]}//{root['host']}{path}" if root.get("host") else path,)
        servers = member(operation, "servers", list) or member(root, "servers", list)
        return tuple(map(self._url, servers)) or ("/",)

    def _url(self, listed: Any) -> str:
        server = self._document.resolved(listed, "a server")
        variables = member(server, "variables")
        return SLOT.sub(
            lambda match: str(member(variables, match[1]).get("default", match[0])),
            str(server.get("url", "/")),
        )


def _at_home(url: httpx2.URL, home: httpx2.URL) -> httpx2.URL | None:
    """Give the server if it is on home's host and port. Behind a proxy, it may not know of TLS."""
    hosts = {url.host, home.host}
    if url.port != home.port or not (len(hosts) == 1 or hosts <= {*LOOPBACK, "0.0.0.0"}):
        return None
    is_upgrade = url.scheme == "https" and url.port is None
    return url.copy_with(scheme="https" if is_upgrade else home.scheme, host=home.host)


def base_of(address: str, relative_to: str = "") -> httpx2.URL | None:
    try:
        url = httpx2.URL(relative_to).join(address)
    except (httpx2.InvalidURL, ValueError):
        return None
    is_plain = not (url.userinfo or re.search(r"[?#{}\s]", address))
    return url if url.scheme in ("http", "https") and url.host and is_plain else None


def shown(url: httpx2.URL) -> str:
    return str(url.copy_with(userinfo=b"", query=None, fragment=None))
