"""Reaches files inside the root, and no others.

`locate` follows links by name, to learn which file is meant. A command may swap a link in at any
moment after that, so the file is then reached from the root by descriptors that follow none.
"""

import errno
import os
import re
import stat
from collections import deque
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from io import BufferedReader
from pathlib import Path, PurePath

from codemode._core.tools.tool import ToolError
from codemode.workspace.private import credentials, homes, storage_files

MAX_PATH_LENGTH = 4096
MAX_DEPTH = 128
MAX_LINKS = 40

_UNUSABLE = re.compile(r"[\x00-\x1f\x7f\ud800-\udfff]")


def locate(
    root: Path, path: str, *, follow: bool = True, gone: Container[PurePath] = ()
) -> PurePath:
    """Give the place that `path` means: relative to the root, with no link and no `..` in it.

    Args:
        follow: If false, a path that ends in a link means the link itself.
        gone: Places whose links no longer count.
    """
    if not path.strip() or len(path) > MAX_PATH_LENGTH or _UNUSABLE.search(path):
        raise ToolError(
            f"{path[:100]!r} is no path. One has 1 to {MAX_PATH_LENGTH:,} printable characters."
        )
    here, ahead, links = root, deque(PurePath(path).parts), 0
    while ahead:
        part = ahead.popleft()
        step = here.parent if part == ".." else here / part
        is_gone = step.is_relative_to(root) and step.relative_to(root) in gone
        if (ahead or follow) and not is_gone and (target := _link_target(step)):
            links += 1
            ahead.extendleft(reversed(target.parts))
        else:
            here = step
        if links > MAX_LINKS:
            raise ToolError(f"{path} leads through a loop of links, or over {MAX_LINKS} of them.")
        if len(here.parts) > len(root.parts) + MAX_DEPTH:
            raise ToolError(f"{path} is over {MAX_DEPTH} folders deep.")
    if path.startswith("~/") or not here.is_relative_to(root):
        how = "leads through a link to a place" if links else "is"
        raise ToolError(f"{path} {how} outside the workspace. Give a path relative to its root.")
    has_home = any(home.is_relative_to(root) for home in homes())
    private = storage_files() + (credentials() if has_home else [])
    if any(here.is_relative_to(each) and root in each.parents for each in private):
        raise ToolError(f"{path} is private: it holds credentials, or the runtime's storage.")
    if here == root or path.endswith("/"):
        raise ToolError(f"{path} is a folder. Name a file.")
    return here.relative_to(root)


def _link_target(path: Path) -> Path | None:
    with suppress(OSError):
        return path.readlink()
    return None


def unaliased(path: str, root: Path, alias: str) -> str:
    """Make a path below the root relative, whichever of the root's two names it starts with.

    A model is told that the root is `alias`, and reads its real name in the output of commands.
    """
    given = PurePath(path)
    names = [name for name in (root, PurePath(alias)) if given.is_relative_to(name)]
    if not (names and given.is_absolute()):
        return path
    nearest = max(names, key=lambda name: len(name.parts))
    return str(given.relative_to(nearest)) + ("/" if path.endswith("/") else "")


@contextmanager
def open_folder(root: Path, place: PurePath) -> Iterator[int]:
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    folder = os.open(root, flags)
    try:
        for name in place.parts:
            outer, folder = folder, os.open(name, flags, dir_fd=folder)
            os.close(outer)
        yield folder
    finally:
        os.close(folder)


def status_of(root: Path, place: PurePath) -> os.stat_result | None:
    """Give the status of the entry itself, even if it is a link. `None` if there is none."""
    with suppress(FileNotFoundError, NotADirectoryError), open_folder(root, place.parent) as folder:
        return os.lstat(place.name, dir_fd=folder)
    return None


@contextmanager
def open_file(root: Path, place: PurePath) -> Iterator[BufferedReader]:
    with open_folder(root, place.parent) as folder:
        # Before, since opening a device can have effects. After, since it may have been swapped.
        require_file(os.lstat(place.name, dir_fd=folder))
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        file = os.open(place.name, flags, dir_fd=folder)
    try:
        require_file(os.fstat(file))
        with os.fdopen(file, "rb", closefd=False) as stream:
            yield stream
    finally:
        os.close(file)


def read_file(root: Path, place: PurePath, limit: int) -> bytes:
    with open_file(root, place) as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise OSError(errno.EFBIG, f"It is over the limit of {limit >> 20} MiB")
    return data


def require_file(status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, "It is a folder")
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "It is not a regular file")


@contextmanager
def failing_as(action: str, path: str | PurePath) -> Iterator[None]:
    """Turn the system's errors into ones for the model."""
    try:
        yield
    except OSError as error:
        raise ToolError(f"Cannot {action} {path}: {error.strerror or error}.") from error
