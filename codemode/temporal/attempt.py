"""One host's turn at a cell: it runs it as any session would, and answers its clients."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, cast

import anyio
import anyio.lowlevel

from codemode import CellError, CellResult, Session, StorageError
from codemode._core.interface import (
    Claims,
    Conversation,
    Decisions,
    JournalState,
    ReadWriteLock,
    Refused,
    Settings,
    Storage,
    Supervisor,
    entries,
    read_request,
    refusal,
    settings_of,
)
from codemode._core.tools import values
from codemode._core.util.tasks import Tasks, log
from codemode.temporal import codec
from codemode.temporal.calls import RemoteCalls, Turns
from codemode.temporal.channel import Channel
from codemode.temporal.messages import Attempt, AttemptEnd
from codemode.temporal.storage import CellStorage

_MAX_REPLAYS = 3
_HOST_FAILED = "The worker failed while it answered this request. Its log has the cause."


class CellSession(Session):
    """The session of one attempt at one cell, whose storage and calls go through its workflow."""

    def __init__(
        self,
        settings: Settings,
        attempt: Attempt,
        channel: Channel,
        storage: CellStorage,
        **options: Any,
    ) -> None:
        start = attempt.start
        super().__init__(settings, start.options.session_id, **options)
        self._attempt, self._channel, self._storage = attempt, channel, storage
        self._cell_id = start.cell_id
        self._source = self._past().begun.source if storage.lines else start.source
        self._answering = Tasks()

    async def serve(self, task_queues: Mapping[str, str]) -> AttemptEnd:
        """Run the cell and answer its clients, until it has paused or ended and nobody asks."""
        supervisor, local = await self._start()
        channel, storage = self._channel, cast("Storage", self._storage)
        turns, tools = None, self._settings.catalog.available()  # Another cell may be allowed more.
        if any(tool.concurrency == "exclusive" for tool in tools.values()):
            turns = Turns(partial(self._storage.take_turn, self.id, self._cell_id))
        remote = RemoteCalls(channel, local.dispatcher.catalog, task_queues, self.limits, turns)
        claims = Claims()
        conversation = replace(
            local,
            storage=storage,
            claims=claims,
            is_known=True,
            # The session's lock is for the activities, some of which run in this process.
            dispatcher=replace(local.dispatcher, remote=remote, lock=ReadWriteLock()),
        )
        self._link = supervisor, conversation
        try:
            await self._start_cell(supervisor, conversation)
            async with anyio.create_task_group() as group:
                group.start_soon(channel.run, self._attempt.requests, self._take_request)
                await anyio.lowlevel.checkpoint()
                end = await self._run_until_idle(supervisor, conversation)
                await channel.flush()
                group.cancel_scope.cancel()
            return end
        except Refused as refused:  # The client could check the source only by its own limits.
            return AttemptEnd(result=codec.write_result(refusal("", refused.error), self._source))
        finally:
            channel.close()  # So the workflow hears nothing of what follows.
            with anyio.CancelScope(shield=True):
                if cell := supervisor.cell(conversation.state, self._cell_id):
                    cell.terminate()
                    await conversation.state.end_cells([cell.id])
                await self._answering.aclose()
                await claims.aclose()

    async def _start_cell(self, supervisor: Supervisor, conversation: Conversation) -> None:
        """Begin it, or carry it on if its host was lost or an approval has expired."""
        state = self._storage.state
        if not state:
            request = read_request(self._source, self.limits)
            supervisor.begin(conversation, request, self._attempt.start.call_id, self._cell_id)
        elif state != "ended" and (state != "paused" or self._expiry() <= time.time()):
            with suppress(Refused):
                claimed = await conversation.stored_cells().claim(self._cell_id, Decisions())
                if not isinstance(claimed, CellResult):
                    supervisor.resume(conversation, claimed)

    async def _run_until_idle(
        self, supervisor: Supervisor, conversation: Conversation
    ) -> AttemptEnd:
        replays = 1
        while True:
            await self._answering.join()
            cell = supervisor.cell(conversation.state, self._cell_id)
            if cell and not cell.has_ended:
                await cell.ended()
                continue
            await conversation.claims.flush((self.id, self._cell_id))
            state = self._storage.state
            if state == "paused" and (expiry := self._expiry()) > time.time():
                return AttemptEnd(expires_at=expiry)
            # Nobody else will carry it on. So a cell that cannot be replayed is ended.
            if state == "ended" or (replays := replays + 1) > _MAX_REPLAYS:
                result = await conversation.stored_cells().poll(self._cell_id, terminate=True)
                assert result
                return AttemptEnd(result=codec.write_result(result, self._source))
            await self._start_cell(supervisor, conversation)

    def _take_request(self, id: str, request: str) -> None:
        self._answering.spawn(lambda: self._answer(id, *values.decode(request.encode())))

    async def _answer(self, id: str, method: str, arguments: dict[str, Any]) -> None:
        """Whatever goes wrong, since the workflow starts attempts until it has an answer."""
        if method == "exec":
            arguments = {"yield_seconds": settings_of(self._source, self.limits).yield_seconds}
        try:
            serve = self.resume if method == "resume" else self.wait
            result = await serve(self._cell_id, **arguments)
        except (TypeError, ValueError) as error:
            result = refusal(self._cell_id, CellError("script", f"{error} Nothing was run."))
        except Exception:
            if not self._channel.is_closed:
                log.exception("A request to cell %s failed", self._cell_id)
            result = refusal(self._cell_id, CellError("crash", _HOST_FAILED))
        self._channel.respond(id, codec.write_result(result, self._source))
        with suppress(StorageError):
            await self._channel.flush()

    def _past(self) -> JournalState:
        return JournalState(self._cell_id, entries.parse(self._storage.lines, self._cell_id))

    def _expiry(self) -> float:
        return min((asked.expires_at for asked in self._past().undecided), default=0.0)
