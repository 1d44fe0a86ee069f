"""Serves what a worker asks of the host's data: output, stored values and the catalog."""

import re
from typing import assert_never

import anyio

from codemode.cells.conversation import Conversation
from codemode.cells.events import Events
from codemode.cells.result import AudioBlock, CellError, ImageBlock
from codemode.cells.zones import time_zone
from codemode.durable.entries import Answered, Stored
from codemode.durable.recorder import Replay
from codemode.durable.writer import Journal
from codemode.report.transcript import Transcript
from codemode.sandbox.host.connection import Connection
from codemode.sandbox.protocol import (
    Answer,
    HasTool,
    ListTools,
    Load,
    Media,
    Notify,
    Print,
    ProtocolError,
    Store,
    TimeZone,
)
from codemode.storage.base import StoreFull
from codemode.tools import values

_MIME_TYPE = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,64}", re.ASCII)
_QUOTED_BASE64 = re.compile(rb'"[A-Za-z0-9+/=]+"')
_DETAILS = ("", "auto", "low", "high", "original")


class Bridge:
    def __init__(
        self,
        conversation: Conversation,
        transcript: Transcript,
        events: Events | None,
        journal: Journal,
        replay: Replay | None,
    ) -> None:
        self._journal, self._replay = journal, replay
        self._conversation = conversation
        self._transcript = transcript
        self._events = events

    async def show(self, message: Print | Media | Notify) -> None:
        transcript = self._transcript
        transcript.outputs += 1
        if transcript.outputs <= transcript.seen.outputs:  # Before the cell was resumed.
            return
        if isinstance(message, Media):
            block = _media_block(message)
            transcript.output.add_media(block)
            transcript.diagnostics.has_output = True
            if self._events:
                await self._events.emit("output", media=block)
            return
        text = values.well_formed(message.text)
        if isinstance(message, Print):
            transcript.output.add_line(text, message.omitted)
            transcript.diagnostics.note_line(text)
        else:
            transcript.notify(text)
        if self._events:
            await self._events.emit("output" if isinstance(message, Print) else "notify", text=text)

    async def store(self, message: Store) -> CellError | None:
        if self._replay and self._replay.stores_left:
            self._replay.stores_left -= 1
            return None
        if self._journal.is_durable and self._journal.saved and not self._journal.is_full:
            await self._journal.save()  # A replay must arrive at this same write.
        conversation = self._conversation
        limit = conversation.limits.max_store_bytes
        try:
            with anyio.CancelScope(shield=True):
                await conversation.storage.store(
                    conversation.id, message.key, message.value, max_bytes=limit
                )
        except StoreFull:
            return CellError(
                "limit",
                f"Storing {message.key[:100]!r} would put the session over max_store_bytes "
                f"({limit:,}). Store less, or free a key with store(key, undefined).",
            )
        self._journal.add(Stored())
        return None

    async def answer(
        self, question: Load | HasTool | ListTools | TimeZone, worker: Connection
    ) -> None:
        if self._replay and self._replay.answers:
            answer = self._replay.answers.popleft()
        else:
            answer = await self._look_up(question)
            self._journal.add(Answered(answer), len(answer))
        worker.send(Answer(answer))
        if not self._replay or self._replay.has_caught_up:
            await worker.flushed()  # Or a worker that asks without reading could fill the host.

    async def _look_up(self, question: Load | HasTool | ListTools | TimeZone) -> bytes:
        conversation = self._conversation
        catalog = conversation.dispatcher.catalog
        match question:
            case Load(key):
                answer = await conversation.storage.load(conversation.id, key)
            case HasTool(name):
                answer = b"true"
                if catalog.find(name) is None:
                    answer = b"false"
                    self._transcript.diagnostics.missed_tools.append(values.well_formed(name[:300]))
            case ListTools():
                tools = catalog.available().items()
                listing = [{"name": name, "description": tool.description} for name, tool in tools]
                answer = values.encode(listing)[1]
            case TimeZone(name):
                answer = time_zone(name)
            case _:
                assert_never(question)
        return answer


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
