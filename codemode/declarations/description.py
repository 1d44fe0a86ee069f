"""The text of the `exec` tool: the guide, and as many tools as fit."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from codemode.declarations.declare import declare_in
from codemode.declarations.guide import (
    HOW_TO_SEARCH,
    HOW_TO_USE_OWN_SEARCH,
    MCP_TYPES,
    SEARCH_TOOL,
    guide,
)
from codemode.declarations.names import Namespace
from codemode.limits import BYTES_PER_TOKEN
from codemode.tools.tool import Tool

MAX_GROUPS = 12
MAX_MISFITS = 16
"""After so many tools that did not fit, the rest are not even rendered."""

_BREAK = "\n\n"
_PREFIX = re.compile(r"[\w$.-]{1,40}?__(?=.)|[\w$]{1,40}?[_.-](?=.)")


class Description(NamedTuple):
    text: str
    declared: frozenset[str]
    is_partial: bool
    """Whether any tool was left out."""


def describe_exec(
    tools: Mapping[str, Tool], *, max_tokens: int, has_providers: bool, wait_name: str | None
) -> Description:
    """Within `max_tokens` whenever the fixed text is. Tools are taken in order of name."""
    budget = max_tokens * BYTES_PER_TOKEN
    opening = guide(wait_name) + (_BREAK + MCP_TYPES if has_providers else "")
    shown = _declare_what_fits(tools, budget - _size(opening))
    how_to_find = HOW_TO_USE_OWN_SEARCH if SEARCH_TOOL in tools else HOW_TO_SEARCH

    def compose(max_groups: int) -> str:
        sections = [opening]
        if shown:
            sections.append(f"Tools:\n```ts\n{_BREAK.join(shown.values())}\n```")
        if left_out := tools.keys() - shown.keys():
            sections.append(f"{_more_tools(left_out, max_groups)} {how_to_find}")
        elif has_providers:
            sections.append(f"More tools may exist. {how_to_find}")
        return _BREAK.join(sections)

    # The closing notice depends on what is left out, so the last tools make room for it.
    max_groups = MAX_GROUPS
    while _size(text := compose(max_groups)) > budget:
        if shown.keys() - {SEARCH_TOOL}:
            shown.popitem()
        elif max_groups:
            max_groups //= 2
        else:
            break
    return Description(text, frozenset(shown), is_partial=len(shown) < len(tools))


def _declare_what_fits(tools: Mapping[str, Tool], room: int) -> dict[str, str]:
    namespace, shown, misfits = Namespace(), {}, 0
    if SEARCH_TOOL in tools:  # The user's own. It is the way to the rest, so it is always shown.
        shown[SEARCH_TOOL] = declare_in(namespace, SEARCH_TOOL, tools[SEARCH_TOOL])[0]
        room -= _size(_BREAK + shown[SEARCH_TOOL])
    for name in sorted(name for name in tools.keys() - shown.keys() if not tools[name].deferred):
        if room <= 0 or misfits == MAX_MISFITS:
            break
        text, added = declare_in(namespace, name, tools[name])
        if (size := _size(_BREAK + text)) <= room:
            shown[name] = text
            room -= size
        else:
            namespace.take_back(added)
            misfits += 1
    return shown


def _more_tools(names: Collection[str], max_groups: int) -> str:
    sizes = Counter(match[0] for name in names if (match := _PREFIX.match(name)))
    groups = sorted(
        (prefix for prefix, size in sizes.items() if size > 1 or prefix.endswith("__")),
        key=lambda prefix: (-sizes[prefix], prefix),
    )
    listed = ", ".join(f"`{prefix}` ({sizes[prefix]})" for prefix in groups[:max_groups])
    among = f", among them {listed}" if listed else ""
    return f"More tools exist than are shown here{among}."


def _size(text: str) -> int:
    return len(text.encode())
