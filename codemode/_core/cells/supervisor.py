"""Owns the cells of one runtime in one process, and all that they share."""

import os
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial
from typing import cast
from weakref import WeakValueDictionary

import anyio
import anyio.lowlevel

from codemode._core.calls.admission import FairSemaphore
from codemode._core.calls.threads import Threads
from codemode._core.cells.cell import Cell
from codemode._core.cells.conversation import Conversation, Request, new_cell_id, settings_of
from codemode._core.cells.nested import NestedCall
from codemode._core.cells.session_state import SessionState
from codemode._core.cells.worker import WorkerLease
from codemode._core.history.store import HistoryStore
from codemode._core.history.stored import History
from codemode._core.journal.recorder import Recorder
from codemode._core.journal.writer import Journal
from codemode._core.limits import Limits
from codemode._core.sandbox.host.pool import WorkerPool
from codemode._core.sandbox.protocol import Start
from codemode._core.storage.claims import Claims
from codemode._core.storage.sql import Storage
from codemode._core.tools.resources import BackgroundResources
from codemode._core.util.tasks import Tasks

UNREAD_SECONDS = 3600
MAX_UNREAD = 1024
"""Results of cells that have ended are kept for that long, and no more than this many."""
RECALL_SECONDS = 24 * 3600
MAX_RECALL_BYTES = 256 << 20
"""Journals are held for `recall()` until their session has been idle so long, up to this size."""


