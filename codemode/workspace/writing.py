"""Changes several files inside the root: all of them, or none.

New contents go to spare files first, where a full disk harms nothing. Renames then put them in
place, and each old file keeps a spare name until the last rename has worked. No file is written
in place, so its other hard links, which may lie outside the root, never change.
"""

import errno
import fcntl
import os
import secrets
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

from codemode.tools.tool import ToolError
from codemode.workspace.paths import failing_as, open_file, open_folder, status_of

LOCK_SECONDS = 30


@dataclass(frozen=True, slots=True)
class Change:
    place: PurePath
    before: os.stat_result | None
    """What has to be there still. `None`: nothing."""
    data: bytes | None
    """`None` removes it."""
    like: PurePath | None = None
    """The file whose mode, owner and extended attributes it takes."""


class PartlyWritten(ToolError):
    """A change failed, and so did taking the earlier ones back."""


@contextmanager
def locked(root: Path) -> Iterator[None]:
    """Keep out the other sessions and processes that lock this root."""
    deadline = time.monotonic() + LOCK_SECONDS
    with open_folder(root, PurePath()) as folder:
        while not _try_lock(folder):
            if time.monotonic() > deadline:
                raise ToolError(f"The workspace has been locked for {LOCK_SECONDS} s. Try again.")
            time.sleep(0.002)
        try:
            yield
        finally:
            with suppress(OSError):  # Closing is not enough if the host has forked meanwhile.
                fcntl.flock(folder, fcntl.LOCK_UN)


def _try_lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Where there are no locks, `Change.before` still shows a clash.
        return not isinstance(error, BlockingIOError)
    return True


def write_all(root: Path, changes: Sequence[Change]) -> None:
    transaction = _Transaction(root)
    try:
        transaction.run(changes)
    except BaseException as error:
        if faults := transaction.roll_back():
            raise PartlyWritten(
                f"{error} Not all could be undone, so check these: {'; '.join(faults)}."
            ) from error
        raise
    finally:
        transaction.remove_spares()


class _Transaction:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._spares: set[PurePath] = set()
        self._undo: list[tuple[PurePath, PurePath | None, Callable[[], None]]] = []
        """What was changed, the spare that holds what it was, and the way back."""

    def run(self, changes: Sequence[Change]) -> None:
        staged = []
        for change in changes:
            if change.data is not None:
                with failing_as("write", change.place):
                    staged.append((change, self._stage(change, change.data)))
        for change in changes:  # These come first, since a folder may take a file's name.
            if change.data is None:
                with failing_as("delete", change.place):
                    self._check(change)
                    self._keep_aside(change.place, self._rename)
        for change, spare in staged:
            with failing_as("write", change.place):
                self._install(change, spare)

    def roll_back(self) -> list[str]:
        faults = []
        for place, spare, undo in reversed(self._undo):
            try:
                undo()
            except OSError as error:
                kept = f", its old content is in {spare}" if spare else ""
                faults.append(f"{place} ({error.strerror}{kept})")
                self._spares -= {spare}
        return faults

    def remove_spares(self) -> None:
        for spare in self._spares:
            with suppress(OSError):
                self._remove(os.unlink, spare)

    def _stage(self, change: Change, data: bytes) -> PurePath:
        spare = self._spare_in(next(filter(self._is_folder, change.place.parents)))
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
        with open_folder(self._root, spare.parent) as folder:
            file = os.open(spare.name, flags, 0o600 if change.like else 0o666, dir_fd=folder)
        with os.fdopen(file, "wb") as stream:
            stream.write(data)
            stream.flush()
            if change.like:
                with open_file(self._root, change.like) as original:
                    _copy_attributes(original, file)
            os.fsync(file)  # Some file systems tell of a full disk only now.
        return spare

    def _install(self, change: Change, spare: PurePath) -> None:
        place = change.place
        for parent in reversed(place.parents[: len(place.parts) - len(spare.parts)]):
            if not self._is_folder(parent):
                self._make_folder(parent)
        self._check(change)
        if change.before:
            self._keep_aside(place, self._link)
        self._rename(spare, place)
        if not change.before:
            self._undo.append((place, None, partial(self._remove, os.unlink, place)))

    def _check(self, change: Change) -> None:
        if _version(status_of(self._root, change.place)) != _version(change.before):
            raise OSError(errno.EBUSY, "Something else changed it meanwhile, so read it again")

    def _keep_aside(self, place: PurePath, how: Callable[[PurePath, PurePath], None]) -> None:
        spare = self._spare_in(place.parent)
        how(place, spare)
        self._undo.append((place, spare, partial(self._rename, spare, place)))

    def _spare_in(self, folder: PurePath) -> PurePath:
        spare = folder / f".codemode-{secrets.token_hex(8)}"
        self._spares.add(spare)
        return spare

    def _is_folder(self, place: PurePath) -> bool:
        if not place.parts:
            return True
        status = status_of(self._root, place)
        return status is not None and stat.S_ISDIR(status.st_mode)

    def _make_folder(self, place: PurePath) -> None:
        with open_folder(self._root, place.parent) as folder:
            try:
                os.mkdir(place.name, dir_fd=folder)
            except FileExistsError:
                if self._is_folder(place):
                    return
                raise OSError(errno.ENOTDIR, f"{place} is not a folder") from None
        self._undo.append((place, None, partial(self._remove, os.rmdir, place)))

    def _link(self, place: PurePath, spare: PurePath) -> None:
        """A second name, so that a reader never finds the file missing."""
        try:
            self._between(partial(os.link, follow_symlinks=False), place, spare)
        except OSError:  # Not every file system has hard links.
            self._rename(place, spare)

    def _rename(self, old: PurePath, new: PurePath) -> None:
        self._between(os.rename, old, new)

    def _between(self, action: Callable[..., None], old: PurePath, new: PurePath) -> None:
        with (
            open_folder(self._root, old.parent) as source,
            open_folder(self._root, new.parent) as target,
        ):
            action(old.name, new.name, src_dir_fd=source, dst_dir_fd=target)

    def _remove(self, action: Callable[..., None], place: PurePath) -> None:
        with open_folder(self._root, place.parent) as folder:
            action(place.name, dir_fd=folder)


def _version(status: os.stat_result | None) -> tuple[int, ...] | None:
    return status and (status.st_ino, status.st_size, status.st_mtime_ns)


def _copy_attributes(original: int, file: int) -> None:
    status = os.fstat(original)
    mode = stat.S_IMODE(status.st_mode)
    try:
        os.fchown(file, status.st_uid, status.st_gid)
    except OSError:
        mode &= ~(stat.S_ISUID | stat.S_ISGID)  # They would now lend the host's rights.
        with suppress(OSError):
            os.fchown(file, -1, status.st_gid)
    with suppress(OSError, AttributeError):  # Only Linux has these functions.
        for name in set(os.listxattr(original)) - {"security.capability"}:
            with suppress(OSError):
                os.setxattr(file, name, os.getxattr(original, name))
    if stat.S_IMODE(os.fstat(file).st_mode) != mode:
        os.fchmod(file, mode)
