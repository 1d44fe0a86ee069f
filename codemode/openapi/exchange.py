"""Sends one call's request, with its retries and redirects, and reads the answer."""

import time
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import anyio
import httpx2
import pydantic_core

from codemode._util.http import LOOPBACK, error_text, receive, redacted_logs
from codemode._util.redaction import Redactor
from codemode._util.text import inert
from codemode.openapi.credentials import Credentials, secrets_in
from codemode.openapi.encoding import Message, escape, joined, overlaid
from codemode.openapi.operations import SAFE_METHODS, Kind, kind_of
from codemode.tools.tool import ToolError

MAX_ATTEMPTS = 3
MAX_REDIRECTS = 5
MAX_WAIT_SECONDS = 30

_BACKOFF_SECONDS = 0.25
_MAX_ERROR_BYTES = 64 << 10
_MAX_QUOTED = 500
_TRANSIENT = (408, 429, 502, 503, 504)
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
_MAY_HAVE_RUN = " It may have taken effect: check before any retry."


def new_client() -> httpx2.AsyncClient:
    """Tenants share it, so it keeps no cookies, and none of them waits for another's connection."""
    return httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=10),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        mounts={f"all://[{host}]" if ":" in host else f"all://{host}": None for host in LOOPBACK},
    )


@dataclass(frozen=True, slots=True)
class _Hop:
    method: str
    url: httpx2.URL
    message: Message
    is_trusted: bool


