"""Storage that is kept in workflows: a session's values in one, and each journal in its cell's."""

import json
import os
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import anyio
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowExecutionStatus,
)
from temporalio.common import WorkflowIDConflictPolicy

from codemode._core.interface import Storage, StoreFull, cost_of
from codemode._core.interface import StoredLog as Log
from codemode.temporal.channel import Channel, Replaced
from codemode.temporal.codec import workflow_id
from codemode.temporal.messages import (
    BATCH_CHARACTERS,
    FULL,
    SESSION,
    STORED,
    Attempt,
    SessionStart,
    Write,
    digest,
)
from codemode.temporal.rpc import NotFound, until_taken, update_with_start, with_retries

_OPEN = WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.025, 1


class SessionStorage:
    """The part of `Storage` that cells share. A cell writes its own journal through its channel."""

    is_durable = True

    def __init__(self, client: Client, task_queue: str) -> None:
        self._client, self._task_queue = client, task_queue

    async def load(self, session_id: str, key: str) -> bytes:
        text = await self._query(session_id, "", "load", json.dumps(key))
        return b64decode(text or "")

    async def store_all(
        self,
        session_id: str,
        values: Mapping[str, bytes],
        *,
        max_bytes: int,
        only_if: tuple[str, bytes] | None = None,
    ) -> bool:
        kept = {json.dumps(key): (_text(new), cost_of(key, new)) for key, new in values.items()}
        if sum(cost for _, cost in kept.values()) > max_bytes:
            raise StoreFull  # It might not even fit in a message.
        condition = [json.dumps(only_if[0]), digest(_text(only_if[1]))] if only_if else []
        outcome = await self._update(session_id, "store", Write(kept, max_bytes, condition))
        if outcome == FULL:
            raise StoreFull
        return bool(outcome == STORED)

    async def list_cell(
        self, session_id: str, cell_id: str, state: str, keep_seconds: float
    ) -> None:
        await self._update(session_id, "list_cell", cell_id, state, keep_seconds)

    async def take_turn(self, session_id: str, cell_id: str, turn: str) -> None:
        delay = _FIRST_DELAY_SECONDS
        while ahead := await self._update(session_id, "take_turn", cell_id, turn):
            if await self.is_open(session_id, ahead[0]):
                await anyio.sleep(delay := min(2 * delay, _MAX_DELAY_SECONDS))
            else:  # Its workflow was stopped from outside.
                await self._update(session_id, "take_turn", ahead[0], "")

    async def names(self, session_id: str, state: str) -> list[str]:
        return [id for id, _ in await self._query(session_id, "", "cells", state) or []]

    async def latest(self, session_id: str, state: str, count: int) -> list[tuple[str, float]]:
        cells = await self._query(session_id, "", "cells", state) or []
        return [(id, expiry) for id, expiry in reversed(cells[-count:])]

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        """A journal only grows, so its pages fit together."""
        text = ""
        while found := await self._query(session_id, name, "journal", len(text)):
            state, page = found
            text += page
            if len(page) < BATCH_CHARACTERS:
                return Log(text.splitlines()[start:], state, "alive") if text else None
        return None

    async def is_open(self, session_id: str, cell_id: str) -> bool:
        """A workflow that was terminated or cancelled from outside still answers queries."""
        handle = self._client.get_workflow_handle(
            workflow_id(self._task_queue, session_id, cell_id)
        )
        with suppress(NotFound):
            return (await with_retries(handle.describe)).status in _OPEN
        return False

    async def _query(self, session_id: str, cell_id: str, name: str, argument: Any) -> Any:
        id = workflow_id(self._task_queue, session_id, cell_id)
        try:
            return await with_retries(
                lambda: self._client.get_workflow_handle(id).query(name, argument)
            )
        except NotFound:
            return None

    async def _update(self, session_id: str, name: str, *arguments: Any) -> Any:
        update_id = os.urandom(8).hex()

        def send() -> Awaitable[Any]:
            start: WithStartWorkflowOperation[Any, None] = WithStartWorkflowOperation(
                SESSION,
                SessionStart(),
                id=workflow_id(self._task_queue, session_id),
                task_queue=self._task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )
            return update_with_start(self._client, start, name, *arguments, id=update_id)

        return await until_taken(send)


class CellStorage:
    """The part of `Storage` that a running cell uses. Its own journal is in its workflow."""

    is_durable = True

    def __init__(
        self,
        channel: Channel,
        cell_id: str,
        journal: Log | None,
        session: SessionStorage,
        values: Storage | SessionStorage,
    ) -> None:
        self._channel, self._cell_id = channel, cell_id
        self._session, self._values = session, values
        self.lines, self.state = (journal.entries, journal.state) if journal else ([], "")
        self.load, self.latest, self.take_turn = values.load, session.latest, session.take_turn

    @classmethod
    async def open(
        cls, channel: Channel, attempt: Attempt, session: SessionStorage, own: Storage
    ) -> "CellStorage":
        """If the runtime's `own` storage is a database, stored values go there."""
        start = attempt.start
        place = start.options.session_id, start.cell_id
        journal = await session.read(*place) if attempt.lines else None
        return cls(channel, start.cell_id, journal, session, own if own.is_durable else session)

    async def store_all(self, session_id: str, values: Mapping[str, bytes], **options: Any) -> bool:
        await self._channel.flush()
        with self._channel.while_open():
            return await self._values.store_all(session_id, values, **options)

    async def append(
        self,
        session_id: str,
        name: str,
        position: int,
        entries: Sequence[str],
        *,
        state: str,
        keep_seconds: float,
    ) -> bool:
        if state in ("paused", "ended") and state != self.state:
            # First, so that no pause goes unlisted. A closed channel drops what follows too.
            with suppress(Replaced), self._channel.while_open():
                await self._session.list_cell(session_id, name, state, keep_seconds)
        if position != len(self.lines):
            return False
        self._channel.commit(entries, state)
        self.lines += entries
        self.state = state
        return True

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        if name != self._cell_id:
            return await self._session.read(session_id, name, start)
        return Log(self.lines[start:], self.state, "us") if self.lines else None


def _text(value: bytes) -> str:
    """As a JSON string, text could grow threefold, and pass the limit on a message."""
    return b64encode(value).decode()
