"""Decides which calls may run together."""

from collections import deque
from contextvars import ContextVar
from dataclasses import dataclass, field

import anyio


class Ticket:
    """One call's claim to run."""

    ancestors: frozenset["Ticket"] = frozenset()

    def __init__(self, outer: "Ticket | None") -> None:
        """`outer` is the call whose handler made this one, by a cell or by a call of its own."""
        if outer:
            self.ancestors = outer.ancestors | {outer}


current_ticket: ContextVar[Ticket | None] = ContextVar("codemode_call", default=None)


@dataclass(eq=False, slots=True)
class _Waiter:
    ticket: Ticket
    alone: bool
    admitted: anyio.Event = field(default_factory=anyio.Event)


class ReadWriteLock:
    """A fair readers-writer lock that a handler's own nested calls cannot deadlock.

    A call never waits for its ancestors. A handler that waits for a nested call counts as idle,
    or two handlers that each need an exclusive tool would wait for each other.
    """

    def __init__(self, capacity: float = float("inf")) -> None:
        self._capacity = capacity
        self._shared: set[Ticket] = set()
        self._alone: set[Ticket] = set()
        self._queue: deque[_Waiter] = deque()
        self._nested: list[_Waiter] = []  # These skip the queue, which may be waiting for them.

    def try_enter(self, ticket: Ticket, *, alone: bool) -> bool:
        if (self._queue and not self.is_nested(ticket)) or not self._has_room(ticket, alone):
            return False
        (self._alone if alone else self._shared).add(ticket)
        return True

    async def enter(self, ticket: Ticket, *, alone: bool) -> None:
        """After a cancellation too, call `leave`."""
        if self.try_enter(ticket, alone=alone):
            return
        waiter = _Waiter(ticket, alone)
        line = self._nested if self.is_nested(ticket) else self._queue
        line.append(waiter)
        try:
            self._admit()
            await waiter.admitted.wait()
        finally:
            if not waiter.admitted.is_set():
                line.remove(waiter)

    def leave(self, ticket: Ticket) -> None:
        self._shared.discard(ticket)
        self._alone.discard(ticket)
        if self._queue or self._nested:
            self._admit()

    def is_nested(self, ticket: Ticket) -> bool:
        return any(outer in self._shared or outer in self._alone for outer in ticket.ancestors)

    def _has_room(self, ticket: Ticket, alone: bool) -> bool:
        if not self._alone <= ticket.ancestors:
            return False
        if not alone:
            return len(self._shared) < self._capacity or self.is_nested(ticket)
        if not self.is_nested(ticket):
            return not self._shared
        idle = ticket.ancestors.union(*(waiter.ticket.ancestors for waiter in self._nested))
        return self._shared <= idle

    def _admit(self) -> None:
        for waiter in list(self._nested):
            if self._let_in(waiter):
                self._nested.remove(waiter)
        while self._queue and not self._nested and self._let_in(self._queue[0]):
            self._queue.popleft()

    def _let_in(self, waiter: _Waiter) -> bool:
        if has_room := self._has_room(waiter.ticket, waiter.alone):
            (self._alone if waiter.alone else self._shared).add(waiter.ticket)
            waiter.admitted.set()
        return has_room
