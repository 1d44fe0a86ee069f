"""The short description of `exec`, for clients that cut a long one."""

from collections.abc import Sequence

from codemode import Limits
from codemode._core.catalog.catalog import Layout
from codemode._core.catalog.description import HOW_TO_SEARCH, in_mode
from codemode._core.catalog.names import alias_of
from codemode._core.formats.neutral import Spec
from codemode._core.formats.offer import cell_specs

EXEC, WAIT = "exec", "wait"

_MAX_CHARACTERS = 2048  # Some clients cut a longer description.

_GUIDE = f"""\
Run a cell: JavaScript that calls your tools. Only what it prints or returns comes back, \
so do many calls in one cell, and filter there. Top-level `await` and `return` work. \
Each cell starts afresh, with no network, files or modules.

Search before you call a tool: {HOW_TO_SEARCH}
```js
for (const t of (await tools.tool_search({{query: "read file"}})).tools) text(t.declaration);
```
- `await tools.name(args)`: a failed call rejects with a `ToolError`.
- `ALL_TOOLS`: `{{name, description, declaration}}` of every tool.
- `text(v)`: print a line. `image(block)`, `audio(block)`: output media.
- `store(key, v)`, `load(key)`: keep a value for later cells.
- `recall(n = 1)`: the nth last cell's `{{value, output, calls}}`, uncut, even if it failed.
- `Decimal` (decimal.js): use it for money.
- `CSV.parse`/`stringify`, `YAML.parse`, `XML.parse`, `HTML.text`/`tables`, \
`HTML.select(html, css)`."""
_YIELDING = "\nA long cell gives its cell ID, for `wait`."
_SERVERS = "\n\nServers, whose tools are named `<server>__<tool>`: "
_TOOLS = "\n\nTools: "


def listed_specs(
    servers: Sequence[str], tools: Sequence[str], limits: Limits, *, keep_variables: bool = False
) -> list[Spec]:
    """From names alone, so that a slow server never holds up the list of tools."""
    layout = Layout(exec_name=EXEC, wait_name=WAIT).within(limits)
    text = in_mode(_GUIDE, keeps_variables=keep_variables)
    text += _YIELDING if layout.can_yield else ""
    kept_for_tools = min(len(_listing(_TOOLS, tools, _MAX_CHARACTERS)), 200)
    text += _listing(_SERVERS, servers, _MAX_CHARACTERS - len(text) - kept_for_tools)
    text += _listing(_TOOLS, tools, _MAX_CHARACTERS - len(text))
    return cell_specs(layout, text)


def _listing(heading: str, names: Sequence[str], room: int) -> str:
    """As many names as fit in `room` characters, and a count of the rest."""
    if not names:
        return ""
    names = sorted(map(alias_of, names))
    if len(whole := f"{heading}{', '.join(names)}.") <= room:
        return whole
    rest = "and {} more, which search finds."
    room -= len(rest.format(len(names)))
    text, left_out = heading, 0
    for name in names:
        if len(longer := f"{text}{name}, ") <= room:
            text = longer
        else:
            left_out += 1
    return text + rest.format(left_out)
