"""Replays a cell's journal with no tools, and says where it first differs."""

from pathlib import Path

from codemode import CellResult, Limits, StorageError, sync
from codemode._files import read_text
from codemode._text import inert
from codemode.cells.saved import saved_result
from codemode.journal import entries
from codemode.journal.files import from_text
from codemode.journal.past import Past
from codemode.testing.history import brief

_SESSION = _CELL = "recording"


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
    past = Past(str(path), recorded)
    if not past.results:
        raise StorageError(f"{path} is the journal of a cell that had not paused or ended.")
    begun = past.begun._replace(source=past.begun.source if source is None else source)
    # With nothing marked as shown, the replay gives all of the cell's output and calls.
    unseen = [e for e in recorded[1:] if not isinstance(e, entries.Shown | entries.Result)]
    lines = list(map(entries.write, [begun, *unseen]))
    limits = (limits or Limits()).model_copy(update={"yield_seconds": None})
    with sync.Runtime(limits=limits) as runtime:
        storage = runtime._async._shared.storage
        runtime._call(storage.append, _SESSION, _CELL, 0, lines, state="running", keep_seconds=60)
        result = runtime.session(_SESSION).resume(_CELL)
    has_yielded = sum(isinstance(e, entries.Shown) for e in recorded) > len(past.results)
    if difference := _first_difference(past, result, knows_output=not has_yielded):
        raise AssertionError(inert(f"{path}: {difference}"))
    return result


def _first_difference(past: Past, now: CellResult, *, knows_output: bool) -> str | None:
    results = [saved_result(past, place) for place in range(len(past.results))]
    was = results[-1]
    if now.error and now.error.message.startswith("The replay diverged"):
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
        after = now.output.split("\n")
        for number in range(max(len(before), len(after))):
            old, new = (lines[number] if number < len(lines) else None for lines in (before, after))
            parts.append((f"Line {number + 1} of the output", old, new))
    parts.append(("The value", was.value, now.value))
    differences = (
        f"{part} was {brief(a)}, and is now {brief(b)}." for part, a, b in parts if a != b
    )
    return next(differences, None)
