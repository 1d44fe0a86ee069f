"""Reads JSON from a server, in bounded memory and without holding the event loop for long."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from functools import partial
from typing import Any

from codemode._core.util.steps import offload, step

MAX_VALUES = 4_000_000  # Twice what 16 MiB of ordinary records hold.
SMALL_BYTES = 1 << 16
"""So much takes a few milliseconds to parse, at most."""


class TooManyValues(Exception):
    def __str__(self) -> str:
        return f"over {MAX_VALUES:,} JSON values"


class ValueCounter:
    """Counts the commas and opening brackets outside strings, in a text that comes in pieces."""

    def __init__(self) -> None:
        self._count = 0
        self._is_in_string = False
        self._open_escape = b""

    def feed(self, piece: bytes | bytearray) -> None:
        bare = (self._open_escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if bare.endswith(b"\\") else b""
        parts = bare.split(b'"')
        outside = b"".join(parts[self._is_in_string :: 2])
        self._is_in_string ^= len(parts) % 2 == 0
        self._count += sum(map(outside.count, (b",", b"[", b"{")))
        if self._count > MAX_VALUES:
            raise TooManyValues


async def parse_json(data: bytes | bytearray, **options: Any) -> Any:
    """Raises `TooManyValues`, or `ValueError` if it is no JSON. Invalid UTF-8 becomes U+FFFD."""
    parse = partial(_parse, data, **options)
    return await offload(parse, len(data))


def exact_number(text: str) -> float | int | str:
    """Read a number with a point or an exponent. If no float holds it, it stays as its digits."""
    number = float(text)
    if len(text) <= 15 and "e" not in text.lower():
        return number
    with suppress(ArithmeticError):
        # Some servers print every float with 17 digits, and so 0.1 as 0.10000000000000001.
        if (exact := Decimal(text)) in (Decimal(repr(number)), Decimal(f"{number:.17g}")):
            return number
        if re.fullmatch(r"-?\d+\.0+", text):
            return int(exact)
    return text


def _parse(data: bytes | bytearray, **options: Any) -> Any:
    if len(data) > MAX_VALUES:
        counter = ValueCounter()
        for start in range(0, len(data), SMALL_BYTES):
            counter.feed(data[start : start + SMALL_BYTES])
            step()
    try:
        return json.loads(data.decode("utf-8-sig", "replace"), object_hook=_after_a_step, **options)
    except RecursionError:
        raise ValueError("The JSON is nested too deeply.") from None


def _after_a_step(value: Any) -> Any:
    step()
    return value
