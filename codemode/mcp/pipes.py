"""Messages on a server's pipes, as the streams that the SDK reads and writes.

They run in the SDK's own tasks: a relay task each way would cost turns of the loop in every call.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import ByteReceiveStream, ObjectReceiveStream, ObjectSendStream
from anyio.streams.buffered import BufferedByteReceiveStream

from codemode._util.extras import needs_extra
from codemode.mcp.link import MAX_MESSAGE_BYTES, Link
from codemode.tools.values import to_plain

with needs_extra("mcp"):
    from mcp.shared.message import SessionMessage
    from mcp_types import jsonrpc_message_adapter

_FULL_PAUSE_SECONDS = 0.01
CLOSED = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Incoming(ObjectReceiveStream[SessionMessage]):
    def __init__(
        self, stdout: ByteReceiveStream, link: Link, on_end: Callable[[], Awaitable[None]]
    ) -> None:
        self._lines = BufferedByteReceiveStream(stdout)
        self._link, self._on_end = link, on_end

    async def receive(self) -> SessionMessage:
        try:
            while True:
                line = await self._lines.receive_until(b"\n", MAX_MESSAGE_BYTES)
                if message := _parse(line):
                    return message
                if line.strip():
                    self._link.overhear(b"(stdout) " + line + b"\n")
        except anyio.DelimiterNotFound:
            self._link.lose(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")
        except (anyio.IncompleteRead, *CLOSED):
            await self._on_end()  # Calls fail when this stream ends, so learn the cause first.
        raise anyio.EndOfStream

    async def aclose(self) -> None:
        """The pipe closes with its process."""


class Outgoing(ObjectSendStream[SessionMessage]):
    """A message is queued whole, so a cancelled call cannot leave half of one in the pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._backlog = bytearray()
        self._is_behind = anyio.Event()

    async def send(self, item: SessionMessage) -> None:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        while len(self._backlog) > MAX_MESSAGE_BYTES:
            await anyio.sleep(_FULL_PAUSE_SECONDS)
        self._backlog += line.encode() + b"\n"
        with suppress(OSError):
            self._write()
        if self._backlog:
            self._is_behind.set()

    async def catch_up(self) -> None:
        """Write what did not fit at once. It returns when the pipe breaks."""
        with suppress(*CLOSED):
            while True:
                await self._is_behind.wait()
                while self._backlog:
                    await anyio.wait_writable(self._descriptor)
                    self._write()
                self._is_behind = anyio.Event()

    def _write(self) -> None:
        with suppress(BlockingIOError):
            del self._backlog[: os.write(self._descriptor, self._backlog)]

    async def aclose(self) -> None:
        """The pipe closes with its process. Its number may then be reused."""
        self._descriptor = -1


def _parse(line: bytes) -> SessionMessage | None:
    line = line[max(line.find(b"{"), 0) :]  # Noise need not end in a newline.
    with suppress(ValueError):
        return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
    with suppress(ValueError, RecursionError):  # This way reads bad UTF-8 and lone surrogates.
        data = to_plain(json.loads(line.decode(errors="replace")))
        return SessionMessage(jsonrpc_message_adapter.validate_python(data, by_name=False))
    return None
