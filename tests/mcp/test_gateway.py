"""`codemode serve`, driven by the official clients."""

import json
import os
import re
import shutil
import signal
import sys
from functools import partial

import anyio
import httpx2
import pytest
import warm
from gateways import (
    BEARER,
    NODE_MODULES,
    TOKEN,
    ask,
    cell_id,
    config,
    connect,
    either_protocol,
    gateway,
    handle,
    http_gateway,
    stdio,
    typescript_client,
)
from mcp import Client
from support import CODEMODE, children, eventually, is_running

pytestmark = pytest.mark.anyio

SLEEP = "await new Promise(wake => setTimeout(wake, 500_000))"
HOLD = f"yield_control(); {SLEEP}"
TOOLS = """
import os, subprocess, sys, time
os.write(1, b"noise at import")

def double(n: int) -> int:
    "Multiply by two."
    print("noise")
    os.write(1, b"noise with no line end")
    subprocess.run(["cat"])
    return 2 * n

def wipe() -> None:
    "Delete everything."

def block() -> None:
    print("blocking", file=sys.stderr, flush=True)
    time.sleep(500)
"""
LEFTOVERS = """
from codemode._core.tools.tool import scope_of
from codemode import ToolContext

_running = set()

class _Job:
    def reminder(self): return None
    def kill(self): _running.discard(self)
    async def aclose(self): pass

async def start_job(ctx: ToolContext) -> None:
    _running.add(job := _Job())
    scope_of(ctx).resources.keep(job, ctx.cell_id)

async def jobs() -> int:
    return len(_running)
"""
# It never answers, and it ignores both the end of its input and SIGTERM.
STUBBORN = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
with open("started", "w") as gate:
    gate.write(str(os.getpid()))
