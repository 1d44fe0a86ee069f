"""The host's side of the launcher: a supply of workers that were started ahead of need."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import anyio

from codemode._core.errors import CodemodeError
from codemode._core.sandbox.host.connection import Connection
from codemode._core.sandbox.protocol import (
    CREATE,
    KILL,
    NOT_STARTED,
    ORDER,
    READY,
    Finished,
    ProtocolError,
)
from codemode._core.util import processes
from codemode._core.util.sockets import NO_SIGPIPE, drop_inherited_sockets, for_child, socket_pair
from codemode._core.util.tasks import Tasks, log

FULL_ISOLATION = frozenset({"process", "rlimits", "cpu_timer", "parent_death", "fork", "seccomp"})
SPARES = 3

_BOOT = str(Path(__file__).parents[1] / "worker" / "boot.py")
_START_SECONDS = 30
_ORDER_SECONDS = 5
_KILL_PENDING = re.compile(rb"ShdPnd:\s+\w*[13579bdf]\w\w\n")  # Bit 9 of the pending signals.

_started_early: dict[bool, "Launcher"] = {}  # By whether it forks. See `head_start`.

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=drop_inherited_sockets)
    os.register_at_fork(after_in_child=_started_early.clear)


class SandboxError(CodemodeError, RuntimeError):
    """Workers cannot be started, or not with the isolation that was demanded."""


class Worker(Connection):
    """Runs one cell."""

    def __init__(self, launcher: "Launcher", worker_id: int) -> None:
        ours, theirs = socket_pair()
        super().__init__(ours)
        self._launcher = launcher
        self._id = worker_id
        self._is_ending = self._is_retired = False
        self._exit_report: socket.socket | None = None
        self.cost: tuple[int, int] | None = None
        """Microseconds of CPU and peak bytes, once it has ended. `None` if its launcher died."""
        launcher.order(CREATE, worker_id, theirs)

    def has_lost_launcher(self) -> bool:
        return not self._launcher.is_alive()

    def retire(self, last: Finished) -> None:
        """It has nothing more to do, so the kill can wait for `dispose`, once the result is out."""
        if not self._is_ending:
            if not all(0 <= figure < 1 << 62 for figure in last[:3]):
                raise ProtocolError("a malformed end")
            self._is_ending = self._is_retired = True
            self.cost = last.cpu_microseconds, last.peak_memory_bytes
            self._writer.cancel()

    def kill(self) -> None:
        """Takes effect with no `await`. `ended` must follow."""
        if not self._is_ending:
            self._is_ending = True
            theirs = None
            with suppress(OSError):  # Out of descriptors: the kill matters more.
                self._exit_report, theirs = socket_pair()
            self._launcher.order(KILL, self._id, theirs)

    async def ended(self) -> int | None:
        """Wait until a killed worker is reaped, and give its exit code if the launcher can say."""
        try:
            return await self._exit_code()
        finally:
            self._unsent.clear()
            await self._writer.aclose()

    def dispose(self) -> None:
        """Release its socket, after `ended`."""
        if self._is_retired:
            self._launcher.order(KILL, self._id, None)
        self.close()

    async def _exit_code(self) -> int | None:
        report, self._exit_report = self._exit_report, None
        if report is None:
            return None
        with report, anyio.move_on_after(_ORDER_SECONDS, shield=True):
            await anyio.wait_readable(report)
            if not (said := report.recv(64)):
                return None
            exit_code, microseconds, peak = map(int, said.split())
            self.cost = microseconds, peak
            return exit_code
        self._launcher.kill()  # It is stuck. Its workers die with it, and it will be replaced.
        return None


def describe_exit(exit_code: int | None) -> str:
    """Finish the sentence "The worker ...", for what `Worker.ended` gave."""
    if exit_code is None:
        return "died with its launcher"
    if exit_code == NOT_STARTED:
        return f"could not be started: {processes.AT_PROCESS_LIMIT}"
    if exit_code < 0:
        return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"exited with code {exit_code}"


@contextmanager
def head_start(*, fork: bool) -> Iterator[None]:
    """Start a launcher for the next pool that needs one, so that it boots beside other work."""
    launcher = Launcher(fork=fork)
    if _started_early.setdefault(fork, launcher) is not launcher:  # Another thread was first.
        launcher.close()
    try:
        yield
    finally:
        if unused := _started_early.pop(fork, None):
            unused.close()


class WorkerPool:
    """Keeps a launcher running, and replaces it if it dies."""

    def __init__(
        self, *, fork: bool, required: frozenset[str], launcher: "Launcher | None" = None
    ) -> None:
        self._fork = fork
        self._required = required
        self._launcher = launcher
        self._starting = anyio.Lock()
        self.isolation = launcher.isolation if launcher else frozenset[str]()

    async def start(self) -> None:
        """Start the launcher, unless one is running."""
        await self._running_launcher()

    def take_now(self) -> Worker | None:
        """A spare, which may be about to die with its launcher: see `Worker.has_lost_launcher`."""
        return self._launcher.take_spare() if self._launcher else None

    async def take(self) -> Worker:
        launcher = self._launcher
        if not (launcher and launcher.is_alive()):
            launcher = await self._running_launcher()
        return launcher.take_spare() or launcher.new_worker()

    def top_up(self) -> None:
        """Replace spares. Best called when a cell is over, so as not to compete with it."""
        if self._launcher:
            self._launcher.top_up()

    def detach(self) -> "Launcher | None":
        """Give up the launcher and its spares, if a pool on another event loop could use them."""
        if not (self._launcher and self._launcher.is_alive() and self._launcher.is_idle):
            return None
        launcher, self._launcher = self._launcher, None
        return launcher

    async def aclose(self) -> None:
        launcher, self._launcher = self._launcher, None
        if launcher:
            await launcher.aclose()

    def disown(self) -> None:
        """In a forked copy of the host: the launcher is the parent's."""
        if self._launcher:
            self._launcher.disown()

    async def _running_launcher(self) -> "Launcher":
        async with self._starting:
            if self._launcher and self._launcher.is_alive():
                return self._launcher
            await self.aclose()
            launcher = _started_early.pop(self._fork, None) or Launcher(fork=self._fork)
            try:
                await launcher.ready()
                self._check(launcher.isolation)
            except BaseException:
                launcher.kill()
                await launcher.aclose()
                raise
            self._launcher, self.isolation = launcher, launcher.isolation
            launcher.top_up()
            return launcher

    def _check(self, isolation: frozenset[str]) -> None:
        if missing := self._required - isolation:
            raise SandboxError(
                f"Full isolation was demanded, but this system lacks {sorted(missing)}. "
                "It takes Linux, on x86-64 or aarch64, that allows prctl and seccomp."
            )
        if refused := {"rlimits", "cpu_timer"} - isolation:
            log.warning(
                "This system refuses %s, so a cell may overrun cpu_seconds or memory_bytes. "
                "wall_seconds still ends it.",
                " and ".join(sorted(refused)),
            )


