import sqlite3
import subprocess
from contextlib import closing

import anyio
import httpx2
import pytest
import warm
from mcp_servers import SDK_SERVER, http_server, installed, rough, scripted
from support import eventually

from codemode import Runtime
from codemode.mcp import HttpServer, MCPProvider, StdioServer

pytestmark = [
    pytest.mark.anyio,
    # The SDK stops reading a stream without closing its HTTP client's generators; trio notices.
    pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning"),
]
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])
LEGACY = {"x-legacy": "1"}


@pytest.fixture(scope="module")
def origin():
    with http_server() as (origin, _):
        yield origin


async def value(runtime, source):
    result = await runtime.run(source)
    assert result.success, result.text
    return result.value


def text(words):
    return {"type": "text", "text": words}


@asyncio_only
async def test_one_cell_joins_real_servers(tmp_path, origin):
    (tmp_path / "prices.json").write_text('{"a": 2, "b": 40}')
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    servers = {
        "all": installed("mcp-server-everything", include=["get-sum", "get-tiny-image"]),
        "files": installed("mcp-server-filesystem", str(tmp_path)),
        "git": installed("mcp-server-git"),
        "web": HttpServer(url=f"{origin}/mcp"),
    }
    async with Runtime(providers=[MCPProvider(servers)]) as runtime:
        result = await runtime.run(f"""
            const repo_path = {str(tmp_path)!r};
            const [name] = (await tools.git__git_status({{repo_path}})).match(/\\w+\\.json/);
            const file = await tools.files__read_text_file({{path: repo_path + "/" + name}});
            image((await tools.all__get_tiny_image()).find(block => block.type === "image"));
            return tools.web__echo({{sum: await tools.all__get_sum(JSON.parse(file.content))}});
        """)
    assert result.value == {"sum": "The sum of 2 and 40 is 42."}, result.text
    assert [block.type for block in result.content].count("image") == 1


@pytest.mark.parametrize("kind", ["stdio", "stateless", "handshake"])
async def test_pages_changes_size_progress_and_cancellation(kind, origin, anyio_backend):
    server = HttpServer(url=f"{origin}/mcp", headers=LEGACY if kind == "handshake" else {})
    if kind == "stdio":
        server = StdioServer(command=warm.PYTHON, args=[SDK_SERVER])
    reports, new = [], f"{kind}_{anyio_backend}"
    provider = MCPProvider({"s": server}, on_progress=reports.append)
    async with Runtime(providers=[provider]) as runtime:
        description, tools = runtime.description, provider.available_tools()
        assert "s__whoami(" in description  # On the third page.

        assert await value(runtime, "(await tools.s__big({size: 3e6}))[0].length") == 3_000_000
        await eventually(lambda: reports)
        [report] = reports
        assert (report.tool, report.progress, report.total) == ("s__big", 1, 2)
        assert provider.available_tools() is tools

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(runtime.run, f"await tools.s__hang({{id: {new!r}}})")
            await eventually(lambda: len(reports) == 2)
            assert new in await value(runtime, "tools.s__hanging()")
            tasks.cancel_scope.cancel()
        with anyio.fail_after(20):
            while new in await value(runtime, "tools.s__hanging()"):
                pass

        await value(runtime, f"tools.s__grow({{name: {new!r}}})")
        await eventually(lambda: len(provider.available_tools()) > len(tools))
        assert await value(runtime, f"tools.s__{new}({{a: 1}})") == {"a": 1}
        assert runtime.description == description


async def test_a_session_has_its_own_headers(origin):
    users = [("ada", {}, "2026-07-28"), ("bob", LEGACY, "2025-11-25")]
    async with Runtime() as runtime:
        for user, headers, version in users:
            server = HttpServer(url=f"{origin}/mcp", headers={"x-user": user, **headers})
            async with runtime.session(providers=[MCPProvider({"s": server})]) as session:
                assert (await session.exec("tools.s__whoami()")).value == [user, version]


async def test_a_forgotten_session_is_replaced(origin):
    provider = MCPProvider({"s": HttpServer(url=f"{origin}/mcp", headers=LEGACY)})
    async with Runtime(providers=[provider]) as runtime, httpx2.AsyncClient() as http:
        await http.post(f"{origin}/forget")
        assert await value(runtime, "tools.s__echo({a: 1})") == {"a": 1}


async def test_a_refusal_gives_its_status_and_no_secret(origin, caplog):
    caplog.set_level("DEBUG")
    provider = MCPProvider({"s": HttpServer(url=f"{origin}/private?api_key=swordfish-1")})
    async with Runtime(providers=[provider]):
        assert "HTTP 401 Unauthorized" in provider.status()["s"].error
    assert "api_key=[redacted]" in caplog.text
    assert "swordfish" not in caplog.text


