"""The text of the `exec` tool: a fixed guide, and as many tools as fit."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from codemode._core.catalog.selection import BREAK, in_order, prefix_of, shared_fairly, size_of
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.tools.tool import DECIMAL, Tool

_CELLS = """\
Run a cell: JavaScript that calls your tools. Only what it prints or returns comes back to you, \
so do many calls in one cell, and filter the results there.

Send plain source; TypeScript is accepted. Top-level `await` and `return` work, \
and a final expression is printed. \
Each cell starts afresh, with no network, file system, modules or `process`.

Globals:
- `await tools.name(args)`: a failed call rejects with a `ToolError` (`message`, `tool`, `data`). \
Integers past 2^53 are `BigInt`; bytes are `Uint8Array`.
- `ALL_TOOLS`: `{name, description}` of every tool; `.declaration` is its TypeScript.
- `text(v)`, `console.log(...)`: print a line; what is not a string prints as JSON.
- `image(v, detail?)`, `audio(v)`, `generatedImage(v)`: output a `data:` URL, \
`{image_url}`, `{audio_url}` or an MCP block.
- `store(key, v)`, `load(key)`: keep a value for later cells.
- `recall(n = 1)`: the nth last cell's `{value, output, calls: [{name, input, status, result}]}`, \
uncut, even if it failed.
- `notify(v)`: send the host a message at once.
- `exit()`: end the cell now, successfully.
- `setTimeout`, `clearTimeout`: a timer that nothing awaits does not keep the cell alive.
- As in Node: `URL`, `URLSearchParams`, `Buffer`, `TextEncoder`, `TextDecoder`, \
`structuredClone`, `crypto.randomUUID`, `Intl`.
- `CSV.parse`/`stringify`, `YAML.parse`, `XML.parse`, \
`HTML.text`/`tables`, `HTML.select(html, css)`."""

_AFRESH = "Each cell starts afresh, with no"
_KEEPING = (
    "Top-level variables, functions and classes last into later cells, and may be declared again; "
    "promises and closures over local scopes do not. A cell has no"
)

_WITH_YIELDING = """\
- `yield_control()`: hand over the output so far, and go on.

Optional first line: `// @exec: {"yield_time_ms": 10000, "max_output_tokens": 1000}`. \
A cell that outlasts its yield time gives you its cell ID: pass that to `wait` for more output, \
or to stop it."""

_WITHOUT_YIELDING = """
Optional first line: `// @exec: {"max_output_tokens": 1000}`."""

_EXAMPLE = """\
Example, with made-up tools:
```js
const ids = await tools.example_ids();
const rows = await Promise.all(ids.map(id => tools.example_row({ id })));
text(rows.filter(row => row.late).map(row => row.id));
```"""

MCP_TYPES = """\
Shared MCP Types:
```ts
type ContentBlock =
  | { type: "text"; text: string; }
  | { type: "image" | "audio"; data: string; mimeType: string; }
  | { type: "resource_link"; uri: string; name: string; mimeType?: string; }
  | { type: "resource"; resource: { uri: string; mimeType?: string; text?: string; blob?: string; }; };
type CallToolResult<T = unknown> = { content: ContentBlock[]; structuredContent?: T; isError?: boolean; };
```"""  # noqa: E501

SEARCH_TOOL = "tool_search"
HOW_TO_SEARCH = (
    "`await tools.tool_search({query, source?, limit?, offset?, brief?})` gives `{tools: [{name, "
    "description, declaration}]}`, best first; a `source` (a prefix) with no query is listed. "
    "Print the declarations; any tool can be called at once."
)
HOW_TO_USE_OWN_SEARCH = "Find them with `tools.tool_search`, or in `ALL_TOOLS`."

HOW_TO_USE_DECIMALS = (
    "A `format: decimal` string is exact. Compute with the global `Decimal`, as in decimal.js: "
    "`Decimal.sum(...prices).times(rate).toFixed(2)`."
)

MAX_SOURCES = 500
MAX_OTHER_GROUPS = 12
"""Of names that merely begin alike, such as `get_`."""

_FENCES = "Tools:\n```ts\n\n```\n\n"
_SEARCH_FOR_INSTRUCTIONS = "Some servers have instructions, which a search for their tools gives."


def in_mode(guide: str, *, keeps_variables: bool) -> str:
    """Have a guide that says that each cell starts afresh tell the truth."""
    return guide.replace(_AFRESH, _KEEPING) if keeps_variables else guide


def _guide(wait_name: str | None) -> str:
    """With no name for `wait`, cells never yield."""
    yielding = (
        _WITH_YIELDING.replace("`wait`", f"`{wait_name}`") if wait_name else _WITHOUT_YIELDING
    )
    return f"{_CELLS}\n{yielding}\n\n{_EXAMPLE}"


class Description(NamedTuple):
    text: str
    declared: frozenset[str]
    is_partial: bool
    """Whether any tool was left out."""
    instructions: frozenset[str] = frozenset()
    """Those of the tools' sources that it holds. A search gives the others."""


