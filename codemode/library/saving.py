"""`save_tool`: checks what the model wrote, and adds it to the folder."""

import hashlib
import inspect
import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread

from codemode._core.interface import Refused, Runtime, read_request
from codemode._core.limits import Limits
from codemode._core.schema.compiling import compile_schema
from codemode._core.tools import values
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import ApprovalRule, Tool, ToolContext, ToolError, scope_of
from codemode._core.util.files import UnreadableFile
from codemode._core.util.tasks import log
from codemode.library import cell_file

SAVE_TOOL = "save_tool"
MAX_FILES = 1000

# Two underscores are how providers name their tools, and one of those may be down just now.
_NAME = re.compile(r"(?!.*__)[A-Za-z][A-Za-z0-9_]{0,63}")
_DESCRIPTION = (
    "Save JavaScript as a tool for this and later conversations. `source` is a cell that reads "
    "`args`, may call `tools`, and returns the result. It sees no variable of this cell. "
    "Saving under the same name replaces it."
)
_TEXT = {"type": "string"}
_INPUT = {
    "type": "object",
    "properties": {
        "name": _TEXT,
        "description": _TEXT,
        "input_schema": {"type": "object", "description": "The JSON Schema of `args`."},
        "source": _TEXT,
    },
    "required": ["name", "description", "input_schema", "source"],
    "additionalProperties": False,
}
_OUTPUT = {
    "type": "object",
    "properties": {"name": _TEXT, "replaced": {"type": "boolean"}},
    "required": ["name", "replaced"],
}


class Saver:
    def __init__(
        self, folder: Path, approval: bool | ApprovalRule, on_saved: Callable[[], None]
    ) -> None:
        self._folder, self._approval, self._on_saved = folder, approval, on_saved
        self._turn = anyio.Lock()
        self._compiled: deque[bytes] = deque(maxlen=64)  # Digests of sources that were found sound.
        self.tool = Tool(
            SAVE_TOOL,
            _DESCRIPTION,
            _INPUT,
            self._save,
            output_schema=_OUTPUT,
            destructive=True,
            approval=self._needs_approval if approval else False,
        )

    async def _needs_approval(self, args: dict[str, Any], ctx: ToolContext) -> bool:
        async with self._turn:  # Nobody should be asked about what would be refused.
            await self._checked(args, ctx)
        needed = self._approval(args, ctx) if callable(self._approval) else self._approval
        return bool(await needed if inspect.isawaitable(needed) else needed)

    async def _save(self, args: dict[str, Any], ctx: ToolContext) -> dict[str, Any]:
        async with self._turn:
            path, text = await self._checked(args, ctx)
            replaced = path.exists()
            try:
                await anyio.to_thread.run_sync(_write, path, text)
            except OSError as error:
                log.error("Cannot write %s: %s", path, error)
                raise ToolError(f"{path.name} was not saved: {error.strerror}.") from error
            self._on_saved()
        return {"name": args["name"], "replaced": replaced}

    async def _checked(self, args: dict[str, Any], ctx: ToolContext) -> tuple[Path, str]:
        """Check the arguments, and give the file to write with its text."""
        name = args["name"]
        if not _NAME.fullmatch(name):
            raise ToolError(
                f"{name[:80]!r} is no name for a saved tool. Use up to 64 letters, digits and "
                "single underscores, with a letter first."
            )
        path = self._folder / f"{name}.js"
        self._check_place(path, ctx)
        header = {key: values.to_json_data(args[key]) for key in ("description", "input_schema")}
        try:
            source = read_request(values.well_formed(args["source"]), Limits()).source
            text = cell_file.compose(path, header, source)
            tool = cell_file.parse(path, text)
        except Refused as refused:
            raise ToolError(f"Nothing was saved. {refused.error.message}") from refused
        except UnreadableFile as error:
            raise ToolError(f"Nothing was saved. {error}") from error
        compile_schema(name, tool.input_schema, is_strict=True)
        await self._check_syntax(tool.source)
        return path, text

    def _check_place(self, path: Path, ctx: ToolContext) -> None:
        def is_ours(tool: Tool) -> bool:
            return isinstance(tool, SavedTool) and tool.path == path

        taken = ToolError(f"The name {path.stem} is taken. Choose another.")
        if (may_define := scope_of(ctx).may_define) and not may_define(path.stem, is_ours):
            raise taken
        files = list(self._folder.glob("*.[jJ][sS]"))
        # Some file systems take two such names for one.
        namesakes = [file for file in files if file.name.lower() == path.name.lower()]
        if not namesakes and len(files) >= MAX_FILES:
            raise ToolError(f"The library is full, with {MAX_FILES:,} files. Replace one of them.")
        if namesakes and not (namesakes == [path] and _is_saved_cell(path)):
            raise taken

    async def _check_syntax(self, source: str) -> None:
        """Compile the source in a worker, as the host compiles nothing that a model wrote."""
        if (digest := hashlib.sha256(source.encode()).digest()) in self._compiled:
            return
        async with Runtime(limits=Limits(cpu_seconds=2)) as runtime:
            error = (await runtime.run(f"let args; return;{source}")).error
        if error:
            place = f" (line {error.line - 1} of source)" if error.line else ""
            raise ToolError(f"Nothing was saved. {error.message}{place}")
        self._compiled.append(digest)


def _is_saved_cell(path: Path) -> bool:
    """Tell a saved cell from somebody's own file, which is never overwritten."""
    try:
        return path.is_file() and not path.is_symlink() and bool(cell_file.read(path))
    except UnreadableFile:
        return False


def _write(path: Path, text: str) -> None:
    """Write the file whole or not at all, since other replicas may be reading the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
