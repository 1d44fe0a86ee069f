"""Where tools come from: the registered ones, and providers, which are started and closed here."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import anyio

from codemode._core.catalog.names import alias_of
from codemode._core.tools.function import ToolLike, as_tool
from codemode._core.tools.provider import Provider
from codemode._core.tools.tool import Tool
from codemode._core.util.spelling import Spellings
from codemode._core.util.steps import in_steps
from codemode._core.util.tasks import log

if TYPE_CHECKING:
    from codemode._core.catalog.index import Index

_MAX_INDEXED_INLINE = 50  # More would hold the event loop for over a few milliseconds.


class ToolSet:
    """The tools of one source at one moment. Of two with one name, the first counts."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.by_name: dict[str, Tool] = {}
        for tool in tools:
            self.by_name.setdefault(tool.name, tool)
        self._index: Index | None = None
        self._indexing: anyio.Lock | None = None

    async def index(self) -> "Index":
        """Built by the first search, so that a runtime that never searches never pays."""
        if not self._index and len(self.by_name) > _MAX_INDEXED_INLINE:
            self._indexing = self._indexing or anyio.Lock()
            async with self._indexing:
                self._index = self._index or await in_steps(self._new_index)
        self._index = self._index or self._new_index()
        return self._index

    def _new_index(self) -> "Index":
        from codemode._core.catalog.index import Index  # Slow to load.

        return Index(self.by_name.values())

    def by_likeness(self, name: str) -> Iterator[Tool]:
        """Every tool, beginning with those whose names look most like `name`."""
        alike = dict.fromkeys(self._spellings.like(name))
        yield from map(self.by_name.__getitem__, alike)
        yield from (tool for each, tool in self.by_name.items() if each not in alike)

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self.by_name)

    @cached_property
    def by_alias(self) -> dict[str, list[Tool]]:
        aliased: dict[str, list[Tool]] = {}
        for name in sorted(self.by_name):
            if (alias := alias_of(name)) != name:
                aliased.setdefault(alias, []).append(self.by_name[name])
        return aliased

    @cached_property
    def approval_rules(self) -> list[object]:
        rules = (tool.approval for tool in self.by_name.values() if callable(tool.approval))
        return list({id(rule): rule for rule in rules}.values())

    @cached_property
    def has_undo(self) -> bool:
        return any(tool.undo for tool in self.by_name.values())

    @cached_property
    def by_source(self) -> dict[str, list[Tool]]:
        """Those that are named `<source>__<tool>`."""
        sources: dict[str, list[Tool]] = {}
        for name, tool in self.by_name.items():
            source, _, rest = name.partition("__")
            if source and rest:
                sources.setdefault(source, []).append(tool)
        return sources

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
        self._was_started: bool | None = None
        self._tool_set = ToolSet(())

    def available(self) -> ToolSet:
        """What the provider lists now, and what it described, which the model expects to call."""
        provider = self.provider
        listed = tuple(provider.available_tools())
        has_changed = listed is not self._listed and listed != self._listed
        if has_changed or self._was_started != provider._is_started:
            described = () if provider._lists_every_tool else provider.described_tools()
            self._tool_set = ToolSet(map(as_tool, (*listed, *described)))
            self._listed, self._was_started = listed, provider._is_started
        return self._tool_set

    def described(self) -> ToolSet:
        return ToolSet(map(as_tool, self.provider.described_tools()))


class Providers:
    """Starts and closes the providers of a runtime or a session."""

    def __init__(self, providers: Iterable[Provider]) -> None:
        self.tool_sets = [ProviderToolSets(provider) for provider in providers]
        self._started: list[Provider] = []
        self._starting: anyio.Lock | None = None

    @property
    def are_started(self) -> bool:
        return len(self._started) == len(self.tool_sets)

    async def start(self) -> None:
        """In order and in the caller's task, so that a provider may hold a task group open."""
        if self.are_started:
            return
        self._starting = self._starting or anyio.Lock()
        async with self._starting:
            for tool_sets in self.tool_sets[len(self._started) :]:
                await tool_sets.provider._acquire()
                self._started.append(tool_sets.provider)

    async def aclose(self) -> None:
        """Close every provider, whatever any of them raises."""
        if not self._started:
            return
        provider = self._started.pop()
        try:
            await provider._release()
        except Exception:
            log.exception("Provider %r failed to close", provider)
        finally:
            await self.aclose()
