"""Reads and weighs JSON text in pieces, since a parser holds the GIL until it is done.

The text is cut at commas. Each piece is given the brackets that it lacks, parsed alone, and joined
to the containers that the last piece left open.
"""

import json
import os
from collections.abc import Callable, Iterator
from typing import Any

from codemode._core.util.steps import step

PIECE_BYTES = 1 << 16
USUAL_GROWTH = 10
"""How many times its JSON a list of records takes as Python objects."""

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_CLOSERS = bytes.maketrans(b"[{", b"]}")
_CONTINUED = os.urandom(8).hex()  # The key of a field that began in an earlier piece.
_OPENERS = {ord("["): b"[", ord("{"): b"{%b:" % json.dumps(_CONTINUED).encode()}
_WEIGHTS = {b"{": 64, b"[": 64, b",": 16, b":": 48, b'"': 32}
_NOT_WEIGHED = bytes(set(range(256)) - set(b"".join(_WEIGHTS)))
_TINY_BYTES = 256


def footprint(text: bytes) -> int:
    """About how many bytes of Python objects the text becomes."""
    if len(text) <= _TINY_BYTES:
        return USUAL_GROWTH * len(text)
    # One wide character makes all the others of its string as wide.
    width = 1 if text.isascii() else 4 if any(lead in text for lead in range(0xF0, 0xF5)) else 2
    # Counting the marks in strings too is much quicker, and does for text that has few.
    if len(text) <= 16 * PIECE_BYTES and (rough := _weight(text)) <= 2 * len(text):
        return width * len(text) + rough
    return width * len(text) + sum(_weight(outline) for _, outline in _pieces(text))


def _weight(text: bytes) -> int:
    marks = text.translate(None, _NOT_WEIGHED)
    return sum(weight * marks.count(mark) for mark, weight in _WEIGHTS.items())


def read_in_pieces(text: bytes, parse: Callable[[bytes], Any], max_depth: int) -> Any:
    """What `parse(text)` gives. Raises `ValueError` for what is no JSON."""
    whole: list[Any] = []
    containers: list[Any] = [whole]  # Those that are open, outermost first.
    opened = b"["
    for piece, outline in _pieces(b"%b]" % text):
        if not opened:
            raise ValueError("text follows the value")
        start = b"".join(map(_OPENERS.__getitem__, opened[:-1])) + opened[-1:]
        opened = _unclosed(opened + outline.translate(None, _NOT_BRACKETS), max_depth)
        part = parse(start + piece + opened.translate(_CLOSERS)[::-1])
        for container in containers[:-1]:
            inner = part.pop(0 if isinstance(part, list) else _CONTINUED)
            _join(container, part)
            part = inner
        _join(containers[-1], part)
        containers = [whole]
        for bracket in opened[1:]:
            last = containers[-1]
            containers.append(next(reversed(last if isinstance(last, list) else last.values())))
            if type(containers[-1]) is not (list if bracket == ord("[") else dict):
                raise ValueError("a key is repeated")
    if opened or len(whole) != 1:
        raise ValueError("it is not one whole value")
    return whole[0]


def _join(container: Any, more: Any) -> None:
    (container.extend if isinstance(container, list) else container.update)(more)


def _unclosed(brackets: bytes, max_depth: int) -> bytes:
    for _ in range(max_depth + 2):
        if (fewer := brackets.replace(b"[]", b"").replace(b"{}", b"")) == brackets:
            break
        brackets = fewer
    if len(brackets) > max_depth + 1 or brackets.strip(b"[{"):
        raise ValueError("its brackets do not match, or are nested too deeply")
    return brackets


def _pieces(text: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each piece, and its outline, in which a lone quote stands for each string."""
    # With escapes blanked out, a comma is in a string if the quotes before it are odd.
    blanked = text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text
    start = 0
    while start < len(text):
        step()
        counted, end = start, blanked.find(b",", start + PIECE_BYTES)
        while end >= 0 and blanked.count(b'"', counted, end) % 2:
            counted = blanked.find(b'"', end) + 1
            end = blanked.find(b",", counted) if counted else -1
        end = len(text) if end < 0 else end
        yield text[start:end], b'"'.join(blanked[start:end].split(b'"')[::2])
        start = end + 1
