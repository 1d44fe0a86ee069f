"""Finds the servers' secrets, and keeps them out of the SDK's logs.

Redaction changes results too, so what is plainly no secret, such as a folder or `true`, is left.
"""

import base64
import logging
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise
from urllib.parse import parse_qsl, unquote, urlsplit

from codemode._util.redaction import MIN_GUESSED_LENGTH, MIN_SECRET_LENGTH, Redactor
from codemode.mcp.servers import OAuth, Server, StdioServer, network_variables

_SDK_LOGGERS = {"mcp", "client", "httpx2", "httpcore2"}
_CREDENTIAL = re.compile(r"(?i)(token|secret|password|passwd|key|authorization|cookie)$")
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
        if len(value) >= MIN_GUESSED_LENGTH and name not in _PLAIN_VARIABLES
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
    return (
        len(text) >= MIN_SECRET_LENGTH and text.lower() not in _PLAIN_WORDS and not _is_path(text)
    )


def _is_path(text: str) -> bool:
    return os.sep in text and os.path.exists(text)  # noqa: PTH110 (Path raises for long text)


class LogRedaction(logging.Filter):
    """The SDK and its HTTP client log URLs and whole messages."""

    def __init__(self, redactor: Redactor) -> None:
        super().__init__()
        self._redactor = redactor
        self._loggers: list[logging.Logger] = []

    def install(self) -> None:
        names = [*logging.root.manager.loggerDict]
        self._loggers = [logging.getLogger(n) for n in names if n.split(".")[0] in _SDK_LOGGERS]
        for logger in self._loggers:
            logger.addFilter(self)

    def remove(self) -> None:
        while self._loggers:
            self._loggers.pop().removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        if not self._redactor:
            return True
        record.msg, record.args = self._redactor.text(record.getMessage()), ()
        if record.exc_info:
            trace = "".join(traceback.format_exception(*record.exc_info))
            record.exc_info, record.exc_text = None, self._redactor.text(trace)
        return True


def redactor_for(servers: Iterable[Server]) -> Redactor:
    """One for all of a provider's servers, since one server may read another's config."""
    secrets = (each for server in servers for each in (*server.secrets, *_credentials(server)))
    return Redactor(secrets, spare_words=True)


def _credentials(server: Server) -> Iterator[str]:
    """Values that their names give away as secrets."""
    if isinstance(server, StdioServer):
        named = [*server.env.items()]
        for name, value in network_variables(server).items():
            if name.upper().endswith("PROXY") and "@" in value:
                yield from _inside(value if "://" in value else f"http://{value}")
    else:
        named = [*server.headers.items()]
        if isinstance(server.auth, OAuth):
            named.append(("secret", server.auth.client_secret or ""))
        try:
            url = urlsplit(server.url)
            named += [*parse_qsl(url.query), ("password", url.password or "")]
        except ValueError:  # Connecting fails too, and says why.
            yield server.url
    for name, value in named:
        if _CREDENTIAL.search(name) and len(bare := _bare(value)) >= MIN_GUESSED_LENGTH:
            yield bare


def secrets_sent(*pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Those among a request's headers and query parameters, each with its name."""
    for name, value in chain(*pairs):
        is_secret = _is_secret_name(name) and not name.startswith("mcp-")
        if is_secret and len(bare := _bare(value)) >= MIN_GUESSED_LENGTH:
            yield name, bare


def _bare(value: str) -> str:
    return re.sub(r"(?i)^(bearer|basic|token) ", "", value).strip()
