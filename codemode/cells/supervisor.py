"""Owns the cells of one runtime in one process, and all that they share."""

import os
import time
from collections import OrderedDict
from functools import partial
from weakref import WeakValueDictionary

import anyio

from codemode._tasks import Tasks
from codemode.catalog.gate import Gate
from codemode.catalog.threads import Threads
from codemode.cells.cell import Cell
from codemode.cells.conversation import Conversation
from codemode.cells.request import Request
from codemode.limits import Limits
from codemode.sandbox.pool import WorkerPool

UNREAD_SECONDS = 3600
MAX_UNREAD = 1024
"""Results of cells that have ended are kept for that long, and no more than this many."""


class Supervisor:
    def __init__(self, pool: WorkerPool, limits: Limits) -> None:
        self._pid = os.getpid()
        self.pool = pool
        self.threads = Threads(limits.max_concurrent_calls)
        self._slots = Gate(limits.max_live_cells)
        self.is_closed = False
        self._tasks = Tasks()
        self._closing = Tasks()
        self._unwanted: set[Cell] = set()  # Discarded, but still unwinding.
        self._cells: dict[str, dict[str, Cell]] = {}  # By session, then by cell.
        self._unread: OrderedDict[Cell, float] = OrderedDict()  # With when each ended.
        self._gates: WeakValueDictionary[tuple[str, str], Gate] = WeakValueDictionary()

    @property
    def is_ours(self) -> bool:
        """False in a forked copy of the host, where its tasks and workers are the parent's."""
        return self._pid == os.getpid()

    def gate(self, session_id: str, purpose: str, capacity: float = float("inf")) -> Gate:
        """The same gate for every open session with this id."""
        return self._gates.setdefault((session_id, purpose), Gate(capacity))

    def begin(self, conversation: Conversation, request: Request, exec_id: str | None) -> Cell:
        siblings = self._cells.setdefault(conversation.id, {})
        # The letter keeps a model from sending the id back as a number.
        while (cell_id := "c" + os.urandom(4).hex()) in siblings:
            pass
        cell = siblings[cell_id] = Cell(conversation, cell_id, exec_id or new_id("exec"), request)
        cell.task = self._tasks.spawn(partial(self._live, cell, exec_id))
        return cell

    def cells(self, session_id: str) -> dict[str, Cell]:
        """The session's cells that are running, or whose end nobody has read."""
        self._expire()
        return self._cells.get(session_id, {})

    def forget(self, cell: Cell) -> None:
        self._unread.pop(cell, None)
        siblings = self._cells.get(cell.conversation.id, {})
        if siblings.pop(cell.id, None) and not siblings:
            del self._cells[cell.conversation.id]

    async def discard(self, cells: list[Cell]) -> None:
        """End cells whose results nobody will read, and wait for their handlers."""
        # Every kill comes before any await, since a second `Task.cancel()` breaks the shield.
        for cell in cells:
            cell.terminate()
            if cell.has_ended:
                self.forget(cell)
            else:
                self._unwanted.add(cell)
        for cell in cells:
            with anyio.CancelScope(shield=True):
                await cell.ended()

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
                cell.terminate()
        self._closing.spawn(self._shut_down)

    async def closed(self) -> None:
        if self.is_ours and not self._tasks.enclose_caller:
            with anyio.CancelScope(shield=True):
                await self._closing.join()

    async def _shut_down(self) -> None:
        try:
            await self._tasks.join()
            await self.threads.aclose()
        finally:
            self._cells.clear()
            self._unread.clear()
            await self.pool.aclose()

    async def _live(self, cell: Cell, given_id: str | None) -> None:
        await cell.live(self.pool, self._slots, given_id)
        if not self.is_closed:
            self.pool.top_up()
        if cell in self._unwanted:
            self._unwanted.remove(cell)
            self.forget(cell)
        elif cell.id in self.cells(cell.conversation.id):
            self._unread[cell] = time.monotonic()

    def _expire(self) -> None:
        stale = time.monotonic() - UNREAD_SECONDS
        while self._unread:
            cell, ended = next(iter(self._unread.items()))
            if ended > stale and len(self._unread) <= MAX_UNREAD:
                return
            self.forget(cell)


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"
