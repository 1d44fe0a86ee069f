"""Reads text files as people save them."""

import json
from pathlib import Path
from typing import BinaryIO

from codemode._core.errors import CodemodeError

_MAX_FILE_BYTES = 64 << 20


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
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UnreadableFile(
            f"{name} is not valid {error.encoding.upper()} (byte "
            f"0x{error.object[error.start]:02x} on line {line}). Save it as UTF-8."
        ) from error
    return text.lstrip("\ufeff").removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
