"""Python functions behind guest/web. Each takes and gives small numbers or flat JSON text."""

import binascii
import codecs
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ada_url import URL  # Node's own URL parser.

from codemode._core.sandbox.worker import decimals

_URL_PARTS = (
    *("href", "protocol", "username", "password", "host", "hostname", "port"),
    *("pathname", "search", "hash", "origin"),
)
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789:,[\t\r\n", b"000000000      ")
_LONG = b"0" * 16
_DECODERS = {
    "utf-8": codecs.utf_8_decode,
    "utf-16le": codecs.utf_16_le_decode,
    "utf-16be": codecs.utf_16_be_decode,
}


def parse_url(request: str) -> str:
    """`[text, base]` gives the parts of the URL, or null if it is invalid."""
    try:
        return _parts_of(URL(*json.loads(request)))
    except ValueError:
        return "null"


def change_url(request: str) -> str:
    """`[href, part, value]` gives the new parts. A value that does not fit changes nothing."""
    href, part, value = json.loads(request)
    url = URL(href)
    with suppress(ValueError):
        setattr(url, part, value)
    return _parts_of(url)


def _parts_of(url: URL) -> str:
    return json.dumps({part: getattr(url, part) for part in _URL_PARTS})


def decode_text(request: str) -> str:
    """`[base64, encoding, fatal, final]` gives `[text, bytes used]`, or null for a fatal fault."""
    data, encoding, fatal, final = json.loads(request)
    errors = "strict" if fatal else "replace"
    try:
        decoded = _DECODERS[encoding](binascii.a2b_base64(data), errors, final)
    except UnicodeDecodeError:
        return "null"
    return json.dumps(decoded, ensure_ascii=False)


def has_long_integer(text: str) -> bool:
    """Whether it has sixteen digits in a row, other than after a decimal point."""
    digits = text.encode().translate(_DIGITS_AS_ZEROS)
    return _LONG in digits and any(before + _LONG in digits for before in (b" ", b"-"))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "parseUrl": parse_url,
    "changeUrl": change_url,
    "decodeText": decode_text,
    "hasLongInteger": has_long_integer,
    "decimal": decimals.compute,
}
