"""Collects one cell's entries, and saves them when it matters."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import anyio

from codemode.journal.entries import Entry, write
from codemode.limits import Limits
from codemode.storage.base import ENTRY_BYTES, Storage, StorageError

State: TypeAlias = Literal["running", "paused", "ended"]

KEEP_SECONDS = 7 * 24 * 3600
"""After its last entry; for a paused cell, after its approvals expire."""


class Taken(StorageError):
    """Someone else has written to this journal."""


class Journal:
    def __init__(
        self, storage: Storage, session_id: str, cell_id: str, limits: Limits, saved: int = 0
    ) -> None:
        self.is_durable = storage.is_durable
        self.saved = saved
        """How many entries are in storage."""
        self.length = saved
        self._storage = storage
        self._key = session_id, cell_id
        self._limits = limits
        self._unsaved: list[Entry] = []
        self._size = 0
        self._saving: anyio.Lock | None = None
        self._is_unsure = False  # A write failed, but may have gone through.

    @property
    def is_full(self) -> bool:
        return self._size > self._limits.max_journal_bytes

    def add(self, entry: Entry, size: int = 0) -> None:
        self._size += ENTRY_BYTES + size
        self.length += 1
        if not self.is_full:
            self._unsaved.append(entry)
        elif not self._saving or not self._saving.locked():
            self._unsaved.clear()  # It can never be saved now. The cell may still run to its end.

    async def save(self, state: State = "running", closing: Sequence[Entry] = ()) -> None:
        """Return once all that was added so far is in storage. Concurrent saves share a write.

        The `closing` entries go with it, and are forgotten if it fails.
        """
        wanted = self.length
        self._saving = self._saving or anyio.Lock()
        # An abandoned write could still land, and we would lose count.
        with anyio.CancelScope(shield=True):
            async with self._saving:
                if self.is_full and state != "ended":
                    limit = self._limits.max_journal_bytes
                    raise StorageError(f"the cell's journal is over max_journal_bytes ({limit:,})")
                if closing or self.saved < wanted:
                    await self._write(state, list(map(write, closing)))

    async def _write(self, state: State, closing: list[str]) -> None:
        lines = list(map(write, self._unsaved))
        landed = await self._storage.read(*self._key, self.saved) if self._is_unsure else None
        if landed and landed.entries == lines[: len(landed.entries)]:
            self._count(len(landed.entries))
            del lines[: len(landed.entries)]
        self._is_unsure = True
        keep = KEEP_SECONDS + (self._limits.approval_seconds if state == "paused" else 0)
        if not await self._storage.append(
            *self._key, self.saved, lines + closing, state=state, keep_seconds=keep
        ):
            raise Taken("the cell was taken over by another replica, or its session was deleted")
        self._is_unsure = False
        self._count(len(lines))

    def _count(self, written: int) -> None:
        self.saved += written
        del self._unsaved[:written]
