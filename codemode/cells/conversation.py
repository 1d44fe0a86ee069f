"""What a cell needs from its session."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from codemode.catalog.dispatcher import Dispatcher
from codemode.cells.events import Events, Listener
from codemode.limits import Limits
from codemode.sandbox.protocol import Start
from codemode.storage.memory import MemoryStorage


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Conversation:
    id: str
    deps: Any
    limits: Limits
    dispatcher: Dispatcher
    storage: MemoryStorage
    listener: Listener | None
    random_bytes: Callable[[int], bytes]
    virtual_clock: datetime | None

    def start(self, source: str) -> Start:
        """All that a worker is told of the session's next cell."""
        limits, clock = self.limits, self.virtual_clock
        return Start(
            source,
            float(limits.cpu_seconds),
            limits.memory_bytes,
            limits.max_value_bytes,
            seed=self.random_bytes(16).hex(),
            clock_is_virtual=clock is not None,
            clock_start=clock.replace(tzinfo=clock.tzinfo or UTC).timestamp() * 1000
            if clock
            else 0.0,
        )

    def events(self, cell_id: str | None, call_id: str) -> Events | None:
        return None if self.listener is None else Events(self.listener, self.id, cell_id, call_id)
