"""Sockets to child processes, which a forked copy of the host must not keep."""

import os
import socket
import weakref
from io import FileIO

NO_SIGPIPE: int = getattr(socket, "MSG_NOSIGNAL", 0)

_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Make our non-blocking end and the other process's end."""
    ours, theirs = socket.socketpair()
    ours.setblocking(False)
    os.set_blocking(theirs.fileno(), True)  # Under gevent, no socket is made so.
    _sockets.add(ours)
    _sockets.add(theirs)
    return ours, theirs


def drop_inherited_sockets() -> None:
    """In a forked copy of the host: left open, these would steal the parent's results."""
    for inherited in list(_sockets):
        inherited.close()


def for_child(end: socket.socket) -> FileIO:
    """A copy to give to `Popen`. gevent's calls `os.fork`, which drops the original."""
    return FileIO(os.dup(end.fileno()))
