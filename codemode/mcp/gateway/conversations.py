"""Keeps each client's cells and stored values apart, and for a limited time."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from codemode.mcp.gateway.holdings import Holdings
from codemode.mcp.gateway.questions import Question
from codemode.mcp.gateway.unread import Unread
from codemode.runtime import Runtime

_MAX_QUESTIONS = 100


class Refusal(Exception):
    """Why a call was not run, in words for the model."""


@dataclass(slots=True, eq=False)
class Conversation:
    key: str
    holdings: Holdings
    has_handle: bool
    """Whether `key` is a handle that the model sends, for want of a session in the protocol."""
    unread: dict[str, Unread] = field(default_factory=dict)
    """By id, the cells that have yielded or paused."""
    questions: dict[str, Question] = field(default_factory=dict)
    """By token, oldest first. Those that were answered stay, for a client that repeats itself."""
    calls_in_flight: int = 0
    last_used: float = field(default_factory=anyio.current_time)

    @property
    def is_busy(self) -> bool:
        return bool(self.unread) or self.holdings.has_resources

    async def is_empty(self) -> bool:
        """Whether a later call would find nothing in it."""
        return not (self.is_busy or await self.holdings.has_values())

    async def forget_finished(self) -> None:
        if self.unread:
            unfinished = await self.holdings.unfinished_cells()
            for cell_id in self.unread.keys() - unfinished:
                del self.unread[cell_id]

    def put(self, question: Question) -> Question:
        if len(self.questions) >= _MAX_QUESTIONS:
            del self.questions[min(self.questions.values(), key=lambda q: not q.outcome).token]
        self.questions[question.token] = question
        return question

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
            if conversation.has_handle and str(cell_id) in conversation.unread:
                return conversation
        raise Refusal(
            "Unknown cell ID: no such cell was found. It may have been read to its end, or have "
            'expired. Send {"cell_id": "..."}, with the ID of a running cell.'
        )

    def of_question(self, client: str | None, token: str) -> Conversation:
        """Where the protocol names no client, the token does: only the one asked has it."""
        for conversation in self._open.values():
            is_theirs = conversation.has_handle if client is None else conversation.key == client
            if is_theirs and token in conversation.questions:
                return conversation
        raise Refusal(
            "The question that this answers is unknown or has expired, so the answer ran nothing. "
            "Calls that the cell made before it asked may have taken effect."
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
                await self._ended.pop().holdings.release()

    def _begin(self, key: str, *, has_handle: bool) -> Conversation:
        if len(self._open) >= self._capacity:
            # A newcomer never ends another client's cell or process.
            spare = [c for c in self._resting() if not c.is_busy]
            if not spare:
                raise Refusal(
                    "Too many conversations are running cells, so nothing was run. "
                    "Try again shortly."
                )
            self.end(min(spare, key=lambda conversation: conversation.last_used).key)
        self._open[key] = Conversation(key, Holdings(self._runtime), has_handle)
        return self._open[key]

    def _resting(self) -> list[Conversation]:
        return [c for c in self._open.values() if not c.calls_in_flight]
