"""Draws records as HTML that loads nothing, and works without its one script.

Every text from a cell, a tool or a person goes through `_text`, and none goes into an attribute,
but for an image's base64.
"""

import base64
import hashlib
import html
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from itertools import islice, takewhile
from operator import eq
from typing import Any

import pydantic_core

from codemode._core.history.record import CallRecord, Record, Run
from codemode._core.storage.pages import Page
from codemode._core.tools import values
from codemode._core.tools.call import DecisionRecord
from codemode._core.tools.preview import preview
from codemode._core.util.text import inert, shorten

_GROUP = 100  # Calls. A browser lays out nothing in a group that is closed.
_MAX_BUILT = 2000  # Calls. On a page with more, they are built only as their group is opened.
_MAX_LINES = 40
_MAX_PANICS = _MAX_SLOWEST = 3
_MAX_FAILED = _MAX_CHANGES = 10
_MAX_PREVIEW = 90
_MAX_VALUE = 70_000
_MAX_VALUES = 8_000_000  # Characters, for the calls of one cell.
_TONES = (
    dict.fromkeys(["ok", "completed", "approved", "edited"], "good")
    | dict.fromkeys(["failed", "aborted", "denied", "unknown", "expired"], "bad")
    | dict.fromkeys(["paused", "waiting", "interrupted", "running"], "held")
)
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; base-uri 'none'; form-action 'none'"  # noqa: E501
_IMAGE = re.compile(r"data:image/(?:png|jpeg|gif|webp);base64,[A-Za-z0-9+/=]+")
_RIGHT_TO_LEFT = (
    "[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufeff\U00010800-\U00010fff\U0001e800-\U0001efff]"
)
_PHRASE = re.compile(f"({_RIGHT_TO_LEFT}(?:[^\"'`\n]{{0,200}}?{_RIGHT_TO_LEFT})*+)")


def to_html(records: Iterable[Record], *, title: str = "Cells", scope: str = "") -> str:
    """Draw one page, whole in itself, with the records in the order given.

    `scope` says which records these are, if they are not all, as in "The latest 200 of 205".
    """
    if not scope and isinstance(records, Page) and records.next:
        scope = f"These are {len(records):,} cells, and there are more"
    about = f"<p>{_text(scope)}. The counts are of these alone.</p>" if scope else ""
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
        f"<title>{_escaped(title)}</title><style>{_asset('page.css')}</style>{script}"
        f'<body class="codemode whole"><main><h1>{_text(title)}</h1>'
        f"{about}{facts}{cells}</main></html>\n"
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
    shown, earlier, fates = _Values(), None, _fates(record)
    for run in record.runs:
        parts += _run(run, earlier, shown, fates, has_source=not record.is_direct, is_lazy=is_lazy)
        earlier = run
    if record.status == "paused":
        counts = Counter(fates.values())
        waiting, expired = counts["waiting"], counts["expired"]
        states = [f"{_count(waiting, 'call awaits', 'calls await')} approval"] * bool(waiting)
        states += [f"{_count(expired, 'approval has', 'approvals have')} expired"] * bool(expired)
        parts.append(f'<p class="pause"><b>Paused</b>: {", and ".join(states)}</p>')
    return "".join(parts) + "</section>"


def _fates(record: Record) -> dict[str, str]:
    """By id, what became of each call that paused."""
    now = datetime.now(UTC)
    fates = {
        call.id: "expired" if call.expires_at and call.expires_at <= now else "waiting"
        for call in record.calls
        if call.status == "paused" and record.status == "paused"
    }
    return fates | {each.call_id: _verdict(each).lower() for each in record.decisions}


def _verdict(decision: DecisionRecord) -> str:
    is_edited = decision.is_edited or decision.edit is not None
    return "Denied" if not decision.approved else "Edited" if is_edited else "Approved"


def _count(count: int, one: str, many: str) -> str:
    return f"{count:,} {one if count == 1 else many}"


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
    run: Run,
    earlier: Run | None,
    shown: _Values,
    fates: dict[str, str],
    *,
    has_source: bool,
    is_lazy: bool,
) -> Iterator[str]:
    if earlier:
        state = "Paused" if earlier.status == "paused" else "Interrupted"
        gap = (run.started_at - (earlier.ended_at or earlier.started_at)).total_seconds()
        yield f'<p class="pause"><b>{state}</b> for {_duration(gap)}</p>'
    yield from (_decision(decision, shown) for decision in run.decisions)
    yield from _waterfall(run, shown, fates, is_lazy)
    panics = [call for call in run.calls if call.exception or call.status == "aborted"]
    for name, count in Counter(call.name for call in panics).most_common(_MAX_PANICS):
        kinds = Counter(str(c.exception) for c in panics if c.name == name and c.exception)
        usual = "\n".join(shorten(text, 1000) for text, _ in kinds.most_common(_MAX_PANICS))
        times = f" {count:,} times" if count > 1 else ""
        label = f"Raised in {shorten(name, _MAX_PREVIEW)}{times}, for the host alone"
        yield f'<div class="error">{_block(label, usual + "…" * (len(kinds) > _MAX_PANICS))}</div>'
    for url in run.images:
        left_out = "<p><i>An image was shown to the model, and is left out here.</i></p>"
        yield (
            f'<img alt="An image that the cell showed" src="{url}">'
            if _IMAGE.fullmatch(url)
            else left_out
        )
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
    verb = _VERBS.get(decision.how, "{}").format(_verdict(decision))
    who = f" by {decision.by}" if decision.by else ""
    if decision.edit is not None:
        changes = list(islice(_changes(decision.input, decision.edit, ""), _MAX_CHANGES + 1))
        gist = "; ".join(changes[:_MAX_CHANGES]) + "; …" * (len(changes) > _MAX_CHANGES)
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


