"""A list of JSON values that a host keeps with a session, such as an agent's checkpoints.

In storage, each line is an entry, or the mark of a claim. Storage appends only at the length that
the writer expects, so of two replicas that claim at once, one wins.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self, TypeVar

import anyio

from codemode.errors import CodemodeError
from codemode.storage.base import Storage, StorageError

T = TypeVar("T")

_KEEP_SECONDS = 30 * 24 * 3600
"""After it was last claimed or written to."""

_MARK = "#1 "
"""No JSON begins so. The number is the version of this format."""


class LogInUse(CodemodeError, RuntimeError):
    pass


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
        start: Callable[[], Awaitable[object]],
        claims: set[tuple[str, str]],
        max_bytes: int,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"A log's name is a string that is not empty, not {name!r}.")
        self._storage, self._start, self._max_bytes = storage, start, max_bytes
        self._key = session_id, f"log/{name}"  # Apart from the journals of cells.
        self._title = f"The {name!r} log of session {session_id!r}"
        self._claims = claims  # Those of this runtime, which storage cannot tell apart.
        self._lines: list[str] = []
        self._entries: list[str] = []
        self._size = 0
        self._is_held = False
        self._turns = anyio.Lock()

    async def read(self, *, start: int = 0) -> list[Any]:
        """The entries from `start` on. It needs no claim."""
        async with self._turns:
            if not self._is_held:
                await self._refresh()
        try:
            return list(map(json.loads, self._entries[start:]))
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self._title} is corrupt, or from a newer codemode.") from error

    async def append(self, *entries: Any) -> None:
        """All or nothing. It returns once they would survive a crash, even if cancelled."""
        lines = [json.dumps(entry, separators=(",", ":")) for entry in entries]
        with anyio.CancelScope(shield=True):
            async with self._turns:
                if not self._is_held:
                    raise RuntimeError("Claim the log first, with `async with`.")
                if not await self._write(lines, is_held=True):
                    raise StorageError(f"{self._title} was deleted, or claimed elsewhere.")

    async def __aenter__(self) -> Self:
        busy = f"{self._title} is in use. Wait for that work to end, or use another session."
        if self._key in self._claims:
            raise LogInUse(busy)
        self._claims.add(self._key)
        try:
            async with self._turns:
                is_held_elsewhere = await self._refresh()
                if self._size > self._max_bytes:
                    limit = f"max_journal_bytes ({self._max_bytes:,})"
                    raise StorageError(f"{self._title} is over {limit}. Begin a new session.")
                mark = _MARK + os.urandom(8).hex()
                if is_held_elsewhere or not await self._write([mark], is_held=True):
                    raise LogInUse(busy)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        try:
            # If this fails, other replicas wait until we next use the log, or close.
            with anyio.CancelScope(shield=True), suppress(StorageError):
                if self._is_held:
                    await _to_the_end(self._release)
        finally:
            self._is_held = False
            self._claims.remove(self._key)

    async def _release(self) -> None:
        async with self._turns:
            await self._write([], is_held=False)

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

    async def _write(self, lines: list[str], *, is_held: bool) -> bool:
        async def write() -> bool:
            state = "held" if is_held else "free"
            has_won = await self._storage.append(
                *self._key, len(self._lines), lines, state=state, keep_seconds=_KEEP_SECONDS
            )
            if has_won:
                self._keep(lines)
                self._is_held = is_held
            return has_won

        return await _to_the_end(write)

    def _keep(self, lines: list[str]) -> None:
        self._lines += lines
        self._entries += (line for line in lines if not line.startswith(_MARK))
        self._size += sum(map(len, lines))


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
