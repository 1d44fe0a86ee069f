"""Changes several files inside the root: all of them, or none, even if the host is killed.

New contents go to spare files first, where a full disk harms nothing. Renames then put them in
place, and each old file keeps a spare name until the last rename has worked. No file is written
in place, so its other hard links, which may lie outside the root, never change.

A journal in the root names the spares. From it, `_Transaction.undo` finds how far the changes got,
whether they have just failed or their process has died.
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path, PurePath
from typing import Annotated, BinaryIO, Literal

from pydantic import BaseModel, PlainValidator

from codemode._core.tools.tool import ToolError
from codemode._core.util.tasks import log
from codemode.workspace.paths import failing_as, open_file, open_folder, read_file, status_of

LOCK_SECONDS = 30

_JOURNAL = re.compile(r"(\.codemode-[0-9a-f]{16})\.journal")
_MAX_JOURNAL_BYTES = 64 << 20
_STAGED, _SETTLED = b"staged\n", b"settled\n"  # Lines that follow the plan, in this order.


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


def _inside(given: object) -> PurePath:
    if (place := PurePath(str(given))).is_absolute() or ".." in place.parts:
        raise ValueError("a path leaves the root")
    return place


_Place = Annotated[PurePath, PlainValidator(_inside)]  # It takes names that are not UTF-8.


class _Step(BaseModel):
    place: _Place
    existed: bool
    digest: str | None
    """Of the new content. `None` for a deletion."""
    folder: _Place
    """The nearest one above `place` that exists already. The spares lie in it."""

    @property
    def new_folders(self) -> Sequence[PurePath]:
        """Those between `place` and `folder`, innermost first."""
        return self.place.parents[: len(self.place.parts) - len(self.folder.parts) - 1]


class _Plan(BaseModel):
    format: Literal[1] = 1
    inodes: tuple[int, int]
    """Of the root and the journal, so that one from a clone or an archive is never obeyed."""
    steps: list[_Step]


@contextmanager
def locked(root: Path, *, seconds: float | None = None) -> Iterator[None]:
    """Keep out the other sessions and processes that lock this root."""
    deadline = time.monotonic() + (LOCK_SECONDS if seconds is None else seconds)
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


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Where there are no locks, `Change.before` still shows a clash.
        return not isinstance(error, BlockingIOError)
    return True


def write_all(root: Path, changes: Sequence[Change]) -> None:
    """Make all the changes, or none. The root must be locked."""
    changes = _in_safe_order(changes)
    with closing(_Transaction(root, f".codemode-{secrets.token_hex(8)}")) as transaction:
        try:
            transaction.run(changes)
        except BaseException as error:
            if faults := transaction.undo():
                raise PartlyWritten(f"{error} {faults}") from error
            raise


def _in_safe_order(changes: Sequence[Change]) -> list[Change]:
    """Order changes so that a moved file arrives before it leaves, unless a folder needs that."""
    writes = sorted((c for c in changes if c.data is not None), key=lambda c: c.before is not None)
    folders = {parent for change in writes for parent in change.place.parents}
    deletions = [change for change in changes if change.data is None]
    return [
        *(change for change in deletions if change.place in folders),
        *writes,
        *(change for change in deletions if change.place not in folders),
    ]


def recover(root: Path) -> list[str]:
    """Undo what killed processes left half written, and say so. The root must be locked."""
    notes = []
    for journal in filter(None, map(_JOURNAL.fullmatch, os.listdir(root))):  # noqa: PTH208
        try:
            with closing(_Transaction(root, journal[1])) as transaction:
                if transaction.adopt():
                    faults = transaction.undo()
                    notes.append(f"An interrupted patch has been undone. {faults}".strip())
                    log.warning("In %s: %s", root, notes[-1])
        except (OSError, ValueError, RecursionError):
            log.warning("%s cannot be used to undo a patch. Remove it.", root / journal[0])
    return notes


class _Transaction:
    def __init__(self, root: Path, name: str) -> None:
        self._root, self._name = root, name
        self._journal_place = PurePath(f"{name}.journal")
        self._journal: BinaryIO | None = None
        self._steps: list[_Step] = []
        self._is_staged = False

    def run(self, changes: Sequence[Change]) -> None:
        for change in changes:
            with failing_as("write", change.place):
                self._steps.append(self._step_for(change))
        with failing_as("write", "the workspace"):
            self._start_journal()
        for number, change in enumerate(changes):
            if change.data is not None:
                with failing_as("write", change.place):
                    self._stage(self._spare(number, "new"), BytesIO(change.data), change.like)
        with failing_as("write", "the workspace"):
            self._record(_STAGED)
        self._is_staged = True
        for number, change in enumerate(changes):
            with failing_as("delete" if change.data is None else "write", change.place):
                self._apply(number, change)
        with failing_as("write", "the workspace"):
            self._record(_SETTLED)
        self._clean_up()

    def adopt(self) -> bool:
        """Take over a dead process's journal, and say whether there is anything to undo."""
        inodes = self._open_journal(0)
        if inodes is None:
            return False
        if text := read_file(self._root, self._journal_place, _MAX_JOURNAL_BYTES):
            first, *marks = text.splitlines(keepends=True)
            if (plan := _Plan.model_validate(json.loads(first))).inodes != inodes:
                raise ValueError("the journal was copied from elsewhere")
            self._steps, self._is_staged = plan.steps, marks == [_STAGED]
        if not self._is_staged:
            self._clean_up()
        return self._is_staged

    def undo(self) -> str:
        """Say what could not be undone. If it is interrupted, it can be run again."""
        faults, kept = [], set()
        for number, step in reversed([*enumerate(self._steps)] if self._is_staged else []):
            try:
                self._undo(number, step)
            except OSError as error:
                kept.add(old := self._spare(number, "old"))
                where = f", its old content is in {old}" if step.existed else ""
                faults.append(f"{step.place} ({error.strerror}{where})")
        if faults:  # The journal goes first, or a later recovery might remove what is kept.
            self._discard(self._journal_place)
        with suppress(OSError):
            self._record(_SETTLED)
        self._clean_up(kept)
        return f"Not all could be undone, so check these: {'; '.join(faults)}." if faults else ""

    def close(self) -> None:
        if self._journal:
            with suppress(OSError):  # A full disk has been reported already.
                self._journal.close()

    def _step_for(self, change: Change) -> _Step:
        return _Step(
            place=change.place,
            existed=change.before is not None,
            digest=None if change.data is None else hashlib.sha256(change.data).hexdigest(),
            folder=next(filter(self._is_folder, change.place.parents)),
        )

    def _start_journal(self) -> None:
        try:
            inodes = self._open_journal(os.O_CREAT | os.O_EXCL)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EROFS):
                return  # Folders in a read-only root can still be patched.
            raise
        if inodes and self._journal:
            plan = _Plan(inodes=inodes, steps=self._steps)
            self._journal.write(json.dumps(plan.model_dump(), default=str).encode() + b"\n")
            self._journal.flush()

    def _open_journal(self, flags: int) -> tuple[int, int] | None:
        """Give the inodes for its plan. `None` if it is in use, where folders cannot be locked."""
        flags |= os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK
        with open_folder(self._root, PurePath()) as folder:
            file = os.open(self._journal_place, flags, 0o600, dir_fd=folder)
            self._journal = os.fdopen(file, "ab")
            return (os.fstat(folder).st_ino, os.fstat(file).st_ino) if _try_lock(file) else None

    def _record(self, mark: bytes) -> None:
        if self._journal:
            os.write(self._journal.fileno(), mark)
            os.fsync(self._journal.fileno())

    def _spare(self, number: int, kind: Literal["old", "new"]) -> PurePath:
        return self._steps[number].folder / f"{self._name}-{number}.{kind}"

    def _stage(self, spare: PurePath, content: BinaryIO, like: PurePath | None) -> None:
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
        with open_folder(self._root, spare.parent) as folder:
            file = os.open(spare.name, flags, 0o600 if like else 0o666, dir_fd=folder)
        with os.fdopen(file, "wb") as stream:
            shutil.copyfileobj(content, stream)
            stream.flush()
            if like:
                with open_file(self._root, like) as original:
                    _copy_attributes(original.fileno(), file)
            os.fsync(file)  # Some file systems report a full disk only now.

    def _apply(self, number: int, change: Change) -> None:
        place, old = change.place, self._spare(number, "old")
        for folder in reversed(self._steps[number].new_folders):
            self._make_folder(folder)
        if _version(status_of(self._root, place)) != _version(change.before):
            raise OSError(errno.EBUSY, "Something else changed it meanwhile, so read it again")
        if change.data is None:
            self._rename(place, old)
            return
        if change.before:
            self._back_up(place, old, is_file=stat.S_ISREG(change.before.st_mode))
        self._rename(self._spare(number, "new"), place)

    def _undo(self, number: int, step: _Step) -> None:
        place, old, exists = step.place, self._spare(number, "old"), partial(status_of, self._root)
        is_installed = not exists(self._spare(number, "new"))
        if step.existed and exists(old) and (is_installed or not exists(place)):
            self._require_unchanged(step)
            self._rename(old, place)
        elif not step.existed and is_installed and exists(place):
            self._require_unchanged(step)
            self._remove(os.unlink, place)
        for folder in step.new_folders:
            with suppress(OSError):
                self._remove(os.rmdir, folder)

    def _clean_up(self, kept: Container[PurePath] = ()) -> None:
        for number in range(len(self._steps)):
            for spare in (self._spare(number, "old"), self._spare(number, "new")):
                if spare not in kept:
                    self._discard(spare)
        self._discard(self._journal_place)

    def _back_up(self, place: PurePath, spare: PurePath, *, is_file: bool) -> None:
        """Leave it in place, so that neither a reader nor a kill finds it missing."""
        try:
            self._between(partial(os.link, follow_symlinks=False), place, spare)
        except OSError:  # Not every file system has hard links.
            if not is_file:
                return self._rename(place, spare)
            with open_file(self._root, place) as content:
                self._stage(spare, content, like=place)

    def _require_unchanged(self, step: _Step) -> None:
        with suppress(FileNotFoundError), open_file(self._root, step.place) as content:
            if hashlib.file_digest(content, "sha256").hexdigest() != step.digest:
                raise OSError(errno.EBUSY, "Something else has changed it since")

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
                if not self._is_folder(place):
                    raise OSError(errno.ENOTDIR, f"{place} is not a folder") from None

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

    def _discard(self, place: PurePath) -> None:
        with suppress(OSError):
            self._remove(os.unlink, place)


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
