"""Owns the cells of one runtime in one process, and all that they share."""

import asyncio
import os
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from codemode._util.tasks import Tasks
from codemode.cells.cell import Cell
from codemode.cells.conversation import Conversation
from codemode.cells.lease import WorkerLease
from codemode.cells.request import Request
from codemode.cells.result import CellError
from codemode.dispatch.lock import ReadWriteLock
from codemode.dispatch.threads import Threads
from codemode.durable.entries import Voided
from codemode.durable.recorder import Replay
from codemode.durable.state import JournalState
from codemode.durable.writer import Journal, State, WriteConflict
from codemode.limits import Limits
from codemode.sandbox.host.pool import WorkerPool
from codemode.storage.base import Storage, StorageError
from codemode.tools.resources import BackgroundResources, ResourceScope

UNREAD_SECONDS = 3600
MAX_UNREAD = 1024
"""Results of cells that have ended are kept for that long, and no more than this many."""


class Supervisor:
    def __init__(self, pool: WorkerPool, limits: Limits) -> None:
        self._pid = os.getpid()
        self.pool = pool
        self.threads = Threads(limits.max_concurrent_calls)
        self._slots = ReadWriteLock(limits.max_live_cells)
        self.is_closed = False
        self.background: BackgroundResources = {}
        self._tasks = Tasks()
        self._closing = Tasks()
        self._retries = Tasks()
        self._unwanted: set[Cell] = set()  # Discarded, but still unwinding.
        self._cells: dict[str, dict[str, Cell]] = {}  # By session, then by cell.
        self._unread: OrderedDict[Cell, float] = OrderedDict()  # With when each ended.
        self._gates: WeakValueDictionary[tuple[str, str], ReadWriteLock] = WeakValueDictionary()

    @property
    def is_ours(self) -> bool:
        """False in a forked copy of the host, where its tasks and workers are the parent's."""
        return self._pid == os.getpid()

    def gate(self, session_id: str, purpose: str, capacity: float = float("inf")) -> ReadWriteLock:
        """The same gate for every open session with this id."""
        return self._gates.setdefault((session_id, purpose), ReadWriteLock(capacity))

    def begin(self, conversation: Conversation, request: Request, exec_id: str | None) -> Cell:
        begun = conversation.beginning(request.source, exec_id or new_id("exec"))
        lease = WorkerLease(self.pool, self._slots, conversation.start(begun, ""))
        if not self.is_closed:
            lease.start_if_free()
        cell_id = new_cell_id()
        journal = Journal(conversation.storage, conversation.id, cell_id, conversation.limits)
        journal.add(begun, len(begun.source))
        cell = Cell(conversation, cell_id, request, begun, journal, lease)
        self._adopt(cell, partial(self._live, cell, journal, lease, exec_id))
        return cell

    async def resume(
        self,
        conversation: Conversation,
        request: Request,
        journal: Journal,
        past: JournalState,
        state_before: State,
    ) -> Cell:
        """Claim a cell by saving `journal`, and start it. A lost race raises `WriteConflict`."""
        replay = Replay(past, conversation.dispatcher.catalog, state_before)
        lease = WorkerLease(self.pool, self._slots, conversation.start(past.begun, replay.trace()))
        cell = Cell(conversation, past.cell_id, request, past.begun, journal, lease, replay)
        answered = anyio.Event()
        failures: list[StorageError] = []

        # In the cell's own task, so that no cancellation comes between the claim and its holder.
        async def claim_and_live() -> None:
            try:
                await journal.save()
            except StorageError as error:
                failures.append(error)
            except asyncio.CancelledError:  # The event loop is closing.
                cell.release()  # Its short life undoes the claim, which may have landed.
            finally:
                answered.set()
            if not failures:
                await self._live(cell, journal, lease, None)
                return
            cell.refuse(CellError("script", f"Cell {cell.id} was not resumed here. Wait again."))
            self._unwanted.discard(cell)
            self.forget(cell)
            if not isinstance(
                failures[0], WriteConflict
            ):  # The claim may have landed all the same.
                journal.owed = state_before, [Voided()]
                self._retry(journal)

        if unread := self.cells(conversation.id).get(cell.id):
            self.forget(unread)
        self._adopt(cell, claim_and_live)
        try:
            await answered.wait()
        except BaseException:
            await self.discard([cell])
            raise
        if failures:
            raise failures[0]
        return cell

    def is_live(self, session_id: str, cell_id: str) -> bool:
        cell = self.cells(session_id).get(cell_id)
        return cell is not None and not cell.has_ended

    def _adopt(self, cell: Cell, life: Callable[[], Awaitable[None]]) -> None:
        self._cells.setdefault(cell.conversation.id, {})[cell.id] = cell
        if self.is_closed:
            cell.release()
        cell.task = self._tasks.spawn(life)

    def cells(self, session_id: str) -> dict[str, Cell]:
        """The session's cells that are running, or whose end nobody has read."""
        self._expire()
        return self._cells.get(session_id, {})

    def forget(self, cell: Cell) -> None:
        self._unread.pop(cell, None)
        siblings = self._cells.get(cell.conversation.id, {})
        if siblings.get(cell.id) is cell:  # It may have been resumed since.
            del siblings[cell.id]
            if not siblings:
                del self._cells[cell.conversation.id]

    async def discard(self, cells: list[Cell]) -> None:
        """End cells whose results nobody will read, and wait for their handlers."""
        # Every kill comes before any await, since a second `Task.cancel()` breaks the shield.
        for cell in cells:
            cell.release()
            if cell.has_ended:
                self.forget(cell)
            else:
                self._unwanted.add(cell)
        for cell in cells:
            with anyio.CancelScope(shield=True):
                await cell.ended()

    async def end_resources(self, session_id: str) -> None:
        await ResourceScope(self.background, session_id).aclose(whole_session=True)

    def close(self) -> None:
        """End every cell, with no `await`. The workers are stopped soon after."""
        if self.is_closed:
            return
        self.is_closed = True
        if not self.is_ours:
            self.pool.disown()
            return
        for cells in self._cells.values():
            for cell in cells.values():
                cell.release()
        self._closing.spawn(self._shut_down)

    async def closed(self) -> None:
        if self.is_ours and not self._tasks.enclose_caller:
            with anyio.CancelScope(shield=True):
                await self._closing.join()

    async def _shut_down(self) -> None:
        try:
            await self._tasks.join()
            await self._retries.aclose()
            for session_id in list(self.background):
                await self.end_resources(session_id)
            await self.threads.aclose()
        finally:
            self._cells.clear()
            self._unread.clear()
            await self.pool.aclose()

    async def _live(
        self, cell: Cell, journal: Journal, lease: WorkerLease, given_id: str | None
    ) -> None:
        try:
            try:
                await cell.live(given_id)
            finally:
                self._file(cell)
            self._retry(journal)
            await anyio.lowlevel.checkpoint()  # Whoever waits for the result goes first.
        finally:
            lease.dispose()
        if not self.is_closed:
            self.pool.top_up()

    def _file(self, cell: Cell) -> None:
        if cell in self._unwanted or cell.is_parked:
            self._unwanted.discard(cell)
            self.forget(cell)
        elif cell.id in self.cells(cell.conversation.id):
            self._unread[cell] = time.monotonic()

    def _retry(self, journal: Journal) -> None:
        if journal.owed and not self.is_closed:
            self._retries.spawn(journal.keep_trying)

    def _expire(self) -> None:
        stale = time.monotonic() - UNREAD_SECONDS
        while self._unread:
            cell, ended = next(iter(self._unread.items()))
            if ended > stale and len(self._unread) <= MAX_UNREAD:
                return
            self.forget(cell)


