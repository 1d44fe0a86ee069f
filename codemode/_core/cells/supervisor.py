"""Owns the cells of one runtime in one process, and all that they share."""

import os
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from codemode._core.calls.admission import FairSemaphore, ReadWriteLock, Threads
from codemode._core.cells.cell import Cell
from codemode._core.cells.conversation import Conversation, Request, new_cell_id, settings_of
from codemode._core.cells.recall import EndedCells
from codemode._core.cells.worker import WorkerLease
from codemode._core.history.store import HistoryStore
from codemode._core.history.stored import History
from codemode._core.journal.recorder import Recorder
from codemode._core.journal.writer import Journal, Journals
from codemode._core.limits import Limits
from codemode._core.sandbox.host.pool import WorkerPool
from codemode._core.storage.base import Storage
from codemode._core.tools.resources import BackgroundResources, ResourceScope
from codemode._core.util.tasks import Tasks

UNREAD_SECONDS = 3600
MAX_UNREAD = 1024
"""Results of cells that have ended are kept for that long, and no more than this many."""


class Supervisor:
    def __init__(
        self, pool: WorkerPool, limits: Limits, storage: Storage, history: History | None
    ) -> None:
        self._pid = os.getpid()
        self.pool = pool
        self.threads = Threads(limits.max_concurrent_calls)
        self.journals = Journals(storage)
        self.history = HistoryStore(storage.records, history)
        self.ended_cells = EndedCells()
        self.background: BackgroundResources = {}
        self.is_closed = False
        self._slots = FairSemaphore(limits.max_live_cells, max_sessions=limits.max_live_cells)
        self._tasks = Tasks()
        self._closing = Tasks()
        self._unwanted: set[Cell] = set()  # Discarded, but still unwinding.
        self._cells: dict[str, dict[str, Cell]] = {}  # By session, then by cell.
        self._unread: OrderedDict[Cell, float] = OrderedDict()  # With when each ended.
        self._locks: WeakValueDictionary[tuple[str, str], ReadWriteLock] = WeakValueDictionary()

    @property
    def is_ours(self) -> bool:
        """False in a forked copy of the host, where its tasks and workers are the parent's."""
        return self._pid == os.getpid()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def lock(self, session_id: str, purpose: str, capacity: float = float("inf")) -> ReadWriteLock:
        """The same lock for every open session with this id."""
        return self._locks.setdefault((session_id, purpose), ReadWriteLock(capacity))

    def begin(
        self, conversation: Conversation, request: Request, exec_id: str | None, cell_id: str = ""
    ) -> Cell:
        begun = conversation.beginning(request.source, exec_id or None)
        lease = WorkerLease(self.pool, self._slots, conversation.id, conversation.start(begun, ""))
        if not self.is_closed:
            lease.start_if_free()
        journal = conversation.journals.open(
            conversation.id, cell_id or new_cell_id(), conversation.limits
        )
        recorder = Recorder.begin(journal, begun, conversation.limits)
        return self._adopt(Cell(conversation, request, recorder, lease), journal, lease, exec_id)

    def resume(self, conversation: Conversation, recorder: Recorder) -> Cell:
        """Run a cell that has just been claimed."""
        begun = recorder.past.begun
        start = conversation.start(begun, recorder.trace())
        lease = WorkerLease(self.pool, self._slots, conversation.id, start)
        cell = Cell(conversation, settings_of(begun.source, conversation.limits), recorder, lease)
        if unread := self.cells(conversation.id).get(cell.id):
            self.forget(unread)
        return self._adopt(cell, recorder.journal, lease, None)

    def _adopt(
        self, cell: Cell, journal: Journal, lease: WorkerLease, given_id: str | None
    ) -> Cell:
        self._cells.setdefault(cell.conversation.id, {})[cell.id] = cell
        if self.is_closed:
            cell.release()
        self._tasks.spawn(partial(self._live, cell, journal, lease, given_id))
        return cell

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
            await self.journals.aclose()
            await self.history.aclose()
            for session_id in list(self.background):
                await self.end_resources(session_id)
            await self.threads.aclose()
        finally:
            self._cells.clear()
            self._unread.clear()
            self.ended_cells.clear()
            await self.pool.aclose()

    async def _live(
        self, cell: Cell, journal: Journal, lease: WorkerLease, given_id: str | None
    ) -> None:
        try:
            try:
                await cell.live(given_id)
            finally:
                cell.conversation.journals.release(journal)
                self._file(cell)
                await cell.announce_end()
            await anyio.lowlevel.checkpoint()  # Whoever waits for the result goes first.
        finally:
            lease.dispose()
        if not self.is_closed:
            self.pool.top_up()

    def _file(self, cell: Cell) -> None:
        if cell in self._unwanted or cell.is_unattended:
            self._unwanted.discard(cell)
            self.forget(cell)
        elif cell.id in self.cells(cell.conversation.id):
            self._unread[cell] = time.monotonic()

    def _expire(self) -> None:
        stale = time.monotonic() - UNREAD_SECONDS
        while self._unread and next(iter(self._unread.values())) <= stale:
            self.forget(next(iter(self._unread)))
        while len(self._unread) > MAX_UNREAD:  # The session that has the most loses its oldest.
            counts = Counter(cell.conversation.id for cell in self._unread)
            self.forget(max(self._unread, key=lambda cell: counts[cell.conversation.id]))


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
        """Whether anything is stored, or the model has been told to recall a cell."""
        if self._supervisor is None:
            return False
        is_wanted = self._supervisor.ended_cells.is_wanted(self._session_id)
        return is_wanted or await self._storage.has_values(self._session_id)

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
