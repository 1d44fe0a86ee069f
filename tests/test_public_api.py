"""Pins what a program may rely on. `python tests/test_public_api.py` rewrites public_api.txt."""

import ast
import dataclasses
import inspect
import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import cache
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import anyio
import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from pydantic import BaseModel

from codemode.cli import _parser, main

PINNED = Path(__file__).with_name("public_api.txt")
TOKEN = "a-token-for-this-test-alone"
MODULES = [
    "codemode",
    "codemode.agent",
    "codemode.formats",
    "codemode.history",
    "codemode.integrations.langchain",
    "codemode.integrations.openai_agents",
    "codemode.integrations.pydantic_ai",
    "codemode.mcp",
    "codemode.mcp.config",
    "codemode.openapi",
    "codemode.search",
    "codemode.sync",
    "codemode.temporal",
    "codemode.testing",
    "codemode.testing.fuzzer",
    "codemode.testing.strategies",
    "codemode.workspace",
]
COMMANDS = [
    "run -e 1",
    "run -e 'throw 1'",
    "run missing.js",
    "run --unknown",
    "run -e 1 --tools ctrl_c.py",
    "search ping --tools ping.py",
    "search nothing --tools ping.py",
    "types",
]


def parameters(path, function):
    """One line for each, so that a new option changes no line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            text = str(parameter.replace(annotation=parameter.empty))
            text = re.sub(r"<.*>", "...", text)
            yield f"{path}({text})" + (f" at {place}" if is_positional else "")


def attributes(kind):
    """Those that its methods set on `self`. A property may take the place of one."""
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        match node:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def members(path, kind):
    if issubclass(kind, BaseModel):
        fields = kind.model_fields.items()
        yield from (f"{path}({n}={... if f.default_factory else f.default})" for n, f in fields)
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"{path}.{f.name}" for f in dataclasses.fields(kind) if f.name[0] != "_")
    ours = [base for base in kind.__mro__ if base.__module__.startswith("codemode")]
    if issubclass(kind, BaseException):
        yield from (f"{path} is a {b.__name__}" for b in kind.__mro__[1:-1] if b.__name__[0] != "_")
    yield from (f"{path}.{name}" for base in ours for name in attributes(base) if name[0] != "_")
    for name in {name for base in ours for name in vars(base)}:
        member = getattr(kind, name, None)
        if name == "__init__" and kind.__name__ not in ("Session", "Log"):
            yield from parameters(path, member)
        elif name in ("__enter__", "__aenter__", "__call__") or not name.startswith("_"):
            yield from describe(f"{path}.{name}", member)


def describe(path, value):
    yield ("async " if inspect.iscoroutinefunction(value) else "") + path
    if inspect.isclass(value):
        yield from members(path, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameters(path, value)


def exported():
    for name in MODULES:
        module = import_module(name)
        yield from ((f"{name}.{member}", getattr(module, member)) for member in module.__all__)


def flags():
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            yield from (f"$ codemode {command} {f}" for f in action.option_strings or [action.dest])


def exit_codes():
    lines = []
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        patch.object(sys, "path", [*sys.path]),
    ):
        Path("ctrl_c.py").write_text("raise KeyboardInterrupt")
        Path("ping.py").write_text("import codemode\n@codemode.tool\ndef ping(): ...")
        for command in COMMANDS:
            try:
                code = main(shlex.split(command))
            except SystemExit as stop:
                code = stop.code
            lines.append(f"$ codemode {command}: exits with {code}")
    return lines


async def gateway_tools():
    async def listed(transport, server):
        async with Client(server) as client:
            for tool in (await client.list_tools()).tools:
                for name, schema in tool.input_schema["properties"].items():
                    mark = "" if name in tool.input_schema["required"] else "?"
                    lines.append(f"MCP by {transport}: {tool.name}({name}{mark}: {schema['type']})")

    lines, serve = [], [sys.executable, "-m", "codemode", "serve", "--tools", "examples/shop.py"]
    root = Path(inspect.getfile(main)).parents[2]
    await listed("stdio", StdioServerParameters(command=serve[0], args=serve[1:], cwd=root))
    settings = {"stderr": subprocess.PIPE, "env": os.environ | {"CODEMODE_TOKEN": TOKEN}}
    with subprocess.Popen([*serve, "--http", "0"], cwd=root, **settings) as process:
        try:
            url = re.search(rb"http://\S+/mcp", process.stderr.readline())[0].decode()
            headers = {"Authorization": f"Bearer {TOKEN}"}
            async with httpx2.AsyncClient(headers=headers, trust_env=False) as http:
                await listed("HTTP", streamable_http_client(url, http_client=http))
        finally:
            process.terminate()
    return lines


@cache
def public_api():
    names = [line for path, value in exported() for line in describe(path, value)]
    return {*names, *flags(), *exit_codes(), *anyio.run(gateway_tools)}


def test_the_public_api_changes_only_on_purpose():
    pinned = set(PINNED.read_text().splitlines())
    assert (pinned - public_api(), public_api() - pinned) == (set(), set())


if __name__ == "__main__":
    lines = sorted(public_api(), key=lambda line: line.removeprefix("async "))
    PINNED.write_text("\n".join([*lines, ""]))