async def test_bytes_go_out_as_base64(origin):
    provider = MCPProvider({"s": HttpServer(url=f"{origin}/mcp")})
    async with Runtime(providers=[provider]) as runtime:
        echoed = await value(runtime, "tools.s__echo({a: [new Uint8Array([255, 0])], b: null})")
    assert echoed == {"a": ["/wA="], "b": None}


async def test_results_are_data(tmp_path):
    cases = [
        ({"content": [text("no")], "structuredContent": {"a": None}}, {"a": None}),
        ({"content": [text("no")], "structuredContent": {}}, {}),
        ({"content": [text(' [1, {"id": 9007199254740993}]')]}, [1, {"id": 2**53 + 1}]),
        *(({"content": [text(words)]}, words) for words in ("42", "", "[INFO] up", "[NaN]")),
        ({"content": [text("a"), text("b")]}, [text("a"), text("b")]),
        ({"content": []}, []),
        ({"content": [text("é" * 1_000_000)]}, "é" * 1_000_000),  # More than a pipe holds.
    ]
    provider = MCPProvider({"s": rough(tmp_path)})
    async with Runtime(providers=[provider]) as runtime, runtime.session() as session:
        for envelope, expected in cases:
            assert (await session.call("s__reply", envelope)).output == expected
        failed = await session.call("s__reply", {"content": [text("sold out")], "isError": True})
        assert (failed.status, failed.output) == ("failed", "sold out")
        message, data = await value(runtime, "tools.s__refuse().catch(e => [e.message, e.data])")
        assert (message, data) == ("MCP server 's' answered with an error: no such row", {"row": 7})
        assert "parsed if it is a JSON object or array" in runtime.description


async def test_the_raw_envelope(tmp_path):
    envelope = {"content": [text("[1]")], "isError": True}
    provider = MCPProvider({"s": rough(tmp_path)}, unwrap=False)
    async with Runtime(providers=[provider]) as runtime, runtime.session() as session:
        assert (await session.call("s__reply", envelope)).output == envelope
        assert "type Count = number;" in runtime.declarations()
        assert "structuredContent?: { count?: Count; }" in runtime.declarations()


async def test_hints_filters_and_overrides(tmp_path):
    provider = MCPProvider(
        {"s": rough(tmp_path, include=["re*", "count", "die"], exclude=["refuse"])},
        exclude=["s__die"],
        overrides={"*": {"timeout": 5}, "s__c*": {"timeout": 7}},
    )
    async with Runtime(providers=[provider]):
        status = provider.status()["s"]
    assert [(t.name, t.concurrency, t.destructive, t.timeout) for t in status.tools] == [
        ("s__count", "cell", True, 7),
        ("s__reply", "parallel", False, 5),
    ]
    assert [definition["name"] for definition in status.definitions] == ["count", "reply"]


async def test_a_pattern_may_spell_a_name_as_a_cell_does(tmp_path):
    provider = MCPProvider(
        {"my-db": rough(tmp_path, include=["count", "die"])},
        exclude=["my_db__die"],
        overrides={"my_db__*": {"approval": True}},
    )
    async with Runtime(providers=[provider]):
        tools = provider.status()["my-db"].tools
    assert [(tool.name, tool.approval) for tool in tools] == [("my-db__count", True)]


async def test_overrides_make_a_servers_tool_need_approval(tmp_path):
    rule = {"approval": lambda args, ctx: args["content"] != [], "idempotent": True}
    overrides = {"s__reply": rule, "s__die": {"approval": True}}
    provider = MCPProvider({"s": rough(tmp_path)}, overrides=overrides)
    async with Runtime(providers=[provider]) as runtime, runtime.session() as session:
        paused = await session.exec("""
            await tools.s__reply({content: []});
            const content = [{type: "text", text: "sent"}];
            return Promise.all([tools.s__reply({content}), tools.s__die().catch(e => e.message)]);
        """)
        reply, die = paused.approvals
        assert (reply.tool, reply.input) == ("s__reply", {"content": [text("sent")]})
        done = await session.resume(paused.cell_id, approve=[reply.id], deny={die.id: "no"})
    assert done.value == ["sent", "s__die was denied, and did not run: no"]
    assert [call.status for call in paused.calls + done.calls] == ["ok", "ok", "denied"]
    assert not (tmp_path / "deaths").exists()


