import json

import anyio
import pytest
from support import TOOLS, add, echo, eventually

from codemode import CellLibrary, Limits, Provider, Runtime, Tool, ToolError, sync
from codemode.testing import replay
from codemode.testing.fuzzer import fuzz

NUMBER = {"type": "object", "properties": {"n": {"type": "number"}}, "required": ["n"]}
FILES = {
    "double": "return await tools.add({a: args.n, b: args.n})",
    "quadruple": "const n = await tools.double(args);\ntools.double({n})",
    "typed": "export default async function ({n}: {n: number}): Promise<number> { return -n }",
    "arrow": "async (args, tools) => tools.add({a: args.n, b: 1})",
    "broken": "const a = 1;\nconst b = ;",
    "buggy": "const a = {};\nreturn a.b.c",
    "outer": "\nawait tools.buggy(args)",
    "quits": "exit()",
    "positional": "function sum(a, b) { return a + b }",
    "forever": "return await tools.forever(args)",
    "late": "await new Promise((wake) => setTimeout(wake, 1)); text(typeof secret)",
    "pay": "const fee = await tools.double(args);\nreturn [fee, await tools.refund({fee})]",
}


def write(folder, name, body, schema=NUMBER):
    header = json.dumps({"description": f"The {name} tool.", "input_schema": schema})
    (folder / f"{name}.js").write_text(f"// @tool: {header}\n{body}\n")


def fill(folder):
    for name, body in FILES.items():
        write(folder, name, body)
    return folder


def refund_tool(done):
    return Tool("refund", "", {}, lambda args, ctx: done.append(args) or "refunded", approval=True)


def with_data():
    raise ToolError("no", data={"code": 7})


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    folder = fill(tmp_path_factory.mktemp("cells"))
    write(folder, "same", "args", {"properties": {"size": {"default": 5}}})
    write(folder, "passes_on", "await tools.with_data()", {})
    (folder / "headless.js").write_text("return 1")
    tools, limits = [*TOOLS, with_data], Limits(max_calls=300, max_concurrent_calls=2)
    with sync.Runtime(tools, providers=[CellLibrary(folder)], limits=limits) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("tools.quadruple({n: 2})", 8),
        ("tools.typed({n: 2})", -2),
        ("tools.arrow({n: 2})", 3),
        ("Promise.all([1, 2, 3, 4, 5].map((n) => tools.quadruple({n})))", [4, 8, 12, 16, 20]),
        ("tools.same({b: new Uint8Array(1), i: 2n ** 70n})", {"b": b"\0", "i": 2**70, "size": 5}),
        ("tools.passes_on().catch((e) => [e.tool, e.data])", ["passes_on", {"code": 7}]),
        ("(await tools.tool_search({query: 'quadruple'})).tools[0].name", "quadruple"),
    ],
)
def test_a_saved_cell_is_called_like_any_tool(runtime, source, value):
    result = runtime.run(source)
    assert (result.error, result.value) == (None, value)


def test_it_is_declared_validated_and_recorded(runtime):
    assert "double(args: { n: number; })" in runtime.description
    assert "n is missing" in runtime.run("tools.double({})").error.message
    calls = runtime.run("tools.double({n: 2})").calls
    assert [(c.name, c.status, c.output) for c in calls] == [("double", "ok", 4), ("add", "ok", 4)]


def test_one_that_nobody_awaits_lingers_and_sees_no_variable_of_its_caller(runtime):
    assert runtime.run("const secret = 1; tools.late({n: 1}); 'end'").output == "end\nundefined"


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("broken", "broken.js, line 3: const b = ;"),
        ("buggy", "'c' of undefined\n  buggy.js, line 3: return a.b.c"),
        ("outer", "buggy.js, line 3: return a.b.c\n  outer.js, line 3: await tools.buggy(args)"),
        ("quits", "write return"),
        ("positional", "is given one object"),
        ("headless", "headless.js declares no tool"),
    ],
)
def test_an_error_points_into_the_file_and_at_the_call(runtime, name, told):
    result = runtime.run(f"await tools.double({{n: 1}});\nawait tools.{name}({{n: 1}})")
    assert told in result.error.message and result.error.line == 2
    assert (result.calls[2].status, told in result.calls[2].output) == ("failed", True)


def test_its_calls_are_under_the_callers_limits_and_allow(runtime):
    result = runtime.run("tools.forever({n: 1})")
    assert "max_calls (300)" in result.error.message
    assert [call.status for call in result.calls] == ["cancelled"] * 300
    with runtime.session(allow=["double"]) as session:
        assert "no tool named 'add'" in session.exec("tools.double({n: 1})").error.message
        assert "no tool named 'headless'" in session.exec("tools.headless()").error.message


