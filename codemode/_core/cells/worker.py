"""A cell's dealings with its worker: getting one, and serving what it asks of the host's data."""

import base64
import hashlib
import os
import re
import signal
import time
from collections.abc import Awaitable
from functools import cached_property, partial
from typing import assert_never

from codemode._core.calls.admission import FairSemaphore, Ticket, current_ticket
from codemode._core.cells.conversation import Conversation
from codemode._core.cells.events import Events
from codemode._core.cells.recall import Recaller
from codemode._core.cells.variables import Variables, names_in, stored_key
from codemode._core.cells.zones import time_zone
from codemode._core.history.store import RunWriter
from codemode._core.journal.recorder import Recorder
from codemode._core.report.transcript import VARIABLES_UNSAVED, VARIABLES_VOID, Transcript
from codemode._core.results import AudioBlock, CellError, ImageBlock
from codemode._core.sandbox.host.connection import Connection
from codemode._core.sandbox.host.pool import Worker, WorkerPool, describe_exit
from codemode._core.sandbox.protocol import (
    Answer,
    Declaration,
    HasTool,
    HostMessage,
    ListEnded,
    ListTools,
    ListVariables,
    Load,
    LoadVariable,
    Media,
    Notify,
    Print,
    ProtocolError,
    Question,
    RandomBytes,
    Recall,
    Start,
    Store,
    TimeZone,
    VariableChange,
    WholeDecimals,
)
from codemode._core.schema.typescript.declare import declare_tool, signature
from codemode._core.storage.base import StorageError, StorageFull, StoreFull
from codemode._core.tools import values
from codemode._core.util.tasks import log
from codemode._core.util.text import size_of

_MIME_TYPE = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,64}", re.ASCII)
_QUOTED_BASE64 = re.compile(rb'"[A-Za-z0-9+/=]+"')
_DETAILS = ("", "auto", "low", "high", "original")
_MAX_RANDOM_BYTES = 1 << 16
_OUT_OF_CPU = -signal.SIGPROF, -signal.SIGXCPU


class WorkerLease:
    """A hold on one of `max_live_cells`, and on a worker."""

    def __init__(
        self, pool: WorkerPool, slots: FairSemaphore, session_id: str, start: Start
    ) -> None:
        self._pool, self._slots, self._start = pool, slots, start
        self._ticket = Ticket(session_id)
        self._has_slot = False
        self._used = list[Worker]()
        self._listening: Worker | None = None  # The worker, until it is killed.
        self._began = 0.0
        self.worker: Worker | None = None
        self.cpu_seconds, self.peak_memory_bytes = 0.0, 0
        """Of the workers that it has released."""

    def start_if_free(self) -> None:
        """With no `await`, so that the worker runs while the host sets up the rest of the cell."""
        self._has_slot = self._slots.try_enter(self._ticket)
        if self._has_slot and (worker := self._pool.take_now()):
            self._begin(worker)

    async def take_slot(self) -> bool:
        """False for a cell that a tool started, as all who hold a slot may be waiting for it."""
        if self._has_slot or self._slots.try_enter(self._ticket):
            return True
        if current_ticket.get():
            return False
        await self._slots.enter(self._ticket)
        return True

    async def running_worker(self) -> Worker:
        """One that had a head start can still be replaced, since nothing it said has been read."""
        if self.worker and self.worker.has_lost_launcher():
            await self.release_worker()
        return self.worker or self._begin(await self._pool.take())

    def send(self, message: HostMessage, *, expect_more: bool = False) -> None:
        if self._listening:
            self._listening.send(message, expect_more=expect_more)

    def congestion(self) -> Awaitable[None] | None:
        worker = self._listening
        return worker.flushed() if worker and worker.is_congested else None

    def kill_worker(self) -> None:
        self._listening = None
        if self.worker:
            self.worker.kill()

    async def release_worker(self) -> int | None:
        """Give its exit code, if it was killed and the launcher can say."""
        self.kill_worker()
        worker, self.worker = self.worker, None
        if worker is None:
            return None
        exit_code = None
        try:
            exit_code = await worker.ended()
            return exit_code
        finally:
            # With no count from the kernel, the worker is charged all that it could have used.
            most = min(time.perf_counter() - self._began, self._start.cpu_seconds)
            spent = worker.cost[0] / 1e6 if worker.cost else most
            if exit_code in _OUT_OF_CPU:  # The timer counts whole ticks, so it may fire early.
                spent = max(spent, self._start.cpu_seconds)
            self.cpu_seconds += max(spent, 0)
            self.peak_memory_bytes = max(self.peak_memory_bytes, (worker.cost or (0, 0))[1])

    def leave(self) -> None:
        self._ticket.release()

    def dispose(self) -> None:
        """The tidying that can wait until the cell's result has been handed over."""
        for worker in self._used:
            worker.dispose()

    def cause_of_death(self, exit_code: int | None) -> CellError:
        if exit_code in _OUT_OF_CPU:
            return CellError(
                "timeout",
                f"The cell computed for longer than cpu_seconds ({self._start.cpu_seconds:g}). "
                "Look for a loop that never ends, or do less in one cell.",
            )
        how = describe_exit(exit_code)
        return CellError("crash", f"The cell's worker {how}. The next cell gets a new one.")

    def _begin(self, worker: Worker) -> Worker:
        worker.start(self._start)
        self._used.append(worker)
        self.worker = self._listening = worker
        self._began = time.perf_counter()
        return worker


