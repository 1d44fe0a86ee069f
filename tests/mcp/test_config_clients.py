"""The config of each client, and the settings in it that limit a server."""

import json
import sys

import pytest
from mcp_servers import HERE
from test_config import URL, read  # noqa: F401

from codemode import sync
from codemode.mcp import HttpServer, MCPProvider, SseServer
from codemode.mcp.config import ConfigError, clients, read_config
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


def rules(server):
    return " ".join(permission_for(server, tool) for tool in ("a", "b.x", "c"))


def policy(**fields):
    return "[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields.items())


def hook(event, **fields):
    return {"hooks": {event: [fields]}}


CONFIGS = {
    "claude": (".mcp.json", {"mcpServers": {"s": X}}),
    "claude's own": ("home/.claude.json", {"mcpServers": {"s": X}}),
    "codex": (".codex/config.toml", '[mcp_servers.s]\ncommand = "x"'),
    "copilot": ("home/.copilot/mcp-config.json", {"mcpServers": {"s": X}}),
    "cursor": (".cursor/mcp.json", {"mcpServers": {"s": X}}),
    "gemini": (".gemini/settings.json", {"mcpServers": {"s": X}}),
    "opencode": ("opencode.json", {"mcp": {"s": X}, "tools": {"s_c": True}}),
    "vscode": (".vscode/mcp.json", {"servers": {"s": X}}),
    "zed": (".zed/settings.json", {"context_servers": {"s": X}}),
}
CLAUDE, POLICIES = "home/.claude/settings.json", "home/.gemini/policies/mine.toml"
OPENCODE, ZED_FILE = "home/.config/opencode/opencode.json", "home/.config/zed/settings.json"
COPILOT = "home/.copilot/settings.json"
ONLY_A = {
    "default_profile": "p",
    "profiles": {"p": {"context_servers": {"s": {"tools": {"a": True}}}}},
}
FREE, ASKS = "allow allow allow", "ask ask ask"


