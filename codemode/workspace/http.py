"""Posts JSON to an endpoint, and lets its key into no result, error or log."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import anyio

from codemode._util.extras import needs_extra
from codemode._util.http import LOOPBACK, error_text, receive, redacted_logs
from codemode._util.parsing import TooManyValues, parse_json
from codemode._util.redaction import Redactor
from codemode._util.text import inert
from codemode.tools.tool import ToolError
from codemode.workspace.endpoint import Endpoint

with needs_extra("web"):
    import httpx2

_RETRY_SECONDS = 0.2
_MAX_ERROR_BYTES = 64 << 10
_MAX_QUOTED = 500


@dataclass(frozen=True, slots=True)
class _Failure:
    """Not an exception, since the client's own hold the request, and with it the key."""

    what: str
    status: int | None = None
    is_transient: bool = False
    may_have_run: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    name: str
    endpoint: Endpoint
    seconds: float
    """For the whole request, with its retry."""
    max_bytes: int
    is_repeatable: bool
    """If false, only a request that was never sent is tried again."""

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Give the reply's object, whose texts the caller has to `redact`."""
        content = json.dumps(body).encode()
        outcome: dict[str, Any] | _Failure
        with redacted_logs(self.redact), anyio.move_on_after(self.seconds) as deadline:
            outcome = await self._attempt(path, content)
            if isinstance(outcome, _Failure) and self._is_worth_a_retry(outcome):
                await anyio.sleep(_RETRY_SECONDS)
                outcome = await self._attempt(path, content)
        if deadline.cancelled_caught:
            outcome = _Failure(f"did not answer within {self.seconds:g} s")
        if isinstance(outcome, _Failure):
            raise self.error(outcome.what, outcome.status, may_have_run=outcome.may_have_run)
        return outcome

    def error(self, what: str, status: int | None, *, may_have_run: bool = True) -> ToolError:
        quoted = self.redact(what[:_MAX_ERROR_BYTES])[:_MAX_QUOTED]
        message = f"The {self.name} service {inert(quoted).rstrip('.')}."
        if may_have_run and not self.is_repeatable:
            message += " The request may have been billed, so it was not repeated."
        return ToolError(message, {"status": status})

    def redact(self, text: str) -> str:
        return Redactor([self.endpoint.key]).text(text)

    def _is_worth_a_retry(self, failure: _Failure) -> bool:
        return failure.is_transient and (self.is_repeatable or not failure.may_have_run)

    async def _attempt(self, path: str, content: bytes) -> dict[str, Any] | _Failure:
        base = urlsplit(self.endpoint.url)
        url = base._replace(path=base.path.rstrip("/") + path).geturl()
        headers = {
            "Authorization": f"Bearer {self.endpoint.key}",
            "Content-Type": "application/json",
        }
        trust_env = not (base.scheme == "http" and base.hostname in LOOPBACK)
        try:
            async with (
                httpx2.AsyncClient(timeout=None, trust_env=trust_env) as client,
                client.stream("POST", url, content=content, headers=headers) as response,
            ):
                return await self._read(response)
        except (httpx2.ConnectError, httpx2.InvalidURL) as error:
            what = f"cannot be reached: {str(error) or type(error).__name__}"
            return _Failure(what, is_transient=True, may_have_run=False)
        except (httpx2.HTTPError, OSError) as error:
            return _Failure(f"broke off: {str(error) or type(error).__name__}", is_transient=True)

    async def _read(self, response: httpx2.Response) -> dict[str, Any] | _Failure:
        status, data = response.status_code, bytearray()
        answered = f"answered HTTP {status} {httpx2.codes.get_reason_phrase(status)}".rstrip()
        if 300 <= status < 400:
            what = f"{answered}. Redirects are not followed: the host has to set the final URL"
            return _Failure(what, status, may_have_run=False)
        if not response.is_success:
            with suppress(httpx2.HTTPError):  # The status is worth more than the body.
                await receive(response, data, _MAX_ERROR_BYTES)
            what = f"{answered}: {error_text(await _parsed(data))}".rstrip(": ")
            return _Failure(what, status, is_transient=status >= 500, may_have_run=status >= 500)
        await receive(response, data, self.max_bytes)
        if len(data) > self.max_bytes:
            return _Failure(f"{answered}, with over {self.max_bytes >> 20} MiB", status)
        if not isinstance(reply := await _parsed(data), dict):
            return _Failure(f"{answered}, but with no JSON object: {error_text(reply)}", status)
        if reply.get("error"):
            return _Failure(f"{answered}, but with an error: {error_text(reply)}", status)
        return reply


async def _parsed(data: bytearray) -> Any:
    """Its JSON, or else a text for an error message."""
    try:
        return await parse_json(data)
    except TooManyValues as excess:
        return f"it has {excess}"
    except ValueError:
        return data[:_MAX_ERROR_BYTES].decode(errors="replace")
