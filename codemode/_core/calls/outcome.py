"""How a call ends, and which end an exception stands for."""

from contextlib import suppress
from typing import Any, Literal, NamedTuple, TypeAlias

from codemode._core.calls.approval import Denied
from codemode._core.tools import values
from codemode._core.tools.call import Approval, CallStatus, ToolCall
from codemode._core.tools.results import ResultTooLarge
from codemode._core.tools.tool import ToolError
from codemode._core.util.tasks import log, unwrapped
from codemode._core.util.text import shorten

_MAX_MESSAGE_LENGTH = 100_000
STATUS_MESSAGES = {
    "aborted": "aborted",
    "cancelled": "cancelled while it ran, so it may have taken effect",
    "not_started": "never started",
    "paused": "awaiting approval",
    "unknown": "cut off when the host stopped, so it may have taken effect. Check before any retry",
}


class Returned(NamedTuple):
    value: Any
    wire: bytes


class Failed(NamedTuple):
    status: CallStatus
    message: str
    wire: bytes = b""
    """Of the error's `data`."""
    fatal: Literal["script", "limit"] | None = None
    """The kind of error with which it ends its cell."""
    exception: BaseException | None = None


class Entered(NamedTuple):
    """The call is to a saved cell. It goes on in the worker, and holds no turn or lock here."""

    source: str
    wire: bytes
    """Of its arguments."""


class Paused(NamedTuple):
    """It will pass through the middleware again when it is resumed."""

    approval: Approval


class NotStarted(NamedTuple):
    pass


Answer: TypeAlias = Returned | Failed | Entered
"""The outcomes that the cell is told of."""
Outcome: TypeAlias = Answer | Paused | NotStarted


class Stop(BaseException):
    """Ends a call early. Like a cancellation, it passes middleware that retries on `Exception`."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


def cut_off(status: Literal["aborted", "cancelled", "unknown"]) -> Failed:
    return Failed(status, STATUS_MESSAGES[status])


def record(call: ToolCall, outcome: Outcome) -> None:
    match outcome:
        case Returned():
            call.status, call.output = "ok", outcome.value
        case Failed(status, message, exception=exception):
            call.status, call.output, call.exception = status, message, exception
        case Entered():
            call.status = "running"
        case Paused(approval):
            call.status, call.output, call.approval = "paused", STATUS_MESSAGES["paused"], approval
        case NotStarted():
            call.status, call.output = "not_started", STATUS_MESSAGES["not_started"]


def failure(
    call: ToolCall, raised: BaseException, exposed: tuple[type[Exception], ...], max_bytes: int
) -> Failed:
    """The model reads the message of a `ToolError`, or of an `exposed` type, and no other."""
    shown: tuple[type[BaseException], ...] = (ToolError, *exposed)
    error = raised
    if isinstance(raised, BaseExceptionGroup) and raised.split(shown)[1] is None:
        error = unwrapped(raised)
    elif not isinstance(raised, shown):
        log.error("Tool %r panicked in call %r", call.name, call.id, exc_info=raised)
        return cut_off("aborted")._replace(exception=raised)
    message = type(error).__name__
    with suppress(Exception):
        message = str(error) if isinstance(error, ToolError) else str(error) or message
    message = values.well_formed(shorten(message, _MAX_MESSAGE_LENGTH))
    failed = Failed("denied" if isinstance(error, Denied) else "failed", message, exception=raised)
    if not isinstance(error, ToolError):
        return failed
    if error.fatal:
        failed = failed._replace(fatal="limit" if isinstance(error, ResultTooLarge) else "script")
    try:
        wire = b"" if error.data is None else values.encode(error.data)[1]
        if len(wire) > max_bytes:
            raise ValueError("it is over max_value_bytes")
    except Exception as fault:
        log.warning("The data of a ToolError from %r was left out: %s", call.name, fault)
        return failed
    return failed._replace(wire=wire)
