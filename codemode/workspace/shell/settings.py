"""How a workspace runs commands: its options, a command's variables, and the secrets to mask."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from codemode._util.redaction import MIN_GUESSED_LENGTH, Redactor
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


_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIAL|COOKIE|(API|ACCESS|PRIVATE)KEY)S?(?![A-Z])"
    r"|(?<![A-Z])(KEYS?|AUTH|AUTHORIZATION|BEARER|DSN|JWT|PASS|PAT|WEBHOOK)(?![A-Z])|_PWD$"
)
_GIT_SETTING = re.compile(r"GIT_CONFIG_KEY_\d+")  # git will not start with one of these missing.
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s]+)@")

_UNATTENDED: dict[str, str | None] = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER"), "cat"),
    **dict.fromkeys(("FORCE_COLOR", "CLICOLOR_FORCE", "COLORTERM", "PY_COLORS")),
    "NO_COLOR": "1",
    "TERM": "dumb",
    "GIT_EDITOR": "true",
    "GIT_TERMINAL_PROMPT": "0",
}
# Each with its default place. None marks a cache that by default lies under XDG_CACHE_HOME.
_CACHES = {
    "XDG_CACHE_HOME": "~/.cache",
    "npm_config_cache": "~/.npm",
    "PIP_CACHE_DIR": None,
    "UV_CACHE_DIR": None,
    "GOCACHE": None,
}


def environment_for(settings: Settings, session_id: str, temporary: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if not _is_secret(name, value)}
    variables = {
        **inherited,
        **_UNATTENDED,
        **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), temporary),
        "TMPPREFIX": f"{temporary}/zsh",  # For its here-documents.
        **(_moved_caches(settings, temporary) if settings.landlock_version else {}),
        **settings.env,
    }
    passed = {
        name: value
        for name, value in variables.items()
        if value is not None and not any(_holds(value, key) for key in settings.keys)
    }
    return passed | {"CODEX_THREAD_ID": session_id}


def redactor_for(settings: Settings) -> Redactor:
    guessed = (*_secret_values(os.environ), *_secret_values(settings.env))
    long_enough = (secret for secret in guessed if len(os.fsencode(secret)) >= MIN_GUESSED_LENGTH)
    return Redactor([*long_enough, *settings.keys], mask="[REDACTED]")


def _is_secret(name: str, value: str) -> bool:
    return _has_secret_name(name) or bool(_URL_PASSWORD.search(value))


def _has_secret_name(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).upper()
    return bool(_SECRET_NAME.search(words)) and not _GIT_SETTING.fullmatch(name)


def _secret_values(variables: Mapping[str, str | None]) -> Iterator[str]:
    for name, value in variables.items():
        # Where a key is kept is no secret, and masking a folder would garble every path below it.
        if value and _has_secret_name(name) and not (value[0] == "/" and os.access(value, os.F_OK)):
            yield value.strip()
        for password in _URL_PASSWORD.findall(value or ""):
            yield from (password, unquote(password))


def _holds(value: str, key: str) -> bool:
    return key in value if len(key) >= MIN_GUESSED_LENGTH else key == value.strip()


def _moved_caches(settings: Settings, temporary: str) -> dict[str, str]:
    """A cache that cannot be written makes its tool warn, or fail."""
    return {
        name: f"{temporary}/.cache/{name.lower()}"
        for name, default in _CACHES.items()
        if (usual := os.environ.get(name) or default) and not settings.may_write(usual)
    }