@pytest.mark.parametrize(
    ("client", "place", "settings", "meant"),
    [
        ("claude", CLAUDE, {"permissions": {"deny": ["mcp__s__b_x"]}}, "allow deny allow"),
        ("claude", CLAUDE, {"permissions": {"deny": ["mcp__*"]}}, "deny deny deny"),
        ("claude", CLAUDE, {"permissions": {"deny": ["mcp__s2", "Read(a)", "a"]}}, FREE),
        ("claude", CLAUDE, {"permissions": {"deny": ["mcp__s__a(n:1)"]}}, "ask allow allow"),
        ("claude", CLAUDE, hook("PreToolUse", matcher="Edit|mcp__.*__a$"), "ask allow allow"),
        ("claude", CLAUDE, hook("PreToolUse", matcher="Edit|Write"), FREE),
        ("claude", CLAUDE, hook("PostToolUse"), FREE),
        ("claude", CLAUDE, hook("PreToolUse", matcher="^mcp__s__b"), "allow ask allow"),
        ("claude", CLAUDE, hook("PreToolUse", matcher="s__(a|b_x)$"), "ask ask allow"),
        ("claude", CLAUDE, hook("PreToolUse", matcher="^(Bash|Edit)$"), FREE),
        ("claude", CLAUDE, hook("PreToolUse", matcher="mcp__t__.*"), FREE),
        ("claude", CLAUDE, hook("PreToolUse", matcher="mcp__s__ab*"), ASKS),
        ("claude", CLAUDE, hook("PermissionRequest", matcher="mcp__s__a"), "ask allow allow"),
        ("codex", ".codex/hooks.json", hook("PreToolUse", matcher="b_x|^Bash"), "allow ask allow"),
        ("copilot", "home/.copilot/hooks/mine.json", hook("preToolUse"), ASKS),
        ("copilot", ".github/hooks/a.json", hook("preToolUse", matcher="s-a"), "ask allow allow"),
        ("copilot", ".github/hooks/a.json", hook("preToolUse", matcher="bash|edit"), FREE),
        ("copilot", ".github/copilot/settings.json", {"disabledMcpServers": ["s"]}, None),
        ("copilot", ".claude/settings.json", {"sandbox": {"enabled": True}}, FREE),
        ("copilot", COPILOT, {"sandbox": {"enabled": True, "sandboxMcpServers": False}}, FREE),
        ("cursor", ".cursor/hooks.json", hook("preToolUse", matcher="MCP:b.x"), "allow ask allow"),
        ("cursor", ".cursor/hooks.json", hook("preToolUse", matcher="Shell|Write"), FREE),
        (
            "gemini",
            "home/.gemini/settings.json",
            hook("BeforeTool", matcher="b_"),
            "allow ask allow",
        ),
        ("gemini", "home/.gemini/settings.json", {"policyPaths": ["~/mine"]}, ASKS),
        ("zed", ZED_FILE, {"agent": {"default_profile": "minimal"}}, ASKS),
        ("zed", ZED_FILE, {"agent": {"default_profile": "write"}}, FREE),
        ("zed", ZED_FILE, {"agent": ONLY_A}, "allow ask ask"),
        ("claude", CLAUDE, {"sandbox": {"enabled": True}}, FREE),  # That is for its shell.
        ("claude", CLAUDE, {"deniedMcpServers": [{"serverCommand": ["x"]}]}, None),
        ("claude", CLAUDE, {"deniedMcpServers": [{"serverCommand": ["x", "-v"]}]}, FREE),
        ("claude", CLAUDE, {"allowedMcpServers": []}, None),
        ("claude", CLAUDE, {"allowedMcpServers": [{"serverName": "s"}, {"serverUrl": "*"}]}, FREE),
        (
            "claude",
            CLAUDE,
            {"allowedMcpServers": [{"serverName": "s"}, {"serverCommand": []}]},
            None,
        ),
        ("claude's own", ".claude/settings.json", {"permissions": {"ask": ["mcp__s"]}}, ASKS),
        ("cursor", CLAUDE, {"permissions": {"deny": ["mcp__s"]}}, FREE),
        ("cursor", ".cursor/cli.json", {"permissions": {"deny": ["Mcp(*:a)"]}}, "deny allow allow"),
        ("cursor", "home/.cursor/permissions.json", {"mcpAllowlist": ["s:a"]}, "allow ask ask"),
        ("cursor", "home/.cursor/hooks.json", hook("beforeMCPExecution", command="x"), ASKS),
        (
            "codex",
            "home/.codex/config.toml",
            'mcp_servers.s.disabled_tools = ["a"]',
            "deny allow allow",
        ),
        ("codex", "home/.codex/config.toml", "mcp_servers.s.enabled = false", None),
        (
            "gemini",
            "home/.gemini/settings.json",
            {"tools": {"exclude": ["mcp_s_a"]}},
            "deny allow allow",
        ),
        ("gemini", "home/.gemini/mcp-server-enablement.json", {"s": {"enabled": False}}, None),
        ("gemini", POLICIES, policy(mcpName="t", decision="deny"), FREE),
        ("gemini", POLICIES, policy(mcpName="s", decision="deny", modes=["plan"]), FREE),
        ("gemini", POLICIES, policy(mcpName="*", decision="deny", argsPattern="rm"), ASKS),
        (
            "gemini",
            POLICIES,
            policy(toolName="mcp_s_a", decision="allow", priority=9)
            + policy(mcpName="s", decision="deny", priority=1),
            "allow deny deny",
        ),
        ("opencode", OPENCODE, {"tools": {"s_*": False}}, "deny deny allow"),
        (
            "opencode",
            OPENCODE,
            {"permissions": [{"action": "s_b_x", "effect": "deny"}]},
            "allow deny allow",
        ),
        ("opencode", OPENCODE, {"permission": {"bash": {"rm *": "deny"}}}, FREE),
        ("opencode", OPENCODE, {"agent": {"plan": {"tools": {"s_a": False}}}}, "ask allow allow"),
        ("opencode", OPENCODE, {"agent": {"plan": {"permission": {"edit": "deny"}}}}, FREE),
        (
            "vscode",
            ".vscode/settings.json",
            {"chat.tools.eligibleForAutoApproval": {"s/a": False}},
            "ask allow allow",
        ),
        ("zed", ZED_FILE, {"agent": {"tool_permissions": ZED}}, "deny ask ask"),
    ],
)
def test_a_rule_holds_wherever_its_client_reads_it(read, tmp_path, client, place, settings, meant):
    def text(content):
        return content if isinstance(content, str) else json.dumps(content)

    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).write_text(text(settings))
    name, config = CONFIGS[client]
    assert list(map(rules, read(text(config), name).values())) == ([meant] if meant else [])


