"""The worker's end of its socket."""

import os
import select
import sys
import time
from collections import deque

from codemode._core.sandbox.protocol import Answer, FromHost, HostMessage
from codemode._core.sandbox.worker import confinement

_BATCH_BYTES = 4096
_READ_BYTES = 1 << 16
_POLL_SECONDS, _MAX_POLLED_SECONDS = 400e-6, 1.0  # The hard limit on CPU has two seconds to spare.
_REPAID_AT_SECONDS = 0.005
_MAX_MISSES, _LOST_CORE_SECONDS = 10, 1e-3
_CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()


class Channel:
    def __init__(self, script: bytes = b"") -> None:
        """With a `script`, it reads those frames and discards what is written.

        A subclass would warm the interpreter's caches for the wrong class.
        """
        self._script = script
        self._decoder = FromHost()
        self.inbox: deque[HostMessage] = deque()
        self._outbox = bytearray()
        self._skips, self._misses = 2.0, 0.0  # A spare worker sleeps until its cell comes.
        self.polled_seconds = self._repaid_seconds = 0.0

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
        while not self.inbox:
            if timeout is None and _CORES != 1:
                self._poll()
            elif timeout is not None and not self.is_readable(timeout):
                return None
            self.inbox += self._decode_more()
        return self.inbox.popleft()

    def answer(self) -> bytes:
        """Wait for the reply to a question. Results that come first keep their turn."""
        self.flush()
        answer = None
        while answer is None:
            for message in self._decode_more():
                if isinstance(message, Answer):
                    answer = message.value
                else:
                    self.inbox.append(message)
        return answer

    def is_readable(self, timeout: float = 0) -> bool:
        return bool(select.select([0], [], [], timeout)[0])

    def _poll(self) -> None:
        """Wait awake for a moment, since to wake a process takes longer than a quick tool does.

        That is no part of the cell's time. Each miss doubles the waits that go without it, and
        many hits make up for one: on a busy core, a process that sleeps is woken sooner.
        """
        self._skips -= 1
        if self._skips > 0 or self._script or self.polled_seconds > _MAX_POLLED_SECONDS:
            return
        end, spent = time.perf_counter() + _POLL_SECONDS, time.thread_time()
        while not self.is_readable() and time.perf_counter() < end:
            os.sched_yield()  # The host may have woken a handler's thread on this core.
        if (late := time.perf_counter() - end) < 0:
            self._skips, self._misses = 0, max(self._misses - 1 / 16, 0)
        else:
            has_lost_core = late > _LOST_CORE_SECONDS
            self._misses = _MAX_MISSES if has_lost_core else min(self._misses + 1, _MAX_MISSES)
            self._skips = 2**self._misses
        self.polled_seconds += time.thread_time() - spent
        if (owed := self.polled_seconds - self._repaid_seconds) > _REPAID_AT_SECONDS:
            self._repaid_seconds = self.polled_seconds
            confinement.extend_cpu_timer(owed)

    def _decode_more(self) -> list[HostMessage]:
        return self._decoder.feed(self._read())

    def _read(self) -> bytes:
        return self._script or os.read(0, _READ_BYTES) or os._exit(0)  # The host has hung up.

    def _write(self, data: bytearray) -> int:
        try:
            return len(data) if self._script else os.write(0, data)
        except OSError:
            os._exit(0)  # An exception would surface in the cell, which could catch it.
