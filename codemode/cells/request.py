"""Reads what the model sent to `exec`, before a worker is spent on it."""

import json
import math
import re
from dataclasses import dataclass

from codemode.cells.result import CellError
from codemode.limits import Limits

_PRAGMA = re.compile(r"\s*//[ \t]*@exec\b:?(.*)")
_PRAGMA_FIELDS = ("yield_time_ms", "max_output_tokens")
_PRAGMA_EXAMPLE = '// @exec: {"yield_time_ms": 10000, "max_output_tokens": 1000}'
_MAX_SETTING = 2**53


class Refused(Exception):
    def __init__(self, error: CellError) -> None:
        self.error = error


@dataclass(frozen=True, slots=True)
class Request:
    source: str
    yield_seconds: float | None
    max_output_tokens: int


def read_request(source: object, limits: Limits) -> Request:
    if not isinstance(source, str):
        message = f"A cell is a string of JavaScript, not {type(source).__name__}."
        raise Refused(CellError("syntax", message))
    if (size := len(source.encode(errors="replace"))) > limits.max_source_bytes:
        message = (
            f"The cell has {size:,} bytes, over max_source_bytes ({limits.max_source_bytes:,}). "
            "Split it, and pass data between the cells with store() and load()."
        )
        raise Refused(CellError("limit", message))
    source = source.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    pragma = _PRAGMA.match(source)
    settings = _settings(pragma[1], source.count("\n", 0, pragma.end()) + 1) if pragma else {}
    if not source[pragma.end() if pragma else 0 :].strip():
        raise Refused(
            CellError("syntax", "The cell is empty. Send JavaScript, such as: text(1 + 1)")
        )

    # A pragma can only lower what the host has set.
    yield_seconds = limits.yield_seconds
    if yield_seconds is not None and "yield_time_ms" in settings:
        yield_seconds = min(yield_seconds, settings["yield_time_ms"] / 1000)
    tokens = min(limits.max_output_tokens, settings.get("max_output_tokens", _MAX_SETTING))
    return Request(source, yield_seconds, int(tokens))


def read_amount(name: str, given: object) -> float:
    """Read an argument of `wait`, which comes from a model too."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        amount = min(max(given, 0), _MAX_SETTING)
        if not math.isnan(amount):
            return amount
    message = f"{name} must be a number, not {given!r:.40}. The cell was left as it is."
    raise Refused(CellError("script", message))


def _settings(text: str, line: int) -> dict[str, float]:
    def refuse(fault: str) -> Refused:
        message = f"The @exec pragma {fault}. Leave it out, or write: {_PRAGMA_EXAMPLE}"
        return Refused(CellError("syntax", message, line))

    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        raise refuse("is not valid JSON on a line of its own") from None
    if not isinstance(settings, dict):
        raise refuse("is not a JSON object")
    for name, value in settings.items():
        if name not in _PRAGMA_FIELDS:
            raise refuse(f"has an unknown field, {name[:40]!r}")
        if value is not None and not (type(value) in (int, float) and 0 <= value <= _MAX_SETTING):
            raise refuse(f"needs a number that is not negative for {name}")
    return {name: value for name, value in settings.items() if value is not None}
