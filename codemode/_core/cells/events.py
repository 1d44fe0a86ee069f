"""What a session tells its listener while cells run."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

import anyio

from codemode._core.results import AudioBlock, CellError, CellStatus, ImageBlock, Usage
from codemode._core.tools.call import ToolCall
from codemode._core.util.tasks import is_cancellation, log

_BasicKind: TypeAlias = Literal["call_started", "call_ended", "output", "notify"]
EventKind: TypeAlias = Literal[_BasicKind, "cell_started", "cell_ended", "call_paused"]
EventChoice: TypeAlias = Literal["basic", "all"]
"""The "basic" kinds will never be more. A listener to "all" must ignore a kind that is new."""

_KINDS = {"basic": frozenset(get_args(_BasicKind)), "all": frozenset(get_args(EventKind))}

LISTENER_SECONDS = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Event:
    """What a session's `on_event` is given. `kind` says which of the other fields are set."""

    kind: EventKind
    session_id: str
    cell_id: str | None
    """`None` for a direct call."""
    call_id: str
    """The id of the `exec` call that began the cell, or of the direct call."""
    call: ToolCall | None = None
    """The record as it stood, for "call_started", "call_paused" and "call_ended"."""
    text: str | None = None
    """The line of "output", the message of "notify", or the source of "cell_started"."""
    media: ImageBlock | AudioBlock | None = None
    """The image or audio of an "output" that has no text."""
    resumed: bool = False
    """Whether the cell has run before, and `resume` is now carrying it on."""
    status: CellStatus | None = None
    """For "cell_ended", as are `error` and `usage`. A cell that pauses ends as "paused"."""
    error: CellError | None = None
    usage: Usage | None = None


Listener: TypeAlias = Callable[[Event], Awaitable[None] | None]


def kinds_in(choice: EventChoice) -> frozenset[EventKind]:
    if choice not in get_args(EventChoice):
        raise ValueError(f'events is "basic" or "all", not {choice!r}.')
    return _KINDS[choice]


class Events:
    """The events of one cell or direct call. A listener's fault never reaches the cell."""

    def __init__(self, listener: Listener, kinds: frozenset[EventKind], **origin: Any) -> None:
        """`origin` has the fields that all these events share."""
        self._listener: Listener | None = listener
        self._kinds, self._origin = kinds, origin

    async def emit(self, kind: EventKind, *, call: ToolCall | None = None, **fields: Any) -> None:
        if self._listener is None or kind not in self._kinds:
            return
        event = Event(kind=kind, call=call and replace(call), **self._origin, **fields)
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
