"""cell.d.ts says what a real cell has, no more and no less."""

import json
import re
from importlib.resources import files
from pathlib import Path

from support import TOOLS

from codemode import Tool, sync

DECLARED = files("codemode._core.schema.typescript").joinpath("cell.d.ts").read_text("utf-8")
OBJECTS = ["console", "crypto", "performance", "URL", "Buffer", "Buffer.alloc(1)"]
OBJECTS += ['new URL("a:b")', "new URLSearchParams()", "new TextEncoder()", "new TextDecoder()"]
OBJECTS += ["CSV", "YAML", "XML", "HTML"]
MEMBERS = """
const members = (object) => {
  const names = [];
  for (let o = object; o && o !== Object.prototype; o = Object.getPrototypeOf(o)) {
    names.push(...Object.getOwnPropertyNames(o));
    if (typeof o === "function") break;
  }
  const isPlumbing = (name) => /^(constructor|prototype|name|length|subtle|0)$/.test(name);
  const isRefused = (name) => /is not available/.test(object[name]);
  return [[...names, "valueOf"], names.filter((name) => !isPlumbing(name) && !isRefused(name))];
};
"""


def complaints(tsc, cell, tools=TOOLS):
    with sync.Runtime(tools) as runtime:
        texts = {"cell.d.ts": DECLARED, "tools.d.ts": runtime.declarations()}
    return tsc.check({**texts, "use.ts": cell + "\nexport {};"}, "--lib", "esnext")


def test_the_copy_for_editors_is_the_same():
    assert (Path(__file__).parents[3] / "typings" / "cell.d.ts").read_text("utf-8") == DECLARED


def test_every_declared_global_exists(run):
    declared = set(re.findall(r"^declare (?:const|function|class) (\w+)", DECLARED, re.MULTILINE))
    assert "text" in declared
    assert declared - set(run("Object.getOwnPropertyNames(globalThis)").value) == set()


def test_every_global_is_declared(run, tsc):
    names = run("Object.getOwnPropertyNames(globalThis)").value
    found = complaints(tsc, "\n".join(f"void {name};" for name in ["fetch", *names]))
    assert found.keys() == {("use.ts", 1)}, found


def test_members_are_declared_exactly(run, tsc):
    lines = []
    for source in OBJECTS:
        present, working = run(f"{MEMBERS} members({source})").value
        declared = "Extract<keyof typeof it, string>"
        lines.append(f"{{ const it = {source}; {json.dumps(working)} satisfies {declared}[];")
        lines.append(f"const _: {' | '.join(map(json.dumps, present))} = null! as {declared}; }}")
    assert complaints(tsc, "\n".join(lines)) == {}


def test_an_ordinary_cell_compiles_and_runs(run, tsc):
    cell = """
        await new Promise((resolve) => setTimeout(resolve, 1));
        await new Promise<void>((resolve) => setImmediate(resolve));
        const url = new URL("https://a.org/?n=1000");
        const bytes: Uint8Array = Buffer.from(url.searchParams.get("n") ?? "");
        const sum = await tools.add({ a: Number(new TextDecoder().decode(bytes)), b: 1 });
        text(new Intl.NumberFormat("en-US").format(sum));
    """
    assert complaints(tsc, cell) == {}
    assert run(cell).output == "1,001"


def test_a_tool_s_types_do_not_take_our_names(tsc):
    names = set(re.findall(r"^(?:declare class|interface|type) (\w+)", DECLARED, re.MULTILINE))
    schema = {
        "type": "object",
        "properties": {f"{n}{i}": {"$ref": f"#/$defs/{n}"} for n in names for i in range(2)},
        "$defs": {n: {"properties": {"next": {"$ref": f"#/$defs/{n}"}, n: {}}} for n in names},
    }
    assert complaints(tsc, "", [Tool("take", "", schema, lambda args, ctx: None)]) == {}
