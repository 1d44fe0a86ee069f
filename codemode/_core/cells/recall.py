"""`recall()`: the cells that each session has ended, and what a later cell is told of them.

A cell whose journal is in durable storage is read from there, on any replica. The others are
held in the memory of the runtime that ran them.
"""

import time
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Any

from codemode._core.catalog.catalog import Catalog
from codemode._core.journal import entries
from codemode._core.journal.state import JournalState, saved_record
from codemode._core.journal.writer import KEEP_SECONDS
from codemode._core.limits import Limits
from codemode._core.report.record import CellRecord
from codemode._core.sandbox.protocol import ListEnded, ProtocolError, Recall
from codemode._core.storage.base import Storage
from codemode._core.tools import values

MAX_CELLS = 100
"""How far back a session can recall."""
MAX_TOTAL_BYTES = 256 << 20
"""For all the sessions of a runtime. Past it, the largest loses its oldest."""
IDLE_SECONDS = 24 * 3600

_CELL_BYTES, _SESSION_BYTES = 512, 2048  # What Python spends on each, beside its text.
_GONE = "That cell is no longer kept: later cells took its room, or it expired."
_TOO_LARGE = "it was too large (max_recall_bytes)"
_NOT_ALLOWED = "the cell used a tool that is not allowed here"


@dataclass(slots=True)
class _Ended:
    cell_id: str
    time: float
    record: CellRecord | None
    """Once this is dropped, the cell is still counted, so that the others keep their numbers."""
    size: int


@dataclass(slots=True)
class _Session:
    id: str
    cells: deque[_Ended] = field(default_factory=deque)
    record_bytes: int = 0
    is_wanted: bool = False
    used: float = field(default_factory=time.time)

    @property
    def size(self) -> int:
        return _SESSION_BYTES + len(self.id) + _CELL_BYTES * len(self.cells) + self.record_bytes

    def drop_oldest_record(self) -> None:
        oldest = next(cell for cell in self.cells if cell.record)
        oldest.record = None
        self.record_bytes -= oldest.size


class EndedCells:
    """The records that one runtime holds."""

    def __init__(self) -> None:
        self._sessions = OrderedDict[str, _Session]()  # The least recently changed comes first.
        # By the power of two that their size is under, so that the largest is found at once.
        self._by_size = [OrderedDict[str, _Session]() for _ in range(64)]
        self._size = 0

    def add(self, session_id: str, cell_id: str, record: CellRecord, limits: Limits) -> None:
        self._expire()
        session = self._take(session_id) or _Session(session_id)
        session.used = max(time.time(), session.used)  # The clock may have been set back.
        session.cells.append(ended := _Ended(cell_id, session.used, record, record.size))
        session.record_bytes += ended.size
        if len(session.cells) > MAX_CELLS and (oldest := session.cells.popleft()).record:
            session.record_bytes -= oldest.size
        while session.record_bytes > max(limits.max_recall_bytes, ended.size):
            session.drop_oldest_record()
        self._put(session)
        while self._size > MAX_TOTAL_BYTES:
            largest = next(iter(next(filter(None, reversed(self._by_size))).values()))
            self._take(largest.id)
            if largest.record_bytes:
                largest.drop_oldest_record()
                self._put(largest)

    def times(self, session_id: str) -> dict[str, float]:
        """When each of the session's cells ended, oldest first."""
        return {cell.cell_id: cell.time for cell in self._cells(session_id)}

    def record(self, session_id: str, cell_id: str) -> CellRecord | None:
        return next((c.record for c in self._cells(session_id) if c.cell_id == cell_id), None)

    def mark_wanted(self, session_id: str) -> None:
        """The model has been told to recall a cell, so a host should keep the conversation."""
        session = self._take(session_id) or _Session(session_id)
        session.is_wanted = True
        self._put(session)

    def is_wanted(self, session_id: str) -> bool:
        return session_id in self._sessions and self._sessions[session_id].is_wanted

    def forget(self, session_id: str) -> None:
        self._take(session_id)

    def clear(self) -> None:
        for session_id in list(self._sessions):
            self._take(session_id)

    def _cells(self, session_id: str) -> deque[_Ended]:
        self._expire()
        return self._sessions[session_id].cells if session_id in self._sessions else deque()

    def _expire(self) -> None:
        stale = time.time() - IDLE_SECONDS
        while (oldest := next(iter(self._sessions.values()), None)) and oldest.used < stale:
            self._take(oldest.id)

    def _take(self, session_id: str) -> _Session | None:
        """A session's size may change only between this and `_put`."""
        if session := self._sessions.pop(session_id, None):
            del self._by_size[session.size.bit_length()][session_id]
            self._size -= session.size
        return session

    def _put(self, session: _Session) -> None:
        self._sessions[session.id] = self._by_size[session.size.bit_length()][session.id] = session
        self._size += session.size