@pytest.mark.anyio
async def test_middleware_and_listeners_hear_of_each_call_once(tmp_path):
    seen, ended = [], []

    async def watch(call, ctx, next):
        seen.append(call.name)
        if call.name == "typed":
            raise ToolError("refused")
        return await next()

    def listen(event):
        if event.kind == "call_ended":
            ended.append((event.call.name, event.call.output))

    library = CellLibrary(fill(tmp_path))
    async with Runtime([add], providers=[library], middleware=[watch]) as runtime:
        session = runtime.session(on_event=listen)
        await session.exec("await tools.double({n: 1}); await tools.typed({n: 1})")
    assert seen == ["double", "add", "typed"]
    assert ended == [("add", 2), ("double", 2), ("typed", "refused")]


@pytest.mark.anyio
async def test_a_pause_inside_resumes_elsewhere_after_the_file_is_gone(tmp_path, sqlite_url):
    done, folder = [], tmp_path / "cells"
    folder.mkdir()

    def replica():
        library = CellLibrary(folder)
        return Runtime([add, refund_tool(done)], providers=[library], storage=sqlite_url)

    fill(folder)
    async with replica() as runtime:
        cell = "[await tools.double({n: 1}), await tools.pay({n: 2}), await tools.double({n: 3})]"
        paused = await runtime.session("s").exec(cell)
    assert [call.name for call in paused.calls if call.success] == ["double", "add"] * 2
    (folder / "pay.js").unlink()
    write(folder, "double", "'changed'")
    async with replica() as runtime:
        session = runtime.session("s")
        result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        journal = await session.journal(paused.cell_id)
    assert result.value == [2, [4, "refunded"], "changed"] and done == [{"fee": 4}]
    assert [call.name for call in result.calls] == ["pay", "refund", "double"]
    assert journal.count("a: args.n") == 1
    async with replica() as runtime:
        recalled = await runtime.session("s").exec("recall().calls.map((call) => call.result)")
    assert recalled.value == [2, 2, [4, "refunded"], 4, 4, "refunded", "changed"]
    (path := tmp_path / "cell.jsonl").write_text(journal)
    assert (await anyio.to_thread.run_sync(replay, path)).value == result.value


@pytest.mark.anyio
async def test_a_direct_call_runs_in_a_cell_of_its_own(tmp_path):
    done = []
    write(fill(tmp_path), "same", "args", {})
    async with Runtime([add, refund_tool(done)], providers=[CellLibrary(tmp_path)]) as runtime:
        session = runtime.session()
        data = {"__proto__": [b"\xff", -(2**70), "\u2028'"], "n": None}
        assert (await session.call("same", data)).output == data
        assert "n is missing" in (await session.call("double")).output
        failed = await session.call("outer", {"n": 1})
        assert failed.status == "failed" and "outer.js, line 3" in failed.output
        approval = (await session.call("pay", {"n": 1})).approval
        assert await session.pending() == [approval]
        result = await session.resume(approval.cell_id, approve=[approval.id])
    assert (result.value, done) == ([2, "refunded"], [{"fee": 2}])


@pytest.mark.anyio
async def test_the_folder_is_followed(tmp_path):
    write(tmp_path, "gone", "1", {})
    write(tmp_path, "edited", "1", {})
    async with Runtime(providers=[CellLibrary(tmp_path)]) as runtime:
        write(tmp_path, "edited", "22", {})
        (tmp_path / "gone.js").unlink()
        write(tmp_path, "added", "3", {})
        session = runtime.session()
        await eventually(lambda: list(session.tools()) == ["added", "edited", "tool_search"])
        assert (await session.exec("await tools.edited() + await tools.added()")).value == 25


HEADER = '{"description": "Café.", "input_schema": {"required": ["n"]}}'


