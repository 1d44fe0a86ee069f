"""What an agent saves after each step. This is a stored format.

A change that old readers would misread needs a new `VERSION`, and `parse` must read the old ones.
"""

from datetime import UTC, datetime
from functools import cache, partial
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from codemode import StorageError
from codemode.agent.model import Item, Stop, Usage, checked

VERSION = 1
LOG_NAME = "agent"

_Items: TypeAlias = list[Annotated[Item, AfterValidator(checked)]]


class _Record(BaseModel, frozen=True, defer_build=True):
    at: datetime = Field(default_factory=partial(datetime.now, UTC))


class Begun(_Record, frozen=True):
    kind: Literal["begun"] = "begun"
    version: int = VERSION


class Said(_Record, frozen=True):
    """The user began a turn."""

    kind: Literal["said"] = "said"
    text: str


class Requested(_Record, frozen=True):
    kind: Literal["requested"] = "requested"
    number: int
    answers: str | None
    """The id of the call that this request answers."""
    parent: int | None
    """The number of the request that issued that call."""
    seconds: float = 0
    items: _Items = []
    usage: Usage = Usage()
    stop: Stop = "done"
    error: str | None = None
    """If it failed, and so added nothing to the history."""


class Started(_Record, frozen=True):
    """Saved before a call runs, and again with its cell before that cell's first call."""

    kind: Literal["started"] = "started"
    call_id: str
    cell_id: str | None = None


class NestedCall(_Record, frozen=True):
    name: str
    status: str
    seconds: float


class Answered(_Record, frozen=True):
    kind: Literal["answered"] = "answered"
    call_id: str
    status: str
    seconds: float
    cell_id: str | None
    calls: list[NestedCall]
    items: _Items
    """The output, then any load. For a call that paused, what it had shown so far, if anything."""
    approval_ids: list[str]
    """If there are any, the call is still open."""
    final: str | None = None
    """The wire form of a final answer. A reader that ignores this merely asks the model again."""


class Compacted(_Record, frozen=True):
    kind: Literal["compacted"] = "compacted"
    seconds: float
    items: _Items
    """The whole history from here on."""
    usage: Usage


Record: TypeAlias = Begun | Said | Requested | Started | Answered | Compacted


def seconds_since(began: datetime) -> float:
    return (datetime.now(UTC) - began).total_seconds()


@cache
def _reader() -> TypeAdapter[list[Record]]:
    return TypeAdapter(list[Annotated[Record, Field(discriminator="kind")]])


def parse(entries: list[Any], session_id: str) -> list[Record]:
    match entries:
        case [{"kind": "begun", "version": int(version)}, *_] if version > VERSION:
            raise StorageError(
                f"The checkpoint of session {session_id!r} has format {version}, and this codemode "
                f"reads up to {VERSION}. Upgrade codemode."
            )
    try:
        return _reader().validate_python(entries)
    except ValidationError as error:
        raise corrupt(session_id) from error


def corrupt(session_id: str) -> StorageError:
    return StorageError(
        f"The checkpoint of session {session_id!r} is corrupt, and was left as it is. "
        "Begin a new session."
    )
