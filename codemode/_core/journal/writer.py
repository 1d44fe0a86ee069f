"""Writes cells' journals to storage, and keeps count of what has landed there."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Literal, NamedTuple, TypeAlias

import anyio

from codemode._core.journal.entries import Entry, write_all
from codemode._core.limits import Limits
from codemode._core.storage.base import ENTRY_BYTES, NotWritten, Storage, StorageError
from codemode._core.util.tasks import Tasks, log

State: TypeAlias = Literal["running", "paused", "interrupted", "ended"]

KEEP_SECONDS = 7 * 24 * 3600
"""After its last entry; for a paused cell, after its approvals expire."""
GRACE_SECONDS = 2
"""How long storage gets for a write that must be tried although the cell's time is up."""
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2


class WriteConflict(StorageError):
    """Someone else has written to this journal."""


class _Batch(NamedTuple):
    state: State
    lines: list[str]
    closing: list[str]


class Journal:
    """One cell's entries. They gather in memory, and are saved when it matters."""

    def __init__(
        self,
        storage: Storage,
        session_id: str,
        cell_id: str,
        limits: Limits,
        saved: int = 0,
        *,
        is_known: bool = False,
    ) -> None:
        """`is_known`: others know of the cell even before its first write."""
        self._is_known = is_known
        self.key = session_id, cell_id
        self.is_durable = storage.is_durable
        self.saved = saved
        """How many entries are in storage."""
        self.length = saved
        self.unconfirmed: _Batch | None = None
        """The last write, if it failed in such a way that it may have landed, or may yet."""
        self.pending_close: tuple[State, Sequence[Entry]] | None = None
        """An ending that storage has not taken. Until it has, others see the cell as running."""
        self._storage, self._limits = storage, limits
        self._unsaved: list[Entry] = []
        self._room = limits.max_journal_bytes
        self._saving: anyio.Lock | None = None

    @property
    def may_be_saved(self) -> bool:
        """Whether someone could find the cell in storage, and so resume it."""
        return bool(self.saved or self.unconfirmed or self._is_known)

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def add(self, entry: Entry, size: int = 0) -> None:
        self._room -= ENTRY_BYTES + size
        self.length += 1
        if self._room >= 0:
            self._unsaved.append(entry)
        elif not self._saving or not self._saving.locked():
            self._unsaved.clear()  # It can never be saved now. The cell may still run to its end.

    async def save(self, state: State = "running", closing: Sequence[Entry] = ()) -> None:
        """Return once all that was added so far is in storage. Concurrent saves share a write.

        The `closing` entries go with it, and are forgotten if it fails.
        """
        wanted = self.length
        self._saving = self._saving or anyio.Lock()
        async with self._saving:
            if self.is_full and state != "ended":
                limit = self._limits.max_journal_bytes
                raise StorageError(f"the cell's journal is over max_journal_bytes ({limit:,})")
            if closing or self.saved < wanted or state != "running":
                await self._write(state, await write_all(closing))

    async def close(self, state: State, closing: Sequence[Entry], deadline: float) -> bool:
        """Save the last write, and say whether that worked. If not, it is left pending."""
        self.close_later(state, closing)
        try:
            with finishing_by(deadline):
                await self.save(state, closing)
        except StorageError as error:
            log.error("The end of cell %s could not be saved: %s", self.key[1], error)
            if isinstance(error, WriteConflict) or not self.may_be_saved:
                self.pending_close = None
            return not self.may_be_saved
        self.pending_close = None
        return True

    def close_later(self, state: State, closing: Sequence[Entry]) -> None:
        self.pending_close = state, closing

    async def retry_close(self) -> None:
        assert self._saving
        async with self._saving:
            if self.pending_close:
                state, closing = self.pending_close
                with suppress(WriteConflict):
                    await self._write(state, await write_all(closing))
                self.pending_close = None

    async def _write(self, state: State, closing: list[str]) -> None:
        if last := self.unconfirmed:
            # Sent again, it lands at most once, and the first copy can then never land late.
            await self._append(last)
            if (last.state, last.closing) == (state, closing) and not self._unsaved:
                return
        if self.may_be_saved or state != "ended":  # Otherwise nobody can have heard of the cell.
            await self._append(_Batch(state, await write_all(self._unsaved), closing))

    async def _append(self, batch: _Batch) -> None:
        is_repeat, self.unconfirmed = batch is self.unconfirmed, batch
        lines = batch.lines + batch.closing
        keep = KEEP_SECONDS + (self._limits.approval_seconds if batch.state == "paused" else 0)
        try:
            has_landed = await self._storage.append(
                *self.key, self.saved, lines, state=batch.state, keep_seconds=keep
            )
        except NotWritten:
            self.unconfirmed = batch if is_repeat else None
            raise
        if is_repeat and not has_landed:
            found = await self._storage.read(*self.key, self.saved)
            has_landed = found is not None and found.entries[: len(lines)] == lines
        if not has_landed:
            raise WriteConflict("another replica has taken the cell, or its session was deleted")
        self.unconfirmed = None
        self.saved += len(lines)
        self.length += len(batch.closing)
        del self._unsaved[: len(batch.lines)]


