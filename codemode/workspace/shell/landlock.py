"""Confines a process and all that it starts, with Linux's Landlock and seccomp."""

import ctypes
import errno
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from codemode._core.util import bpf, linux
from codemode.workspace.shell import mounts
from codemode.workspace.shell.policy import HIDDEN, READ, SHARED_MEMORY, WRITE, Policy, open_place

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1

_READ_FILE, _LIST, _CONNECT_UNIX = 1 << 2, 1 << 3, 1 << 16
_WRITE_FILE, _REFER, _TRUNCATE, _IOCTL_DEVICE = 1 << 1, 1 << 13, 1 << 14, 1 << 15
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_MAKE_DEVICE = 1 << 6 | 1 << 11  # Never granted: a new node for a disk would open all of it.
_RIGHTS_OF_A_FILE = _READ_FILE | _WRITE_FILE | _TRUNCATE | _IOCTL_DEVICE | _CONNECT_UNIX
_RIGHTS_BY_VERSION = {
    1: _READ_FILE | _LIST | _WRITE_FILE | _MAKE_AND_REMOVE,
    2: _REFER,
    3: _TRUNCATE,
    5: _IOCTL_DEVICE,
}
_GOVERNS_UNIX_SOCKETS = 9
_BIND_AND_CONNECT, _ABSTRACT_SOCKETS, _SIGNALS = 0b11, 0b01, 0b10

_PROTECTIONS = {"reads": 1, "files": 3, "tcp": 4, "sockets": 1, "signals": 6}
"""The first version that enforces each in full."""

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE. With the others,
# root could load a module, open a raw socket or read the host's environment.
_KEPT_CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 10))

_SOCKET, _SOCKET_PAIR = (41, 198), (53, 199)  # On x86-64 and aarch64.
_IO_URING_SETUP = 425  # A ring makes sockets with no system call.
_FIRST_X32_CALL = 0x40000000
_AF_NETLINK, _NETLINK_ROUTE = 16, 0  # Lists the interfaces, as many programs do when they start.


def kernel_version() -> int:
    """Give the version of Landlock's interface, or 0 where there is none."""
    if sys.platform == "linux":
        with suppress(OSError):
            return linux.call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def protections(version: int, *, network: bool) -> frozenset[str]:
    """Name what `confine` achieves in full."""
    enforced = frozenset(name for name, first in _PROTECTIONS.items() if version >= first)
    if network:
        return enforced - {"tcp", "sockets"}
    return enforced if os.uname().machine in bpf.ARCHITECTURES else enforced - {"sockets"}


def confine(policy: Policy, temporary: str) -> None:
    """Enforce all that this system can. There is no way back."""
    version = policy.landlock_version
    enforced = protections(version, network=policy.network)
    governs_unix = version >= _GOVERNS_UNIX_SOCKETS and not policy.network
    rights = sum(bits for first, bits in _RIGHTS_BY_VERSION.items() if version >= first)
    # Landlock would also part the commands of one session that started under different policies.
    scopes = _ABSTRACT_SOCKETS | (0 if policy.hides_processes else _SIGNALS)
    handled = struct.pack(
        "=QQQ",
        rights | _CONNECT_UNIX * governs_unix,
        _BIND_AND_CONNECT if "tcp" in enforced else 0,
        scopes if "signals" in enforced else 0,
    )
    ruleset = linux.call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        _allow(ruleset, "/dev/pts", rights & _RIGHTS_OF_A_FILE)  # Has the terminal that we give.
        if policy.has_mounts:
            mounts.isolate(policy, temporary)
            _allow(ruleset, "/", _LIST)
            _allow(ruleset, os.path.realpath(SHARED_MEMORY), rights & ~_MAKE_DEVICE)
        for path in _readable(policy):
            with suppress(OSError):  # One that we cannot open stays closed.
                _allow(ruleset, path, _READ_FILE | _LIST)
        for path in policy.paths(WRITE):
            # A service's socket has to be named: one in a writable folder stays closed.
            connects = governs_unix and Path(path).is_socket()
            _allow(ruleset, path, rights & ~_MAKE_DEVICE | _CONNECT_UNIX * connects)
        for name in _DEVICES:
            _allow(ruleset, os.path.realpath(f"/dev/{name}"), rights & _RIGHTS_OF_A_FILE)
        linux.prctl(linux.NO_NEW_PRIVILEGES, 1)
        linux.drop_capabilities(0 if os.geteuid() else _KEPT_CAPABILITIES)
        # Our links in /proc, such as `exe`, lead to the mounts that are still writable.
        linux.prctl(linux.DUMPABLE, 0)
        linux.call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
    if "sockets" in enforced:
        syscalls = bpf.Filter(socket_filter(os.uname().machine, allows_unix=governs_unix))
        linux.prctl(linux.SECCOMP, linux.SECCOMP_FILTER, ctypes.byref(syscalls))


