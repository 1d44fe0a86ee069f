"""Starts `codemode serve`, and reads its answers."""

import json
import os
import re
import shutil
import subprocess
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx2
import pytest
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from warm import CODEMODE

NODE_MODULES = Path(__file__).parents[2] / "node_modules"
TOKEN = "a-token-for-these-tests"
BEARER = {"Authorization": f"Bearer {TOKEN}"}
either_protocol = pytest.mark.parametrize("mode", ["legacy", "auto"])


@contextmanager
def gateway(*arguments, program=CODEMODE, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [program, "serve", *arguments]
    with subprocess.Popen(command, text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def http_gateway(*arguments):
    with gateway("--http", "0", *arguments, env=os.environ | {"CODEMODE_TOKEN": TOKEN}) as process:
        process.stdin.close()
        yield re.search(r"http://127\.0\.0\.1:\d+/mcp", process.stderr.readline())[0]
        process.terminate()
        assert process.wait(20) == 143
        assert "Traceback" not in process.stderr.read()


@asynccontextmanager
async def connect(url, headers=BEARER, **options):
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), **options) as client,
    ):
        yield client


def stdio(*arguments):
    env = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
    return StdioServerParameters(command=CODEMODE, args=["serve", *arguments], env=env)


def config(folder, servers):
    (folder / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    return ["--mcp", str(folder / "mcp.json")]


async def ask(client, name="exec", **arguments):
    result = await client.call_tool(name, arguments)
    assert result.structured_content is None
    return "\n".join(block.text for block in result.content)


def cell_id(text):
    return re.search(r"cell ID (\w+)", text)[1]


def handle(text):
    return re.search(r"conv_\w+", text)[0]


def typescript_client(*target, script="test_gateway_client.mjs"):
    if not (shutil.which("node") and (NODE_MODULES / "@modelcontextprotocol/sdk").exists()):
        pytest.skip("needs node, and npm install")
    script = Path(__file__).with_name(script)
    env = os.environ | {"CODEMODE_TOKEN": TOKEN}
    return json.loads(subprocess.check_output(["node", script, *target], timeout=60, env=env))
