"""What a cell begins with: its session's conversation, and the request that the model sent."""

import json
import math
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from codemode._core.calls.dispatcher import Dispatcher
from codemode._core.cells.events import EventKind, Events, Listener
from codemode._core.cells.recall import EndedCells
from codemode._core.cells.session_state import SessionState
from codemode._core.history.record import Record, Run
from codemode._core.history.store import HistoryStore, RunWriter
from codemode._core.journal.entries import VERSION, Begun, Entry
from codemode._core.journal.resume import StoredCells
from codemode._core.journal.saved_results import Ending
from codemode._core.journal.writer import Journal
from codemode._core.limits import Limits
from codemode._core.report.render import Refused
from codemode._core.results import CellError
from codemode._core.sandbox.protocol import DIALECT, Start
from codemode._core.storage.claims import Claims
from codemode._core.storage.sql import Storage
from codemode._core.tools.call import Transparent
from codemode._core.tools.resources import ResourceScope
from codemode._core.tools.tool import SessionScope, ToolContext
from codemode._core.tools.values import well_formed
from codemode._core.util.text import new_id

_PRAGMA = re.compile(r"\s*//[ \t]*@exec\b:?(.*)")
_PRAGMA_FIELDS = ("yield_time_ms", "max_output_tokens")
_PRAGMA_EXAMPLE = '// @exec: {"yield_time_ms": 10000, "max_output_tokens": 1000}'
_MAX_SETTING = 2**53
_TOOL_CALL = re.compile(r"tools\.([\w$]{1,256}+)\s{0,8}\(")
_MAX_SCANNED = 100_000
_MAX_NAMES_CHECKED = 64
_OPENING_FENCE = re.compile(r"(?:\s*+//.*+)*+\s*+(?P<fence>`{3,}+|~{3,}+)(?P<info>.*)")
_BACKTICK_LINE = re.compile(r"\n[ \t]*(`{3,})")
_LANGUAGE = re.compile(r"[ \t]*(?:javascript|typescript|js|ts)(?:\s|\Z)", re.IGNORECASE)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Conversation:
    id: str
    deps: Any
    limits: Limits
    dispatcher: Dispatcher
    storage: Storage
    claims: Claims
    history: HistoryStore
    listener: Listener | None
    event_kinds: frozenset[EventKind]
    random_bytes: Callable[[int], bytes]
    virtual_clock: datetime | None
    resources: ResourceScope
    scope: SessionScope
    state: SessionState
    is_for_one_cell: bool
    is_known: bool = False
    """Whether others know of each cell from its start, as Temporal does."""

    @property
    def ended(self) -> EndedCells:
        return self.state.ended

    def hold(self, cell_id: str, journal: list[Entry], ending: Ending, size: int) -> None:
        """Keep an ended cell for `recall()`."""
        if not self.is_known:  # Or only those others know how it really ended.
            self.ended.add(cell_id, journal, ending, size, self.limits.max_recall_bytes)

    def cell_ids(self) -> list[str]:
        """The live cells that this conversation began or resumed, and its forecasts."""
        return [
            id
            for id, cell in self.state.cells.items()
            if cell.conversation.resources is self.resources
        ]

    def new_journal(self, cell_id: str) -> Journal:
        journal = Journal(self.storage, (self.id, cell_id), self.limits, is_known=self.is_known)
        self.claims.take(journal)
        return journal

    def context(
        self, cell_id: str | None, call_id: str, resumed: bool = False, ordinal: int = 1
    ) -> ToolContext:
        ctx = object.__new__(ToolContext)  # A frozen class's own `__init__` is five times as slow.
        fields = {
            "session_id": self.id,
            "cell_id": cell_id,
            "call_id": call_id,
            "deps": self.deps,
            "resumed": resumed,
            "_scope": self.scope,
            "_ordinal": ordinal,
            "_issued_at": time.perf_counter(),
        }
        object.__setattr__(ctx, "__dict__", fields)
        return ctx

    def stored_cells(self) -> StoredCells:
        return StoredCells(
            self.storage,
            self.claims,
            self.id,
            self.limits,
            self.dispatcher.catalog,
            self.history,
            self.dispatcher.reads,
        )

    def run_without_journal(
        self, name: str, call_id: str, source: str | None, *, is_direct: bool = False
    ) -> RunWriter | None:
        """The record of a direct call, or of an `exec` that was refused."""
        if not self.history.is_on:
            return None
        runs = [Run(number=0, started_at=datetime.now(UTC))]
        record = Record(
            session_id=self.id,
            cell_id=None,
            call_id=call_id,
            source=source,
            is_direct=is_direct,
            runs=runs,
        )
        return RunWriter(self.history, name, record)

    def beginning(self, source: str, exec_id: str | None) -> Begun:
        """Models repeat their ids, so those of the calls get a random part too."""
        seed, keeps = self.random_bytes(16).hex(), self.dispatcher.catalog.layout.keeps_variables
        secret = os.urandom(16).hex() if self.random_bytes is os.urandom else seed
        key = new_id("exec") if exec_id is None else f"{exec_id}/{os.urandom(12).hex()}"
        return Begun(VERSION, exec_id or key, source, seed, False, keeps, key, DIALECT, secret)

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
            dialect=begun.dialect,
            keeps_variables=begun.keeps_variables,
            missing_tools=() if replay else self._missing_tools(begun.source),
        )

    def _missing_tools(self, source: str) -> tuple[str, ...]:
        if "tools." not in source:
            return ()
        if not all(isinstance(each, Transparent) for each in self.dispatcher.middleware):
            return ()  # It may answer for any name.
        names = list(dict.fromkeys(_TOOL_CALL.findall(source, 0, _MAX_SCANNED)))
        return tuple(filter(self.dispatcher.catalog.can_never_have, names[:_MAX_NAMES_CHECKED]))

    def events(self, cell_id: str | None, call_id: str, *, resumed: bool = False) -> Events | None:
        if self.listener is None:
            return None
        origin = {"session_id": self.id, "cell_id": cell_id, "call_id": call_id}
        return Events(self.listener, self.event_kinds, resumed=resumed, **origin)


