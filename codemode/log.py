"""A list of JSON values that a host keeps with a session, such as an agent's checkpoints."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

import anyio

from codemode.storage.base import Storage, StorageError

KEEP_SECONDS = 30 * 24 * 3600
"""After its last entry."""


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
        self._storage, self._start, self._max_bytes = storage, start, max_bytes
        self._key = session_id, f"log/{name}"  # Apart from the journals of cells.
        self._title = f"The {name!r} log of session {session_id!r}"
        self._claims = claims  # Those of this runtime, which storage cannot tell apart.
        self._lines: list[str] = []
        self._is_held = self._has_written = False
        self._turns = anyio.Lock()

    async def read(self, *, start: int = 0) -> list[Any]:
        """The entries from `start` on. It needs no claim."""
        async with self._turns:
            if not self._is_held:
                await self._refresh()
        try:
            return list(map(json.loads, self._lines[start:]))
        except (ValueError, RecursionError) as error:
            raise StorageError(f"{self._title} is corrupt.") from error

    async def append(self, *entries: Any) -> None:
        """All or nothing. It returns once they would survive a crash, even if cancelled."""
        lines = [json.dumps(entry, separators=(",", ":")) for entry in entries]
        with anyio.CancelScope(shield=True):
            async with self._turns:
                if not self._is_held:
                    raise RuntimeError("Claim the log first, with `async with`.")
                self._has_written = True
                if not await self._write(lines, "held"):
                    raise StorageError(f"{self._title} was written to elsewhere, or deleted.")
                self._lines += lines

    async def __aenter__(self) -> Self:
        busy = f"{self._title} is in use. Wait for that work to end, or use another session."
        if self._key in self._claims:
            raise RuntimeError(busy)
        self._claims.add(self._key)
        try:
            async with self._turns:
                if await self._refresh():
                    raise RuntimeError(busy)
            if sum(map(len, self._lines)) > self._max_bytes:
                limit = f"max_journal_bytes ({self._max_bytes:,})"
                raise StorageError(f"{self._title} is over {limit}. Begin a new session.")
        except BaseException:
            self._claims.remove(self._key)
            raise
        self._is_held, self._has_written = True, False
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._is_held = False
        try:
            # If this fails, other replicas wait until we next use the log, or close.
            with anyio.CancelScope(shield=True), suppress(StorageError):
                async with self._turns:
                    if self._has_written:
                        await self._write([], "free")
        finally:
            self._claims.remove(self._key)

    async def _refresh(self) -> bool:
        """Read what is new, and say whether another replica holds the claim."""
        await self._start()
        last = self._lines[-1:]
        found = await self._storage.read(*self._key, len(self._lines) - len(last))
        if last and (found is None or found.entries[:1] != last):  # It was erased since.
            self._lines = []
            return await self._refresh()
        self._lines += found.entries[len(last) :] if found else []
        return found is not None and (found.state, found.writer) == ("held", "alive")

    async def _write(self, lines: list[str], state: str) -> bool:
        return await self._storage.append(
            *self._key, len(self._lines), lines, state=state, keep_seconds=KEEP_SECONDS
        )
