"""What the model should write in place of what failed."""

import difflib
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from codemode._core.catalog.catalog import Catalog
from codemode._core.catalog.missing import unknown_tool
from codemode._core.results import CellError
from codemode._core.schema.typescript.declare import declares_result
from codemode._core.tools.call import ToolCall
from codemode._core.tools.values import encode, is_small, well_formed

_USE_TOOLS = "Use one of the `tools` in its place (`ALL_TOOLS` lists them)."
_PARSERS = "To parse text, there are CSV.parse, YAML.parse, XML.parse and HTML.select."
_NO_MODULES = f"A cell cannot require or import modules. {_USE_TOOLS} {_PARSERS}"
_NO_LIBRARIES = "A cell cannot require or import libraries."
_INSTEAD = {
    name: advice.format(name=name)
    for names, advice in {
        "fetch XMLHttpRequest WebSocket Request Headers axios http https": (
            f"A cell has no network, and so no {{name}}. {_USE_TOOLS}"
        ),
        "require module exports util": _NO_MODULES,
        "_ lodash underscore R groupBy sortBy uniq sumBy": (
            f"{_NO_LIBRARIES} Use Object.groupBy(list, f), list.toSorted(f), new Set(list), reduce."
        ),
        "Temporal moment dayjs luxon DateTime dateFns datetime": (
            "A cell has no {name}. Use Date, and Intl.DateTimeFormat for time zones."
        ),
        "DOMParser JSDOM cheerio $ jQuery BeautifulSoup htmlparser2 parseHTML": (
            "A cell has no {name}. HTML.select(html, css) gives each match's `text` and "
            "`attributes`, HTML.text(html) a page's text, and XML.parse(text) plain objects."
        ),
        "XMLParser XMLSerializer xml2js parseXML parseXml ElementTree": (
            "A cell has no {name}. XML.parse(text) gives plain objects."
        ),
        "Papa papa Papaparse csvParse parseCSV parseCsv d3 csv": (
            "A cell has no {name}. CSV.parse(text) gives an object of strings for each row, "
            "and CSV.stringify(rows) writes them."
        ),
        "jsyaml jsYaml parseYAML parseYaml yaml": (
            "A cell has no {name}. Use YAML.parse(text) and YAML.stringify(value)."
        ),
        "Big BigNumber Dinero currency": "A cell has no {name}. Decimal does exact arithmetic.",
        "XLSX mathjs zod pd np pandas numpy": (
            f"{_NO_LIBRARIES} Write what you need of {{name}} in plain JavaScript, or use a tool."
        ),
        "fs path os child_process __dirname __filename Deno Bun open": (
            f"A cell has no files or programs, and so no {{name}}. {_USE_TOOLS}"
        ),
        "process": (
            "A cell has no process or environment. Print with text(), stop with exit(), "
            "and use `tools` for the rest."
        ),
        "window document navigator location alert": f"A cell is no web page. {_USE_TOOLS}",
        "localStorage sessionStorage": "Keep values with store(key, value) and load(key).",
        "Blob File FormData": "Pass bytes to tools as a Uint8Array, and text as a string.",
        "global self": "Use globalThis.",
        "sleep delay wait": "To pause, write: await new Promise((r) => setTimeout(r, ms))",
        "AbortController AbortSignal": "To give up on a call, Promise.race it against a timer.",
        "print len range str int sorted enumerate json asyncio True False None": (
            "That is Python, and cells are JavaScript: text(v), v.length, true, false, null."
        ),
    }.items()
    for name in names.split()
}
_ALSO_VARIABLES = {"csv", "yaml", "xml", "html", "json", "path", "range", "location", "document"}
_PARSED = {
    "XML.parse": (
        re.compile(r"\.(?:map|filter|forEach|find|flatMap|reduce)\b.* not a function|not iterable"),
        'XML.parse gives an array only for an element that repeats, or is in {arrays: ["item"]}.',
    ),
    "HTML.select": (
        re.compile(
            r"\.(?:getAttribute|attr|textContent|inner(?:Text|HTML)|querySelector(?:All)?)\b"
        ),
        "A match is {text, attributes, html}. To search inside it: HTML.select(match, css)",
    ),
}
"""For each parser: what shows, in an error or its line, that its result was misread, and advice."""
_NOT_CARRIED_OVER = "If it is from an earlier cell, pass it on with store() and load()."
_NOT_KEPT = "Of earlier cells, only top-level variables last: Object.keys(globalThis) lists them."

_ESCAPE_IT = r"If this ${...} is text for a file or a shell, escape it with a backslash: \${...}."

