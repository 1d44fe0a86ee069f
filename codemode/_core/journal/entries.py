"""The entries of a journal, and their stored form: one JSON array each, led by the entry's name.

This is a stored format. A change to it needs a new `VERSION`, and upgrade.py must read the old.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, get_args, get_origin

from codemode._core.journal.upgrade import upgraded
from codemode._core.storage.base import StorageError, check_version
from codemode._core.util.steps import offload, step

VERSION = 3
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What `parse_line` raises for a line that is no entry."""
FINAL = "final"
_ENTRY_BYTES = 256  # An entry takes about as long to write or read as this much text.


class Begun(NamedTuple):
    version: int
    exec_id: str
    source: str
    seed: str
    is_direct: bool
    """It stands for a direct call that needed approval, and its one call keeps `exec_id`."""
    keeps_variables: bool = False
    key: str = ""
    """What the ids of its calls begin with. Unlike `exec_id`, no other cell has it."""
    dialect: int = 0
    """The rules that the cell began under, and keeps to its end."""
    secret: str = ""
    """What `crypto` draws on, so that a plan sees the same bytes as the real run."""


class Issued(NamedTuple):
    """The cell made a call. Calls are numbered from 1, in the order of these entries."""

    name: str
    input: bytes


class Started(NamedTuple):
    """Its handler is about to run."""

    call: int


class Ran(NamedTuple):
    """A handler that has an `undo` is about to run, with these arguments and defaults."""

    call: int
    tool: str
    input: bytes


class Gave(NamedTuple):
    """A handler gave this result, whatever then became of it. It is empty if it was not kept."""

    call: int
    value: bytes


class Withdrawn(NamedTuple):
    """After `Started`, it was stopped short of its handler."""

    call: int


class Ended(NamedTuple):
    """The cell gets results in the order of these entries.

    For a saved cell, the status is "running", and the message and the value are what
    `protocol.Enter` has as its source and its arguments.
    A final answer has the message `FINAL`.
    """

    call: int
    name: str
    status: str
    message: str
    value: bytes
    started_at: float
    duration: float


class SavedEnded(NamedTuple):
    """How a saved cell ended. A replay runs it again, and takes nothing from here."""

    call: int
    status: str
    message: str
    value: bytes
    duration: float


class Answered(NamedTuple):
    """What the cell got from `load`, `recall`, its variables, the catalog or the time zones."""

    value: bytes


class Stored(NamedTuple):
    """A `store`, or the write of kept variables, took effect. A replay must not repeat it."""


class ClockRead(NamedTuple):
    time: float
    times: int


class TimerFired(NamedTuple):
    timer: int
    after_results: int


class Shown(NamedTuple):
    """A result was handed out, with this many outputs so far, and these calls."""

    outputs: int
    calls: list[int]


class Unread(NamedTuple):
    """What `Shown` will say of the next `Result`, once someone has read it."""

    outputs: int
    calls: list[int]


class Asked(NamedTuple):
    call: int
    """0 for one that a plan has foreseen."""
    approval_id: str
    tool: str
    input: bytes
    schema_digest: str
    """What the schema made of the input: see `meaning_of`."""
    expires_at: float
    defaults: bytes = b""
    description: str = ""
    reason: str = ""
    asked_at: float = 0.0


class Planned(NamedTuple):
    """A plan was made. From now on, a denial holds for every call with the same arguments."""


class Used(NamedTuple):
    """This call has used up an approval that was given ahead."""

    call: int
    approval_id: str


class Resumed(NamedTuple):
    """A claim on the cell, with the decisions that came with it."""

    token: str
    approved: list[str]
    denied: dict[str, str]


class Signed(NamedTuple):
    """Who made the decisions of the `Resumed` before it."""

    by: str


class Edited(NamedTuple):
    """The `Resumed` before it approved these arguments, in place of those that were asked about."""

    approval_id: str
    input: bytes
    schema_digest: str


class Granted(NamedTuple):
    """The `Resumed` before it approved these tools for the rest of the cell."""

    tools: list[str]
    approved: list[str]
    """The pending approvals that this answered."""
    reads: dict[str, str]
    """What the session had read by then."""
    expires_at: float


class Settled(NamedTuple):
    """The `Resumed` before it gave the result of a call that was cut off, or none, for a retry."""

    call: int
    value: bytes


class Voided(NamedTuple):
    """The replay after the last `Resumed` failed. All from that entry on counts for nothing."""


class Result(NamedTuple):
    """The cell paused or ended, with this result."""

    value: bytes


Entry: TypeAlias = (
    Begun
    | Issued
    | Started
    | Ran
    | Gave
    | Withdrawn
    | Ended
    | SavedEnded
    | Answered
    | Stored
    | ClockRead
    | TimerFired
    | Shown
    | Unread
    | Asked
    | Planned
    | Used
    | Resumed
    | Signed
    | Edited
    | Granted
    | Settled
    | Voided
    | Result
)
KINDS: dict[str, tuple[Any, list[type]]] = {
    kind.__name__: (kind, [get_origin(field) or field for field in kind.__annotations__.values()])
    for kind in get_args(Entry)
}
_to_json = json.JSONEncoder(
    separators=(",", ":"), default=lambda data: data.decode(errors="surrogateescape")
).encode


def write(entry: Entry) -> str:
    step()
    return _to_json([type(entry).__name__, *entry])


async def write_all(entries: Sequence[Entry]) -> list[str]:
    """Takes them as they are now. Much is written in steps."""
    entries = list(entries)
    sizes = (len(field) for entry in entries for field in entry if type(field) is bytes)
    return await offload(lambda: list(map(write, entries)), sum(sizes, _ENTRY_BYTES * len(entries)))


async def parse_all(lines: Sequence[str], name: str) -> list[Entry]:
    """Like `parse`, but much is read in steps."""
    size = sum(map(len, lines), _ENTRY_BYTES * len(lines))
    return await offload(lambda: parse(lines, name), size)


def parse(lines: Sequence[str], name: str) -> list[Entry]:
    """`name` says whose journal it is, in errors."""
    entries = []
    for number, line in enumerate(lines, start=1):
        step()
        try:
            entries.append(parse_line(line, name))
        except MALFORMED as error:
            raise StorageError(f"Entry {number} in the journal of {name} is corrupt.") from error
    return entries


def parse_line(line: str, name: str) -> Entry:
    kind_name, *fields = json.loads(line)
    kind, types = KINDS[kind_name]
    if kind is Begun:
        check_version(f"The journal of {name}", fields[0], VERSION)
    fields = upgraded(kind_name, fields)
    for at, field_type in enumerate(types):
        if field_type is bytes:
            fields[at] = fields[at].encode(errors="surrogateescape")
    if list(map(type, fields)) != types:
        raise TypeError(kind_name)
    entry: Entry = kind(*fields)
    return entry