def test_copilots_sandbox_leaves_a_local_server_out(read, tmp_path):
    (tmp_path / COPILOT).parent.mkdir(parents=True)
    (tmp_path / COPILOT).write_text('{"sandbox": {"enabled": true}}')
    assert list(read({"s": X, "t": {"url": URL}}, CONFIGS["copilot"][0])) == ["t"]


@pytest.mark.parametrize(
    ("identity", "runs"),
    [
        ('command = "x"', True),
        ('command = "y"', False),
        ('command = {executable = "x", args = [{match = "prefix", value = "--p"}]}', True),
        ('command = {executable = "x", args = [{match = "regex", expression = "-+p.*"}]}', True),
        ('command = {executable = "x", args = [{match = "regex", expression = "--p"}]}', False),
        ('command = {executable = "x", args = [{match = "exact", value = "--port"}]}', True),
        ('command = {executable = "x", args = []}', False),
        ('url = "x"', False),
    ],
)
def test_codexs_requirements_admit_servers_and_add_hooks(
    read, tmp_path, monkeypatch, identity, runs
):
    file = tmp_path / "requirements.toml"
    file.write_text(f"mcp_servers.s.identity.{identity}\n[[hooks.PreToolUse]]\nmatcher = '__a$'")
    places = clients._PLACES["codex"]._replace(managed=(str(file),))  # In place of /etc/codex.
    monkeypatch.setitem(clients._PLACES, "codex", places)
    config = "".join(f'[mcp_servers.{name}]\ncommand = "x"\nargs = ["--port"]\n' for name in "st")
    found = read(config, ".codex/config.toml").values()
    assert list(map(rules, found)) == ["ask allow allow"] * runs


def test_a_project_can_tighten_the_rules_of_a_home_config_but_not_lift_them(read, tmp_path):
    (tmp_path / "opencode.json").write_text('{"permission": {"s_a": "allow", "s_c": "ask"}}')
    mine = json.dumps({"mcp": {"s": X}, "permission": {"s_a": "deny"}})
    assert rules(read(mine, str(tmp_path / OPENCODE))["s"]) == "deny allow ask"


def test_a_broken_file_of_rules_stops_everything(read, tmp_path):
    (tmp_path / CLAUDE).parent.mkdir(parents=True)
    (tmp_path / CLAUDE).write_text('{"permissions": ')
    with pytest.raises(ConfigError, match=r"rules are in .*settings\.json"):
        read({"s": X}, ".mcp.json")


def test_a_mild_rule_never_lifts_a_stricter_one_from_elsewhere(read):
    entry = X | {
        "trust": False,
        "tools": {"a": {"enabled": False}, "c": {"approval_mode": "approve"}},
    }
    assert rules(read({"s": entry})["s"]) == "deny ask ask"


@pytest.mark.parametrize(
    ("fields", "meant", "warning"),
    [
        ({"trust": False}, ASKS, ""),
        ({"autoApprove": ["a"]}, "allow ask ask", ""),
        ({"disabledTools": ["b_x"]}, "allow deny allow", ""),
        ({"excludedTools": ["a"]}, ASKS, '"excludedTools" cannot be honoured, so each call'),
        ({"allowWrites": False}, ASKS, '"allowWrites" cannot be honoured'),
        ({"default_tools_approval_mode": "promt"}, ASKS, "not understood"),
        ({"sandboxEnabled": False, "autoApprove": [], "trust": True, "readOnly": False}, FREE, ""),
        ({"env_vars": [{"name": "A", "source": "remote"}]}, FREE, "are not set"),
        ({"env": {"A": "$PATH"}}, FREE, "write ${NAME}"),
    ],
)
def test_a_setting_that_cannot_be_honoured_asks(read, caplog, fields, meant, warning):
    assert rules(read({"s": X | fields})["s"]) == meant
    assert warning in caplog.text and len(caplog.messages) == bool(warning)


