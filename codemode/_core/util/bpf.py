"""Assembles the classic BPF programs that seccomp runs on each system call."""

import ctypes
import struct
from typing import TypeAlias

# machine: (its column in a table of system call numbers, its AUDIT_ARCH constant)
ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

INSTRUCTION = struct.Struct("<HBBI")
LOAD, AND, RETURN = 0x20, 0x54, 0x06
IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT = 0x15, 0x35, 0x45
NUMBER, ARCHITECTURE, ARGUMENTS = 0, 4, (16, 24, 32)  # Offsets in `struct seccomp_data`.
ALLOW, FAIL_WITH, KILL = 0x7FFF0000, 0x00050000, 0x80000000

Step: TypeAlias = str | tuple[int, int] | tuple[int, int, str | None, str | None]
"""A label, or a code and its operand. A jump adds its targets if true and if false: each is a
later label, or `None` for the next step."""


class Filter(ctypes.Structure):
    """The kernel's `struct sock_fprog`."""

    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))

    def __init__(self, program: bytes) -> None:
        super().__init__(len(program) // INSTRUCTION.size, program)


def assemble(steps: list[Step]) -> bytes:
    instructions: list[bytes] = []  # The last comes first, since every jump goes forward.
    remaining_at: dict[str, int] = {}
    for step in reversed(steps):
        if isinstance(step, str):
            remaining_at[step] = len(instructions)
        else:
            skips = [len(instructions) - remaining_at[to] if to else 0 for to in step[2:]]
            instructions.append(INSTRUCTION.pack(step[0], *(skips or (0, 0)), step[1]))
    return b"".join(reversed(instructions))
