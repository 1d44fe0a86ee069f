"""The host's side of a session's supervisor, and of each command: its input, output and end."""

import os
import socket
import subprocess
import termios
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO

import anyio

from codemode._core.util import processes
from codemode._core.util.sockets import NO_SIGPIPE, for_child, socket_pair
from codemode.workspace.shell.capture import Capture
from codemode.workspace.shell.policy import Policy
from codemode.workspace.shell.settings import boot_command
from codemode.workspace.shell.supervisor import INTERRUPT, Order, ShellConfig, framed

CLOSE_SECONDS = 10
_TERMINAL_SIZE = (50, 200)
_MAX_TYPED_LINE = 4095
_END_OF_INPUT = b"\x04"
_READ_BYTES = 64 << 10
_MAX_PIPE_BYTES = 1 << 20
_MAX_REPORT_BYTES = 8 << 10
# A pause after each read keeps endless output from taking the host's CPU. The writer just waits.
# There is none while a call waits and output is kept in bulk, which the capture's limit bounds.
_BULK_BYTES = 4096
_PAUSE_SECONDS, _IDLE_PAUSE_SECONDS = 0.002, 0.025
_STRAGGLER_SECONDS = 0.2  # For output that trails the shell's exit, as in `make > >(tee log)`.
_STALL_SECONDS, _MAX_WRITE_SECONDS = 2, 30


class Supervisor:
    """It belongs to no event loop, so any thread may stop it."""

    def __init__(self, config: ShellConfig) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            self._host_link, host_link = _linked_sockets(ours, theirs)
            self._orders, orders = _linked_sockets(ours, theirs)
            self._process = subprocess.Popen(
                boot_command("supervise"),
                stdin=theirs.enter_context(for_child(host_link)),
                stdout=theirs.enter_context(for_child(orders)),
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=processes.python_environment(),
                start_new_session=True,  # Ctrl-C is for the host alone.
            )
            for connection in (self._host_link, self._orders):
                connection.settimeout(CLOSE_SECONDS)
            self._host_link.sendall(framed(config), NO_SIGPIPE)
            ours.pop_all()
        self._has_spawner = False
        self._covering = threading.Lock()

    def confine(self, policy: Policy | None) -> None:
        """Set the policy of the commands that start from now on."""
        self._orders.sendall(b"\0" * self._has_spawner + framed(policy), NO_SIGPIPE)
        self._has_spawner = True

    def spawn(self, descriptors: Sequence[int]) -> None:
        socket.send_fds(self._orders, [b"\0"], descriptors, NO_SIGPIPE)

    def cover(self, files: list[str]) -> bool:
        """Hide files from the commands that are running too, and say whether that was done."""
        with self._covering, suppress(OSError):
            self._host_link.sendall(framed(files), NO_SIGPIPE)
            return bool(self._host_link.recv(1))
        return False

    def stop(self) -> None:
        """Tell the supervisor to end every process, remove the temporary folder, and exit."""
        for connection in (self._host_link, self._orders):
            _hang_up(connection)
            connection.close()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None


