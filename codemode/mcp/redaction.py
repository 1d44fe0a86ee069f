"""Keeps the servers' secrets out of what the model and the logs are told."""

import json
import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

from codemode.mcp.servers import Server, StdioServer

_MASK = "[redacted]"
_MIN_LENGTH = 4  # Masking anything shorter would garble ordinary results.
_MIN_GUESSED_LENGTH = 8
_CREDENTIAL = re.compile(
    r"(token|secret|password|passwd|key|authorization|cookie)$", flags=re.IGNORECASE
)
_SDK_LOGGERS = {"mcp", "client", "httpx2", "httpcore2"}


class Redactor(logging.Filter):
    """One for all of a provider's servers, since one server may read another's config."""

    def __init__(self, servers: Iterable[Server]) -> None:
        super().__init__()
        spellings = {
            spelling
            for server in servers
            for secret in (*server.secrets, *_credentials(server))
            if len(secret) >= _MIN_LENGTH
            for spelling in (secret, json.dumps(secret)[1:-1], quote(secret.encode(), safe=""))
        }
        # Longest first, since one may contain another.
        self._secrets = sorted(spellings, key=lambda secret: (-len(secret), secret))
        self._loggers: list[logging.Logger] = []

    def text(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, _MASK)
        return text

    def data(self, value: Any) -> Any:
        if not self._secrets:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def guard_logs(self) -> None:
        """The SDK and its HTTP client log URLs and whole messages."""
        names = [*logging.root.manager.loggerDict] if self._secrets else []
        self._loggers = [logging.getLogger(n) for n in names if n.split(".")[0] in _SDK_LOGGERS]
        for logger in self._loggers:
            logger.addFilter(self)

    def release_logs(self) -> None:
        while self._loggers:
            self._loggers.pop().removeFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self.text(record.getMessage()), ()
        if record.exc_info:
            trace = "".join(traceback.format_exception(*record.exc_info))
            record.exc_info, record.exc_text = None, self.text(trace)
        return True


def _credentials(server: Server) -> Iterator[str]:
    """Values that their names give away as secrets."""
    if isinstance(server, StdioServer):
        named = [*server.env.items()]
    else:
        named = [*server.headers.items()]
        try:
            url = urlsplit(server.url)
            named += [*parse_qsl(url.query), ("password", url.password or "")]
        except ValueError:  # Connecting fails too, and says why.
            yield server.url
    for name, value in named:
        if _CREDENTIAL.search(name):
            bare = re.sub(r"(?i)^(bearer|basic|token) ", "", value).strip()
            if len(bare) >= _MIN_GUESSED_LENGTH:
                yield bare
