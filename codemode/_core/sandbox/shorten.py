"""Shortens JSON by its structure: the first items of each part, and a count of the rest."""

import itertools
import json
import math
import re
from collections.abc import Callable
from typing import Any

MAX_LABEL = 200  # As in `console.log("Orders:", orders)`.
OPENING = re.compile(r"[\[{]")
_NOTICE = re.compile(r"…(\d{1,15}) more (?:items|keys|characters) truncated\Z")
_NOTICE_LENGTH = 50
_MANY = 100  # With more items than this, a few more or fewer do not matter.


Read = Callable[[str, int], tuple[Any, int]]
"""Like `raw_decode`: gives the value that starts at an offset, and its end."""

DECODER = json.JSONDecoder(parse_float=str.encode, parse_int=str.encode)
"""It gives numbers as bytes, so that they are kept as they were written."""

_encode = json.JSONEncoder(ensure_ascii=False).encode


class _TooLong(Exception):
    pass


def shorten_json(line: str, max_bytes: int, read: Read = DECODER.raw_decode) -> str | None:
    """Fit a line of JSON, perhaps labelled, in `max_bytes`. `None` for any other line.

    The result is still JSON, and shortening it again keeps the counts right.
    """
    for opening in itertools.islice(OPENING.finditer(line, 0, MAX_LABEL), 3):
        try:
            value, end = read(line, opening.start())
            if len(line) - end <= MAX_LABEL:
                before, after = line[: opening.start()], line[end:]
                fitted = _fit(value, max_bytes - len(_utf8(before + after)))
                return fitted and before + fitted + after
        except (ValueError, RecursionError):
            continue
    return None


def _fit(value: Any, room: int) -> str | None:
    """Find about the most items to keep of each array. No try costs much more than `room`."""
    best, fits, too_many, estimates = b"", 0, room, 2
    while too_many - fits > 1 + fits // 64 and not (fits > _MANY and len(best) > 0.97 * room):
        keep = math.isqrt(fits * too_many)
        if fits > _MANY and estimates:  # The size of a long array is in step with its items.
            keep, estimates = min(int(0.99 * fits * room / len(best)), too_many - 1), estimates - 1
        keep = max(keep, fits + 1)
        try:
            best, fits = _written(value, keep, room), keep
        except _TooLong:
            too_many = keep
    return best.decode(errors="surrogatepass") or None


def _written(value: Any, keep: int, room: int) -> bytes:
    if not value and isinstance(value, list | dict):
        text = b"[]" if isinstance(value, list) else b"{}"
    elif isinstance(value, list):
        gone = _already_cut(value[-1])
        length = len(value) - bool(gone)
        parts = _each_written(value[: min(keep, length)], keep, room)
        if gone := gone + length - len(parts):
            parts.append(_utf8(f'"{_notice(gone, "items")}"'))
        text = b"[%b]" % b",".join(parts)
    elif isinstance(value, dict):
        gone = _already_cut(value.get("…"))
        length = len(value) - bool(gone)
        # A record's fields say more than the next record.
        keys = list(itertools.islice(value, min(length, 12 * keep, room)))
        items = _each_written([value[key] for key in keys], keep, room)
        parts = [b"%b:%b" % (_utf8(_encode(k[:room])), v) for k, v in zip(keys, items, strict=True)]
        if gone := gone + length - len(parts):
            parts.append(_utf8(f'"…":"{_notice(gone, "keys")}"'))
        text = b"{%b}" % b",".join(parts)
    elif isinstance(value, str) and len(value) > (shown := 40 * keep) + _NOTICE_LENGTH:
        notice = _NOTICE.search(value, len(value) - _NOTICE_LENGTH)
        length = notice.start() + int(notice[1]) if notice else len(value)
        text = _utf8(_encode(value[:shown] + _notice(length - shown, "characters")))
    else:
        text = _utf8(_encode(value))
    if len(text) > room:
        raise _TooLong
    return text


def _each_written(items: list[Any], keep: int, room: int) -> list[bytes]:
    parts = []
    for item in items:
        parts.append(part := item if type(item) is bytes else _written(item, keep, room))
        if (room := room - len(part) - 1) < 0:
            raise _TooLong
    return parts


def _notice(count: int, what: str) -> str:
    return f"…{count} more {what} truncated"


def _already_cut(item: Any) -> int:
    notice = _NOTICE.match(item) if isinstance(item, str) else None
    return int(notice[1]) if notice else 0


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