time.sleep(60)
"""
INITIALIZE = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Only the client would change: the gateway is another process.


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    path = tmp_path_factory.mktemp("gateway") / "shop.py"
    path.write_text(TOOLS)
    return ["--tools", str(path)]


@pytest.fixture(scope="module")
def url(tools):
    with http_gateway(*tools, "--ask", "wipe") as address:
        yield address


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def status_of(url, headers):
    return httpx2.post(url, json=INITIALIZE, headers=headers, trust_env=False).status_code


def send(process, message):
    print(json.dumps(message), file=process.stdin, flush=True)


@either_protocol
async def test_stdio_is_one_conversation_whatever_tools_print_and_carries_media(tools, mode):
    async with Client(stdio(*tools, "--deny", "wi*"), mode=mode) as client:
        assert (client.protocol_version == "2026-07-28") == (mode == "auto")
        exec_tool, wait_tool = (await client.list_tools()).tools
        assert list(exec_tool.input_schema["properties"]) == ["code"]
        assert wait_tool.name == "wait"
        assert exec_tool.description.endswith("Tools: block, double.")
        await ask(client, code="store('n', await tools.double({n: 21}))")
        assert (await ask(client, code="load('n')")).endswith("\n42")
        search = "(await tools.tool_search({query: 'multiply delete'})).tools.map(t => t.name)"
        assert (await ask(client, code=search)).endswith('["double"]')
        assert (await client.call_tool("exec", {"code": "await tools.wipe()"})).is_error
        code = (
            "image('data:image/png;base64,iVBORw0K' + 'A'.repeat(2e6))"  # More than a pipe holds.
        )
        block = (await client.call_tool("exec", {"code": code})).content[-1]
    assert (block.type, block.mime_type, len(block.data)) == ("image", "image/png", 2_000_008)


@either_protocol
async def test_bad_calls_say_what_to_send(url, mode):
    async with connect(url, mode=mode) as client:
        for name, arguments, advice in [
            ("exec", {}, '{"code": "..."}'),
            ("exec", {"code": 7}, '{"code": "..."}'),
            ("wait", {}, '{"cell_id": "..."}'),
            ("double", {"n": 1}, "from a cell"),
        ]:
            result = await client.call_tool(name, arguments)
            assert result.is_error
            assert advice in result.content[0].text


async def test_sessions_share_nothing(url):
    async with (
        connect(url, mode="legacy") as owner,
        connect(url, mode="legacy") as other,
        connect(url) as stateless,
    ):
        cell = cell_id(await ask(owner, code=f"store('k', 'mine'); {HOLD}"))
        for stranger in (other, stateless):
            assert "mine" not in await ask(stranger, code="load('k')")
            assert "Unknown cell ID" in await ask(stranger, "wait", cell_id=cell)
        assert "mine" in await ask(owner, code="load('k')")
        assert "terminated" in await ask(owner, "wait", cell_id=cell, terminate=True)


async def test_variables_can_be_kept(tools):
    async with Client(stdio(*tools, "--keep-variables")) as client:
        assert "last into later cells" in (await client.list_tools()).tools[0].description
        await ask(client, code="const n = await tools.double({n: 21})")
        assert (await ask(client, code="n")).endswith("\n42")


async def test_a_cell_that_is_worth_recalling_gets_a_handle(url):
    async with connect(url) as client:
        failed = await ask(client, code="await tools.double({n: 21}); oops")
        recalled = await ask(client, code="recall().calls[0].result", conversation=handle(failed))
        assert "\n42" in recalled


async def test_handles_stand_in_for_sessions(url):
    async with connect(url) as client:
        assert "conversation" in (await client.list_tools()).tools[0].input_schema["properties"]
        assert "conv_" not in await ask(client, code="1")
        first = await ask(client, code=f"store('k', 'mine'); {HOLD}")
        assert "mine" in await ask(client, code="load('k')", conversation=handle(first))
        assert "mine" not in await ask(client, code="load('k')")
        assert "unknown or has expired" in await ask(client, code="1", conversation="chosen")
        assert cell_id(first) not in await ask(client, "wait", cell_id="cell_0")
        assert "terminated" in await ask(client, "wait", cell_id=cell_id(first), terminate=True)


@either_protocol
async def test_a_long_cell_sends_progress(url, mode):
    messages = []

    async def hear(progress, total, message):
        messages.append(message)
        if len(messages) == (2 if mode == "auto" else 1):
            scope.cancel()

    code = f"notify('halfway'); {SLEEP}"
    async with connect(url, mode=mode) as client:
        with anyio.CancelScope() as scope:
            await client.call_tool("exec", {"code": code}, progress_callback=hear)
    assert messages == ["halfway", "Running. Tool calls so far: 0."][: 2 if mode == "auto" else 1]


async def test_conversations_are_bounded(tools):
    with http_gateway(*tools, "--max-conversations", "1", "--limit", "yield_seconds=0.5") as url:
        async with connect(url) as client:
            oldest = handle(await ask(client, code="store('k', 1)"))
            async with connect(url, mode="legacy") as busy:
                assert cell_id(await ask(busy, code=SLEEP))
                assert "expired" in await ask(client, code="1", conversation=oldest)
                assert "Too many conversations" in await ask(client, code="1")
            assert "Script completed" in await ask(client, code="1")


async def test_a_session_is_told_that_its_values_are_gone(tools):
    with http_gateway(*tools, "--max-conversations", "1") as url:
        async with connect(url, mode="legacy") as first, connect(url, mode="legacy") as second:
            await ask(first, code="store('k', 1)")
            await ask(second, code="1")
            assert "are gone, so nothing was run" in await ask(first, code="load('k')")
            assert "Script completed" in await ask(first, code="1")
            assert "Script completed" in await ask(second, code="1")  # It had nothing to lose.


async def test_what_a_call_left_running_lasts_as_long_as_its_conversation(tmp_path):
    (tmp_path / "jobs.py").write_text(LEFTOVERS)
    with http_gateway("--tools", str(tmp_path / "jobs.py"), "--max-conversations", "2") as url:
        async with connect(url) as client:
            kept = handle(await ask(client, code="tools.start_job()"))
            count = {"code": "`${await tools.jobs()} jobs`", "conversation": kept}
            async with connect(url, mode="legacy") as other:
                await ask(other, code="tools.start_job()")
                assert "Too many conversations" in await ask(client, code="1")
                assert "2 jobs" in await ask(client, **count)
            with anyio.fail_after(20):
                while "1 jobs" not in await ask(client, **count):
                    pass


async def test_an_idle_conversation_expires_with_its_cell(tools):
    with http_gateway(*tools, "--max-conversations", "1", "--idle-seconds", "0.2") as url:
        async with connect(url) as client:
            cell = cell_id(await ask(client, code=HOLD))
            with anyio.fail_after(20):
                while "Too many" in await ask(client, code="1"):
                    pass
            assert "Unknown cell ID" in await ask(client, "wait", cell_id=cell)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Origin": "http://elsewhere.example"}, 403),
        ({"Host": "elsewhere.example"}, 421),
    ],
)
def test_host_and_origin_are_checked(url, headers, status):
    assert status_of(url, BEARER | headers) == status


def test_only_the_token_admits(url):
    for wrong in ({}, {"Authorization": "Bearer no"}, {"Authorization": f"Basic {TOKEN}"}):
        assert status_of(url, wrong) == 401


def test_with_no_token_set_one_is_made_printed_and_kept(tools, tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "CODEMODE_TOKEN"}
    start = partial(gateway, "--http", "0", *tools, env=env | {"HOME": str(tmp_path)})
    printed = []
    for _ in range(2):
        with start() as process:
            url, bearer = re.search(r"(http\S+).*: (Bearer .*)", process.stderr.readline()).groups()
            printed.append(bearer)
            assert [status_of(url, {}), status_of(url, {"Authorization": printed[0]})] == [401, 200]
    (kept,) = (tmp_path / ".local/state/codemode").iterdir()
    assert printed == [f"Bearer {kept.read_text().strip()}"] * 2
    assert kept.stat().st_mode & 0o777 == 0o600
    kept.chmod(0o644)
    with start() as process:
        assert "other users may have read" in process.stderr.read()


@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_typescript_client(tools, url, transport):
    command = [warm.CODEMODE, "serve", *tools, "--ask", "wipe"]
    seen = typescript_client(*([url] if transport == "http" else command))
    assert seen["asked"] == ["wipe"] and "Script completed" in seen["wiped"]["content"][0]["text"]
    assert seen["names"] == ["exec", "wait"]
    assert seen["loaded"]["content"][0]["text"].endswith("\n42")
    assert "structuredContent" not in seen["loaded"]


async def test_a_real_server_beside_python_tools(tools, tmp_path):
    everything = NODE_MODULES / ".bin/mcp-server-everything"
    if not (shutil.which("node") and everything.exists()):
        pytest.skip("needs node, and npm install")
    servers = config(tmp_path, {"demo": {"command": str(everything)}, "gone": {"command": "/no"}})
    rules = ["--allow", "demo__get-s*", "--allow", "double", "--deny", "demo__get_structured*"]
    async with Client(stdio(*tools, *servers, *rules)) as client:
        assert "demo, gone." in (await client.list_tools()).tools[0].description
        code = "await tools.demo__get_sum({a: await tools.double({n: 20}), b: 2})"
        assert "is 42" in await ask(client, code=code)
        names = await ask(client, code="ALL_TOOLS.map(t => t.name).sort().join()")
        assert names.endswith("\ndemo__get_sum,double,tool_search")


async def test_the_description_fits_however_many_servers(tools, tmp_path):
    servers = config(tmp_path, {f"server_{n:03}": {"command": "/no"} for n in range(150)})
    async with Client(stdio(*tools, *servers, "--keep-variables")) as client:
        description = (await client.list_tools()).tools[0].description
    assert len(description) <= 2048
    left_out = int(re.search(r"and (\d+) more", description)[1])
    assert len(re.findall(r"server_\d+", description)) == 150 - left_out > 50
    assert "tool_search" in description
    assert "double" in description
    assert "`Decimal`" in description  # Nothing else tells a gateway's model that it exists.


async def test_the_description_names_an_api_however_it_is_given(tmp_path):
    spec = {"openapi": "3.0.3", "paths": {"/x": {"get": {}}}}
    (path := tmp_path / "api.json").write_text(json.dumps(spec))
    (module := tmp_path / "apis.py").write_text(
        f"from codemode.openapi import OpenAPIProvider\napi = OpenAPIProvider({spec}, name='crm')"
    )
    async with Client(stdio("--tools", str(module), "--openapi", f"shop={path}")) as client:
        assert (await client.list_tools()).tools[0].description.endswith(": crm, shop.")


@on_linux
@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
async def test_no_child_outlives_a_busy_gateway(tools, ending):
    with gateway(*tools, program=CODEMODE) as process:
        send(process, INITIALIZE)
        process.stdout.readline()
        call = {"name": "exec", "arguments": {"code": "await tools.block()"}}
        send(process, {"jsonrpc": "2.0", "method": "notifications/initialized"})
        send(process, {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": call})
        assert "blocking" in process.stderr.readline()
        started = descendants(process.pid)
        assert started
        process.send_signal(ending) if ending else process.stdin.close()
        assert process.wait(20) == {None: 0, 15: 143, 2: 130, 9: -9}[ending]
        await eventually(lambda: not any(map(is_running, started)))


@on_linux
@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGKILL])
async def test_a_stuck_server_neither_delays_the_handshake_nor_outlives_it(tmp_path, ending):
    os.mkfifo(tmp_path / "started")
    stuck = {"command": sys.executable, "args": ["-c", STUBBORN], "cwd": str(tmp_path)}
    with gateway(*config(tmp_path, {"stuck": stuck}), program=CODEMODE) as process:
        server = int((tmp_path / "started").read_text())
        send(process, INITIALIZE)
        send(process, {"jsonrpc": "2.0", "method": "notifications/initialized"})
        send(process, {"jsonrpc": "2.0", "id": 2, "method": "tools/list"})
        process.stdout.readline()
        assert "stuck" in json.loads(process.stdout.readline())["result"]["tools"][0]["description"]
        started = descendants(process.pid)
        assert server in started
        process.send_signal(ending) if ending else process.stdin.close()
        process.wait(20)
        await eventually(lambda: not any(map(is_running, started)))
