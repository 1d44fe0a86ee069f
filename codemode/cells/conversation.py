"""What a cell needs from its session."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from codemode.cells.events import Events, Listener
from codemode.dispatch.dispatcher import Dispatcher
from codemode.durable.entries import VERSION, Begun
from codemode.durable.writer import Journals
from codemode.limits import Limits
from codemode.sandbox.protocol import Start
from codemode.storage.base import Storage
from codemode.tools.resources import ResourceScope
from codemode.tools.tool import ToolContext


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Conversation:
    id: str
    deps: Any
    limits: Limits
    dispatcher: Dispatcher
    storage: Storage
    journals: Journals
    listener: Listener | None
    random_bytes: Callable[[int], bytes]
    virtual_clock: datetime | None
    resources: ResourceScope

    def context(self, cell_id: str | None, call_id: str) -> ToolContext:
        return ToolContext(
            session_id=self.id,
            cell_id=cell_id,
            call_id=call_id,
            deps=self.deps,
            _resources=self.resources,
        )

    def beginning(self, source: str, exec_id: str) -> Begun:
        return Begun(VERSION, exec_id, source, self.random_bytes(16).hex(), is_direct=False)

    def start(self, begun: Begun, replay: str) -> Start:
        """All that a worker is told of its cell."""
        limits, clock = self.limits, self.virtual_clock
        clock_start = clock.replace(tzinfo=clock.tzinfo or UTC).timestamp() if clock else 0.0
        return Start(
            begun.source,
            float(limits.cpu_seconds),
            limits.memory_bytes,
            limits.max_value_bytes,
            begun.seed,
            clock_is_virtual=clock is not None,
            clock_start=clock_start * 1000,
            replay=replay,
        )

    def events(self, cell_id: str | None, call_id: str) -> Events | None:
        return None if self.listener is None else Events(self.listener, self.id, cell_id, call_id)


def new_id(prefix: str) -> str:
    return f"{prefix}_{os.urandom(12).hex()}"


def new_cell_id() -> str:
    return "c" + os.urandom(6).hex()  # The letter keeps a model from sending it back as a number.
