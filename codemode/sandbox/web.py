"""Python functions behind guest/web. Each takes and gives small numbers or flat JSON text."""

import binascii
import codecs
import json
from collections.abc import Callable
from typing import Any

from codemode.sandbox.loading import bare_extension

_URL_PARTS = (
    *("href", "protocol", "username", "password", "host", "hostname", "port"),
    *("pathname", "search", "hash"),
)
_DECODERS = {
    "utf-8": codecs.utf_8_decode,
    "utf-16le": codecs.utf_16_le_decode,
    "utf-16be": codecs.utf_16_be_decode,
}

_ada = bare_extension("ada_url", "_ada_wrapper")  # Node's own URL parser.


def parse_url(request: str) -> str:
    """`[text, base]` gives the parts of the URL, or null if it is invalid."""
    text, base = json.loads(request)
    if base is None:
        return _parts_of(_ada.lib.ada_parse(*_c_string(text)))
    return _parts_of(_ada.lib.ada_parse_with_base(*_c_string(text), *_c_string(base)))


def change_url(request: str) -> str:
    """`[href, part, value]` gives the new parts. A value that does not fit changes nothing."""
    href, part, value = json.loads(request)
    setter = getattr(_ada.lib, f"ada_set_{part}")
    url = _ada.lib.ada_parse(*_c_string(href))
    setter(url, *_c_string(value))
    return _parts_of(url)


def _parts_of(url: Any) -> str:
    """Read a parsed URL, and free it."""
    lib = _ada.lib
    try:
        if not lib.ada_is_valid(url):
            return "null"
        parts = {part: _text(getattr(lib, f"ada_get_{part}")(url)) for part in _URL_PARTS}
        origin = lib.ada_get_origin(url)
        parts["origin"] = _text(origin)
        lib.ada_free_owned_string(origin)
        return json.dumps(parts)
    finally:
        lib.ada_free(url)


def _c_string(text: str) -> tuple[bytes, int]:
    encoded = text.encode()
    return encoded, len(encoded)


def _text(string: Any) -> str:
    return str(_ada.ffi.unpack(string.data, string.length), "utf-8") if string.length else ""


def decode_text(request: str) -> str:
    """`[base64, encoding, fatal, final]` gives `[text, bytes used]`, or null for a fatal fault."""
    data, encoding, fatal, final = json.loads(request)
    errors = "strict" if fatal else "replace"
    try:
        decoded = _DECODERS[encoding](binascii.a2b_base64(data), errors, final)
    except UnicodeDecodeError:
        return "null"
    return json.dumps(decoded, ensure_ascii=False)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "parseUrl": parse_url,
    "changeUrl": change_url,
    "decodeText": decode_text,
}
