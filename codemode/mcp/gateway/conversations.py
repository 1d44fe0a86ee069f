"""Keeps each client's cells and stored values apart, and for a limited time."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from codemode.mcp.gateway.progress import Progress
from codemode.runtime import Runtime
from codemode.session import Session


class Refusal(Exception):
    """Why a call was not run, in words for the model."""


@dataclass(frozen=True, slots=True)
class Yielded:
    session: Session
    progress: Progress


@dataclass(slots=True, eq=False)
class Conversation:
    key: str
    home: Session
    """Its id is shared by each call's session, and closing it deletes the stored values."""
    has_handle: bool
    """Whether `key` is a handle that the model sends, for want of a session in the protocol."""
    yielded: dict[str, Yielded] = field(default_factory=dict)
    """By id, the cells that have not been read to their end."""
    calls_in_flight: int = 0
    last_used: float = field(default_factory=anyio.current_time)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.calls_in_flight += 1
        try:
            yield
        finally:
            self.calls_in_flight -= 1
            self.last_used = anyio.current_time()


class Conversations:
    def __init__(self, runtime: Runtime, *, capacity: int, idle_seconds: float) -> None:
        self._runtime, self._capacity, self._idle_seconds = runtime, capacity, idle_seconds
        self._open: dict[str, Conversation] = {}
        self._ended: list[Conversation] = []
        self._has_ended = anyio.Event()

    def of_client(self, key: str) -> Conversation:
        return self._open.get(key) or self._begin(key, has_handle=False)

    def of_handle(self, handle: object) -> Conversation:
        """No handle begins a conversation. A client can never choose one."""
        if handle is None or handle == "":
            return self._begin(f"conv_{secrets.token_hex(16)}", has_handle=True)
        found = self._open.get(handle) if isinstance(handle, str) else None
        if found is None or not found.has_handle:
            raise Refusal(
                "That conversation is unknown or has expired, so nothing was run. "
                "Leave `conversation` out to begin a new one, with no stored values."
            )
        return found

    def of_cell(self, cell_id: object) -> Conversation:
        """A cell's id is unguessable too, so it serves `wait` as a handle."""
        for conversation in self._open.values():
            if conversation.has_handle and str(cell_id) in conversation.yielded:
                return conversation
        raise Refusal(
            "Unknown cell ID: no such cell was found. It may have been read to its end, or have "
            'expired. Send {"cell_id": "..."}, with the ID of a running cell.'
        )

    def end(self, key: str) -> None:
        if conversation := self._open.pop(key, None):
            self._ended.append(conversation)
            self._has_ended.set()

    async def sweep(self) -> None:
        """Until cancelled: end idle conversations, and release what ended ones hold."""
        while True:
            with anyio.move_on_after(min(self._idle_seconds / 4, 60)):
                await self._has_ended.wait()
            cutoff = anyio.current_time() - self._idle_seconds
            for conversation in self._resting():
                if conversation.last_used < cutoff:
                    self.end(conversation.key)
            self._has_ended = anyio.Event()
            while self._ended:
                conversation = self._ended.pop()
                while conversation.yielded:
                    await conversation.yielded.popitem()[1].session.aclose()
                await conversation.home.aclose()

    def _begin(self, key: str, *, has_handle: bool) -> Conversation:
        if len(self._open) >= self._capacity:
            # A newcomer never ends another client's cell.
            spare = [c for c in self._resting() if not c.yielded]
            if not spare:
                raise Refusal(
                    "Too many conversations are running cells, so nothing was run. "
                    "Try again shortly."
                )
            self.end(min(spare, key=lambda conversation: conversation.last_used).key)
        self._open[key] = Conversation(key, self._runtime.session(), has_handle)
        return self._open[key]

    def _resting(self) -> list[Conversation]:
        return [c for c in self._open.values() if not c.calls_in_flight]
