"""Draws records as HTML that loads nothing, and works without its one script.

Every text from a cell, a tool or a person goes through `_text`, and none goes into an attribute.
"""

import base64
import hashlib
import html
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cache
from importlib.resources import files
from typing import Any

import pydantic_core

from codemode._core.history.record import CallRecord, Record, Run
from codemode._core.tools import values
from codemode._core.tools.call import DecisionRecord
from codemode._core.tools.preview import preview
from codemode._core.util.text import inert, shorten

_GROUP = 100  # Calls. A browser lays out nothing in a group that is closed.
_MAX_BUILT = 2000  # Calls. On a page with more, they are built only as their group is opened.
_MAX_LINES = 40
_MAX_PANICS = 3
_MAX_PREVIEW = 90
_MAX_VALUE = 70_000
_MAX_VALUES = 8_000_000  # Characters, for the calls of one cell.
_TONES = (
    dict.fromkeys(["ok", "completed"], "good")
    | dict.fromkeys(["failed", "aborted", "denied", "unknown"], "bad")
    | dict.fromkeys(["paused", "interrupted", "running"], "held")
)
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"


def to_html(records: Iterable[Record], *, title: str = "Cells") -> str:
    """One page, whole in itself, with the records in the order given."""
    records = list(records)
    calls = sum(len(record.calls) for record in records)
    statuses = Counter(record.status for record in records)
    facts = _facts(
        ("Cells", f"{len(records):,}"),
        *((status.capitalize(), f"{count:,}") for status, count in statuses.items()),
        ("Calls", f"{calls:,}"),
        ("Kept from the model", _size(sum(map(_kept_bytes, records)))),
    )
    is_mixed = len({record.session_id for record in records}) > 1
    cells = "".join(
        _cell(record, f"{at}. ", with_session=is_mixed, is_lazy=calls > _MAX_BUILT)
        for at, record in enumerate(records, start=1)
    )
    script, policy = "", _POLICY
    if calls > _MAX_BUILT:
        digest = base64.b64encode(hashlib.sha256(_asset("page.js").encode()).digest()).decode()
        script = f"<script>{_asset('page.js')}</script>"
        policy += f"; script-src 'sha256-{digest}'"
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{_text(title)}</title><style>{_asset('page.css')}</style>{script}"
        f'<body class="codemode whole"><main><h1>{_text(title)}</h1>{facts}{cells}</main></html>\n'
    )


def fragment(record: Record) -> str:
    """For a notebook, which would otherwise read the text between dollar signs as mathematics."""
    classes = "codemode tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><style>{_asset("page.css")}</style>{_cell(record, "")}</div>'


@cache
def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _cell(record: Record, number: str, *, with_session: bool = False, is_lazy: bool = False) -> str:
    kind, usage = "Direct call" if record.is_direct else "Cell", record.usage
    name = record.call_id if record.is_direct else record.cell_id or "(refused)"
    ran = sum(
        (run.ended_at - run.started_at).total_seconds() for run in record.runs if run.ended_at
    )
    facts = [("Session", record.session_id)] if with_session else []
    facts.append(("Time", _duration(ran)))
    if usage.cpu_seconds:
        facts += [("CPU", _duration(usage.cpu_seconds)), ("Memory", _size(usage.peak_memory_bytes))]
    if not record.is_direct:
        facts += [
            ("Calls", f"{max(usage.calls, len(record.calls)):,}"),
            ("Taken in", _size(usage.bytes_in)),
            ("Shown to the model", _size(sum(run.shown_bytes for run in record.runs))),
            ("Kept from the model", _size(_kept_bytes(record))),
        ]
    began = _time(record.started_at) if record.call_id else ""  # A bare result does not know.
    parts = [
        f"<section><header><h2>{number}{kind} <code>{_text(name)}</code></h2>",
        f"{_badge(record.status)}{began}</header>{_facts(*facts)}{_source(record)}",
    ]
    shown, earlier = _Values(), None
    for run in record.runs:
        parts += _run(run, earlier, shown, has_source=not record.is_direct, is_lazy=is_lazy)
        earlier = run
    if record.status == "paused":
        waiting = sum(call.status == "paused" for call in record.calls)
        calls = "1 call awaits" if waiting == 1 else f"{waiting:,} calls await"
        parts.append(f'<p class="pause"><b>Paused</b>: {calls} approval</p>')
    return "".join(parts) + "</section>"


