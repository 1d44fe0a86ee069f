"""Follows each page as a reader would, from top to bottom.

A block whose first line is a comment with a file's name is saved as that file. Any other Python
block is run, and its `#> ` lines give what it prints. A `console` block is a command and what it
prints, where `...` stands for any text.
"""

import ast
import inspect
import os
import re
import subprocess
import sys
import types
from pathlib import Path

import mcp.client.stdio  # noqa: F401 (It keeps sys.stderr, so a test must not import it first.)
import pytest

import codemode

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


def name_of(page):
    return str(page.relative_to(ROOT))


def blocks(page):
    return re.findall(r"(?ms)^```(python|js|console)\n(.*?)^```$", page.read_text())


def steady(text):
    """Hide what differs from run to run."""
    text = re.sub(r"Wall time \d+\.\d", "Wall time N", text)
    return [line.rstrip() for line in re.sub(r"\bc[0-9a-f]{12}\b", "ID", text).splitlines()]


def check_command(block):
    command, _, promised = block.removeprefix("$ ").partition("\n")
    ran = subprocess.run(command, shell=True, capture_output=True, text=True)
    pattern = ".*".join(map(re.escape, "\n".join(steady(promised)).split("...")))
    assert re.fullmatch(pattern, "\n".join(steady(ran.stdout)), re.DOTALL), ran.stdout + ran.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=name_of)
async def test_the_examples_print_what_they_say(page, capsys, tmp_path, monkeypatch, request):
    if page.name == "temporal.md":
        await (server := request.getfixturevalue("temporal")).client()
        monkeypatch.setenv("TEMPORAL_ADDRESS", server.address)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:langsmith_plugin")  # It is slow to import.
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for language, block in blocks(page):
        if named := re.match(r"(?:#|//) (\w+\.\w+)\n", block):
            Path(named[1]).write_text(block)
        elif language == "console":
            check_command(block)
        elif language == "python":
            code = compile(block, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            if block.startswith("# Not run: "):
                continue
            if inspect.iscoroutine(running := eval(code, vars(module))):
                await running
            promised = "".join(re.findall(r"^ *#> ?(.*\n)", block, re.MULTILINE))
            assert steady(capsys.readouterr().out) == steady(promised)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_site_lists_every_page():
    listed = set(re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text()))
    pages = {str(page.relative_to(ROOT / "docs")) for page in (ROOT / "docs").rglob("*.md")}
    assert pages - listed == set()


def test_the_api_reference_has_every_name_of_the_package():
    pages = "".join(page.read_text() for page in (ROOT / "docs/api").iterdir())
    assert set(codemode.__all__) - set(re.findall(r"(?m)^::: codemode\.(\w+)$", pages)) == set()


def test_the_demo_runs_its_task():
    said = subprocess.check_output([sys.executable, ROOT / "examples/demo.py"], text=True)
    assert 'Skipped: There is no customer 13.\n{"Japan":108062.66,' in said
    assert "70 tool calls, of which 1 failed" in said
