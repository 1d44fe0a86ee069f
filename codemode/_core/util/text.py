"""Text from cells and tools: made safe for a terminal, or cut to a length."""

import json
import os
import re

# Control characters but tab and line ends, those that reorder text, and lone surrogates.
_ACTIVE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)"
)

MASKS = "[redacted]", "[REDACTED]"
"""What stands in a result for a secret."""


def inert(text: str) -> str:
    return _ACTIVE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def json_start(value: object, length: int) -> str:
    """Compact JSON, of which no more is made than is shown."""
    text = ""
    try:
        for piece in json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).iterencode(value):
            if len(text := text + piece[: length + 1]) > length:
                break
    except (TypeError, ValueError, RecursionError):
        text += "…"
    return shorten(text, length)


def without_middle(text: str, length: int) -> str:
    """Keep both ends of a text that is longer than `length`."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[-length // 2 :]}"


def first_sentence(prose: str) -> str:
    """On one line. It ends with its paragraph, or after 1,000 characters, at the latest."""
    sentence = re.split(r"(?<=[.!?])\s|\n\s*\n|。", prose.strip()[:1000], maxsplit=1)[0]
    return " ".join(sentence.split())


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def size_of(text: str) -> int:
    """Count its bytes in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="replace"))