_NOT_DEFINED = re.compile(r"ReferenceError: (\S{1,300}) is not defined\Z")
_NOT_INITIALIZED = re.compile(r"ReferenceError: (\S{1,300}) is not initialized\Z")
_NAME_CHAIN = re.compile(r"[\w$]+(?:\??\.[\w$]+)*")
_CALL_TOKEN = re.compile(r"""(["'])(?:\\.|(?!\1).)*\1|function\b|=>|\)|[\w$.?]*\s*\(|[\w$.?]+""")
_SOUND = re.compile(r"(?:if|for|while|await|return|async|text|console\.log|JSON\.stringify)\Z")
_UNAWAITED = re.compile(r"\b([\w$]{1,64})\s{0,8}=\s{0,8}(tools\.[\w$]{1,256})\s{0,8}\(")
_ITERATED_CALL = re.compile(r"(?:\bof |\.\.\.|\] ?= ?|(?:Map|Set)\()(tools\.[\w$]{1,256})\(")
_AWAITED = re.compile(r"await\s+([\w$]+)")
_DECLARED = re.compile(r"\b(?:const|let|var|function|class)\s{1,8}([\w$]{1,64})")
_OUR_GLOBALS = {
    *("tools", "ALL_TOOLS", "text", "console", "store", "as_settled", "stream_settled"),
    *("yield_control", "JSON", "Math", "Object", "Array", "Promise", "undefined"),
    *("CSV", "YAML", "XML", "HTML", "recall"),
}
_CALLED_GLOBAL = re.compile(
    r"(?<![\w$.])(text|image|audio|store|load|recall|notify|exit|URL"
    r"|(?:tools|console|CSV|YAML|XML|HTML)(?=\.))(?:\.[\w$]+)?\("
)
_PYTHON_VALUE = re.compile(r"b?'|None|True|False|[\w.]{0,64}\(")
_MAX_SCANNED = 100_000
_MAX_NAMES_COMPARED = 200
_SHORT_TEXT = 30  # Such as "ok", of which a shape would say nothing.
_NEARBY = 300  # How much of a long line is read, on each side of the error.
_SHAPES_SHOWN = 3
_MAX_SHAPE_DEPTH = 4
_MAX_SHAPE_KEYS = 16
_MAX_SHAPE_LENGTH = 600
_ITEMS_SAMPLED = 4
_PRIMITIVES = {bool: "boolean", int: "number", float: "number", str: "string", bytes: "Uint8Array"}


def sharpened(error: CellError, source: str) -> CellError:
    """Name the callee that the engine's message leaves out, as Node does."""
    if error.message != "TypeError: not a function":
        return error
    suspects = [name for name in _callees(*_surroundings(error, source)) if not _SOUND.match(name)]
    if not suspects:
        return error
    return replace(error, message=f"TypeError: {' or '.join(suspects[:3])} is not a function")


def _callees(line: str, at: int) -> list[str]:
    """The engine points at the callee or into its arguments, so the calls around count too."""
    enclosing: list[str] = []
    for token in _CALL_TOKEN.finditer(line):
        if token.start() > at:
            break
        if token[0] == ")":
            enclosing = enclosing[:-1]
        elif token[0].endswith("("):
            enclosing.append(token[0][:-1].strip())
        elif token[0] in ("=>", "function"):
            enclosing = [""] * len(enclosing)  # Those were running, to reach this callback.
    return [name for name in reversed(enclosing) if name]


def advise(
    error: CellError,
    source: str,
    calls: Sequence[ToolCall],
    catalog: Catalog,
    missed_tools: Sequence[str],
    variables: Collection[str] | None,
) -> Iterator[str]:
    """`missed_tools` are the names that the cell looked up in `tools` and did not find.

    `variables` are those that earlier cells left it, or `None` if its session keeps none.
    """
    if error.kind != "script":
        return
    yield from _of_kept_variables(error, source, variables or ())
    if undefined := _NOT_DEFINED.match(error.message):
        name = undefined[1]
        if meant := _tool_meant(name, _surroundings(error, source)[0], catalog):
            yield f"Tools are methods of `tools`: write await tools.{meant}(...)."
        else:
            yield _instead_of(name, error, source, variables)
    elif error.message.startswith("ReferenceError: could not load module"):
        yield _NO_MODULES
    elif error.message.startswith(("TypeError", "SyntaxError")):  # The second from JSON.parse.
        line = _surroundings(error, source)[0]
        yield from _misnamed_tool(line, catalog, missed_tools)
        yield from _hidden_by_cell(error, line, source)
        yield from _missing_await(line, source)
        for parser, (sign, advice) in _PARSED.items():
            if parser in source and sign.search(f"{error.message[:_NEARBY]}\n{line}"):
                yield advice
        if "AsyncGenerator" in error.message or "not iterable" in error.message:
            yield from _wrong_iteration(line or source[-_NEARBY:])
        yield from _real_shapes(calls)


