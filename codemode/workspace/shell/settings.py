"""How a workspace runs commands. Every session shares it, and none can change it."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from codemode.workspace.shell import landlock

BOURNE_SHELLS = ("bash", "zsh", "sh", "dash", "ksh", "ash")


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    root: Path
    shell: str
    shown_directory: str
    shown_shell: str
    env: Mapping[str, str | None] = field(repr=False)
    keys: tuple[str, ...] = field(repr=False)
    """Those of the endpoints."""
    confine: bool
    landlock_version: int
    """0 where there is none, or it is not wanted."""
    writable: tuple[Path, ...]
    """Resolved, and with the root."""
    network: bool

    @property
    def protections(self) -> frozenset[str]:
        return landlock.protections(self.landlock_version, network=self.network)

    @property
    def needs_approval(self) -> bool:
        """Whether confinement was asked for, and this system cannot enforce all of it."""
        promised = {"files"} if self.network else {"files", "tcp"}
        return self.confine and not promised <= self.protections

    def may_write(self, path: str) -> bool:
        """Whether confinement leaves it writable."""
        place = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111 - Path may raise.
        return any(place.is_relative_to(granted) for granted in self.writable)


def default_shell() -> str:
    """The user's own, if it speaks the language that models write."""
    own = os.environ.get("SHELL", "")
    found = shutil.which(own) if Path(own).name in BOURNE_SHELLS else None
    return found or shutil.which("bash") or "/bin/sh"
