"""What is kept of a record, and its stored form: one JSON object. This is a stored format.

Each value is the text of its wire form, so a record can be merged without reading its values.
"""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields
from datetime import UTC, datetime
from typing import Any

from codemode._core.history.record import CallRecord, Record, Run
from codemode._core.results import CellError, Usage
from codemode._core.storage.base import StorageError, check_version
from codemode._core.storage.records import Row
from codemode._core.tools import values
from codemode._core.tools.call import DecisionRecord
from codemode._core.tools.tool import is_async
from codemode._core.util.steps import step
from codemode._core.util.tasks import log

VERSION = 2
MAX_TOOLS = 1000
"""Names by which one record can be found. A cell can invent any number."""

MAX_IMAGES = 20

TOO_LONG = "[left out, since it was cut before it could be redacted]"

_MAX_SECONDS = 100 * 365 * 24 * 3600
_MAX_NAME_LENGTH = 1000
_MAX_SOURCE_BYTES = 1 << 20


@dataclass(frozen=True, slots=True, kw_only=True)
class History:
    """How records are kept. `Runtime(history=True)` is `Runtime(history=History())`."""

    keep_seconds: float = 30 * 24 * 3600
    """From a record's last change."""
    values: bool = True
    """If false, source, arguments, results, output, messages and reasons are left out."""
    redact: Callable[[Any], Any] | None = None
    """Gets a copy of each of those, in a thread, and gives what to keep in its place.

    It gets the output before any cut. A message that had been cut is left out."""
    max_value_bytes: int = 64 << 10
    """Of a longer value, only the start of its JSON is kept."""
    max_bytes: int = 2 << 20
    """For the arguments and results of one run's calls. The rest has as much, images half."""

    def __post_init__(self) -> None:
        for name, most in {
            "keep_seconds": _MAX_SECONDS,
            "max_value_bytes": 1 << 26,
            "max_bytes": 1 << 26,
        }.items():
            given = getattr(self, name)
            if type(given) not in (int, float) or not 0 < given <= most:
                raise ValueError(f"History's {name} is over 0 and up to {most:,}, not {given!r}.")
        if not isinstance(self.values, bool):
            raise TypeError(f"History's values is True or False, not {self.values!r}.")
        if self.redact is not None and (not callable(self.redact) or is_async(self.redact)):
            raise TypeError("History's redact is a plain function, from a value to a value.")


class _Values:
    """Writes values as the settings allow, until its room is used up."""

    def __init__(self, settings: History, room: float, most: float) -> None:
        self._settings, self._room, self._most = settings, room, most
        self._has_complained = False
        self.cuts = 0

    def write(self, value: Any, *, is_message: bool = False) -> str | None:
        step()
        if is_message and self._settings.redact and isinstance(value, str):
            value = uncut(value)
        if value is None or not self._settings.values:
            return None
        if self._room <= 0:
            self.cuts += 1
            return None
        try:
            if redact := self._settings.redact:
                value = redact(values.to_plain(value))
            wire = values.encode(value)[1]
        except Exception as error:  # Its message may quote what was to be hidden.
            if not self._has_complained:
                log.error("A value was left out of history, for a %s", type(error).__name__)
            self._has_complained = True
            return None
        if len(wire) > (most := int(min(self._most, self._room))):
            start = value[:most].encode(errors="replace") if isinstance(value, str) else wire
            wire = values.encode(start[:most].decode(errors="ignore") + "…")[1]
            self.cuts += 1
        self._room -= len(wire)
        return wire.decode()


def uncut(message: str) -> str:
    """Each of our cuts leaves an ellipsis. Of such a message, only what names its kind is kept."""
    if "…" not in message:
        return message
    kind = re.match(r"[A-Za-z_ ]{1,100}: ", message)
    return (kind[0] if kind else "") + TOO_LONG


def to_stored(record: Record, settings: History) -> dict[str, Any]:
    source = _Values(settings, _MAX_SOURCE_BYTES, _MAX_SOURCE_BYTES).write(record.source)
    runs = [_stored_run(run, settings) for run in record.runs]
    return _shallow(record) | {"version": VERSION, "source": source, "runs": runs}


def _stored_run(run: Run, settings: History) -> dict[str, Any]:
    # Apart, so that no amount of data keeps an error or a decision out.
    data, rest = (_Values(settings, settings.max_bytes, settings.max_value_bytes) for _ in range(2))
    stored = _shallow(run) | {
        "error": run.error
        and asdict(run.error) | {"message": rest.write(run.error.message, is_message=True)},
        "usage": asdict(run.usage),
        "decisions": [_written(each, rest, "input", "edit", "reason") for each in run.decisions],
        "value": rest.write(run.value),
        "output": rest.write(run.output),
        "images": _images(run.images, settings),
    }
    calls = {}
    # Replayed calls take their room last, since an earlier run usually has them. Failures go first.
    in_turn = sorted(run.calls, key=lambda call: (call.started_at < run.started_at, call.success))
    for call in in_turn:
        cuts = data.cuts
        kept = calls[call.id] = _written(call, data, "input")
        kept["output"] = data.write(call.output, is_message=not call.success)
        kept |= {"name": call.name[:_MAX_NAME_LENGTH], "cut": call.cut or data.cuts > cuts}
    for name in "exception", "traceback":  # With no values, these come without messages.
        for kept in calls.values():
            text = kept[name]
            kept[name] = rest.write(text) if settings.values else text and json.dumps(text)
    return stored | {"calls": [calls[call.id] for call in run.calls]}