def _of_kept_variables(error: CellError, source: str, variables: Collection[str]) -> Iterator[str]:
    if (early := _NOT_INITIALIZED.match(error.message)) and (name := early[1]) in variables:
        yield (
            f"This cell declares `{name}` again, which hides the earlier one throughout. "
            "Give the new one another name."
        )
    elif error.message.startswith("TypeError"):
        for name in _CALLED_GLOBAL.findall(_surroundings(error, source)[0]):
            if name in variables:
                yield f"A kept variable hides the global `{name}`. To get it back: delete {name}"
                return


def _hidden_by_cell(error: CellError, line: str, source: str) -> Iterator[str]:
    """As by `const text = await tools.read(); text(text.length)`."""
    for call in _CALLED_GLOBAL.finditer(line):
        name, callee = call[1], call[0][:-1]
        failed = "" if _SOUND.match(callee) else f"{callee} is "  # As `sharpened` words it.
        declares = rf"\b(?:const|let|var) (?:[{{\[][\w$, ]{{0,200}})?\b{name}\b|\b{name}\)? ?=>"
        if error.message == f"TypeError: {failed}not a function" and re.search(declares, source):
            yield f"This cell's own `{name}` hides the global. Rename it, or use globalThis.{name}."
            return


def _instead_of(name: str, error: CellError, source: str, variables: Collection[str] | None) -> str:
    """Why a name is not defined, by the likeliest cause that the source bears out."""
    line, at = _surroundings(error, source)
    in_template = line.rfind("${", 0, at) > line.rfind("}", 0, at)
    if in_template and "*** Begin Patch" in source:
        return _ESCAPE_IT
    declared = set(_DECLARED.findall(source, 0, _MAX_SCANNED))
    if name in declared:
        return f"`{name}` is declared in another block or function. Declare it outside of that."
    earlier = _NOT_CARRIED_OVER if variables is None else _NOT_KEPT
    undeclared = f"This cell does not declare `{name}`, and it is no global. {earlier}"
    if name in _ALSO_VARIABLES and re.search(rf"[(,{{]\s*{name}\s*[,)}}]", line):
        return undeclared  # It is passed on, as a library seldom is.
    if name in _INSTEAD:
        return _INSTEAD[name]
    if guess := _near_miss(name, declared | _OUR_GLOBALS | set(variables or ())):
        return f"Did you mean `{guess}`?" + (f" {earlier}" if guess in declared else "")
    if in_template and name.isupper():
        return f"{_ESCAPE_IT} {earlier}"
    if name[0].isupper() and not name.isupper():
        return f"A cell has no {name}: it has standard JavaScript, and no libraries. {_USE_TOOLS}"
    return undeclared


def _near_miss(name: str, names: set[str]) -> str | None:
    by_case = {each.lower(): each for each in sorted(names)[:_MAX_NAMES_COMPARED]}
    close = difflib.get_close_matches(name.lower()[:64], by_case, n=1, cutoff=0.8)
    return by_case[close[0]] if close and by_case[close[0]] != name else None


def _surroundings(error: CellError, source: str) -> tuple[str, int]:
    """The text around the error on its line, and the error's offset in that text."""
    lines = source.split("\n")
    if not error.line or error.line > len(lines):
        return "", 0
    at = (error.column or 1) - 1
    start = max(0, at - _NEARBY)
    return lines[error.line - 1][start : at + _NEARBY], at - start


def _tool_meant(name: str, line: str, catalog: Catalog) -> str | None:
    """By `search(...)`, `functions.search(...)`, or `github.search(...)` for `github__search`."""
    guesses = [name]
    call = re.search(rf"(?<![\w$.]){re.escape(name)}\.([\w$]+)\s*\(", line)
    if call and name not in _INSTEAD:
        guesses += f"{name}__{call[1]}", call[1]
    return next(filter(catalog.find, guesses), None)


def _misnamed_tool(line: str, catalog: Catalog, missed: Sequence[str]) -> Iterator[str]:
    # A chain, since `tools.github.search` may be meant for `tools.github__search`.
    chains = [chain.removeprefix("tools.") for chain in _NAME_CHAIN.findall(line)]
    suspects = [chain for chain in chains if chain.partition(".")[0] in missed]
    if "tools[" in line:
        suspects += missed[-1:]
    if suspects:
        yield unknown_tool(suspects[0], catalog)


