"""Tells the model which option would allow what confinement seems to have refused."""

import os
import re
from pathlib import Path

from codemode.workspace.private import real
from codemode.workspace.shell.policy import HIDDEN, READ, SHARED_MEMORY, Policy

_DENIED = re.compile(r"(?i)permission denied|EACCES")
_READ_ONLY = re.compile(r"(?i)read-only file system|EROFS")
_MISSING = re.compile(r"(?i)no such file|ENOENT|not found|cannot find|does not exist")
_OFFLINE = re.compile(
    r"(?i)(could not|couldn't|unable to|failed to) (resolve host|connect)|name resolution"
    r"|failure resolving|EAI_AGAIN|UnknownHost|failed to establish a new connection"
    r"|\b(socket|connect|listen|bind)\b.{0,40}(permission denied|EACCES)"
)
_WORD = re.compile(r"""[^\s'"`‘’:;,()<>|&=\0]+""")  # noqa: RUF001
_SPEAKER = re.compile(r"^/\S*bin/\S+: ")  # A program that starts an error with its own name.
_MAX_SCANNED, _MAX_WORDS = 8000, 200
_ASK = "The user can allow it with the Workspace option"


def hint_for(cmd: str, output: str, directory: str, policy: Policy, *, failed: bool) -> str:
    """Infer a hint from the errors that a command printed, as the kernel reports no refusals."""
    if len(output) > 2 * _MAX_SCANNED:
        output = f"{output[:_MAX_SCANNED]}\n{output[-_MAX_SCANNED:]}"

    def places(pattern: re.Pattern[str]) -> list[Path]:
        lines = filter(pattern.search, output.splitlines())
        return _paths(" ".join(_SPEAKER.sub("", line) for line in lines), directory)

    denied, is_denied = places(_DENIED), bool(_DENIED.search(output))
    named = [*denied, *places(_MISSING)]
    if is_denied or (failed and _MISSING.search(output)):
        named += _paths(cmd[:_MAX_SCANNED], directory)  # After a `cd`, an error has half a path.
    hidden = [path for path in named if policy.access(path) == HIDDEN]
    outside = [path for path in denied if policy.access(path) == READ and not _is_socket(path)]
    # Without mounts, a folder above a hidden one cannot be listed, whatever the options.
    outside = [p for p in outside if not any(p in Path(h).parents for h in policy.paths(HIDDEN))]
    if is_denied and "SemLock" in output:
        outside, hidden = [Path(SHARED_MEMORY)], []

    hints = []
    if any(str(path) in policy.storage for path in hidden):
        hints.append("The runtime's storage is closed to commands, and no option opens it.")
    elif hidden:
        hints.append(f"{hidden[0]} is hidden from commands. {_ASK} `readable` (or `writable`).")
    if _READ_ONLY.search(output) or (outside and not hidden and not policy.has_mounts):
        where = next(iter(places(_READ_ONLY) + outside), "That place")
        if isinstance(where, Path) and ".git" in where.parts:  # Git needs all of that folder.
            where = Path(*where.parts[: where.parts.index(".git") + 1])
        hints.append(f"{where} is closed to commands. {_ASK} `writable`.")
    # A refused socket is the denial that names no file.
    is_unexplained = failed and is_denied and not hints and all(map(_is_socket, denied))
    if not policy.network and (is_unexplained or _OFFLINE.search(output)):
        hints.append(f"Commands have no network, not even to localhost. {_ASK} `network=True`.")
    return " ".join(hints)


def _paths(text: str, directory: str) -> list[Path]:
    words = _WORD.findall(re.sub(r"\$HOME\b|\$\{HOME\}", "~", text))[:_MAX_WORDS]
    paths = [word for word in words if "/" in word or word in ("~", "..")]
    found = (real(Path(directory, os.path.expanduser(path))) for path in paths)  # noqa: PTH111
    return list(found)


def _is_socket(path: Path) -> bool:
    try:
        return path.is_relative_to("/dev/tcp") or path.is_socket()
    except OSError:
        return False
