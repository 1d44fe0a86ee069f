"""Every size and time that a cell is held to."""

import os
from typing import Annotated

from pydantic import BaseModel, Field

BYTES_PER_TOKEN = 4

_MIB = 1 << 20
_YEAR = 365 * 24 * 3600
_Seconds = Annotated[float, Field(gt=0, le=_YEAR, strict=True)]
_SecondsOrZero = Annotated[float, Field(ge=0, le=_YEAR, strict=True)]
_Count = Annotated[int, Field(gt=0, le=1 << 40, strict=True)]


def _cells_that_fit() -> int:
    descriptors = os.sysconf("SC_OPEN_MAX") if os.name == "posix" else -1
    return 1024 if descriptors < 0 else max(1, min(1024, descriptors // 4))


class Limits(BaseModel, frozen=True, extra="forbid", defer_build=True):
    """A breach ends that cell alone, with a message that names the limit."""

    cpu_seconds: _Seconds = 10
    """Time spent running the cell's own JavaScript, in total. Waiting for tools is free."""
    wall_seconds: _Seconds = 600
    """Time from `exec` to the cell's end, across yields. Calls in flight are cancelled."""
    memory_bytes: _Count = 256 * _MIB
    """How much the worker may grow. The engine refuses to allocate at 1.5 times this.

    It also caps the cell's pending arguments, its records and its value, as objects in the host."""
    max_calls: Annotated[int, Field(ge=0, strict=True)] = 10_000
    """Tool calls that one cell may make."""
    max_source_bytes: _Count = 1 * _MIB
    """The cell's text, in UTF-8."""
    max_value_bytes: Annotated[int, Field(gt=0, le=1 << 30, strict=True)] = 16 * _MIB
    """One argument, result, stored value, image or returned value, as JSON."""
    max_store_bytes: _Count = 64 * _MIB
    """All that one session keeps with `store`, keys included."""
    max_recorded_bytes: Annotated[int, Field(ge=0, strict=True)] = 64 * _MIB
    """Inputs and outputs kept in one cell's `calls`. Later records are marked `cut`."""
    max_recall_bytes: Annotated[int, Field(ge=0, strict=True)] = 64 * _MIB
    """Values, output and calls of one session's ended cells, held in memory for `recall()`."""
    max_journal_bytes: _Count = 256 * _MIB
    """One cell's journal. Past it the cell cannot pause, nor start a call if storage is durable.

    It counts afresh at each resume. It also caps each log of a session."""
    max_concurrent_calls: _Count = 64
    """Calls of one cell, or direct calls of one session, that run at once. The rest queue."""
    max_output_tokens: _Count = 10_000
    """Output in one result, at four bytes a token. The middle of any more is cut."""
    max_description_tokens: _Count = 10_000
    """The size of exec's description. Tools that do not fit are deferred."""
    yield_seconds: _SecondsOrZero | None = 50
    """How long `exec` and `wait` block before they report a running cell. `None`: to its end."""
    min_wait_seconds: _SecondsOrZero = 5
    """A model's `wait` that has nothing new lasts this long, however little it asked for."""
    linger_seconds: _SecondsOrZero = 5
    """How long a `read_only` call may go on after the cell's code has ended. Writes finish."""
    approval_seconds: _Seconds = 7 * 24 * 3600
    """How long a paused call can be approved."""
    max_live_cells: _Count = Field(default_factory=_cells_that_fit)
    """Cells that hold a worker, in the whole runtime. More wait, within `wall_seconds`."""


def overlay(base: Limits, changes: Limits | None) -> Limits:
    """Apply the fields that were set explicitly in `changes`, so the rest are not loosened."""
    if changes is None:
        return base
    if not isinstance(changes, Limits):
        raise TypeError(f"limits must be a Limits, such as Limits(cpu_seconds=5), not {changes!r}.")
    return base.model_copy(
        update={name: getattr(changes, name) for name in changes.model_fields_set}
    )
