"""Has a cell's workflow run each of its calls as an activity, when the session allows that."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

import anyio

from codemode import Limits, StorageError, ToolCall
from codemode._core.catalog.catalog import Catalog
from codemode._core.interface import Outcome, Paused, Prior
from codemode.temporal import codec
from codemode.temporal.channel import Channel, key_of
from codemode.temporal.messages import TOO_LONG

_MAX_ASKED_BYTES = 2_000_000
"""Of the approvals in one pause. Each enters the history twice more, and no room is held for it."""


class Turns:
    """Keeps an "exclusive" call apart from those of the session's other cells, on any worker.

    The cell's own lock lets in only shared calls or one alone, so its calls have one turn together.
    A turn belongs to the cell, and outlasts a host that stops, as its calls do.
    """

    def __init__(self, take: Callable[[str], Awaitable[None]]) -> None:
        self._take, self._changing, self._calls = take, anyio.Lock(), 0

    @asynccontextmanager
    async def held(self, *, alone: bool) -> AsyncIterator[None]:
        async with self._changing:
            if not self._calls:
                await self._take("alone" if alone else "shared")
            self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
        # Not after a cancellation, since the activity may still be running.
        with suppress(StorageError):  # The outcome must reach the cell, whose end frees the turn.
            async with self._changing:
                if not self._calls:
                    await self._take("")


class RemoteCalls:
    def __init__(
        self,
        channel: Channel,
        catalog: Catalog,
        task_queues: Mapping[str, str],
        limits: Limits,
        turns: Turns | None,
    ) -> None:
        self._channel, self._catalog, self._task_queues = channel, catalog, task_queues
        self._room, self._turns = str(codec.room_for_outcome(limits)), turns
        self._asked_bytes = 0

    async def __call__(
        self, call: ToolCall, prior: Prior, ordinal: int
    ) -> tuple[Outcome, tuple[Any, ...]]:
        tool = self._catalog.find(prior.approval.tool if prior.approval else call.name)
        key = key_of(int(call.id.rpartition("-")[2]), is_decided=prior.decision is not None)
        queue = self._task_queues.get(tool.name, "") if tool else ""
        retry = "idempotent" if tool and tool.idempotent else ""
        order = call.name[:200], queue, retry, codec.write_call(call, prior, ordinal), self._room
        alone = tool is not None and tool.concurrency == "exclusive"
        async with self._turns.held(alone=alone) if self._turns else nullcontext():
            text = await self._channel.outcome(key, *order)
        outcome, decided = codec.read_outcome(text, call)
        if isinstance(outcome, Paused):
            self._asked_bytes += len(text)
            if self._asked_bytes > _MAX_ASKED_BYTES:
                return codec.read_outcome(TOO_LONG, call)
        return outcome, decided
