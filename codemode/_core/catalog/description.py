"""The text of the `exec` tool: a fixed guide, and as many tools as fit."""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from codemode._core.catalog.selection import (
    Detail,
    could_all_fit,
    prefix_of,
    shared_fairly,
)
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.schema.typescript.declare import IN_BRIEF, declare_compactly
from codemode._core.tools.tool import DECIMAL, Tool
from codemode._core.util.text import size_of

BREAK = "\n\n"

_CELLS = """\
Run a cell: JavaScript that calls your tools. Only what it prints or returns comes back, \
so do many calls in one cell, and filter there.

TypeScript is accepted. Top-level `await` and `return` work, \
and a final expression is printed. \
Each cell starts afresh, with no network, files, modules or `process`.

Globals:
- `await tools.name(args)`: a failed call rejects with a `ToolError` (`message`, `tool`, `data`). \
Integers past 2^53 are `BigInt`; bytes are `Uint8Array`.
- `ALL_TOOLS`: `{name, description}` of every tool; `.declaration` is its TypeScript.
- `text(v)`, `console.log(...)`: print a line; data prints as JSON.
- `image(v, detail?)`, `audio(v)`, `generatedImage(v)`: output a `data:` URL or a block.
- `store(key, v)`, `load(key)`: keep a value.
- `recall(n = 1)`: the nth last cell's `{value, output, calls: [{name, input, status, result}]}`, \
uncut, even if it failed.
- `notify(v)`: tell the host at once.
- `exit()`: end the cell now.
- As in Node: `setTimeout`, `clearTimeout`, `URL`, `URLSearchParams`, `Buffer`, \
`TextEncoder`, `TextDecoder`, `structuredClone`, `crypto.randomUUID`, `Intl`.
- `CSV.parse`/`stringify`, `YAML.parse`, `XML.parse`, \
`HTML.text`/`tables`, `HTML.select(html, css)`."""

_AFRESH = "Each cell starts afresh, with no"
_KEEPING = (
    "Top-level variables, functions and classes last into later cells, and may be declared again; "
    "promises and closures over local scopes do not. A cell has no"
)

_WITH_YIELDING = """\
- `yield_control()`: send the output so far.

Optional first line: `// @exec: {"yield_time_ms": 10000, "max_output_tokens": 1000}`. \
A cell that takes longer gives you its cell ID, for `wait`."""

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
    "`await tools.tool_search({query, source?, limit?, offset?, detail?})` gives `{tools: [{name, "
    "description, declaration}]}`, best first; a `source` (a prefix) with no query is listed. "
    '`detail` is "full", "signature" or "name". '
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

_TOOLS, _NAMES = "Tools:\n```ts\n{}\n```", "Other tools: {}."
_FRAME = BREAK.join(
    ["", _TOOLS, "declare const tools: {\n};", IN_BRIEF, _NAMES, HOW_TO_USE_DECIMALS]
)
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
    """Whether any tool is not declared in full."""
    instructions: frozenset[str] = frozenset()
    """Those of the tools' sources that it holds. A search gives the others."""


def describe_exec(
    tools: Mapping[str, Tool],
    *,
    max_tokens: int,
    has_providers: bool,
    has_mcp_types: bool,
    wait_name: str | None,
    keeps_variables: bool = False,
) -> Description:
    """Within `max_tokens` whenever the fixed text is. Sources share the room for tools."""
    budget = max_tokens * BYTES_PER_TOKEN
    guide = in_mode(_guide(wait_name), keeps_variables=keeps_variables)
    opening = guide + (BREAK + MCP_TYPES if has_mcp_types else "")
    instructions = dict.fromkeys(filter(None, (tool._instructions for tool in tools.values())))
    told = _those_that_fit(instructions, (budget - size_of(opening)) // 3)
    untold = [_SEARCH_FOR_INSTRUCTIONS] if len(told) < len(instructions) else []
    opening = BREAK.join([opening, *told, *untold])
    how_to_find = HOW_TO_USE_OWN_SEARCH if SEARCH_TOOL in tools else HOW_TO_SEARCH
    # The user's own search is the way to the rest, so it is always shown.
    room, always = budget - size_of(opening), [SEARCH_TOOL] if SEARCH_TOOL in tools else []

    listed = {name: tool for name, tool in tools.items() if name in always or not tool.deferred}

    def compose(details: Mapping[str, Detail], max_groups: int = MAX_SOURCES) -> Description:
        names = sorted(details, key=lambda name: (name != SEARCH_TOOL, name))
        full, brief, named = (
            {name: tools[name] for name in names if details[name] is detail}
            for detail in (Detail.FULL, Detail.BRIEF, Detail.NAME)
        )
        code = declare_compactly(full, brief) if full or brief else ""
        sections = [opening, *[HOW_TO_USE_DECIMALS] * (f"format: {DECIMAL}" in code)]
        sections += [_TOOLS.format(code)] * bool(code) + [_NAMES.format(", ".join(named))] * bool(
            named
        )
        if left_out := tools.keys() - {*full, *brief, *named}:
            sections.append(f"{_more_tools(left_out, max_groups)} {how_to_find}")
        elif has_providers or brief or named:
            sections.append("More tools may exist. " * has_providers + how_to_find)
        declared = frozenset({*full, *brief})
        return Description(BREAK.join(sections), declared, len(full) < len(tools), frozenset(told))

    if could_all_fit(listed, room):
        whole = compose(dict.fromkeys(listed, Detail.FULL))
        if size_of(whole.text) <= budget:
            return whole
    # Naming every source comes first, so room is kept for the longest notice.
    room -= size_of(f"{_FRAME}{_more_tools(tools, MAX_SOURCES)} {how_to_find}")
    details, max_groups = shared_fairly(listed, always, room), MAX_SOURCES
    while size_of((description := compose(details, max_groups)).text) > budget and max_groups:
        max_groups = max_groups * 3 // 4
    return description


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
