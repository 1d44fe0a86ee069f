"""The processes that start and end commands, and what they and the host say to each other.

The host sends the spawner three descriptors for each command: a link, its input and its output.
On the link go a length and an `Order`, then `INTERRUPT`s; its end means "end the command". Back
come `RECEIVED` and then one line: the exit code, or why there is none. The link closes once every
process is gone.
"""

import fcntl
import json
import os
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from codemode._core.util import linux
from codemode._core.util.processes import reset_signals, why_not_started
from codemode.workspace.shell import landlock
from codemode.workspace.shell.policy import Policy

LENGTH = struct.Struct("=I")
INTERRUPT = b"\x03"
RECEIVED = b" "
GRACE_SECONDS = 0.5
"""Between SIGTERM and SIGKILL: enough for git to remove its lock files."""

_RESCAN_SECONDS = 0.05  # No signal says that an orphan has been inherited.


class ShellConfig(NamedTuple):
    """What holds for all of a session's commands."""

    host: int
    temporary: str
    policy: Policy | None


class Order(NamedTuple):
    arguments: list[str]
    directory: str
    environment: dict[str, str]
    tty: bool
    mutes_profile: bool
    """Whether the shell starts with no stderr, and joins it to stdout itself."""


def run_supervisor(config_json: bytes) -> None:
    """Supervise a session. Descriptor 0 closes when the host is gone, and 1 brings its orders.

    An `INTERRUPT` on the first means that another supervisor takes over the temporary folder.
    """
    host, temporary, policy = json.loads(config_json)
    config = ShellConfig(host, temporary, policy and Policy(*policy))
    host_link, orders = socket.socket(fileno=os.dup(0)), socket.socket(fileno=os.dup(1))
    for standard in (0, 1):
        os.dup2(2, standard)
    reset_signals()
    _survive_signals()
    tree = ProcessTree()

    def become_spawner() -> None:
        tree.leave()
        host_link.close()
        _run_spawner(config, orders)

    tree.follow(_fork(become_spawner))
    orders.close()
    is_replaced = False
    # A forked copy of the host may keep the link open, so the parent is checked too.
    while tree.reap() and tree.exit_code is None and os.getppid() == config.host:
        if tree.wait(host_link, seconds=1):
            is_replaced = _reads_interrupt(host_link)
            break
    # If the spawner was killed, another supervisor will follow.
    session_goes_on = is_replaced or bool(tree.exit_code)
    tree.end()
    if not session_goes_on:
        remove_folder(config.temporary)


def remove_folder(path: str) -> None:
    """Remove even the read-only folders that some tools leave in their caches."""
    with suppress(OSError, RecursionError):
        for parent, names, _ in os.walk(path):
            for folder in (Path(parent, name) for name in names):
                if not (folder.is_symlink() or os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                    folder.chmod(0o700)
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)