class Journals:
    """The journals that one runtime holds. Only it knows which of its own cells are over."""

    def __init__(self, storage: Storage, *, are_known: bool = False) -> None:
        self._storage, self._are_known = storage, are_known
        self._open: dict[tuple[str, str], Journal] = {}
        self._closing: dict[tuple[str, str], Journal] = {}
        self._retrying = Tasks()

    def open(self, session_id: str, cell_id: str, limits: Limits, saved: int = 0) -> Journal:
        """Raise `WriteConflict` if it is held. With no `await`, so only one caller can take it."""
        if self.holds(session_id, cell_id):
            raise WriteConflict("another resume has taken the cell")
        journal = Journal(
            self._storage, session_id, cell_id, limits, saved, is_known=self._are_known
        )
        self._open[journal.key] = journal
        return journal

    def release(self, journal: Journal) -> None:
        """Its cell is over. An ending that is still pending is retried until storage takes it."""
        del self._open[journal.key]
        if journal.pending_close:
            self._closing[journal.key] = journal
            if not self._retrying:
                self._retrying.spawn(self._keep_retrying)

    def holds(self, session_id: str, cell_id: str) -> bool:
        return (session_id, cell_id) in self._open or (session_id, cell_id) in self._closing

    async def flush(self, session_id: str, cell_id: str) -> None:
        """Save the cell's pending close now, if it has one."""
        if journal := self._closing.get((session_id, cell_id)):
            await journal.retry_close()
            if self._closing.get(journal.key) is journal:
                del self._closing[journal.key]

    async def flush_session(self, session_id: str) -> None:
        for key in [key for key in self._closing if key[0] == session_id]:
            await self.flush(*key)

    async def aclose(self) -> None:
        """Try once more. A cell whose end is lost is listed as interrupted."""
        await self._retrying.aclose()
        with anyio.move_on_after(GRACE_SECONDS):
            await self._flush_all()

    async def _keep_retrying(self) -> None:
        delay = _FIRST_DELAY_SECONDS
        while self._closing:
            await anyio.sleep(delay := min(2 * delay, _MAX_DELAY_SECONDS))
            await self._flush_all()

    async def _flush_all(self) -> None:
        for key in list(self._closing):
            with suppress(StorageError):
                await self.flush(*key)


@contextmanager
def finishing_by(deadline: float) -> Iterator[None]:
    """Shield work on storage from cancellation, up to `deadline` or for `GRACE_SECONDS`."""
    deadline = max(deadline, anyio.current_time() + GRACE_SECONDS)
    with anyio.CancelScope(deadline=deadline, shield=True) as scope:
        yield
    if scope.cancelled_caught:
        raise StorageError("Storage did not answer within the cell's wall_seconds.")
