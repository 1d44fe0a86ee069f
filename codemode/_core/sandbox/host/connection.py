"""The host's end of one worker's socket."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

import anyio

from codemode._core.sandbox.protocol import (
    FromWorker,
    HostMessage,
    ProtocolError,
    Start,
    WorkerMessage,
    encode_for_worker,
)
from codemode._core.util.sockets import NO_SIGPIPE
from codemode._core.util.tasks import Tasks, call_soon, outside_task

_READ_BYTES = 1 << 13  # Bounds how long a flood of small frames holds the event loop.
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
        self._inbox: deque[WorkerMessage] = deque()
        self._end: WorkerGone | ProtocolError | None = None  # What follows the last message.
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

    async def receive(self, try_take: Callable[[WorkerMessage], bool]) -> WorkerMessage:
        """Wait for a message that `try_take` leaves. It takes the others as soon as they come."""

        def is_due() -> bool:
            while self._inbox and try_take(self._inbox[0]):
                self._inbox.popleft()
            return bool(self._inbox or self._end)

        if not is_due():
            await self._reader.until(lambda: self._read() and is_due())
        if self._end and not self._inbox:
            raise self._end
        return self._inbox.popleft()

    def drain(self) -> Iterator[WorkerMessage]:
        """Stop the worker from writing, and give what it had already written."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RD)
        while self._inbox or (not self._end and self._read()):
            while self._inbox:
                yield self._inbox.popleft()
        if isinstance(self._end, ProtocolError):
            raise self._end

    def close(self) -> None:
        self._unsent.clear()
        self._end = None  # Its traceback refers to the cell.
        self._reader.stop()
        self._socket.close()

    def _read(self) -> bool:
        """Say whether there was anything to read, if only the end."""
        try:
            data = self._socket.recv(min(max(self._decoder.missing, _READ_BYTES), _MAX_READ_BYTES))
            self._inbox += self._decoder.feed(data)
        except BlockingIOError:
            return False
        except OSError:  # A reset: the worker left input unread.
            data, self._refused_input = b"", True
        except ProtocolError as error:
            self._end = error
        if data:
            self._has_spoken = True
        else:
            self._end = WorkerGone(before_start=self._refused_input and not self._has_spoken)
        return True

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
    """On asyncio it stays registered between waits, and reads without waking a task.

    To register costs more than to read, and so does a turn of the loop.
    """

    def __init__(self, source: socket.socket) -> None:
        self._source = source
        self._loop: asyncio.AbstractEventLoop | None = None  # While it is registered.
        self._waiting: tuple[asyncio.Future[None], Callable[[], bool]] | None = None

    async def until(self, read: Callable[[], bool]) -> None:
        """Call `read` whenever the socket is readable, until it gives `True`."""
        if not (loop := asyncio._get_running_loop()):
            await anyio.wait_readable(self._source)
            while not read():
                await anyio.wait_readable(self._source)
            return
        if not self._loop:
            loop.add_reader(self._source.fileno(), outside_task, self._on_readable)
            self._loop = loop
        self._waiting = (waiter := loop.create_future()), read
        try:
            await waiter
        finally:
            self._waiting = None

    def stop(self) -> None:
        """Call it before the socket is closed."""
        if self._loop:
            self._loop.remove_reader(self._source.fileno())
            self._loop = None

    def _on_readable(self) -> None:
        if self._waiting is None or self._waiting[0].done():
            self.stop()  # Nobody waits, so the bytes stay in the socket and hold the writer back.
            return
        waiter, read = self._waiting
        try:
            if read() and not waiter.done():
                waiter.set_result(None)
        except Exception as error:
            if not waiter.done():
                waiter.set_exception(error)
