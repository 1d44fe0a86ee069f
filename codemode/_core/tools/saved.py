"""A tool whose body is JavaScript, which runs in the worker of the cell that calls it."""

from pathlib import Path
from typing import Any

from codemode._core.tools.tool import Schema, Tool, ToolContext, ToolError


class SavedTool(Tool):
    def __init__(
        self,
        path: Path,
        source: str,
        *,
        description: str,
        input_schema: Schema,
        output_schema: Schema | None = None,
    ) -> None:
        super().__init__(
            path.stem, description, input_schema, self._refuse, output_schema=output_schema
        )
        self.path, self.source = path, source

    async def _refuse(self, arguments: Any, ctx: ToolContext) -> None:
        raise ToolError(f"{self.name} is a saved cell. Call it from a cell.")