class Recaller:
    """Answers one cell's questions. guest/recall.js asks them."""

    def __init__(
        self, session_id: str, held: EndedCells, storage: Storage, catalog: Catalog, limits: Limits
    ) -> None:
        self._session_id, self._held, self._storage = session_id, held, storage
        self._catalog, self._limits = catalog, limits
        self._read: dict[str, CellRecord] = {}  # From storage, which is slow to ask for each part.

    async def answer(self, question: ListEnded | Recall) -> bytes:
        if isinstance(question, ListEnded):
            return _wire(await self._latest())
        if (record := await self._find(question.cell)) is None:
            return _wire({"gone": _GONE})
        if question.part in ("input", "result"):
            return self._part_of_call(record, question)
        allows = self._catalog.allows
        calls = [(at, call) for at, call in enumerate(record.calls) if allows(call.name)]
        # What a hidden tool gave may be in whatever the cell printed or returned.
        is_withheld = any(call.status == "ok" and not allows(call.name) for call in record.calls)
        missing = {
            part: _NOT_ALLOWED if is_withheld else _TOO_LARGE
            for part in ("value", "output")
            if is_withheld or getattr(record, part) is None
        }
        if question.part == "":
            listing = [
                [at, call.name, call.status, _missing(input=call.input, result=call.result)]
                for at, call in calls
            ]
            return _wire({"missing": missing, "calls": listing})
        if question.part not in {"value", "output"} - missing.keys():
            return _wire({"gone": _GONE})
        if question.part == "value":
            return _found(record.value)
        return _found(_wire((record.output or b"").decode()))

    def _part_of_call(self, record: CellRecord, question: Recall) -> bytes:
        if question.call < 0:
            raise ProtocolError("a question about a call that was never made")
        for call in record.calls[question.call : question.call + 1]:
            if self._catalog.allows(call.name):
                return _found(call.input if question.part == "input" else call.result)
        return _found(None)

    async def _latest(self) -> list[str]:
        """The ids of the cells that can be recalled, from the last to end."""
        saved = await self._storage.latest(self._session_id, "ended", MAX_CELLS)
        times = {cell_id: expiry - KEEP_SECONDS for cell_id, expiry in reversed(saved)}
        times |= self._held.times(self._session_id)
        return sorted(times, key=times.__getitem__)[::-1][:MAX_CELLS]

    async def _find(self, cell_id: str) -> CellRecord | None:
        if record := self._held.record(self._session_id, cell_id) or self._read.get(cell_id):
            return record
        log = await self._storage.read(self._session_id, cell_id)
        if log is None or log.state != "ended":
            return None
        if sum(each.size for each in self._read.values()) > self._limits.max_recall_bytes:
            self._read.clear()
        past = JournalState(cell_id, await entries.parse_all(log.entries, f"cell {cell_id}"))
        record = self._read[cell_id] = saved_record(past)
        return record


def _missing(**parts: bytes | None) -> dict[str, str]:
    return {name: _TOO_LARGE for name, part in parts.items() if part is None}


def _found(wire: bytes | None) -> bytes:
    if wire is None:
        return _wire({"gone": _GONE})
    return b'{"found":%b}' % wire if wire else b"{}"


def _wire(plain: Any) -> bytes:
    return values.encode(plain)[1]
