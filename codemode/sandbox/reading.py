"""Reads a socket again and again, on asyncio or trio."""

import asyncio
import socket

import anyio


class Reader:
    """On asyncio it stays registered between reads, since registering costs more than reading."""

    def __init__(self, source: socket.socket) -> None:
        self._source = source
        self._loop: asyncio.AbstractEventLoop | None = None  # While it is registered.
        self._waiter: asyncio.Future[None] | None = None
        self._size = 0
        self._unread: bytes | None = None  # In the waiter, a cancellation would lose it.

    async def read(self, size: int) -> bytes:
        """Empty at the end of the stream."""
        self._size = size
        while self._unread is None:
            if loop := self._loop or self._register():
                self._waiter = loop.create_future()
                await self._waiter
            else:
                await anyio.wait_readable(self._source)
                self._receive()
        return self.take_unread()

    def take_unread(self) -> bytes:
        data, self._unread = self._unread, None
        return data or b""

    def stop(self) -> None:
        """Call it before the socket is closed."""
        if self._loop:
            self._loop.remove_reader(self._source.fileno())
            self._loop = None

    def _register(self) -> asyncio.AbstractEventLoop | None:
        if loop := asyncio._get_running_loop():
            loop.add_reader(self._source.fileno(), self._on_readable)
            self._loop = loop
        return loop

    def _on_readable(self) -> None:
        if self._waiter is None or self._waiter.done():
            self.stop()  # Nobody waits, so the bytes stay in the socket and hold the writer back.
            return
        try:
            self._receive()
        except OSError as error:
            self._waiter.set_exception(error)
        else:
            self._waiter.set_result(None)

    def _receive(self) -> None:
        try:  # noqa: SIM105  (`suppress` is slow for so hot a path)
            self._unread = self._source.recv(self._size)
        except BlockingIOError:
            pass
