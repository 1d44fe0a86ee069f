"""Draws times as an SVG bar chart."""

from collections.abc import Mapping, Sequence
from html import escape

_COLOURS = ["#1f6feb", "#8c959f", "#c4cad1"]
_WIDTH, _LEFT, _LONGEST, _LINE = 720, 140, 480, 20


def draw(names: Sequence[str], times: Mapping[str, Sequence[float]]) -> str:
    """One group of bars for each job, each group on a scale of its own."""
    parts, y = [], 8
    for title, group in times.items():
        y += _LINE
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{escape(title)}</text>')
        for name, time, colour in zip(names, group, _COLOURS, strict=True):
            y += _LINE
            length = max(1, round(_LONGEST * time / max(group)))
            parts += [
                f'<text x="{_LEFT - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{_LEFT}" y="{y - 12}" width="{length}" height="15" fill="{colour}"/>',
                f'<text x="{_LEFT + length + 6}" y="{y}">{time:,.{2 * (time < 20)}f} ms</text>',
            ]
        y += _LINE // 2
    size = f'width="{_WIDTH}" height="{y + 8}"'
    font = 'font-family="sans-serif" font-size="13"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>", ""])
