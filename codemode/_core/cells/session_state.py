"""All that one runtime holds for one session id, whichever `Session` objects use it."""

from collections.abc import Iterable
from typing import Any, Protocol

import anyio

from codemode._core.calls.admission import ReadWriteLock
from codemode._core.calls.reads import Reads
from codemode._core.cells.recall import EndedCells
from codemode._core.results import CellError
from codemode._core.storage.notes import Notes
from codemode._core.storage.sql import Storage
from codemode._core.tools.resources import BackgroundResources, ResourceScope
from codemode._core.util.tasks import log

_MAX_SAVED_DECIMALS = 2000


class LiveCell(Protocol):
    """What its session needs of a `Cell`."""

    id: str
    is_unwanted: bool

    @property
    def conversation(self) -> Any: ...
    @property
    def has_ended(self) -> bool: ...
    def release(self) -> None: ...
    def stop_for_writes(self) -> list[str]: ...
    def fail(self, error: CellError) -> None: ...
    async def ended(self) -> None: ...


class SessionState:
    """It lasts while a `Session`, a cell or a journal that is held for `recall()` refers to it."""

    def __init__(self, id: str, storage: Storage, background: BackgroundResources) -> None:
        self.id, self._storage, self._background = id, storage, background
        self.cells: dict[str, LiveCell] = {}
        """Those that are running, or whose end nobody has read."""
        self.ended = EndedCells()
        self.is_wanted = False
        """The model has been told to recall a cell, so a host should keep the conversation."""
        self.shapes_told: set[str] = set()
        """The tools whose kind of result the model has seen."""
        self.whole_decimals: dict[str, None] = {}
        self._saved_decimals = Notes(storage, id, "whole decimals")
        self.reads, self.masks = Reads(storage, id), Reads(storage, id, "masks")
        self.exclusive_lock = ReadWriteLock()
        self.direct_order: ReadWriteLock | None = None

    @property
    def is_durable(self) -> bool:
        return self._storage.is_durable

    @property
    def has_resources(self) -> bool:
        """Whether a call has left something running."""
        return self.id in self._background

    async def has_values(self) -> bool:
        return self.is_wanted or await self._storage.has_values(self.id)

    async def has_reads(self) -> bool:
        """Say whether to erase it would let a tool whose rule is `after` go unasked."""
        return bool(await self.reads.all())

    async def save_decimals(self) -> None:
        """So that a resume or a `load` on another replica knows them too."""
        ours = dict.fromkeys(list(self.whole_decimals), "")
        await self._saved_decimals.update(
            lambda saved: dict(list((saved | ours).items())[-_MAX_SAVED_DECIMALS:])
        )

    async def load_decimals(self) -> None:
        self.whole_decimals.update(dict.fromkeys(await self._saved_decimals.read()))

    async def has_cell(self, cell_id: str) -> bool:
        return cell_id in self.cells or await self._storage.read(self.id, cell_id) is not None

    async def unfinished_cells(self) -> set[str]:
        """Those that are running or paused, or whose end nobody has read."""
        return {*await self._storage.names(self.id, "paused"), *self.cells}

    def forget(self, cell: LiveCell) -> None:
        if self.cells.get(cell.id) is cell:  # It may have been resumed since.
            del self.cells[cell.id]

    async def end_cells(self, cell_ids: Iterable[str]) -> None:
        """End those of these cells that are live here, drop their results, and wait for them."""
        cells = [self.cells[id] for id in cell_ids if id in self.cells]
        # Every kill comes before any await, since a second `Task.cancel()` breaks the shield.
        for cell in cells:
            cell.is_unwanted = True
            cell.release()
            if cell.has_ended:
                self.forget(cell)
        for cell in cells:
            with anyio.CancelScope(shield=True):
                await cell.ended()

    async def finish_writes(self, cell_ids: Iterable[str], seconds: float) -> None:
        """Before a close, which would cancel them: stop the cells that are writing, and wait."""
        cells = [self.cells[id] for id in cell_ids if id in self.cells]
        try:
            with anyio.move_on_after(seconds):
                for cell in [cell for cell in cells if cell.stop_for_writes()]:
                    await cell.ended()
        finally:
            if cut := [name for cell in cells for name in cell.stop_for_writes()]:
                log.warning("Closing session %r cuts off these calls: %s", self.id, ", ".join(cut))

    async def end_resources(self) -> None:
        await ResourceScope(self._background, self.id).aclose(whole_session=True)

    async def erase(self) -> None:
        """Erase its values and journals, here and in storage."""
        self.ended.shrink_to(0)
        self.ended.cells.clear()
        self.shapes_told.clear()
        self.whole_decimals.clear()
        self.reads.forget()
        self.is_wanted = False
        await self._storage.delete(self.id)
