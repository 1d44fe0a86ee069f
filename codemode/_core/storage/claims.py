"""The claim on a log, which is a cell's journal or a host's own entries.

Storage appends only at the length that the writer expects. So of two replicas that claim at once,
one wins, and a write that is sent twice lands at most once.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import anyio

from codemode._core.storage.base import NotWritten, StorageError
from codemode._core.storage.sql import Storage
from codemode._core.util.tasks import Tasks

GRACE_SECONDS = 2
"""How long storage gets for a write that must be tried although its time is up."""
_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2

Key: TypeAlias = tuple[str, str]
"""A session's id, and the log's name."""


class WriteConflict(StorageError):
    """Someone else holds this log, or has written to it."""


class Batch(NamedTuple):
    state: str
    lines: list[str]
    keep_seconds: float


class Claim:
    """Appends to one log, and keeps count through writes that fail but may have landed."""

    def __init__(self, storage: Storage, key: Key, saved: int) -> None:
        self.storage, self.key = storage, key
        self.saved = saved
        """How many lines are in storage."""
        self.unconfirmed: Batch | None = None
        """The last write, if it failed in such a way that it may have landed, or may yet."""
        self.last_write: Callable[[], Awaitable[None]] | None = None
        """An ending that storage has yet to take. Until it has, others see the log as held."""

    async def send(self, batch: Batch) -> None:
        """Append it. An unconfirmed batch must be sent again before any other."""
        is_repeat, self.unconfirmed = batch is self.unconfirmed, batch
        state, lines, keep_seconds = batch
        try:
            has_landed = await self.storage.append(
                *self.key, self.saved, lines, state=state, keep_seconds=keep_seconds
            )
        except NotWritten as error:
            if is_repeat:  # The first one may still land.
                raise StorageError(*error.args) from error
            self.unconfirmed = None
            raise
        if is_repeat and not has_landed:
            # Another holder would have begun with a mark of its own, so equal lines are ours.
            found = await self.storage.read(*self.key, self.saved)
            has_landed = found is not None and found.entries[: len(lines)] == lines
        if not has_landed:
            raise WriteConflict("another replica has taken it, or its session was deleted")
        self.unconfirmed = None
        self.saved += len(lines)


class Claims:
    """Those that one runtime holds. Storage cannot tell one runtime's holders apart."""

    def __init__(self) -> None:
        self._held: dict[Key, Claim] = {}
        self._closing: dict[Key, Claim] = {}
        self._retrying = Tasks()

    def take(self, claim: Claim) -> None:
        """With no `await`, so that of two callers only one can succeed."""
        if self.holds(claim.key):
            raise WriteConflict("another task of this runtime holds it")
        self._held[claim.key] = claim

    def release(self, claim: Claim) -> None:
        """A last write that is still due is retried until storage takes it."""
        del self._held[claim.key]
        if claim.last_write:
            self._closing[claim.key] = claim
            if not self._retrying:
                self._retrying.spawn(self._keep_retrying)

    def holds(self, key: Key) -> bool:
        return key in self._held or key in self._closing

    async def flush(self, key: Key) -> None:
        """Make the log's last write now, if it is still due."""
        if claim := self._closing.get(key):
            with suppress(WriteConflict):
                if claim.last_write:
                    await claim.last_write()
            claim.last_write = None
            if self._closing.get(key) is claim:
                del self._closing[key]

    async def flush_session(self, session_id: str) -> None:
        for key in [key for key in self._closing if key[0] == session_id]:
            await self.flush(key)

    async def aclose(self) -> None:
        """Try once more. A claim that still stands then lapses with our storage."""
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
                await self.flush(key)
