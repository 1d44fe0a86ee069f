"""A saved cell's file: a comment that declares the tool, then the cell. A stored format."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any, NoReturn

from codemode._core.tools import values
from codemode._core.tools.saved import SavedTool
from codemode._core.util.files import UnreadableFile, read_stream
from codemode._core.util.spelling import nearest

VERSION = 1
MAX_FILE_BYTES = 256 << 10

_EXAMPLE = '// @tool: {"description": "What it does.", "input_schema": {"type": "object"}}'
_FIELDS: dict[str, tuple[type, str]] = {
    "version": (int, "a whole number"),
    "description": (str, "a string"),
    "input_schema": (dict, "a JSON Schema, as an object"),
    "output_schema": (dict, "a JSON Schema, as an object"),
}
_LEADING_COMMENTS = re.compile(r"(?:\s++|//.*+|#!.*+|/\*(?s:.*?)\*/)*+")
_MARK = re.compile(r"^[^\S\n]*+//++[^\S\n]*+@tool\b[^\S\n]*+:?", re.IGNORECASE | re.MULTILINE)
_COMMENT_LINES = re.compile(r".*+(?:\n[^\S\n]*+(?://.*+)?)*+")
_SLASHES = re.compile(r"(?<=\n)[^\S\n]*+//++")


def read(path: Path) -> SavedTool:
    """Read a saved cell, or raise `UnreadableFile`. A model may read it, so it names no folder."""
    try:
        with path.open("rb") as stream:
            _check_size(path, path.stat().st_size)
            return parse(path, read_stream(stream, path.name))
    except OSError as error:
        raise UnreadableFile(f"Cannot read {path.name}: {error.strerror}.") from error


def compose(path: Path, header: dict[str, Any], source: str) -> str:
    # In ASCII, since JavaScript has line ends of its own, which would end the comment.
    text = f"// @tool: {json.dumps({'version': VERSION} | header)}\n{source.rstrip()}\n"
    _check_size(path, len(text.encode()))
    return text


def parse(path: Path, text: str) -> SavedTool:
    comments = _LEADING_COMMENTS.match(text)
    assert comments
    marks = list(_MARK.finditer(comments[0]))
    if not marks:
        raise UnreadableFile(f"{path.name} declares no tool. Begin it with: {_EXAMPLE}")
    line = text.count("\n", 0, marks[0].end()) + 1
    try:
        if marks[1:]:
            line = text.count("\n", 0, marks[1].end()) + 1
            raise ValueError("a file has one @tool comment. Remove the other")
        header = _header(comments[0][marks[0].end() :])
        if comments.end() == len(text):
            raise ValueError("no JavaScript follows the @tool comment")
        # The comments become blank lines, so that errors point at the file's own.
        source = "\n" * comments[0].count("\n") + text[comments.end() :]
        return SavedTool(path, source, **header)
    except json.JSONDecodeError as error:
        place = f"{path.name}, line {line + error.lineno - 1}"
        raise UnreadableFile(f"{place}: bad JSON: {error.msg}. Write: {_EXAMPLE}") from error
    except (ValueError, RecursionError, values.Unserialisable) as error:
        raise UnreadableFile(f"{path.name}, line {line}: {error}.") from error


def _header(comments: str) -> dict[str, Any]:
    """Read the JSON of a @tool comment, which may run on over further `//` lines."""
    lines = _COMMENT_LINES.match(comments)
    assert lines
    text = _SLASHES.sub("", lines[0])
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_refuse)
    header, end = decoder.raw_decode(text, len(text) - len(text.lstrip()))
    if rest := text[end:].partition("\n")[0].strip().removeprefix(";").partition("//")[0].strip():
        raise ValueError(f"{rest[:40]!r} follows the JSON. Move it to a line of its own")
    if not isinstance(header, dict):
        raise ValueError(f"@tool takes an object, as in: {_EXAMPLE}")
    if isinstance(version := header.get("version"), int) and version > VERSION:
        raise ValueError(f"it has format {version}, and this codemode reads {VERSION}. Upgrade")
    header = {name: value for name, value in header.items() if value is not None}
    for name, value in header.items():
        if name not in _FIELDS:
            guess = nearest(name, _FIELDS)
            advice = f"Write {guess}" if guess else f"The fields are {', '.join(_FIELDS)}"
            raise ValueError(f"@tool has no field {name[:40]!r}. {advice}")
        if type(value) is not _FIELDS[name][0]:
            raise ValueError(f"{name} must be {_FIELDS[name][1]}")
    header.pop("version", None)
    return {"description": "", "input_schema": {"type": "object"}} | header


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        name = Counter(name for name, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"{name[:40]!r} is given twice. Remove one")
    return fields


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is no JSON value")


def _check_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise UnreadableFile(f"{path.name} is over {MAX_FILE_BYTES >> 10} KiB. Split it.")
