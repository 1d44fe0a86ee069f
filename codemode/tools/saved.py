"""A tool whose body is JavaScript, which runs in the worker of the cell that calls it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from codemode.tools.tool import Schema, Tool, ToolContext, ToolError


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

    def with_defaults(self, arguments: Any) -> Any:
        """The declaration promises them, and the body has no signature to supply them."""
        schema = self.input_schema
        fields = schema.get("properties") if isinstance(schema, Mapping) else None
        if not (isinstance(arguments, dict) and isinstance(fields, dict)):
            return arguments
        return arguments | {
            name: field["default"]
            for name, field in fields.items()
            if name not in arguments and isinstance(field, dict) and "default" in field
        }

    async def _refuse(self, arguments: Any, ctx: ToolContext) -> None:
        raise ToolError(f"{self.name} is a saved cell. Call it from a cell.")
