"""All that an agent knows, derived from its records. So a restart changes nothing."""

import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from codemode import Session
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.tools.values import well_formed
from codemode.agent import records
from codemode.agent.model import Item, is_call, is_load, is_output, message
from codemode.agent.records import Answered, Compacted, Record, Requested, Said, Started

_MEDIA_TOKENS = 1500
_MEDIA = re.compile(r";base64,[\w+/=]+")


@dataclass(slots=True)
class OpenCall:
    """A call of the last response, until all of those have been answered."""

    item: Item
    has_started: bool = False
    cell_id: str | None = None
    approval_ids: list[str] = field(default_factory=list)
    shown_before_pause: list[Item] = field(default_factory=list)
    answer: Answered | None = None

    @property
    def id(self) -> str:
        return str(self.item["call_id"])

    @property
    def name(self) -> str:
        return str(self.item.get("name"))


class History:
    def __init__(self) -> None:
        self.items: list[Item] = []
        self.tail = 0
        """Where the last response, or the user's message after it, begins."""
        self.tokens = 0
        """As the vendor last counted, plus an estimate for what came since."""
        self.compacted_tokens = 0
        """The size after the last compaction. Only the vendor's next count includes the tools."""
        self.task = ""
        """The user's last message."""
        self.request_count = 0
        self.last_response: Requested | None = None
        """`None` until the model has answered in this turn."""
        self.final: str | None = None
        """The wire form of the final answer that ended this turn."""
        self.issuers: dict[str, int] = {}
        """For every call's id, the number of the request that issued it."""
        self.approval_cells: dict[str, str | None] = {}
        """For every approval's id, the cell that asked."""
        self.live_cells: set[str] = set()
        self._step: dict[str, OpenCall] = {}
        self._is_uncounted = False

    @property
    def open_calls(self) -> list[OpenCall]:
        return [call for call in self._step.values() if call.answer is None]

    @property
    def awaits_model(self) -> bool:
        if (last := self.last_response) is None:
            return bool(self.task)
        return not self.final and (last.stop == "unfinished" or any(map(is_call, last.items)))

    def apply(self, record: Record) -> None:
        match record:
            case Requested() | Compacted() if not self.task:
                raise ValueError("No turn has begun.")
            case Said() | Requested() if self._step:
                raise ValueError("A call was left unanswered.")
            case Said(text=text):
                self.task, self.last_response, self.tail = text, None, len(self.items)
                self.final = None
                self._add([message("user", text)])
            case Requested():
                self.request_count = record.number
                if record.error is None:
                    self._add_response(record)
            # A cell that yields may be answered before its first call has been noted.
            case Started(call_id=call_id, cell_id=cell_id) if call := self._step.get(call_id):
                call.has_started, call.cell_id = True, cell_id
            case Answered():
                self._answer(record)
            case Compacted(items=items):
                self.items, self.tail, self.tokens = [], 0, 0
                self._add(items)
                self.compacted_tokens, self._is_uncounted = self.tokens, True

    def put_off_compaction(self) -> None:
        """After one that failed. This is not saved, so a restart tries again."""
        self.compacted_tokens = self.tokens

    def _add_response(self, response: Requested) -> None:
        # After an unfinished response, this one is part of the same step.
        if not (self.last_response and self.last_response.stop == "unfinished"):
            self.tail = len(self.items)
        self.last_response = response
        self._add(response.items)
        if response.usage.input_tokens:
            self.tokens = response.usage.input_tokens + response.usage.output_tokens
            if self._is_uncounted:
                self.compacted_tokens, self._is_uncounted = response.usage.input_tokens, False
        self._step = {item["call_id"]: OpenCall(item) for item in response.items if is_call(item)}
        self.issuers |= dict.fromkeys(self._step, response.number)

    def _answer(self, record: Answered) -> None:
        call = self._step[record.call_id]
        call.cell_id, call.approval_ids = record.cell_id, record.approval_ids
        self.approval_cells |= dict.fromkeys(record.approval_ids, record.cell_id)
        if record.cell_id:
            is_live = record.status == "running"
            (self.live_cells.add if is_live else self.live_cells.discard)(record.cell_id)
        if record.approval_ids:
            call.shown_before_pause += record.items
            return
        call.answer = record
        if self.open_calls:
            return
        answers, self._step = [call.answer for call in self._step.values() if call.answer], {}
        items = [item for answer in answers for item in answer.items]
        self._add([*filter(is_output, items), *filter(is_load, items)])
        # The model must hear of a call that failed or still runs, and choose between two answers.
        finals = {answer.final for answer in answers if answer.final}
        if len(finals) == 1 and all(answer.status in ("ok", "completed") for answer in answers):
            (self.final,) = finals

    def _add(self, items: list[Item]) -> None:
        self.items += items
        text, media = _MEDIA.subn("", json.dumps(items, ensure_ascii=False))
        self.tokens += len(text.encode()) // BYTES_PER_TOKEN + media * _MEDIA_TOKENS


class Checkpoints:
    """Nothing enters the history until it has been saved."""

    def __init__(self, session: Session) -> None:
        self.history = History()
        self._session_id, self._log = session.id, session.log(records.LOG_NAME)
        self._count = 0
        self._last: list[Any] = []

    @asynccontextmanager
    async def claimed(self) -> AsyncIterator[None]:
        async with self._log:
            await self.refresh()
            yield

    async def refresh(self) -> None:
        """Catch up with what other agents have saved under this session's id."""
        last = self._last
        entries = await self._log.read(start=self._count - len(last))
        if last is not self._last:  # Another task has caught up meanwhile.
            return
        if entries[: len(last)] != last:  # The session was deleted, or expired.
            self._forget()
            await self.refresh()
        else:
            self._apply(entries[len(last) :])

    async def save(self, record: Record) -> None:
        batch = [record] if self._count else [records.Begun(), record]
        text = json.dumps([each.model_dump() for each in batch], ensure_ascii=False, default=str)
        # No SDK can send a lone surrogate, so one would fail every later request.
        entries = json.loads(well_formed(text))
        await self._log.append(*entries)
        self._apply(entries)

    def _apply(self, entries: list[Any]) -> None:
        try:
            for record in records.parse(entries, self._session_id):
                self.history.apply(record)
        except (KeyError, ValueError) as error:
            self._forget()
            raise records.corrupt(self._session_id) from error
        self._count += len(entries)
        self._last = entries[-1:] or self._last

    def _forget(self) -> None:
        self.history, self._count, self._last = History(), 0, []
