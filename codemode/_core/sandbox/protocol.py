"""What a host and a worker say to each other. Bytes in, messages out, and no I/O.

A worker's frame is two little-endian 32-bit lengths, a header and a value. The header is a JSON
array: the message's name, then its fields. The value is JSON text that this layer does not read.

The host trusts no frame: lengths are checked before anything is buffered, and every field is
checked against its annotation. A worker does trust its host, so what it reads is a length and
`marshal` data, which is quicker.
"""

import json
import marshal
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias, get_args

DIALECT = 3
MAX_TEXT_LENGTH = 4 << 20
"""Characters in one text field. The worker cuts the middle out of longer lines."""
MAX_HEADER_BYTES = 6 * MAX_TEXT_LENGTH + 4096  # JSON spends up to six bytes on a character.

_TAG, _BACKSLASH = b'"\\u0000', ord("\\")
_LENGTH, _LENGTHS = struct.Struct("<Q"), struct.Struct("<II")
_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode


class ProtocolError(Exception):
    """The peer sent a malformed or oversized frame. Nothing after it can be read."""


# From the host to the worker.


class Start(NamedTuple):
    source: str
    cpu_seconds: float
    memory_bytes: int
    max_value_bytes: int
    seed: str
    clock_is_virtual: bool = False
    clock_start: float = 0.0
    """In milliseconds since the epoch."""
    replay: str = ""
    """For a cell that has run before, its trace. The results that it had follow at once."""
    dialect: int = DIALECT
    """The rules that the cell began under. journal/upgrade.py lists those of each."""
    missing_tools: tuple[str, ...] = ()
    """Names that the source seems to call, and that no tool has or can come to have."""
    keeps_variables: bool = False


class Resolve(NamedTuple):
    call: int
    value: bytes


class ResolveText(NamedTuple):
    """A long string with no NUL, which the engine takes as it is, and would be slow to parse."""

    call: int
    text: str


class Conclude(NamedTuple):
    """The result of a `final` tool. The cell ends with it as its value."""

    call: int
    value: bytes


class Reject(NamedTuple):
    call: int
    message: str
    value: bytes


class Enter(NamedTuple):
    """In place of a result: the call is to a saved cell, which the worker is to run."""

    call: int
    name: str
    source: str
    """Empty if it is the one that was last sent for this name."""
    value: bytes
    """The arguments."""


class Forget(NamedTuple):
    """In place of a result: the call was cancelled, and none of its callbacks is to run."""

    call: int


class Hold(NamedTuple):
    """One call awaits approval and will get no result. Timers stop."""


class Answer(NamedTuple):
    """The reply to a question, such as `Load`. The worker blocks until it comes."""

    value: bytes


# From the worker to the host.


class Call(NamedTuple):
    """Both sides number the calls from 1."""

    name: str
    value: bytes


class SavedEnded(NamedTuple):
    """How a call ended that was answered with `Enter`. With an error, the value is its `data`."""

    call: int
    error: str
    value: bytes


class Print(NamedTuple):
    text: str
    omitted: int


class Media(NamedTuple):
    kind: str
    mime_type: str
    detail: str
    value: bytes


class Notify(NamedTuple):
    text: str


class Yield(NamedTuple):
    pass


class Store(NamedTuple):
    key: str
    value: bytes


class Load(NamedTuple):
    key: str


class HasTool(NamedTuple):
    name: str


class ListTools(NamedTuple):
    pass


class Declaration(NamedTuple):
    name: str
    is_brief: bool


class WholeDecimals(NamedTuple):
    """Those that tools have given, and that the cell has not been told of. See guest/amounts.js."""


class TimeZone(NamedTuple):
    name: str


class RandomBytes(NamedTuple):
    size: int


class ListEnded(NamedTuple):
    """The ids of the cells that can be recalled."""


class Recall(NamedTuple):
    cell: str
    part: str
    """A field of the cell or of one of its calls. If empty, a list of what there is."""
    call: int


class ListVariables(NamedTuple):
    pass


class LoadVariable(NamedTuple):
    name: str


class KeepBundle(NamedTuple):
    """The values of variables that share objects. A `KeepVariable` follows for each."""

    value: bytes


class KeepVariable(NamedTuple):
    name: str
    is_const: bool
    unchanged_in: str
    """The bundle that it was read from, if it is still as it was there."""
    read_from: str
    """The assignment that gave it the value that was read, unless the cell has assigned another."""


class DropVariable(NamedTuple):
    name: str
    reason: str
    """What it holds that cannot be kept. Empty if it was deleted."""


class KeptAll(NamedTuple):
    """Ends an account of all the cell's changes to variables, which replaces any earlier one."""


class Guessed(NamedTuple):
    """In a forecast: so many more parts of a call's unknown result may have decided something."""

    call: int
    change: int


class Unhandled(NamedTuple):
    """How many rejected promises have no handler now. The first few follow."""

    total: int


class UnhandledError(NamedTuple):
    message: str
    line: int
    call: int
    """The call that failed with it, or 0."""


class ClockRead(NamedTuple):
    time: float
    times: int


class TimerFired(NamedTuple):
    timer: int
    after_results: int


class CaughtUp(NamedTuple):
    """The replay is over."""


class Idle(NamedTuple):
    """Every call in flight is held, so the cell can go no further."""


class Returned(NamedTuple):
    """The cell's body is done. Calls may still be in flight."""

    value: bytes


