"""Resolves names over registered tools and providers, and says what the model is shown."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self, TypeAlias

from codemode._core.catalog.description import SEARCH_TOOL, Description, describe_exec
from codemode._core.catalog.names import VENDOR_NAME, alias_of
from codemode._core.catalog.ranking import Ranking
from codemode._core.catalog.search import Found, Query, search_tool
from codemode._core.catalog.sources import from_source, sources_in
from codemode._core.catalog.toolsets import ProviderToolSets, ToolSet
from codemode._core.limits import Limits
from codemode._core.tools.function import ToolLike
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import InvalidArguments, Tool
from codemode._core.util.spelling import MAX_COMPARED
from codemode._core.util.tasks import log

Allow: TypeAlias = Iterable[str] | Callable[[str], bool]


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """How tools are put to the model."""

    exec_name: str
    wait_name: str
    max_tokens: int = 0
    can_yield: bool = True
    keeps_variables: bool = False

    def __post_init__(self) -> None:
        for name in self.reserved_names:
            if not (isinstance(name, str) and VENDOR_NAME.fullmatch(name)):
                raise ValueError(f"{name!r} is no name for a tool: use letters, digits, _ and -.")
        if self.exec_name == self.wait_name:
            raise ValueError("exec_name and wait_name must differ.")
        if not isinstance(self.keeps_variables, bool):
            raise TypeError(f"keep_variables is True or False, not {self.keeps_variables!r}.")

    @property
    def reserved_names(self) -> tuple[str, str]:
        return self.exec_name, self.wait_name

    def within(self, limits: Limits) -> Self:
        can_yield = limits.yield_seconds is not None
        return replace(self, max_tokens=limits.max_description_tokens, can_yield=can_yield)


def _checked(allow: Allow) -> Callable[[str], bool] | frozenset[str]:
    if isinstance(allow, str | Tool):  # As a predicate, a tool would be run with every name.
        name = allow.name if isinstance(allow, Tool) else allow
        raise TypeError(f"allow must be a list of names or a predicate, as in [{name!r}].")
    if callable(allow):
        return allow
    names = list(allow)
    if strays := [name for name in names if not isinstance(name, str)]:
        raise TypeError(f"allow takes the names of tools, as strings, not {strays[0]!r:.100}.")
    return frozenset(names)


class Catalog:
    """The tools that one session can see: registered ones first, then each provider's."""

    def __init__(
        self,
        registered: ToolSet,
        providers: Sequence[ProviderToolSets],
        layout: Layout,
        ranking: Ranking | None = None,
        allows: Callable[[str], bool] | frozenset[str] | None = None,
    ) -> None:
        self._registered = registered
        self.providers = sorted(providers, key=lambda each: each.provider._goes_last)
        self.layout, self.ranking = layout, ranking or Ranking(None)
        self._allows = allows
        self._description: Description | None = None

    def extended(self, tools: Iterable[ToolLike]) -> "Catalog":
        """With more registered tools."""
        everything = [*self._registered.by_name.values(), *tools]
        registered = ToolSet.registered(everything, self.layout.reserved_names)
        return Catalog(registered, self.providers, self.layout, self.ranking, self._allows)

    def narrowed(
        self, allow: Allow | None, providers: Sequence[ProviderToolSets], layout: Layout
    ) -> "Catalog":
        if allow is None and not providers and layout == self.layout:
            return self
        allows = None if allow is None else _checked(allow)
        providers = [*self.providers, *providers]
        return Catalog(self._registered, providers, layout, self.ranking, allows)

    @property
    def description(self) -> Description:
        """It is fixed once the providers have started."""
        if self._description:
            return self._description
        description = describe_exec(
            self._by_cell_name(list(self._tool_sets(ProviderToolSets.described))),
            max_tokens=self.layout.max_tokens,
            has_providers=bool(self.providers),
            has_mcp_types=any(each.provider._may_be_mcp for each in self.providers),
            wait_name=self.layout.wait_name if self.layout.can_yield else None,
            keeps_variables=self.layout.keeps_variables,
        )
        if all(tool_sets.provider._is_started for tool_sets in self.providers):
            self._description = description
        return description

    def resolve(self, name: str) -> Tool | None:
        """Raises what a provider raised, unless another source has the name."""
        if (tool := self._registered.by_name.get(name)) and self._allows_name(tool.name):
            return tool
        panics: list[BaseException] = []
        tool = self._find(name, list(self._tool_sets(ProviderToolSets.available, panics.append)))
        if tool is None and panics:
            raise panics[0]
        for panic in panics:
            _log_panic(panic)
        return tool

    def find(self, name: str) -> Tool | None:
        """Like `resolve`, but a provider that panics merely has no tools."""
        return self._find(name, list(self._tool_sets(ProviderToolSets.available)))

    def can_never_have(self, name: str) -> bool:
        """A provider may yet supply a name, and a predicate may come to allow one."""
        return not (self.may_come(name) or callable(self._allows) or self.find(name))

    def may_come(self, name: str) -> bool:
        return any(each.provider._may_supply(name) for each in self.providers)

    def every_name(self) -> list[str]:
        """List every tool, whatever `allow` says."""
        tool_sets = self._tool_sets(ProviderToolSets.available)
        return [SEARCH_TOOL, *(name for tool_set in tool_sets for name in tool_set.by_name)]

    def approval_rules(self) -> list[object]:
        """List the rules of every tool, whatever `allow` says: another session may use them."""
        if not self.providers:
            return self._registered.approval_rules
        tool_sets = self._tool_sets(ProviderToolSets.available, lambda panic: None)
        rules = [rule for each in self.providers for rule in each.provider._approval_rules]
        return rules + [rule for tool_set in tool_sets for rule in tool_set.approval_rules]

    @property
    def has_undo(self) -> bool:
        tool_sets = self._tool_sets(ProviderToolSets.available, lambda panic: None)
        return any(tool_set.has_undo for tool_set in tool_sets)

    def for_model_alone(self) -> list[str]:
        """Name the tools that no cell may call."""
        tool_sets = list(self._tool_sets(ProviderToolSets.available))
        tools = (tool for tool_set in tool_sets for tool in tool_set.by_name.values())
        return [
            t.name for t in tools if t.callers == "model" and self._find(t.name, tool_sets) is t
        ]

    def is_saved_cell(self, name: str) -> bool:
        """A fault in `allow` is left for the call itself to meet."""
        with suppress(Exception):
            has_library = any(each.provider._goes_last for each in self.providers)
            return has_library and isinstance(self.find(name), SavedTool)
        return False

    def why_missing(self, name: str) -> str | None:
        reasons = (each.provider._why_missing(name) for each in self.providers)
        return next(filter(None, reasons), None) if self._allows_name(name) else None

    def may_define(self, name: str, is_own: Callable[[Tool], bool]) -> bool:
        """Whether a new tool would hide none but its author's own, counting those not allowed."""
        namesakes = [
            tool
            for tool_set in self._tool_sets(ProviderToolSets.available)
            for tool in (tool_set.by_name.get(name), *tool_set.by_alias.get(name, ()))
            if tool
        ]
        is_reserved = name in (SEARCH_TOOL, *self.layout.reserved_names)
        return not is_reserved and all(is_own(t) and self._is_allowed(t) for t in namesakes)

    def available(self) -> dict[str, Tool]:
        """Every tool that can be called now, under the name that a cell would write."""
        tool_sets = list(self._tool_sets(ProviderToolSets.available))
        return self._with_search(self._by_cell_name(tool_sets))

    def resembling(self, name: str) -> dict[str, Tool]:
        """Like `available`, but of a large source only the few names that look most like `name`."""
        tool_sets = list(self._tool_sets(ProviderToolSets.available))
        found: dict[str, Tool] = {}
        for tool_set in tool_sets:
            allowed = filter(self._is_for_cells, tool_set.by_likeness(name))
            for tool in itertools.islice(allowed, MAX_COMPARED + 1):
                found.setdefault(self._cell_name(tool, tool_sets), tool)
        return self._with_search(dict(sorted(found.items())))

    def allows(self, name: str) -> bool:
        """Whether `allow` lets a tool of this name be seen, whether or not there is one now."""
        return name == SEARCH_TOOL or self._allows_name(name)

    def cell_name(self, tool: Tool) -> str:
        return self._cell_name(tool, list(self._tool_sets(ProviderToolSets.available)))

    def prepare_search(self) -> None:
        """Have the ranker begin on these tools, so that the first search need not wait."""
        self.ranking.prepare(self._tool_sets(ProviderToolSets.available))

    async def ranker_summary(self) -> str:
        return await self.ranking.summary(list(self._tool_sets(ProviderToolSets.available)))

    def _with_search(self, tools: dict[str, Tool]) -> dict[str, Tool]:
        if SEARCH_TOOL not in tools and self._search_tool:
            tools[SEARCH_TOOL] = self._search_tool
        return tools

    @cached_property
    def _search_tool(self) -> Tool | None:
        """It exists only where something can be deferred, whatever `allow` says of its name."""
        can_defer = bool(self.providers) or self.description.is_partial
        return search_tool(self._search, self._is_told) if can_defer else None

    def _is_told(self, instructions: str) -> bool:
        return instructions in self.description.instructions

    async def _search(self, query: Query) -> Found:
        tool_sets = list(self._tool_sets(ProviderToolSets.available))
        within: dict[Tool, None] = {}
        if query.source:
            within = dict.fromkeys(from_source(query.source, tool_sets, self._is_for_cells))
        if not within and (query.source or not query.text):
            fault = (
                f"there is no source {query.source!r:.100}" if query.source else "query is blank"
            )
            raise InvalidArguments(f"{fault}. {sources_in(tool_sets, self._is_for_cells)}")
        tools, note = iter(within), ""
        if query.text:
            tools, note = await self.ranking.ranked(query.text, tool_sets)
        found: dict[Tool, None] = {}
        for tool in filter(within.__contains__, tools) if within else tools:
            if self._is_for_cells(tool) and self._find(tool.name, tool_sets) is tool:
                found[tool] = None
                if len(found) > query.end:
                    break
        page = list(found)[query.offset : query.end]
        named = {self._cell_name(tool, tool_sets): tool for tool in page}
        return Found(named, len(found) > query.end, note)

    def _tool_sets(
        self,
        read: Callable[[ProviderToolSets], ToolSet],
        on_panic: Callable[[BaseException], None] | None = None,
    ) -> Iterator[ToolSet]:
        yield self._registered
        for provider in self.providers:
            try:
                tool_set = read(provider)
            except KeyboardInterrupt:
                raise
            except BaseException as panic:
                (on_panic or _log_panic)(panic)
            else:
                yield tool_set

    def _find(self, name: str, tool_sets: list[ToolSet]) -> Tool | None:
        # Every exact name comes before any alias, so that an alias never hides a tool.
        exact = [tool_set.by_name[name] for tool_set in tool_sets if name in tool_set.by_name]
        aliased = (tool for tool_set in tool_sets for tool in tool_set.by_alias.get(name, ()))
        tool = next(filter(self._is_allowed, itertools.chain(exact, aliased)), None)
        return self._search_tool if tool is None and name == SEARCH_TOOL else tool

    def _cell_name(self, tool: Tool, tool_sets: list[ToolSet]) -> str:
        alias = alias_of(tool.name)
        holder = tool if alias == tool.name else self._find(alias, tool_sets)
        return alias if holder and holder.name == tool.name else tool.name

    def _by_cell_name(self, tool_sets: list[ToolSet]) -> dict[str, Tool]:
        winners = ToolSet(tool for tool_set in tool_sets for tool in tool_set.by_name.values())
        allowed = filter(self._is_for_cells, winners.by_name.values())
        named = {self._cell_name(tool, tool_sets): tool for tool in allowed}
        return dict(sorted(named.items()))

    def _is_for_cells(self, tool: Tool) -> bool:
        return tool.callers != "model" and self._allows_name(tool.name)

    def _is_allowed(self, tool: Tool) -> bool:
        return self._allows_name(tool.name)

    def _allows_name(self, name: str) -> bool:
        if callable(self._allows):
            return bool(self._allows(name))
        return self._allows is None or name in self._allows


def _log_panic(panic: BaseException) -> None:
    log.error("A provider failed to list its tools", exc_info=panic)