def _kept_bytes(record: Record) -> int:
    """A direct call's result goes to the model whole."""
    shown = sum(run.shown_bytes for run in record.runs)
    return 0 if record.is_direct else max(0, record.usage.bytes_in - shown)


def _source(record: Record) -> str:
    if record.source is None:
        return ""
    lines = str(record.source).replace("\r\n", "\n").rstrip("\n").split("\n")
    failing = record.error.line if record.error else None
    if len(lines) <= _MAX_LINES:
        return _listing(lines, 0, failing)
    start = max(0, min(failing or 0, len(lines)) - _MAX_LINES // 4)
    return (
        f"{_listing(lines[start : start + _MAX_LINES // 2], start, failing)}<details><summary>"
        f"All {len(lines):,} lines</summary>{_listing(lines, 0, failing)}</details>"
    )


def _listing(lines: Sequence[str], skipped: int, failing: int | None) -> str:
    numbers = range(skipped + 1, skipped + len(lines) + 1)
    gutter = "\n".join(f"<b>▶ {n}</b>" if n == failing else str(n) for n in numbers)
    code = "\n".join(
        f"<mark>{_text(line)}</mark>" if n == failing else _text(line)
        for n, line in zip(numbers, lines, strict=True)
    )
    # A parser drops one line end after <pre>, so that one is ours.
    return (
        '<div class="source" tabindex="0" role="group" aria-label="Source">'
        f'<pre aria-hidden="true">{gutter}</pre><pre>\n{code}</pre></div>'
    )


class _Values:
    """Writes the values of one cell, until they have used up their room on the page."""

    def __init__(self) -> None:
        self._room = _MAX_VALUES

    def block(self, label: str, value: Any) -> str:
        if value is None:
            return ""
        text = "(too much for this page)"
        if self._room > 0:
            text = shorten(value if isinstance(value, str) else _json(value), _MAX_VALUE)
            self._room -= len(text)
        return _block(label, text)


def _run(
    run: Run, earlier: Run | None, shown: _Values, *, has_source: bool, is_lazy: bool
) -> Iterator[str]:
    if earlier:
        state = "Paused" if earlier.status == "paused" else "Interrupted"
        gap = (run.started_at - (earlier.ended_at or earlier.started_at)).total_seconds()
        yield f'<p class="pause"><b>{state}</b> for {_duration(gap)}</p>'
    yield from (_decision(decision, shown) for decision in run.decisions)
    yield from _waterfall(run, shown, is_lazy)
    panics = Counter((call.name, str(call.exception)) for call in run.calls if call.exception)
    for (name, exception), count in panics.most_common(_MAX_PANICS):
        times = f" {count:,} times" if count > 1 else ""
        label = f"Raised in {shorten(name, _MAX_PREVIEW)}{times}, for the host alone"
        yield f'<div class="error">{_block(label, shorten(exception, 1000))}</div>'
    if run.output:
        yield _block("Output", shorten(str(run.output), _MAX_VALUE))
    if error := run.error:
        place = f", line {error.line}" if error.line and has_source else ""
        label = f"Refused ({run.refusal})" if run.refusal else f"Error ({error.kind}{place})"
        yield f'<div class="error">{_block(label, str(error.message))}</div>'


_VERBS = {
    "plan": "{} in a plan",
    "grant": "Granted",
    "settle": "Settled as done",
    "retry": "Retried",
    "undo": "Taken back",
}


def _decision(decision: DecisionRecord, shown: _Values) -> str:
    verb = "Denied" if not decision.approved else "Approved" if decision.edit is None else "Edited"
    verb = _VERBS.get(decision.how, "{}").format(verb)
    who = f" by {decision.by}" if decision.by else ""
    if decision.edit is not None:
        gist = f"{_preview(decision.input)} → {_preview(decision.edit)}"
    else:
        gist = (
            shorten(str(decision.reason), _MAX_PREVIEW)
            if decision.reason
            else _preview(decision.input)
        )
    return (
        f'<details class="decision {"good" if decision.approved else "bad"}"><summary>'
        f"<b>{verb}</b>{_text(who)}: "
        f"<code>{_text(decision.tool)} <i>{_text(gist)}</i></code></summary>"
        f"<p>{_text(decision.call_id)}, at {_time(decision.decided_at)}</p>"
        f"{shown.block('Asked', decision.input)}{shown.block('Approved instead', decision.edit)}"
        f"{shown.block('Reason', decision.reason)}</details>"
    )


def _waterfall(run: Run, shown: _Values, is_lazy: bool) -> Iterator[str]:
    """Each run has an axis of its own, or a pause of hours would flatten every bar."""
    if not (calls := run.calls):
        return
    spans = [(at := call.started_at.timestamp(), at + call.duration) for call in calls]
    first = min(run.started_at.timestamp(), *(start for start, _ in spans))
    total = max(1e-6, *(end - first for _, end in spans))

    def row(label: str, start: float, end: float, status: str) -> str:
        place = f"left:{(start - first) / total:.2%};width:{(end - start) / total:.2%}"
        return (
            f'<summary class="row {_TONES.get(status, "")}"><code>{label}</code>'
            f'<span class="track"><span style="{place}"></span></span>'
            f"<span>{_duration(end - start)}</span><b>{_text(status)}</b></summary>"
        )

    def rows(low: int, high: int) -> Iterator[str]:
        for call, span in zip(calls[low:high], spans[low:high], strict=True):
            name = _text(shorten(call.name, _MAX_PREVIEW))
            summary = row(f"{name} <i>{_text(_preview(call.input))}</i>", *span, call.status)
            yield f'<details class="call">{summary}{_details(call, shown)}</details>'

    yield f'<div class="axis"><span></span><span><span>0</span>{_duration(total)}</span></div>'
    if len(calls) <= (1 if is_lazy else _GROUP):
        yield from rows(0, _GROUP)
        return
    for low in range(0, len(calls), _GROUP):
        high = min(low + _GROUP, len(calls))
        troubles = Counter(call.status for call in calls[low:high] if not call.success)
        counts = ", ".join(f"{count} {status}" for status, count in troubles.items())
        starts, ends = zip(*spans[low:high], strict=True)
        label = f"Calls {low + 1:,} to {high:,} <i>{_text(counts)}</i>"
        status = next(iter(troubles), "ok")
        yield f'<details class="group">{row(label, min(starts), max(ends), status)}'
        group = "".join(rows(low, high))
        yield f"<noscript>{group}</noscript></details>" if is_lazy else f"{group}</details>"


def _details(call: CallRecord, shown: _Values) -> str:
    note = " (cut short)" if call.cut else ""
    return (
        f"<p>{_text(call.id)}{note}</p>{shown.block('Arguments', call.input)}"
        f"{shown.block('Result' if call.success else 'The cell was told', call.output)}"
        f"{shown.block('Traceback, for the host alone', call.traceback or call.exception)}"
    )


def _block(label: str, text: str) -> str:
    return f"<h3>{_text(label)}</h3><pre>\n{_text(text)}</pre>"


def _facts(*facts: tuple[str, str]) -> str:
    pairs = (f"<div><dt>{_text(name)}</dt><dd>{_text(fact)}</dd></div>" for name, fact in facts)
    return f"<dl>{''.join(pairs)}</dl>"


def _badge(status: str) -> str:
    return f'<b class="badge {_TONES.get(status, "")}">{_text(status)}</b>'


def _time(time: datetime) -> str:
    return f"<time>{time:%Y-%m-%d %H:%M:%S} UTC</time>"


def _duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.1f} ms"
    unit, name = next(pair for pair in [(3600, "h"), (60, "min"), (1, "s")] if seconds >= pair[0])
    return f"{seconds / unit:,.1f} {name}"


def _size(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    return f"{count / 1e3:.1f} kB" if count < 1e6 else f"{count / 1e6:,.1f} MB"


def _preview(value: Any) -> str:
    return "" if value is None else preview(value)


def _json(value: Any) -> str:
    try:
        data = values.to_json_data(values.to_plain(value))
    except values.Unserialisable:  # Middleware may have put anything in a result's calls.
        return f"<{type(value).__name__}>"
    return pydantic_core.to_json(data, indent=2).decode()


def _text(text: object) -> str:
    """Characters that could hide or reorder text are spelt out, as in a terminal."""
    return html.escape(inert(values.well_formed(str(text))))
