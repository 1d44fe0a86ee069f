"""The stdio transport: a server as a child process, with one message on each line.

The SDK's own leaves a server's children running, reads lines of any length, and tells neither
how the server ended nor what it said. Our streams run in the SDK's tasks, since a relay task each
way would cost turns of the loop in every call.
"""

import os
import re
import signal
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from io import FileIO
from subprocess import DEVNULL

import anyio
import anyio.lowlevel
from anyio.abc import ByteReceiveStream, ObjectReceiveStream, ObjectSendStream, Process

from codemode._core.tools.values import to_plain
from codemode._core.util.extras import needs_extra
from codemode._core.util.parsing import SMALL_BYTES, TooManyValues, exact_number, parse_json
from codemode._core.util.steps import in_steps
from codemode.mcp.link import MAX_MESSAGE_BYTES, Link, MessageTooLarge
from codemode.mcp.replies import holds_data, marked_if_garbled, read_response
from codemode.mcp.servers import StdioServer, network_variables

with needs_extra("mcp"):
    from mcp.client.stdio import get_default_environment
    from mcp.shared.message import SessionMessage
    from mcp_types import JSONRPCMessage, JSONRPCRequest, JSONRPCResponse, jsonrpc_message_adapter

_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.01
# The watchdog's input ends when the host dies, even by SIGKILL. It then kills process group $0.
_WATCHDOG = 'read _; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'
_READ_BYTES = 1 << 16
_RESULTS_IN_A_TURN = 16  # Any other message is handled before the next is read.
_NOISE_BYTES_PER_SECOND = 8 << 20
_MESSAGE_MARK = b'"jsonrpc"'
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")
_CLOSED = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


class Incoming(ObjectReceiveStream[SessionMessage]):
    """The loop gets a turn every few messages, and junk is read slowly and never parsed."""

    def __init__(
        self,
        stdout: ByteReceiveStream,
        outgoing: "Outgoing",
        link: Link,
        on_end: Callable[[], Awaitable[None]],
    ) -> None:
        self._stdout, self._outgoing = stdout, outgoing
        self._link, self._on_end = link, on_end
        self._lines: deque[bytes | bytearray] = deque()
        self._unfinished = bytearray()
        self._results = 0  # In a row.

    async def receive(self) -> SessionMessage:
        try:
            while True:
                if self._lines and not self._results % _RESULTS_IN_A_TURN:
                    await anyio.lowlevel.checkpoint()
                while not self._lines:
                    await self._read_lines()
                message = await _parse(line := self._lines.popleft())
                self._results = self._results + 1 if isinstance(message, JSONRPCResponse) else 0
                if message is None:
                    self._note_junk([line])
                # Answers to a server that asks without reading would pile up.
                elif not (self._outgoing.is_full and isinstance(message, JSONRPCRequest)):
                    return SessionMessage(message)
        except (MessageTooLarge, TooManyValues) as excess:
            self._link.lose(f"it sent a message of {excess}")
        except (anyio.EndOfStream, *_CLOSED):
            await self._on_end()  # Calls fail when this stream ends, so learn the cause first.
        raise anyio.EndOfStream

    async def _read_lines(self) -> None:
        data = await self._stdout.receive(_READ_BYTES)
        first, *others = data.split(b"\n")
        self._unfinished += first
        if len(self._unfinished) > MAX_MESSAGE_BYTES:
            raise MessageTooLarge
        if not others:
            return
        lines: list[bytes | bytearray] = [self._unfinished, *filter(None, others[:-1])]
        self._unfinished = bytearray(others[-1])
        self._lines += (line for line in lines if _MESSAGE_MARK in line)
        self._note_junk(line for line in lines if _MESSAGE_MARK not in line)
        if not self._lines:
            await _pause_after(data)

    def _note_junk(self, lines: Iterable[bytes | bytearray]) -> None:
        ends = (line[-_READ_BYTES:] for line in lines if line and not line.isspace())
        self._link.add_stderr(b"".join(b"(stdout) " + end + b"\n" for end in ends))

    async def aclose(self) -> None:
        """Do nothing: the pipe closes with its process."""


