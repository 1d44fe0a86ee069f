"""Sends one call's request, with its retries and redirects, and reads the answer."""

import time
from collections.abc import Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import anyio
import httpx2

from codemode._util.http import UNPROXIED, error_text, receive, redacted_logs
from codemode._util.parsing import TooManyValues, parse_json
from codemode._util.redaction import Redactor
from codemode._util.steps import in_steps
from codemode._util.text import inert
from codemode.openapi.credentials import Credentials, WatchedAuth, secrets_in
from codemode.openapi.encoding import Message, Pair, escape, joined, overlaid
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
        mounts=UNPROXIED,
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
        self._is_trusted = credentials is not None
        self._credentials = credentials or Credentials({})
        self._query = overlaid(
            [(escape(k), escape(v)) for k, v in client.params.multi_items()],
            self._credentials.query,
        )
        self._secrets = set(self._credentials.secrets)
        defaults = [*client.params.multi_items(), *client.headers.items()]
        self._add_secrets([*defaults, *self._credentials.headers.items()])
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

    async def result(
        self, response: httpx2.Response, data: bytes, kind: Kind | None, *, with_headers: bool
    ) -> Any:
        """What the cell gets. `kind` is what the tool's declaration promises."""
        status = response.status_code
        what = f"answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
        reply: dict[str, Any] = {"status": status}
        if with_headers:
            shown = {
                name: value for name, value in response.headers.items() if "cookie" not in name
            }
            reply["headers"] = self._redactor.data(shown)
        try:
            reply["body"] = await self._body(response, data, kind if response.is_success else None)
        except TooManyValues as excess:
            raise self._error(f"{what}, with {excess}. Ask it for less") from None
        except ValueError:
            reply["body"] = self._redactor.text(data.decode(errors="replace"), 0, _MAX_ERROR_BYTES)
            what += ", but its JSON is not valid"
        else:
            if response.is_success:
                return reply if with_headers else reply["body"]
        for name in ("retry-after", "location"):
            if name in response.headers:
                what += f" ({name}: {self._redactor.text(response.headers[name], 0, 200)})"
        said = "" if isinstance(reply["body"], bytes | None) else error_text(reply["body"])
        raise self._error(f"{what}: {said}".rstrip(": "), reply)

    async def _body(self, response: httpx2.Response, data: bytes, kind: Kind | None) -> Any:
        """Raises `ValueError` if it claims to be JSON, and is not."""
        if response.status_code in (204, 205) or response.request.method == "HEAD":
            return None
        if kind == "bytes":
            return self._without_secrets(data)
        if not data:
            return "" if kind == "text" else None
        sent = kind_of(response.headers.get("content-type") or "text/plain")
        text = data.decode(response.encoding or "utf-8", "replace").removeprefix("\ufeff")
        is_text = kind == "text" or sent != "bytes" or response.charset_encoding
        body: Any = text if is_text else data
        if "json" in (kind, sent):
            try:
                body = await parse_json(text.encode())
            except ValueError:
                if sent == "json" and kind != "text":
                    raise
        if body is data:
            return self._without_secrets(data)
        if not self._redactor.may_be_in(text):  # Far quicker than a walk of the values.
            return body
        return await in_steps(lambda: self._redactor.data(body))

    def _add_secrets(self, named: Iterable[Pair]) -> None:
        self._secrets.update(secrets_in(named))
        self._redactor = Redactor(self._secrets, spare_words=True)

    def _without_secrets(self, data: bytes) -> bytes:
        return self._redactor.text(data.decode("latin-1")).encode("latin-1")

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
        auth = WatchedAuth(flow, self._add_secrets) if flow else httpx2.Auth()
        response = await self._client.send(
            self._request(hop), stream=True, auth=auth, follow_redirects=False
        )
        async with aclosing(response):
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
            headers={name.encode(): value.encode() for name, value in headers.items()},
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
