"""A file as lines, which turn back into the very bytes that they came from."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from codemode._core.tools.tool import ToolError

MAX_LINES = 2_000_000
LINE_END = re.compile(r"(\r\n|\n|\r)")

_MARKS = {
    "utf-8": codecs.BOM_UTF8,
    "utf-32-le": codecs.BOM_UTF32_LE,  # Before UTF-16, whose mark it starts with.
    "utf-32-be": codecs.BOM_UTF32_BE,
    "utf-16-le": codecs.BOM_UTF16_LE,
    "utf-16-be": codecs.BOM_UTF16_BE,
}
_ONE_BYTE = "cp1252"  # For matching lines only: any code page has the same bytes.


@dataclass(slots=True)
class Document:
    lines: list[str] = field(default_factory=list)
    ends: list[str] = field(default_factory=list)
    """One for each line, even for a last line that is written without it."""
    usual_end: str = "\n"
    final_newline: bool = True
    encoding: str = "utf-8"
    mark: bytes = b""
    is_guessed: bool = False
    """Whether it is no valid Unicode, so that a model may have seen other characters in it."""

    def require_writable(self, added: Iterable[str], quoted: Iterable[str], path: str) -> None:
        """Refuse a new character whose bytes we cannot know, and one that stands for unread bytes.

        A character that the patch has `quoted` rightly from the file is written as it is there.
        """
        if not self.is_guessed:
            return
        doubtful = {each for line in added for each in line if not each.isascii()}
        if self.encoding != _ONE_BYTE:
            doubtful &= {"\ufffd"}
        if doubtful := doubtful - (set("".join(quoted)) & set("".join(self.lines))):
            raise ToolError(
                f"{path} is not valid UTF-8, so the bytes for {min(doubtful)!r} are unknown. Write "
                "that as an escape, or convert the file first, as with iconv."
            )

    def encode(self) -> bytes:
        parts = [part for pair in zip(self.lines, self.ends, strict=True) for part in pair]
        text = "".join(parts if self.final_newline else parts[:-1])
        if self.mark:
            text = text.removeprefix("\ufeff")  # The model saw the mark, and wrote it again.
        return self.mark + text.encode(self.encoding, _errors(self.encoding))


def decode(data: bytes, path: str) -> Document:
    document = Document()
    text = _decoded(data, document)
    parts = LINE_END.split(text, MAX_LINES + 1)
    lines, ends = parts[::2], parts[1::2]
    if ends:
        [(document.usual_end, _)] = Counter(ends).most_common(1)
    if lines[-1]:
        document.final_newline = False
        ends.append(document.usual_end)
    else:
        lines.pop()
    if len(lines) > MAX_LINES:
        raise ToolError(f"Cannot patch {path}: It is over the limit of {MAX_LINES:,} lines.")
    document.lines, document.ends = lines, ends
    return document


def _decoded(data: bytes, document: Document) -> str:
    marked = [(encoding, mark) for encoding, mark in _MARKS.items() if data.startswith(mark)]
    for encoding, mark in marked or _unmarked_utf16(data):
        with suppress(UnicodeDecodeError):
            text = data[len(mark) :].decode(encoding, _errors(encoding))
            if mark and text.startswith("\ufeff"):  # A file can have been marked twice.
                bare = text.lstrip("\ufeff")
                text, mark = bare, mark * (1 + len(text) - len(bare))
            document.encoding, document.mark = encoding, mark
            return text
    with suppress(UnicodeDecodeError):
        return data.decode()
    valid = data.decode(errors="ignore")
    stray_bytes = len(data) - len(valid.encode())
    if len(valid) - len(valid.encode("ascii", "ignore")) < stray_bytes:
        document.encoding = _ONE_BYTE
    document.is_guessed = True
    return data.decode(document.encoding, "surrogateescape")


def _unmarked_utf16(data: bytes) -> list[tuple[str, bytes]]:
    """Recognise UTF-16 with no mark. In code and markup, most of its high bytes are zero."""
    even, odd = data[0:4096:2], data[1:4096:2]
    return [
        (encoding, b"")
        for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd))
        if high.count(0) > len(high) / 2 > low.count(0)
    ]


def _errors(encoding: str) -> str:
    """Name the error handler that carries an encoding's invalid text through unchanged."""
    return "surrogateescape" if encoding in ("utf-8", _ONE_BYTE) else "surrogatepass"
