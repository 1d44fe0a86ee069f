"""Makes catalogs of a framework's tools."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from codemode.catalog.catalog import Catalog, Layout
from codemode.catalog.toolsets import ToolSet
from codemode.formats.neutral import Spec
from codemode.formats.offer import cell_specs
from codemode.integrations._run import forward, is_gated
from codemode.tools.tool import Tool


@dataclass(frozen=True)
class Nested:
    """A framework's tool as cells see it."""

    name: str
    description: str
    input_schema: dict[str, Any]
    output_schema: dict[str, Any] | None = None
    is_exclusive: bool = False


def cannot_nest(name: str, reason: str) -> ValueError:
    return ValueError(
        f"Tool {name!r} cannot be called from a cell: {reason}. "
        "Give it to the agent directly, beside exec."
    )


def specs_of(catalog: Catalog) -> list[Spec]:
    return cell_specs(catalog.layout, catalog.description.text)


class Catalogs:
    """Cached by content, since a framework may list its tools anew at each step."""

    def __init__(self, layout: Layout) -> None:
        self._build = lru_cache(32)(partial(_build, layout))

    def of(self, tools: Iterable[Nested]) -> Catalog:
        return self._build(json.dumps(list(map(vars, tools)), default=str))


def _build(layout: Layout, listing: str) -> Catalog:
    tools = [_as_tool(Nested(**fields)) for fields in json.loads(listing)]
    return Catalog(ToolSet.registered(tools, layout.reserved_names), [], layout)


def _as_tool(nested: Nested) -> Tool:
    return Tool(
        nested.name,
        nested.description,
        nested.input_schema,
        partial(forward, nested.name),
        approval=is_gated,
        output_schema=nested.output_schema,
        concurrency="exclusive" if nested.is_exclusive else "cell",
    )
