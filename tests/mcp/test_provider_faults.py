import json
import subprocess
import sys

import anyio
import httpx2
import pytest
from mcp_servers import HERE, http_server, rough
from support import children, eventually, is_running

from codemode import Runtime
from codemode.mcp import HttpServer, MCPProvider, StdioServer

pytestmark = pytest.mark.anyio
WORKS = "tools.good__reply({content: []})"
MUTE = {"command": "sh", "args": ["-c", "echo warming up >&2; cat >/dev/null"]}


async def failure(runtime, source):
    result = await runtime.run(source)
    assert result.error, result.text
    return result.error.message


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        (StdioServer(command="/no/such/server"), "No such file or directory: '/no/such/server'"),
        (StdioServer(command="sh", cwd="/no/such/folder"), "'/no/such/folder'"),
        (StdioServer(command="sh", args=["-c", "echo oh >&2; exit 2"]), "status 2. Its stderr"),
        (StdioServer(**MUTE, startup_seconds=0.2), "(0.2). Its stderr ends with:\nwarming up"),
        (HttpServer(url="no-scheme"), "UnsupportedProtocol"),
    ],
)
async def test_a_server_that_does_not_start_fails_alone(tmp_path, server, cause):
    provider = MCPProvider({"bad": server, "good": rough(tmp_path)})
    async with Runtime(providers=[provider]) as runtime:
        assert (await runtime.run(WORKS)).success
        assert cause in provider.status()["bad"].error
        assert "bad__" not in runtime.description
        message = await failure(runtime, "tools.bad__server_is_down()")
        assert "'bad' is down" in message
        assert cause.partition(" Its stderr")[0] in message
        assert "stderr" not in message + (await runtime.run("ALL_TOOLS")).text


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_endless_list_is_refused(tmp_path):
    provider = MCPProvider({"s": rough(tmp_path, "endless")})
    async with Runtime(providers=[provider]):
        assert "1,000 pages" in provider.status()["s"].error


async def test_noise_on_stdout_is_skipped(tmp_path, caplog):
    async with Runtime(providers=[MCPProvider({"good": rough(tmp_path, "noisy")})]) as runtime:
        assert (await runtime.run(WORKS)).value == []
    assert not caplog.records


async def test_death_in_mid_call_is_reported_and_never_retried(tmp_path, caplog):
    async with Runtime(providers=[MCPProvider({"good": rough(tmp_path)})]) as runtime:
        message = await failure(runtime, "tools.good__die()")
        for part in ("'good'", "may have taken effect", "status 3"):
            assert part in message
        assert "luck" not in message  # Its stderr may tell of other sessions.
        assert (await runtime.run(WORKS)).success
    assert "out of luck" in caplog.text
    assert (tmp_path / "deaths").read_text() == "x"


async def test_a_server_that_is_down_says_why_and_comes_back(tmp_path):
    provider = MCPProvider({"good": rough(tmp_path)})
    async with Runtime(providers=[provider]) as runtime:
        (tmp_path / "broken").touch()
        await failure(runtime, "tools.good__die()")
        message = await failure(runtime, WORKS)
        assert "The call was not made" in message
        assert "locked" in provider.status()["good"].error and "locked" not in message
        (tmp_path / "broken").unlink()
        await eventually(lambda: provider.status()["good"].is_up)
        assert (await runtime.run(WORKS)).success


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_http_server_that_dies_in_mid_call():
    with http_server() as (origin, process):
        servers = {"web": HttpServer(url=f"{origin}/mcp")}
        provider = MCPProvider(servers, on_progress=lambda _: process.kill())
        async with Runtime(providers=[provider]) as runtime:
            assert "may have taken effect" in await failure(runtime, "tools.web__hang({id: 1})")
            await eventually(lambda: not provider.status()["web"].is_up)
            assert "'web' is down" in await failure(runtime, "tools.web__echo()")


async def test_a_call_times_out(tmp_path):
    provider = MCPProvider({"s": rough(tmp_path, call_seconds=0.05)})
    async with Runtime(providers=[provider]) as runtime:
        assert "call_seconds (0.05)" in await failure(runtime, "tools.s__hang()")
        assert provider.status()["s"].is_up