@dataclass(frozen=True, slots=True)
class Holdings:
    """What a runtime holds for one session, for a host that keeps many. It starts nothing."""

    _supervisor: Supervisor | None
    _storage: Storage
    _session_id: str

    @property
    def is_durable(self) -> bool:
        return self._storage.is_durable

    @property
    def has_resources(self) -> bool:
        """Whether a call has left something running."""
        return self._supervisor is not None and self._session_id in self._supervisor.background

    async def has_values(self) -> bool:
        return self._supervisor is not None and await self._storage.has_values(self._session_id)

    async def has_cell(self, cell_id: str) -> bool:
        if self._supervisor is None:
            return False
        is_here = cell_id in self._supervisor.cells(self._session_id)
        return is_here or await self._storage.read(self._session_id, cell_id) is not None

    async def unfinished_cells(self) -> set[str]:
        """Those that are running or paused, or whose end nobody has read."""
        if self._supervisor is None:
            return set()
        paused = await self._storage.names(self._session_id, "paused")
        return {*paused, *self._supervisor.cells(self._session_id)}

    async def end_cells(self, cell_ids: Iterable[str]) -> None:
        """End those of these cells that are live here, and drop their results."""
        if self._supervisor:
            live = self._supervisor.cells(self._session_id)
            await self._supervisor.discard([live[id] for id in cell_ids if id in live])

    async def end_resources(self) -> None:
        if self._supervisor:
            await self._supervisor.end_resources(self._session_id)


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def new_cell_id() -> str:
    return "c" + os.urandom(6).hex()  # The letter keeps a model from sending it back as a number.
