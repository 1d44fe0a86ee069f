"""`apply_patch`: read the patch, work out every file in memory, then write them all."""

import os
import stat
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from codemode._core.tools.tool import Tool, ToolContext, ToolError
from codemode.workspace.patch.document import Document, decode
from codemode.workspace.patch.search import Budget
from codemode.workspace.patch.syntax import Section, parse
from codemode.workspace.patch.update import updated
from codemode.workspace.paths import (
    failing_as,
    locate,
    read_file,
    require_file,
    status_of,
    unaliased,
)
from codemode.workspace.shell.environment import Environment
from codemode.workspace.writing import Change, PartlyWritten, locked, recover, write_all

_DESCRIPTION = """\
Add, change, move and delete files in the workspace. If any part fails, nothing changes.
Pass the patch as one string:

*** Begin Patch
*** Add File: notes.txt
+each line of a new file starts with a plus
*** Update File: src/old.py
*** Move to: src/new.py
@@ def total(items):
     a line that stays, after one space
-    a line to remove
+    a line to add
*** Delete File: unused.py
*** End Patch

`*** Move to:` is optional. To replace a file, delete it and then add it. `@@` starts a chunk, and
may name the function or class that it is in. Give chunks in the file's order, each with enough
lines that stay (about three on either side) to fit one place only. A chunk of only `+` lines goes
right below its `@@` line, or else to the end of the file. `*** End of File` pins any chunk there.
In a template literal, escape each backslash, backtick and `${`."""

_RESULT = {"type": "string", "description": "Lists the files: A added, M modified, D deleted."}


def apply(root: Path, alias: str, patch: str, start: Path) -> str:
    """Apply a patch whose relative paths begin at `start`, and list the files."""
    notes = []
    try:
        sections = parse(patch)
        with failing_as("open", "the workspace"), locked(root):
            notes = [f"Note: {note}" for note in recover(root)]
            drafts = _Drafts(root, alias, start)
            for section in sections:
                drafts.apply(section)
            write_all(root, drafts.changes())
    except PartlyWritten:
        raise
    except ToolError as error:
        raise ToolError("\n".join([str(error), "No file was changed.", *notes])) from error
    return "\n".join([drafts.summary(), *notes])


def patch_tool(root: Path, alias: str, environment: Environment) -> Tool:
    def apply_patch(patch: str, ctx: ToolContext) -> str:
        try:
            return apply(root, alias, patch, root)
        except ToolError as error:  # It may quote the file.
            raise ToolError(environment.redactor().text(str(error))) from None

    return Tool.freeform(
        "apply_patch",
        _DESCRIPTION,
        apply_patch,
        output_schema=_RESULT,
        concurrency="exclusive",
        cancellable=False,  # Its thread would go on, and the record would not say how it ended.
        destructive=True,
    )


MAX_FILE_BYTES = 32 << 20
MAX_TOTAL_BYTES = 128 << 20


@dataclass(slots=True)
class _Draft:
    place: PurePath
    before: os.stat_result | None
    exists: bool
    like: PurePath | None
    data: bytes | None = None
    """`None` until the patch gives it a content."""

    @property
    def is_link(self) -> bool:
        return self.data is None and self.before is not None and stat.S_ISLNK(self.before.st_mode)


