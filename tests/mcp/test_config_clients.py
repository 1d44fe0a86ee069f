"""The config of each client, and the settings in it that limit a server."""

import json
import sys

import pytest
from mcp_servers import HERE
from test_config import URL, read  # noqa: F401

from codemode import sync
from codemode.mcp import HttpServer, MCPProvider, SseServer
from codemode.mcp.config import read_config
from codemode.mcp.servers import permission_for

# ruff: noqa: F811
X = {"command": "x"}
FORMS = {
    ".gemini/settings.json": """{"mcpServers": {"s": {
        "command": "notes", "args": ["-v", "a b"], "env": {"T": "$MINE"}, "cwd": ".",},},}""",
    ".copilot/mcp-config.json": """{"mcpServers": {"s": {"type": "local", "tools": ["*"],
        "command": "notes", "args": ["-v", "a b"], "env": {"T": "$MINE"}}}}""",
    "opencode.jsonc": """{"mcp": {"s": {"type": "local", // Mine.
        "command": ["notes", "-v", "a b",], "environment": {"T": "{env:MINE}"}}}}""",
    ".opencode/opencode.json": """{"mcp": {"servers": {"s": {"type": "local",
        "command": ["notes", "-v", "a b"], "environment": {"T": "{file:../t.txt}"}}}}}""",
    ".zed/settings.json": """// Zed's settings
        {"context_servers": {"s": {"command": "notes",
        "args": ["-v", "a b"], "env": {"T": "1"}}}}""",
    ".zed/old.json": """{"context_servers": {"s": {"settings": {},
        "command": {"path": "notes", "args": ["-v", "a b"], "env": {"T": "1"}}}}}""",
    ".codex/config.toml": """[mcp_servers.s] # Mine.
        command = "notes"
        args = ["-v", "a b",]
        env_vars = ["UNSET", {name = "T", source = "local"}]""",
    ".cursor/mcp.json": """{"mcpServers": {"s": {"command": "T=${MINE} notes -v 'a b'"}}}""",
}


@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_server(
    read, tmp_path, monkeypatch, caplog, name, line_end, encoding
):
    for variable in ("MINE", "T"):
        monkeypatch.setenv(variable, "1")
    (tmp_path / "t.txt").write_text("1\n")
    s = read(FORMS[name].replace("\n", line_end), name, encoding)["s"]
    assert (s.command, s.args, s.env["T"], s.cwd) == ("notes", ["-v", "a b"], "1", tmp_path)
    assert permission_for(s, "any") == "allow" and not caplog.messages


def test_a_path_with_spaces_is_no_command_line(read, tmp_path, monkeypatch):
    (tmp_path / "my server").touch()
    monkeypatch.setenv("DIR", "a b")
    servers = read({"a": {"command": "./my server"}, "b": {"command": "${DIR}/x -v", "args": [1]}})
    assert [(s.command, s.args) for s in servers.values()] == [
        ("./my server", []),
        ("a b/x", ["-v", "1"]),
    ]


def test_remote_types(read):
    servers = read({"a": {"type": "sse", "url": URL}, "b": {"type": "remote", "url": URL}})
    assert list(map(type, servers.values())) == [SseServer, HttpServer]


def test_a_dollar_that_names_no_variable_stays(read):
    servers = read({"s": {**X, "args": ["pa$$word", "$1"]}}, ".gemini/settings.json")
    assert servers["s"].args == ["pa$$word", "$1"]


CODEX = {
    "default_tools_approval_mode": "prompt",
    "tools": {"a": {"approval_mode": "approve"}, "b": {"approval_mode": "writes"}},
}
ZED = {
    "default": "confirm",
    "tools": {"mcp:s:a": {"default": "deny"}, "mcp:t:b": {"default": "deny"}},
}


