"""A glimpse of a call's arguments or result, for a model or a person."""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from codemode._core.tools.values import well_formed

MAX_LENGTH = 100


def preview(plain: Any) -> str:
    """The start of a value's JSON, at a cost that does not grow with the value."""
    text = ""
    for piece in _json_pieces(plain):
        text += piece
        if len(text) > MAX_LENGTH:
            return text[:MAX_LENGTH] + "…"
    return text


def _json_pieces(plain: Any) -> Iterator[str]:
    if isinstance(plain, dict):
        yield "{"
        for at, (key, item) in enumerate(plain.items()):
            yield f"{',' if at else ''}{_leaf(key)}:"
            yield from _json_pieces(item)
        yield "}"
    elif isinstance(plain, list):
        yield "["
        for at, item in enumerate(plain):
            yield "," if at else ""
            yield from _json_pieces(item)
        yield "]"
    else:
        yield _leaf(plain)


def _leaf(leaf: Any) -> str:
    if isinstance(leaf, str):
        return json.dumps(well_formed(leaf[:MAX_LENGTH]), ensure_ascii=False)
    if isinstance(leaf, bytes):
        return f"<{len(leaf)} bytes>"
    if isinstance(leaf, float):
        return _number(leaf)
    if isinstance(leaf, int) and abs(leaf) >= 10**MAX_LENGTH:
        return f"<an integer of {leaf.bit_length()} bits>"
    # Middleware may have put anything in a record.
    return json.dumps(leaf) if isinstance(leaf, int | None) else f"<{type(leaf).__name__}>"


def _number(number: float) -> str:
    """As JavaScript writes it."""
    if not math.isfinite(number):
        return json.dumps(number)
    if 1e-6 <= abs(number) < 1e21:
        return f"{Decimal(repr(number)):f}".removesuffix(".0")
    return repr(number).replace("e-0", "e-") if number else "0"
