"""Collects one cell's entries, and saves them when it matters."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import anyio

from codemode._util.tasks import log
from codemode.durable.entries import Entry, write
from codemode.limits import Limits
from codemode.storage.base import ENTRY_BYTES, Storage, StorageError

State: TypeAlias = Literal["running", "paused", "interrupted", "ended"]

KEEP_SECONDS = 7 * 24 * 3600
"""After its last entry; for a paused cell, after its approvals expire."""
RETRY_SECONDS = 3600
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 30


class WriteConflict(StorageError):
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
        self._doubt: tuple[list[str], list[str]] | None = None  # A failed write may have landed.
        self.owed: tuple[State, Sequence[Entry]] | None = None
        """An ending that storage did not take. Until it has, others think that the cell runs."""

    @property
    def may_be_saved(self) -> bool:
        return bool(self.saved or self._doubt)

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
                if closing or self.saved < wanted or state != "running":
                    await self._write(state, list(map(write, closing)))

    async def close(self, state: State, closing: Sequence[Entry]) -> None:
        """Save an ending, or else owe it."""
        try:
            await self.save(state, closing)
        except StorageError as error:
            log.error("The end of cell %s could not be saved: %s", self._key[1], error)
            self.owed = None if isinstance(error, WriteConflict) else (state, closing)

    async def keep_trying(self) -> None:
        """Save what is owed, once storage is back."""
        delay = _FIRST_DELAY_SECONDS
        with anyio.move_on_after(RETRY_SECONDS):
            while self.owed:
                await anyio.sleep(delay := min(2 * delay, _MAX_DELAY_SECONDS))
                try:
                    await self.save(*self.owed)
                except StorageError as error:
                    if not isinstance(error, WriteConflict):
                        continue
                self.owed = None

    async def _write(self, state: State, closing: list[str]) -> None:
        if self._doubt:
            lines, old_closing = self._doubt
            found = await self._storage.read(*self._key, self.saved)
            if found and found.entries == lines + old_closing:
                self._count(lines, old_closing)
                if closing and closing == old_closing:
                    return
        if state == "ended" and not self.saved:  # Nobody can have heard of the cell.
            return
        lines = list(map(write, self._unsaved))
        self._doubt = lines, closing
        keep = KEEP_SECONDS + (self._limits.approval_seconds if state == "paused" else 0)
        if not await self._storage.append(
            *self._key, self.saved, lines + closing, state=state, keep_seconds=keep
        ):
            raise WriteConflict(
                "the cell was taken over by another replica, or its session was deleted"
            )
        self._count(lines, closing)

    def _count(self, lines: list[str], closing: list[str]) -> None:
        self._doubt = None
        self.saved += len(lines) + len(closing)
        self.length += len(closing)
        del self._unsaved[: len(lines)]
