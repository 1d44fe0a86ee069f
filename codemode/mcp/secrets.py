"""Finds the servers' secrets, and keeps them out of the SDK's logs.

Redaction changes results too, so what is plainly no secret, such as a folder or `true`, is left.
"""

import logging
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise

from codemode._core.util.redaction import (
    MIN_GUESSED_LENGTH,
    Redactor,
    is_setting_name,
    looks_random,
    secrets_in,
)
from codemode.mcp.servers import OAuth, Server, StdioServer, network_variables

_SDK_LOGGERS = {"mcp", "client", "httpx2", "httpcore2"}
_RUN = re.compile(r"(?<![\w@#-])(?<!sha256:)[\w-]{20,}")  # Not a commit or a digest.
_UUID = re.compile(r"[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}")


def find_secrets(
    *, named: Mapping[str, str], words: Iterable[str], variables: Mapping[str, str]
) -> tuple[str, ...]:
    """Find secrets in `env` or headers, the command line or URL, and the variables they used."""
    words = list(words)
    pairs = [*named.items()]
    for before, word in pairwise(["", *" ".join(words).split()]):
        is_flags = before.startswith("-") and "=" not in before and not word.startswith("-")
        flag, _, value = word.partition("=") if word.startswith("-") else ("", "", word)
        pairs.append((before if is_flags else flag, value))
    found = {key for name, value in pairs for key in _keys_in(name, value)}
    for name, value in *pairs, *variables.items(), *(("", word) for word in words):
        found |= secrets_in(name, value)
    return tuple(sorted(found))


def _keys_in(name: str, value: str) -> list[str]:
    """Find the runs that look random, less ids. A hosted server's URL often holds its key."""
    is_url = "://" in value
    if not is_url and (is_setting_name(name) or value.startswith(("/", "~", "."))):
        return []
    runs = filter(looks_random, _RUN.findall(re.sub(r"://[^/?]*", " ", value)))  # Not the host.
    return [run for run in runs if (is_url and not name) or not _UUID.fullmatch(run)]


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
    """Make one redactor for all the servers, since one server may read another's config."""
    secrets = (each for server in servers for each in (*server.secrets, *_credentials(server)))
    return Redactor(secrets, spare_words=True)


def _credentials(server: Server) -> Iterator[str]:
    """Find the values that their names or places give away as secrets."""
    if isinstance(server, StdioServer):
        named = [*server.env.items()]
        for value in network_variables(server).values():
            named.append(("", value if "://" in value else f"http://{value}"))
    else:
        named = [*server.headers.items(), ("", server.url)]
        if isinstance(server.auth, OAuth):
            named.append(("secret", server.auth.client_secret or ""))
    return (secret for _, secret in secrets_sent(named))


def secrets_sent(*pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Find the secrets among a request's headers and query parameters, each with its name."""
    for name, value in chain(*pairs):
        for secret in () if name.startswith("mcp-") else secrets_in(name, value):
            if len(secret) >= MIN_GUESSED_LENGTH or secret != value:
                yield name, secret
