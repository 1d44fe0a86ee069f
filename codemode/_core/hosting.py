"""Many conversations over one runtime: how many are kept, which one goes, and what is unfinished.

The gateway and the frameworks' adapters both keep their conversations here.
"""

from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Generic, TypeVar

import anyio

from codemode._core.catalog.catalog import Catalog
from codemode._core.cells.session_state import SessionState
from codemode._core.interface import Host
from codemode._core.results import CellResult
from codemode._core.runtime import Runtime
from codemode._core.session import Session
from codemode._core.storage.base import StorageError
from codemode._core.util.tasks import Tasks
from codemode._core.util.text import new_id

Record = TypeVar("Record")


class Refusal(Exception):
    """Why a call was not run, in words for the model."""


class Conversation(Generic[Record]):
    """One session of the runtime. `Record` is what the host keeps for each unfinished cell."""

    def __init__(self, runtime: Runtime, key: Hashable, session_id: str | None = None) -> None:
        self.key = key
        self.session_id = session_id or new_id("session")
        self.unfinished: dict[str, Record] = {}
        """By id, the cells that are paused or have not been read to their end."""
        self.outlasts_release = False
        """Whether `release` leaves what it has stored in memory, as it does in durable storage."""
        self.calls_in_flight = 0
        self.last_used = anyio.current_time()
        self._runtime = runtime
        self._has_opened = False
        self._held = self.state  # Or it would forget, between calls, what the model has been told.

    @property
    def state(self) -> SessionState:
        return Host(self._runtime).state(self.session_id)

    @property
    def is_busy(self) -> bool:
        """Whether to end it would end a cell, or a process that a call left running."""
        return bool(self.unfinished) or self.state.has_resources

    async def is_empty(self) -> bool:
        """Whether a later call would find nothing in it."""
        return not (self.is_busy or await self.state.has_values())

    def session(self, catalog: Catalog, **options: Any) -> Session:
        """Each call has a session object of its own. Stored values and cells go by the id."""
        self._has_opened = True
        return Host(self._runtime).session(self.session_id, catalog=catalog, **options)

    def track(self, result: CellResult, record: Record) -> None:
        """Keep `record` for as long as this result's cell is unfinished."""
        if result.status in ("running", "paused"):
            self.unfinished.setdefault(result.cell_id, record)

    @asynccontextmanager
    async def in_use(self) -> AsyncIterator[None]:
        self.calls_in_flight += 1
        try:
            yield
        finally:
            self.calls_in_flight -= 1
            self.last_used = anyio.current_time()
            await self._forget_finished()

    async def _forget_finished(self) -> None:
        if known := set(self.unfinished):  # Another call may add one during the `await`.
            with suppress(StorageError):  # The call's result must still reach its caller.
                for cell_id in known - await self.state.unfinished_cells():
                    self.unfinished.pop(cell_id, None)

    async def release(self) -> None:
        """End its live cells. What is in durable storage stays, since any replica may need it."""
        state = self.state
        if state.is_durable or self.outlasts_release:
            await state.end_cells(self.unfinished)
            await state.end_resources()
        elif self._has_opened:  # Otherwise the runtime may still be starting.
            await self._runtime.session(self.session_id).delete()


Kept = TypeVar("Kept", bound=Conversation[Any])


class Conversations(Generic[Kept]):
    """At most `capacity` conversations. A newcomer takes the place of the one used longest ago.

    One that is in a call never gives way. One that is busy does so last, and only if `evict_busy`.
    """

    def __init__(self, capacity: int, *, evict_busy: bool) -> None:
        self._capacity, self._evict_busy = capacity, evict_busy
        self._open: dict[Hashable, Kept] = {}
        self._releasing: dict[str, anyio.Event] = {}  # By session id.
        self._tasks = Tasks()

    def __iter__(self) -> Iterator[Kept]:
        return iter(list(self._open.values()))

    def get(self, key: Hashable) -> Kept | None:
        return self._open.get(key)

    def add(self, conversation: Kept) -> Kept:
        """Raises `Refusal` if no other can give way."""
        if len(self._open) >= self._capacity:
            spare = [c for c in self._resting() if self._evict_busy or not c.is_busy]
            if not spare:
                raise Refusal(
                    "Too many conversations are running cells, so nothing was run. "
                    "Try again shortly."
                )
            self.end(min(spare, key=lambda c: (c.is_busy, c.last_used)).key)
        self._open[conversation.key] = conversation
        return conversation

    @asynccontextmanager
    async def using(self, conversation: Kept) -> AsyncIterator[None]:
        """Wrap each call in this, with no `await` after `get` or `add`."""
        async with conversation.in_use():
            # An evicted conversation may come back while its session is still being erased.
            if released := self._releasing.get(conversation.session_id):
                await released.wait()
            yield

    def end(self, key: Hashable) -> None:
        """Forget a conversation now, and release what it holds in the background."""
        if (conversation := self._open.pop(key, None)) is None:
            return
        earlier = self._releasing.get(conversation.session_id)
        released = self._releasing[conversation.session_id] = anyio.Event()

        async def release() -> None:
            try:
                if earlier:
                    await earlier.wait()
                await conversation.release()
            finally:
                released.set()
                if self._releasing.get(conversation.session_id) is released:
                    del self._releasing[conversation.session_id]

        self._tasks.spawn(release)

    async def expire_idle(self, idle_seconds: float) -> None:
        """Until cancelled: end the conversations that have had no call for that long."""
        while True:
            await anyio.sleep(min(idle_seconds / 4, 60))
            cutoff = anyio.current_time() - idle_seconds
            for conversation in self._resting():
                if conversation.last_used < cutoff:
                    self.end(conversation.key)

    async def aclose(self) -> None:
        """Call it before the runtime closes, which ends whatever is left."""
        self._open.clear()
        await self._tasks.aclose()

    def _resting(self) -> list[Kept]:
        return [c for c in self._open.values() if not c.calls_in_flight]