class Supervisor:
    """A forked copy of the host builds a new one."""

    def __init__(
        self, pool: WorkerPool, limits: Limits, storage: Storage, history: History | None
    ) -> None:
        self._pid, self._storage = os.getpid(), storage
        self.pool = pool
        self.threads = Threads(limits.max_concurrent_calls)
        self.claims = Claims()
        self.history = HistoryStore(storage, history)
        self.background: BackgroundResources = {}
        self.is_closed = False
        self._slots = FairSemaphore(limits.max_live_cells, max_sessions=limits.max_live_cells)
        self._tasks = Tasks()
        self._closing = Tasks()
        self._states = WeakValueDictionary[str, SessionState]()
        self._unread: OrderedDict[Cell, float] = OrderedDict()  # With when each ended.
        self._recalling = OrderedDict[SessionState, tuple[float, int]]()  # Its last use and size.
        self._recall_bytes = 0

    @property
    def is_ours(self) -> bool:
        """False in a forked copy of the host, where its tasks and workers are the parent's."""
        return self._pid == os.getpid()

    @property
    def is_busy(self) -> bool:
        return bool(self._tasks)

    def state(self, session_id: str) -> SessionState:
        if (state := self._states.get(session_id)) is None:
            state = SessionState(session_id, self._storage, self.background)
            self._states[session_id] = state
        return state

    def cell(self, state: SessionState, cell_id: str) -> Cell | None:
        """One that is running, or whose end nobody has read."""
        self._expire()
        return cast("Cell | None", state.cells.get(cell_id))

    def begin(
        self, conversation: Conversation, request: Request, exec_id: str | None, cell_id: str = ""
    ) -> Cell:
        begun = conversation.beginning(request.source, exec_id or None)
        lease = self.lease(conversation, conversation.start(begun, ""))
        if not self.is_closed:
            lease.start_if_free()
        journal = conversation.new_journal(cell_id or new_cell_id())
        recorder = Recorder.begin(journal, begun, conversation.limits)
        return self._adopt(Cell(conversation, request, recorder, lease), journal, lease, exec_id)

    def resume(
        self,
        conversation: Conversation,
        recorder: Recorder,
        new_call: Callable[..., NestedCall] = NestedCall,
    ) -> Cell:
        """Run a cell that has just been claimed."""
        begun = recorder.past.begun
        lease = self.lease(conversation, conversation.start(begun, recorder.trace()))
        request = settings_of(begun.source, conversation.limits)
        cell = Cell(conversation, request, recorder, lease, new_call)
        return self._adopt(cell, recorder.journal, lease, None)

    def lease(self, conversation: Conversation, start: Start) -> WorkerLease:
        return WorkerLease(self.pool, self._slots, conversation.id, start)

    def forget(self, cell: Cell) -> None:
        self._unread.pop(cell, None)
        cell.conversation.state.forget(cell)

    def note_held(self, state: SessionState) -> None:
        """Count what a session holds for `recall()`. Over the cap, the largest lose some."""
        now = time.monotonic()
        self._recall_bytes += state.ended.size - self._recalling.pop(state, (0, 0))[1]
        if state.ended.cells:
            self._recalling[state] = now, state.ended.size
        while self._recalling and next(iter(self._recalling.values()))[0] < now - RECALL_SECONDS:
            self._recall_bytes -= self._recalling.popitem(last=False)[1][1]
        if self._recall_bytes > MAX_RECALL_BYTES:  # An eighth is freed, so that this is rare.
            for each in sorted(self._recalling, key=lambda each: -each.ended.size):
                if (excess := self._recall_bytes - MAX_RECALL_BYTES * 7 // 8) > 0:
                    each.ended.shrink_to(max(0, each.ended.size - excess))
                    used, size = self._recalling[each]
                    self._recalling[each] = used, each.ended.size
                    self._recall_bytes += each.ended.size - size

    async def erase(self, state: SessionState) -> None:
        await state.erase()
        self.note_held(state)

    def close(self) -> None:
        """End every cell, with no `await`. The workers are stopped soon after."""
        if self.is_closed:
            return
        self.is_closed = True
        if not self.is_ours:
            self.pool.disown()
            return
        for state in list(self._states.values()):
            for cell in state.cells.values():
                cell.release()
        self._closing.spawn(self._shut_down)

    async def closed(self) -> None:
        if self.is_ours and not self._tasks.enclose_caller:
            with anyio.CancelScope(shield=True):
                await self._closing.join()

    async def _shut_down(self) -> None:
        try:
            await self._tasks.join()
            await self.claims.aclose()
            await self.history.aclose()
            for session_id in list(self.background):
                await self.state(session_id).end_resources()
            await self.threads.aclose()
        finally:
            for cell in list(self._unread):
                self.forget(cell)
            self._recalling.clear()
            await self.pool.aclose()

    def _adopt(
        self, cell: Cell, journal: Journal, lease: WorkerLease, given_id: str | None
    ) -> Cell:
        cell.conversation.state.cells[cell.id] = cell
        if self.is_closed:
            cell.release()
        self._tasks.spawn(partial(self._live, cell, journal, lease, given_id))
        return cell

    async def _live(
        self, cell: Cell, journal: Journal, lease: WorkerLease, given_id: str | None
    ) -> None:
        try:
            try:
                await cell.live(given_id)
            finally:
                cell.conversation.claims.release(journal)
                self._file(cell)
                await cell.announce_end()
            await anyio.lowlevel.checkpoint()  # Whoever waits for the result goes first.
        finally:
            lease.dispose()
        if not self.is_closed:
            self.pool.top_up()

    def _file(self, cell: Cell) -> None:
        if cell.is_unwanted or cell.is_unattended:
            self.forget(cell)
        elif cell.id in cell.conversation.state.cells:
            self._unread[cell] = time.monotonic()
        self.note_held(cell.conversation.state)
        self._expire()

    def _expire(self) -> None:
        stale = time.monotonic() - UNREAD_SECONDS
        while self._unread and next(iter(self._unread.values())) <= stale:
            self.forget(next(iter(self._unread)))
        while len(self._unread) > MAX_UNREAD:  # The session that has the most loses its oldest.
            counts = Counter(cell.conversation.id for cell in self._unread)
            self.forget(max(self._unread, key=lambda cell: counts[cell.conversation.id]))