class Exchange:
    """`label` names the request in errors. Nothing that leaves this class holds a credential."""

    def __init__(
        self, client: httpx2.AsyncClient, label: str, credentials: Credentials | None, limit: int
    ) -> None:
        """With no `credentials`, those of the client stay behind too."""
        self._client, self._label, self._limit = client, label, limit
        self._is_trusted, self._credentials = (
            credentials is not None,
            credentials or Credentials({}),
        )
        self._query = overlaid(
            [(escape(k), escape(v)) for k, v in client.params.multi_items()],
            self._credentials.query,
        )
        self._secrets = {*self._credentials.secrets, *secrets_in(client.params.multi_items())}
        self._secrets.update(
            secrets_in([*client.headers.items(), *self._credentials.headers.items()])
        )
        self._redactor = Redactor(self._secrets)
        self._may_have_run = False

    async def send(
        self, method: str, url: httpx2.URL, message: Message
    ) -> tuple[httpx2.Response, bytes]:
        """Give the last response, whatever its status, and its body."""
        hop = _Hop(method, url, message, self._is_trusted)
        with redacted_logs(lambda text: self._redactor.text(text)):
            for _ in range(MAX_REDIRECTS + 1):
                response, data = await self._with_retries(hop)
                if not (onward := self._redirected(hop, response)):
                    return response, data
                hop = onward
        raise self._error(f"was redirected over {MAX_REDIRECTS} times")

    def result(
        self, response: httpx2.Response, data: bytes, kind: Kind | None, *, with_headers: bool
    ) -> Any:
        """What the cell gets. `kind` is what the tool's declaration promises."""
        status, redact = response.status_code, self._redactor
        reply: dict[str, Any] = {"status": status}
        if with_headers:
            headers = response.headers.items()
            reply["headers"] = redact.data({k: v for k, v in headers if "cookie" not in k})
        if not response.is_success:
            kind = "text" if data else None
        is_sound = self._read_body(response, data, kind, reply)
        if response.is_success and is_sound:
            return reply if with_headers else reply["body"]
        what = f"answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
        if response.is_success:
            what += ", but its JSON is not valid"
        for name in ("retry-after", "location"):
            if name in response.headers:
                what += f" ({name}: {redact.text(response.headers[name])[:200]})"
        said = "" if reply["body"] is None else error_text(reply["body"])
        raise self._error(f"{what}: {said}".rstrip(": "), reply)

    def _read_body(
        self, response: httpx2.Response, data: bytes, kind: Kind | None, reply: dict[str, Any]
    ) -> bool:
        """Set the reply's body, and say whether it is what it claims to be."""
        media_type = response.headers.get("content-type", "")
        sent = kind_of(media_type) if media_type else kind or "text"
        if response.status_code in (204, 205) or response.request.method == "HEAD":
            reply["body"] = None
        elif not data:
            reply["body"] = {"text": "", "bytes": b""}.get(kind or "")
        elif kind == "bytes" or (sent == "bytes" and not kind and not response.charset_encoding):
            reply["body"] = data
        else:
            reply["body"] = text = data.decode(
                response.encoding or "utf-8", "replace"
            ).removeprefix("\ufeff")
            is_sound = sent != "json"
            if "json" in (kind, sent):
                with suppress(ValueError):
                    reply["body"], is_sound = pydantic_core.from_json(text), True
            if self._redactor.text(text) != text:  # Far quicker than a walk of the values.
                reply["body"] = self._redactor.data(reply["body"])
            return is_sound
        return True

    def _error(self, what: str, data: Any = None) -> ToolError:
        quoted = inert(self._redactor.text(what)[:_MAX_QUOTED]).rstrip(".")
        return ToolError(f"{self._label} {quoted}.{_MAY_HAVE_RUN * self._may_have_run}", data)

    async def _with_retries(self, hop: _Hop) -> tuple[httpx2.Response, bytes]:
        is_safe = hop.method in SAFE_METHODS
        for attempt in range(1, MAX_ATTEMPTS + 1):
            wait, is_last = _BACKOFF_SECONDS * attempt, attempt == MAX_ATTEMPTS
            try:
                response, data = await self._attempt(hop)
            except (httpx2.HTTPError, OSError) as error:
                was_sent = not isinstance(error, _NEVER_SENT)
                what = "broke off" if was_sent else "could not connect, so nothing was sent"
                failure = f"{what}: {str(error) or type(error).__name__}"
                self._may_have_run |= was_sent and not is_safe
                if is_last or (was_sent and not is_safe):
                    break
            else:
                self._may_have_run |= not (
                    is_safe
                    or response.is_client_error
                    or response.status_code in (301, 304, 307, 308)
                )
                if len(data) > self._limit and response.is_success:
                    failure = f"answered with over {self._limit:,} bytes. Ask it for less"
                    break
                wait = max(wait, _retry_after(response))
                is_transient = is_safe and response.status_code in _TRANSIENT
                if is_last or not is_transient or wait > MAX_WAIT_SECONDS:
                    return response, data
            await anyio.sleep(wait)
        raise self._error(failure)  # Out here, as the client's exception holds the credentials.

    async def _attempt(self, hop: _Hop) -> tuple[httpx2.Response, bytes]:
        flow = (self._credentials.flow or self._client.auth) if hop.is_trusted else None
        response = await self._client.send(
            self._request(hop), stream=True, auth=flow or httpx2.Auth(), follow_redirects=False
        )
        async with aclosing(response):
            if flow:
                self._secrets.update(secrets_in(response.request.headers.items()))
                self._redactor = Redactor(self._secrets)
            data = bytearray()
            if response.is_success:
                await receive(response, data, self._limit)
            else:
                with suppress(httpx2.HTTPError):  # The status is worth more than the body.
                    await receive(response, data, _MAX_ERROR_BYTES)
        return response, bytes(data)

    def _request(self, hop: _Hop) -> httpx2.Request:
        """Not the client's `build_request`, which would add the cookies of other tenants."""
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
            headers={name: value.encode() for name, value in headers.items()},
            content=message.content,
            files=message.parts,
        )

    def _redirected(self, hop: _Hop, response: httpx2.Response) -> _Hop | None:
        """The next request, if there is one that is safe to make."""
        if not response.next_request or response.next_request.url.scheme not in ("http", "https"):
            return None
        url, method, status = response.next_request.url, hop.method, response.status_code
        is_trusted = hop.is_trusted and url.origin == hop.url.origin
        message = replace(hop.message, query=[])
        if self._query:  # The server may have copied ours, which go only where they are trusted.
            pairs = [each.partition("=")[::2] for each in url.query.decode().split("&") if each]
            message.query = [pair for pair in pairs if pair[0] not in dict(self._query)]
            url = url.copy_with(query=None)
        if status in (302, 303) and method != "HEAD":
            method, message.content, message.parts = "GET", None, None
            message.headers = {k: v for k, v in message.headers.items() if k != "content-type"}
        if method not in SAFE_METHODS and (status == 301 or not is_trusted):
            return None
        if not is_trusted:
            message = Message(query=message.query, headers={"accept": message.headers["accept"]})
            if self._redactor.text(shown := f"{url}?{joined(message.query)}") != shown:
                return None
        return _Hop(method, url, message, is_trusted)


def _retry_after(response: httpx2.Response) -> float:
    """It is a number of seconds, or a date."""
    value = response.headers.get("retry-after", "0")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