def _missing_await(line: str, source: str) -> Iterator[str]:
    used = {name for chain in _NAME_CHAIN.findall(line) for name in chain.split(".")[:1]}
    used -= set(_AWAITED.findall(source))
    for variable, call in _UNAWAITED.findall(source):
        if variable in used:
            yield f"`{variable}` is a promise: write {variable} = await {call}(...)."
            return
    if re.search(r"tools\.[\w$]+\([^()]*\)\s*(?:\[|\.(?!then\b|catch\b|finally\b))", line):
        yield "Await a call before reading its result: (await tools.name(args)).field"


def _wrong_iteration(line: str) -> Iterator[str]:
    if "as_settled(" in line:
        yield "Loop over it: for await (const each of as_settled(inputs)) { ... }"
    elif call := _ITERATED_CALL.search(line):
        yield f"A call gives a promise: write await {call[1]}(...)."


def _real_shapes(calls: Sequence[ToolCall]) -> Iterator[str]:
    """Of the latest calls. A tool's results may differ from page to page, so two of each."""
    shapes: dict[str, None] = {}
    seen: dict[str, int] = {}
    for call in reversed(calls):
        if call.success and not call.cut and seen.get(call.name, 0) < 2:
            seen[call.name] = seen.get(call.name, 0) + 1
            shapes[f"{call.name} returned: {_shape_of(call.output)}"] = None
            if len(shapes) == _SHAPES_SHOWN:
                break
    yield from shapes


def unseen_shapes(
    calls: Sequence[ToolCall], printed: str, catalog: Catalog, told: set[str]
) -> Iterator[str]:
    """Describe each undeclared result that the model has not seen, once for each tool."""
    for call in {
        call.name: call for call in reversed(calls) if call.output and call.success
    }.values():
        is_plain = not isinstance(output := call.output, list | dict | str)
        if (
            call.name in told
            or call.cut
            or is_plain
            or (isinstance(output, str) and len(output) < _SHORT_TEXT)
        ):
            continue
        told.add(call.name)
        is_seen = (
            is_small(output)
            and (output if isinstance(output, str) else encode(output)[1].decode()) in printed
        )
        if not is_seen and (tool := catalog.find(call.name)) and not declares_result(tool):
            yield well_formed(f"{catalog.cell_name(tool)} returned: {_shape_of(output)}")


def _shape_of(plain: Any) -> str:
    """The TypeScript type of a value, as deep as fits, so that the top level is always whole."""
    shape = _shape(plain, 1)
    for depth in range(2, _MAX_SHAPE_DEPTH + 1):
        if len(deeper := _shape(plain, depth)) > _MAX_SHAPE_LENGTH:
            break
        shape = deeper
    if isinstance(plain, str) and plain[:100].lstrip().startswith(("{", "[")):
        return f"string{_what_text(plain)}"
    return shape


def _what_text(text: str) -> str:
    """Of a text that starts with a bracket. Only the start of a long one is read."""
    start = text[:_MAX_SCANNED]
    try:
        json.loads(start)
    except json.JSONDecodeError as error:
        is_cut = len(text) > len(start) and (
            error.pos > len(start) - _NEARBY or error.msg.startswith("Unterminated")
        )
        if error.msg == "Extra data" and start[error.pos - 1 : error.pos + 1] in ("\n{", "\n["):
            return " (it looks like JSON Lines: split it into lines, and JSON.parse each)"
        if not is_cut:
            is_python = _PYTHON_VALUE.match(start, error.pos)
            return " (Python's repr of a value, which is not JSON)" if is_python else " (not JSON)"
    except (ValueError, RecursionError):
        return ""
    return " (it looks like JSON: use JSON.parse)"


def _shape(plain: Any, depth: int) -> str:
    if isinstance(plain, list):
        if plain and not depth:
            return "[…]"
        items = plain[:_ITEMS_SAMPLED]
        kinds = list(dict.fromkeys(_shape(item, depth - isinstance(item, list)) for item in items))
        if len(kinds) > 1:
            return f"({' | '.join(kinds)})[]"
        return f"{kinds[0]}[]" if kinds else "[]"
    if isinstance(plain, dict):
        if not plain or not depth:
            return "{…}" if plain else "{}"
        fields = [
            f"{_key(key)}: {_shape(item, depth - 1)}"
            for key, item in itertools.islice(plain.items(), _MAX_SHAPE_KEYS)
        ]
        if len(plain) > _MAX_SHAPE_KEYS:
            fields.append(f"…{len(plain) - _MAX_SHAPE_KEYS} more keys")
        return f"{{ {'; '.join(fields)} }}"
    if type(plain) is int and abs(plain) >= 2**53:
        return "bigint"
    return _PRIMITIVES.get(type(plain), "null")


def _key(key: str) -> str:
    return (
        key if key.isidentifier() and len(key) <= 40 else json.dumps(key[:40], ensure_ascii=False)
    )
