"""Serves a folder of saved cells, and follows its changes."""

import os
import stat
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from codemode._core.tools.provider import Provider
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import ApprovalRule, Tool
from codemode._core.util.files import UnreadableFile
from codemode._core.util.tasks import log
from codemode.library import cell_file
from codemode.library.saving import MAX_FILES, SAVE_TOOL, Saver

_SCRIPTS = (".js", ".mjs", ".cjs", ".ts")
_REST_PER_SCAN = 20  # Every call asks for the tools, so scans get a twentieth of the time at most.


class _File(NamedTuple):
    stamp: tuple[int, ...]
    content: SavedTool | str
    """The tool, or why there is none."""


class CellLibrary(Provider):
    """Offers each `NAME.js` in a folder as the tool `NAME`.

    A file's first line is `// @tool: {"description": ..., "input_schema": ...}`, and the rest is a
    cell that sees `args`. It runs inside the cell that calls it.

    Args:
        can_save: Offer `save_tool`, with which the model adds a file. The folder is then made if
            it is missing.
        approval: Whether `save_tool` needs consent: a bool, or a function of (args, ctx).
    """

    _lists_every_tool = True
    _may_be_mcp = False
    _goes_last = True

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        can_save: bool = False,
        approval: bool | ApprovalRule = True,
    ) -> None:
        if not isinstance(can_save, bool):
            raise TypeError(f"can_save is True or False, not {can_save!r}.")
        if not (isinstance(approval, bool) or callable(approval)):
            raise TypeError("approval is a bool, or a function of (args, ctx).")
        self._folder = Path(folder).expanduser().absolute()
        if not self._folder.is_dir() and (self._folder.exists() or not can_save):
            raise ValueError(f"{folder} is not a folder. Name the one that holds the .js files.")
        self._saver = Saver(self._folder, approval, on_saved=self._scan) if can_save else None
        self._files: dict[str, _File] = {}
        self._own = (self._saver.tool,) if self._saver else ()
        self._tools: tuple[Tool, ...] = self._own
        self._described: tuple[Tool, ...] = ()
        self._next_scan = 0.0

    @property
    def skipped(self) -> Mapping[str, str]:
        """For the name of each file that gives no tool, the reason."""
        self.available_tools()
        return {name: why for name, (_, why) in self._files.items() if isinstance(why, str)}

    async def start(self) -> None:
        self._scan()
        self._described = self._tools

    def described_tools(self) -> Sequence[Tool]:
        return self._described

    def available_tools(self) -> Sequence[Tool]:
        if time.monotonic() >= self._next_scan:
            self._scan()
        return self._tools

    def _why_missing(self, name: str) -> str | None:
        return next((why for file, why in self.skipped.items() if Path(file).stem == name), None)

    def _scan(self) -> None:
        began = time.thread_time()
        stamps = self._stamps()
        self._next_scan = time.monotonic() + (time.thread_time() - began) * _REST_PER_SCAN
        known = self._files
        if stamps == {name: file.stamp for name, file in known.items()}:
            return
        files: dict[str, _File] = {}
        for name, stamp in sorted(stamps.items()):
            file = known.get(name)
            if len(files) >= MAX_FILES:  # With no stamp, it is read once there is room.
                file = _File((), f"{name} is past the {MAX_FILES:,} files that a library holds.")
            elif file is None or file.stamp != stamp:
                file = _File(stamp, self._read(name))
            if isinstance(file.content, str) and file != known.get(name):
                log.warning("A saved cell in %s was skipped. %s", self._folder, file.content)
            files[name] = file
        saved = (file.content for file in files.values() if isinstance(file.content, SavedTool))
        self._files, self._tools = files, (*self._own, *saved)

    def _stamps(self) -> dict[str, tuple[int, ...]]:
        """Give each script a stamp that changes when the file does."""
        try:
            names = os.listdir(self._folder)  # noqa: PTH208
        except (FileNotFoundError, NotADirectoryError):
            return {}
        except OSError:  # Every call asks for the tools, and those of other sources must go on.
            return {os.curdir: ()}
        stamps: dict[str, tuple[int, ...]] = {}
        for name in names:
            if name[0] == "." or name.endswith(".d.ts") or not name.lower().endswith(_SCRIPTS):
                continue
            try:
                status = os.stat(f"{self._folder}/{name}")  # noqa: PTH116
            except OSError:  # A link to nothing. Reading it gives the reason.
                stamps[name] = (0,)
                continue
            if stat.S_ISREG(status.st_mode):
                stamps[name] = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return stamps

    def _read(self, name: str) -> SavedTool | str:
        if name == os.curdir:
            return "The folder cannot be listed. Check its permissions."
        path = self._folder / name
        if path.suffix.lower() != ".js":
            return f"{name} is not read. Rename it to {path.stem}.js, which may hold TypeScript."
        if self._saver and path.stem == SAVE_TOOL:
            return f"{name} has the name of the library's own tool. Rename it."
        try:
            return cell_file.read(path)
        except UnreadableFile as error:
            return str(error)
