"""Servers that are old, or that bend the protocol."""

import os

import pytest
from mcp_servers import http_server, rough, scripted
from support import eventually

from codemode import Runtime
from codemode.mcp import HttpServer, MCPProvider, SseServer, StdioServer

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:Async generator 'http(x|core)2:ResourceWarning"),
]
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])
OLD_SERVER = """
from mcp.server.fastmcp import FastMCP

server = FastMCP("old")

@server.tool()
def add(a: int, b: int) -> int:
    return a + b

server.run()
"""


async def value_from(server, source):
    async with Runtime(providers=[MCPProvider({"s": server})]) as runtime:
        result = await runtime.run(source)
    assert result.success, result.text
    return result.value


@pytest.mark.parametrize("habit", ["exits", "ignores"])
async def test_a_server_that_cannot_take_the_probe_connects(tmp_path, habit, caplog):
    server = rough(tmp_path, habit, startup_seconds=8)  # Less than the SDK waits for the probe.
    assert await value_from(server, "tools.s__reply({content: []})") == []
    assert not caplog.messages


@asyncio_only
async def test_a_server_that_hangs_on_the_probe_connects_at_the_next_try(tmp_path):
    provider = MCPProvider({"s": rough(tmp_path, "hangs", startup_seconds=0.5)})
    async with Runtime(providers=[provider]):
        await eventually(lambda: provider.status()["s"].is_up)


@asyncio_only
async def test_a_real_server_on_sdk_1_6():
    if not (python := os.environ.get("CODEMODE_OLD_MCP_PYTHON")):
        pytest.skip("needs CODEMODE_OLD_MCP_PYTHON, a Python that has mcp==1.6.0")
    server = StdioServer(command=python, args=["-c", OLD_SERVER])
    assert await value_from(server, "tools.s__add({a: 40, b: 2})") == "42"


async def test_the_old_sse_transport():
    with http_server() as (origin, process):
        servers = {"old": SseServer(url=f"{origin}/sse"), "any": HttpServer(url=f"{origin}/sse")}
        lost = {"a": SseServer(url=f"{origin}/none"), "b": HttpServer(url=f"{origin}/none")}
        provider = MCPProvider(servers | lost, on_progress=lambda _: process.kill())
        async with Runtime(providers=[provider]) as runtime:
            result = await runtime.run("tools.old__echo(await tools.any__echo({a: 1}))")
            assert result.value == {"a": 1}, result.text
            assert all("HTTP 404" in provider.status()[name].error for name in lost)
            result = await runtime.run("tools.old__hang({id: 1})")
            assert "may have taken effect" in result.error.message
            await eventually(lambda: not provider.status()["any"].is_up)


@asyncio_only
async def test_an_irregular_definition_affects_only_its_own_tool(tmp_path, caplog):
    odd = [
        {},
        {"inputSchema": None, "description": 7, "annotations": []},
        {"inputSchema": {"anyOf": [{"type": "object"}]}},
        {"inputSchema": {"type": "object", "properties": [], "required": True}},
        {"inputSchema": {"properties": {"a": {"type": "object", "properties": []}, "b": "text"}}},
        {"inputSchema": '{"type": "object"}', "outputSchema": {"type": "array"}},
        {"inputSchema": {"type": "string"}, "annotations": {"readOnlyHint": "maybe"}},
    ]
    tools = [{"name": f"t{at}", **fields} for at, fields in enumerate(odd)]
    responses = {tool["name"]: {"result": {"content": []}} for tool in tools}
    server = scripted(tmp_path, [*tools, None, {"title": "nameless"}], responses)
    source = f"Promise.all([...Array({len(odd)}).keys()].map(n => tools[`s__t${{n}}`]()))"
    assert await value_from(server, source) == [[]] * len(odd)
    assert "2 tool(s) with no name" in caplog.text


@asyncio_only
async def test_irregular_results_are_read_where_their_meaning_is_plain(tmp_path):
    picture = {"type": "image", "data": "AA=="}
    cases = [
        ({"result": {"structuredContent": {"a": 1}}}, {"a": 1}),
        ({"result": {"content": None, "isError": None}}, []),
        ({"result": None}, []),
        ({"result": "done", "error": None}, "done"),
        ({"result": {"toolResult": [1]}}, [1]),
        ({"result": {"rows": 2}}, {"rows": 2}),
        ({"result": {"content": {"text": "one"}}}, "one"),
        ({"result": {"content": [{"type": "text", "text": {"a": 1}}]}}, {"a": 1}),
        ({"result": {"content": [{"type": "text", "text": "a", "annotations": 5}]}}, "a"),
        ({"result": {"content": [{"type": "video", "url": "u"}]}}, [{"type": "video", "url": "u"}]),
        (
            {"result": {"content": [picture | {"mime_type": "a/b"}]}},
            [picture | {"mimeType": "a/b"}],
        ),
        ({"result": {"content": ["sold out"], "isError": "true"}}, "! sold out"),
        ({"error": "no"}, "! MCP server 's' answered with an error: no"),
    ]
    responses = {f"t{at}": response for at, (response, _) in enumerate(cases)}
    greeting = {"result": {"protocolVersion": "2024-11-05", "capabilities": {"tools": True}}}
    server = scripted(tmp_path, list(responses), responses | {"initialize": greeting})
    calls = (f"await tools.s__{name}().catch(e => '! ' + e.message)" for name in responses)
    assert await value_from(server, f"[{', '.join(calls)}]") == [meant for _, meant in cases]


@asyncio_only
async def test_proxy_and_ca_variables_reach_a_server(tmp_path, monkeypatch):
    ours = {
        "HTTPS_PROXY": "http://me:s3cr3t-w0rd@proxy.invalid",
        "http_proxy": "http://ours.invalid",
        "NODE_EXTRA_CA_CERTS": "/ca.pem",
        "UNRELATED": "1",
    }
    for name, value in ours.items():
        monkeypatch.setenv(name, value)
    server = scripted(tmp_path, ["env"], env={"HTTP_PROXY": ""})
    seen = await value_from(server, "tools.s__env()")
    assert {name: seen[name] for name in ours if name in seen} == {
        "HTTPS_PROXY": "http://me:[redacted]@proxy.invalid",
        "NODE_EXTRA_CA_CERTS": "/ca.pem",
    }


@asyncio_only
@pytest.mark.parametrize("word", ["password", "orchid"])
async def test_a_password_that_is_a_word_leaves_a_schema_whole(tmp_path, word):
    schema = {"properties": {word: {"enum": [word]}}, "required": [word]}
    tools = [{"name": "reply", "inputSchema": schema}]
    server = scripted(tmp_path, tools, secrets=[word])
    source = f"tools.s__reply({{{word}: '{word}', structuredContent: {{{word}: 1}}}})"
    assert await value_from(server, source) == {word: 1}
