"""Gives commands their own view of the system: read-only, and without what is hidden.

Landlock cannot do this part. It does not govern modes, owners or times, and cannot hide a file
inside a folder that it grants.
"""

import os
import random
import stat
import struct
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from codemode._core.util.linux import call
from codemode.workspace.shell.policy import HIDDEN, READ, SHARED_MEMORY, WRITE, Policy, open_place

_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_NEW_MOUNTS, _NEW_USERS, _NEW_PIDS = 0x20000, 0x10000000, 0x20000000
_BIND, _RECURSIVE, _PRIVATE, _SLAVE, _SHARED = (1 << bit for bit in (12, 14, 18, 19, 20))
_NO_PROGRAMS_OR_DEVICES = 0b1110
_AT_CWD, _AT_EMPTY_PATH, _AT_RECURSIVE = -100, 0x1000, 0x8000
_CLONE, _FROM_DESCRIPTOR = 1, 4
_READ_ONLY = struct.pack("=4Q", 1, 0, 0, 0)


def probe() -> None:
    """Take each kind of step once, and print the protections that the system allows."""
    enter_session()
    os.close(_copy("/dev/null"))
    _make_read_only("/", _AT_RECURSIVE)
    _mount_terminals()
    _mount("tmpfs", "/dev", kind="tmpfs")
    os.write(1, b"modes ")
    hide_other_processes(os.wait)
    os.write(1, b"processes")


def enter_session() -> None:
    """Take a mount namespace. What is mounted here later appears in each spawner's too."""
    user, group = os.geteuid(), os.getegid()
    # In a namespace of users, root would lose its rights over the files of others.
    call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _mount("none", "/", _RECURSIVE | _PRIVATE)  # First, so that nothing reaches the host's.
    _mount("none", "/", _RECURSIVE | _SHARED)


def hide_other_processes(wait: Callable[[], object]) -> None:
    """Go on as the first process of a PID namespace. The caller stays outside, waits and exits."""
    call("unshare", _NEW_PIDS)
    if os.fork():
        wait()
        os._exit(0)
    _mount("proc", "/proc", _NO_PROGRAMS_OR_DEVICES, kind="proc")
    # Sessions share the root. Counting from 1, they would take each other's `tmp.$$` or pid file.
    with suppress(OSError):
        most = int(Path("/proc/sys/kernel/pid_max").read_text())
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(random.randrange(most)))


def cover(path: str, temporary: str) -> None:
    """Put an empty, read-only file in the place of a file, if there is one with no cover yet."""
    with suppress(FileNotFoundError):
        status = Path(path).stat()
        if status.st_nlink and not stat.S_ISDIR(status.st_mode):  # A cover has no name of its own.
            with tempfile.NamedTemporaryFile(dir=temporary) as empty:
                copy = _copy(empty.name)
                _make_read_only("", _AT_EMPTY_PATH, copy)
                _move(copy, path)


def isolate(policy: Policy, temporary: str) -> None:
    call("unshare", _NEW_MOUNTS)
    _mount("none", "/", _RECURSIVE | _SLAVE)
    # Copies are taken before anything is covered, and the writable ones before all is read-only.
    copies = _copies(policy, WRITE)
    if policy.access("/") != WRITE:
        _make_read_only("/", _AT_RECURSIVE)
    copies |= _copies(policy, READ)
    hidden = {
        path: Path(path).is_dir()
        for path in policy.paths(HIDDEN)
        if policy.around(path) != HIDDEN and os.path.lexists(path)
    }
    pinned: set[str] = set()
    for path in sorted([*copies, *hidden]):  # A folder comes before what is in it.
        if path in copies:
            _attach(copies[path], path)
            continue
        _pin_folders_above(path, policy, pinned)
        if hidden[path]:
            _mount("tmpfs", path, kind="tmpfs", options="mode=755")
    for link, target in policy.links.items():
        if policy.access(link) == HIDDEN:
            with suppress(OSError):  # A copy has it already.
                Path(link).parent.mkdir(parents=True, exist_ok=True)
                Path(link).symlink_to(target)
    for path, is_folder in hidden.items():
        if not is_folder:
            cover(path, temporary)
        elif path != SHARED_MEMORY:  # Its cover serves as the session's own.
            _make_read_only(path)
    if policy.access("/dev/pts") != WRITE:  # The user's other terminals are there.
        _mount_terminals()


def _copies(policy: Policy, access: int) -> dict[str, int]:
    needed = (path for path in policy.paths(access) if policy.around(path) < access)
    return {path: _copy(path) for path in needed if os.path.lexists(path)}


def _copy(path: str) -> int:
    place = open_place(path)
    try:
        return call("syscall", _OPEN_TREE, place, b"", _CLONE | _AT_EMPTY_PATH | _AT_RECURSIVE)
    finally:
        os.close(place)


def _attach(copy: int, path: str) -> None:
    if not (place := Path(path)).exists():
        place.parent.mkdir(parents=True, exist_ok=True)
        (place.mkdir if stat.S_ISDIR(os.fstat(copy).st_mode) else place.touch)()
    _move(copy, path)


def _move(copy: int, path: str) -> None:
    call("syscall", _MOVE_MOUNT, copy, b"", _AT_CWD, os.fsencode(path), _FROM_DESCRIPTOR)
    os.close(copy)


def _pin_folders_above(path: str, policy: Policy, pinned: set[str]) -> None:
    """Mount the folders above a hidden file: renaming one would show it to the next session."""
    for folder in map(str, Path(path).parents[:-1]):
        if policy.around(folder) == WRITE and folder not in pinned:
            _mount(folder, folder, _BIND | _RECURSIVE)
            pinned.add(folder)


def _mount_terminals() -> None:
    _mount("devpts", "/dev/pts", kind="devpts", options="newinstance,ptmxmode=666")


def _mount(source: str, target: str, flags: int = 0, *, kind: str = "", options: str = "") -> None:
    call("mount", *map(os.fsencode, (source, target, kind)), flags, options.encode() or None)


def _make_read_only(path: str, flags: int = 0, start: int = _AT_CWD) -> None:
    call("syscall", _MOUNT_SETATTR, start, os.fsencode(path), flags, _READ_ONLY, len(_READ_ONLY))
