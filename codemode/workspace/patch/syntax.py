"""Reads the text of a patch, in the shapes that models give it."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from codemode._core.tools.tool import ToolError
from codemode._core.util.text import shorten

MAX_LINES = 500_000
MAX_SECTIONS = 1000
MAX_ANCHORS = 16
MAX_QUOTED = 200

_MARKER = re.compile(r"\*\*\* ?(begin patch|end patch|end of file)[ *]*", re.IGNORECASE)
_HEADER = re.compile(r"\*\*\* ?(add file|delete file|update file|move to):(.*)", re.IGNORECASE)
_WRAPPER = re.compile(
    r"""(`{3,}|~{3,})[\w-]*|(apply_?patch|cat)? ?(<<-? ?(['"]?)(?P<tag>\w+)\4)?|\x1a"""
)
_UNIFIED = re.compile(r"@@ ?-(\d{1,9})(?:,(\d+))? \+\d+(?:,\d+)?(?: ?@@.*)?")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SECTIONS = "`*** Add File: path`, `*** Update File: path` or `*** Delete File: path`"


class Edit(NamedTuple):
    sign: str
    """A space, `-` or `+`. Empty for a blank line that has none, which may be mere spacing."""
    text: str


@dataclass(slots=True)
class Chunk:
    anchors: list[str] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    hint: int | None = None
    """The index of its first line, according to a header like `@@ -3,2 +3,4 @@`."""
    at_end: bool = False
    final_newline: bool | None = None
    """Whether the file is to end in one, if the patch says."""

    @property
    def old(self) -> list[str]:
        return [text for sign, text in self.edits if sign != "+"]

    @property
    def new(self) -> list[str]:
        return [text for sign, text in self.edits if sign != "-"]


@dataclass(slots=True)
class Section:
    action: str
    """One of `add file`, `update file` and `delete file`."""
    path: str
    move_to: str | None = None
    chunks: list[Chunk] = field(default_factory=list)
    wants_crlf: bool = False
    """Whether CRLF is intended: all its lines end in it, though its header does not."""


class _Line(NamedTuple):
    number: int
    text: str
    has_cr: bool

    def fault(self, advice: str) -> ToolError:
        return ToolError(f"Line {self.number} of the patch is {quote(self.text)}. {advice}")


def quote(text: str) -> str:
    return repr(shorten(text, MAX_QUOTED))


def parse(patch: str) -> list[Section]:
    groups: list[tuple[_Line, Section, list[_Line]]] = []
    for line in _dedented(_between_markers(_split(patch))):
        action, path = _header(line)
        if action and action != "move to":
            groups.append((line, Section(action, path), []))
        elif _marker(line.text) in ("begin patch", "end patch"):
            continue  # Patches that were joined count as one.
        elif groups:
            groups[-1][2].append(line)
        elif line.text.strip():
            raise line.fault(f"A patch goes on with {_SECTIONS}.")
    if not 0 < len(groups) <= MAX_SECTIONS:
        raise ToolError(f"A patch has 1 to {MAX_SECTIONS:,} of {_SECTIONS}, not {len(groups):,}.")
    for header, section, body in groups:
        _read_body(header, section, body)
    return [section for _, section, _ in groups]


def _split(patch: str) -> list[_Line]:
    if found := _SURROGATE.search(patch):
        raise ToolError(f"The patch holds half of a character, {found[0]!a}. Send whole ones.")
    patch = patch.lstrip("\ufeff")
    texts = patch.split("\n" if "\n" in patch.strip() else "\r", MAX_LINES)
    if len(texts) > MAX_LINES:
        raise ToolError(f"The patch is over the limit of {MAX_LINES:,} lines. Split it.")
    return [_Line(n, text.rstrip("\r"), text.endswith("\r")) for n, text in enumerate(texts, 1)]


def _between_markers(lines: list[_Line]) -> list[_Line]:
    """Drop a fence or a heredoc. Other text around a patch might have been meant to count."""
    markers = [_marker(line.text.lstrip()) for line in lines]
    if "begin patch" not in markers:
        advice = f"Then come {_SECTIONS} with their lines, and `*** End Patch`."
        if len(lines) == 1 and "\\n" in lines[0].text:
            advice = "This one has `\\n` where it needs real line ends."
        raise ToolError(f"A patch starts with the line `*** Begin Patch`. {advice}")
    first = markers.index("begin patch")
    if "end patch" not in markers[first:]:
        raise ToolError("The patch may be cut short: its last line has to be `*** End Patch`.")
    last = len(markers) - 1 - markers[::-1].index("end patch")
    tags = set()
    for line in lines[:first] + lines[last + 1 :]:
        if found := _WRAPPER.fullmatch(line.text.strip()):
            tags.add(found["tag"])
        elif line.text.strip() not in tags:
            raise line.fault("Send only `*** Begin Patch`, `*** End Patch` and what lies between.")
    return lines[first + 1 : last]


def _dedented(lines: list[_Line]) -> list[_Line]:
    """Take off the indentation of a template literal, as the first header shows it."""
    filled = [line for line in lines if line.text.strip()]
    first = filled[0].text if filled else ""
    if not (margin := first.removesuffix(first.lstrip())):
        return lines
    # Interpolated lines lack the margin. If a line that starts with a space does too, none is cut.
    if any(line.text[0] == " " and not line.text.startswith(margin) for line in filled):
        return [line._replace(text=first.lstrip()) if line is filled[0] else line for line in lines]
    return [
        line._replace(text="" if margin.startswith(line.text) else line.text.removeprefix(margin))
        for line in lines
    ]


def _marker(text: str) -> str | None:
    found = _MARKER.fullmatch(text.rstrip())
    return found[1].lower() if found else None


def _header(line: _Line) -> tuple[str | None, str]:
    if not (found := _HEADER.fullmatch(line.text)):
        return None, ""
    path = found[2].strip().removesuffix(" ***").rstrip()
    if len(path) > 2 and path[0] == path[-1] and path[0] in "`'\"":
        path = path[1:-1]
    if not path:
        raise line.fault("A path has to follow the colon.")
    return found[1].lower(), path


def _read_body(header: _Line, section: Section, body: list[_Line]) -> None:
    filled = [line for line in body if line.text.strip()]
    if section.action == "add file":
        section.chunks = [_new_file(body)]
        section.wants_crlf = not header.has_cr and all(line.has_cr for line in filled or [header])
    elif section.action == "update file":
        if filled and (move := _header(filled[0]))[0]:
            section.move_to = move[1]
            body = body[body.index(filled[0]) + 1 :]
        section.chunks = _chunks(body)
        if not (section.chunks or section.move_to):
            raise header.fault("A chunk has to follow: `@@`, then lines that start with - or +.")
    elif filled:
        raise filled[0].fault("`*** Delete File:` takes no lines.")


def _new_file(body: list[_Line]) -> Chunk:
    chunk = Chunk(final_newline=True)
    for line in body:
        if line.text.startswith("+"):
            chunk.edits.append(Edit("+", line.text[1:]))
        elif not line.text.strip():
            chunk.edits.append(Edit("", ""))
        elif line.text.startswith("\\ No newline"):
            chunk.final_newline = False
        elif _marker(line.text) is None and (chunk.edits or not line.text.startswith("@@")):
            raise line.fault("Each line of a new file starts with +.")
    chunk.edits = _as_additions(chunk.edits)
    return chunk


def _chunks(body: list[_Line]) -> list[Chunk]:
    chunks = [chunk := Chunk()]
    for line in _without_preamble(body):
        text = line.text
        if text.startswith("@@"):
            if chunk.edits:
                chunks.append(chunk := Chunk())
            _read_heading(text.rstrip(), chunk)
            if len(chunk.anchors) > MAX_ANCHORS:
                raise line.fault(f"A chunk has at most {MAX_ANCHORS} `@@` lines.")
        elif _marker(text):
            chunk.at_end = bool(chunk.edits)
            chunks.append(chunk := Chunk())
        elif text.startswith("\\ No newline") and chunk.edits:
            chunk.at_end = True
            chunk.final_newline = chunk.edits[-1].sign == "-" and chunk.final_newline is None
        elif text.startswith((" ", "-", "+")):
            chunk.edits.append(Edit(text[0], text[1:]))
        elif not text.strip():
            chunk.edits.append(Edit("", ""))
        elif text.startswith("***"):
            raise line.fault(f"Use {_SECTIONS}. `*** Move to:` comes right after the second.")
        else:
            raise line.fault("Each line of a chunk starts with a space if it stays, or - or +.")
    for chunk in chunks:
        signs = [sign for sign, _ in chunk.edits]
        if signs[:1] == ["+"] and set(signs) <= {"+", ""} and chunk.hint is None:
            chunk.edits = _as_additions(chunk.edits)
    return [chunk for chunk in chunks if any(sign for sign, _ in chunk.edits)]


def _without_preamble(body: list[_Line]) -> list[_Line]:
    """Skip the `--- a/path` and `+++ b/path` of a unified diff."""
    starts = [line.text[:4] for line in body[:3]]
    return body[2:] if starts[:2] == ["--- ", "+++ "] and starts[-1].startswith("@@") else body


def _read_heading(text: str, chunk: Chunk) -> None:
    if unified := _UNIFIED.fullmatch(text):
        # An empty range is numbered by the line before it.
        chunk.hint = max(0, int(unified[1]) - (unified[2] != "0"))
    elif (anchor := text[2:].removeprefix(" ").removesuffix("@@")).strip() not in ("", "..."):
        chunk.anchors.append(anchor.rstrip())


def _as_additions(edits: list[Edit]) -> list[Edit]:
    """Take a blank line among added lines for an added one. After them, it is spacing."""
    while edits and not edits[-1].sign:
        edits.pop()
    return [Edit("+", text) for _, text in edits]
