"""Lets one launcher serve runtime after runtime, each with its own tools and event loop."""

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from codemode import Runtime, ToolLike
from codemode._core.interface import Launcher, WorkerPool
from codemode.integrations._standalone import converted

_MAX_IDLE = 4


class Launchers:
    """Lends each to one runtime at a time, so a second starts only if two cells overlap."""

    def __init__(self) -> None:
        self._idle: dict[int, list[Launcher]] = {}

    @property
    def idle(self) -> list[Launcher]:
        """This process's own: a forked copy of the host must leave its parent's alone."""
        return self._idle.setdefault(os.getpid(), [])

    async def aclose(self) -> None:
        while self.idle:
            await self.idle.pop().aclose()


class BorrowingRuntime(Runtime):
    def __init__(self, launchers: Launchers, tools: Iterable[ToolLike], **options: Any) -> None:
        super().__init__(converted(tools), **options)
        self._launchers = launchers

    def _new_pool(self) -> WorkerPool:
        return _BorrowedPool(self._launchers.idle)


class _BorrowedPool(WorkerPool):
    """Takes over an idle launcher, and hands it on in place of closing it."""

    def __init__(self, idle: list[Launcher]) -> None:
        launcher = None
        with suppress(IndexError):  # No check first, since other threads take from it too.
            launcher = idle.pop()
        super().__init__(fork=True, required=frozenset(), launcher=launcher)
        self._idle = idle

    async def aclose(self) -> None:
        if len(self._idle) < _MAX_IDLE and (launcher := self.detach()):
            self._idle.append(launcher)
        await super().aclose()