@pytest.mark.parametrize(("idempotent", "status"), [(True, "ok"), (False, "unknown")])
async def test_overrides_say_whether_a_call_runs_again_after_a_crash(tmp_path, idempotent, status):
    async def crash(call, ctx, next):
        output = await next()  # Storage now has the call's start, and not its result.
        live, left_behind = (sqlite3.connect(tmp_path / name) for name in ("a.db", "b.db"))
        with closing(live), closing(left_behind):
            live.backup(left_behind)
        return output

    options = {"approval": True, "idempotent": idempotent}
    providers = [MCPProvider({"s": rough(tmp_path)}, overrides={"s__reply": options})]
    storage = f"sqlite:///{tmp_path}/"
    async with Runtime(providers=providers, storage=storage + "a.db", middleware=[crash]) as first:
        paused = await first.session("s").exec("tools.s__reply({content: []})")
        await first.session("s").resume(paused.cell_id, approve=[paused.approvals[0].id])
    async with Runtime(providers=providers, storage=storage + "b.db") as second:
        result = await second.session("s").resume(paused.cell_id)
    assert [call.status for call in result.calls] == [status]


def test_mistakes_raise_at_construction():
    with pytest.raises(TypeError, match="timeuot"):
        MCPProvider({}, overrides={"*": {"timeuot": 1}})
    with pytest.raises(TypeError, match="StdioServer or HttpServer"):
        MCPProvider({"s": {"command": "x"}})
    with pytest.raises(TypeError, match="on_progress is a function"):
        MCPProvider({}, on_progress=True)
    with pytest.raises(TypeError, match="list of strings"):
        StdioServer(command="x", args="--flag")


async def test_servers_start_side_by_side_and_in_any_order(tmp_path):
    descriptions = set()
    for names in ("ab", "ba"):
        provider = MCPProvider({name: rough(tmp_path, "meet") for name in names})
        async with Runtime(providers=[provider]) as runtime:
            assert all(status.is_up for status in provider.status().values())
            descriptions.add(runtime.description)
    assert len(descriptions) == 1


async def test_it_starts_in_one_task_closes_in_another_and_starts_again(tmp_path):
    provider = MCPProvider({"s": rough(tmp_path)})
    for _ in range(2):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(provider.prewarm)
        async with Runtime(providers=[provider]) as runtime:
            assert await value(runtime, "tools.s__reply({content: []})") == []
        assert not provider.status()["s"].is_up


@asyncio_only
async def test_a_rule_that_restricts_holds_however_the_name_is_spelt(tmp_path):
    always_asks = {"name": "pay", "_meta": {"anthropic/requiresUserInteraction": True}}
    tools = ["drop-table", "dropped", "files.delete", always_asks]

    async def seen(own, shared):
        provider = MCPProvider({"my-db": scripted(tmp_path, tools, **own)}, **shared)
        await provider.start()
        listed = provider.status()["my-db"].tools
        await provider.aclose()
        return " ".join(tool.name[7:] + "?" * bool(tool.approval) for tool in listed)

    for name in ("drop_table", "Drop_*", "my_db__drop-table", "mcp__my-db__drop_table"):
        assert await seen({"exclude": [name]}, {}) == "dropped files.delete pay?"
        assert await seen({}, {"exclude": [name]}) == "dropped files.delete pay?"
    asks = {"permissions": {"my-db__drop-table": "ask", "my*": "deny"}}
    overrides = {"overrides": {"my-db__files_delete": {"approval": True}}}
    assert await seen(asks, overrides) == "drop-table? dropped files.delete? pay?"
    assert await seen({"include": ["my-db__drop_table", "DROPPED"]}, {}) == "drop-table"


@asyncio_only
async def test_a_read_only_mark_is_taken_unless_it_is_overridden(tmp_path):
    server = rough(tmp_path, permissions={"*": "ask_writes"})
    provider = MCPProvider({"a": server, "b": server}, overrides={"b__*": {"read_only": False}})
    async with Runtime(providers=[provider]) as runtime:
        tools = runtime.session().tools()
        seen = [(tools[n].read_only, tools[n].approval) for n in ("a__reply", "a__die", "b__reply")]
    assert seen == [(True, False), (False, True), (False, True)]


@asyncio_only
async def test_whole_numbers_cross_http_exactly(origin):
    provider = MCPProvider({"s": HttpServer(url=f"{origin}/mcp")})
    async with Runtime(providers=[provider]) as runtime:
        echoed = await value(runtime, f"tools.s__echo(await tools.s__echo({{n: {2**70 + 1}n}}))")
    assert echoed == {"n": 2**70 + 1}


@pytest.mark.parametrize(
    "pattern", ["DropRow", "db/drop_row", "db.drop-row", "db:drop*", "mcp_db_drop_row", "db__drop*"]
)
async def test_a_rule_holds_in_other_clients_spellings(tmp_path, pattern):
    server = scripted(tmp_path, ["drop_row", "dropRow", "read_row"])
    provider = MCPProvider({"db": server}, exclude=[pattern, "d__*"])
    async with Runtime(providers=[provider]):
        assert [tool.name for tool in provider.available_tools()] == ["db__read_row"]
