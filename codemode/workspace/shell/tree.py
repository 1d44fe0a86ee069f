"""Owns every process below this one."""

import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

from codemode._core.util import linux

_GRACE_SECONDS = 0.5  # Between SIGTERM and SIGKILL: enough for git to remove its lock files.
_RESCAN_SECONDS = 0.05  # No signal says that an orphan has been inherited.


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
        self._head, self.exit_code = child, None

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
        deadline = time.monotonic() + _GRACE_SECONDS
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