async def test_secrets_reach_neither_the_model_nor_the_logs(tmp_path, caplog):
    caplog.set_level("DEBUG")
    server = rough(tmp_path, env={"API_TOKEN": 'sword"fish-1'}, secrets=["luck"])
    async with Runtime(providers=[MCPProvider({"s": server})]) as runtime:
        assert (await runtime.run("tools.s__leak()")).value == {"token": "[redacted]"}
        assert '"[redacted]"' in await failure(runtime, "tools.s__leak({isError: true})")
        await failure(runtime, "tools.s__die()")
    assert "out of [redacted] [redacted]" in caplog.text
    assert "fish" not in caplog.text + repr(server)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_mask_is_never_written_back(tmp_path):
    server = rough(tmp_path, env={"API_TOKEN": "made-up-token"})
    async with Runtime(providers=[MCPProvider({"s": server})]) as runtime:
        write = "tools.s__refuse({a: [`KEY=${%s}`]})"
        assert "no such row" in await failure(runtime, write % "'[redacted]'")  # Only a word yet.
        assert "was not run" in await failure(runtime, write % "(await tools.s__leak()).token")
        assert (await runtime.run("tools.s__reply({content: '[redacted]'})")).success  # A read.


def page(name, cursor):
    return {"result": {"tools": [{"name": name}], "nextCursor": cursor}}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    ("pages", "names"),
    [
        ({"null": page("a", ""), '""': page("b", None)}, "ab"),
        ({"null": page("a", ""), '""': page("a", "")}, "a"),
        ({"null": page("a", ""), '""': {"error": {"code": -32602, "message": "bad cursor"}}}, "a"),
        ({"null": page("a", "1"), '"1"': page("b", "2"), '"2"': page("c", "1")}, "abc"),
    ],
)
async def test_a_list_ends_where_its_server_means_it_to(tmp_path, pages, names):
    (tmp_path / "script.json").write_text(json.dumps({"pages": pages}))
    provider = MCPProvider({"s": rough(tmp_path)})
    async with Runtime(providers=[provider]):
        assert [each["name"] for each in provider.status()["s"].definitions] == list(names)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_400_ends_the_session_only_if_it_is_about_the_session():
    with http_server() as (origin, _):
        server = HttpServer(url=f"{origin}/mcp", headers={"x-legacy": "1", "x-status": "400"})
        async with Runtime(providers=[MCPProvider({"web": server})]) as runtime:

            async def session():
                return (await runtime.run("tools.web__session()")).value

            first = await session()
            httpx2.post(f"{origin}/refuse_once", trust_env=False)
            assert "HTTP 400" in await failure(runtime, "tools.web__echo()")
            assert await session() == first
            httpx2.post(f"{origin}/forget", trust_env=False)
            assert await session() not in (first, None)


async def test_closing_ends_a_server_and_its_children(tmp_path):
    async with Runtime(providers=[MCPProvider({"s": rough(tmp_path)})]) as runtime:
        pids = (await runtime.run("tools.s__pids()")).value["pids"]
        assert all(map(is_running, pids))
    await eventually(lambda: not any(map(is_running, pids)))


async def test_a_cancelled_start_leaves_no_process():
    before = set(children())
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(MCPProvider({"s": StdioServer(**MUTE)}).prewarm)
        await eventually(lambda: set(children()) - before)
        tasks.cancel_scope.cancel()
    assert not set(children()) - before


HOST = """
import sys; sys.path.append("..")
import anyio, mcp_servers, codemode, codemode.mcp
async def main():
    provider = codemode.mcp.MCPProvider({"s": mcp_servers.rough(".")})
    async with codemode.Runtime(providers=[provider]) as runtime:
        print(*(await runtime.run("tools.s__pids()")).value["pids"], flush=True)
        await anyio.sleep_forever()
anyio.run(main)
"""


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_no_server_outlives_a_killed_host():
    with subprocess.Popen([sys.executable, "-c", HOST], cwd=HERE, stdout=subprocess.PIPE) as host:
        pids = [int(pid) for pid in host.stdout.readline().split()]
        host.kill()
    assert len(pids) == 2
    await eventually(lambda: not any(map(is_running, pids)))
