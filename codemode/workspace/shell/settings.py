"""How a workspace runs commands: its options, and what this system can enforce of them."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from codemode._core.util.processes import python_command, python_environment
from codemode.workspace.private import real
from codemode.workspace.shell import landlock

BOURNE_SHELLS = ("bash", "zsh", "sh", "dash", "ksh", "ash")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """Every session shares these, and none can change them."""

    root: Path
    shell: str
    shown_directory: str
    shown_shell: str
    env: Mapping[str, str | None] = field(repr=False)
    keys: tuple[str, ...] = field(repr=False)
    """The endpoints' keys."""
    confine: bool
    landlock_version: int
    """0 where there is none, or it is not wanted."""
    namespaces: frozenset[str]
    """The protections that come from namespaces."""
    readable: tuple[Path, ...]
    writable: tuple[Path, ...]
    """Resolved, like `readable`. The root comes first."""
    as_named: tuple[Path, ...]
    """Both of those, with the links by which the user named them."""
    network: bool

    @property
    def protections(self) -> frozenset[str]:
        return landlock.protections(self.landlock_version, network=self.network) | self.namespaces

    @property
    def has_mounts(self) -> bool:
        return "modes" in self.namespaces

    @property
    def needs_approval(self) -> bool:
        """Whether confinement was asked for, and this system cannot enforce all of it."""
        promised = {"files"} if self.network else {"files", "tcp", "sockets"}
        return self.confine and not promised <= self.protections

    def may_write(self, path: str | Path) -> bool:
        """Say whether a path is in the root or in `writable`."""
        place = real(os.path.expanduser(path))  # noqa: PTH111 - Path may raise.
        return any(place.is_relative_to(granted) for granted in self.writable)


def default_shell() -> str:
    """Choose the user's own shell, if it speaks the language that models write."""
    own = os.environ.get("SHELL", "")
    found = shutil.which(own) if Path(own).name in BOURNE_SHELLS else None
    return found or shutil.which("bash") or "/bin/sh"


def boot_command(program: str) -> list[str]:
    return [*python_command(), "-X", "utf8", str(Path(__file__).with_name("boot.py")), program]


@cache
def allowed_namespaces(user: int) -> frozenset[str]:
    """Probe what namespaces can enforce for this user. Containers and some systems refuse them."""
    command, environment = boot_command("probe"), python_environment()
    said = subprocess.run(command, env=environment, cwd="/", capture_output=True).stdout
    return frozenset(said.decode().split())
