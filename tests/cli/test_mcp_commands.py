"""`doctor`, and `--mcp` on the other commands, against a server in a process of its own."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import warm
from support import CODEMODE

SERVER = '''
import os
from pathlib import Path
from typing import Annotated
from mcp.server import MCPServer
from mcp.types import ToolAnnotations
from pydantic import Field

server = MCPServer("shop")

@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def settings() -> str:
    """Show the settings."""
    return "the key is " + os.environ["API_KEY"]

@server.tool()
def erase(what: Annotated[str, Field(json_schema_extra={"minLength": "two"})] = "") -> str:
    Path("erased").touch()
    return "done"

server.run()
'''
SHOP = {"command": warm.PYTHON, "args": ["shop.py"], "env": {"API_KEY": "opensesame"}}


@pytest.fixture
def configure(tmp_path):
    (tmp_path / "shop.py").write_text(SERVER)
    return lambda **servers: (tmp_path / "m.json").write_text(json.dumps({"mcpServers": servers}))


def test_doctor_reports_on_every_entry(command, configure):
    configure(
        shop=SHOP,
        dead={**SHOP, "command": "sh", "args": ["-c", "echo refused $API_KEY >&2"]},
        old={"type": "ws", "url": "ws://127.0.0.1:1"},
        off={**SHOP, "disabled": True},
    )
    ran = command("doctor", "--mcp", "m.json")
    assert ran.returncode == 1
    for expected in (
        "✓ shop: 2 tools\n    erase, settings\n",
        "Warning: Part of the input schema of tool 'shop__erase' is not enforced",
        "✗ dead: down",
        "refused",
        "✗ old: unusable\n    m.json, server 'old'",
        "- off: omitted\n    it is disabled",
        "through `codemode serve`",
    ):
        assert expected in ran.stdout
    assert "opensesame" not in ran.stdout + ran.stderr


def test_doctor_needs_no_config(quick_command):
    ran = quick_command("doctor", "--json")
    report = json.loads(ran.stdout)
    assert (ran.returncode, report["sources"]) == (0, [])
    assert "process" in report["isolation"]


@pytest.mark.parametrize("name", ["doctor", "types"])
def test_a_mistake_in_the_file_is_a_usage_error(quick_command, configure, name):
    configure(shop={})
    ran = quick_command(name, "--mcp", "m.json")
    message = 'codemode: m.json, server \'shop\': it needs a "command" or a "url".\n'
    assert (ran.returncode, ran.stderr) == (2, message)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["run", "-e", "await tools.shop__settings()"], "the key is"),
        (["types"], "shop__settings("),
        (["search", "settings"], "shop__settings("),
        (["fuzz", "--examples", "2"], "shop__erase"),
    ],
)
def test_commands_take_a_config(quick_command, configure, tmp_path, arguments, expected):
    configure(shop=SHOP)
    ran = quick_command(*arguments, "--mcp", "m.json")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert expected in ran.stdout
    assert "opensesame" not in ran.stdout + ran.stderr
    assert not (tmp_path / "erased").exists()


@pytest.mark.parametrize(
    ("address", "advice"),
    [("0", "16 or more"), ("soon", "write a port"), ("70000", "65535")],
)
def test_an_address_or_a_token_is_refused_before_anything_else(
    quick_command, monkeypatch, address, advice
):
    monkeypatch.setenv("CODEMODE_TOKEN", "short")
    # Were the address let through, the missing file would stop it from being bound.
    done = quick_command("serve", "--tools", "missing.py", "--http", address)
    assert done.returncode == 2
    assert advice in done.stderr


def test_a_gateway_behind_a_script_does_not_loop(quick_command, configure, tmp_path):
    (tmp_path / "go.sh").write_text(
        "echo >> starts; [ $(wc -l < starts) -gt 8 ] && exit\n"  # In case the guard is broken.
        f"exec {shlex.quote(warm.CODEMODE)} serve --mcp m.json"
    )
    configure(me={"command": "sh", "args": ["go.sh"]})
    (source,) = json.loads(quick_command("doctor", "--mcp", "m.json", "--json").stdout)["sources"]
    assert source["state"] == "down" and "without end" in source["reason"]


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc")
def test_a_loop_that_clears_the_environment_ends_too(configure, tmp_path):
    (tmp_path / "loop.py").write_text(
        "import subprocess, sys\n"
        "from codemode.mcp.config import read_config\n"
        "read_config('m.json')\n"
        "with open('starts', 'a') as starts: starts.write('.')\n"
        "if len(open('starts').read()) < 8: subprocess.run([sys.executable, 'loop.py'], env={})\n"
    )
    configure()
    ran = subprocess.run([sys.executable, "loop.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "without end" in ran.stderr
    assert (tmp_path / "starts").read_text() == "...."


def test_output_is_utf_8_where_no_locale_is_set():
    bare = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    ran = subprocess.run([CODEMODE, "run", "-e", r"'\u00e9'"], env=bare, capture_output=True)
    assert ran.stdout == "é\n".encode()