def _images(urls: list[str], settings: History) -> list[str]:
    """`redact` cannot read an image, so with it none is kept."""
    kept, room = [], settings.max_bytes // 2 if settings.values and not settings.redact else 0
    for url in urls[:MAX_IMAGES]:
        kept.append(url if len(url) <= room else "")
        room -= len(kept[-1])
    return kept


def _written(part: Any, writer: _Values, *names: str) -> dict[str, Any]:
    return _shallow(part) | {name: writer.write(getattr(part, name)) for name in names}


def _shallow(part: Any) -> dict[str, Any]:
    members = ((field.name, getattr(part, field.name)) for field in fields(part))
    return {name: m.timestamp() if isinstance(m, datetime) else m for name, m in members}


def merged(new: dict[str, Any], old_text: str | None) -> Row:
    """Add a run to a record. Writes may land twice and in any order, with the same outcome."""
    old = _parsed(old_text) if old_text else new
    in_order = sorted(
        [*old["runs"], *new["runs"]],
        key=lambda run: (run["number"], run["started_at"], run["ended_at"] is not None),
    )
    runs: list[dict[str, Any]] = []
    calls: dict[str, dict[str, Any]] = {}
    for run in {run["number"]: run for run in in_order}.values():
        fresh = [c for c in run["calls"] if calls.get(c["id"], {}).get("status") != c["status"]]
        calls |= {call["id"]: call for call in fresh}
        runs.append(run | {"calls": fresh})
    real_first = sorted(calls.values(), key=lambda call: call["status"] == "failed")
    tools = list(dict.fromkeys(call["name"] for call in real_first))[:MAX_TOOLS]
    for run in runs[:-1]:  # Its host died, and another has carried the cell on.
        run["status"] = "interrupted" if run["status"] == "running" else run["status"]
    record = old | {"cell_id": old["cell_id"] or new["cell_id"], "runs": runs}
    record |= {"version": VERSION, "writer": new["writer"]}
    text = json.dumps(record, separators=(",", ":"))
    return Row(runs[0]["started_at"], runs[-1]["status"], tools, text)


def interrupted(new: dict[str, Any], old_text: str | None) -> Row:
    """Give the run in `new` its status and calls, unless the record has moved on meanwhile."""
    record, (run,) = _parsed(old_text) if old_text else new, new["runs"]
    last = record["runs"][-1]
    if (last["number"], last["status"]) == (run["number"], "running"):
        last |= {"status": run["status"], "calls": run["calls"]}
    return merged({"writer": None} | record, None)


def writer_of(text: str) -> int | None:
    """The runtime that last wrote a record, if that was kept."""
    writer: int | None = _parsed(text).get("writer")
    return writer


def from_stored(text: str) -> Record:
    stored = _parsed(text)
    try:
        del stored["version"]
        stored.pop("writer", None)
        stored["runs"] = list(map(_run, stored["runs"]))
        return Record(**_read(stored, "source"))
    except (ValueError, TypeError, LookupError) as error:
        raise StorageError("A record in the history is corrupt.") from error


def _parsed(text: str) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(text)
        check_version("A record in the history", stored["version"], VERSION)
    except (ValueError, TypeError, LookupError) as error:
        raise StorageError("A record in the history is corrupt.") from error
    return stored


def _run(stored: dict[str, Any]) -> Run:
    run = _read(stored, "value", "output")
    if error := run["error"]:
        run["error"] = CellError(**error | {"message": _read(error, "message")["message"] or ""})
    run["usage"] = Usage(**run["usage"])
    run["decisions"] = [
        DecisionRecord(**_read(d, "input", "edit", "reason")) for d in run["decisions"]
    ]
    run["calls"] = [
        CallRecord(**_read(call, "input", "output", "exception", "traceback"))
        for call in run["calls"]
    ]
    return Run(**run)


def _read(stored: dict[str, Any], *names: str) -> dict[str, Any]:
    step()
    read = stored | {name: stored[name] and values.decode(stored[name].encode()) for name in names}
    for name in "started_at", "ended_at", "decided_at", "expires_at":
        if stored.get(name):
            read[name] = datetime.fromtimestamp(stored[name], UTC)
    return read
