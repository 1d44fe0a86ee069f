"""Draws calls: a line as each starts and ends, and bars on a time axis."""

from collections.abc import Sequence
from datetime import datetime

from codemode import ToolCall
from codemode.report.render import preview

MAX_ROWS = 200
_MAX_NAME = 32


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


def call_line(call: ToolCall, label: str, *, has_ended: bool) -> tuple[str, str]:
    """The line, and its style."""
    if not has_ended:
        return f"→ {label}({preview(call.input)})", "dim"
    if call.success:
        return f"✓ {label} {milliseconds(call.duration)}", "green"
    return f"✗ {label} {call.status}: {preview(call.output)}", "red"


def timeline(calls: Sequence[ToolCall], began: datetime, ended: datetime, width: int) -> str:
    total = max((ended - began).total_seconds(), 1e-6)
    shown = calls[:MAX_ROWS]
    names = [" ".join(call.name.split())[:_MAX_NAME] for call in shown]
    name_width = max(map(len, names), default=0)
    columns = max(10, width - name_width - 33)

    rows = [f"{len(calls)} call{'' if len(calls) == 1 else 's'} in {milliseconds(total)}"]
    for number, (name, call) in enumerate(zip(names, shown, strict=True), start=1):
        offset = (call.started_at - began).total_seconds()
        start = min(columns - 1, max(0, int(offset / total * columns)))
        length = min(columns - start, max(1, round(call.duration / total * columns)))
        bar = (" " * start + "█" * length).ljust(columns)
        duration = milliseconds(call.duration)
        rows.append(f"{number:>3} {name:<{name_width}} │{bar}│ {duration:>11} {call.status}")
    if len(calls) > MAX_ROWS:
        rows.append(f"… and {len(calls) - MAX_ROWS} more; --json lists them all")
    return "\n".join(rows)
