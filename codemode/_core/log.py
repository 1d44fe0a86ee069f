"""A list of JSON values that a host keeps with a session, such as an agent's checkpoints.

In storage, each line is an entry, or the mark of a claim.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

import anyio

from codemode._core.errors import CodemodeError
from codemode._core.storage.base import DEADLINE_SECONDS, NotWritten, StorageError
from codemode._core.storage.claims import Batch, Claim, Claims, WriteConflict
from codemode._core.storage.sql import Storage

T = TypeVar("T")

_KEEP_SECONDS = 30 * 24 * 3600
"""After it was last claimed or written to."""

_MARK = "#1 "
"""No JSON begins so. The number is the version of this format."""


class LogInUse(CodemodeError, RuntimeError):
    """Another holder, in this runtime or on another replica, has claimed the log."""


class Log:
    """Made by `Session.log`. It only grows, and only inside `async with`, which claims it.

    One holder has the claim at a time, on any replica. A dead holder's claim lapses.
    """

    def __init__(
        self,
        storage: Storage,
        session_id: str,
        name: str,
        *,
        start: Callable[[], Awaitable[Claims]],
        max_bytes: int,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"A log's name is a string that is not empty, not {name!r}.")
        self._storage, self._start, self._max_bytes = storage, start, max_bytes
        self._key = session_id, f"log/{name}"  # Apart from the journals of cells.
        self._title = f"The {name!r} log of session {session_id!r}"
        self._lines: list[str] = []
        self._entries: list[str] = []
        self._size = 0
        self._claim: Claim | None = None
        self._claims: Claims | None = None
        self._turns = anyio.Lock()

    async def read(self, *, start: int = 0) -> list[Any]:
        """The entries from `start` on. It needs no claim."""
        async with self._turns:
            if not self._claim or self._claim.saved > len(self._lines):
                await self._refresh()
        try:
            return list(map(json.loads, self._entries[start:]))
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self._title} is corrupt, or from a newer codemode.") from error

    async def append(self, *entries: Any) -> None:
        """All or nothing. It returns once they would survive a crash, even if cancelled.

        After a `StorageError` they may still be saved, ahead of any later ones. If the next
        `append` under the same claim repeats them, they are saved once.
        """
        lines = [json.dumps(entry, separators=(",", ":")) for entry in entries]
        with anyio.CancelScope(shield=True):
            async with self._turns:
                if not self._claim:
                    raise RuntimeError("Claim the log first, with `async with`.")
                if not await _to_the_end(partial(self._write, self._claim, lines)):
                    raise StorageError(f"{self._title} was deleted, or claimed elsewhere.")

    async def __aenter__(self) -> Self:
        busy = f"{self._title} is in use. Wait for that work to end, or use another session."
        claims, claim = await self._start(), Claim(self._storage, self._key, 0)
        await claims.flush(self._key)
        try:
            claims.take(claim)
        except WriteConflict:
            raise LogInUse(busy) from None
        self._claims, self._claim = claims, claim
        try:
            async with self._turns:
                # A write that an earlier holder left unconfirmed may land ahead of the first try.
                if not (await self._mark(claim) or await self._mark(claim)):
                    raise LogInUse(busy)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await _to_the_end(self._release)

    async def _mark(self, claim: Claim) -> bool:
        is_held_elsewhere = await self._refresh()
        if self._size > self._max_bytes:
            limit = f"max_journal_bytes ({self._max_bytes:,})"
            raise StorageError(f"{self._title} is over {limit}. Begin a new session.")
        if is_held_elsewhere:
            return False
        claim.saved, claim.unconfirmed = len(self._lines), None
        return await self._write(claim, [_MARK + os.urandom(8).hex()])

    async def _release(self) -> None:
        """If storage fails, `Claims` keeps trying, since other replicas wait for this."""
        async with self._turns:
            claim, self._claim = self._claim, None
            if not (claim and self._claims):
                return
            try:
                with anyio.move_on_after(DEADLINE_SECONDS), suppress(StorageError):
                    if claim.last_write:
                        await claim.last_write()
            finally:
                self._claims.release(claim)

    async def _refresh(self) -> bool:
        """Read what is new, and say whether another replica holds the claim."""
        await self._start()
        last = self._lines[-1:]
        found = await self._storage.read(*self._key, len(self._lines) - len(last))
        if last and (found is None or found.entries[:1] != last):  # It was erased since.
            self._lines, self._entries, self._size = [], [], 0
            return await self._refresh()
        self._keep(found.entries[len(last) :] if found else [])
        return found is not None and (found.state, found.writer) == ("held", "alive")

    async def _write(self, claim: Claim, lines: list[str]) -> bool:
        """`False` means that the log was deleted, or claimed by another."""
        claim.last_write = partial(_free, claim)
        try:
            await _append(claim, Batch("held", lines, _KEEP_SECONDS))
        except WriteConflict:
            claim.last_write = claim.unconfirmed = None
            return False
        except NotWritten:
            if lines[:1] and lines[0].startswith(_MARK) and not claim.unconfirmed:
                claim.last_write = None
            raise
        # If earlier lines were confirmed on the way, the next read fetches them with these.
        if claim.saved == len(self._lines) + len(lines):
            self._keep(lines)
        return True

    def _keep(self, lines: list[str]) -> None:
        self._lines += lines
        self._entries += (line for line in lines if not line.startswith(_MARK))
        self._size += sum(map(len, lines))


async def _append(claim: Claim, batch: Batch) -> None:
    if last := claim.unconfirmed:
        await claim.send(last)
        if last == batch:
            return None
    deadline = anyio.current_time() + DEADLINE_SECONDS
    try:
        await claim.send(batch)
    except (NotWritten, WriteConflict):
        raise
    except StorageError:  # Perhaps only the reply was lost.
        with anyio.CancelScope(deadline=deadline):
            return await claim.send(batch)
        raise


async def _free(claim: Claim) -> None:
    with suppress(WriteConflict):
        await _append(claim, Batch("free", [], _KEEP_SECONDS))
    claim.last_write = None


async def _to_the_end(work: Callable[[], Awaitable[T]]) -> T:
    """In a task of its own, since asyncio's `Task.cancel` passes through a shield."""
    results: list[T] = []

    async def run() -> None:
        with anyio.CancelScope(shield=True):
            results.append(await work())

    try:
        async with anyio.create_task_group() as group:
            group.start_soon(run)
    except ExceptionGroup as errors:
        error = errors.exceptions[0]
        raise error from error.__cause__
    return results[0]
