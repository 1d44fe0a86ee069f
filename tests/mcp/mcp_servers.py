"""The servers that the tests of the provider connect to."""

import json
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import warm

from codemode.mcp import StdioServer

HERE = Path(__file__).parent
SDK_SERVER = str(HERE / "sdk_server.py")


def rough(cwd, *modes, **options):
    args = ["-S", str(HERE / "rough_server.py"), *modes]
    return StdioServer(command=sys.executable, args=args, cwd=cwd, **options)


def scripted(cwd, tools, responses=(), **options):
    """A rough server that lists `tools`, and gives `responses` by a method's or a tool's name."""
    tools = [{"name": tool} if isinstance(tool, str) else tool for tool in tools]
    script = {"tools/list": {"result": {"tools": tools}}, **dict(responses)}
    (cwd / "script.json").write_text(json.dumps(script))
    return rough(cwd, **options)


def installed(name, *args, **options):
    from_npm = HERE.parents[1] / "node_modules" / ".bin" / name
    program = from_npm if shutil.which("node") else None
    if not (program and program.exists()):
        program = Path(sys.executable).with_name(name)
    if not program.exists():
        pytest.skip(f"needs {name}, from `npm install` (with node) or the dev extra")
    return StdioServer(command=str(program), args=args, **options)


@contextmanager
def http_server():
    """Give the origin of a loopback server, and its process."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        origin = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen([warm.PYTHON, SDK_SERVER, "0"], stdin=listener)
    with process:
        try:
            yield origin, process
        finally:
            process.kill()
