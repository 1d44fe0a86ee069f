"""The fixed words of exec's description."""

_CELLS = """\
Run a cell: JavaScript that calls your tools. Only what it prints or returns comes back to you, \
so do many calls in one cell, and filter the results there.

Send plain source; TypeScript is accepted. Top-level `await` and `return` work, \
and a final expression is printed. \
Each cell starts afresh, with no network, file system, modules or `process`.

Globals:
- `await tools.name(args)`: a failed call rejects with a `ToolError` (`message`, `tool`, `data`). \
Integers past 2^53 are `BigInt`; bytes are `Uint8Array`.
- `ALL_TOOLS`: `{name, description}` of every tool.
- `text(v)`, `console.log(...)`: print a line; what is not a string prints as JSON.
- `image(v, detail?)`, `audio(v)`, `generatedImage(v)`: output a `data:` URL, \
`{image_url}`, `{audio_url}` or an MCP block.
- `store(key, v)`, `load(key)`: keep a value for later cells.
- `notify(v)`: send the host a message at once.
- `exit()`: end the cell now, successfully.
- `setTimeout`, `clearTimeout`: a timer that nothing awaits does not keep the cell alive.
- As in Node: `URL`, `URLSearchParams`, `Buffer`, `TextEncoder`, `TextDecoder`, \
`structuredClone`, `crypto.randomUUID`, `Intl`."""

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
    "`await tools.tool_search({query, limit?})` gives `{tools: [{name, description, "
    "declaration}]}`, best first. Print the declarations; any tool can be called at once."
)
HOW_TO_USE_OWN_SEARCH = "Find them with `tools.tool_search`, or in `ALL_TOOLS`."


def guide(wait_name: str | None) -> str:
    """With no name for `wait`, cells never yield."""
    yielding = (
        _WITH_YIELDING.replace("`wait`", f"`{wait_name}`") if wait_name else _WITHOUT_YIELDING
    )
    return f"{_CELLS}\n{yielding}\n\n{_EXAMPLE}"
