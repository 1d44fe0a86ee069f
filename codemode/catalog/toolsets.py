"""The tools of one source: the registered ones, or a provider's."""

import threading
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import anyio.to_thread

from codemode.catalog.names import alias_of
from codemode.tools.function import ToolLike, as_tool
from codemode.tools.provider import Provider
from codemode.tools.tool import Tool

if TYPE_CHECKING:
    from codemode.catalog.index import Index

_MAX_INDEXED_INLINE = 50  # More would hold the event loop for over a few milliseconds.


class ToolSet:
    """The tools of one source at one moment. Of two with one name, the first counts."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.by_name: dict[str, Tool] = {}
        for tool in tools:
            self.by_name.setdefault(tool.name, tool)
        self._index: Index | None = None
        self._indexing = threading.Lock()

    async def index(self) -> "Index":
        """Built by the first search, so that a runtime that never searches never pays."""
        if self._index or len(self.by_name) <= _MAX_INDEXED_INLINE:
            return self._index or self._build_index()
        return await anyio.to_thread.run_sync(self._build_index, abandon_on_cancel=True)

    def _build_index(self) -> "Index":
        from codemode.catalog.index import Index  # Slow to load.

        with self._indexing:
            self._index = self._index or Index(self.by_name.values())
            return self._index

    @cached_property
    def by_alias(self) -> dict[str, list[Tool]]:
        aliased: dict[str, list[Tool]] = {}
        for name in sorted(self.by_name):
            if (alias := alias_of(name)) != name:
                aliased.setdefault(alias, []).append(self.by_name[name])
        return aliased

    @classmethod
    def registered(cls, candidates: Iterable[ToolLike], reserved: Iterable[str]) -> "ToolSet":
        if isinstance(candidates, Tool) or callable(candidates):
            raise TypeError(f"tools must be a list, as in Runtime([{candidates!r}]).")
        if not isinstance(candidates, Iterable):
            raise TypeError(
                f"tools must be a list, such as [function] or workspace.tools(), "
                f"not {candidates!r:.100}."
            )
        tool_set = cls(())
        for tool in map(as_tool, candidates):
            if tool.name in reserved:
                raise ValueError(f"The name {tool.name!r} is reserved. Give the tool another.")
            if tool.name in tool_set.by_name:
                raise ValueError(
                    f"Two tools are named {tool.name!r}. Rename one with name=..., or drop it."
                )
            tool_set.by_name[tool.name] = tool
        return tool_set


class ProviderToolSets:
    """A provider's tools, indexed again only when they change."""

    def __init__(self, provider: Provider) -> None:
        if not isinstance(provider, Provider):
            raise TypeError(f"{provider!r} is not an instance of a subclass of Provider.")
        self.provider = provider
        self._listed: tuple[ToolLike, ...] = ()
        self._tool_set = ToolSet(())

    def available(self) -> ToolSet:
        listed = tuple(self.provider.available_tools())
        if listed is not self._listed and listed != self._listed:
            self._tool_set, self._listed = ToolSet(map(as_tool, listed)), listed
        return self._tool_set

    def described(self) -> ToolSet:
        return ToolSet(map(as_tool, self.provider.described_tools()))
