"""Finds what git needs outside the root, when that is a worktree or a part of a repository."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from codemode.workspace.private import homes, real
from codemode.workspace.shell.policy import READ, WRITE
from codemode.workspace.shell.settings import Settings

_HISTORY = ("objects", "refs", "reftable", "logs", "lfs")
# Git runs programs that these name, and no commit changes them.
_SETTINGS = ("config", "config.worktree", "hooks", "info", "modules", "worktrees")


def to_read(root: Path) -> Iterator[Path]:
    """Yield each repository that the root is a part or a worktree of."""
    for top in _tops(root):
        yield top
        if own := _worktree_folder(top, root):
            yield own.parents[1]


def to_commit(settings: Settings) -> dict[str, int]:
    """Give the rules that let commands commit to the root's repository."""
    root = settings.root
    if not (top := next(_tops(root), None)) or top in homes():
        return {}
    own = _worktree_folder(top, root)
    if top != root and not _tracks(own or top / ".git", root.relative_to(top)):
        return {}  # A scratch folder inside a project has no business with its history.
    if own:
        rules = {own: WRITE} | {own.parents[1] / name: WRITE for name in _HISTORY}
    elif top != root and settings.has_mounts:
        # The index is replaced by a rename in `.git`. Only a mount can protect a part of that.
        rules = {top / ".git": WRITE} | {top / ".git" / name: READ for name in _SETTINGS}
    else:
        return {}
    return {
        str(path): access
        for path, access in rules.items()
        if path.exists() and real(path) == path and not settings.may_write(path)
    }


def _tops(root: Path) -> Iterator[Path]:
    return (top for top in (root, *root.parents) if os.path.exists(top / ".git"))  # noqa: PTH110


def _worktree_folder(top: Path, root: Path) -> Path | None:
    """Find the folder, in the main repository, that holds a linked worktree's index."""
    with suppress(OSError, ValueError):
        if (mark := top / ".git").is_file():
            with mark.open() as file:
                own = real(top / file.readline(4096).removeprefix("gitdir:").strip())
            # A command can write the mark, but not another repository's way back to it.
            is_outside = own.parent.name == "worktrees" and not own.is_relative_to(root)
            if is_outside and real(own / (own / "gitdir").read_text().strip()) == mark:
                return own
    return None


def _tracks(git: Path, folder: Path) -> bool:
    """Say whether the index has a file in `folder`. Git itself would run here unconfined."""
    with suppress(OSError):
        index = (git / "index").read_bytes() if (git / "index").is_file() else b""
        for name in re.finditer(re.escape(os.fsencode(folder)) + rb"/[^\0]*", index):
            # The 12 bits before a whole name are its length.
            if int.from_bytes(index[name.start() - 2 : name.start()]) & 0xFFF == len(name[0]):
                return True
    return False
