"""A command's variables, and the secrets that are kept out of them and out of its output."""

import os
import re
import sys
from collections.abc import Mapping
from functools import lru_cache

from codemode._core.util.redaction import MIN_GUESSED_LENGTH, Redactor, is_secret_name, secrets_in
from codemode.workspace.shell.settings import Settings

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
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


class Environment:
    """One for a workspace. The host's variables are read anew for each command."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.profile: Mapping[str, str] | None = None
        """What the login profile exports, once that has been read."""
        self._redactors: dict[frozenset[str], Redactor] = {}
        self._secrets_in = lru_cache(4096)(secrets_in)  # It would be half of a command's time.

    def variables(self, temporary: str, *, login: bool) -> dict[str, str]:
        settings, profile = self._settings, (login and self.profile) or {}
        variables = {
            **self._without_secrets({**os.environ, **profile}),
            "PATH": os.environ.get("PATH"),
            **_UNATTENDED,
            **dict.fromkeys(("TMPDIR", "TMP", "TEMP"), temporary),
            "TMPPREFIX": f"{temporary}/zsh",  # For its here-documents.
            **(_moved_caches(settings, temporary) if settings.landlock_version else {}),
            **settings.env,
        }
        if "PATH" in profile:  # It comes second, or an active virtual environment would be lost.
            folders = f"{variables['PATH'] or ''}:{profile['PATH']}".split(":")
            variables["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
        return {
            name: value
            for name, value in variables.items()
            if value is not None and not any(_holds(value, key) for key in settings.keys)
        }

    def withheld_from_profile(self, passed: Mapping[str, str]) -> list[str]:
        return [name for name in self.profile or () if name not in passed and _NAME.fullmatch(name)]

    def redactor(self) -> Redactor:
        if (secrets := self._secrets()) not in self._redactors:
            self._redactors[secrets] = Redactor(secrets, "[REDACTED]", spare_words=True)
        return self._redactors[secrets]

    def used_mask(self) -> str:
        return max((each.used_mask() for each in list(self._redactors.values())), default="")

    def _secrets(self) -> frozenset[str]:
        named = [*os.environ.items(), *self._settings.env.items(), *(self.profile or {}).items()]
        named += [("", argument) for argument in sys.argv]  # `ps` may show them.
        guessed = {
            secret for name, value in named for secret in self._secrets_in(name, value or "")
        }
        long_enough = (each for each in guessed if len(os.fsencode(each)) >= MIN_GUESSED_LENGTH)
        return frozenset([*long_enough, *self._settings.keys])

    def _without_secrets(self, variables: Mapping[str, str]) -> dict[str, str]:
        known = Redactor(self._secrets(), spare_words=True)
        return {
            name: value
            for name, value in variables.items()
            if not (is_secret_name(name) or self._secrets_in(name, value))
            and known.text(value) == value
        }


def _holds(value: str, key: str) -> bool:
    return key in value if len(key) >= MIN_GUESSED_LENGTH else key == value.strip()


def _moved_caches(settings: Settings, temporary: str) -> dict[str, str]:
    """Move the caches that cannot be written, which would make their tools warn or fail."""
    return {
        name: f"{temporary}/.cache/{name.lower()}"
        for name, default in _CACHES.items()
        if (usual := os.environ.get(name) or default) and not settings.may_write(usual)
    }