@pytest.mark.parametrize(
    ("root", "meant"),
    [
        ({"mcp_servers": {"s": X | CODEX}}, "allow ask_writes ask"),
        ({"mcpServers": {"s": X | {"tools": ["a"]}}}, "allow deny deny"),
        ({"mcpServers": {"s": X | {"tools": "a, b"}}}, "allow allow deny"),
        ({"mcpServers": {"s": X | {"tools": []}}}, "deny deny deny"),
        ({"mcpServers": {"s": X}, "tools": {"exclude": ["s__a", "b"]}}, "deny deny allow"),
        ({"mcp": {"s": X}, "tools": {"s*": False, "s_b": True}}, "deny allow deny"),
        ({"mcp": {"s": X}, "permission": {"*_a": "ask", "t_*": "deny"}}, "ask allow allow"),
        ({"mcp": {"s": X}, "permission": "ask"}, "ask ask ask"),
        ({"context_servers": {"s": X}, "agent": {"tool_permissions": ZED}}, "deny ask ask"),
    ],
)
def test_rules_for_tools_are_honoured(read, caplog, root, meant):
    server = read(json.dumps(root))["s"]
    assert " ".join(permission_for(server, tool) for tool in "abc") == meant and not caplog.messages


def test_claude_codes_rules_are_beside_its_config(read, tmp_path):
    rules = {"deny": ["mcp__s__a", "Bash(rm:*)"], "ask": ["mcp__s"]}
    (tmp_path / ".claude").mkdir()
    settings = {"permissions": rules, "disabledMcpjsonServers": ["off"]}
    (tmp_path / ".claude/settings.local.json").write_text(json.dumps(settings))
    (server,) = read({"s": X, "off": X}, ".mcp.json").values()
    assert [permission_for(server, tool) for tool in "ab"] == ["deny", "ask"]


@pytest.mark.parametrize("lists", [{"excluded": ["OFF"]}, {"excluded": "off"}, {"allowed": ["on"]}])
def test_geminis_lists_of_servers(read, lists):
    assert list(read(json.dumps({"mcp": lists, "mcpServers": {"on": X, "off": X}}))) == ["on"]


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"sandboxEnabled": True}, '"sandboxEnabled" is not honoured'),
        ({"excludedTools": ["a"]}, '"excludedTools" is not honoured'),
        ({"trust": False}, '"trust": false is not honoured'),
        ({"default_tools_approval_mode": "promt"}, "each call of them needs approval"),
        ({"env_vars": [{"name": "A", "source": "remote"}]}, "are not set"),
        ({"env": {"A": "$PATH"}}, "write ${NAME}"),
    ],
)
def test_a_setting_that_is_not_honoured_gets_a_warning(read, caplog, fields, warning):
    read({"s": X | fields, "quiet": X | {"sandboxEnabled": False, "autoApprove": []}})
    (message,) = caplog.messages
    assert "server 's'" in message and warning in message


def test_doctor_warns_too_even_of_a_server_that_is_down(read, command):
    read({"s": {"command": "/no/such/server", "sandboxEnabled": True}})
    assert 'Warning: "sandboxEnabled" is not' in command("doctor", "--mcp", "mcp.json").stdout


def test_an_approval_mode_pauses_a_call(read):
    entry = {"command": sys.executable, "args": ["-S", str(HERE / "rough_server.py")]}
    servers = read({"s": entry | {"default_tools_approval_mode": "writes"}})
    with sync.Runtime(providers=[MCPProvider(servers)]) as runtime, runtime.session() as session:
        result = session.exec("await tools.s__reply({content: []}); await tools.s__die()")
    assert [approval.tool for approval in result.approvals] == ["s__die"]


def test_entries_as_people_type_them(tmp_path, caplog):
    entries = {
        "my-notes": {"type": " local ", "command": "notes\xa0--stdio"},
        "crm": {"url": "http://127.0.0.1:1/mcp", "oauth": {"callbackPort": 8123.0}},
    }
    path = tmp_path / "settings.json"
    path.write_text(json.dumps({"mcp": {"excluded": ["my_notes"]}, "mcpServers": entries}))
    servers = read_config(path)
    assert servers["my-notes"].args == ["--stdio"] and "nearly this one" in caplog.text
    assert servers["crm"].auth.redirect_uri == "http://localhost:8123/callback"