def socket_filter(machine: str, *, allows_unix: bool) -> bytes:
    """Assemble a seccomp program that refuses every socket by which data could leave.

    Landlock misses UDP, multipath TCP and the rarer families. Where it misses Unix sockets too,
    only a connected pair is allowed, and not of datagrams, which can be sent to any address.
    """
    column, architecture = bpf.ARCHITECTURES[machine]
    unix = "allow" if allows_unix else "deny"
    steps: list[bpf.Step] = [
        (bpf.LOAD, bpf.ARCHITECTURE),
        (bpf.IF_EQUAL, architecture, None, "absent"),
        (bpf.LOAD, bpf.NUMBER),
        (bpf.IF_AT_LEAST, _FIRST_X32_CALL, "absent", None),
        (bpf.IF_EQUAL, _IO_URING_SETUP, "absent", None),
        (bpf.IF_EQUAL, _SOCKET_PAIR[column], "pair", None),
        (bpf.IF_EQUAL, _SOCKET[column], None, "allow"),
        (bpf.LOAD, bpf.ARGUMENTS[0]),
        (bpf.IF_EQUAL, socket.AF_UNIX, unix, None),
        (bpf.IF_EQUAL, _AF_NETLINK, None, "deny"),
        (bpf.LOAD, bpf.ARGUMENTS[2]),
        (bpf.IF_EQUAL, _NETLINK_ROUTE, "allow", "deny"),
        "pair",
        (bpf.LOAD, bpf.ARGUMENTS[0]),
        (bpf.IF_EQUAL, socket.AF_UNIX, None, "deny"),
        (bpf.LOAD, bpf.ARGUMENTS[1]),
        (bpf.AND, 0xF),  # Without flags such as SOCK_CLOEXEC.
        (bpf.IF_EQUAL, socket.SOCK_STREAM, "allow", None),
        (bpf.IF_EQUAL, socket.SOCK_SEQPACKET, "allow", unix),
        *("allow", (bpf.RETURN, bpf.ALLOW)),
        *("deny", (bpf.RETURN, bpf.FAIL_WITH | errno.EACCES)),
        *("absent", (bpf.RETURN, bpf.FAIL_WITH | errno.ENOSYS)),
    ]
    return bpf.assemble(steps)


def _readable(policy: Policy) -> Iterator[str]:
    """List what to grant. Landlock cannot deny, so we grant all beside the way to a hidden path."""
    hidden = policy.storage if policy.has_mounts else policy.paths(HIDDEN)
    closed = {"/dev", *(path for path in hidden if policy.around(path) != WRITE)}  # Has disks.
    on_the_way = {str(folder) for path in closed for folder in Path(path).parents}

    def opened(path: str) -> Iterator[str]:
        if path not in on_the_way:
            yield path
            return
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if not (entry.path in closed or entry.is_symlink()):
                    yield from opened(entry.path)

    for top in ("/", *policy.paths(READ)):
        yield from opened(top)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        place = open_place(path)
    except FileNotFoundError:
        return
    try:
        if not stat.S_ISDIR(os.fstat(place).st_mode):
            rights &= _RIGHTS_OF_A_FILE
        rule = struct.pack("=Qi", rights, place)
        linux.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    finally:
        os.close(place)
