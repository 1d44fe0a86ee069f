"""Decides what may run now: the locks of a session, and its share of threads and workers."""

from collections import Counter, deque
from contextvars import ContextVar
from dataclasses import dataclass, field

import anyio
import anyio.to_thread


class Ticket:
    """One call's or cell's claim to run."""

    ancestors: frozenset["Ticket"] = frozenset()

    def __init__(
        self, session_id: str, outer: "Ticket | None" = None, cell_id: str | None = None
    ) -> None:
        """`outer` is the call whose handler made this one, by a cell or by a call of its own."""
        self.session_id, self.cell_id = session_id, cell_id
        if outer:
            self.ancestors = outer.ancestors | {outer}
        self.places: list[ReadWriteLock | FairSemaphore] = []
        """Those that it has entered, or waits for."""
        self._users = 1

    def share(self) -> None:
        """With a thread that may be abandoned. Its places are kept until both release it."""
        self._users += 1

    def release(self) -> None:
        """Leave every place. Call it after a cancellation too."""
        self._users -= 1
        while self.places and not self._users:
            self.places.pop().leave(self)


current_ticket: ContextVar[Ticket | None] = ContextVar("codemode_call", default=None)


@dataclass(eq=False, slots=True)
class _Waiter:
    ticket: Ticket
    alone: bool = False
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
        ticket.places.append(self)
        return True

    async def enter(self, ticket: Ticket, *, alone: bool) -> None:
        if self.try_enter(ticket, alone=alone):
            return
        ticket.places.append(self)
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


class FairSemaphore:
    """Lets one session use all of `capacity`, without keeping the others out.

    What has started cannot be taken back, so the others go past the capacity instead. Up to
    `max_sessions` sessions can each hold one place. A session below an equal share can also take
    from `overdraft` more places. A place that is freed goes to the session that holds the fewest.
    """

    def __init__(self, capacity: int, *, max_sessions: int, overdraft: int = 0) -> None:
        self._capacity, self._max_sessions, self._overdraft = capacity, max_sessions, overdraft
        self._holders: set[Ticket] = set()
        self._held: Counter[str] = Counter()
        self._queues: dict[str, deque[_Waiter]] = {}

    def try_enter(self, ticket: Ticket) -> bool:
        if ticket.session_id in self._queues or not self._has_room(ticket.session_id):
            return False
        self._take(ticket)
        ticket.places.append(self)
        return True

    async def enter(self, ticket: Ticket) -> None:
        if self.try_enter(ticket):
            return
        ticket.places.append(self)
        self._queues.setdefault(ticket.session_id, deque()).append(waiter := _Waiter(ticket))
        try:
            await waiter.admitted.wait()
        finally:
            if not waiter.admitted.is_set():
                self._dequeue(waiter)

    def leave(self, ticket: Ticket) -> None:
        if ticket not in self._holders:
            return
        self._holders.remove(ticket)
        self._held[ticket.session_id] -= 1
        if not self._held[ticket.session_id]:
            del self._held[ticket.session_id]
        while self._queues and self._has_room(
            next_id := min(self._queues, key=self._held.__getitem__)
        ):
            self._dequeue(waiter := self._queues[next_id][0])
            self._take(waiter.ticket)
            waiter.admitted.set()

    def _has_room(self, session_id: str) -> bool:
        total, held, sessions = len(self._holders), self._held[session_id], len(self._held)
        if total < self._capacity:
            return True
        if not held:
            return sessions < self._max_sessions
        return held < self._capacity // sessions and total < self._capacity + self._overdraft

    def _take(self, ticket: Ticket) -> None:
        self._holders.add(ticket)
        self._held[ticket.session_id] += 1

    def _dequeue(self, waiter: _Waiter) -> None:
        queue = self._queues[waiter.ticket.session_id]
        queue.remove(waiter)
        if not queue:
            del self._queues[waiter.ticket.session_id]
