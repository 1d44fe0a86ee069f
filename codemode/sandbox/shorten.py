"""Shortens JSON by its structure: the first items of each part, and a count of the rest."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

_MAX_LABEL = 200  # As in `console.log("Orders:", orders)`.
_OPENING = re.compile(r"[\[{]")
_NOTICE = re.compile(r"…(\d{1,15}) more (?:items|keys|characters) truncated\Z")
_NOTICE_LENGTH = 50


class _Literal(str):
    """A number, kept as it was written."""


_decode = json.JSONDecoder(parse_float=_Literal, parse_int=_Literal).raw_decode
_encode = json.JSONEncoder(ensure_ascii=False).encode


def shorten_json(line: str, max_bytes: int) -> str | None:
    """Fit a line of JSON, perhaps labelled, in `max_bytes`. `None` for any other line.

    The result is still JSON, and shortening it again keeps the counts right.
    """
    for opening in itertools.islice(_OPENING.finditer(line, 0, _MAX_LABEL), 3):
        try:
            value, end = _decode(line, opening.start())
            if len(line) - end <= _MAX_LABEL:
                before, after = line[: opening.start()], line[end:]
                fitted = _fit(value, max_bytes - _size(before + after))
                return fitted and before + fitted + after
        except (ValueError, RecursionError):
            continue
    return None


def _fit(value: Any, room: int) -> str | None:
    """Find the most items to keep of each array. No try costs more than `room`."""
    best, fits, too_many = None, 0, room
    while too_many - fits > 1:
        keep = (fits + too_many) // 2
        pieces, size = [], 0
        for piece in _pieces(value, keep):
            pieces.append(piece)
            if (size := size + _size(piece)) > room:
                too_many = keep
                break
        else:
            best, fits = "".join(pieces), keep
    return best


def _pieces(value: Any, keep: int) -> Iterator[str]:
    if isinstance(value, list):
        gone = _already_cut(value[-1]) if value else 0
        length = len(value) - bool(gone)
        yield "["
        for at in range(min(keep, length)):
            yield "," if at else ""
            yield from _pieces(value[at], keep)
        gone += max(0, length - keep)
        yield f'{"," if length else ""}"{_notice(gone, "items")}"]' if gone else "]"
    elif isinstance(value, dict):
        gone = _already_cut(value.get("…"))
        length = len(value) - bool(gone)
        shown = min(length, 12 * keep)  # A record's fields say more than the next record.
        yield "{"
        for at, (key, item) in enumerate(itertools.islice(value.items(), shown)):
            yield f"{',' if at else ''}{_encode(key)}:"
            yield from _pieces(item, keep)
        gone += length - shown
        yield f'{"," if shown else ""}"…":"{_notice(gone, "keys")}"}}' if gone else "}"
    elif isinstance(value, _Literal):
        yield value
    elif isinstance(value, str) and len(value) > (shown := 40 * keep) + _NOTICE_LENGTH:
        notice = _NOTICE.search(value, len(value) - _NOTICE_LENGTH)
        length = notice.start() + int(notice[1]) if notice else len(value)
        yield _encode(value[:shown] + _notice(length - shown, "characters"))
    else:
        yield _encode(value)


def _notice(count: int, what: str) -> str:
    return f"…{count} more {what} truncated"


def _already_cut(item: Any) -> int:
    notice = _NOTICE.match(item) if isinstance(item, str) else None
    return int(notice[1]) if notice else 0


def _size(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))
