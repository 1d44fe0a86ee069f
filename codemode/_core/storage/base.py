"""What all who use storage share: its errors, its rows and its limits."""

from typing import Literal, NamedTuple

from codemode._core.errors import CodemodeError

ENTRY_BYTES = 64
"""Charged for each stored key and log entry, so that tiny ones are bounded too."""

OUR_IDS = "codemode:"
"""Begins the ids under which we keep data of our own. No session may have one."""

OUR_KEYS = "\0variables/"
"""Begins the keys of what we keep among a session's own values. A cell's key is escaped."""
OUR_NOTES = OUR_KEYS + "notes/"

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
    """Empty if only a hash of it was kept."""
    name: str
    created: float
    log: Log


def check_version(what: str, found: int, latest: int) -> None:
    if found > latest:
        raise StorageError(
            f"{what} has format {found}, and this codemode reads up to {latest}. "
            "It was left as it is. Upgrade codemode."
        )


def cost_of(key: str, value: bytes) -> int:
    """What a stored value counts toward `max_store_bytes`."""
    return ENTRY_BYTES + len(key) + len(value) if value else 0
