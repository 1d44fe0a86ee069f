"""Reads text files as people save them."""

import codecs
from pathlib import Path
from typing import BinaryIO

from codemode.errors import CodemodeError

_MAX_FILE_BYTES = 64 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark it starts with.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class UnreadableFile(CodemodeError, ValueError):
    """Its message names the file, the cause and the next step."""


def read_text(path: str | Path) -> str:
    try:
        with Path(path).open("rb") as stream:
            return read_stream(stream, str(path))
    except OSError as error:
        raise UnreadableFile(f"Cannot read {path}: {error.strerror}.") from error


def read_stream(stream: BinaryIO, name: str) -> str:
    """Accept UTF-8, UTF-16 and UTF-32 with any line ends. Other encodings would be a guess."""
    data = stream.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise UnreadableFile(f"{name} is larger than {_MAX_FILE_BYTES >> 20} MiB.")
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UnreadableFile(
            f"{name} is not valid {encoding.upper()} (byte 0x{data[error.start]:02x} on line "
            f"{line}). Save it as UTF-8."
        ) from error
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")


def _encoding_of(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    if data[:2].count(0) == 1:  # UTF-16 with no mark, starting with an ASCII character.
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"
