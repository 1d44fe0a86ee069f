"""What our HTTP clients share: bounded reads, and logs and errors that hold no secret."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager, suppress
from contextvars import ContextVar
from itertools import islice
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

if TYPE_CHECKING:
    import httpx2

LOOPBACK = ("localhost", "127.0.0.1", "::1")
"""A proxy from the environment could not reach this machine's own services."""
UNPROXIED = {f"all://[{host}]" if ":" in host else f"all://{host}": None for host in LOOPBACK}
"""For a client's `mounts`."""

_MAX_DROPPED_BYTES = 128 << 20
_MAX_PIECES = 500
_LOGGERS = ("httpx2", *(f"httpcore2.{part}" for part in ("connection", "http11", "proxy", "socks")))

_redact: ContextVar[Callable[[str], str] | None] = ContextVar("codemode_redact", default=None)


async def receive(response: "httpx2.Response", data: bytearray, limit: int) -> None:
    """Stop once past `limit`, by a cancellation: a `break` leaves the client's generators open."""
    with anyio.CancelScope() as reading:
        async with aclosing(response.aiter_bytes()) as pieces:
            dropped = 0
            async for piece in pieces:
                await anyio.lowlevel.cancel_shielded_checkpoint()  # Unpacking has none.
                if len(data) <= limit:
                    data += piece
                elif (dropped := dropped + len(piece)) > _MAX_DROPPED_BYTES:
                    return  # The cancellation waits for the next read, which a bomb puts off.
                if len(data) > limit:
                    reading.cancel()


def error_text(reply: Any) -> str:
    """What a server says is wrong, from the fields where servers usually put it."""
    for name in ("error", "detail", "message"):
        if isinstance(reply, dict) and reply.get(name):
            reply = reply[name]
    if isinstance(reply, str):
        return reply.strip()
    pieces = json.JSONEncoder(ensure_ascii=False).iterencode(reply)  # Only its start is shown.
    with suppress(RecursionError):
        return "".join(islice(pieces, _MAX_PIECES))
    return ""


@contextmanager
def redacted_logs(redact: Callable[[str], str]) -> Iterator[None]:
    """The client logs URLs, status lines and headers, any of which may hold a key."""
    token = _redact.set(redact)
    try:
        yield
    finally:
        _redact.reset(token)


def _redact_record(record: logging.LogRecord) -> bool:
    if redact := _redact.get():
        record.msg, record.args = redact(record.getMessage()), ()
    return True


for _name in _LOGGERS:
    logging.getLogger(_name).addFilter(_redact_record)
