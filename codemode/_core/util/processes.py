"""Starts copies of this interpreter, wherever it is deployed. The launcher imports this too."""

import errno
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

HOLD_UNTIL_RECEIVED = sys.platform == "darwin"
"""There, a descriptor that is passed over a socket can be lost if its sender closes it first."""

AT_PROCESS_LIMIT = (
    "the system refused a new process. It is probably at a process limit (`ulimit -u`, or a "
    "container's pids.max): raise that, or run less at once"
)

STORAGE_FILES: dict[object, str] = {}
"""The database of each storage that is open in this process. A workspace hides them all."""
STORAGE_WATCHERS: list[Callable[[], None]] = []
"""Each is called, in the storage's thread, once a database has made its files."""

# Lists of folders without which some interpreters cannot find their own libraries.
_SEARCH_PATHS = (
    *("LD_LIBRARY_PATH", "NIX_LD", "NIX_LD_LIBRARY_PATH", "PYTHONHOME"),
    *("DYLD_LIBRARY_PATH", "DYLD_FALLBACK_LIBRARY_PATH", "DYLD_FRAMEWORK_PATH"),
)


def python_command() -> list[str]:
    """An interpreter that imports nothing of its own accord. Give it `python_environment()`."""
    program = sys.executable or ""
    if "python" not in os.path.basename(program).lower():  # noqa: PTH119
        # Where Python is embedded, as in uWSGI, `sys.executable` is the server.
        installed = f"{sys.base_exec_prefix}/bin/python3.{sys.version_info.minor}"
        program = installed if os.access(installed, os.X_OK) else program
    return [program, "-S", "-P"]


def python_environment() -> dict[str, str]:
    """Only what the interpreter needs to start, made independent of the working directory."""
    return {
        name: ":".join(map(_absolute, os.environ[name].split(":")))
        for name in _SEARCH_PATHS
        if os.environ.get(name) and not (name == "PYTHONHOME" and sys.flags.ignore_environment)
    }


def why_not_started(error: Exception) -> str:
    return AT_PROCESS_LIMIT if getattr(error, "errno", None) == errno.EAGAIN else str(error)


def _absolute(folder: str) -> str:
    is_special = folder.startswith("$")  # Such as $ORIGIN, which the loader expands.
    return folder if is_special else os.path.abspath(folder)  # noqa: PTH100


def reset_signals() -> None:
    """Undo what the host ignored or blocked: both are inherited, and would mute the CPU timer."""
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE}:
        with suppress(OSError):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
