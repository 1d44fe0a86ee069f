"""A list of JSON values that a host keeps with a session, such as an agent's checkpoints.

In storage, each line is an entry, or the mark of a claim. Storage appends only at the length that
the writer expects, so of two replicas that claim at once, one wins.
"""

import json
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

import anyio

from codemode._core.errors import CodemodeError
from codemode._core.storage.base import DEADLINE_SECONDS, NotWritten, Storage, StorageError
from codemode._core.util.tasks import Tasks

T = TypeVar("T")

_KEEP_SECONDS = 30 * 24 * 3600
"""After it was last claimed or written to."""

_MARK = "#1 "
"""No JSON begins so. The number is the version of this format."""

_FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.05, 2


class LogInUse(CodemodeError, RuntimeError):
    """Another holder, in this runtime or on another replica, has claimed the log."""


class _Writer:
    """Appends under one claim, and keeps count through writes that fail but may have landed."""

    def __init__(self, storage: Storage, key: tuple[str, str], length: int) -> None:
        self.length = length
        self._storage, self._key = storage, key
        self._unconfirmed: list[str] | None = None
        self._is_held = False

    async def write(self, lines: list[str]) -> bool:
        """`False` means that the log was deleted, or claimed by another."""
        if self._unconfirmed is not None:
            is_retry = lines == self._unconfirmed
            if not await self._confirm(self._unconfirmed) or is_retry:
                return self._is_held
        deadline = anyio.current_time() + DEADLINE_SECONDS
        self._unconfirmed = lines
        try:
            return self._count(lines, await self._append(lines, "held"))
        except NotWritten:
            self._unconfirmed = None
            raise
        except StorageError:  # Perhaps only the reply was lost.
            with anyio.CancelScope(deadline=deadline), suppress(StorageError):
                return await self._confirm(lines)
            raise

    async def release(self) -> bool:
        """`False` means that storage failed, and that the claim may still stand."""
        with anyio.move_on_after(DEADLINE_SECONDS), suppress(StorageError):
            if self._unconfirmed is not None:
                await self._confirm(self._unconfirmed)
            if self._is_held:
                await self._append([], "free")
            return True
        return False

    async def _confirm(self, lines: list[str]) -> bool:
        if await self._append(lines, "held"):
            return self._count(lines, True)
        # Another holder would have begun with a mark of its own, so equal lines are ours.
        found = await self._storage.read(*self._key, self.length)
        is_ours = bool(lines and found and found.entries[: len(lines)] == lines)
        return self._count(lines, is_ours)

    async def _append(self, lines: list[str], state: str) -> bool:
        return await self._storage.append(
            *self._key, self.length, lines, state=state, keep_seconds=_KEEP_SECONDS
        )

    def _count(self, lines: list[str], has_landed: bool) -> bool:
        self._unconfirmed, self._is_held = None, has_landed
        self.length += len(lines) if has_landed else 0
        return has_landed


class Claims:
    """The logs that one runtime holds. Storage cannot tell one runtime's holders apart."""

    def __init__(self) -> None:
        self._held: set[tuple[str, str]] = set()
        self._releases = defaultdict[int, Tasks](Tasks)  # By process: a fork has none running.

    def take(self, key: tuple[str, str]) -> bool:
        is_free = key not in self._held
        self._held.add(key)
        return is_free

    async def release(self, key: tuple[str, str], writer: _Writer | None) -> None:
        """If storage fails, keep trying in the background, since other replicas wait for this."""
        try:
            if writer and not await writer.release():
                self._releases[os.getpid()].spawn(partial(self._keep_releasing, writer))
        finally:
            self._held.remove(key)

    async def aclose(self) -> None:
        """What is still unreleased lapses when storage closes."""
        await self._releases[os.getpid()].aclose()

    async def _keep_releasing(self, writer: _Writer) -> None:
        delay = _FIRST_DELAY_SECONDS
        while True:
            await anyio.sleep(delay := min(2 * delay, _MAX_DELAY_SECONDS))
            if await writer.release():
                return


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
        claims: Claims,
        max_bytes: int,
    ) -> None:
        if not (isinstance(name, str) and name):
            raise TypeError(f"A log's name is a string that is not empty, not {name!r}.")
        self._storage, self._start, self._max_bytes = storage, start, max_bytes
        self._key = session_id, f"log/{name}"  # Apart from the journals of cells.
        self._title = f"The {name!r} log of session {session_id!r}"
        self._claims = claims
        self._lines: list[str] = []
        self._entries: list[str] = []
        self._size = 0
        self._writer: _Writer | None = None  # While it is claimed.
        self._turns = anyio.Lock()

    async def read(self, *, start: int = 0) -> list[Any]:
        """The entries from `start` on. It needs no claim."""
        async with self._turns:
            if not self._writer or self._writer.length > len(self._lines):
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
                if not self._writer:
                    raise RuntimeError("Claim the log first, with `async with`.")
                if not await _to_the_end(partial(self._write, self._writer, lines)):
                    raise StorageError(f"{self._title} was deleted, or claimed elsewhere.")

    async def __aenter__(self) -> Self:
        busy = f"{self._title} is in use. Wait for that work to end, or use another session."
        if not self._claims.take(self._key):
            raise LogInUse(busy)
        try:
            async with self._turns:
                # A write that an earlier holder left unconfirmed may land ahead of the first try.
                if not (await self._claim() or await self._claim()):
                    raise LogInUse(busy)
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        with anyio.CancelScope(shield=True):
            await _to_the_end(self._release)

    async def _claim(self) -> bool:
        is_held_elsewhere = await self._refresh()
        if self._size > self._max_bytes:
            limit = f"max_journal_bytes ({self._max_bytes:,})"
            raise StorageError(f"{self._title} is over {limit}. Begin a new session.")
        if is_held_elsewhere:
            return False
        self._writer = _Writer(self._storage, self._key, len(self._lines))
        return await self._write(self._writer, [_MARK + os.urandom(8).hex()])

    async def _release(self) -> None:
        async with self._turns:
            writer, self._writer = self._writer, None
            await self._claims.release(self._key, writer)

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

    async def _write(self, writer: _Writer, lines: list[str]) -> bool:
        has_landed = await writer.write(lines)
        # If earlier lines were confirmed on the way, the next read fetches them with these.
        if has_landed and writer.length == len(self._lines) + len(lines):
            self._keep(lines)
        return has_landed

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
