"""Confines a process and all that it starts, with Linux's Landlock."""

import ctypes
import errno
import os
import socket
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from codemode._util import bpf

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2

_WRITE_FILE, _REFER, _TRUNCATE, _IOCTL_DEVICE = 1 << 1, 1 << 13, 1 << 14, 1 << 15
_MAKE_AND_REMOVE = sum(1 << bit for bit in range(4, 13))
_MAKE_DEVICE = 1 << 6 | 1 << 11  # Never granted: a new node for a disk would open all of it.
_RIGHTS_OF_A_FILE = _WRITE_FILE | _TRUNCATE | _IOCTL_DEVICE
_RIGHTS_BY_VERSION = {1: _WRITE_FILE | _MAKE_AND_REMOVE, 2: _REFER, 3: _TRUNCATE, 5: _IOCTL_DEVICE}
_BIND_AND_CONNECT = _ABSTRACT_SOCKETS_AND_SIGNALS = 0b11

_PROTECTIONS = {"files": 3, "tcp": 4, "signals": 6}
"""The first version that enforces each in full."""

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")

# CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID and NET_BIND_SERVICE. With the others,
# root could load a module, open a raw socket or read the host's environment.
_KEPT_CAPABILITIES = sum(1 << bit for bit in (0, 1, 3, 4, 5, 6, 7, 10))

_SOCKET = (41, 198)  # On x86-64 and aarch64.
_IO_URING_SETUP = 425  # A ring makes sockets with no system call.
_FIRST_X32_CALL = 0x40000000
_AF_SMC = 43  # It falls back on TCP.


def kernel_version() -> int:
    """The version of Landlock's interface, or 0 where there is none."""
    if sys.platform == "linux":
        with suppress(OSError):
            return _call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    return 0


def protections(version: int, *, network: bool) -> frozenset[str]:
    """Name what `confine` achieves in full."""
    enforced = frozenset(name for name, first in _PROTECTIONS.items() if version >= first)
    return enforced - {"tcp"} if network else enforced


def confine(version: int, writable: Iterable[str], *, network: bool) -> None:
    """Enforce all that this version can. `writable` holds resolved paths. There is no way back."""
    enforced = protections(version, network=network)
    rights = sum(bits for first, bits in _RIGHTS_BY_VERSION.items() if version >= first)
    handled = struct.pack(
        "=QQQ",
        rights,
        _BIND_AND_CONNECT if "tcp" in enforced else 0,
        _ABSTRACT_SOCKETS_AND_SIGNALS if "signals" in enforced else 0,
    )
    ruleset = _call("syscall", _CREATE_RULESET, handled, len(handled), 0)
    try:
        for path in writable:
            _allow(ruleset, path, rights & ~_MAKE_DEVICE)
        for name in _DEVICES:
            _allow(ruleset, os.path.realpath(f"/dev/{name}"), rights & _RIGHTS_OF_A_FILE)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _drop_capabilities()
        _call("syscall", _RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
    if "tcp" in enforced and (machine := os.uname().machine) in bpf.ARCHITECTURES:
        syscalls = bpf.Filter(tcp_filter(machine))
        _call("prctl", _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(syscalls), 0, 0)


def tcp_filter(machine: str) -> bytes:
    """A seccomp program that refuses TCP sockets.

    Landlock checks `bind` and `connect` on plain TCP alone. That leaves multipath TCP, which Go's
    servers use by default, and `listen` on a socket that was never bound.
    """
    column, architecture = bpf.ARCHITECTURES[machine]
    steps: list[bpf.Step] = [
        (bpf.LOAD, bpf.ARCHITECTURE),
        (bpf.IF_EQUAL, architecture, None, "absent"),
        (bpf.LOAD, bpf.NUMBER),
        (bpf.IF_AT_LEAST, _FIRST_X32_CALL, "absent", None),
        (bpf.IF_EQUAL, _IO_URING_SETUP, "absent", None),
        (bpf.IF_EQUAL, _SOCKET[column], None, "allow"),
        (bpf.LOAD, bpf.ARGUMENTS[0]),
        (bpf.IF_EQUAL, _AF_SMC, "deny", None),
        (bpf.IF_EQUAL, socket.AF_INET, "internet", None),
        (bpf.IF_EQUAL, socket.AF_INET6, "internet", "allow"),
        "internet",
        (bpf.LOAD, bpf.ARGUMENTS[1]),
        (bpf.AND, 0xF),  # Without flags such as SOCK_CLOEXEC.
        (bpf.IF_EQUAL, socket.SOCK_STREAM, "deny", "allow"),
        *("allow", (bpf.RETURN, bpf.ALLOW)),
        *("deny", (bpf.RETURN, bpf.FAIL_WITH | errno.EACCES)),
        *("absent", (bpf.RETURN, bpf.FAIL_WITH | errno.ENOSYS)),
    ]
    return bpf.assemble(steps)


def _allow(ruleset: int, path: str, rights: int) -> None:
    try:
        place = os.open(path, os.O_PATH)
    except FileNotFoundError:
        return
    try:
        # An earlier command may have put a link where a writable folder was.
        if Path(f"/proc/self/fd/{place}").readlink() != Path(path):
            raise OSError(f"{path} has been replaced by a link")
        if not stat.S_ISDIR(os.fstat(place).st_mode):
            rights &= _RIGHTS_OF_A_FILE
        _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
    finally:
        os.close(place)


def _drop_capabilities() -> None:
    this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)  # Version 3 of the header.
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable; then their high words.
    _call("capget", this_process, sets)
    sets[:] = [*(bits & _KEPT_CAPABILITIES for bits in sets[:3]), 0, 0, 0]
    _call("capset", this_process, sets)


def _call(function: str, *arguments: object) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = ctypes.CDLL(None, use_errno=True)[function](*words)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result
