"""A seccomp program that refuses TCP sockets.

Landlock checks `bind` and `connect` on plain TCP alone. That leaves multipath TCP, which Go's
servers use by default, and `listen` on a socket that was never bound.
"""

import errno
import socket

from codemode.sandbox.seccomp import ARCHITECTURES, INSTRUCTION

_SOCKET = (41, 198)  # On x86-64 and aarch64.
_IO_URING_SETUP = 425  # A ring makes sockets with no system call.
_FIRST_X32_CALL = 0x40000000
_AF_SMC = 43  # It falls back on TCP.
_LOAD, _AND, _EQUALS, _AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_CALL, _ABI, _FAMILY, _TYPE = 0, 4, 16, 24  # Offsets in struct seccomp_data.
_PASS, _FAIL_WITH = 0x7FFF0000, 0x00050000


def program(machine: str) -> bytes | None:
    if machine not in ARCHITECTURES:
        return None
    column, abi = ARCHITECTURES[machine]
    # Each is (code, operand, where to go if true, where if false). None is the next step.
    steps = [
        (_LOAD, _ABI, None, None),
        (_EQUALS, abi, None, "absent"),
        (_LOAD, _CALL, None, None),
        (_AT_LEAST, _FIRST_X32_CALL, "absent", None),
        (_EQUALS, _IO_URING_SETUP, "absent", None),
        (_EQUALS, _SOCKET[column], None, "pass"),
        (_LOAD, _FAMILY, None, None),
        (_EQUALS, _AF_SMC, "deny", None),
        (_EQUALS, socket.AF_INET, "internet", None),
        (_EQUALS, socket.AF_INET6, None, "pass"),
        (_LOAD, _TYPE, None, None),
        (_AND, 0xF, None, None),  # Without flags such as SOCK_CLOEXEC.
        (_EQUALS, socket.SOCK_STREAM, "deny", "pass"),
        (_RETURN, _PASS, None, None),
        (_RETURN, _FAIL_WITH | errno.EACCES, None, None),
        (_RETURN, _FAIL_WITH | errno.ENOSYS, None, None),
    ]
    places = {"internet": 10, "pass": 13, "deny": 14, "absent": 15}
    return b"".join(
        INSTRUCTION.pack(code, *(places[to] - at - 1 if to else 0 for to in targets), operand)
        for at, (code, operand, *targets) in enumerate(steps)
    )
