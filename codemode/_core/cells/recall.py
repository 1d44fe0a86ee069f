"""`recall()`: what a cell is told of its session's earlier cells, all read from their journals.

With a database, every ended cell is there. In memory, writing a journal out would cost more than
running its cell, so the runtime holds the entries as they are.
"""

import time
from collections import OrderedDict
from typing import Any, NamedTuple

from codemode._core.calls.outcome import STATUS_MESSAGES
from codemode._core.catalog.catalog import Catalog
from codemode._core.journal import entries
from codemode._core.journal.saved_results import Ending, saved_ending
from codemode._core.journal.state import JournalState, open_status
from codemode._core.journal.writer import KEEP_SECONDS
from codemode._core.limits import Limits
from codemode._core.sandbox.protocol import ListEnded, ProtocolError, Recall
from codemode._core.storage.sql import Storage
from codemode._core.tools import values

MAX_CELLS = 100
"""How far back a session can recall."""

_CELL_BYTES, _ENTRY_BYTES = 1024, 200  # What Python spends on each, beside its text.
_GONE = "That cell is no longer kept: later cells took its room, or it expired."
_TOO_LARGE = "it was too large (max_recall_bytes)"
_NOT_ALLOWED = "the cell used a tool that is not allowed here"


class Held(NamedTuple):
    time: float
    journal: list[entries.Entry]
    """Empty once it is dropped. The cell is still counted, so that others keep their numbers."""
    ending: Ending | None
    size: int

    @property
    def is_whole(self) -> bool:
        return bool(self.journal) and not any(None in entry for entry in self.journal)


class EndedCells:
    """One session's ended journals that are not in storage, oldest first."""

    def __init__(self) -> None:
        self.cells = OrderedDict[str, Held]()
        self.size = 0

    def add(
        self, cell_id: str, journal: list[entries.Entry], ending: Ending, size: int, room: int
    ) -> None:
        """`size` is that of the journal. Of one that is over `room`, values are dropped."""
        own = _CELL_BYTES + len(ending.value or b"") + len(ending.output or "")
        if own + size > room:
            journal, size = _within(room - own, journal)
        last = next(reversed(self.cells.values())).time if self.cells else 0.0
        # The clock may have been set back.
        self.cells[cell_id] = Held(max(time.time(), last), journal, ending, own + size)
        self.size += own + size
        if len(self.cells) > MAX_CELLS:
            self.size -= self.cells.popitem(last=False)[1].size
        self.shrink_to(max(room, own + size))

    def shrink_to(self, size: int) -> None:
        for cell_id, held in list(self.cells.items()) if self.size > size else ():
            if self.size > size:
                self.cells[cell_id] = Held(held.time, [], None, 0)
                self.size -= held.size


def _within(room: int, journal: list[entries.Entry]) -> tuple[list[entries.Entry], int]:
    """Drop the inputs and results that do not fit, and give the size of what is left."""
    kept, size = [], 0
    entry: Any
    for entry in journal:
        size += _ENTRY_BYTES
        for name in "input", "value":
            if size + (length := len(getattr(entry, name, b""))) <= room or length < _ENTRY_BYTES:
                size += length
            else:
                entry = entry._replace(**{name: None})
        kept.append(entry)
    return kept, size


class _Call(NamedTuple):
    name: str
    status: str
    input: bytes | None
    result: bytes | None


class _Cell(NamedTuple):
    ending: Ending
    calls: list[_Call]


def _cell_of(past: JournalState, ending: Ending) -> _Cell:
    calls = []
    for number, (name, input) in enumerate(past.issued, start=1):
        if ended := past.outcomes.get(number):
            name, status, message = ended.name, ended.status, ended.message
        else:
            status = open_status(past, number)
            status, message = ending.cut_off.get(number, (status, STATUS_MESSAGES[status]))
        result = ended.value if ended and status == "ok" else _wire(message)
        given = past.edited_input(number, name) or (b"{}" if input == b"" else input)
        calls.append(_Call(values.well_formed(name), status, given, result))
    return _Cell(ending, calls)


class Recaller:
    """Answers one cell's questions. guest/recall.js asks them."""

    def __init__(
        self, session_id: str, held: EndedCells, storage: Storage, catalog: Catalog, limits: Limits
    ) -> None:
        self._session_id, self._held, self._storage = session_id, held, storage
        self._catalog, self._limits = catalog, limits
        self._read: dict[str, _Cell] = {}  # Storage is slow to ask for each part.
        self._read_bytes = 0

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
            if is_withheld or getattr(record.ending, part) is None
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
            return _found(record.ending.value)
        return _found(_wire(record.ending.output))

    def _part_of_call(self, record: _Cell, question: Recall) -> bytes:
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
        times |= {cell_id: held.time for cell_id, held in self._held.cells.items()}
        return sorted(times, key=times.__getitem__)[::-1][:MAX_CELLS]

    async def _find(self, cell_id: str) -> _Cell | None:
        if cell_id in self._read:
            return self._read[cell_id]
        if (held := self._held.cells.get(cell_id)) and held.journal and held.ending:
            cell = _cell_of(JournalState(cell_id, held.journal), held.ending)
        elif (log := await self._storage.read(self._session_id, cell_id)) and log.state == "ended":
            past = JournalState(cell_id, await entries.parse_all(log.entries, f"cell {cell_id}"))
            cell = _cell_of(past, saved_ending(past))
            self._read_bytes += sum(map(len, log.entries))
        else:
            return None
        if self._read_bytes > self._limits.max_recall_bytes:
            self._read, self._read_bytes = {}, 0
        self._read[cell_id] = cell
        return cell


def _missing(**parts: bytes | None) -> dict[str, str]:
    return {name: _TOO_LARGE for name, part in parts.items() if part is None}


def _found(wire: bytes | None) -> bytes:
    if wire is None:
        return _wire({"gone": _GONE})
    return b'{"found":%b}' % wire if wire else b"{}"


def _wire(plain: Any) -> bytes:
    return values.encode(plain)[1]
