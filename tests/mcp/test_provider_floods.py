"""However much a server sends, the host does a bounded amount of work in one turn of its loop."""

import gzip
import json
import threading
from contextlib import asynccontextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio
import anyio.lowlevel
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp_servers import rough

from codemode import Runtime
from codemode._core.util import parsing
from codemode._core.util.redaction import Redactor
from codemode.mcp import HttpServer, MCPProvider, remote, replies, stdio

pytestmark = pytest.mark.anyio

LOG = {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": 1}}
TEXT = {"type": "text", "text": "the key is sword/fish"}


@asynccontextmanager
async def calls_in_each_turn(monkeypatch, owner, name):
    """How often the function was called between each two turns of the event loop."""
    real, counts = getattr(owner, name), [0]

    def counted(*arguments, **options):
        counts[-1] += 1
        return real(*arguments, **options)

    async def turn():
        while True:
            await anyio.lowlevel.checkpoint()
            if counts[-1]:
                counts.append(0)

    monkeypatch.setattr(owner, name, counted)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(turn)
        yield counts
        tasks.cancel_scope.cancel()


@pytest.fixture
async def reply(tmp_path):
    provider = MCPProvider({"s": rough(tmp_path, secrets=["sword/fish"])})
    async with Runtime(providers=[provider]) as runtime:

        async def reply(end="", **arguments):
            return await runtime.run(f"(await tools.s__reply({json.dumps(arguments)})){end}")

        yield reply


@pytest.mark.parametrize("junk", ["\n", "x\n", '{"level": "info"}\n'])
async def test_junk_is_never_parsed(reply, monkeypatch, junk):
    async with calls_in_each_turn(monkeypatch, stdio, "parse_json") as parses:
        assert (await reply(content=[], flood={"stdout": [junk, 20_000]})).value == []
    assert sum(parses) == 1


@pytest.mark.parametrize("line", [json.dumps(LOG), '{"jsonrpc": broken'])
async def test_the_loop_turns_between_messages(reply, monkeypatch, line):
    async with calls_in_each_turn(monkeypatch, stdio, "parse_json") as parses:
        assert (await reply(content=[], flood={"stdout": [line + "\n", 300]})).value == []
    assert sum(parses) == 301
    assert max(parses) <= 3


async def test_stderr_is_read_at_a_limited_rate(reply, monkeypatch):
    real, pauses = anyio.sleep, []
    monkeypatch.setattr(anyio, "sleep", lambda seconds: (pauses.append(seconds), real(0))[1])
    monkeypatch.setattr(stdio, "_NOISE_BYTES_PER_SECOND", 1)
    assert (await reply(content=[], flood={"stderr": ["x", 4_000_000]})).value == []
    assert sum(pauses) > 3_000_000  # The rest may still be in the pipe.


@pytest.mark.parametrize(
    ("owner", "name"),
    [(parsing, "_after_a_step"), (replies, "_block"), (Redactor, "_masked")],
    ids=["parsed", "checked", "redacted"],
)
async def test_a_large_result_is_handled_in_steps(reply, monkeypatch, owner, name):
    monkeypatch.setattr("codemode._core.util.steps._SLICE_SECONDS", 1e-4)
    async with calls_in_each_turn(monkeypatch, owner, name) as calls:
        result = await reply(".at(-1).text", content=[TEXT], repeat=6000)
    assert result.value == "the key is [redacted]"
    assert max(calls) < sum(calls) / 3


async def test_a_large_result_keeps_its_structured_content_and_its_error(reply):
    large = {"content": [TEXT], "repeat": 6000, "structuredContent": {"a": None, "b": "\ud83d"}}
    assert (await reply(**large)).value == {"a": None, "b": "\ufffd"}
    assert "the key is [redacted]" in (await reply(**large, isError=True)).error.message
    assert (await reply(".length", content=[{}], repeat=20_000)).value == 20_000


async def test_a_message_of_too_many_values_is_refused_unparsed(reply, monkeypatch):
    monkeypatch.setattr(parsing, "MAX_VALUES", 1000)
    async with calls_in_each_turn(monkeypatch, parsing, "_after_a_step") as objects:
        result = await reply(content=[TEXT], repeat=1000)
    assert "over 1,000 JSON values" in result.error.message
    assert sum(objects) < 1000
    assert (await reply(content=[{"type": "text", "text": "[a, b] " * 1000}])).success


JSON = st.recursive(
    st.text('\\",[{a') | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(st.text('\\",'), inner, min_size=1),
    max_leaves=12,
)


def items_in(value):
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return len(items) + sum(map(items_in, items))


@given(JSON, st.integers(1, 9))
def test_values_are_counted_alike_however_the_text_is_split(value, size):
    text, counter = json.dumps(value).encode(), parsing.ValueCounter()
    for start in range(0, len(text), size):
        counter.feed(text[start : start + size])
    assert counter._count == items_in(value)


class Compressing(BaseHTTPRequestHandler):
    """Answers a call with as many copies of a text, and of a number, as it is asked for."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        asked = request.get("params", {}).get("arguments", {})
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}}
        made = {"text": "a," * asked.get("text", 0), "numbers": [0] * asked.get("numbers", 0)}
        result = {
            "initialize": {"protocolVersion": "2025-06-18", **about},
            "tools/list": {"tools": [{"name": "make", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [], "structuredContent": made},
        }.get(request["method"])
        body = json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result})
        if has_events := self.path == "/events":
            body = f"data: {json.dumps(LOG)}\n\n" * asked.get("logs", 0) + f"data: {body}\n\n"
        packed = gzip.compress(body.encode())
        self.send_response(200 if result else 400 if "id" in request else 202)
        self.send_header("content-type", "text/event-stream" if has_events else "application/json")
        self.send_header("content-encoding", "gzip")
        self.send_header("content-length", str(len(packed)))
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(packed)

    def log_message(self, *_):
        pass


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("path", ["plain", "events"])
async def test_each_http_message_has_the_limits_once_it_is_unpacked(path, monkeypatch):
    monkeypatch.setattr(remote, "MAX_MESSAGE_BYTES", 1 << 20)
    monkeypatch.setattr(parsing, "MAX_VALUES", 1000)
    with ThreadingHTTPServer(("127.0.0.1", 0), Compressing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{path}"
        async with Runtime(providers=[MCPProvider({"s": HttpServer(url=url)})]) as runtime:
            for asked, excess in [("text: 1e6", "MiB"), ("numbers: 1e5", "1,000 JSON values")]:
                message = (await runtime.run(f"tools.s__make({{{asked}}})")).error.message
                assert "may have taken effect" in message
                assert excess in message
            source = "(await tools.s__make({text: 1e5, logs: 300})).text.length"
            assert (await runtime.run(source)).value == 200_000
        server.shutdown()
