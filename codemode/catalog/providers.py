"""Starts and closes the providers of a runtime or a session."""

from collections.abc import Iterable

import anyio

from codemode._util.tasks import log
from codemode.catalog.toolsets import ProviderToolSets
from codemode.tools.provider import Provider


class Providers:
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
