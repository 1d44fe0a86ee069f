"""Serves one client over standard input and output."""

import os
import select
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import anyio

from codemode._util.extras import needs_extra
from codemode._util.tasks import log
from codemode.mcp.gateway.gateway import Gateway
from codemode.mcp.gateway.server import mcp_server
from codemode.mcp.link import MAX_MESSAGE_BYTES

with needs_extra("mcp"):
    from mcp.server.stdio import stdio_server


class Wire:
    """Takes both streams for good: from now on, others read nothing and print to stderr.

    The SDK's own reads and writes block in threads, where a signal could not end them.
    """

    def __init__(self) -> None:
        self._input, self._output = os.dup(0), os.dup(1)
        with Path(os.devnull).open("rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    async def __aiter__(self) -> AsyncIterator[str]:
        line = bytearray()
        while chunk := await self._read():
            *ends, rest = chunk.split(b"\n")
            for end in ends:
                if text := (line + end).decode("utf-8-sig", "replace").strip():
                    yield text
                line.clear()
            line += rest
            if len(line) > MAX_MESSAGE_BYTES:
                log.error(
                    "A request is over %d MiB, so the gateway stops.", MAX_MESSAGE_BYTES >> 20
                )
                return

    async def write(self, text: str) -> None:
        data = memoryview(text.encode())
        with suppress(ConnectionError):  # The client is gone, and the end of input follows.
            while data:
                with suppress(PermissionError):  # A plain file cannot be waited for.
                    await anyio.wait_writable(self._output)
                data = data[os.write(self._output, data[: select.PIPE_BUF]) :]

    async def flush(self) -> None:
        """Nothing is buffered."""

    async def _read(self) -> bytes:
        with suppress(PermissionError):
            await anyio.wait_readable(self._input)
        with suppress(ConnectionError):
            return os.read(self._input, 1 << 16)
        return b""


async def serve_stdio(gateway: Gateway, wire: Wire) -> None:
    """Until the end of input. On every protocol, the pipe is the session."""
    server = mcp_server(gateway, lambda _: "stdio")
    async with stdio_server(cast(Any, wire), cast(Any, wire)) as (read, write):
        await server.run(read, write, server.create_initialization_options())