def describe_exec(
    tools: Mapping[str, Tool],
    *,
    max_tokens: int,
    has_providers: bool,
    wait_name: str | None,
    keeps_variables: bool = False,
) -> Description:
    """Within `max_tokens` whenever the fixed text is. Sources share the room for tools."""
    budget = max_tokens * BYTES_PER_TOKEN
    guide = in_mode(_guide(wait_name), keeps_variables=keeps_variables)
    opening = guide + (BREAK + MCP_TYPES if has_providers else "")
    instructions = dict.fromkeys(filter(None, (tool._instructions for tool in tools.values())))
    told = _those_that_fit(instructions, (budget - size_of(opening)) // 3)
    untold = [_SEARCH_FOR_INSTRUCTIONS] if len(told) < len(instructions) else []
    opening = BREAK.join([opening, *told, *untold])
    how_to_find = HOW_TO_USE_OWN_SEARCH if SEARCH_TOOL in tools else HOW_TO_SEARCH
    # The user's own search is the way to the rest, so it is always shown.
    room, always = budget - size_of(opening), [SEARCH_TOOL] if SEARCH_TOOL in tools else []

    def compose(shown: Mapping[str, str], max_groups: int = MAX_SOURCES) -> str:
        sections = [opening]
        if any(f"format: {DECIMAL}" in text for text in shown.values()):
            sections.append(HOW_TO_USE_DECIMALS)
        if shown:
            names = sorted(shown, key=lambda name: (name != SEARCH_TOOL, name))
            sections.append(f"Tools:\n```ts\n{BREAK.join(map(shown.__getitem__, names))}\n```")
        if left_out := tools.keys() - shown.keys():
            sections.append(f"{_more_tools(left_out, max_groups)} {how_to_find}")
        elif has_providers:
            sections.append(f"More tools may exist. {how_to_find}")
        return BREAK.join(sections)

    shown = in_order(tools, always, room)
    if shown is None or size_of(compose(shown)) > budget:
        # Naming every source comes first, so room is kept for the longest notice.
        notice = f"{_FENCES}{_more_tools(tools, MAX_SOURCES)} {how_to_find}"
        shown = shared_fairly(tools, always, room - size_of(notice))
    max_groups = MAX_SOURCES
    while size_of(text := compose(shown, max_groups)) > budget:
        if shown.keys() - {SEARCH_TOOL}:
            shown.popitem()
        elif max_groups:
            max_groups = max_groups * 3 // 4
        else:
            break
    return Description(text, frozenset(shown), len(shown) < len(tools), frozenset(told))


def _those_that_fit(texts: Collection[str], room: int) -> list[str]:
    fitting = []
    for text in sorted(texts, key=len):
        if (room := room - size_of(BREAK + text)) >= 0:
            fitting.append(text)
    return fitting


def _more_tools(names: Collection[str], max_groups: int) -> str:
    sizes = Counter(filter(None, map(prefix_of, names)))
    by_size = sorted(sizes, key=lambda prefix: (-sizes[prefix], prefix))
    sources = [prefix for prefix in by_size if prefix.endswith("__")]
    others = [prefix for prefix in by_size if sizes[prefix] > 1 and not prefix.endswith("__")]
    groups = [*sources, *others[:MAX_OTHER_GROUPS]][:max_groups]
    listed = ", ".join(f"`{prefix}` ({sizes[prefix]})" for prefix in groups)
    among = f", among them {listed}" if listed else ""
    return f"More tools exist than are shown here{among}."
