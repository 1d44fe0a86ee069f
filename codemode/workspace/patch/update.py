"""Places each chunk in a document, and makes its changes."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from codemode._core.tools.tool import ToolError
from codemode.workspace.patch.document import Document
from codemode.workspace.patch.doubts import Doubts, Placed
from codemode.workspace.patch.search import Budget, Search, nearest_lines
from codemode.workspace.patch.syntax import Chunk, Edit, Section, quote

_MAX_UNSEEN_BLANKS = 3  # After a chunk that is pinned to the end.


def updated(document: Document, section: Section, budget: Budget) -> Document:
    chunks = [_split_at_cr(chunk) for chunk in section.chunks]
    wanted = {text for chunk in chunks for _, text in chunk.edits}
    wanted.update(anchor for chunk in chunks for anchor in chunk.anchors)
    added = (text for chunk in chunks for sign, text in chunk.edits if sign == "+")
    document.require_writable(added, (line for c in chunks for line in c.old), section.path)
    search = Search(document.lines, wanted, budget, is_guessed=document.is_guessed)
    update = _Update(document, search)
    for number, chunk in enumerate(chunks, 1):
        update.apply(chunk, f"{section.path}: chunk {number} of {len(chunks)}")
    return update.finish()


class _Update:
    def __init__(self, document: Document, search: Search) -> None:
        self._old, self._search = document, search
        self._new = replace(document, lines=[], ends=[])
        self._settled = 0  # Lines before this one have been copied or removed.
        self._cursor = 0  # The end of the last chunk, with the lines that it left as they were.
        self._anchors: list[str] = []  # Those of the last chunk that had any.
        self._anchor_lines: list[int] = []
        self._appended: list[Edit] = []
        self._doubts = Doubts(document.lines, search)

    def apply(self, chunk: Chunk, name: str) -> None:
        start, anchors = self._cursor, []
        for depth in range(len(chunk.anchors)):
            anchors.append(self._anchor(chunk.anchors[: depth + 1], start, name))
            start = max(start, anchors[-1] + 1) if self._continues(anchors) else anchors[-1] + 1
        if anchors:
            self._anchors, self._anchor_lines = chunk.anchors, anchors
        if chunk.final_newline is not None:
            self._new.final_newline = chunk.final_newline
        if not chunk.old and (chunk.at_end or (chunk.hint is None and not anchors)):
            self._appended += chunk.edits
            return
        if self._appended:
            raise ToolError(
                f"{name} follows a chunk of only + lines, which would go to the end of the file. "
                "Give that one a line that stays, or put it last."
            )
        for origin in self._origins(chunk, start):
            for reading in _readings(chunk):
                position = self._place(reading, origin)
                if position is not None and position >= self._settled:
                    self._doubts.check(Placed(name, reading, origin, position, anchors))
                    self._change(position, reading.edits)
                    self._cursor = position + len(reading.old)
                    return
        raise ToolError(f"{name} does not match. {self._explain(chunk, start)}")

    def finish(self) -> Document:
        self._doubts.require_one_place(before=len(self._old.lines))
        self._copy_to(len(self._old.lines))
        self._change(len(self._old.lines), self._appended)
        return self._new

    def _continues(self, lines: list[int]) -> bool:
        return lines == self._anchor_lines[: len(lines)]

    def _anchor(self, anchors: list[str], start: int, name: str) -> int:
        """Find the line of the last of `anchors`. Those before it have led to `start`."""
        *outer, anchor = anchors
        for find in (self._search.first_line, self._search.first_with):
            if (position := find(anchor, start)) is not None:
                return position
            if (position := find(anchor, 0)) is None:
                continue
            if anchors == self._anchors[: len(anchors)]:
                # It is still in the class or function of the last chunk.
                return self._anchor_lines[len(outer)]
            if not outer:
                return position
        below = f" below {quote(outer[-1])}" if outer else ""
        raise ToolError(
            f"{name} has {quote(anchor)} after its @@, but the file has no such line{below}. "
            f"Copy one, or leave it out.\n{nearest_lines(self._old.lines, [anchor])}"
        )

    def _origins(self, chunk: Chunk, start: int) -> Iterator[int]:
        """Yield where to search from. A chunk may include its anchor, or the last chunk's end."""
        is_at, run = self._search.is_at, chunk.old
        if chunk.anchors and is_at(run, start - 1) and not is_at(run, start):
            yield start - 1
        yield start
        if self._settled < start:
            yield max(self._settled, start - len(run))

    def _place(self, chunk: Chunk, start: int) -> int | None:
        run, lines = chunk.old, self._old.lines
        if chunk.at_end:
            end = len(lines)
            while end - len(run) >= start:
                if self._search.is_at(run, end - len(run)):
                    return end - len(run)
                if lines[end - 1].strip() or len(lines) - end == _MAX_UNSEEN_BLANKS:
                    break
                end -= 1
            return None
        if chunk.hint is None:
            return self._search.first(run, start)
        if not (run or start <= chunk.hint <= len(lines)):
            return None
        return self._search.nearest(run, start, chunk.hint)

    def _change(self, position: int, edits: list[Edit]) -> None:
        """Make the edits. Lines that stay are the file's, and a new one ends as the old did."""
        freed: deque[str] = deque()
        for sign, text in edits:
            if sign == "-":
                self._copy_to(position)
                freed.append(self._old.ends[position])
                self._settled = position = position + 1
            elif sign == "+":
                self._copy_to(position)
                end = freed.popleft() if freed else self._end_nearby()
                self._new.lines.append(text)
                # A lone CR among other line ends is more likely part of the text.
                self._new.ends.append(self._old.usual_end if end == "\r" else end)
            else:
                freed.clear()
                position += 1

    def _end_nearby(self) -> str:
        return (self._new.ends[-1:] or self._old.ends[:1] or [self._old.usual_end])[0]

    def _copy_to(self, position: int) -> None:
        self._new.lines += self._old.lines[self._settled : position]
        self._new.ends += self._old.ends[self._settled : position]
        self._settled = position

    def _explain(self, chunk: Chunk, start: int) -> str:
        search = self._search
        if not chunk.old:
            return "Its place is above the chunk before it, or past the end of the file."
        if chunk.at_end and (found := search.first(chunk.old, start)) is not None:
            return f"Its lines are at line {found + 1}, but it is pinned to the end of the file."
        if (found := search.first(chunk.old, 0)) is not None:
            return (
                f"Its lines are at line {found + 1}, but its @@ or the chunk before it had led to "
                f"line {max(start, self._cursor)}. Give chunks in order, with no overlap."
            )
        advice = "Read the file again, and copy its lines."
        signs = {sign for sign, _ in chunk.edits}
        if signs > {"+"} and (found := search.first(chunk.new, 0)) is not None:
            advice = f"Line {found + 1} starts what it would write, so it may be applied already."
        return f"{advice}\n{nearest_lines(self._old.lines, chunk.old)}"