class Bridge:
    """Output, stored values, variables, earlier cells, the catalog and time zones."""

    def __init__(
        self,
        conversation: Conversation,
        recorder: Recorder,
        transcript: Transcript,
        events: Events | None,
        history: RunWriter | None,
    ) -> None:
        self._conversation, self._recorder, self._history = conversation, recorder, history
        self._transcript, self._events = transcript, events
        self.bytes_in = self.bytes_out = self._draws = self._decimals_told = 0
        self._has_loaded_decimals = False
        self._variables = None
        if recorder.past.begun.keeps_variables:
            limit = conversation.limits.max_store_bytes
            self._variables = Variables(conversation.storage, conversation.id, limit)

    def try_print(self, message: Print) -> bool:
        """Do what `print` does, unless that has to wait."""
        if self._events or self._transcript.may_shorten(message.text):
            return False
        self._add_line(text := values.well_formed(message.text), text, message.omitted)
        return True

    async def print(self, message: Print) -> None:
        text = values.well_formed(message.text)
        line = await self._transcript.shortened(text)  # First, as a poll may come meanwhile.
        if self._add_line(text, line, message.omitted) and self._events:
            await self._events.emit("output", text=text)

    def _add_line(self, text: str, line: str, omitted: int) -> bool:
        """Say whether it is new to the model."""
        transcript, omitted = self._transcript, omitted and min(max(omitted, 0), 1 << 40)
        self.bytes_out += (size := size_of(text)) + omitted
        if transcript.printed:  # Also if it has been shown.
            transcript.printed.add_line(text, size)
        if is_new := transcript.count_output():
            transcript.add_line(line, omitted)
            if self._history:
                self._history.add_line(text, is_whole=not omitted)
        return is_new

    async def show(self, media: Media) -> None:
        self.bytes_out += len(media.value)
        if self._transcript.count_output():
            self._transcript.add_media(block := _media_block(media))
            if self._events:
                await self._events.emit("output", media=block)

    async def notify(self, message: Notify) -> None:
        self.bytes_out += size_of(text := values.well_formed(message.text))
        if self._transcript.count_output():
            self._transcript.notify(text)
            if self._events:
                await self._events.emit("notify", text=text)

    async def store(self, message: Store) -> CellError | None:
        conversation = self._conversation
        self.bytes_out += len(message.value)
        limit = conversation.limits.max_store_bytes
        values = {stored_key(message.key): message.value}
        try:
            await self._recorder.write(
                partial(conversation.storage.store_all, conversation.id, values, max_bytes=limit)
            )
        except StorageFull as error:
            return CellError("limit", f"{message.key[:100]!r} was not stored. {error}")
        except StoreFull:
            return CellError(
                "limit",
                f"Storing {message.key[:100]!r} would put the session over max_store_bytes "
                f"({limit:,}). Store less, or free a key with store(key, undefined).",
            )
        return None

    def hear(self, change: VariableChange) -> None:
        self._kept_variables().hear(change)

    async def write_variables(self, *, is_sound: bool) -> None:
        """Once, as the cell ends. Unless it `is_sound`, it was killed and its changes are void."""
        variables, self._variables = self._variables, None
        if variables is None:
            return
        try:
            if not (is_sound and variables.has_snapshot):
                self._transcript.note_unkept_variables(VARIABLES_VOID)
            elif variables.has_changes:
                await self._recorder.write(variables.commit)
        except (StorageError, StoreFull) as error:
            log.error(
                "The variables of cell %s were not kept: %s", self._recorder.past.cell_id, error
            )
            self._transcript.note_unkept_variables(VARIABLES_UNSAVED)

    def _kept_variables(self) -> Variables:
        if self._variables is None:
            raise ProtocolError("a word of variables, in a cell that keeps none")
        return self._variables

    async def answer(self, question: Question, worker: Connection) -> None:
        answer = await self._recorder.read(partial(self._look_up, question))
        self.bytes_in += len(answer)
        self._draws += isinstance(question, RandomBytes)
        worker.send(Answer(answer))
        if isinstance(question, ListVariables):
            self._transcript.note_variables(names_in(answer))
        if not self._recorder.is_replaying:  # A replay's results are all queued ahead of this.
            await worker.flushed()  # Or a worker that asks without reading could fill the host.

    async def _look_up(self, question: Question) -> bytes:
        conversation = self._conversation
        catalog = conversation.dispatcher.catalog
        match question:
            case Load(key):
                answer = await conversation.storage.load(conversation.id, stored_key(key))
            case HasTool(name):
                answer = b"true"
                if (tool := catalog.find(name)) is None or tool.callers == "model":
                    answer = b"false"
                    self._transcript.note_missing_tool(values.well_formed(name[:300]))
            case ListTools():
                tools = catalog.available().items()
                listing = [{"name": name, "description": tool.description} for name, tool in tools]
                answer = values.encode(listing)[1]
            case Declaration(name, is_brief):
                answer = b""
                if tool := catalog.find(name):
                    if observed := conversation.dispatcher.observed:
                        tool = observed.shown(tool)
                    answer = values.encode((signature if is_brief else declare_tool)(name, tool))[1]
            case WholeDecimals():
                if conversation.storage.is_durable and not self._has_loaded_decimals:
                    await conversation.state.load_decimals()
                    self._has_loaded_decimals = True
                news = list(conversation.state.whole_decimals)[self._decimals_told :]
                self._decimals_told += len(news)
                answer = values.encode(news)[1]
            case TimeZone(name):
                answer = time_zone(name)
            case RandomBytes(size):
                secret = self._recorder.past.begun.secret or os.urandom(16).hex()
                stream = hashlib.shake_256(f"{secret}/{self._draws}".encode())
                random = stream.digest(min(max(size, 0), _MAX_RANDOM_BYTES))
                answer = b'"%b"' % base64.b64encode(random)
            case ListVariables() | LoadVariable():
                answer = await self._kept_variables().answer(question)
            case ListEnded() | Recall():
                answer = await self._recaller.answer(question)
            case _:
                assert_never(question)
        return answer

    @cached_property
    def _recaller(self) -> Recaller:
        ours = self._conversation
        catalog = ours.dispatcher.catalog
        return Recaller(ours.id, ours.ended, ours.storage, catalog, ours.limits)


def _media_block(media: Media) -> ImageBlock | AudioBlock:
    if not (
        media.kind in ("image", "audio")
        and media.detail in _DETAILS
        and _MIME_TYPE.fullmatch(media.mime_type)
        and _QUOTED_BASE64.fullmatch(media.value)
    ):
        raise ProtocolError("a malformed image or sound")
    data = media.value[1:-1].decode()
    if media.kind == "audio":
        return AudioBlock(mime_type=media.mime_type, data=data)
    return ImageBlock(mime_type=media.mime_type, data=data, detail=media.detail or None)
