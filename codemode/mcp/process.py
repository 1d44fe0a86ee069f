"""The stdio transport: a server as a child process.

The SDK's own leaves a server's children running, reads lines of any length, and tells neither
how the server ended nor what it said.
"""

import json
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from subprocess import DEVNULL
from typing import Any

import anyio
from anyio.abc import Process
from anyio.streams.buffered import BufferedByteReceiveStream
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from codemode._extras import needs_extra
from codemode.mcp.link import MAX_MESSAGE_BYTES, Link
from codemode.mcp.servers import StdioServer
from codemode.tools.values import to_plain

with needs_extra("mcp"):
    from mcp.client.stdio import get_default_environment
    from mcp.shared.message import SessionMessage
    from mcp_types import jsonrpc_message_adapter

_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.01
_CLOSED = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)
# Its input ends when the host does, even by SIGKILL. Then it ends the process group $0.
_WATCHDOG = 'read _; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'


@asynccontextmanager
async def open_stdio(server: StdioServer, link: Link) -> AsyncIterator[Any]:
    async with AsyncExitStack() as stack:
        process = await stack.enter_async_context(_running(server))
        deliver, incoming = anyio.create_memory_object_stream[SessionMessage]()
        outgoing, to_write = anyio.create_memory_object_stream[SessionMessage]()
        for stream in (deliver, incoming, outgoing, to_write):
            stack.callback(stream.close)
        async with anyio.create_task_group() as pipes:
            pipes.start_soon(_listen, process, deliver, link)
            pipes.start_soon(_write, process, to_write, link)
            yield incoming, outgoing
            pipes.cancel_scope.cancel()


@asynccontextmanager
async def _running(server: StdioServer) -> AsyncIterator[Process]:
    watchdog = None
    with anyio.CancelScope(shield=True):  # A process that is started must get an owner.
        process = await anyio.open_process(
            [server.command, *server.args],
            env={**get_default_environment(), **server.env},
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
                await _ask_to_exit(process)
            finally:
                for child in filter(None, (process, watchdog)):
                    _signal_group(child, signal.SIGKILL)
            for child in filter(None, (process, watchdog)):
                with anyio.move_on_after(_GRACE_SECONDS), suppress(*_CLOSED):
                    await child.aclose()


async def _ask_to_exit(process: Process) -> None:
    assert process.stdin
    with suppress(*_CLOSED):
        await process.stdin.aclose()
    await _await_exit(process)
    _signal_group(process, signal.SIGTERM)
    await _await_exit(process)


async def _await_exit(process: Process) -> None:
    # On asyncio, `wait` also waits for the pipes, which the server's children may hold.
    with anyio.move_on_after(_GRACE_SECONDS):
        while process.returncode is None:
            await anyio.sleep(_POLL_SECONDS)


def _signal_group(process: Process, number: signal.Signals) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)


async def _listen(
    process: Process, deliver: MemoryObjectSendStream[SessionMessage], link: Link
) -> None:
    """Calls fail when `deliver` closes, so the link learns the whole cause before that."""

    async def read_stderr() -> None:
        assert process.stderr
        with suppress(*_CLOSED):
            async for output in process.stderr:
                link.overhear(output)
        drained.set()

    async def notice_exit() -> None:
        while process.returncode is None:
            await anyio.sleep(_GRACE_SECONDS / 2)
        reading.deadline = anyio.current_time() + _GRACE_SECONDS / 2

    drained, reading = anyio.Event(), anyio.CancelScope()
    with deliver:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(read_stderr)
            tasks.start_soon(notice_exit)
            with reading:
                await _read(process, deliver, link)
            with anyio.move_on_after(_GRACE_SECONDS):
                await _await_exit(process)
                await drained.wait()
            link.lose(_ending(process.returncode))
            tasks.cancel_scope.cancel()


def _ending(code: int | None) -> str:
    if code is None:
        return "it closed its stdout"
    return f"it was killed by signal {-code}" if code < 0 else f"it exited with status {code}"


async def _read(
    process: Process, deliver: MemoryObjectSendStream[SessionMessage], link: Link
) -> None:
    assert process.stdout
    lines = BufferedByteReceiveStream(process.stdout)
    try:
        with suppress(anyio.IncompleteRead, *_CLOSED):
            while True:
                line = await lines.receive_until(b"\n", MAX_MESSAGE_BYTES)
                if message := _parse(line):
                    await deliver.send(message)
                elif line.strip():
                    link.overhear(b"(stdout) " + line + b"\n")
    except anyio.DelimiterNotFound:
        link.lose(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MiB")


def _parse(line: bytes) -> SessionMessage | None:
    line = line[max(line.find(b"{"), 0) :]  # Noise need not end in a newline.
    with suppress(ValueError):
        return SessionMessage(jsonrpc_message_adapter.validate_json(line, by_name=False))
    with suppress(ValueError, RecursionError):  # This way reads bad UTF-8 and lone surrogates.
        data = to_plain(json.loads(line.decode(errors="replace")))
        return SessionMessage(jsonrpc_message_adapter.validate_python(data, by_name=False))
    return None


async def _write(
    process: Process, to_write: MemoryObjectReceiveStream[SessionMessage], link: Link
) -> None:
    assert process.stdin
    async for item in to_write:
        line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
        try:
            await process.stdin.send(line.encode() + b"\n")
        except _CLOSED:
            await anyio.sleep(2 * _GRACE_SECONDS)  # If it has died, the reader can say more.
            link.lose("it closed its stdin")
