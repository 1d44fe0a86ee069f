"""Masks secrets in output, even where only a part of one is shown."""

from collections.abc import Iterable, Iterator

MASK = b"[REDACTED]"
_SHORTEST_HELD = 4  # Holding less would delay the last letters of ordinary prompts.


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        plain = {secret.encode(errors="surrogateescape") for secret in secrets}
        # A terminal writes CRLF for each LF.
        self._secrets = plain | {secret.replace(b"\n", b"\r\n") for secret in plain}
        self.reach = max(map(len, self._secrets), default=1) - 1
        """How many bytes beyond a cut may belong to a secret that it splits."""

    def mask(self, data: bytes, start: int, stop: int) -> bytes:
        """Give `data[start:stop]`. The rest is read only to recognise secrets across the edges."""
        pieces: list[bytes] = []
        at = start
        for begin, end in sorted(self._places(data)):
            if end > at and begin < stop:
                if begin >= at or not pieces:
                    pieces += [data[at:begin], MASK]
                at = end
        return b"".join([*pieces, data[at:stop]])

    def unfinished(self, data: bytes) -> int:
        """How many bytes at the end may be the start of a secret."""
        longest = 0
        for secret in self._secrets:
            ending = data[-len(secret) + 1 :]
            for at in _occurrences(secret[:_SHORTEST_HELD], ending):
                if secret.startswith(ending[at:]):
                    longest = max(longest, len(ending) - at)
                    break
        return longest

    def _places(self, data: bytes) -> Iterator[tuple[int, int]]:
        for secret in self._secrets:
            for at in _occurrences(secret, data, step=len(secret)):
                yield at, at + len(secret)


def _occurrences(needle: bytes, data: bytes, step: int = 1) -> Iterator[int]:
    at = data.find(needle)
    while at >= 0:
        yield at
        at = data.find(needle, at + step)
