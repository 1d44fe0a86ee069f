import json
import os
import traceback

import pytest

from codemode.mcp.config import ConfigError, read_config

URL = "http://127.0.0.1:1/mcp"  # Only ever parsed.
KEY = "a1b2c3d4e5f6a7b8c9d0e1f2"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("UNSET", "XDG_CONFIG_HOME", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)

    def read_file(content, name="mcp.json", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str) else json.dumps({"mcpServers": content})
        path.write_bytes(text.encode(encoding))
        return read_config(name)

    return read_file


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_vs_code(read, tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("CODEMODE_INPUT_API_KEY", "opensesame")
    (tmp_path / ".env").write_text("# Mine\nexport A='from file'\nB=loses\n")
    text = """// Don't "quote\r
    { "inputs": [{"id": "api-key"}, {"id": "size", "default": "9"},],
      "servers": { /* one,
        two */ "s": {"type": "stdio", "command": "x", "envFile": "${workspaceFolder}${/}.env",
        "args": ["a//b", "/*é*/,]", "${input:size}", 80, // The port.
        ], "env": {"B": "${input:api-key}"},},},}"""
    server = read(text, ".vscode/mcp.json", encoding)["s"]
    assert (server.args, server.cwd) == (["a//b", "/*é*/,]", "9", "80"], tmp_path)
    assert (server.env["A"], server.env["B"]) == ("from file", "opensesame")


def test_codex(read, monkeypatch):
    monkeypatch.setenv("MINE", "opensesame")
    text = f"""
    model = "any"
    [mcp_servers.local]
    command = "x"
    args = ["${{MINE}}"]
    env_vars = ["MINE", "UNSET"]
    enabled_tools = ["a*"]
    disabled_tools = ["b"]
    startup_timeout_sec = 5
    tool_timeout_sec = 7.5
    [mcp_servers.remote]
    url = "{URL}"
    bearer_token_env_var = "MINE"
    http_headers = {{ A = "1" }}
    env_http_headers = {{ B = "MINE", C = "UNSET" }}
    [mcp_servers.off]
    enabled = false
    """
    local, remote = read(text, "config.toml").values()
    assert (local.args, local.env["MINE"]) == (["${MINE}"], "opensesame")
    assert (local.include, local.exclude) == (["a[*]"], ["b"])
    assert (local.startup_seconds, local.call_seconds) == (5, 7.5)
    assert remote.headers == {"A": "1", "B": "opensesame", "Authorization": "Bearer opensesame"}


def test_a_pasted_no_break_space_is_named(read):
    with pytest.raises(ConfigError, match=r"TOML.*line 2, column 10.*U\+00A0"):
        read('[mcp_servers.s]\ncommand =\xa0"x"', "config.toml")


def test_claude_code_adds_the_servers_of_this_project(read, tmp_path):
    entry = {"command": "x", "timeout": "90000"}
    here = {"mcpServers": {"here": entry}, "disabledMcpServers": ["off"]}
    projects = {str(tmp_path): here, "/other": {"mcpServers": {"there": entry}}}
    servers = read(json.dumps({"mcpServers": {"all": entry, "off": entry}, "projects": projects}))
    assert {name: s.call_seconds for name, s in servers.items()} == {"all": 90, "here": 90}


def test_claude_desktop_expands_nothing(read):
    servers = read({"s": {"command": "x", "args": ["${UNSET}"]}}, "claude_desktop_config.json")
    assert servers["s"].args == ["${UNSET}"]


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("${A}-${env:A}", "1-1"),
        ("${UNSET:-x}${EMPTY:-y}${A:-z}${UNSET:-}", "xy1"),
        ("${UNSET:-${A}/b}", "1/b"),
        ("${NESTED}", "${A}"),
        ("$A ${1} ${A%x} ${", "$A ${1} ${A%x} ${"),
        ("Authorization:${OWN}", "Authorization:${OWN}"),
    ],
)
def test_variables(read, monkeypatch, written, meant):
    for name, value in {"A": "1", "EMPTY": "", "NESTED": "${A}"}.items():
        monkeypatch.setenv(name, value)
    assert read({"s": {"command": "x", "args": [written], "env": {"OWN": "2"}}})["s"].args == [
        meant
    ]


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ({"command": "${UNSET}"}, "UNSET is not set"),
        ({"command": "x", "env": {"A": "${input:my-key}"}}, "Set CODEMODE_INPUT_MY_KEY"),
        ({"command": "${command:pick}"}, "only an editor"),
        ({"command": "x", "envFile": "none.env"}, "No such file"),
        ({"type": "ws", "url": URL}, '"type" is not supported'),
        ({"command": "x", "args": "-v"}, "list of strings"),
        ({"command": "cd a && x"}, "needs a shell"),
        ({"command": "x 'a"}, "not closed"),
        ({"source": "extension", "settings": {}}, "only Zed"),
    ],
)
def test_an_entry_that_cannot_work_here_leaves_the_others(read, caplog, entry, fault):
    assert list(read({"bad": entry, "good": {"url": URL}})) == ["good"]
    (message,) = caplog.messages
    assert "mcp.json, server 'bad'" in message and fault in message
    with pytest.raises(ConfigError, match=fault):
        read({"bad": entry})
    assert read({"bad": {**entry, "disabled": True}}) == {}


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("", "is empty"),
        ("```json\n{}\n```", "Markdown fence"),
        ("[]", "must hold an object"),
        ('{"name": "hunter2"}', "lists no servers"),
        ('{"servers": ["hunter2"]}', '"servers" must be an object'),
        ('/*\n*/{"a": "hunter2" "b"}', "line 2, column 19"),
        ('{"a": "C:\\hunter2"}', "backslash twice"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ({"s": "hunter2"}, "server 's': it must be an object"),
        ({"s": {}}, 'needs a "command" or a "url"'),
        ({"s": {"command": "x", "url": URL}}, "both"),
        ({"s": {"command": [["hunter2"]]}}, '"command" must be a string'),
        ({"s": {"command": "x", "env": {"A": ["hunter2"]}}}, "'A' in \"env\""),
        ({"s": {"command": "x", "env": {"A=hunter2": ""}}}, 'a name in "env"'),
        ({"s": {"command": "x", "disabled": "no"}}, "true or false"),
        ({"s": {"command": "x", "timeout": -1}}, "positive number"),
        ({"s": {"url": "http://me:hunter2"}}, '"url" must be'),
        ({"s": {"url": URL, "headers": {"A": "hunter2\r\nB: c"}}}, "one line"),
        ({"s": {"url": URL, "bearer_token_env_var": "hunter2"}}, "name of a variable"),
    ],
)
def test_an_error_names_the_file_and_the_fault_but_no_value(read, content, fault):
    with pytest.raises(ConfigError, match=rf"^mcp\.json.*{fault}") as caught:
        read(content)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"GITHUB_TOKEN": "opensesame"}},
        {"command": "x", "env": {"PGPASSWORD": "opensesame"}},
        {"command": "x", "env": {"DB": "postgres://me:opensesame@localhost/db"}},
        {"command": "x", "env": {"DB": "Server=a;Password=opensesame;"}},
        {"command": "x", "env": {"HEADERS": '{"Authorization": "Bearer opensesame"}'}},
        {"command": "x", "args": ["--apiKey", "opensesame"]},
        {"command": "x", "args": ["--token=opensesame"]},
        {"command": "x", "args": ["at-${MY_TOKEN}"]},
        {"url": URL, "headers": {"Authorization": "Bearer opensesame"}},
        {"url": URL, "headers": {"X-Api-Key": "opensesame"}},
        {"url": f"{URL}?a=b&api_key=opensesame"},
        {"url": "http://me:open%73esame@127.0.0.1:1/"},
    ],
)
def test_secrets_are_marked(read, monkeypatch, entry):
    monkeypatch.setenv("MY_TOKEN", "opensesame")
    server = read({"s": entry})["s"]
    assert "opensesame" in server.secrets
    assert "opensesame" not in repr(server)