class Launcher:
    """The launcher's process, the orders on their way to it, and its spare workers."""

    def __init__(self, *, fork: bool) -> None:
        if os.name != "posix":
            raise SandboxError("codemode needs a POSIX system. On Windows, run it under WSL.")
        self.isolation: frozenset[str] = frozenset()
        self._spares: deque[Worker] = deque()
        self._ids = itertools.count()
        self._socket, theirs = socket_pair()
        self._unsent: deque[tuple[bytes, socket.socket | None]] = deque()
        self._unreceived: deque[socket.socket] = deque()
        self._writer, self._receipts = Tasks(), Tasks()
        role = "fork" if fork else "spawn"
        import_path = [str(Path(entry).absolute()) for entry in sys.path]
        try:
            with theirs, for_child(theirs) as inherited:
                self._process = subprocess.Popen(
                    [*processes.python_command(), _BOOT, role, str(os.getpid()), *import_path],
                    stdin=inherited,
                    stdout=subprocess.DEVNULL,
                    stderr=inherited,
                    env=processes.python_environment(),
                    cwd="/",
                    start_new_session=True,  # Ctrl-C is for the host, which cleans up in order.
                )
        except OSError as error:
            self._socket.close()
            reason = processes.why_not_started(error)
            raise SandboxError(f"The launcher could not be started: {reason}") from error
        self._status: BinaryIO | None = None
        with suppress(OSError):
            self._status = Path(f"/proc/{self._process.pid}/status").open("rb", 0)  # noqa: SIM115

    async def ready(self) -> None:
        output = b""
        with anyio.move_on_after(_START_SECONDS), suppress(ConnectionError):
            while data := await self._read():
                output += data
                if (greeting := output.partition(READY)[2]).endswith(b"\n"):
                    self.isolation = frozenset(greeting.decode().split())
                    return
        reason = output.decode(errors="replace").strip() or "it said nothing"
        raise SandboxError(f"The launcher ({sys.executable}) did not start: {reason}")

    def is_alive(self) -> bool:
        """False from the moment of a kill. Its workers outlive that by a millisecond or so."""
        if self._process.poll() is not None:
            return False
        try:
            return not (
                self._status and _KILL_PENDING.search(os.pread(self._status.fileno(), 2048, 0))
            )
        except OSError:
            return False

    @property
    def is_idle(self) -> bool:
        """Whether none of its work is left with a task of the current event loop."""
        return not (self._writer or self._receipts)

    def new_worker(self) -> Worker:
        return Worker(self, next(self._ids))

    def take_spare(self) -> Worker | None:
        return self._spares.popleft() if self._spares else None

    def top_up(self) -> None:
        with suppress(OSError):
            while len(self._spares) < SPARES:
                self._spares.append(self.new_worker())

    def order(self, action: bytes, worker_id: int, attached: socket.socket | None) -> None:
        """Never blocks or raises. If the launcher is dead, `attached` just closes."""
        wants_receipt = processes.HOLD_UNTIL_RECEIVED and attached is not None
        self._unsent.append((ORDER.pack(action, worker_id, wants_receipt), attached))
        if not self._writer and not self._write():
            self._writer.spawn(self._write_the_rest)

    def kill(self) -> None:
        if self._process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def aclose(self) -> None:
        """Hang up. The launcher then kills and reaps its workers, and exits."""
        while self._spares:
            self._spares.pop().close()
        try:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
            await self._writer.aclose()
            await self._receipts.aclose()
            with anyio.move_on_after(_ORDER_SECONDS, shield=True), suppress(OSError):
                while await self._read():
                    pass
        finally:
            self.close()

    def close(self) -> None:
        """At once. Any workers die with it."""
        self._socket.close()
        self._write()
        self.kill()
        self._process.wait()
        self.disown()

    def disown(self) -> None:
        self._process.poll()  # In a forked copy of the host, this marks it as not ours to wait for.
        if self._status:
            self._status.close()

    async def _read(self) -> bytes:
        await anyio.wait_readable(self._socket)
        return self._socket.recv(4096)

    def _write(self) -> bool:
        while self._unsent:
            order, attached = self._unsent[0]
            rights = []
            if attached:
                descriptor = attached.fileno().to_bytes(4, sys.byteorder, signed=True)
                rights.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptor))
            try:
                self._socket.sendmsg([order], rights, NO_SIGPIPE)
            except BlockingIOError:
                return False
            except OSError:
                pass  # Whoever holds the other end of `attached` sees it close.
            else:
                if attached and processes.HOLD_UNTIL_RECEIVED:
                    self._hold(attached)
                    attached = None
            self._unsent.popleft()
            if attached:
                attached.close()
        return True

    async def _write_the_rest(self) -> None:
        while not self._write():
            await anyio.wait_writable(self._socket)

    def _hold(self, sent: socket.socket) -> None:
        self._unreceived.append(sent)
        if not self._receipts:
            self._receipts.spawn(self._close_when_received)

    async def _close_when_received(self) -> None:
        try:
            with suppress(OSError):
                while self._unreceived and (receipts := await self._read()):
                    for _ in receipts:
                        self._unreceived.popleft().close()
        finally:
            while self._unreceived:  # The launcher has died, or is being closed.
                self._unreceived.popleft().close()