def _changes(before: Any, after: Any, path: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from _changes(
                before.get(key, ...), after.get(key, ...), f"{path}.{key}".lstrip(".")
            )
    elif before != after or type(before) is not type(after):
        if isinstance(before, str) and isinstance(after, str):  # Show where they part.
            start = len(list(takewhile(bool, map(eq, before, after)))) - 10
            before, after = ("…" + text[start:] if start > 0 else text for text in (before, after))
        was, now = ("left out" if each is ... else preview(each) for each in (before, after))
        yield f"{shorten(path, _MAX_PREVIEW)}{': ' * bool(path)}{was} → {now}"


def _waterfall(run: Run, shown: _Values, fates: dict[str, str], is_lazy: bool) -> Iterator[str]:
    """Each run has an axis of its own, or a pause of hours would flatten every bar."""
    if not (calls := run.calls):
        return
    spans = [(at := call.started_at.timestamp(), at + call.duration) for call in calls]
    first = min(run.started_at.timestamp(), *(start for start, _ in spans))
    total = max(1e-6, *(end - first for _, end in spans))

    def row(label: str, start: float, end: float, status: str, queued: float = 0) -> str:
        bar = '<span class="{}" style="left:{:.2%};width:{:.2%}"></span>'.format
        start += (queued := min(queued, end - start))
        bars = bar("queue", (start - queued - first) / total, queued / total) if queued else ""
        bars += bar("", (start - first) / total, (end - start) / total)
        wait = f"<i> + {_duration(queued)} queued</i>" if queued else ""
        return (
            f'<summary class="row {_TONES.get(status, "")}"><code>{label}</code>'
            f'<span class="track">{bars}</span>'
            f"<span>{_duration(end - start)}{wait}</span><b>{_text(status)}</b></summary>"
        )

    def rows(places: Iterable[int]) -> Iterator[str]:
        for call, span in ((calls[at], spans[at]) for at in places):
            name, given = _text(shorten(call.name, _MAX_PREVIEW)), _text(_preview(call.input))
            status = fates.get(call.id, "paused") if call.status == "paused" else call.status
            summary = row(f"<span>{name}</span> <i>{given}</i>", *span, status, call.queued)
            yield f'<details class="call">{summary}{_details(call, shown)}</details>'

    yield f'<div class="axis"><span></span><span><span>0</span>{_duration(total)}</span></div>'
    if len(calls) <= (1 if is_lazy else _GROUP):
        yield from rows(range(len(calls)))
        return
    if len(calls) > _GROUP:
        places = range(len(calls))
        if failed := [at for at in places if _TONES.get(calls[at].status) == "bad"]:
            of_all = f": the first {_MAX_FAILED} of {len(failed):,}" * (len(failed) > _MAX_FAILED)
            first_few = "".join(rows(failed[:_MAX_FAILED]))
            yield f'<div class="picked"><h3>Failed{of_all}</h3>{first_few}</div>'
        slowest = sorted(places, key=lambda at: calls[at].queued - calls[at].duration)[
            :_MAX_SLOWEST
        ]
        yield f'<div class="picked"><h3>Slowest</h3>{"".join(rows(slowest))}</div><h3>All</h3>'
    for low in range(0, len(calls), _GROUP):
        high = min(low + _GROUP, len(calls))
        troubles = Counter(call.status for call in calls[low:high] if not call.success)
        counts = ", ".join(f"{count} {status}" for status, count in troubles.items())
        starts, ends = zip(*spans[low:high], strict=True)
        label = f"Calls {low + 1:,} to {high:,} <i>{_text(counts)}</i>"
        status = next(iter(troubles), "ok")
        yield f'<details class="group">{row(label, min(starts), max(ends), status)}'
        group = "".join(rows(range(low, high)))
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
    """Isolate each phrase that runs from right to left, or it would carry its neighbours along."""
    parts = _PHRASE.split(str(text))
    return "".join(
        f"<bdi>{_escaped(part)}</bdi>" if at % 2 else _escaped(part)
        for at, part in enumerate(parts)
    )


def _escaped(text: str) -> str:
    """Characters that could hide or reorder text are spelt out, as in a terminal."""
    return html.escape(inert(values.well_formed(text)))