@pytest.mark.parametrize(
    "entry",
    [{"command": "x", "args": [KEY]}, {"command": "x", "env": {"A": KEY}}, {"url": f"{URL}/{KEY}"}],
)
def test_a_key_is_marked_under_any_name(read, entry):
    assert read({"s": entry})["s"].secrets == (KEY,)


def test_an_input_is_a_secret_if_it_says_so(read, monkeypatch):
    monkeypatch.setenv("CODEMODE_INPUT_LOGIN", "opensesame")
    inputs = [{"id": "login", "password": True}, {"id": "team", "default": "platform-team"}]
    entry = {"command": "x", "args": ["${input:login}", "${input:team}"]}
    server = read(json.dumps({"inputs": inputs, "servers": {"s": entry}}))["s"]
    assert server.secrets == ("opensesame",)


@pytest.mark.parametrize(
    ("name", "fields", "seconds"),
    [
        ("cline_mcp_settings.json", {"timeout": 3600}, 3600),
        (".roo/mcp.json", {"timeout": 1800}, 1800),
        ("mcp.json", {"timeout": 1800, "autoApprove": []}, 1800),
        ("mcp.json", {"timeout": 60_000, "autoApprove": []}, 60),
        (".mcp.json", {"timeout": 2000}, 2),
    ],
)
def test_a_time_out_is_in_its_clients_unit(read, name, fields, seconds):
    assert read({"s": {"command": "x", **fields}}, name)["s"].call_seconds == seconds


def test_settings_are_not_marked(read, monkeypatch, tmp_path):
    monkeypatch.setenv("REPO", str(tmp_path))
    monkeypatch.setenv("PORT", "8080")
    env = {"MAX_TOKENS": "4096", "AUTH_MODE": "oauth", "USE_AUTH": "true", "AUTHOR": "Someone"}
    monkeypatch.setenv("ORG", "acme-widgets")
    env |= {"JIRA_PROJECT_KEY": "PLAT", "OWNER": "${ORG}", "BASE_ID": KEY}
    tenant = "0a1b2c3d-4e5f-6a7b-8c9d-0e1f2a3b4c5d"
    env |= {"TENANT": tenant, "AUTHORITY": f"http://{KEY}.localhost/{tenant}"}
    args = ["@modelcontextprotocol/server-sequential-thinking", "${REPO}", "${PORT}"]
    args += [f"image@sha256:{KEY}", "--project-id", KEY]
    assert read({"s": {"command": "x", "args": args, "env": env}})["s"].secrets == ()


@pytest.mark.parametrize(
    "line",
    [
        ["/bin/codemode", "serve", "--mcp", "mcp.json"],
        ["uvx", "codemode[mcp]@1", "serve", "--mcp=${workspaceFolder}/mcp.json"],
        ["python", "-m", "codemode", "serve", "--tools", "t.py", "--mcp", "./mcp.json"],
        ["sh", "-c", "cd . && exec codemode serve --mcp 'mcp.json'"],
    ],
)
def test_the_gateway_itself_is_left_out(read, caplog, line):
    other = {"command": "codemode", "args": ["serve", "--mcp", os.devnull]}
    assert list(read({"me": {"command": line[0], "args": line[1:]}, "other": other})) == ["other"]
    assert not caplog.messages
