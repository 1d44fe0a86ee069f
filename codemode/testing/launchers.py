"""Lets one launcher serve runtime after runtime, each with its own tools and event loop."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from codemode.runtime import Runtime
from codemode.sandbox.host.pool import WorkerPool
from codemode.tools.function import ToolLike

_MAX_IDLE = 4


class Launchers:
    """Lends each to one runtime at a time, so a second starts only if two cells overlap."""

    def __init__(self) -> None:
        self._idle: dict[int, list[WorkerPool]] = {}

    @property
    def idle(self) -> list[WorkerPool]:
        """This process's own: a forked copy of the host must leave its parent's alone."""
        return self._idle.setdefault(os.getpid(), [])

    async def aclose(self) -> None:
        while self.idle:
            await self.idle.pop().aclose()


class BorrowingRuntime(Runtime):
    def __init__(self, launchers: Launchers, tools: Iterable[ToolLike], **options: Any) -> None:
        super().__init__(tools, **options)
        self._launchers = launchers

    def _new_pool(self) -> WorkerPool:
        return _BorrowedPool(self._launchers.idle)


class _BorrowedPool(WorkerPool):
    """Takes over an idle pool's processes, and hands them on in place of closing them."""

    def __init__(self, idle: list[WorkerPool]) -> None:
        super().__init__(fork=True, required=frozenset())
        self._idle = idle
        with suppress(IndexError):  # No check first, since other threads take from it too.
            _move(idle.pop(), self)

    async def aclose(self) -> None:
        launcher = self._launcher
        # Orders that are still unsent belong to a task of this event loop.
        if (
            launcher
            and launcher.is_alive()
            and not launcher._writer
            and len(self._idle) < _MAX_IDLE
        ):
            _move(self, keeper := WorkerPool(fork=True, required=frozenset()))
            self._idle.append(keeper)
        await super().aclose()


def _move(giver: WorkerPool, taker: WorkerPool) -> None:
    taker._launcher, giver._launcher = giver._launcher, None
    taker._spares, giver._spares = giver._spares, taker._spares
    taker._ids, taker.isolation = giver._ids, giver.isolation
