"""Starts `codemode serve`, and reads its answers."""

import json
import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp import StdioServerParameters
from warm import CODEMODE

NODE_MODULES = Path(__file__).parents[2] / "node_modules"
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
def http_gateway(*arguments, **variables):
    with gateway("--http", "0", *arguments, env=os.environ | variables) as process:
        process.stdin.close()
        yield re.search(r"http://127\.0\.0\.1:\d+/mcp", process.stderr.readline())[0]
        process.terminate()
        assert process.wait(20) == 143
        assert "Traceback" not in process.stderr.read()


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
    return json.loads(subprocess.check_output(["node", script, *target], timeout=60))
