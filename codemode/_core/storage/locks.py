"""Lock files, by which processes on one machine know at once that a writer has died."""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

_STALE_SECONDS = 600


class WriterLock:
    """A file named for the writer, which the system unlocks when the writer's process ends."""

    def __init__(self, folder: Path, writer: int) -> None:
        self._folder, self._path = folder, folder / str(writer)
        self._descriptor: int | None = None

    def acquire(self) -> None:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                # A recent one may be about to be locked, or be the only sign of a death.
                if path.stat().st_mtime < time.time() - _STALE_SECONDS and not _is_locked(path):
                    path.unlink()
        self._descriptor = os.open(self._path, os.O_CREAT | os.O_RDONLY, 0o600)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        except OSError:  # A file without its lock would say that we had died.
            self.remove()
            raise

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self._path)

    def release(self) -> None:
        """The file stays. In a forked copy of the host, so does the parent's lock."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def remove(self) -> None:
        with suppress(OSError):
            self._path.unlink()
        self.release()

    def is_held_by(self, writer: int) -> bool | None:
        """Whether another writer holds its lock, or `None` if it has no file here."""
        return _is_locked(self._folder / str(writer))


def _is_locked(path: Path) -> bool | None:
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return None
    return False