def _readings(chunk: Chunk) -> Iterator[Chunk]:
    """Yield the chunk as it is, and then as it may have been meant."""
    yield chunk
    edits = list(chunk.edits)
    while edits and edits[-1] in (("", ""), (" ", "")):  # Spacing before the next chunk.
        edits.pop()
    kept = [index for index, edit in enumerate(edits) if edit.sign != "+"]
    if len(edits) < len(chunk.edits):
        is_placed = bool(kept or chunk.anchors) or chunk.hint is not None
        yield replace(chunk, edits=edits, at_end=chunk.at_end or not is_placed)
    elif len(kept) > bool(chunk.anchors) and not (last := edits[kept[-1]]).text:
        # Splitting a file at its line ends shows an empty last line that it does not have.
        edits[kept[-1] : kept[-1] + 1] = [] if last.sign == "-" else [Edit("+", "")]
        yield replace(chunk, edits=edits[:-1] if edits[-1:] == [("+", "")] else edits, at_end=True)


def _split_at_cr(chunk: Chunk) -> Chunk:
    """Split at each lone CR, which ends a file's line though the model saw it inside one."""
    edits = [
        Edit(sign, part)
        for sign, text in chunk.edits
        for part in ([text] if sign == "+" else text.split("\r"))
    ]
    return replace(chunk, edits=edits)
