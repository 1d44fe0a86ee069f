"""The `Workspace` object, and `--workspace`."""

import json
import os

import pytest
from shells import needs_landlock, once, shell_in
from support import is_running

import codemode
from codemode import Runtime, sync
from codemode.workspace import Endpoint, Workspace

STANDARD = ["exec_command", "write_stdin", "apply_patch", "update_plan", "view_image"]
DAEMON = "tools.exec_command({cmd: 'sleep 600 > /dev/null 2>&1 & echo $!', login: false})"


def names(tools):
    return [tool.name for tool in tools]


def test_a_tool_that_needs_an_endpoint_is_there_only_with_one(tmp_path):
    endpoint = Endpoint("http://127.0.0.1:9", key="a-long-key")
    assert names(Workspace(tmp_path).tools(without=["web__run"])) == STANDARD
    assert names(Workspace(tmp_path, web=endpoint).tools()) == [*STANDARD, "web__run"]
    tools = Workspace(tmp_path, image_gen=endpoint).tools()
    assert names(tools) == [*STANDARD, "image_gen__imagegen"]


def test_a_standard_name_is_taken_unless_it_is_left_out(tmp_path):
    def exec_command(cmd: str) -> str:
        return "mine"

    workspace = Workspace(tmp_path)
    with pytest.raises(ValueError, match="Two tools are named 'exec_command'"):
        Runtime([*workspace.tools(), exec_command])
    tools = [*workspace.tools(without=["exec_command"]), exec_command]
    assert codemode.run("tools.exec_command({cmd: ''})", tools).value == "mine"
    with pytest.raises(ValueError, match="no standard tool 'shell'"):
        workspace.tools(without=["shell"])
    with pytest.raises(TypeError, match="list of names"):
        workspace.tools(without="exec_command")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"root": ""}, "root must not be blank"),
        ({"root": None}, "root must be a string or a path"),
        ({"root": "/no/such"}, "No such file"),
        ({"root": __file__}, "is a file"),
        ({"shell": " "}, "shell must not be blank"),
        ({"shell": "nosh"}, "no shell 'nosh'"),
        ({"shown_shell": ""}, "shown_shell must not be blank"),
        ({"shown_directory": "\t"}, "shown_directory must not be blank"),
        ({"env": {"CI": 1}}, "must be a string"),
        ({"env": {"A=B": ""}}, "with no ="),
        ({"env": ["CI=1"]}, "env maps names"),
        ({"readable": "/tmp"}, "readable is a list of paths"),
        ({"readable": ["/no/such"]}, "readable path '/no/such' cannot be used"),
        ({"writable": "/tmp"}, "list of paths"),
        ({"writable": ["/no/such"]}, "writable path '/no/such' cannot be used"),
        ({"network": "no"}, "True or False"),
        ({"confine": None}, "True or False"),
        ({"web": "https://example.com"}, "web=Endpoint"),
    ],
)
def test_mistakes_raise_at_construction(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Workspace(**{"root": tmp_path, **options})


@pytest.mark.anyio
@once
async def test_what_the_model_is_shown_can_differ_from_what_runs(tmp_path):
    (tmp_path / "src").mkdir()
    async with shell_in(tmp_path, shell="sh", shown_directory="/app", shown_shell="posix") as sh:
        assert "with posix. The working directory is /app;" in sh.session.description
        assert str(tmp_path) not in sh.session.description
        said = await sh.output("pwd; basename $0", workdir="/app/src", shell="posix")
        assert said == f"{tmp_path}/src\nsh\n"


def test_blocking_hosts_end_commands_too(tmp_path):
    workspace = Workspace(tmp_path, confine=False)
    assert not is_running(int(codemode.run(DAEMON, workspace.tools()).value["output"]))
    with sync.Runtime(workspace.tools()) as runtime, runtime.session() as session:
        with workspace:
            pid = int(session.exec(DAEMON).value["output"])
            assert is_running(pid)
        assert not is_running(pid)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_copy_of_the_host_leaves_the_parents_commands_alone(tmp_path):
    with (
        Workspace(tmp_path, confine=False) as workspace,
        sync.Runtime(workspace.tools()) as runtime,
        runtime.session() as session,
    ):
        pid = int(session.exec(DAEMON).value["output"])
        if (child := os.fork()) == 0:
            try:
                workspace.close()
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        cmd = f"test -d $TMPDIR && kill -0 {pid}"
        assert session.call("exec_command", {"cmd": cmd, "login": False}).output["exit_code"] == 0


@needs_landlock
def test_the_command_line_adds_the_tools(command, tmp_path):
    (tmp_path / "repo").mkdir()
    cell = "(await tools.exec_command({cmd: 'pwd', login: false})).output.trim()"
    assert command("run", "-e", cell, "--workspace", "repo").stdout == f"{tmp_path}/repo\n"

    missing = command("types", "--workspace", "nowhere")
    assert (missing.returncode, "'nowhere' cannot be used" in missing.stderr) == (2, True)

    (tmp_path / "mine.py").write_text("def view_image(path: str): ...")
    clash = command("types", "--workspace", "repo", "--tools", "mine.py")
    assert (clash.returncode, "without=['view_image']" in clash.stderr) == (2, True)


def test_the_fuzzer_runs_no_commands_or_patches(command):
    report = json.loads(command("fuzz", "--workspace", ".", "--examples", "1", "--json").stdout)
    skipped = {tool["name"] for tool in report["tools"] if tool["status"] == "skipped"}
    assert skipped == {"exec_command", "write_stdin", "apply_patch", "view_image"}


def test_a_path_under_the_shown_directory_is_in_the_root(tmp_path):
    patch = "*** Begin Patch\n*** Add File: /project/new.txt\n+hello\n*** End Patch"
    with sync.Runtime(Workspace(tmp_path, shown_directory="/project").tools()) as runtime:
        assert runtime.session().call("apply_patch", patch).success
    assert (tmp_path / "new.txt").read_text() == "hello\n"


def test_the_real_name_of_the_root_works_below_the_shown_one(tmp_path):
    (root := tmp_path / "repo").mkdir()
    with sync.Runtime(Workspace(root, shown_directory=tmp_path).tools()) as runtime:
        for path in (root / "real", tmp_path / "shown", f"{root}/folder/"):
            patch = f"*** Begin Patch\n*** Add File: {path}\n*** End Patch"
            call = runtime.session().call("apply_patch", patch)
    assert "is a folder" in call.output
    assert sorted(path.name for path in root.rglob("*")) == ["real", "shown"]


def test_doctor_and_serve_take_a_workspace_alone(command):
    (source,) = json.loads(command("doctor", "--workspace", ".", "--json").stdout)["sources"]
    assert "exec_command" in source["tools"]
    assert command("serve", "--workspace", ".", stdin="").returncode == 0


def test_only_the_tools_that_change_nothing_are_read_only(tmp_path):
    tools = Workspace(tmp_path).tools(without=["view_image"])
    assert names(tool for tool in tools if tool.read_only) == ["update_plan"]
