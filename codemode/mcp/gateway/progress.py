"""Tells a waiting client that its cell is alive, and what it is doing."""

import itertools
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import anyio

from codemode.cells.events import Event

Report: TypeAlias = Callable[[float, float | None, str], Awaitable[None]]

_BEAT_SECONDS = 2
_PAUSE_SECONDS = 0.1
_MAX_MESSAGE = 500


class Progress:
    """Of one cell. Hearing never blocks, so a slow client cannot hold the cell up."""

    def __init__(self) -> None:
        self._calls = 0
        self._notice: str | None = None
        self._noticed = anyio.Event()

    def hear(self, event: Event) -> None:
        if event.kind == "call_ended":
            self._calls += 1
        elif event.kind == "notify" and event.text:
            self._notice = event.text[:_MAX_MESSAGE]
            self._noticed.set()

    async def send(self, report: Report) -> None:
        """Until cancelled: at each beat, and sooner after a `notify`."""
        for count in itertools.count(1):
            with anyio.move_on_after(_BEAT_SECONDS):
                await self._noticed.wait()
            notice, self._notice, self._noticed = self._notice, None, anyio.Event()
            await report(count, None, notice or f"Running. Tool calls so far: {self._calls}.")
            await anyio.sleep(_PAUSE_SECONDS)
