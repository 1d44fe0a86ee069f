"""Replays a cell's journal with no tools, and says where it first differs."""

import re
import time
from itertools import zip_longest
from pathlib import Path

from codemode import CellResult, Limits, StorageError, sync
from codemode._core.interface import Host, JournalState, entries, from_text, saved_result
from codemode._core.util.files import read_text
from codemode._core.util.text import inert
from codemode.testing.assertions import brief

_SESSION = _CELL = "recording"
_DAY = 24 * 3600
_CONTEXT = 20


def replay(
    path: str | Path, *, source: str | None = None, limits: Limits | None = None
) -> CellResult:
    """Run a cell against the results in a file from `Session.journal`. No tool is called.

    Raises `AssertionError` at the first call, or else the first part of the result, that differs.

    Args:
        source: A new version of the cell, to run in place of the recorded one.
    """
    __tracebackhide__ = True
    recorded = from_text(read_text(path), str(path))
    past = JournalState(str(path), recorded)
    if not past.results:
        raise StorageError(f"{path} is the journal of a cell that had not paused or ended.")
    begun = past.begun._replace(source=past.begun.source if source is None else source)
    # With nothing marked as shown, the replay gives all of the cell's output and calls.
    unseen = [e for e in recorded[1:] if not isinstance(e, entries.Shown | entries.Result)]
    lines = [entries.write(_unexpired(entry)) for entry in (begun, *unseen)]
    limits = (limits or Limits()).model_copy(update={"yield_seconds": None})
    with sync.Runtime(limits=limits) as runtime:
        storage = Host(runtime._async).storage
        runtime._call(storage.append, _SESSION, _CELL, 0, lines, state="running", keep_seconds=60)
        result = runtime.session(_SESSION).resume(_CELL)
    if difference := _first_difference(past, result, knows_output=not _has_yielded(recorded)):
        raise AssertionError(inert(f"{path}: {difference}"))
    return result


def _unexpired(entry: entries.Entry) -> entries.Entry:
    """A recording of a paused cell must not begin to fail a week later."""
    if isinstance(entry, entries.Asked):
        return entry._replace(expires_at=time.time() + _DAY)
    return entry


def _has_yielded(recorded: list[entries.Entry]) -> bool:
    """Then the saved results do not add up to the cell's output."""
    marks = [e for e in recorded if isinstance(e, entries.Shown | entries.Unread | entries.Result)]
    story = "".join(type(mark).__name__[0] for mark in marks)
    # Pauses that were read at once, then perhaps the end.
    return re.fullmatch("(URS|R)*(SR)?", story) is None


def _first_difference(past: JournalState, now: CellResult, *, knows_output: bool) -> str | None:
    results = [saved_result(past, place) for place in range(len(past.results))]
    was = results[-1]
    if now.error and now.refusal == "diverged":
        return now.error.message.removesuffix(" Nothing was run.")
    for call in now.calls:
        if (place := call.id.rpartition("-")[2]).isdigit() and int(place) > len(past.issued):
            return f"Call {place}, {call.name}({brief(call.input)}), was not made before."
    parts = [
        ("The status", was.status, now.status),
        ("The error", was.error and was.error.message, now.error and now.error.message),
    ]
    if knows_output:
        before = "\n".join(result.output for result in results if result.output).split("\n")
        for number, (old, new) in enumerate(zip_longest(before, now.output.split("\n")), 1):
            parts.append((f"Line {number} of the output", old, new))
    parts.append(("The value", was.value, now.value))
    return next((_told(*part) for part in parts if part[1] != part[2]), None)


def _told(part: str, old: object, new: object) -> str:
    if isinstance(old, str) and isinstance(new, str):
        # Long texts are cut, so begin near where they part.
        unlike = (at for at, (a, b) in enumerate(zip_longest(old, new)) if a != b)
        start = next(unlike) - _CONTEXT
        if start > 0:
            old, new = f"…{old[start:]}", f"…{new[start:]}"
    return f"{part} was {brief(old)}, and is now {brief(new)}."
