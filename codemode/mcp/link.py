"""One attempt to be connected: what its transport has learnt, and whether it is over."""

from collections.abc import Callable

import anyio

from codemode._core.util.text import inert

MAX_MESSAGE_BYTES = 64 << 20
_KEPT_BYTES = 64 << 10  # Far more than is shown, so that secrets are whole when they are redacted.
_SHOWN_LENGTH = 1500


class MessageTooLarge(Exception):
    def __str__(self) -> str:
        return f"over {MAX_MESSAGE_BYTES >> 20} MiB"


class Link:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self.lost = anyio.Event()
        self.http_error: str | None = None
        """The status of the latest HTTP request, if it was an error."""
        self._redact = redact
        self._reason = "it was closed"
        self._stderr = bytearray()

    def lose(self, reason: str) -> None:
        """End the link. The first reason is the cause, and later ones are its effects."""
        if not self.lost.is_set():
            self._reason = reason
            self.lost.set()

    def add_stderr(self, output: bytes) -> None:
        self._stderr += output
        del self._stderr[:-_KEPT_BYTES]

    def explain(self) -> str:
        reason = self._redact(self._reason[:_KEPT_BYTES])[:_SHOWN_LENGTH].rstrip(".")
        return f"{inert(reason)}."

    def stderr_tail(self) -> str:
        """Give the end of stderr, for the host alone: it may hold what any session sent."""
        tail = self._redact(self._stderr.decode(errors="replace")).strip()[-_SHOWN_LENGTH:]
        return f" Its stderr ends with:\n{inert(tail)}" if tail else ""
