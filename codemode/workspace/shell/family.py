"""Keeps hold of every process below this one, however it detaches itself, and ends them all.

Only this process's own children, and their groups, are ever signalled. A child's id cannot be
reused until it is reaped, and nothing else reaps it.
"""

import ctypes
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 0.5
"""Between SIGTERM and SIGKILL: enough for git to remove its lock files."""

_PR_SET_CHILD_SUBREAPER = 36
_RESCAN_SECONDS = 0.05  # No signal says that an orphan has been inherited.


class Family:
    """Make it before the first child, then set `head` to that child's id."""

    def __init__(self) -> None:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
        self.head = 0
        self.exit_code: int | None = None
        """The head's, as a shell would give it."""
        self._alarm, self._bell = socket.socketpair()
        self._bell.setblocking(False)
        signal.set_wakeup_fd(self._bell.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def leave(self) -> None:
        """In a forked child, which is a member and not the keeper."""
        signal.set_wakeup_fd(-1)
        self._alarm.close()
        self._bell.close()

    def wait(self, *links: socket.socket, seconds: float | None = None) -> bool:
        """Until a child may have ended, or a link can be read. True for the latter."""
        ready = select.select([self._alarm, *links], [], [], seconds)[0]
        if self._alarm in ready:
            self._alarm.recv(4096)
        return any(link in ready for link in links)

    def reap(self) -> bool:
        """Collect those that have ended, and say whether any are left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.head and self.exit_code is None:
                    code = os.waitstatus_to_exitcode(ended[1])
                    self.exit_code = code if code >= 0 else 128 - code
        except ChildProcessError:
            return False
        return True

    def interrupt(self) -> None:
        if self.exit_code is None:
            with suppress(OSError):
                os.killpg(self.head, signal.SIGINT)

    def end(self) -> None:
        """Each child that dies hands its own children to this process, for the next round."""
        patience = time.monotonic() + GRACE_SECONDS
        asked: set[int] = set()
        while self.reap():
            children = self._children()
            if time.monotonic() < patience:
                _signal(children - asked, signal.SIGTERM)
                asked |= children
            else:
                _signal(children, signal.SIGKILL)
            self.wait(seconds=_RESCAN_SECONDS)

    def _children(self) -> set[int]:
        found = {self.head} if self.exit_code is None else set()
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