class _Drafts:
    """The files as a patch will leave them. Each section sees the work of those before it."""

    def __init__(self, root: Path, alias: str, start: Path) -> None:
        self._root, self._alias, self._start = root, alias, start
        self._drafts: dict[PurePath, _Draft] = {}
        self._deleted: set[PurePath] = set()
        self._budget = Budget()
        self._bytes_read = 0
        self._listed: defaultdict[str, dict[str, None]] = defaultdict(dict)

    def apply(self, section: Section) -> None:
        action = section.action.removesuffix(" file")
        with failing_as(action, section.path):
            {"add": self._add, "update": self._update, "delete": self._delete}[action](section)

    def changes(self) -> list[Change]:
        return [
            Change(draft.place, draft.before, draft.data, draft.like)
            for draft in self._drafts.values()
            if draft.data is not None or (draft.before and not draft.exists)
        ]

    def summary(self) -> str:
        files = [f"{letter} {path}" for letter in "AMD" for path in self._listed[letter]]
        return "\n".join(["Success. Updated the following files:", *files])

    def _add(self, section: Section) -> None:
        draft, [chunk] = self._draft(section.path), section.chunks
        if draft.exists:
            if draft.before and draft.data is None:
                require_file(draft.before)
            raise ToolError(
                f"Cannot add {section.path}, which exists. Use `*** Update File:`, or to replace "
                f"it, put `*** Delete File: {section.path}` first."
            )
        style = Document()
        if draft.like:  # It replaces a file, whose line ends and encoding it keeps.
            with suppress(OSError, ToolError):
                style = decode(self._read(draft), section.path)
        style.require_writable(chunk.new, (), section.path)
        ends = ["\r\n" if section.wants_crlf else style.usual_end] * len(chunk.edits)
        whole = replace(style, lines=chunk.new, ends=ends, final_newline=bool(chunk.final_newline))
        draft.data, draft.exists = whole.encode(), True
        self._listed["A"][section.path] = None
        self._listed["D"].pop(section.path, None)

    def _delete(self, section: Section) -> None:
        draft = self._existing(section.path, follow=False)
        if draft.before and draft.data is None and not draft.is_link:
            require_file(draft.before)
        self._remove(draft)
        self._listed["D"][section.path] = None

    def _update(self, section: Section) -> None:
        draft = self._existing(section.path)
        data = before = self._read(draft)
        if section.chunks:
            data = updated(decode(data, section.path), section, self._budget).encode()
        target = self._move(draft, section.path, section.move_to) if section.move_to else draft
        if target is not draft or data != before:
            target.data = data
        self._listed["M"][section.move_to or section.path] = None

    def _move(self, draft: _Draft, path: str, new_path: str) -> _Draft:
        source, target = self._draft(path, follow=False), self._draft(new_path, follow=False)
        if target is source:
            return draft
        if source.is_link:
            raise ToolError(f"Cannot move {path}: It is a link. Move it with a command.")
        if target.exists:
            raise ToolError(
                f"Cannot move {path} to {new_path}, which exists. To replace that, put "
                f"`*** Delete File: {new_path}` first."
            )
        target.exists, target.like = True, draft.like
        self._remove(draft)
        return target

    def _remove(self, draft: _Draft) -> None:
        draft.exists, draft.data = False, None
        self._deleted.add(draft.place)

    def _existing(self, path: str, *, follow: bool = True) -> _Draft:
        if not (draft := self._draft(path, follow=follow)).exists:
            was_here = draft.place in self._deleted
            start = "the root" if self._start == self._root else "the current folder"
            advice = "This patch has removed it" if was_here else f"Paths start at {start}"
            raise FileNotFoundError(f"There is no such file. {advice}")
        return draft

    def _draft(self, path: str, *, follow: bool = True) -> _Draft:
        if self._start != self._root:
            path = os.path.join(self._start, path)  # noqa: PTH118 - Path drops a final slash.
        path = unaliased(path, self._root, self._alias)
        place = locate(self._root, path, follow=follow, gone=self._deleted)
        if place not in self._drafts:
            before = status_of(self._root, place)
            like = place if before and stat.S_ISREG(before.st_mode) else None
            self._drafts[place] = _Draft(place, before, before is not None, like)
        return self._drafts[place]

    def _read(self, draft: _Draft) -> bytes:
        if self._bytes_read > MAX_TOTAL_BYTES:
            raise ToolError(f"The patch's files are over {MAX_TOTAL_BYTES >> 20} MiB. Split it.")
        data = draft.data
        if data is None:
            data = read_file(self._root, draft.place, MAX_FILE_BYTES)
        self._bytes_read += len(data)
        return data
