"""Posts JSON to an endpoint, and lets its key into no result, error or log."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import anyio
import anyio.to_thread

from codemode import ToolError
from codemode._core.util.extras import needs_extra
from codemode._core.util.parsing import TooManyValues, parse_json
from codemode.workspace.endpoint import Endpoint

with needs_extra("web"):
    import httpx2

    from codemode._core.util.caller import Caller, Retries, answered, error_text, new_client

T = TypeVar("T")

_RETRIES = Retries(2, range(500, 600), "The request may have been billed, so it was not repeated.")


@dataclass(frozen=True, slots=True, kw_only=True)
class Service:
    name: str
    endpoint: Endpoint
    seconds: float
    """For the whole request, with its retry."""
    max_bytes: int
    is_repeatable: bool
    """If false, only a request that was never sent is tried again."""

    async def post(
        self, path: str, body: dict[str, Any], read: Callable[[dict[str, Any], Caller], T]
    ) -> T:
        """Give what `read` makes of the reply's object, whose texts it has to redact."""
        base, key = urlsplit(self.endpoint.url), self.endpoint.key
        request = partial(
            httpx2.Request,
            "POST",
            base._replace(path=base.path.rstrip("/") + path).geturl(),
            headers={"authorization": f"Bearer {key}", "content-type": "application/json"},
            content=json.dumps(body),
        )
        async with await anyio.to_thread.run_sync(new_client) as client:
            label = f"The {self.name} service"
            caller = Caller(
                client, label, _error, max_bytes=self.max_bytes, secrets=[key], retries=_RETRIES
            )
            with anyio.move_on_after(self.seconds) as deadline:
                response, data = await caller.send(request, is_safe=self.is_repeatable, auth=None)
        if deadline.cancelled_caught:
            raise caller.error(f"did not answer within {self.seconds:g} s")
        reply = await _parsed(data)
        if response.is_redirect:
            what = ". Redirects are not followed: the host has to set the final URL"
        elif not response.is_success:
            what = f": {error_text(reply)}".rstrip(": ")
        elif not isinstance(reply, dict):
            what = f", but with no JSON object: {error_text(reply)}"
        elif reply.get("error"):
            what = f", but with an error: {error_text(reply)}"
        else:
            return read(reply, caller)
        raise caller.error(answered(response) + what, {"status": response.status_code})


def _error(message: str, data: Any) -> ToolError:
    return ToolError(message, data or {"status": None})


async def _parsed(data: bytes) -> Any:
    """Give a reply's JSON, or else a text for an error message."""
    try:
        return await parse_json(data)
    except TooManyValues as excess:
        return f"it has {excess}"
    except ValueError:
        return data.decode(errors="replace")
