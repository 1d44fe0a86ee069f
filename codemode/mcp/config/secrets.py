"""Picks the strings of an entry that must be redacted.

Redaction changes results too, so what is plainly no secret, such as a folder or `true`, is left.
"""

import base64
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from urllib.parse import unquote

_MIN_LENGTH = 4
_MIN_VARIABLE_LENGTH = 8
_SECRET_NAME = re.compile(
    r"(token|key|secret|pass(word|wd|phrase)?|credentials?|cookie|authorization|signature)(?![a-z])"
    r"|(?<![a-z])(auth|bearer|jwt|pat|pw|session|sig)(?![a-z])|[_-]pwd"
)
_SETTING_NAME = re.compile(r"[_-](dir|file|header|host|method|mode|path|port|timeout|type|url)$")
_PLAIN_VARIABLES = ("HOME", "HOSTNAME", "LANG", "LOGNAME", "PATH", "TZ", "USER", "USERNAME")
_PLAIN_WORDS = ("true", "false", "none", "null")
_RUN = re.compile(r"[\w-]{20,}")
_USER_INFO = re.compile(r"://([^/\s]*)@")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]++)"?\s*+[=:]\s*+["']?(?=([^"'&;\s]{1,4096}))""")
_AFTER_SCHEME = re.compile(r"""\b(?:bearer|basic|token) +([^\s"']+)""", re.IGNORECASE)


def find_secrets(
    *, named: Mapping[str, str], words: Iterable[str], variables: Mapping[str, str]
) -> tuple[str, ...]:
    """From `env` or the headers, the command line or the URL, and the variables that they used."""
    words = list(words)
    flags = [
        (flag, value)
        for flag, value in pairwise(part for word in words for part in word.split())
        if flag.startswith("-") and "=" not in flag and not value.startswith("-")
    ]
    pairs = [*named.items(), *variables.items(), *flags]
    found = [value for name, value in pairs if _is_secret_name(name)]
    found += [
        value
        for name, value in variables.items()
        if len(value) >= _MIN_VARIABLE_LENGTH and name not in _PLAIN_VARIABLES
    ]
    for text in (*named.values(), *words):
        found += _inside(text)
    return tuple(sorted({text.strip() for text in found if _may_be_secret(text.strip())}))


def _inside(text: str) -> Iterator[str]:
    if _is_path(text):
        return
    yield from _AFTER_SCHEME.findall(text)
    yield from filter(_looks_random, _RUN.findall(text))
    for name, value in _ASSIGNMENT.findall(text):
        if _is_secret_name(name) and value.lower() not in ("bearer", "basic", "token"):
            yield from (value, unquote(value))
    for user_info in _USER_INFO.findall(text):
        user, _, password = user_info.partition(":")
        if password == user:  # As in postgres:postgres, which is a common word in results.
            yield user_info
        elif password or _looks_random(user):
            yield from (password or user, unquote(password or user))
        yield base64.b64encode(unquote(f"{user}:{password}").encode(errors="replace")).decode()


def _is_secret_name(name: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return bool(_SECRET_NAME.search(name)) and not _SETTING_NAME.search(name)


def _looks_random(run: str) -> bool:
    """Letters and digits take turns in a key, and hardly ever in a name."""
    return len(re.findall(r"[A-Za-z]\d|\d[A-Za-z]", run)) >= 4


def _may_be_secret(text: str) -> bool:
    return len(text) >= _MIN_LENGTH and text.lower() not in _PLAIN_WORDS and not _is_path(text)


def _is_path(text: str) -> bool:
    return os.sep in text and os.path.exists(text)  # noqa: PTH110 (Path raises for long text)
