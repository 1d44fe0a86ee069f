"""All that add-ons may use of the engine, beside the public names. `make lint` holds them to it.

They may also import the toolkit: `util`, `tools`, `schema`, `catalog`, `formats`, `limits`,
`results` and `hosting`. None of this is promised to users.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from codemode._core.calls.admission import ReadWriteLock
from codemode._core.calls.approval import Decision
from codemode._core.calls.dispatch import Dispatch
from codemode._core.calls.dispatcher import Prior
from codemode._core.calls.outcome import (
    Entered,
    Failed,
    NotStarted,
    Outcome,
    Paused,
    Returned,
    cut_off,
    record,
)
from codemode._core.calls.runner import Runner
from codemode._core.catalog.catalog import Catalog
from codemode._core.cells.conversation import Conversation, read_cell_id, read_request, settings_of
from codemode._core.cells.events import EventChoice, Listener
from codemode._core.cells.session_state import SessionState
from codemode._core.cells.supervisor import Supervisor
from codemode._core.history.store import Filters
from codemode._core.journal import entries
from codemode._core.journal.as_record import as_record
from codemode._core.journal.decisions import Decisions, ResumeOptions
from codemode._core.journal.entries import Ended, Result, parse
from codemode._core.journal.files import from_text
from codemode._core.journal.resume import StoredCells
from codemode._core.journal.saved_results import read_result, save_result, saved_result
from codemode._core.journal.state import JournalState
from codemode._core.learning.learner import LearnTypes, ObservedTypes
from codemode._core.report import render
from codemode._core.report.output import Output
from codemode._core.report.render import CALLS_MADE, Refused, list_calls, refusal
from codemode._core.report.transcript import MAX_NOTIFICATIONS
from codemode._core.runtime import Isolation, Runtime
from codemode._core.sandbox.host.pool import FULL_ISOLATION, Launcher, WorkerPool
from codemode._core.session import Session, Settings
from codemode._core.storage.base import Log as StoredLog
from codemode._core.storage.base import NotWritten, StoreFull, cost_of
from codemode._core.storage.claims import Claims
from codemode._core.storage.overview import count_cells, latest_sessions, unrecorded_journals
from codemode._core.storage.pages import MAX_PAGE_SIZE
from codemode._core.storage.sql import Storage
from codemode._core.tools.function import ToolLike
from codemode._core.util.loop_thread import LoopThread
from codemode._core.util.text import new_id

__all__ = [
    "CALLS_MADE",
    "FULL_ISOLATION",
    "MAX_NOTIFICATIONS",
    "MAX_PAGE_SIZE",
    "Claims",
    "Conversation",
    "Decision",
    "Decisions",
    "Dispatch",
    "Ended",
    "Entered",
    "EventChoice",
    "Failed",
    "Filters",
    "Host",
    "Isolation",
    "JournalState",
    "Launcher",
    "LearnTypes",
    "Listener",
    "LoopThread",
    "NotStarted",
    "NotWritten",
    "Outcome",
    "Output",
    "Paused",
    "Prior",
    "ReadWriteLock",
    "Refused",
    "Result",
    "ResumeOptions",
    "Returned",
    "Runner",
    "Runtime",
    "Settings",
    "Storage",
    "StoreFull",
    "StoredCells",
    "StoredLog",
    "Supervisor",
    "WorkerPool",
    "as_record",
    "cost_of",
    "count_cells",
    "cut_off",
    "entries",
    "from_text",
    "latest_sessions",
    "list_calls",
    "new_id",
    "parse",
    "read_cell_id",
    "read_request",
    "read_result",
    "record",
    "refusal",
    "render",
    "save_result",
    "saved_result",
    "settings_of",
    "unrecorded_journals",
]


class Host:
    """A runtime, as an add-on that serves it to others sees it."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self.settings = runtime, runtime._settings
        self.storage, self.catalog = self.settings.storage, self.settings.catalog

    async def start(self) -> None:
        await self._runtime._start()

    @property
    def shared_types(self) -> ObservedTypes | None:
        """The learned result types that every session sees."""
        return self.settings.learner.shared

    def catalog_with(self, tools: Iterable[ToolLike], *, keep_variables: bool) -> Catalog:
        """The sessions that are given it keep variables or not, as its description says."""
        layout = replace(self.catalog.layout, keeps_variables=keep_variables)
        return self.catalog.extended(tools).narrowed(None, (), layout)

    def session(self, id: str, *, catalog: Catalog, **options: Any) -> Session:
        """Open a session with other tools than the runtime's, for a framework's run.

        Pass `is_past_known=False` where the model chooses the conversation, or it may have been
        forgotten. Then a tool whose rule is `after` always asks.
        """
        return Session(replace(self.settings, catalog=catalog), id, **options)

    def state(self, session_id: str) -> SessionState:
        return self._runtime._own_supervisor().state(session_id)

    async def sessions(self, *states: str) -> list[str]:
        """The ids of the sessions that have an unfinished cell in one of these states."""
        await self.start()
        cells = await self.storage.scan(states, (0.0, ""), 1 << 30, [])
        return list(dict.fromkeys(cell.session_id for cell in cells if cell.session_id))

    @staticmethod
    def catalog_of(session: Session) -> Catalog:
        return session._catalog

    @staticmethod
    async def conversation_of(session: Session) -> Conversation:
        return (await session._start())[1]
