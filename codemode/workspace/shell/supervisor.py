"""The processes that start and end commands, and what they and the host say to each other.

The host and the supervisor share two sockets. On the first goes a `ShellConfig`, and then lists of
files to cover, each answered by `RECEIVED`. Its end means "end the session".

On the second goes a `Policy`, for which the supervisor starts a spawner. That takes three
descriptors for each command: a link, its input and its output. A byte with no descriptors makes it
exit, and the next `Policy` follows.

On a command's link goes an `Order`, then `INTERRUPT`s; its end means "end the command". Back come
`RECEIVED` and then one line: the exit code, or why there is none. The link closes once every
process is gone.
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
from typing import Any, NamedTuple

from codemode._core.util.processes import reset_signals, why_not_started
from codemode.workspace.shell import landlock, mounts
from codemode.workspace.shell.policy import Policy
from codemode.workspace.shell.tree import ProcessTree

INTERRUPT = b"\x03"
RECEIVED = b" "

_LENGTH = struct.Struct("=I")


class ShellConfig(NamedTuple):
    """What holds for all of a session's commands."""

    host: int
    temporary: str
    namespaces: list[str]


class Order(NamedTuple):
    arguments: list[str]
    directory: str
    environment: dict[str, str]
    tty: bool
    mutes_profile: bool
    """Whether the shell starts with no stderr, and joins it to stdout itself."""


def framed(message: object) -> bytes:
    body = json.dumps(message).encode()
    return _LENGTH.pack(len(body)) + body


def run_supervisor() -> None:
    """Supervise a session. Descriptors 0 and 1 are the two sockets to the host."""
    host_link, orders = socket.socket(fileno=os.dup(0)), socket.socket(fileno=os.dup(1))
    for standard in (0, 1):
        os.dup2(2, standard)
    config = ShellConfig(*_read_message(host_link))
    reset_signals()
    _survive_signals()
    if config.namespaces:
        mounts.enter_session()
    if "processes" in config.namespaces:
        mounts.hide_other_processes(partial(_watch_host, config, host_link))
    tree = ProcessTree()
    try:
        while True:
            # A spawner that a command killed is replaced, under the same policy.
            if not tree.exit_code:
                policy = _read_message(orders)
            _supervise(config, policy and Policy(*policy), tree, host_link, orders)
    except (EOFError, ConnectionError):
        pass
    finally:
        tree.end()
    remove_folder(config.temporary)  # After any other error, another supervisor takes it over.
    os._exit(0)  # The host waits, and the interpreter has nothing to save.


def _supervise(
    config: ShellConfig,
    policy: Policy | None,
    tree: ProcessTree,
    host_link: socket.socket,
    orders: socket.socket,
) -> None:
    """Start a spawner, and serve the host until that exits. `EOFError` ends the session."""

    def become_spawner() -> None:
        tree.leave()
        host_link.close()
        _run_spawner(policy, config.temporary, orders)

    tree.follow(_fork(become_spawner))
    while tree.reap() and tree.exit_code is None:
        _notice_host_gone(config, host_link)
        if tree.wait(host_link, seconds=1):
            for path in _read_message(host_link):
                mounts.cover(path, config.temporary)
            host_link.send(RECEIVED)
    if tree.exit_code == 1:
        raise OSError("The spawner failed, and so would the next.")


def _watch_host(config: ShellConfig, host_link: socket.socket) -> None:
    """Watch for the supervisor, which cannot see the host from its PID namespace."""
    tree = ProcessTree()
    while tree.reap():
        _notice_host_gone(config, host_link)
        tree.wait(seconds=1)


def _notice_host_gone(config: ShellConfig, host_link: socket.socket) -> None:
    """End the link if the host has died, since a forked copy of it may keep that open."""
    if os.getppid() not in (config.host, 0):
        host_link.shutdown(socket.SHUT_RD)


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


def _run_spawner(policy: Policy | None, temporary: str, orders: socket.socket) -> None:
    refusal = None
    try:
        if policy:
            landlock.confine(policy, temporary)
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
    order = Order(*_read_message(link))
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


def _read_message(link: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_receive(link, _LENGTH.size))
    return json.loads(_receive(link, length))


def _receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := link.recv(size - len(data))):
            raise EOFError("The host has hung up.")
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
