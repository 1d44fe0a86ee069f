"""Each module and command that needs an extra, in a Python that has none of them."""

import json
import subprocess
import sys

import pytest

PROBE = """
import io, json, sys
from contextlib import redirect_stderr, redirect_stdout

packages = '''agents anthropic dotenv httpx2 hypothesis hypothesis_jsonschema jsonschema langchain
    langchain_core langgraph mcp mcp_types openai opentelemetry psycopg pydantic_ai pytest
    referencing sse_starlette starlette uvicorn'''
sys.modules.update(dict.fromkeys(packages.split()))

from codemode.cli import main

def attempt(use):
    with redirect_stderr(io.StringIO()) as told, redirect_stdout(told):
        if use.startswith("codemode "):
            return [main(use.split()[1:]), told.getvalue()]
        try:
            exec(use, {})
        except ImportError as error:
            return [2, f"codemode: {error}\\n"]
        return [0, ""]

print(json.dumps({use: attempt(use) for use in sys.argv[1:]}))
"""
AGENT = "codemode agent Go --base-url http://127.0.0.1:1 --model"  # No client is ever made.
USES = {
    "import codemode.agent, codemode.formats, codemode.integrations, codemode.mcp.config": None,
    "codemode doctor --tools mine.py": None,
    "codemode run -e 1": None,
    "import codemode.integrations.langchain": "langchain",
    "import codemode.integrations.openai_agents": "openai-agents",
    "import codemode.integrations.pydantic_ai": "pydantic-ai",
    "from codemode.agent import *; AnthropicModel('m')": "anthropic",
    "from codemode.agent import *; ChatModel('m')": "openai",
    "from codemode.agent import *; ResponsesModel('m')": "openai",
    "from codemode.mcp import *; MCPProvider.from_config('m.json')": "mcp",
    "codemode run -e 1 --mcp m.json": "mcp",
    "codemode types --mcp dotenv.json": "mcp",
    "codemode doctor --mcp m.json": "mcp",
    "codemode serve --tools mine.py": "mcp",
    "codemode serve --tools mine.py --http 0": "mcp",
    "import codemode.openapi": "openapi",
    "codemode types --openapi api.yaml": "openapi",
    "codemode fuzz --tools mine.py": "testing",
    "codemode trace chat --storage postgresql:///unused": "postgres",
    f"{AGENT} anthropic:m": "anthropic",
    f"{AGENT} openai:m": "openai",
}


def test_a_missing_extra_says_what_to_install(tmp_path):
    (tmp_path / "mine.py").write_text("def ping() -> None: ...")
    (tmp_path / "m.json").write_text('{"s": {"command": "true"}}')
    (tmp_path / "dotenv.json").write_text('{"s": {"command": "true", "envFile": ".env"}}')
    probe = [sys.executable, "-c", PROBE, *USES]
    outcomes = json.loads(subprocess.check_output(probe, cwd=tmp_path, stdin=subprocess.DEVNULL))
    for use, extra in USES.items():
        code, told = outcomes[use]
        assert code == (2 if extra else 0), (use, told)
        if extra:
            assert told.startswith("codemode: This needs "), (use, told)
            assert told.endswith(f'pip install ".[{extra}]"\n'), (use, told)


def test_a_package_of_the_wrong_version_is_named(monkeypatch):
    openai = pytest.importorskip("openai")
    from codemode.agent import ChatModel

    monkeypatch.delattr(openai, "AsyncOpenAI")
    with pytest.raises(ImportError, match=r"another version of openai .*AsyncOpenAI.*\.\[openai\]"):
        ChatModel("m")
