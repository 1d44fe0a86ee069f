"""Sends one call's request with the host's credentials, and follows the redirects that are safe."""

import re
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

import httpx2

from codemode._core.util.caller import Caller
from codemode.openapi.credentials import Credentials
from codemode.openapi.encoding import Message, escape, joined, overlaid
from codemode.openapi.operations import Operation
from codemode.openapi.paths import matches

MAX_REDIRECTS = 5

# A name never shows that a call worked, but it may show that it did not.
_REFUSAL = re.compile(
    r"((log|sign)[-_]?(in|on)|sso|auth|authorize|errors?|fail(ed|ure)|\w*-?denied|forbidden"
    r"|unauthori[sz]ed|rejected|\w*-?expired|not[-_]?found|maintenance|unavailable)(\.\w+)?"
)


@dataclass(frozen=True, slots=True)
class _Hop:
    method: str
    url: httpx2.URL
    message: Message
    is_trusted: bool
    is_safe: bool
    """Whether it may be sent twice."""


class Exchange:
    """Sends requests to `base`. With no `credentials`, those of the client stay behind too."""

    def __init__(self, caller: Caller, base: httpx2.URL, credentials: Credentials | None) -> None:
        self._caller, self._client, self._base = caller, caller.client, base
        self._is_trusted = credentials is not None
        self._credentials = credentials or Credentials({})
        self._query = overlaid(
            [(escape(k), escape(v)) for k, v in self._client.params.multi_items()],
            self._credentials.query,
        )
        caller.hide(self._credentials.headers.items())

    async def send(
        self, message: Message, operation: Operation | None = None
    ) -> tuple[httpx2.Response, bytes]:
        """Give the last response, whatever its status, and its body. It has the `history`."""
        hop, history = (
            _Hop("GET", self._base, message, self._is_trusted, is_safe=True),
            list[httpx2.Response](),
        )
        if operation:
            url = httpx2.URL(str(self._base).rstrip("/") + message.path)
            hop = replace(hop, method=operation.method, url=url, is_safe=operation.is_safe)
        while len(history) <= MAX_REDIRECTS:
            response, data = await self._caller.send(
                partial(self._request, hop),
                is_safe=hop.is_safe,
                auth=(self._credentials.flow or self._client.auth) if hop.is_trusted else None,
            )
            if not (onward := self._redirected(hop, response, operation)):
                response.history = history
                return response, data
            hop = onward
            history.append(response)
        raise self._caller.error(f"was redirected over {MAX_REDIRECTS} times")

    def _request(self, hop: _Hop) -> httpx2.Request:
        """Build the request. The client's `build_request` would add other tenants' cookies."""
        message, own = hop.message, self._credentials
        headers, query = dict(message.headers), message.query
        if hop.is_trusted:
            defaults = dict(self._client.headers)
            defaults.pop("accept", None)
            headers |= defaults | own.headers
            query = overlaid(query, self._query)
            given = [
                each.strip().partition("=")[::2] for each in headers.get("cookie", "").split(";")
            ]
            if cookies := overlaid(message.cookies, own.cookies + [p for p in given if p[0]]):
                headers["cookie"] = joined(cookies, "; ")
        if message.parts:
            headers.pop("content-type", None)  # It has to name the boundary.
        return httpx2.Request(
            hop.method,
            hop.url.copy_with(query=joined(query).encode()) if query else hop.url,
            headers={name.encode(): value.encode() for name, value in headers.items()},
            content=message.content,
            files=message.parts,
        )

    def _redirected(
        self, hop: _Hop, response: httpx2.Response, operation: Operation | None
    ) -> _Hop | None:
        """Give the next request, if there is one that is safe to make."""
        if not response.next_request or response.next_request.url.scheme not in ("http", "https"):
            return None
        url, method, status = response.next_request.url, hop.method, response.status_code
        fetches = status == 303 and method != "HEAD"
        if operation and not operation.is_safe:
            if leads_to_refusal(hop.url, url):
                return None
            fetches = hop.is_safe or self._points_to_result(operation, hop, status, url)
        is_trusted = hop.is_trusted and url.origin == hop.url.origin
        message = replace(hop.message, query=[])
        if self._query:  # The server may have copied ours, which go only where they are trusted.
            pairs = [each.partition("=")[::2] for each in url.query.decode().split("&") if each]
            message.query = [pair for pair in pairs if pair[0] not in dict(self._query)]
            url = url.copy_with(query=None)
        if fetches:
            method, message.content, message.parts = "GET", None, None
            message.headers = {k: v for k, v in message.headers.items() if k != "content-type"}
        if not (is_safe := hop.is_safe or fetches):
            # Only these two promise that the write was not made. A filter must not get lost.
            sent = {*hop.url.params, *(unquote(name) for name, _ in hop.message.query)}
            is_whole = sent <= set(response.next_request.url.params)
            if not (status in (307, 308) and is_trusted and is_whole):
                return None
        if not is_trusted:
            if message.content or message.parts:
                return None
            message = Message(query=message.query, headers={"accept": message.headers["accept"]})
            if self._caller.redactor.text(shown := f"{url}?{joined(message.query)}") != shown:
                return None
        return _Hop(method, url, message, is_trusted, is_safe)

    def _points_to_result(
        self, write: Operation, hop: _Hop, status: int, target: httpx2.URL
    ) -> bool:
        """Tell "done, see there" from a move or a refusal, which servers send in the same way.

        Only the document, or the written address itself, can show that it is the first.
        """
        if status != 303 and not (status == 302 and hop.method in ("POST", "GET")):
            return False
        own, theirs = _segments(hop.url), _segments(target)
        if str(status) in write.results.statuses:
            return status == 303 or theirs[-1] != own[-1]
        if target.origin != hop.url.origin:
            return False
        if theirs[-1] == own[-1]:  # Elsewhere, the same name means that it has moved.
            return status == 303 and target.path == hop.url.path and not target.query
        path = target.path.removeprefix(self._base.path.rstrip("/"))
        is_record = any("{" in read and matches(read, path) for read in write.templates["GET"])
        return is_record or (write.path != "/" and theirs[: len(own)] == own)


def leads_to_refusal(start: httpx2.URL, end: httpx2.URL) -> bool:
    new = {*_segments(end), *end.params} - {*_segments(start), *start.params}
    return any(map(_REFUSAL.fullmatch, new))


def _segments(url: httpx2.URL) -> list[str]:
    return url.path.rstrip("/").lower().split("/")
