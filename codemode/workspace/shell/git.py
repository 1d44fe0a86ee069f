"""Gives commands a copy of the user's git settings, without the credentials among them."""

import itertools
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from codemode._core.util.redaction import secrets_in
from codemode.workspace.private import real
from codemode.workspace.shell.policy import HIDDEN, WRITE, Policy

# Signing needs a private key, and would fail every commit.
_LEFT_OUT = re.compile(
    r"credential\..*|.*\.(extraheader|gpgsign|cookiefile|\w*(token|pass|password|secret|key))"
)
_INCLUDE = re.compile(r"include(if\..*)?\.path")
_NAMES_A_FILE = ("core.excludesfile", "core.attributesfile", "core.hookspath", "commit.template")
_MAX_DEPTH = 10  # As in git.


class GitSettings:
    """An included file is copied too, so that git still decides where it applies."""

    def __init__(self, folder: str, environment: dict[str, str], policy: Policy) -> None:
        self._names = (Path(folder, f".gitconfig{n or ''}") for n in itertools.count())
        self._policy, self._home = policy, environment.get("HOME", "/")
        # It runs unconfined, so it must not come from the root.
        folders = filter(os.path.isabs, os.get_exec_path())
        safe = os.pathsep.join(each for each in folders if policy.access(real(each)) != WRITE)
        self._git = shutil.which("git", path=safe)
        self.needed: list[Path] = []
        """The files that the settings name."""
        self.path: str | None = None
        """That of the copy. There is none if commands can read the user's own."""
        shared = Path(environment.get("XDG_CONFIG_HOME") or f"{self._home}/.config", "git/config")
        named = environment.get("GIT_CONFIG_GLOBAL")
        files = [Path(named)] if named else [shared, Path(self._home, ".gitconfig")]
        entries = [("include.path", str(file)) for file in files if os.path.isfile(file)]  # noqa: PTH113
        if any(self._is_hidden(Path(file)) for _, file in entries):
            self.path = self._write(entries, Path(self._home), 0)

    def _is_hidden(self, file: Path) -> bool:
        return HIDDEN in (self._policy.access(file), self._policy.access(real(file)))

    def _write(self, entries: list[tuple[str, str]], folder: Path, depth: int) -> str:
        copy = next(self._names)
        copy.write_bytes(os.fsencode("".join(self._lines(entries, folder, depth))))
        return str(copy)

    def _lines(self, entries: list[tuple[str, str]], folder: Path, depth: int) -> Iterator[str]:
        for key, value in entries:
            if _LEFT_OUT.fullmatch(key) or secrets_in("", f"{key} {value}"):
                continue
            path = folder / re.sub(r"^~(?=/)", lambda _: self._home, value)
            if key in _NAMES_A_FILE and value.startswith(("/", "~/")):
                self.needed.append(path)
            elif _INCLUDE.fullmatch(key):
                value = str(real(path))
                if self._policy.access(value) == HIDDEN and depth < _MAX_DEPTH:
                    value = self._write(self._entries(path), path.parent, depth + 1)
            section, _, name = key.replace("gitdir:./", f"gitdir:{folder}/").rpartition(".")
            section, dot, part = section.partition(".")
            yield f"[{section}{f' {_quoted(part)}' * bool(dot)}]\n\t{name} = {_quoted(value)}\n"

    def _entries(self, file: Path) -> list[tuple[str, str]]:
        if not self._git:
            return []
        command = [self._git, "config", "--file", str(file), "--list", "--null"]
        listed = os.fsdecode(subprocess.run(command, capture_output=True, cwd="/", env={}).stdout)
        parts = (entry.partition("\n") for entry in listed.split("\0")[:-1])
        return [(key, value if has_value else "true") for key, has_value, value in parts]


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