class Outgoing(ObjectSendStream[SessionMessage]):
    """A message is queued whole, so a cancelled call cannot leave half of one in the pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._descriptor = descriptor
        self._backlog = bytearray()
        self._is_behind = anyio.Event()

    @property
    def is_full(self) -> bool:
        return len(self._backlog) > MAX_MESSAGE_BYTES

    async def send(self, item: SessionMessage) -> None:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        while self.is_full:
            await anyio.sleep(_POLL_SECONDS)
        self._backlog += line.encode() + b"\n"
        with suppress(OSError):
            self._write()
        if self._backlog:
            self._is_behind.set()

    async def catch_up(self) -> None:
        """Write what did not fit at once. It returns when the pipe breaks."""
        with suppress(*_CLOSED):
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
        """Forget the pipe, which closes with its process. Its number may then be reused."""
        self._descriptor = -1


async def _parse(line: bytes | bytearray) -> JSONRPCMessage | None:
    if (start := line.find(b"{")) > 0:
        line = line[start:]  # Noise need not end in a newline.
    with suppress(ValueError, RecursionError):
        number = exact_number if holds_data(line) else None
        data = await parse_json(marked_if_garbled(line), parse_float=number)
        if _SURROGATE_ESCAPE.search(line):  # The SDK cannot take a lone one.
            is_large = len(line) > SMALL_BYTES
            data = await in_steps(lambda: to_plain(data)) if is_large else to_plain(data)
        return jsonrpc_message_adapter.validate_python(read_response(data), by_name=False)
    return None


async def _pause_after(noise: bytes) -> None:
    """Slow down endless output, which would take the host's CPU. The server just waits."""
    await anyio.sleep(len(noise) / _NOISE_BYTES_PER_SECOND)


@asynccontextmanager
async def open_stdio(server: StdioServer, link: Link) -> AsyncIterator[tuple[Incoming, Outgoing]]:
    async def read_stderr() -> None:
        assert process.stderr
        with suppress(*_CLOSED):
            async for output in process.stderr:
                link.add_stderr(output)
                await _pause_after(output)
        drained.set()

    async def write() -> None:
        await outgoing.catch_up()
        await anyio.sleep(2 * _GRACE_SECONDS)  # If it has died, `on_end` can say more.
        link.lose("it closed its stdin")

    async def notice_exit() -> None:
        while process.returncode is None:
            await anyio.sleep(_GRACE_SECONDS / 2)
        _signal_group(process, signal.SIGKILL)  # Its children may hold its stdout open.

    async def on_end() -> None:
        with anyio.move_on_after(_GRACE_SECONDS):
            await _await_exit(process)
            await drained.wait()
        link.lose(_ending(process.returncode))

    drained = anyio.Event()
    read_end, write_end = os.pipe()
    with FileIO(read_end) as theirs, FileIO(write_end, "w") as ours:
        async with _running(server, theirs, ours) as process, anyio.create_task_group() as tasks:
            assert process.stdout
            outgoing = Outgoing(write_end)
            for task in (read_stderr, write, notice_exit):
                tasks.start_soon(task)
            try:
                yield Incoming(process.stdout, outgoing, link, on_end), outgoing
            finally:
                await outgoing.aclose()
                tasks.cancel_scope.cancel()


@asynccontextmanager
async def _running(server: StdioServer, theirs: FileIO, ours: FileIO) -> AsyncIterator[Process]:
    """Run the server's process. `theirs` and `ours` are the two ends of its stdin."""
    watchdog = None
    with theirs, anyio.CancelScope(shield=True):  # A process that is started must get an owner.
        process = await anyio.open_process(
            [server.command, *server.args],
            stdin=theirs,
            env={**get_default_environment(), **network_variables(server), **server.env},
            cwd=server.cwd,
            start_new_session=True,
        )
    try:
        with anyio.CancelScope(shield=True):
            watchdog = await anyio.open_process(
                ["/bin/sh", "-c", _WATCHDOG, str(process.pid)],
                stdout=DEVNULL,
                stderr=DEVNULL,
                env={"PATH": os.environ.get("PATH", os.defpath)},
                start_new_session=True,
            )
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            try:
                ours.close()
                await _await_exit(process)
                _signal_group(process, signal.SIGTERM)
                await _await_exit(process)
            finally:
                for child in filter(None, (process, watchdog)):
                    _signal_group(child, signal.SIGKILL)
            for child in filter(None, (process, watchdog)):
                with anyio.move_on_after(_GRACE_SECONDS), suppress(*_CLOSED):
                    await child.aclose()


async def _await_exit(process: Process) -> None:
    # On asyncio, `wait` also waits for the pipes, which the server's children may hold.
    with anyio.move_on_after(_GRACE_SECONDS):
        while process.returncode is None:
            await anyio.sleep(_POLL_SECONDS)


def _signal_group(process: Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


def _ending(code: int | None) -> str:
    if code is None:
        return "it closed its stdout"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with status {code}"
