"""Sends a tool's HTTP requests: retries that double no effect, bounded reads, and no leaked key."""

import json
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Container, Iterable
from contextlib import aclosing, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from http.cookiejar import CookieJar, DefaultCookiePolicy
from itertools import islice
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel
import httpx2

from codemode._core.util.http import UNPROXIED
from codemode._core.util.redaction import MIN_GUESSED_LENGTH, Redactor, secrets_in
from codemode._core.util.text import inert

USER_AGENT = "codemode"
MAX_WAIT_SECONDS = 30
MAX_ERROR_BYTES = 64 << 10
LARGE_BYTES = 256 << 10

_BACKOFF_SECONDS = 0.25
_MAX_DROPPED_BYTES = 128 << 20
_MAX_QUOTED = 1000
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.InvalidURL)
_REASONS = ("message", "detail", "title", "error_description", "errors", "error")
_LOGGERS = ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks")))

_sending: ContextVar["Caller | None"] = ContextVar("codemode_caller", default=None)


class Retries(NamedTuple):
    attempts: int = 3
    statuses: Container[int] = (408, 429, 502, 503, 504)
    """Those after which a safe request is tried again."""
    warning: str = "It may have taken effect: check before any retry."
    """Ends an error once a request that is not safe may have arrived."""


_USUAL_RETRIES = Retries()


def new_client() -> httpx2.AsyncClient:
    """Tenants share it, so it keeps no cookies, and none of them waits for another's connection."""
    return httpx2.AsyncClient(
        headers={"user-agent": USER_AGENT},
        timeout=httpx2.Timeout(None, connect=10),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
        mounts=UNPROXIED,
    )


class Caller:
    """The requests of one call.

    Args:
        label: How its errors begin.
        error_type: Makes an error from a message and its data.
        on_large: Awaited before a body is read past `LARGE_BYTES`.
    """

    def __init__(
        self,
        client: httpx2.AsyncClient,
        label: str,
        error_type: Callable[[str, Any], Exception],
        *,
        max_bytes: int,
        secrets: Iterable[str] = (),
        retries: Retries = _USUAL_RETRIES,
        on_large: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint,
    ) -> None:
        self.client, self._label, self._error_type = client, label, error_type
        self._max_bytes, self._retries, self._on_large = max_bytes, retries, on_large
        self._secrets = set(secrets)
        self._may_have_run = False
        self.hide([*client.params.multi_items(), *client.headers.items()])

    def hide(self, named: Iterable[tuple[str, str]]) -> None:
        """Also mask what looks like a secret in these headers or parameters."""
        guessed = (secret for name, value in named for secret in secrets_in(name, value))
        self._secrets.update(each for each in guessed if len(each) >= MIN_GUESSED_LENGTH)
        self.redactor = Redactor(self._secrets, spare_words=True)

    def error(self, what: str, data: Any = None) -> Exception:
        quoted = inert(self.redactor.text(what, 0, _MAX_QUOTED))[:_MAX_QUOTED].rstrip(".")
        doubt = f" {self._retries.warning}" if self._may_have_run else ""
        return self._error_type(f"{self._label} {quoted}.{doubt}", data)

    async def send(
        self, request: Callable[[], httpx2.Request], *, is_safe: bool, auth: httpx2.Auth | None
    ) -> tuple[httpx2.Response, bytes]:
        """Give the response, whatever its status, and its body.

        A request that is not safe is tried again only if it was never sent.
        """
        could_have_run = self._may_have_run
        for attempt in range(1, self._retries.attempts + 1):
            wait, is_last = _BACKOFF_SECONDS * attempt, attempt == self._retries.attempts
            self._may_have_run |= not is_safe
            try:
                response, data = await self._attempt(request(), auth)
            except _NEVER_SENT as error:
                self._may_have_run = could_have_run
                failure = f"cannot be reached, so nothing was sent: {_reason(error)}"
            except (httpx2.HTTPError, OSError) as error:
                failure, is_last = f"broke off: {_reason(error)}", is_last or not is_safe
            else:
                if response.is_client_error or response.status_code in (301, 304, 307, 308):
                    self._may_have_run = could_have_run
                if len(data) > self._max_bytes and response.is_success:
                    failure = f"answered with over {self._max_bytes:,} bytes. Ask it for less"
                    break
                wait = max(wait, _retry_after(response))
                is_transient = is_safe and response.status_code in self._retries.statuses
                if is_last or not is_transient or wait > MAX_WAIT_SECONDS:
                    return response, data
            if is_last:
                break
            await anyio.sleep(wait)
        raise self.error(failure)  # Out here, as the client's exception holds the credentials.

    async def _attempt(
        self, request: httpx2.Request, auth: httpx2.Auth | None
    ) -> tuple[httpx2.Response, bytes]:
        request.headers.setdefault("user-agent", USER_AGENT)
        watched = _WatchedAuth(auth, self) if auth else httpx2.Auth()
        data, token = bytearray(), _sending.set(self)
        try:
            response = await self.client.send(
                request, stream=True, auth=watched, follow_redirects=False
            )
            async with aclosing(response):
                if response.is_success:
                    await self._receive(response, data, self._max_bytes)
                else:
                    with suppress(httpx2.HTTPError):  # The status is worth more than the body.
                        await self._receive(response, data, MAX_ERROR_BYTES)
        finally:
            _sending.reset(token)
        return response, bytes(data)

    async def _receive(self, response: httpx2.Response, data: bytearray, limit: int) -> None:
        """Stop past `limit`, by a cancellation: a `break` leaves the client's generators open."""
        with anyio.CancelScope() as reading:
            async with aclosing(response.aiter_bytes()) as pieces:
                dropped = 0
                async for piece in pieces:
                    await anyio.lowlevel.cancel_shielded_checkpoint()  # Unpacking has none.
                    if len(data) <= LARGE_BYTES < len(data) + len(piece) <= limit:
                        await self._on_large()
                    if len(data) <= limit:
                        data += piece
                    elif (dropped := dropped + len(piece)) > _MAX_DROPPED_BYTES:
                        return  # The cancellation waits for the next read, which a bomb puts off.
                    if len(data) > limit:
                        reading.cancel()


