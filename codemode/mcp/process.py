"""The stdio transport: a server as a child process.

The SDK's own leaves a server's children running, reads lines of any length, and tells neither
how the server ended nor what it said.
"""

import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from io import FileIO
from subprocess import DEVNULL

import anyio
from anyio.abc import Process

from codemode._util.extras import needs_extra
from codemode.mcp.link import Link
from codemode.mcp.pipes import CLOSED, Incoming, Outgoing
from codemode.mcp.servers import StdioServer

with needs_extra("mcp"):
    from mcp.client.stdio import get_default_environment

_GRACE_SECONDS = 1.0
_POLL_SECONDS = 0.01
# Its input ends when the host does, even by SIGKILL. Then it ends the process group $0.
_WATCHDOG = 'read _; kill -s TERM -- "-$0" && sleep 1 && kill -s KILL -- "-$0"'


@asynccontextmanager
async def open_stdio(server: StdioServer, link: Link) -> AsyncIterator[tuple[Incoming, Outgoing]]:
    async def read_stderr() -> None:
        assert process.stderr
        with suppress(*CLOSED):
            async for output in process.stderr:
                link.overhear(output)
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
                yield Incoming(process.stdout, link, on_end), outgoing
            finally:
                await outgoing.aclose()
                tasks.cancel_scope.cancel()


@asynccontextmanager
async def _running(server: StdioServer, theirs: FileIO, ours: FileIO) -> AsyncIterator[Process]:
    """`theirs` and `ours` are the two ends of its stdin."""
    watchdog = None
    with theirs, anyio.CancelScope(shield=True):  # A process that is started must get an owner.
        process = await anyio.open_process(
            [server.command, *server.args],
            stdin=theirs,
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
                ours.close()
                await _await_exit(process)
                _signal_group(process, signal.SIGTERM)
                await _await_exit(process)
            finally:
                for child in filter(None, (process, watchdog)):
                    _signal_group(child, signal.SIGKILL)
            for child in filter(None, (process, watchdog)):
                with anyio.move_on_after(_GRACE_SECONDS), suppress(*CLOSED):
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
