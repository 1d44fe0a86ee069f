"""A command's unread output: whole up to a limit, and past that its start and its end."""

import codecs
from typing import NamedTuple

from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.util.redaction import Redactor

_SLACK = 4096  # Masks may be shorter than their secrets.


class Excerpt(NamedTuple):
    text: str
    original_tokens: int | None
    """The size of the whole, if `text` is less than that."""
    is_utf8: bool


class Capture:
    """Secrets are masked as output is taken, so that what is dropped costs nothing to search."""

    def __init__(self, redactor: Redactor, max_bytes: int) -> None:
        self._half = -(-max_bytes // 2)
        self._redactor = redactor
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._is_utf8 = True
        self._taken = b""  # The last bytes before `_head`, in which a secret may have begun.
        self._head, self._tail = bytearray(), bytearray()
        self._dropped = 0

    @property
    def size(self) -> int:
        """The bytes that it holds, which stop growing at the limit."""
        return len(self._head) + len(self._tail)

    def add(self, data: bytes) -> None:
        room = max(0, self._half - len(self._head))
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._half) > 0:
            del self._tail[:excess]
            self._dropped += excess

    def take(self, budget: int, *, is_last: bool) -> Excerpt:
        """Take the output. Half of a character or secret is left for the next time, if any."""
        self._is_utf8 = True
        self._keep_ends(budget + 2 * self._redactor.reach + _SLACK)
        redactor, reach, dropped = self._redactor, self._redactor.reach, self._dropped
        data, start, before_gap = self._taken + self._head, len(self._taken), b""
        if dropped:
            before_gap = self._decode(self._mask(data, start, len(data) - reach), False)
            self._decoder.reset()
            data, start, dropped = b"", reach, dropped + 2 * reach
        data += self._tail
        stop = (
            len(data)
            if is_last
            else max(start, len(data) - redactor.unfinished(data.decode("latin-1")))
        )
        rest = self._decode(self._mask(data, start, stop), is_last)

        self._taken = data[max(0, stop - reach) : stop]
        self._head, self._tail, self._dropped = bytearray(data[stop:]), bytearray(), 0

        size = len(before_gap) + dropped + len(rest)
        if not dropped and size <= budget:
            return Excerpt(rest.decode(), None, self._is_utf8)
        tokens = -(-size // BYTES_PER_TOKEN)
        return Excerpt(_shortened(before_gap or rest, rest, budget, tokens), tokens, self._is_utf8)

    def _keep_ends(self, size: int) -> None:
        """Drop what cannot be shown before it is searched and decoded."""
        if (excess := self.size - 2 * size) > 0:
            whole = self._head + self._tail
            self._head, self._tail = whole[:size], whole[-size:]
            self._dropped += excess

    def _mask(self, data: bytes, start: int, stop: int) -> bytes:
        return self._redactor.text(data.decode("latin-1"), start, stop).encode("latin-1")

    def _decode(self, data: bytes, is_last: bool) -> bytes:
        """Make the bytes valid UTF-8, which may be three times as long as binary data was."""
        text = self._decoder.decode(data, is_last)
        try:
            return text.encode()
        except UnicodeEncodeError:
            self._is_utf8 = False
            return text.encode(errors="surrogateescape").decode(errors="replace").encode()


def _shortened(head: bytes, tail: bytes, budget: int, tokens: int) -> str:
    notice = f"\n…truncated from {tokens} tokens…\n"
    if (room := budget - len(notice.encode())) < 0:
        return head[:budget].decode(errors="ignore")
    first, last = head[: room - room // 2], tail[max(0, len(tail) - room // 2) :]
    return first.decode(errors="ignore") + notice + last.decode(errors="ignore")
