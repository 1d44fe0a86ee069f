"""Gathers a cell's entries, and writes them to storage when it matters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypeAlias

import anyio

from codemode._core.journal.entries import Entry, write_all
from codemode._core.limits import Limits
from codemode._core.storage.base import ENTRY_BYTES, StorageError
from codemode._core.storage.claims import GRACE_SECONDS, Batch, Claim, Key, WriteConflict
from codemode._core.storage.sql import Storage
from codemode._core.util.tasks import log

State: TypeAlias = Literal["running", "paused", "interrupted", "ended"]

KEEP_SECONDS = 7 * 24 * 3600
"""After its last entry; for a paused cell, after its approvals expire."""


class Journal(Claim):
    def __init__(
        self, storage: Storage, key: Key, limits: Limits, saved: int = 0, *, is_known: bool = False
    ) -> None:
        """`is_known` says that others know of the cell even before its first write."""
        super().__init__(storage, key, saved)
        self.is_durable = storage.is_durable
        self.length = saved
        self.unsaved: list[Entry] = []
        self._is_known, self._limits = is_known, limits
        self._room = limits.max_journal_bytes
        self._closing: list[str] = []  # The lines of the last batch that were never added.
        self._saving: anyio.Lock | None = None

    @property
    def may_be_saved(self) -> bool:
        """Whether someone could find the cell in storage, and so resume it."""
        return bool(self.saved or self.unconfirmed or self._is_known)

    @property
    def is_full(self) -> bool:
        return self._room < 0

    @property
    def size(self) -> int:
        """Of the entries that this writer has added."""
        return self._limits.max_journal_bytes - self._room

    def add(self, entry: Entry, size: int = 0) -> None:
        self._room -= ENTRY_BYTES + size
        self.length += 1
        if self._room >= 0:
            self.unsaved.append(entry)
        elif not self._saving or not self._saving.locked():
            self.unsaved.clear()  # It can never be saved now. The cell may still run to its end.

    async def save(self, state: State = "running", closing: Sequence[Entry] = ()) -> None:
        """Return once all that was added so far is in storage. Concurrent saves share a write.

        The `closing` entries go with it, and are forgotten if it fails.
        """
        wanted = self.length
        self._saving = self._saving or anyio.Lock(fast_acquire=True)
        async with self._saving:
            if self.is_full and state != "ended":
                limit = self._limits.max_journal_bytes
                raise StorageError(f"the cell's journal is over max_journal_bytes ({limit:,})")
            if closing or self.saved < wanted or state != "running":
                await self._write(state, await write_all(closing))

    async def close(self, state: State, closing: Sequence[Entry], deadline: float) -> bool:
        """Make the last write, and say whether that worked. If not, it stays due."""
        self.close_later(state, closing)
        try:
            with finishing_by(deadline):
                await self.save(state, closing)
        except StorageError as error:
            log.error("The end of cell %s could not be saved: %s", self.key[1], error)
            if isinstance(error, WriteConflict) or not self.may_be_saved:
                self.last_write = None
            return not self.may_be_saved
        self.last_write = None
        return True

    def close_later(self, state: State, closing: Sequence[Entry]) -> None:
        self.last_write = partial(self._retry_close, state, closing)

    async def _retry_close(self, state: State, closing: Sequence[Entry]) -> None:
        assert self._saving
        async with self._saving:
            if self.last_write:
                await self._write(state, await write_all(closing))
                self.last_write = None

    async def _write(self, state: State, closing: list[str]) -> None:
        if last := self.unconfirmed:
            # Sent again, it lands at most once, and the first copy can then never land late.
            await self._send(last)
            if (last.state, self._closing) == (state, closing) and not self.unsaved:
                return
        keep = KEEP_SECONDS + (self._limits.approval_seconds if state == "paused" else 0)
        lines, self._closing = await write_all(self.unsaved), closing
        await self._send(Batch(state, lines + closing, keep))

    async def _send(self, batch: Batch) -> None:
        await self.send(batch)
        self.length += len(self._closing)
        del self.unsaved[: len(batch.lines) - len(self._closing)]


@contextmanager
def finishing_by(deadline: float) -> Iterator[None]:
    """Shield work on storage from cancellation, up to `deadline` or for `GRACE_SECONDS`."""
    deadline = max(deadline, anyio.current_time() + GRACE_SECONDS)
    with anyio.CancelScope(deadline=deadline, shield=True) as scope:
        yield
    if scope.cancelled_caught:
        raise StorageError("Storage did not answer within the cell's wall_seconds.")