@pytest.mark.parametrize(
    "data",
    [
        f"// @tool: {HEADER}\r\nargs.n\r\n".encode("utf-8-sig"),
        f"// @tool: {HEADER}\r\nargs.n".encode("utf-16"),
        f"#!/usr/bin/env node\n\n/* Ours. */\n  //@Tool {HEADER};\n// More.\nargs.n".encode(),
        f"// @tool:\n// {HEADER.replace(', ', f',{chr(10)}//  ')} // Ours.\nargs.n".encode(),
    ],
)
def test_a_file_is_read_as_people_save_it(tmp_path, data):
    (tmp_path / "one.JS").write_bytes(data)
    (tool,) = CellLibrary(tmp_path).available_tools()
    assert (tool.name, tool.description, tool.input_schema) == ("one", "Café.", {"required": ["n"]})


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("a.js", b"\n// @tool: {description: 1}\n1", "a.js, line 2: bad JSON"),
        ("a.js", b'// @tool: {"approval": true}\n1', "has no field 'approval'"),
        ("a.js", b'// @tool: {"description": 1}\n1', "description must be a string"),
        ("a.js", b'// @tool: {"version": 2, "new": 1}\n1', "has format 2"),
        ("a.js", b'// @tool: {"version": 1, "version": 1}\n1', "given twice"),
        ("a.js", b"// @tool: {} return 1\n2", "follows the JSON"),
        ("a.js", b"// @tool: {}\n// @tool: {}\n1", "line 2: a file has one @tool"),
        ("a.js", b"// @tool: {}\n", "no JavaScript follows"),
        ("a.js", b"// @tool: {}\n'\xe9'", "Save it as UTF-8"),
        ("a.js", b"// @tool: " + b"[" * 5000 + b"!\n1", "line 1"),
        ("a.js", b"1" * 300_000, "over 256 KiB"),
        ("a.ts", b"// @tool: {}\n1", "Rename it to a.js"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_disables_only_itself(tmp_path, name, data, told):
    (tmp_path / name).write_bytes(data)
    write(tmp_path, "good", "1")
    library = CellLibrary(tmp_path)
    assert [tool.name for tool in library.available_tools()] == ["good"]
    assert told in library.skipped[name] and len(library.skipped) == 1


def saving(name="double", source="args.n * 2", **more):
    fields = {"name": name, "description": "A\u2028b.", "input_schema": NUMBER, "source": source}
    return f"await tools.save_tool({json.dumps(fields | more)})"


@pytest.mark.anyio
async def test_the_model_saves_a_tool_after_approval(tmp_path):
    folder = tmp_path / "new" / "cells"
    async with Runtime(providers=[CellLibrary(folder, can_save=True)]) as runtime:
        session = runtime.session()
        paused = await session.exec(saving())
        await session.resume(paused.cell_id, deny={paused.approvals[0].id: "no"})
        assert not folder.exists()
        paused = await session.exec(f"[{saving()}, await tools.double({{n: 4}})]")
        result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        assert result.value == [{"name": "double", "replaced": False}, 8]
        refused = await session.exec(saving(source="1;\nconst b = ;"))
        assert "(line 2 of source)" in refused.error.message
    assert [file.name for file in folder.iterdir()] == ["double.js"]
    (tool,) = CellLibrary(folder).available_tools()
    assert (tool.description, tool.input_schema) == ("A\u2028b.", NUMBER)


def test_saving_replaces_only_the_librarys_own_tool(tmp_path):
    class Other(Provider):
        def available_tools(self):
            return [Tool(name, "", {}, lambda args, ctx: "theirs") for name in ("get-it", "later")]

    (folder := tmp_path / "cells").mkdir()
    write(folder, "double", "0")
    write(folder, "hidden", "0")
    write(tmp_path, "outside", "0")
    (folder / "link.js").symlink_to(tmp_path / "outside.js")
    (folder / "index.js").write_text("console.log('not a tool')")
    before = {file: file.read_text() for file in tmp_path.rglob("*.js")}
    library = CellLibrary(folder, can_save=True, approval=False)
    with sync.Runtime([add, echo], providers=[library]) as runtime:
        allow = lambda name: name not in ("echo", "hidden")  # noqa: E731
        session = runtime.session(providers=[Other()], allow=allow)
        taken = "add echo later get_it save_tool tool_search exec hidden Double link index"
        for name in taken.split():
            assert "is taken" in session.exec(saving(name)).error.message, name
        for name in "../up", "/up", "a.b", "", "github__merge", "a\n":
            assert "is no name" in session.exec(saving(name)).error.message, name
        assert "is invalid" in session.exec(saving(input_schema={"type": "objekt"})).text
        assert {file: file.read_text() for file in tmp_path.rglob("*.js")} == before

        assert session.exec(saving(source="```js\nargs.n * 3\n```")).value["replaced"]
        assert session.exec("tools.double({n: 2})").value == 6
        assert runtime.run(saving("later")).success  # Here, no other source has that name.
        assert session.exec("tools.later({n: 2})").value == "theirs"


def test_the_fuzzer_finds_a_bug_and_calls_nothing_risky(tmp_path):
    done = []
    for name in "double", "buggy", "pay":
        write(tmp_path, name, FILES[name])
    write(tmp_path, "refuses", "throw new Error('not today')")
    report = fuzz([add, refund_tool(done), CellLibrary(tmp_path)], examples=3, seed=0)
    (finding,) = report.findings
    assert (finding.tool, finding.kind) == ("buggy", "panic") and "line 3" in finding.message
    reasons = report.skipped
    assert reasons.keys() == {"refund", "pay", "refuses"} and "It calls refund" in reasons["pay"]
    assert done == []


def test_the_command_line_takes_a_folder(command, tmp_path):
    write(tmp_path, "negate", "-args.n")
    (tmp_path / "bad.js").write_text("1")
    assert "-2" in command("run", "--cells", ".", "-", stdin="tools.negate({n: 2})").stdout
    doctor = command("doctor", "--cells", ".")
    assert doctor.returncode == 1 and "bad.js: unusable" in doctor.stdout
    assert "--cells: nowhere is not a folder" in command("types", "--cells", "nowhere").stderr


@pytest.mark.anyio
async def test_a_paused_one_that_is_ended_tells_what_had_finished(tmp_path):
    library = CellLibrary(fill(tmp_path))
    async with Runtime([add, refund_tool([])], providers=[library]) as runtime:
        session = runtime.session()
        paused = await session.exec("tools.pay({n: 1})")
        text = (await session.wait(paused.cell_id, terminate=True)).text
    assert '1. pay({"n":1}) cancelled' in text and '2. double({"n":1}) ok: 2' in text
