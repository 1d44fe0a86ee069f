"""The one interface to stored values and logs. Every implementation passes one contract suite."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from codemode._core.errors import CodemodeError
from codemode._core.storage.records import Records

ENTRY_BYTES = 64
"""Charged for each stored key and log entry, so that tiny ones are bounded too."""

DEADLINE_SECONDS = 10.0
"""The longest that any method of a storage takes, waiting for its turn included."""


class StorageError(CodemodeError, RuntimeError):
    """Storage is down, full, corrupt, or from a newer version of codemode."""


class NotWritten(StorageError):
    """The write did not happen, and never will. After any other error, it may still land."""


class StorageFull(NotWritten):
    """The session is over its share of storage. The message is for the model."""


class StoreFull(Exception):
    """The session's values would pass `max_bytes`. Nothing was written."""


class Log(NamedTuple):
    entries: list[str]
    state: str
    writer: Literal["us", "alive", "gone"]
    """Whether the runtime that last appended is this one, another that is open, or no more."""


class Listed(NamedTuple):
    session_id: str
    """Empty if the id is over 200 bytes and release 0.1.0 began the log, as it kept only a hash."""
    name: str
    created: float
    log: Log


class Storage(Protocol):
    """Any method may raise `StorageError`, and does so after `DEADLINE_SECONDS` at the latest.

    A method that is cancelled returns at once. A write that failed or was cancelled is
    unconfirmed: it may have landed, or land later, unless it raised `NotWritten`. To settle an
    unconfirmed append, send the same one again and, if that gives `False`, read the log back.
    """

    is_durable: bool
    """Whether it outlives the process, so that a running cell's journal is worth writing."""

    @property
    def records(self) -> Records:
        """History, which outlasts the values and logs of its session."""

    async def start(self) -> None:
        """Open it, also after `aclose` or in a fork. If it is open, this does nothing."""

    async def aclose(self) -> None:
        """Release everything and erase nothing. Our logs' writer is then gone.

        It alone does not return at once if cancelled, but within two seconds.
        """

    async def load(self, session_id: str, key: str) -> bytes:
        """Give a value's wire form, which is empty for a missing key."""

    async def store_all(
        self,
        session_id: str,
        values: Mapping[str, bytes],
        *,
        max_bytes: int,
        only_if: tuple[str, bytes] | None = None,
    ) -> bool:
        """Write all or nothing. `False` if the key in `only_if` has another value now.

        An empty value deletes its key. Growth past `max_bytes` raises `StoreFull`.
        """

    async def has_values(self, session_id: str) -> bool: ...

    async def append(
        self,
        session_id: str,
        name: str,
        position: int,
        entries: Sequence[str],
        *,
        state: str,
        keep_seconds: float,
    ) -> bool:
        """Add to a log, all or nothing, only if it has exactly `position` entries now.

        That condition is the claim on a cell: of several writers one wins, and the rest get
        `False`. It returns once the entries would survive a crash. The whole log expires
        `keep_seconds` after its last append.
        """

    async def read(self, session_id: str, name: str, start: int = 0) -> Log | None:
        """Give a log's entries from `start` on, with its state at the same instant."""

    async def names(self, session_id: str, state: str) -> list[str]:
        """The session's logs that are in this state, oldest first."""

    async def latest(self, session_id: str, state: str, count: int) -> list[tuple[str, float]]:
        """Of the logs in this state, those that expire last, from the last, each with when."""

    async def sessions(self, state: str) -> list[str]:
        """The sessions that have a log in this state. One with a very long id may be left out."""

    async def scan(
        self, states: Sequence[str], start: tuple[float, str], count: int, prefixes: Sequence[str]
    ) -> list[Listed]:
        """Every session's logs in these states, other than "ended", by creation and then by name.

        They are the first `count` from `start` on. Each has only its entries with these prefixes.
        """

    async def delete(self, session_id: str) -> None:
        """Erase a session's values and logs."""


def cost_of(key: str, value: bytes) -> int:
    """What a stored value counts toward `max_store_bytes`."""
    return ENTRY_BYTES + len(key) + len(value) if value else 0
