"""Resolves names over registered tools and providers."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeAlias

from codemode._tasks import log
from codemode.tools.function import ToolLike, as_tool
from codemode.tools.provider import Provider
from codemode.tools.tool import Tool

RESERVED_NAMES = ("exec", "wait")
Allow: TypeAlias = Iterable[str] | Callable[[str], bool]

_NOT_IN_IDENTIFIERS = re.compile(r"[^A-Za-z0-9_$]")


def alias_of(name: str) -> str:
    if name.isidentifier():
        return name
    alias = _NOT_IN_IDENTIFIERS.sub("_", name)
    return "_" + alias if alias[0].isdigit() else alias


def nearest(name: str, candidates: Iterable[str]) -> str | None:
    """Guess what a misspelt name meant, whatever its case and separators."""
    by_letters = {_letters(candidate): candidate for candidate in sorted(candidates, reverse=True)}
    wanted = _letters(name[:100])
    close = difflib.get_close_matches(wanted, by_letters, n=1, cutoff=0.7) or sorted(
        (letters for letters in by_letters if len(wanted) > 2 and wanted in letters), key=len
    )
    return by_letters[close[0]] if close else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


class Shelf:
    """The tools of one source at one moment. Of two with one name, the first counts."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.by_name: dict[str, Tool] = {}
        for tool in tools:
            self.by_name.setdefault(tool.name, tool)

    @cached_property
    def by_alias(self) -> dict[str, list[Tool]]:
        aliased: dict[str, list[Tool]] = {}
        for name in sorted(self.by_name):
            if (alias := alias_of(name)) != name:
                aliased.setdefault(alias, []).append(self.by_name[name])
        return aliased

    @classmethod
    def registered(cls, candidates: Iterable[ToolLike]) -> "Shelf":
        if isinstance(candidates, Tool) or callable(candidates):
            raise TypeError(f"tools must be a list, as in Runtime([{candidates!r}]).")
        shelf = cls(())
        for tool in map(as_tool, candidates):
            if tool.name in RESERVED_NAMES:
                raise ValueError(f"The name {tool.name!r} is reserved. Give the tool another.")
            if tool.name in shelf.by_name:
                raise ValueError(f"Two tools are named {tool.name!r}. Rename one with name=...")
            shelf.by_name[tool.name] = tool
        return shelf


class ProviderShelves:
    """A provider's tools, indexed again only when they change."""

    def __init__(self, provider: Provider) -> None:
        if not isinstance(provider, Provider):
            raise TypeError(f"{provider!r} is not an instance of a subclass of Provider.")
        self.provider = provider
        self._listed: tuple[ToolLike, ...] = ()
        self._shelf = Shelf(())

    def available(self) -> Shelf:
        listed = tuple(self.provider.available_tools())
        if listed is not self._listed and listed != self._listed:
            self._shelf, self._listed = Shelf(map(as_tool, listed)), listed
        return self._shelf

    def described(self) -> Shelf:
        return Shelf(map(as_tool, self.provider.described_tools()))


class Catalog:
    """The tools that one session can see: registered ones first, then each provider's."""

    def __init__(
        self,
        registered: Shelf,
        providers: Sequence[ProviderShelves],
        allows: Callable[[str], bool] | None = None,
    ) -> None:
        self._registered = registered
        self.providers = providers
        self._allows = allows

    def narrowed(self, allow: Allow | None, providers: Sequence[ProviderShelves]) -> "Catalog":
        if allow is None and not providers:
            return self
        if isinstance(allow, str):
            raise TypeError(f"allow must be a list of names or a predicate, as in [{allow!r}].")
        allows = allow if allow is None or callable(allow) else frozenset(allow).__contains__
        return Catalog(self._registered, [*self.providers, *providers], allows)

    def resolve(self, name: str) -> Tool | None:
        """Raises what a provider raised, unless another source has the name."""
        if (tool := self._registered.by_name.get(name)) and self._is_allowed(tool):
            return tool
        panics: list[BaseException] = []
        tool = self._find(name, list(self._shelves(ProviderShelves.available, panics.append)))
        if tool is None and panics:
            raise panics[0]
        for panic in panics:
            _log_panic(panic)
        return tool

    def find(self, name: str) -> Tool | None:
        """Like `resolve`, but a provider that panics merely has no tools."""
        return self._find(name, list(self._shelves(ProviderShelves.available)))

    def available(self) -> dict[str, Tool]:
        """Every tool that can be called now, under the name that a cell would write."""
        return self._by_cell_name(list(self._shelves(ProviderShelves.available)))

    def described(self) -> dict[str, Tool]:
        return self._by_cell_name(list(self._shelves(ProviderShelves.described)))

    def cell_name(self, tool: Tool) -> str:
        alias = alias_of(tool.name)
        holder = tool if alias == tool.name else self.find(alias)
        return alias if holder and holder.name == tool.name else tool.name

    def _shelves(
        self,
        read: Callable[[ProviderShelves], Shelf],
        on_panic: Callable[[BaseException], None] | None = None,
    ) -> Iterator[Shelf]:
        yield self._registered
        for provider in self.providers:
            try:
                shelf = read(provider)
            except KeyboardInterrupt:
                raise
            except BaseException as panic:
                (on_panic or _log_panic)(panic)
            else:
                yield shelf

    def _find(self, name: str, shelves: list[Shelf]) -> Tool | None:
        # Every exact name comes before any alias, so that an alias never hides a tool.
        exact = [shelf.by_name[name] for shelf in shelves if name in shelf.by_name]
        aliased = (tool for shelf in shelves for tool in shelf.by_alias.get(name, ()))
        return next(filter(self._is_allowed, exact), None) or next(
            filter(self._is_allowed, aliased), None
        )

    def _by_cell_name(self, shelves: list[Shelf]) -> dict[str, Tool]:
        winners = Shelf(tool for shelf in shelves for tool in shelf.by_name.values())
        named = {}
        for name, tool in winners.by_name.items():
            if self._is_allowed(tool):
                alias = alias_of(name)
                named[alias if alias == name or self._find(alias, shelves) is tool else name] = tool
        return dict(sorted(named.items()))

    def _is_allowed(self, tool: Tool) -> bool:
        return self._allows is None or bool(self._allows(tool.name))


def _log_panic(panic: BaseException) -> None:
    log.error("A provider failed to list its tools", exc_info=panic)
