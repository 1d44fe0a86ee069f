"""What a cell needs from its session."""

from dataclasses import dataclass
from typing import Any

from codemode.catalog.dispatcher import Dispatcher
from codemode.cells.events import Events, Listener
from codemode.limits import Limits
from codemode.storage.memory import MemoryStorage


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Conversation:
    id: str
    deps: Any
    limits: Limits
    dispatcher: Dispatcher
    storage: MemoryStorage
    listener: Listener | None

    def events(self, cell_id: str | None, call_id: str) -> Events | None:
        return None if self.listener is None else Events(self.listener, self.id, cell_id, call_id)
