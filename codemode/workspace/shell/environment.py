"""The variables that a command gets, and the secrets that its output must not show."""

import os
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

from codemode.workspace.endpoint import MIN_SECRET_LENGTH
from codemode.workspace.shell.settings import Settings

_MIN_GUESSED_BYTES = 8  # Masking anything shorter would garble ordinary output.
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
# With where each is by default. None is for one that then follows XDG_CACHE_HOME.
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


def secrets_of(settings: Settings) -> set[str]:
    guessed = (*_secret_values(os.environ), *_secret_values(settings.env))
    return {secret for secret in guessed if len(os.fsencode(secret)) >= _MIN_GUESSED_BYTES} | {
        key for key in settings.keys if len(key) >= MIN_SECRET_LENGTH
    }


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
    return key in value if len(key) >= _MIN_GUESSED_BYTES else key == value.strip()


def _moved_caches(settings: Settings, temporary: str) -> dict[str, str]:
    """A cache that cannot be written makes its tool warn, or fail."""
    return {
        name: f"{temporary}/.cache/{name.lower()}"
        for name, default in _CACHES.items()
        if (usual := os.environ.get(name) or default) and not settings.may_write(usual)
    }