class Finished(NamedTuple):
    """After `Returned`: no more JavaScript will run."""

    unfired_timers: int
    cpu_microseconds: int
    peak_memory_bytes: int
    dropped_call: str = ""
    """The tool that one of those timers would have gone on to call."""


class Failed(NamedTuple):
    """Lines and columns count from 1; 0 means unknown.

    The message of a "missing_tool" is the name alone.
    """

    kind: str
    message: str
    line: int = 0
    column: int = 0

    @property
    def keeps_variables(self) -> bool:
        """Whether the cell ran, and left an engine that can still be trusted."""
        return self.kind in ("script", "limit")


Question: TypeAlias = (
    Load
    | HasTool
    | ListTools
    | Declaration
    | WholeDecimals
    | TimeZone
    | RandomBytes
    | ListEnded
    | Recall
    | ListVariables
    | LoadVariable
)
VariableChange: TypeAlias = KeepBundle | KeepVariable | DropVariable | KeptAll
CallResult: TypeAlias = Resolve | ResolveText | Conclude | Reject | Enter | Forget
HostMessage: TypeAlias = Start | CallResult | Hold | Answer
WorkerMessage: TypeAlias = (
    Call
    | SavedEnded
    | Print
    | Media
    | Notify
    | Yield
    | Store
    | Question
    | VariableChange
    | Guessed
    | Unhandled
    | UnhandledError
    | ClockRead
    | TimerFired
    | CaughtUp
    | Idle
    | Returned
    | Finished
    | Failed
)
_HOST_KINDS = {kind.__name__: kind for kind in get_args(HostMessage)}
_WORKER_SHAPES = {
    kind.__name__: (kind, [each for each in types if each is not bytes], bytes in types)
    for kind in get_args(WorkerMessage)
    for types in [kind.__annotations__.values()]
}


def has_tag(value: bytes) -> bool:
    """Whether it has a string that stands for what JSON lacks. See guest/values.js."""
    return _BACKSLASH in value and value.find(_TAG) >= 0  # One byte is much quicker to find.


def frame(header: bytes, value: bytes = b"") -> bytes:
    return _LENGTHS.pack(len(header), len(value)) + header + value


def encode(message: WorkerMessage) -> bytes:
    fields: list[Any] = [type(message).__name__, *message]
    value = fields.pop() if type(fields[-1]) is bytes else b""
    return frame(_to_json(fields).encode(), value)


def encode_for_worker(message: HostMessage) -> bytes:
    data = marshal.dumps((type(message).__name__, *message))
    return _LENGTH.pack(len(data)) + data


class FromWorker:
    def __init__(self, max_value_bytes: int) -> None:
        self._max_value_bytes = max_value_bytes
        self._buffer = bytearray()
        self._last_header, self._last = b"", (Call, list[Any](), False)
        self.missing = 0
        """Bytes that the frame in progress still lacks."""

    def feed(self, data: bytes) -> Iterator[WorkerMessage]:
        """Yield the messages that `data` completes. Take them all before the next `feed`."""
        if self._buffer:
            self._buffer += data
            if len(data) < self.missing:
                self.missing -= len(data)
                return
            data = bytes(self._buffer)
        at, size, self.missing = 0, len(data), 0
        while size - at >= _LENGTHS.size:
            header_size, value_size = _LENGTHS.unpack_from(data, at)
            if header_size > MAX_HEADER_BYTES or value_size > self._max_value_bytes:
                raise ProtocolError(f"an oversized frame of {header_size + value_size} bytes")
            middle = at + _LENGTHS.size + header_size
            if (end := middle + value_size) > size:
                self.missing = end - size
                break
            # Calls to one tool have one header, and often come in a row.
            if (header := data[middle - header_size : middle]) != self._last_header or not header:
                self._last, self._last_header = _parse(header), header
            kind, fields, has_value = self._last
            if value_size and not has_value:
                raise ProtocolError(f"a {kind.__name__} frame with the wrong fields")
            yield tuple.__new__(kind, (*fields, data[middle:end]) if has_value else fields)
            at = end
        self._buffer = bytearray(data[at:])


def _parse(header: bytes) -> tuple[Any, list[Any], bool]:
    """Give the kind of message, its fields, and whether a value is the last of them."""
    try:
        text = header.decode()
        (name, *fields), end = _from_json(text)
        kind, types, has_value = _WORKER_SHAPES[name]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ProtocolError("a frame with a malformed header") from error
    if text[0] != "[" or end != len(text) or list(map(type, fields)) != types:
        raise ProtocolError(f"a {name} frame with the wrong fields")
    return kind, fields, has_value


class FromHost:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[HostMessage]:
        """Give the messages that `data` completes."""
        buffer, messages = self._buffer, []
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                break
            fields = marshal.loads(memoryview(buffer)[_LENGTH.size : end])
            messages.append(tuple.__new__(_HOST_KINDS[fields[0]], fields[1:]))
            del buffer[:end]
        return messages


# Between the host and the launcher.

ORDER = struct.Struct("<cQ?")
"""An action, a worker's id, and whether to answer `RECEIVED`. A descriptor may be attached."""
RECEIVED = b"R"
CREATE = b"C"
"""Start a worker on the attached socket."""
KILL = b"K"
"""Kill and reap a worker. Its exit code is written, in decimal, to the attached socket, if any."""
NOT_STARTED = 256
"""In place of an exit code: the system refused to make the process."""
READY = b"\0"
"""Starts the launcher's one line of greeting: the names of the protections in force."""
