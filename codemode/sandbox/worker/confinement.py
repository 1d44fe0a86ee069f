"""What a worker gives up before it reads a cell.

Each Python object that a forked worker touches costs it a page, so `confine` and `limit` do little.
"""

import ctypes
import errno
import math
import os
import resource
import signal
import sys
from contextlib import suppress

from codemode._util import bpf

_STACK_BYTES = 8 << 20
_INTERPRETER_ADDRESS_SPACE = 512 << 20
_MAX_DESCRIPTOR = 1 << 16  # The launcher holds a handful, plus one for each dying worker.
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_SECCOMP_MODE_FILTER = 2
_SIGKILL = int(signal.SIGKILL)
_ON_LINUX = sys.platform == "linux"

if _ON_LINUX:
    _libc = ctypes.PyDLL(None)
    _prctl, _capset = _libc.prctl, _libc.capset
    _ON_AND_ZEROS = tuple(map(ctypes.c_ulong, (1, 0, 0, 0)))
    _THIS_PROCESS = (ctypes.c_uint32 * 2)(0x20080522, 0)  # Version 3 of the capability header.
    _NO_CAPABILITIES = (ctypes.c_uint32 * 6)()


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


def protections() -> list[str]:
    """Name what `confine` and `limit` achieve here even without a filter."""
    return ["process", "rlimits", "cpu_timer"] + (["parent_death"] if _ON_LINUX else [])


def seccomp_program(machine: str) -> bytes:
    column, architecture = bpf.ARCHITECTURES[machine]
    steps: list[bpf.Step] = [
        (bpf.LOAD, bpf.ARCHITECTURE),
        (bpf.IF_EQUAL, architecture, None, "kill"),
        (bpf.LOAD, bpf.NUMBER),
    ]
    for name, (*numbers, argument, forbidden_bits) in RESTRICTED.items():
        steps += [
            (bpf.IF_EQUAL, numbers[column], None, f"not {name}"),
            (bpf.LOAD, bpf.ARGUMENTS[argument]),
            (bpf.IF_ANY_BIT, forbidden_bits, "refuse", "allow"),
            f"not {name}",
        ]
    allowed = (number for row in ALLOWED.values() if (number := row[column]) is not None)
    steps += [(bpf.IF_EQUAL, number, "allow", None) for number in allowed]
    steps += ["refuse", (bpf.RETURN, bpf.FAIL_WITH | errno.EPERM)]
    steps += ["allow", (bpf.RETURN, bpf.ALLOW), "kill", (bpf.RETURN, bpf.KILL)]
    return bpf.assemble(steps)


def working_seccomp_filter() -> bpf.Filter | None:
    """Build the filter, and see in a throwaway process that this kernel enforces it."""
    machine = os.uname().machine
    if not _ON_LINUX or machine not in bpf.ARCHITECTURES or sys.maxsize < 1 << 32:
        return None
    candidate = bpf.Filter(seccomp_program(machine))
    if (probe := os.fork()) == 0:
        enforced = False
        try:
            drop_privileges()
            _install(candidate)
            enforced = not os.access("/", os.F_OK)
        finally:
            os._exit(0 if enforced else 1)
    return candidate if os.waitpid(probe, 0)[1] == 0 else None


def reset_signals() -> None:
    """Undo what the host ignored or blocked: both are inherited, and would mute the CPU timer."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def make_room_for_stack() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    if 0 <= soft < _STACK_BYTES:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, hard))


def drop_privileges() -> None:
    """This part is inherited, so a launcher that forks does it once for all its workers."""
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, 0)
    if _ON_LINUX:
        _capset(_THIS_PROCESS, _NO_CAPABILITIES)  # Root could raise its limits again.
        _prctl(_PR_SET_NO_NEW_PRIVS, *_ON_AND_ZEROS)  # Without it, a filter is refused.


def confine(launcher: int, syscalls: bpf.Filter | None) -> None:
    """After `drop_privileges`. Keep descriptor 0, and give up the rest. There is no way back."""
    os.closerange(1, _MAX_DESCRIPTOR)
    os.nice(10)
    _lower(resource.RLIMIT_NPROC, 0)
    if (_ON_LINUX and _prctl(_PR_SET_PDEATHSIG, _SIGKILL)) or os.getppid() != launcher:
        raise ProcessLookupError("This worker could not be tied to its launcher.")
    if syscalls:
        _install(syscalls)


def limit(cpu_seconds: float, memory_bytes: int) -> None:
    """Start the CPU timer, whose signal ends the process, in a native loop too."""
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    # These two hold even if the engine is taken over and stops the timer.
    _lower(resource.RLIMIT_CPU, math.ceil(cpu_seconds) + 2)
    _lower(resource.RLIMIT_AS, 2 * memory_bytes + _INTERPRETER_ADDRESS_SPACE)


def peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _lower(kind: int, value: int) -> None:
    try:
        resource.setrlimit(kind, (value, value))
    except ValueError:
        return  # The inherited limit is lower still.


def _install(syscalls: bpf.Filter) -> None:
    if _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.byref(syscalls)):
        raise PermissionError("The kernel refused the filter.")
