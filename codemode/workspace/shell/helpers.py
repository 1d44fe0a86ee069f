"""The warden, the spawner and the reaper, and what they and the host say to each other.

The host sends the spawner three descriptors for each command: a link, its input and its output.
On the link go a length and an `Order`, then `INTERRUPT`s; its end means "end the command". Back
comes one line, the exit code or why there is none, and the link closes once every process is gone.
"""

import fcntl
import json
import os
import shutil
import signal
import socket
import struct
import subprocess
import termios
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from codemode.sandbox.worker.confinement import reset_signals
from codemode.workspace.shell import landlock
from codemode.workspace.shell.family import Family

LENGTH = struct.Struct("=I")
INTERRUPT = b"\x03"


class Charter(NamedTuple):
    """What holds for all of a session's commands."""

    host: int
    temporary: str
    landlock_version: int
    """0 for no confinement."""
    writable: list[str]
    network: bool


class Order(NamedTuple):
    arguments: list[str]
    directory: str
    environment: dict[str, str]
    tty: bool
    mutes_profile: bool
    """Whether the shell starts with no stderr, and joins it to stdout itself."""


def run_warden(charter_json: str) -> None:
    """Descriptor 0 is the host's lifeline, and descriptor 1 brings its orders."""
    charter = Charter(*json.loads(charter_json))
    lifeline, orders = socket.socket(fileno=os.dup(0)), socket.socket(fileno=os.dup(1))
    for standard in (0, 1):
        os.dup2(2, standard)
    reset_signals()
    _outlast_signals()
    family = Family()

    def become_spawner() -> None:
        family.leave()
        lifeline.close()
        _run_spawner(charter, orders)

    family.head = _fork(become_spawner)
    orders.close()
    # A forked copy of the host may keep the lifeline open, so the parent is checked too.
    while family.reap() and family.exit_code is None and os.getppid() == charter.host:
        if family.wait(lifeline, seconds=1):
            break
    session_goes_on = bool(family.exit_code)  # The spawner was killed. Another warden will follow.
    family.end()
    if not session_goes_on:
        remove_folder(charter.temporary)


def remove_folder(path: str) -> None:
    """With the read-only folders that some tools leave in their caches."""
    with suppress(OSError, RecursionError):
        for parent, names, _ in os.walk(path):
            for folder in (Path(parent, name) for name in names):
                if not (folder.is_symlink() or os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                    folder.chmod(0o700)
    with suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)


def _outlast_signals() -> None:
    """Such as a command's `pkill python`. Unlike SIG_IGN, a handler does not pass to a shell."""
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


def _run_spawner(charter: Charter, orders: socket.socket) -> None:
    refusal = None
    try:
        if charter.landlock_version:
            writable = [*charter.writable, charter.temporary]
            landlock.confine(charter.landlock_version, writable, network=charter.network)
    except OSError as error:
        refusal = f"it could not be confined: {error}"
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Nobody needs a reaper's exit code.

    def become_reaper(link: socket.socket, stdin: int, stdout: int) -> None:
        orders.close()
        _run_reaper(link, stdin, stdout, refusal)

    while descriptors := socket.recv_fds(orders, 1, 3)[1]:
        with socket.socket(fileno=descriptors[0]) as link:
            try:
                _fork(partial(become_reaper, link, *descriptors[1:]))
            except OSError as error:
                _report(link, error)
        for descriptor in descriptors[1:]:
            os.close(descriptor)


def _run_reaper(link: socket.socket, stdin: int, stdout: int, refusal: str | None) -> None:
    (length,) = LENGTH.unpack(_receive(link, LENGTH.size))
    order = Order(*json.loads(_receive(link, length)))
    if refusal:
        _report(link, refusal)
        return
    family = Family()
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
        _report(link, error)
        return
    family.head = shell.pid
    os.close(stdin)
    os.close(stdout)

    while family.reap() and family.exit_code is None:
        if family.wait(link):
            if _hear(link):
                family.interrupt()
            else:
                family.end()
    _report(link, family.exit_code)
    while family.reap():
        if family.wait(link):  # Background jobs ignore SIGINT, so an interrupt ends them too.
            _hear(link)
            family.end()


def _take_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise EOFError("The command was called off before it started.")
        data += more
    return data


def _hear(link: socket.socket) -> bool:
    """False once the host has hung up."""
    with suppress(OSError):
        return bool(link.recv(4096))
    return False


def _report(link: socket.socket, news: object) -> None:
    with suppress(OSError):
        link.sendall(" ".join(str(news).split())[:1000].encode(errors="replace") + b"\n")