def _survive_signals() -> None:
    """Survive a command's `pkill python`. Unlike SIG_IGN, a handler does not pass to a shell."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGPIPE, signal.SIGTERM):
        signal.signal(number, lambda *_: None)


def _fork(work: Callable[[], None]) -> int:
    if child := os.fork():
        return child
    try:
        work()
        os._exit(0)
    finally:
        os._exit(1)


def _run_spawner(config: ShellConfig, orders: socket.socket) -> None:
    refusal = None
    try:
        if config.policy:
            landlock.confine(config.policy, config.temporary)
    except OSError as error:
        refusal = f"it could not be confined: {error}"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody needs a reaper's exit code.

    def become_reaper(link: socket.socket, stdin: int, stdout: int) -> None:
        orders.close()
        _run_reaper(link, stdin, stdout, refusal)

    while descriptors := socket.recv_fds(orders, 1, 3)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            with suppress(OSError):
                link.send(RECEIVED)
            try:
                _fork(partial(become_reaper, link, *descriptors[1:]))
            except OSError as error:
                _report(link, why_not_started(error))
        for descriptor in descriptors[1:]:
            os.close(descriptor)


def _run_reaper(link: socket.socket, stdin: int, stdout: int, refusal: str | None) -> None:
    (length,) = LENGTH.unpack(_receive(link, LENGTH.size))
    order = Order(*json.loads(_receive(link, length)))
    if refusal:
        _report(link, refusal)
        return
    tree = ProcessTree()
    try:
        shell = subprocess.Popen(
            order.arguments,
            cwd=order.directory,
            env=order.environment,
            stdin=stdin,
            stdout=stdout,
            stderr=subprocess.DEVNULL if order.mutes_profile else stdout,
            start_new_session=True,
            preexec_fn=_take_terminal if order.tty else None,  # Safe: this process has one thread.
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        _report(link, why_not_started(error))
        return
    tree.follow(shell.pid)
    os.close(stdin)
    os.close(stdout)

    while tree.reap() and tree.exit_code is None:
        if tree.wait(link):
            if _reads_interrupt(link):
                tree.interrupt()
            else:
                tree.end()
    _report(link, tree.exit_code)
    while tree.reap():
        if tree.wait(link):  # Background jobs ignore SIGINT, so an interrupt ends them too.
            _reads_interrupt(link)
            tree.end()


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise EOFError("The command was called off before it started.")
        data += more
    return data


def _reads_interrupt(link: socket.socket) -> bool:
    """Read from the link, and give false once the host has hung up."""
    with suppress(OSError):
        return bool(link.recv(4096))
    return False


def _report(link: socket.socket, outcome: object) -> None:
    with suppress(OSError):
        link.sendall(" ".join(str(outcome).split())[:1000].encode(errors="replace") + b"\n")


class ProcessTree:
    """Keeps hold of every process below this one, however it detaches itself, and ends them all.

    Make it before the first child, and tell it that child's id with `follow`. Only this process's
    own children, and their groups, are signalled: an id cannot be reused until we have reaped it.
    """

    def __init__(self) -> None:
        if sys.platform == "linux":
            with suppress(OSError):
                linux.prctl(linux.CHILD_SUBREAPER, 1)
        self._head = 0
        self.exit_code: int | None = None
        """That of the followed child, as a shell would give it."""
        self._wakeup, self._wakeup_writer = socket.socketpair()
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def follow(self, child: int) -> None:
        self._head = child

    def leave(self) -> None:
        """Let go of the tree in a forked child, which must not take its parent's signals."""
        signal.set_wakeup_fd(-1)
        self._wakeup.close()
        self._wakeup_writer.close()

    def wait(self, *links: socket.socket, seconds: float | None = None) -> bool:
        """Wait until a child may have ended, or a link can be read. True for the latter."""
        ready = select.select([self._wakeup, *links], [], [], seconds)[0]
        if self._wakeup in ready:
            self._wakeup.recv(4096)
        return any(link in ready for link in links)

    def reap(self) -> bool:
        """Collect those that have ended, and say whether any are left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._head and self.exit_code is None:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def interrupt(self) -> None:
        if self.exit_code is None:
            with suppress(OSError):
                os.killpg(self._head, signal.SIGINT)

    def end(self) -> None:
        """End every process. Each child that dies hands us its own children, for the next round."""
        deadline = time.monotonic() + GRACE_SECONDS
        asked: set[int] = set()
        while self.reap():
            children = self._children()
            if time.monotonic() < deadline:
                _signal(children - asked, signal.SIGTERM)
                asked |= children
            else:
                _signal(children, signal.SIGKILL)
            self.wait(seconds=_RESCAN_SECONDS)

    def _children(self) -> set[int]:
        found = {self._head} if self.exit_code is None else set()
        us = os.getpid()
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError):
                if int((folder / "stat").read_bytes().rpartition(b")")[2].split()[1]) == us:
                    found.add(int(folder.name))
        return found


def _signal(children: set[int], number: int) -> None:
    for child in children:
        with suppress(OSError):
            (os.killpg if os.getpgid(child) == child else os.kill)(child, number)
