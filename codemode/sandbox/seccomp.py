"""The system calls that a worker may make, as a classic BPF program for seccomp."""

import errno
import struct

# name: (x86-64, aarch64). A worker talks on its socket, manages its memory and reads the clock.
ALLOWED: dict[str, tuple[int, int | None]] = {
    "read": (0, 63),
    "write": (1, 64),
    "select": (23, None),
    "pselect6": (270, 72),
    "brk": (12, 214),
    "munmap": (11, 215),
    "mremap": (25, 216),
    "madvise": (28, 233),
    "futex": (202, 98),
    "clock_gettime": (228, 113),
    "gettimeofday": (96, 169),
    "getrusage": (98, 165),
    "setitimer": (38, 103),
    "rt_sigreturn": (15, 139),
    "restart_syscall": (219, 128),
    "exit_group": (231, 94),
}
# name: (x86-64, aarch64, argument, bits that must be clear in it)
RESTRICTED: dict[str, tuple[int, int, int, int]] = {
    "mmap": (9, 222, 2, 0x4),  # No executable memory.
    "prlimit64": (302, 261, 0, 0xFFFFFFFF),  # Its own limits, which it can only lower.
}
# machine: (column in the tables above, AUDIT_ARCH constant)
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

INSTRUCTION = struct.Struct("<HBBI")
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # Offsets in struct seccomp_data.
_ALLOW = (_RETURN, 0, 0, 0x7FFF0000)
_REFUSE = (_RETURN, 0, 0, 0x00050000 | errno.EPERM)
_KILL = (_RETURN, 0, 0, 0x80000000)


def program(machine: str) -> bytes:
    """Each jump is (code, steps to skip if true, steps to skip if false, operand)."""
    column, architecture = ARCHITECTURES[machine]
    steps = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), _KILL]
    steps.append((_LOAD, 0, 0, _NUMBER))
    for *numbers, argument, forbidden_bits in RESTRICTED.values():
        steps += [
            (_IF_EQUAL, 0, 4, numbers[column]),
            (_LOAD, 0, 0, _ARGUMENTS + 8 * argument),
            (_IF_ANY_BIT, 0, 1, forbidden_bits),
            _REFUSE,
            _ALLOW,
        ]
    allowed = [number for row in ALLOWED.values() if (number := row[column]) is not None]
    steps += [(_IF_EQUAL, len(allowed) - at, 0, number) for at, number in enumerate(allowed)]
    steps += [_REFUSE, _ALLOW]
    return b"".join(INSTRUCTION.pack(*step) for step in steps)
