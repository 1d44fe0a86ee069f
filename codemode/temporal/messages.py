"""What the workflows, their activities and their clients say to each other.

Recorded histories must replay under every later release. So these names and fields, and the order
of a workflow's commands, are a stored format. Change behaviour only behind `workflow.patched`, or
for messages that no earlier release sent.
"""

import base64
import hashlib
import json
import zlib
from dataclasses import dataclass, field
from typing import Any

VERSION = 2
CELL, SESSION, DESCRIBE = "codemode.cell", "codemode.session", "codemode.describe"
RUN_CELL, RUN_CALL = "codemode.run_cell", "codemode.run_call"
CELLS_QUEUE = "{}.codemode-cells"
"""Cells wait for calls. If both took the same activity slots, enough cells would starve them."""

BATCH_CHARACTERS = 600_000
"""Text in one message. With its escapes, it stays under Temporal's 2 MB for a payload."""
LOST, TOO_LONG = "lost", "too long"
"""The outcomes of a call that gave none, and of one that the history had no room for."""
STORED, FULL, CHANGED = "stored", "full", "changed"
"""The outcomes of a `Write`."""
BUSY = "codemode.busy"
"""The type of the error that tells a client to send its request again later."""
POLLED_OUT = "codemode.polled_out"
"""The type of the error for a `wait` that would use up what a paused cell needs to go on."""
CLOSED = "closed"
"""The answer to a request that the cell ended without hearing."""


@dataclass
class Options:
    """What a session is, to a worker."""

    session_id: str
    deps_key: Any = None
    allow: list[str] | None = None
    limits: dict[str, Any] = field(default_factory=dict)
    keep_variables: bool = False
    heartbeat_seconds: float = 10


@dataclass
class CellStart:
    options: Options
    cell_id: str
    call_id: str
    source: str
    """Empty once the journal has it."""
    events_per_run: int = 10_000
    carried: str = ""
    """The state of the run that continued as this one."""
    version: int = VERSION


@dataclass
class Attempt:
    """One host's turn at running the cell."""

    start: CellStart
    epoch: int
    lines: int
    requests: dict[str, str]


@dataclass
class AttemptEnd:
    result: str = ""
    """The last result, if the cell has ended."""
    expires_at: float = 0.0
    """Otherwise it has paused, and this is when its first approval expires."""


@dataclass
class CallOrder:
    options: Options
    cell_id: str
    call: str


@dataclass
class Exchange:
    """What the host of a cell has to say, in order, and what it waits for."""

    epoch: int
    messages: list[list[str]]
    """Each is one of these.

    - `["packed", text]`: the next piece of the journal, which counts only once it is committed.
      Version 1 sent it plain, as `["text", text]`.
    - `["commit", state, *keys]`: with the keys of the calls whose end the journal now has.
    - `["call", key, name, task queue, "idempotent" or "", call, room]`, where `room` is the most
      that its outcome can take. Version 1 had no `room`, and started all its calls at once.
    - `["response", id, result]`: the answer to a client's request.
    """
    awaited: list[str]
    known_requests: list[str]


@dataclass
class Inbound:
    outcomes: dict[str, str] = field(default_factory=dict)
    """A long one is empty here, and is read by a query, which adds nothing to the history."""
    requests: dict[str, str] = field(default_factory=dict)
    is_replaced: bool = False


@dataclass
class SessionStart:
    carried: str = ""
    version: int = VERSION


@dataclass
class Write:
    """All or nothing."""

    values: dict[str, tuple[str, int]]
    """Each with its cost. An empty one deletes its key."""
    max_cost: int
    only_if: list[str]
    """A key and the digest of the value that it must still have, or nothing."""


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def check_version(version: int) -> None:
    if version > VERSION:  # This fails the task and not the workflow, so a newer worker takes it.
        raise RuntimeError(f"This workflow has format {version}. Upgrade codemode on this worker.")


def packed(text: str) -> str:
    """As a JSON string, text can grow fourfold. This grows by a third at most."""
    return base64.b64encode(zlib.compress(text.encode(errors="surrogatepass"))).decode()


def unpacked(text: str) -> str:
    return zlib.decompress(base64.b64decode(text)).decode(errors="surrogatepass")


def pack_state(state: dict[str, Any]) -> str:
    return packed(json.dumps(state))


def unpack_state(text: str) -> dict[str, Any]:
    return json.loads(unpacked(text)) if text else {}
