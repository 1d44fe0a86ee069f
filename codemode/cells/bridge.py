"""Serves what a worker asks of the host's data: output, stored values and the catalog."""

import re
from functools import partial
from typing import assert_never

from codemode.cells.conversation import Conversation
from codemode.cells.events import Events
from codemode.cells.result import AudioBlock, CellError, ImageBlock
from codemode.cells.zones import time_zone
from codemode.durable.recorder import Recorder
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
from codemode.storage.base import StorageFull, StoreFull
from codemode.tools import values

_MIME_TYPE = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,64}", re.ASCII)
_QUOTED_BASE64 = re.compile(rb'"[A-Za-z0-9+/=]+"')
_DETAILS = ("", "auto", "low", "high", "original")


class Bridge:
    def __init__(
        self,
        conversation: Conversation,
        recorder: Recorder,
        transcript: Transcript,
        events: Events | None,
    ) -> None:
        self._conversation, self._recorder = conversation, recorder
        self._transcript, self._events = transcript, events

    async def show(self, message: Print | Media | Notify) -> None:
        transcript = self._transcript
        if not transcript.count_output():
            return
        if isinstance(message, Media):
            block = _media_block(message)
            transcript.add_media(block)
            if self._events:
                await self._events.emit("output", media=block)
            return
        text = values.well_formed(message.text)
        if isinstance(message, Print):
            transcript.add_line(text, message.omitted)
        else:
            transcript.notify(text)
        if self._events:
            await self._events.emit("output" if isinstance(message, Print) else "notify", text=text)

    async def store(self, message: Store) -> CellError | None:
        conversation = self._conversation
        limit = conversation.limits.max_store_bytes
        place = conversation.id, message.key
        try:
            await self._recorder.write(
                partial(conversation.storage.store, *place, message.value, max_bytes=limit)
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

    async def answer(
        self, question: Load | HasTool | ListTools | TimeZone, worker: Connection
    ) -> None:
        worker.send(Answer(await self._recorder.read(partial(self._look_up, question))))
        if not self._recorder.is_replaying:  # A replay's results are all queued ahead of this.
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
                    self._transcript.note_missing_tool(values.well_formed(name[:300]))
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
