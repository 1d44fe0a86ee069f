"""Sends one call's request with the host's credentials, and follows the redirects that are safe."""

import re
from dataclasses import dataclass, replace
from functools import partial
from urllib.parse import unquote

import httpx2

from codemode._core.util.caller import Caller
from codemode.openapi.credentials import Credentials
from codemode.openapi.encoding import Message, escape, joined, overlaid
from codemode.openapi.operations import SAFE_METHODS

MAX_REDIRECTS = 5

_SIGN_IN = re.compile(r"(?i)((log|sign)[-_]?(in|on)|sso|auth|authorize)(\.\w+)?")
_REFUSAL = re.compile(
    r"(errors?|fail(ed|ure)|(access|permission)?[-_]?denied|forbidden|unauthori[sz]ed|invalid"
    r"|rejected|blocked|(session)?[-_]?expired|not[-_]?found|maintenance|unavailable)(\.\w+)?"
)
_ID = re.compile(r"(?!v\d|oauth)[^.]*\d.*")


@dataclass(frozen=True, slots=True)
class _Hop:
    method: str
    url: httpx2.URL
    message: Message
    is_trusted: bool


class Exchange:
    def __init__(self, caller: Caller, credentials: Credentials | None) -> None:
        """With no `credentials`, those of the client stay behind too."""
        self._caller, self._client = caller, caller.client
        self._is_trusted = credentials is not None
        self._credentials = credentials or Credentials({})
        self._query = overlaid(
            [(escape(k), escape(v)) for k, v in self._client.params.multi_items()],
            self._credentials.query,
        )
        caller.hide(self._credentials.headers.items())

    async def send(
        self, method: str, url: httpx2.URL, message: Message
    ) -> tuple[httpx2.Response, bytes]:
        """Give the last response, whatever its status, and its body. It has the `history`."""
        hop, history = _Hop(method, url, message, self._is_trusted), list[httpx2.Response]()
        while len(history) <= MAX_REDIRECTS:
            response, data = await self._caller.send(
                partial(self._request, hop),
                is_safe=hop.method in SAFE_METHODS,
                auth=(self._credentials.flow or self._client.auth) if hop.is_trusted else None,
            )
            if not (onward := self._redirected(hop, response, is_write=method not in SAFE_METHODS)):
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

    def _redirected(self, hop: _Hop, response: httpx2.Response, *, is_write: bool) -> _Hop | None:
        """Give the next request, if there is one that is safe to make."""
        if not response.next_request or response.next_request.url.scheme not in ("http", "https"):
            return None
        url, method, status = response.next_request.url, hop.method, response.status_code
        if is_write and leads_to_sign_in(hop.url, url):
            return None
        is_trusted = hop.is_trusted and url.origin == hop.url.origin
        message = replace(hop.message, query=[])
        if self._query:  # The server may have copied ours, which go only where they are trusted.
            pairs = [each.partition("=")[::2] for each in url.query.decode().split("&") if each]
            message.query = [pair for pair in pairs if pair[0] not in dict(self._query)]
            url = url.copy_with(query=None)
        if _points_to_result(hop, status, response.next_request.url):
            method, message.content, message.parts = "GET", None, None
            message.headers = {k: v for k, v in message.headers.items() if k != "content-type"}
        if method not in SAFE_METHODS:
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
        return _Hop(method, url, message, is_trusted)


def leads_to_sign_in(start: httpx2.URL, end: httpx2.URL) -> bool:
    return bool(_SIGN_IN.fullmatch(_name(end)) and not _SIGN_IN.fullmatch(_name(start)))


def _points_to_result(hop: _Hop, status: int, target: httpx2.URL) -> bool:
    """Tell a redirect that says "done, see there" from one that moves or refuses the request."""
    if hop.method in SAFE_METHODS:
        return status == 303 and hop.method != "HEAD"
    new = {*_segments(target)} - {*_segments(hop.url)}
    if any(map(_REFUSAL.fullmatch, [*new, *target.params])) or any(map(_SIGN_IN.fullmatch, new)):
        return False
    has_other_name = _name(target) not in (_name(hop.url), "")  # The home page is no result.
    if hop.method == "POST":
        return status == 303 or (status == 302 and has_other_name and _is_record(target, hop.url))
    return status == 303 and (has_other_name or target.path == hop.url.path)


def _is_record(target: httpx2.URL, posted: httpx2.URL) -> bool:
    """Say whether `target` names one thing: an item of what was posted to, or one with an id."""
    is_item = target.origin == posted.origin and _segments(target)[:-1] == _segments(posted)
    has_id = any(re.search(r"(^|_)id$|Id$", name) for name in target.params)
    return is_item or has_id or any(map(_ID.fullmatch, _segments(target)[-2:]))


def _segments(url: httpx2.URL) -> list[str]:
    return url.path.rstrip("/").lower().split("/")


def _name(url: httpx2.URL) -> str:
    return _segments(url)[-1]