def _linked_sockets(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket_pair()
    return ours.enter_context(near), theirs.enter_context(far)


def _hang_up(connection: socket.socket) -> None:
    """Stop sending. The other side reads an end, and can still answer."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)


class Command:
    """Something must await `run`, which owns the descriptors."""

    def __init__(
        self, order: Order, capture: Capture, spawn: Callable[[Sequence[int]], None]
    ) -> None:
        self.capture = capture
        self.exit_code: int | None = None
        self.failure: str | None = None
        """Why it has no exit code, and never will."""
        self.exited = anyio.Event()
        """The shell has exited, and its output is in `capture`."""
        self.gone = anyio.Event()
        """Every process that it started has exited too."""
        self.callers = 0
        """How many calls are writing to it or waiting for it."""
        self.order = order
        self._writing = anyio.Lock()
        with ExitStack() as ours, ExitStack() as theirs:
            self._link, link = _linked_sockets(ours, theirs)
            self._input, self._output, *ends = (_terminal if order.tty else _pipes)(ours, theirs)
            for stream in (self._input, self._output):
                os.set_blocking(stream.fileno(), False)
            spawn([link.fileno(), *(end.fileno() for end in ends)])
            self._descriptors = ours.pop_all()
            self._passed = theirs.pop_all() if processes.HOLD_UNTIL_RECEIVED else None

    async def run(self) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._pump)
                await self._close_when_received()
                await self._send_order()
                report = await self._read_report()
                if report.isdecimal():
                    self.exit_code = int(report)
                elif report:
                    self.failure = f"The command did not start: {report}."
                with anyio.move_on_after(_STRAGGLER_SECONDS) as stragglers:
                    await self._until_link_closes()
                if stragglers.cancelled_caught:
                    self._read(_MAX_PIPE_BYTES)
                    self.exited.set()
                    await self._until_link_closes()
                self._read(_MAX_PIPE_BYTES)
                tasks.cancel_scope.cancel()
        finally:
            if self.exit_code is None and self.failure is None:
                self.failure = (
                    "The process that watched over the command was killed, so its exit code is "
                    "lost. It may have taken effect."
                )
            self._close_input()
            self._descriptors.close()
            self.exited.set()
            self.gone.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.callers += 1
        try:
            yield
        finally:
            self.callers -= 1

    def would_cut(self, data: bytes) -> bool:
        """Say whether a terminal that collects lines would drop the end of one."""
        if not self.order.tty or self._input.closed:
            return False
        is_long = max(map(len, data.splitlines()), default=0) > _MAX_TYPED_LINE
        return is_long and bool(termios.tcgetattr(self._input)[3] & termios.ICANON)

    async def write(self, data: bytes) -> int:
        """Give the number of bytes that the command took, in a bounded time."""
        # Once the shell has exited, a terminal has nobody to turn Ctrl-C into a signal for.
        if data == INTERRUPT and (not self.order.tty or self.exited.is_set()):
            with suppress(OSError):
                self._link.send(INTERRUPT, NO_SIGPIPE)
            return len(data)
        rest = memoryview(data)
        with anyio.move_on_after(_MAX_WRITE_SECONDS), suppress(OSError, anyio.ClosedResourceError):
            async with self._writing:
                if data == _END_OF_INPUT and not self.order.tty:
                    self._close_input()
                    return len(data)
                while rest and not self._input.closed:
                    if written := self._input.write(rest):
                        rest = rest[written:]
                    if rest:
                        with anyio.fail_after(_STALL_SECONDS):  # TimeoutError is an OSError.
                            await anyio.wait_writable(self._input)
        return len(data) - len(rest)

    def kill(self, because: str | None = None) -> None:
        """End it and all that it started. Any thread may call this."""
        if because and not self.gone.is_set():
            self.failure = because
        _hang_up(self._link)

    async def aclose(self) -> None:
        self.kill()
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            await self.gone.wait()

    def _close_input(self) -> None:
        if not self._input.closed:
            anyio.notify_closing(self._input)
            self._input.close()

    async def _close_when_received(self) -> None:
        if self._passed:
            # While we hold both ends of the link, the spawner's death would not close it.
            with self._passed, anyio.move_on_after(CLOSE_SECONDS):
                await anyio.wait_readable(self._link)

    async def _send_order(self) -> None:
        rest = memoryview(framed(self.order))
        with suppress(OSError):  # The report, or the lack of one, says why.
            while rest:
                await anyio.wait_writable(self._link)
                with suppress(BlockingIOError):
                    rest = rest[self._link.send(rest, NO_SIGPIPE) :]

    async def _read_report(self) -> str:
        report = b""
        while b"\n" not in report and len(report) < _MAX_REPORT_BYTES:
            if not (more := await _receive(self._link)):
                break
            report += more
        return report.decode(errors="replace").strip()[:1000]

    async def _until_link_closes(self) -> None:
        while await _receive(self._link):
            pass

    async def _pump(self) -> None:
        size = 0
        while self._read(_READ_BYTES):
            if not self.callers or self.capture.size - size < _BULK_BYTES:
                await anyio.sleep(_PAUSE_SECONDS if self.callers else _IDLE_PAUSE_SECONDS)
            await anyio.wait_readable(self._output)
            size = self.capture.size

    def _read(self, budget: int) -> bool:
        """Capture what is ready. False at the end of the output."""
        while budget > 0:
            try:
                data = self._output.read(_READ_BYTES)
            except OSError:  # How a terminal says that its last writer has gone.
                return False
            if not data:
                return data is None
            self.capture.add(data)
            budget -= max(len(data), 1024)  # Or a writer of single bytes could hold the loop.
        return True


async def _receive(link: socket.socket) -> bytes:
    while True:
        await anyio.wait_readable(link)
        try:
            return link.recv(_MAX_REPORT_BYTES)
        except BlockingIOError:
            continue
        except OSError:
            return b""


def _pipes(ours: ExitStack, theirs: ExitStack) -> tuple[FileIO, FileIO, FileIO, FileIO]:
    """Make the host's ends of input and output, then the command's."""
    stdin, feed = _own(os.pipe(), theirs, ours)
    drain, stdout = _own(os.pipe(), ours, theirs)
    return feed, drain, stdin, stdout


def _terminal(ours: ExitStack, theirs: ExitStack) -> tuple[FileIO, FileIO, FileIO, FileIO]:
    drain, device = _own(os.openpty(), ours, theirs)
    termios.tcsetwinsize(device, _TERMINAL_SIZE)
    return ours.enter_context(FileIO(os.dup(drain.fileno()), "w")), drain, device, device


def _own(pair: tuple[int, int], reader: ExitStack, writer: ExitStack) -> tuple[FileIO, FileIO]:
    return reader.enter_context(FileIO(pair[0], "r")), writer.enter_context(FileIO(pair[1], "w"))
