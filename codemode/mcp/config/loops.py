"""Keeps a gateway that is listed in its own config from starting itself without end.

Most such entries show in their command line. For those behind a script, each server inherits a
list of the configs that led to it. For a script that also clears the environment, the chain of
parent processes shows the loop.
"""

import hashlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

TRAIL_VARIABLE = "CODEMODE_CONFIG_TRAIL"

_MAX_NESTING = 4
_PROGRAM = re.compile(r"(.*[/\\]|-m)?codemode(\.exe|\[.*|[@=].*)?")


def trail_through(config: Path) -> str:
    return " ".join([*_trail(), _fingerprint(config)])


def is_looping(config: Path) -> bool:
    """Say whether this process descends from an entry of the file that it is about to read."""
    trail = _trail()
    return _fingerprint(config) in trail or max(len(trail), _identical_ancestors()) >= _MAX_NESTING


def starts_gateway(command_line: Sequence[str], cwd: Path, config: Path) -> bool:
    """Say whether a command runs `codemode serve` on `config`, and not on other tools."""
    words = list(_words(command_line))
    if not any(_PROGRAM.fullmatch(word) and then == "serve" for word, then in pairwise(words)):
        return False
    files = [
        cwd / os.path.expandvars(os.path.expanduser(file))  # noqa: PTH111 (Path's may raise)
        for flag, file in pairwise(words)
        if flag == "--mcp"
    ]
    # A file that is not there is relative to some folder that a wrapper changes to.
    return any(
        file.samefile(config) if os.path.exists(file) else file.name == config.name  # noqa: PTH110
        for file in files
    )


def _words(command_line: Sequence[str]) -> Iterator[str]:
    for before, argument in pairwise(["", *command_line]):
        words = [argument]
        if re.fullmatch(r"-[a-z]*c|/c", before):  # A shell's script.
            with suppress(ValueError):
                words = shlex.split(argument)
        for word in words:
            yield from word.split("=", 1) if word.startswith("--mcp=") else [word]


def _trail() -> list[str]:
    return os.environ.get(TRAIL_VARIABLE, "").split()


def _fingerprint(config: Path) -> str:
    return hashlib.sha256(os.fsencode(config.resolve())).hexdigest()[:16]


def _identical_ancestors() -> int:
    """Count the ancestors that have this process's own command line. Without /proc, 0."""
    count, parent = 0, os.getppid()
    with suppress(OSError):
        ours = Path("/proc/self/cmdline").read_bytes()
        while parent:
            count += Path(f"/proc/{parent}/cmdline").read_bytes() == ours
            parent = int(Path(f"/proc/{parent}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return count
