"""Masks secrets in text, however it escapes them, and even where only a part of one is shown."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any

from codemode._util.steps import step, stepwise

MIN_SECRET_LENGTH = 4  # Masking anything shorter would garble ordinary text.
MIN_GUESSED_LENGTH = 8
"""For a value that only its name marks as a secret."""

_PLAIN_RUN = re.compile(r"[A-Za-z\d]+", re.ASCII)  # No escaping changes these.


class Redactor:
    """Text may also be bytes that were decoded as Latin-1, which keeps their offsets."""

    def __init__(self, secrets: Iterable[str], mask: str = "[redacted]") -> None:
        self._secrets = [_Secret(each) for each in set(secrets) if len(each) >= MIN_SECRET_LENGTH]
        self._mask = mask
        self.reach = max((secret.max_length for secret in self._secrets), default=1) - 1
        """How many characters beyond a cut may belong to a secret that it splits."""

    def __bool__(self) -> bool:
        return bool(self._secrets)

    def text(self, text: str, start: int = 0, stop: int | None = None) -> str:
        """Give `text[start:stop]`. The rest is read only to recognise secrets across the edges."""
        # Looking for a part that no escaping changes is far quicker than the pattern.
        likely = [secret for secret in self._secrets if secret.plain_run in text]
        if not likely:
            return text[start:stop]
        spans = [span for secret in likely for span in secret.spans(text)]
        pieces: list[str] = []
        at = start
        for begin, end in stepwise(sorted(spans)):
            if end > at and (stop is None or begin < stop):
                if begin >= at or not pieces:  # Secrets that overlap share a mask.
                    pieces += text[at:begin], self._mask
                at = end
        return "".join([*pieces, text[at:stop]])

    def data(self, value: Any) -> Any:
        """Redact the strings and keys of JSON data."""
        if not self._secrets:
            return value
        if isinstance(value, dict):
            return {self.text(key): self.data(item) for key, item in stepwise(value.items())}
        if isinstance(value, list):
            return [self.data(item) for item in stepwise(value)]
        return self.text(value) if isinstance(value, str) else value

    def unfinished(self, text: str) -> int:
        """How many characters at the end of a stream may be the start of a secret."""
        return max((secret.unfinished(text) for secret in self._secrets), default=0)


class _Secret:
    def __init__(self, secret: str) -> None:
        spellings = list(map(_spellings, secret))
        self.max_length = sum(len(each[0]) for each in spellings)
        self._pattern = "".join(f"(?:{'|'.join(map(re.escape, each))})" for each in spellings)
        self.plain_run = max(_PLAIN_RUN.findall(secret), key=len, default="")
        as_bytes = _utf8(secret).decode("latin-1")
        self._streamed = {as_bytes, as_bytes.replace("\n", "\r\n")}

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        for match in re.finditer(self._pattern, text):
            step()
            yield match.span()

    def unfinished(self, text: str) -> int:
        longest = 0
        for secret in self._streamed:
            # Holding back a shorter start would delay the last letters of ordinary prompts.
            opening, ending = secret[:MIN_SECRET_LENGTH], text[-len(secret) + 1 :]
            at = ending.find(opening)
            while at >= 0 and not secret.startswith(ending[at:]):
                at = ending.find(opening, at + 1)
            longest = max(longest, len(ending) - at if at >= 0 else 0)
        return longest


@lru_cache(256)
def _spellings(character: str) -> list[str]:
    """As JSON, URLs, HTML, shells and terminals write it, longest first.

    Encoders differ in which characters they escape, so each is matched on its own.
    """
    if _PLAIN_RUN.match(character):
        return [character]
    units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    found = {character, "\\" + character, json.dumps(character)[1:-1], html.escape(character)}
    found.add(_utf8(character).decode("latin-1"))
    found.add({" ": "+", "\n": "\r\n"}.get(character, character))
    for case in (str.lower, str.upper):
        found.add("".join(f"\\u{case(unit)}" for unit in units))
        found.add(case("%" + _utf8(character).hex("%")))
    return sorted(found, key=lambda spelling: (-len(spelling), spelling))


def _utf8(text: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")  # As `os.environ` decoded it.
    except UnicodeEncodeError:
        return text.encode(errors="surrogatepass")