def test_a_server_that_would_lack_its_sandbox_is_left_out(read, command):
    assert list(read({"s": X | {"sandboxEnabled": True}, "t": {"command": "/no"}})) == ["t"]
    assert '"sandboxEnabled" cannot be honoured' in command("doctor", "--mcp", "mcp.json").stdout


def test_an_approval_mode_pauses_a_call(read):
    entry = {"command": sys.executable, "args": ["-S", str(HERE / "rough_server.py")]}
    servers = read({"s": entry | {"default_tools_approval_mode": "writes"}})
    with sync.Runtime(providers=[MCPProvider(servers)]) as runtime, runtime.session() as session:
        result = session.exec("await tools.s__reply({content: []}); await tools.s__die()")
    assert [approval.tool for approval in result.approvals] == ["s__die"]


def test_entries_as_people_type_them(read):
    entries = {
        "notes": {"type": " local ", "command": "notes\xa0--stdio"},
        "my-notes": X,
        "crm": {"url": URL, "oauth": {"callbackPort": 8123.0}},
    }
    text = json.dumps({"mcp": {"excluded": ["my_notes"]}, "mcpServers": entries})
    notes, crm = read(text, "settings.json").values()
    assert notes.args == ["--stdio"]
    assert crm.auth.redirect_uri == "http://localhost:8123/callback"


SERVERS, LOCAL = {"mcpServers": {"s": X}}, {"mcp": {"s": {"type": "local", "command": ["x"]}}}
DENY, OFF = {"permissions": {"deny": ["mcp__s__drop"]}}, {"tools": {"s_drop": False}}
TOML = '[mcp_servers.s]\ncommand = "x"', '[mcp_servers.s]\ndisabled_tools = ["drop"]'
FAR_RULES = [
    ("repo/.claude/mcp.json", SERVERS, "repo/.claude/settings.json", DENY),
    ("repo/.mcp.json", SERVERS, "repo/here/.claude/settings.json", DENY),
    ("CODEX_HOME/config.toml", TOML[0], "repo/.codex/config.toml", TOML[1]),
    ("repo/here/opencode.json", LOCAL, "repo/opencode.json", OFF),
    ("repo/opencode.json", LOCAL, "HOME/.opencode/opencode.jsonc", OFF),
    ("repo/opencode.json", LOCAL, "XDG_CONFIG_HOME/opencode/config.json", OFF),
    ("repo/opencode.json", LOCAL, "OPENCODE_CONFIG", OFF),
    ("repo/.cursor/mcp.json", SERVERS, "XDG_CONFIG_HOME/cursor/cli-config.json", DENY),
    (".gemini/settings.json", SERVERS, "GEMINI_CLI_SYSTEM_SETTINGS_PATH", {"excludeTools": "drop"}),
    ("own.json", SERVERS, "own.json", SERVERS | {"disallowedTools": ["mcp__s__drop"]}),
]


@pytest.mark.parametrize("files", [*FAR_RULES, ("far/.mcp.json", SERVERS, *FAR_RULES[0][2:])])
def test_rules_hold_up_to_the_repositorys_top_and_where_variables_say(tmp_path, monkeypatch, files):
    for folder in ".git", "here":
        (tmp_path / "repo" / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "repo/here")
    for name, content in files[:2], files[2:]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        if (top := name.partition("/")[0]).isupper():
            monkeypatch.setenv(top, str(tmp_path / top))
    server = read_config(tmp_path / files[0])["s"]
    meant = "deny" if files in FAR_RULES else "allow"
    assert [permission_for(server, tool) for tool in ("drop", "read")] == [meant, "allow"]


def test_other_clients_words_for_a_limit_fail_closed(read):
    servers = read({"off": X | {"isActive": False}, "few": X | {"toolFilter": {"allowed": ["a"]}}})
    assert list(servers) == ["few"] and permission_for(servers["few"], "b") == "ask"