def new_cell_id() -> str:
    return "c" + os.urandom(6).hex()  # The letter keeps a model from sending it back as a number.


@dataclass(frozen=True, slots=True)
class Request:
    source: str
    yield_seconds: float | None
    max_output_tokens: int


def read_request(source: object, limits: Limits) -> Request:
    if not isinstance(source, str):
        message = f"A cell is a string of JavaScript, not {type(source).__name__}."
        raise Refused(CellError("syntax", message))
    if (size := len(source.encode(errors="replace"))) > limits.max_source_bytes:
        message = (
            f"The cell has {size:,} bytes, over max_source_bytes ({limits.max_source_bytes:,}). "
            "Split it, and pass data between the cells with store() and load()."
        )
        raise Refused(CellError("limit", message))
    # `str`'s own method gives a plain `str`. A subclass could not be sent to a worker.
    source = str.removeprefix(source, "\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return settings_of(_without_fence(source), limits)


def settings_of(source: str, limits: Limits) -> Request:
    """Read the pragma of a source that is otherwise ready to run."""
    pragma = _PRAGMA.match(source)
    settings = _settings(pragma[1], source.count("\n", 0, pragma.end()) + 1) if pragma else {}
    if not source[pragma.end() if pragma else 0 :].strip():
        raise Refused(
            CellError("syntax", "The cell is empty. Send JavaScript, such as: text(1 + 1)")
        )

    # A pragma can only lower what the host has set.
    yield_seconds = limits.yield_seconds
    if yield_seconds is not None and "yield_time_ms" in settings:
        yield_seconds = min(yield_seconds, settings["yield_time_ms"] / 1000)
    tokens = min(limits.max_output_tokens, settings.get("max_output_tokens", _MAX_SETTING))
    return Request(source, yield_seconds, int(tokens))


def read_cell_id(given: object) -> str:
    """Make an id that may come from a model fit for storage and for a message."""
    return well_formed(str(given)[:100])


def read_amount(name: str, given: object) -> float:
    """Read an argument of `wait`, which comes from a model too."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        amount = min(max(given, 0), _MAX_SETTING)
        if not math.isnan(amount):
            return amount
    message = f"{name} must be a number, not {given!r:.40}. The cell was left as it is."
    raise Refused(CellError("script", message))


def _without_fence(source: str) -> str:
    """Blank out one outer Markdown fence, so that the code keeps its lines and columns."""
    opening = _OPENING_FENCE.match(source)
    if not opening:
        return source
    fence, text = opening["fence"], source.rstrip()
    language = _LANGUAGE.match(opening["info"])
    start, end = opening.end(), len(text)
    if text.endswith(fence[:3], opening.end("fence")):
        closing = len(text) - len(text.rstrip(fence[0]))
        is_alone = text[:-closing].rstrip(" \t").endswith("\n")
        end -= closing if is_alone else min(closing, len(fence))  # The code may end in a template.
        if end < start:  # All on one line.
            start = opening.start("info") + (language.end() if language else 0)
    elif fence[0] == "~" and not language:
        return source  # `~~~x` is JavaScript.
    # To the engine, a second fence would be a template, and the code before it would run.
    for inner in _BACKTICK_LINE.finditer(source, start, end):
        if inner[1].startswith(fence):
            message = "The cell goes on after its code fence. Send one block of JavaScript alone."
            raise Refused(CellError("syntax", message, source.count("\n", 0, inner.end()) + 1))
    before = source[: opening.start("fence")]
    return before.ljust(start) + source[start:end]


def _settings(text: str, line: int) -> dict[str, float]:
    def refuse(fault: str) -> Refused:
        message = f"The @exec pragma {fault}. Leave it out, or write: {_PRAGMA_EXAMPLE}"
        return Refused(CellError("syntax", message, line))

    try:
        settings = json.loads(text)
    except (ValueError, RecursionError):
        raise refuse("is not valid JSON on a line of its own") from None
    if not isinstance(settings, dict):
        raise refuse("is not a JSON object")
    for name, value in settings.items():
        if name not in _PRAGMA_FIELDS:
            raise refuse(f"has an unknown field, {name[:40]!r}")
        if value is not None and not (type(value) in (int, float) and 0 <= value <= _MAX_SETTING):
            raise refuse(f"needs a number that is not negative for {name}")
    return {name: value for name, value in settings.items() if value is not None}
