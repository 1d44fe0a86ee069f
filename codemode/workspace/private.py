"""The places that no tool of a workspace shows, even if they lie inside its root."""

import os
import pwd
from contextlib import suppress
from pathlib import Path

from codemode._core.util.processes import STORAGE_FILES

OWN_STATE = ".local/state/codemode"
"""In a home folder: sign-ins, and the gateway's token."""

# The rest of a home folder is hidden as a whole, unless it is the root.
_CREDENTIALS = """
    .ssh .gnupg .aws .azure .kube .docker .netrc .pgpass .pypirc .git-credentials
    .config/gh .config/gcloud .config/git/credentials .local/share/keyrings
    .cargo/credentials .cargo/credentials.toml
""".split()  # noqa: SIM905


def real(path: str | Path) -> Path:
    """Resolve a path. Unlike `Path.resolve`, this takes a loop of links."""
    return Path(os.path.realpath(path))


def homes() -> set[Path]:
    found = {real(os.environ.get("HOME") or "/")}
    with suppress(KeyError, OSError):
        # That of a service's account may be a folder of the system, such as /usr/sbin.
        if (home := real(pwd.getpwuid(os.geteuid()).pw_dir)).stat().st_uid == os.geteuid():
            found.add(home)
    return found - {Path("/")}


def credentials() -> list[Path]:
    return [real(home / name) for home in homes() for name in (*_CREDENTIALS, OWN_STATE)]


def storage_files() -> list[Path]:
    endings = ("", "-wal", "-shm", "-writers")
    return [Path(database + end) for database in list(STORAGE_FILES.values()) for end in endings]
