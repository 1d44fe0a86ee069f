"""The calls into Linux that Python lacks. Workers and the shell's processes both import this."""

import ctypes
import os

PARENT_DEATH_SIGNAL, DUMPABLE, SECCOMP, CHILD_SUBREAPER, NO_NEW_PRIVILEGES = 1, 4, 22, 36, 38
SECCOMP_FILTER = 2

_libc = ctypes.PyDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Call a function of the C library, and raise `OSError` if it fails."""
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*words)
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def prctl(option: int, value: int, argument: object = 0) -> None:
    call("prctl", option, value, argument, 0, 0)


def drop_capabilities(kept: int = 0) -> None:
    this_process = (ctypes.c_uint32 * 2)(0x20080522, 0)  # Version 3 of the header.
    sets = (ctypes.c_uint32 * 6)()  # Effective, permitted and inheritable; then their high words.
    call("capget", this_process, sets)
    sets[:] = [*(bits & kept for bits in sets[:3]), 0, 0, 0]
    call("capset", this_process, sets)
