"""Runs the Python blocks of each page in order. `#> ` lines give what a block prints."""

import ast
import inspect
import re
import subprocess
import sys
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def steady(text):
    """Hide what differs from run to run."""
    text = re.sub(r"Wall time \d+\.\d", "Wall time N", text)
    return [line.rstrip() for line in re.sub(r"\bc[0-9a-f]{12}\b", "ID", text).splitlines()]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
async def test_the_examples_print_what_they_say(page, capsys, tmp_path, monkeypatch, request):
    if page.name == "temporal.md":
        await (server := request.getfixturevalue("temporal")).client()
        monkeypatch.setenv("TEMPORAL_ADDRESS", server.address)
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for block in blocks(page):
        code = compile(block, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if block.startswith("# Not run: "):
            continue
        if inspect.iscoroutine(running := eval(code, vars(module))):
            await running
        promised = "".join(re.findall(r"^ *#> ?(.*\n)", block, re.MULTILINE))
        assert steady(capsys.readouterr().out) == steady(promised)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_demo_runs_its_task():
    said = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    assert 'Skipped: There is no customer 13.\n{"Japan":108062.66,' in said
    assert "70 tool calls, of which 1 failed" in said
