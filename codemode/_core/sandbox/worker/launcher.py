"""The process that starts, kills and reaps workers. It has one thread, so it can fork safely.

A worker that died stays a zombie until the host orders its end, so its pid is never reused while
an order could still name it.
"""

import _socket
import ctypes
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

from codemode._core.sandbox.protocol import CREATE, NOT_STARTED, ORDER, READY, RECEIVED
from codemode._core.sandbox.worker import confinement, decimals, documents, execution
from codemode._core.sandbox.worker.engine import Engine
from codemode._core.sandbox.worker.preload import preload
from codemode._core.util.bpf import Filter
from codemode._core.util.processes import (
    python_command,
    python_environment,
    reset_signals,
    why_not_started,
)

_REAP_INTERVAL = 0.002
_DESCRIPTOR_BYTES = 4
_WARM_UPS = 10
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def main(role: str, parent: int, import_path: Sequence[str]) -> None:
    """Take orders on standard input. The role is "fork", "spawn", or "worker" if spawned."""
    os.environ["TZ"] = "UTC0"
    time.tzset()
    reset_signals()
    confinement.make_room_for_stack()
    if role == "worker":
        engine = Engine()
        confinement.drop_privileges()
        _be_worker(engine, parent, None)

    seccomp = confinement.seccomp_filter() if role == "fork" else None
    try:
        protections = confinement.working_protections(seccomp)
    except OSError as error:
        sys.exit(why_not_started(error))
    if seccomp and "seccomp" in protections:
        start = _forking(seccomp)
        protections.append("fork")
    else:
        start = _spawning(import_path)
    os.write(0, READY + " ".join(protections).encode() + b"\n")
    os.dup2(1, 2)  # Until now, errors went to the host to explain a failed start.
    _Launcher(start).serve(parent)


def _be_worker(engine: Engine, launcher: int, seccomp: Filter | None) -> NoReturn:
    try:
        confinement.confine(launcher, seccomp)
        execution.serve(engine)
    finally:
        os._exit(1)


def _forking(seccomp: Filter) -> Callable[[int], int]:
    engine = Engine()
    # A worker that is spawned has no filter, and imports from files.
    preload([*documents.MODULES, *decimals.MODULES])
    # The interpreter rewrites code as it warms up, and each worker would copy those pages.
    for _ in range(_WARM_UPS):
        execution.warm_up(engine)
    confinement.drop_privileges()
    # glibc would give each large block back, and a new page costs more than filling it does.
    if tune := getattr(ctypes.CDLL(None), "mallopt", None):
        tune(_MMAP_THRESHOLD, 32 << 20)
        tune(_TRIM_THRESHOLD, 64 << 20)
    launcher = os.getpid()
    bare_fork = ctypes.PyDLL(None).fork  # With one thread, `os.fork` has no locks to reset.

    def fork(socket: int) -> int:
        pid: int = bare_fork()
        if pid < 0:
            raise OSError("No process could be made.")
        if pid == 0:
            os.dup2(socket, 0)
            _be_worker(engine, launcher, seccomp)
        return pid

    return fork


def _spawning(import_path: Sequence[str]) -> Callable[[int], int]:
    command = [*python_command(), sys.argv[0], "worker", str(os.getpid()), *import_path]
    environment = python_environment()
    return lambda socket: os.posix_spawn(
        command[0], command, environment, file_actions=[(os.POSIX_SPAWN_DUP2, socket, 0)]
    )


class _Launcher:
    def __init__(self, start: Callable[[int], int]) -> None:
        self._start = start
        self._orders = _socket.socket(fileno=0)
        self._pids: dict[int, int] = {}
        self._not_started: set[int] = set()
        self._dying: dict[int, int | None] = {}  # pid -> where to report its exit code

    def serve(self, host: int) -> None:
        watched = [0]
        # The end of input alone would miss a host whose socket lives on in a child of its own.
        with suppress(AttributeError, OSError):
            watched.append(os.pidfd_open(host))
        try:
            while os.getppid() == host:
                readable = select.select(watched, [], [], _REAP_INTERVAL if self._dying else None)
                if readable[0] and (readable[0] != [0] or not self._take_order()):
                    break
                self._reap()
        finally:
            for pid in self._pids.values():
                os.kill(pid, signal.SIGKILL)
            for pid in [*self._pids.values(), *self._dying]:
                os.waitpid(pid, 0)
        os._exit(0)

    def _take_order(self) -> bool:
        """Carry out one order. False once the host has hung up."""
        order, attached, _, _ = self._orders.recvmsg(
            ORDER.size, _socket.CMSG_SPACE(_DESCRIPTOR_BYTES)
        )
        if not order:
            return False
        action, worker_id, wants_receipt = ORDER.unpack(order)
        if wants_receipt:
            os.write(0, RECEIVED)
        socket = int.from_bytes(attached[0][2], sys.byteorder) if attached else None
        if action == CREATE:
            if socket is not None:
                os.set_inheritable(socket, False)
                try:
                    self._pids[worker_id] = self._start(socket)
                except OSError:  # The host sees its socket close, and orders a kill to learn why.
                    self._not_started.add(worker_id)
        elif worker_id in self._not_started:
            self._not_started.remove(worker_id)
            _report(socket, NOT_STARTED)
            return True
        elif pid := self._pids.pop(worker_id, 0):
            os.kill(pid, signal.SIGKILL)
            self._dying[pid] = socket
            return True
        if socket is not None:
            os.close(socket)
        return True

    def _reap(self) -> None:
        for pid in list(self._dying):
            reaped, status, usage = os.wait4(pid, os.WNOHANG)
            if reaped:
                exit_code = os.waitstatus_to_exitcode(status)
                _report(self._dying.pop(pid), exit_code, confinement.cost(usage))


def _report(socket: int | None, exit_code: int, cost: tuple[int, int] = (0, 0)) -> None:
    if socket is not None:
        with suppress(OSError):
            os.write(socket, b"%d %d %d" % (exit_code, *cost))
        os.close(socket)
