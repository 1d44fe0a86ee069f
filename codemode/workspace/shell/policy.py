"""What a session's commands may reach, as the host tells it to the processes that enforce it."""

import os
from pathlib import Path
from typing import NamedTuple

HIDDEN, READ, WRITE = range(3)
SHARED_MEMORY = "/dev/shm"


class Policy(NamedTuple):
    landlock_version: int
    has_mounts: bool
    """Whether the system allows a mount namespace."""
    hides_processes: bool
    """Whether it allows a PID namespace too."""
    network: bool
    rules: dict[str, int]
    """Resolved paths. The nearest one at or above a file decides, and `READ` holds elsewhere."""
    links: dict[str, str]
    """The links on the way to what is granted, with their targets."""
    storage: list[str]
    """Hidden files that may be made anew while commands run."""

    def access(self, path: str | Path) -> int:
        places = map(str, (Path(path), *Path(path).parents))
        return next((self.rules[place] for place in places if place in self.rules), READ)

    def around(self, path: str | Path) -> int:
        """Give the access that a path would have without a rule of its own."""
        return self.access(Path(path).parent)

    def paths(self, access: int) -> list[str]:
        return [path for path, granted in self.rules.items() if granted == access]


def open_place(path: str) -> int:
    """Open a resolved path. An earlier command may have put a link where a granted folder was."""
    place = os.open(path, os.O_PATH)
    if Path(f"/proc/self/fd/{place}").readlink() != Path(path):
        os.close(place)
        raise OSError(f"{path} has been replaced by a link")
    return place
