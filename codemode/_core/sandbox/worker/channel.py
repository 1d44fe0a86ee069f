"""The worker's end of its socket."""

import os
import select
from collections import deque

from codemode._core.sandbox.protocol import Answer, FromHost, HostMessage

_BATCH_BYTES = 4096
_READ_BYTES = 1 << 16


class Channel:
    def __init__(self, script: bytes = b"") -> None:
        """With a `script`, it reads those frames and discards what is written.

        A subclass would warm the interpreter's caches for the wrong class.
        """
        self._script = script
        self._decoder = FromHost()
        self._inbox: deque[HostMessage] = deque()
        self._outbox = bytearray()

    def post(self, frame: bytes) -> None:
        """Send a frame with the next batch."""
        self._outbox += frame
        if len(self._outbox) >= _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        while self._outbox:
            del self._outbox[: self._write(self._outbox)]

    def receive(self, timeout: float | None = None) -> HostMessage | None:
        """Give the next message, or `None` if `timeout` passes first."""
        while not self._inbox:
            if timeout is not None and not self.is_readable(timeout):
                return None
            self._inbox += self._decode_more()
        return self._inbox.popleft()

    def answer(self) -> bytes:
        """Wait for the reply to a question. Results that come first keep their turn."""
        self.flush()
        answer = None
        while answer is None:
            for message in self._decode_more():
                if isinstance(message, Answer):
                    answer = message.value
                else:
                    self._inbox.append(message)
        return answer

    def is_readable(self, timeout: float = 0) -> bool:
        return bool(select.select([0], [], [], timeout)[0])

    def _decode_more(self) -> list[HostMessage]:
        return self._decoder.feed(self._read())

    def _read(self) -> bytes:
        return self._script or os.read(0, _READ_BYTES) or os._exit(0)  # The host has hung up.

    def _write(self, data: bytearray) -> int:
        try:
            return len(data) if self._script else os.write(0, data)
        except OSError:
            os._exit(0)  # An exception would surface in the cell, which could catch it.