class _WatchedAuth(httpx2.Auth):
    """Hides the headers and query parameters that `auth` adds, before they are sent or logged."""

    def __init__(self, auth: httpx2.Auth, caller: Caller) -> None:
        self._auth, self._caller = auth, caller

    async def async_auth_flow(
        self, request: httpx2.Request
    ) -> AsyncGenerator[httpx2.Request, httpx2.Response]:
        before = _named_values(request)
        async with aclosing(self._auth.async_auth_flow(request)) as flow:
            with suppress(StopAsyncIteration):
                request = await anext(flow)
                while True:
                    self._caller.hide(_named_values(request) - before)
                    request = await flow.asend((yield request))


def _named_values(request: httpx2.Request) -> set[tuple[str, str]]:
    return {*request.headers.multi_items(), *request.url.params.multi_items()}


def answered(response: httpx2.Response) -> str:
    """Begin to say what went wrong."""
    status = response.status_code
    return f"answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()


def error_text(reply: Any) -> str:
    """What a server says is wrong. Any field may hold the reason, so none is left out."""
    while isinstance(reply, dict):
        reply = {key: reply[key] for key in (*_REASONS, *reply) if reply.get(key) not in (None, "")}
        if len(reply) != 1 or next(iter(reply)) not in _REASONS:
            break
        (reply,) = reply.values()
    if isinstance(reply, str):
        return reply.strip()
    with suppress(RecursionError):  # Only its start is shown.
        return "".join(islice(json.JSONEncoder(ensure_ascii=False).iterencode(reply), _MAX_QUOTED))
    return ""


def _reason(error: Exception) -> str:
    return str(error) or type(error).__name__


def _retry_after(response: httpx2.Response) -> float:
    """It is a number of seconds, or a date."""
    value = response.headers.get("retry-after", "0")
    with suppress(ValueError):
        return float(value)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0


def _redact_record(record: logging.LogRecord) -> bool:
    """The client logs URLs, status lines and headers, any of which may hold a key."""
    if caller := _sending.get():
        record.msg, record.args = caller.redactor.text(record.getMessage()), ()
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_redact_record)
