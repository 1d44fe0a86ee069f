"""What a session tells its listener while cells run."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

import anyio

from codemode._util.tasks import is_cancellation, log
from codemode.cells.result import AudioBlock, ImageBlock
from codemode.tools.call import ToolCall

EventKind: TypeAlias = Literal["call_started", "call_ended", "output", "notify"]

LISTENER_SECONDS = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    kind: EventKind
    session_id: str
    cell_id: str | None
    """`None` for a direct call."""
    call_id: str
    """The id of the `exec` call that began the cell, or of the direct call."""
    call: ToolCall | None = None
    """The record as it stood, for "call_started" and "call_ended"."""
    text: str | None = None
    """The line of "output", or the message of "notify"."""
    media: ImageBlock | AudioBlock | None = None
    """The image or audio of an "output" that has no text."""


Listener: TypeAlias = Callable[[Event], Awaitable[None] | None]


class Events:
    """The events of one cell or direct call. A listener's fault never reaches the cell."""

    def __init__(
        self, listener: Listener, session_id: str, cell_id: str | None, call_id: str
    ) -> None:
        self._listener: Listener | None = listener
        self._session_id, self._cell_id, self._call_id = session_id, cell_id, call_id

    async def emit(
        self,
        kind: EventKind,
        *,
        call: ToolCall | None = None,
        text: str | None = None,
        media: ImageBlock | AudioBlock | None = None,
    ) -> None:
        if self._listener is None:
            return
        event = Event(
            kind=kind,
            session_id=self._session_id,
            cell_id=self._cell_id,
            call_id=self._call_id,
            call=call and replace(call),
            text=text,
            media=media,
        )
        try:
            if inspect.isawaitable(pending := self._listener(event)):
                # Shielded, since the end of a cancelled call is worth hearing of.
                with anyio.move_on_after(LISTENER_SECONDS, shield=True) as deadline:
                    await pending
                if deadline.cancelled_caught:
                    self._listener = None
                    log.error("on_event took over %s s, so this cell stops it", LISTENER_SECONDS)
        except (Exception, SystemExit, anyio.get_cancelled_exc_class()) as error:
            if is_cancellation(error):
                raise
            log.exception("on_event failed on %s", kind)
