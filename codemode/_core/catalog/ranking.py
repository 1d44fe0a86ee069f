"""Puts tools in order for a query: by words alone, or with a ranker once that is ready."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import anyio

from codemode._core.catalog.toolsets import ToolSet
from codemode._core.tools.tool import Tool
from codemode._core.util.tasks import Tasks, log

RETRY_SECONDS = 60
QUERY_SECONDS = 10

_NOT_READY = "Ranked by words alone, as search by meaning is not ready yet."
_FAILED = "Ranked by words alone, as search by meaning is not available."
_MAX_REASON = 300


class Ranker(ABC):
    """The base of the rankers in `codemode.search`."""

    _name: str
    _wait_seconds: float | None

    @abstractmethod
    async def _load(self) -> None:
        """Get the model, unless it has it."""

    @abstractmethod
    async def _prepare(self, tools: Sequence[Tool], turn: anyio.Lock) -> Any:
        """What `_order` needs to know of these tools. Each piece of heavy work holds `turn`."""

    @abstractmethod
    async def _order(
        self, query: str, prepared: Sequence[Any], by_words: Sequence[float]
    ) -> Iterable[int]:
        """The places of the matches, best first, among all the prepared tools in a row."""


class Ranked(NamedTuple):
    tools: Iterator[Tool]
    """Best first. Some come twice."""
    note: str
    """For the model, if the ranker could not be used."""


@dataclass(slots=True)
class _Preparation:
    ended: anyio.Event = field(default_factory=anyio.Event)
    result: Any = None


class Ranking:
    """A runtime's use of its ranker, which prepares each set of tools in the background."""

    def __init__(self, ranker: Ranker | None) -> None:
        if not isinstance(ranker, Ranker | None):
            raise TypeError(f"search is codemode.search.Semantic() or None, not {ranker!r:.100}.")
        self._ranker = ranker
        self.restart()

    def restart(self) -> None:
        """Forget work under way, as a forked copy of the host must."""
        self._tasks = Tasks()
        self._preparations = WeakKeyDictionary[ToolSet, _Preparation]()
        self._turn: anyio.Lock | None = None
        self._failure, self._retry_at = "", 0.0

    async def aclose(self) -> None:
        await self._tasks.aclose()

    def prepare(self, tool_sets: Iterable[ToolSet]) -> list[_Preparation]:
        """Begin on those that are new. After a failure, nothing begins for a while."""
        if self._ranker is None:
            return []
        preparations = []
        for tool_set in (each for each in tool_sets if each.by_name):
            if (preparation := self._preparations.get(tool_set)) is None:
                preparation = _Preparation()
                if time.monotonic() < self._retry_at:
                    preparation.ended.set()
                else:
                    self._preparations[tool_set] = preparation
                    self._tasks.spawn(partial(self._prepare, self._ranker, tool_set, preparation))
            preparations.append(preparation)
        return preparations

    async def summary(self, tool_sets: Iterable[ToolSet]) -> str:
        """For a person: what ranks these tools, once that is known."""
        if self._ranker is None:
            return "BM25"
        for preparation in self.prepare(tool_sets):
            await preparation.ended.wait()
        name = self._ranker._name
        return f"BM25, since {name} failed" if self._failure else f"semantic ({name}) with BM25"

    async def ranked(self, query: str, tool_sets: Sequence[ToolSet]) -> Ranked:
        """Tools of that name come first, whatever the ranker makes of the rest."""
        from codemode._core.catalog.index import named, scored  # Slow to load.

        preparations = self.prepare(tool_sets)
        indexes = [await tool_set.index() for tool_set in tool_sets]
        tools = list(itertools.chain.from_iterable(index.tools for index in indexes))
        scores = scored(query, indexes)
        order: Iterable[int] | str = ""
        if self._ranker and preparations:
            order = await self._by_meaning(self._ranker, query, preparations, scores)
        note = order if isinstance(order, str) else ""
        if isinstance(order, str):
            matches = itertools.compress(range(len(tools)), scores)
            order = sorted(matches, key=scores.__getitem__, reverse=True)
        return Ranked(itertools.chain(named(query, indexes), map(tools.__getitem__, order)), note)

    async def _by_meaning(
        self, ranker: Ranker, query: str, preparations: list[_Preparation], scores: list[float]
    ) -> Iterable[int] | str:
        """The order, or why there is none."""
        with anyio.move_on_after(ranker._wait_seconds):
            for preparation in preparations:
                await preparation.ended.wait()
        if not all(preparation.ended.is_set() for preparation in preparations):
            return _NOT_READY
        prepared = [preparation.result for preparation in preparations]
        if any(result is None for result in prepared):
            return _FAILED
        try:
            with anyio.fail_after(QUERY_SECONDS):
                order = await ranker._order(query, prepared, scores)
        except Exception as error:
            self._fail(ranker, error)
            return _FAILED
        self._failure = ""
        return order

    async def _prepare(self, ranker: Ranker, tool_set: ToolSet, preparation: _Preparation) -> None:
        turn = self._turn = self._turn or anyio.Lock()
        self._tasks.spawn(tool_set.index)  # While the model loads.
        try:
            async with turn:
                if time.monotonic() < self._retry_at:
                    return
                await ranker._load()
            preparation.result = await ranker._prepare((await tool_set.index()).tools, turn)
        except Exception as error:
            self._retry_at = time.monotonic() + RETRY_SECONDS
            self._fail(ranker, error)
        finally:
            if preparation.result is None:
                self._preparations.pop(tool_set, None)
            preparation.ended.set()

    def _fail(self, ranker: Ranker, error: Exception) -> None:
        reason = " ".join(f"{type(error).__name__}: {error}".split())[:_MAX_REASON]
        if not self._failure:
            log.warning("Search uses words alone, since %s failed. %s", ranker._name, reason)
        self._failure = reason
