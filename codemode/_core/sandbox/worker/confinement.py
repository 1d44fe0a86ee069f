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
from collections.abc import Callable
from contextlib import suppress

from codemode._core.util import bpf, linux

OVER_ANY_LIMIT = 1e8, 1 << 41
"""Arguments with which to try `limit` out, since a limit can never be raised again."""

_STACK_BYTES = 8 << 20
_INTERPRETER_ADDRESS_SPACE = 512 << 20
_MAX_DESCRIPTOR = 1 << 16  # The launcher holds a handful, plus one for each dying worker.
_SIGKILL = int(signal.SIGKILL)
_ON_LINUX = sys.platform == "linux"
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024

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
    "sched_yield": (24, 124),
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


def seccomp_filter() -> bpf.Filter | None:
    machine = os.uname().machine
    is_known = _ON_LINUX and machine in bpf.ARCHITECTURES and sys.maxsize > 1 << 32
    return bpf.Filter(seccomp_program(machine)) if is_known else None


def working_protections(syscalls: bpf.Filter | None) -> list[str]:
    """Try each in a throwaway process. A container or a service such as Lambda may refuse any."""
    names = ("rlimits", "cpu_timer", "parent_death", "seccomp")
    if (probe := os.fork()) == 0:
        works = [False] * len(names)
        try:
            works[0] = drop_privileges() & _limit_resources(*OVER_ANY_LIMIT)
            works[1] = _start_cpu_timer(OVER_ANY_LIMIT[0])
            works[2] = _die_with_parent()
            works[3] = syscalls is not None and _install(syscalls) and not os.access("/", os.F_OK)
        finally:
            os._exit(sum(worked << bit for bit, worked in enumerate(works)))
    bits = max(0, os.waitstatus_to_exitcode(os.waitpid(probe, 0)[1]))
    return ["process", *(name for bit, name in enumerate(names) if bits >> bit & 1)]


def make_room_for_stack() -> None:
    with suppress(ValueError, OSError):
        soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
        if 0 <= soft < _STACK_BYTES:
            resource.setrlimit(resource.RLIMIT_STACK, (_STACK_BYTES, hard))


def drop_privileges() -> bool:
    """This part is inherited, so a launcher that forks does it once for all its workers."""
    # Root could raise its limits again, unless it gives up its capabilities.
    is_unprivileged = _works(linux.drop_capabilities) or os.geteuid()
    _works(linux.prctl, linux.NO_NEW_PRIVILEGES, 1)  # Without it, a filter is refused.
    return all((_lower(resource.RLIMIT_CORE, 0), _lower(resource.RLIMIT_FSIZE, 0), is_unprivileged))


def confine(launcher: int, syscalls: bpf.Filter | None) -> None:
    """After `drop_privileges`. Keep descriptor 0, and give up the rest. There is no way back."""
    os.closerange(1, _MAX_DESCRIPTOR)
    try:  # noqa: SIM105  (`suppress` would touch more pages)
        os.nice(10)
    except OSError:
        pass
    _lower(resource.RLIMIT_NPROC, 0)
    _die_with_parent()
    if os.getppid() != launcher:
        raise ProcessLookupError("The launcher has died.")
    if syscalls and not _install(syscalls):
        raise PermissionError("The kernel refused the filter.")


def limit(cpu_seconds: float, memory_bytes: int) -> None:
    _start_cpu_timer(cpu_seconds)
    _limit_resources(cpu_seconds, memory_bytes)


def extend_cpu_timer(seconds: float) -> None:
    with suppress(OSError):
        left, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_PROF, max(left, 0) + seconds)


def peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT


def cost(usage: resource.struct_rusage | None = None) -> tuple[int, int]:
    """Microseconds of CPU and peak bytes: of a process that was reaped, or else of this one."""
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return int((usage.ru_utime + usage.ru_stime) * 1e6), usage.ru_maxrss * _RSS_UNIT


# Each of these says whether it worked.


def _start_cpu_timer(seconds: float) -> bool:
    """Its signal ends the process, in a native loop too."""
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
    except OSError:
        return False
    return True


def _limit_resources(cpu_seconds: float, memory_bytes: int) -> bool:
    """These hold even if the engine is taken over and stops the timer."""
    limits_cpu = _lower(resource.RLIMIT_CPU, math.ceil(cpu_seconds) + 2)
    return _lower(resource.RLIMIT_AS, 2 * memory_bytes + _INTERPRETER_ADDRESS_SPACE) and limits_cpu


def _lower(kind: int, value: int) -> bool:
    try:
        resource.setrlimit(kind, (value, value))
    except (ValueError, OSError):
        with suppress(OSError):
            return 0 <= resource.getrlimit(kind)[1] <= value  # The inherited limit is lower still.
        return False
    return True


def _die_with_parent() -> bool:
    return _works(linux.prctl, linux.PARENT_DEATH_SIGNAL, _SIGKILL)


def _install(syscalls: bpf.Filter) -> bool:
    return _works(linux.prctl, linux.SECCOMP, linux.SECCOMP_FILTER, ctypes.byref(syscalls))


def _works(on_linux: Callable[..., None], *arguments: object) -> bool:
    try:
        if _ON_LINUX:
            on_linux(*arguments)
    except OSError:
        return False
    return _ON_LINUX
