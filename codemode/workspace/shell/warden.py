"""The host's side of a session's warden."""

import json
import socket
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from codemode.sandbox.host.connection import NO_SIGPIPE, socket_pair
from codemode.workspace.shell.helpers import Charter

_BOOT = str(Path(__file__).with_name("boot.py"))


class Warden:
    """It belongs to no event loop, so any thread may stop it."""

    def __init__(self, charter: Charter) -> None:
        with ExitStack() as ours, ExitStack() as theirs:
            self._lifeline, lifeline = linked_sockets(ours, theirs)
            self._orders, orders = linked_sockets(ours, theirs)
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", _BOOT, json.dumps(charter)],
                stdin=lifeline.fileno(),
                stdout=orders.fileno(),
                stderr=subprocess.DEVNULL,
                cwd="/",
                env={},
                start_new_session=True,  # Ctrl-C is for the host alone.
            )
            ours.pop_all()

    def spawn(self, descriptors: Sequence[int]) -> None:
        """Raises `ConnectionError` if the spawner is gone."""
        socket.send_fds(self._orders, [b"\0"], descriptors, NO_SIGPIPE)

    def stop(self) -> None:
        """It ends every process of the session, removes the temporary folder, and exits."""
        for connection in (self._lifeline, self._orders):
            hang_up(connection)
            connection.close()

    @property
    def has_exited(self) -> bool:
        return self._process.poll() is not None


def linked_sockets(ours: ExitStack, theirs: ExitStack) -> tuple[socket.socket, socket.socket]:
    near, far = socket_pair()
    near.setblocking(False)
    far.setblocking(True)
    return ours.enter_context(near), theirs.enter_context(far)


def hang_up(connection: socket.socket) -> None:
    """The other side reads an end, and can still answer."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_WR)
