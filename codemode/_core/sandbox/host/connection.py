"""The host's end of one worker's socket."""

import asyncio
import socket
from collections.abc import Iterator
from contextlib import suppress

import anyio

from codemode._core.sandbox.protocol import (
    FromWorker,
    HostMessage,
    Start,
    WorkerMessage,
    encode_for_worker,
)
from codemode._core.util.sockets import NO_SIGPIPE
from codemode._core.util.tasks import Tasks, call_soon

_READ_BYTES = 1 << 14  # Bounds how long a flood of small frames holds the event loop.
_MAX_READ_BYTES = 1 << 20
_BATCH_BYTES = 1 << 16


class WorkerGone(Exception):
    def __init__(self, *, before_start: bool) -> None:
        self.before_start = before_start
        """It died without reading its cell, so another worker can safely run it."""


class Connection:
    def __init__(self, ours: socket.socket) -> None:
        self._socket = ours
        self._decoder = FromWorker(0)
        self._unsent = bytearray()
        self._reader = Reader(ours)
        self._writer = Tasks()
        self._has_spoken = False
        self._refused_input = False

    def start(self, start: Start) -> None:
        self._decoder = FromWorker(start.max_value_bytes)
        self.send(start)

    def send(self, message: HostMessage, *, expect_more: bool = False) -> None:
        """Never blocks or raises: `receive` reports a dead worker.

        With `expect_more`, one write takes all that is sent before the event loop turns.
        """
        is_first = not self._unsent
        self._unsent += encode_for_worker(message)
        if not expect_more or len(self._unsent) >= _BATCH_BYTES:
            self._flush()
        elif is_first:
            call_soon(self._flush)

    @property
    def is_congested(self) -> bool:
        return bool(self._unsent and self._writer)

    async def flushed(self) -> None:
        await self._writer.join()

    async def receive(self) -> Iterator[WorkerMessage]:
        """Wait for more bytes, and give the messages that they complete."""
        try:
            data = await self._reader.read(self._read_size)
        except ConnectionError:  # A reset: the worker left input unread.
            data, self._refused_input = b"", True
        if not data:
            raise WorkerGone(before_start=self._refused_input and not self._has_spoken)
        self._has_spoken = True
        return self._decoder.feed(data)

    def drain(self) -> Iterator[WorkerMessage]:
        """Stop the worker from writing, and give what it had already written."""
        yield from self._decoder.feed(self._reader.take_unread())
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
            while data := self._socket.recv(self._read_size):
                yield from self._decoder.feed(data)

    def close(self) -> None:
        self._unsent.clear()
        self._reader.stop()
        self._socket.close()

    @property
    def _read_size(self) -> int:
        return min(max(self._decoder.missing, _READ_BYTES), _MAX_READ_BYTES)

    def _flush(self) -> None:
        if not self._writer and not self._write():
            self._writer.spawn(self._write_the_rest)

    def _write(self) -> bool:
        """Write what the socket takes now, and say whether that was everything."""
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, NO_SIGPIPE)]
        except BlockingIOError:
            return False
        except OSError:
            self._refused_input = True
            self._unsent.clear()
        return True

    async def _write_the_rest(self) -> None:
        while not self._write():
            await anyio.wait_writable(self._socket)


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
