import os
import shlex
import socket
import subprocess
import sys

import pytest
from shells import Shell, needs_landlock, pids_in, python, shell_in

from codemode import Runtime
from codemode.workspace import Workspace
from codemode.workspace.shell import landlock

pytestmark = [pytest.mark.anyio, needs_landlock]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def root(tmp_path):
    """Beside it is `outside`, with a file."""
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/file").write_text("intact")
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture
def connect():
    """A command that connects to a loopback server."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield python(f"import socket; socket.socket().connect({server.getsockname()})")


async def test_nothing_outside_the_root_can_be_written(root):
    async with shell_in(root) as sh:
        for cmd in [
            "echo x > ../outside/file",
            "echo x >> ../outside/file",
            "touch ../outside/new",
            "mkdir ../outside/new",
            "rm ../outside/file",
            "mv ../outside/file here",
            "ln ../outside/file hard && echo x > hard",
            "ln -s ../outside soft && echo x > soft/file",
            "mknod device c 1 3",
            python("import os; os.truncate('../outside/file', 0)"),
        ]:
            assert (await sh.run(cmd))["exit_code"] != 0, cmd
        assert await sh.output("cat ../outside/*") == "intact"
    assert [path.name for path in (root.parent / "outside").iterdir()] == ["file"]


async def test_the_root_the_temporary_folder_and_ordinary_devices_work(root):
    async with shell_in(root) as sh:
        cmd = "mkdir a && echo x > a/f && mv a/f $TMPDIR && ln $TMPDIR/f g && cat g 2> /dev/null"
        assert await sh.output(cmd) == "x\n"
        assert await sh.output("cat > /dev/stderr <<END\nhere\nEND") == "here\n"
        assert await sh.output("stat -c %a $TMPDIR; mktemp > /dev/null") == "700\n"
        await sh.output(python("import os; os.write(os.openpty()[1], b'x')"))


async def test_everyday_tools_work_with_a_read_only_home(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root.parent / "outside"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    (root / "test_it.py").write_text("def test_it(tmp_path): (tmp_path / 'f').touch()")
    async with shell_in(root, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}) as sh:
        git = "git -c user.name=a -c user.email=a@example.com"
        await sh.output(f"git init && git add . && {git} commit -m first && git gc")
        assert "1 passed in" in await sh.output(f"{shlex.quote(sys.executable)} -m pytest -q")
        await sh.output('mkdir -p "$XDG_CACHE_HOME/pip" "$npm_config_cache"')


async def test_one_session_cannot_write_in_anothers_temporary_folder(root):
    async with Runtime(Workspace(root).tools()) as runtime:
        theirs = await Shell(runtime.session()).output("printf $TMPDIR")
        result = await Shell(runtime.session()).run(f"touch {theirs}/file")
        assert "Permission denied" in result["output"]


async def test_there_is_no_tcp_until_it_is_granted(root, connect):
    listen = python("import socket; socket.create_server(('127.0.0.1', 0))")
    async with shell_in(root) as sh:
        assert "no TCP" in sh.session.description
        multipath = connect.replace("socket.socket()", "socket.socket(proto=262)")
        for cmd in (connect, listen, multipath):
            assert "PermissionError" in (await sh.run(cmd))["output"]
        await sh.output(python("import socket as s; s.socketpair(); s.socket(type=s.SOCK_DGRAM)"))
    async with shell_in(root, network=True) as sh:
        assert "no TCP" not in sh.session.description
        await sh.output(f"{connect} && {listen}")
        assert (await sh.run("touch ../outside/new"))["exit_code"] == 1


@pytest.mark.parametrize(("granted", "may_create"), [("outside", True), ("outside/file", False)])
async def test_more_can_be_made_writable(root, granted, may_create):
    async with shell_in(root, writable=[root.parent / granted]) as sh:
        assert await sh.output("echo new > ../outside/file; cat ../outside/file") == "new\n"
        assert ((await sh.run("touch ../outside/new"))["exit_code"] == 0) == may_create
        assert (await sh.run("touch ../beside"))["exit_code"] == 1


async def test_the_model_is_told_what_multiprocessing_needs(root):
    lock = python("import multiprocessing; multiprocessing.Lock()")
    for writable, fails in ([], True), (["/dev/shm"], False):
        async with shell_in(root, writable=writable) as sh:
            assert ("multiprocessing fails" in sh.session.description) == fails
            assert (await sh.run(lock))["exit_code"] == int(fails)


async def test_a_link_in_place_of_a_writable_folder_grants_nothing(root):
    (root / "cache").mkdir()
    async with Runtime(Workspace(root, writable=[root / "cache"]).tools()) as runtime:
        await Shell(runtime.session()).output("rmdir cache; ln -s ../outside cache")
        message = await Shell(runtime.session()).refusal("exec_command", cmd="touch cache/new")
    assert message.endswith("cache has been replaced by a link.")


async def test_a_command_reaches_the_processes_of_its_session_and_no_others(root):
    async with Runtime(Workspace(root).tools()) as runtime:
        ours, theirs = Shell(runtime.session()), Shell(runtime.session())
        id = await ours.start("echo $$ > pid; exec sleep 600")
        (pid,) = await pids_in(root / "pid")
        for target in (pid, os.getpid()):
            assert "not permitted" in (await theirs.run(f"kill -0 {target}"))["output"]
            assert "denied" in (await theirs.run(f"wc -c /proc/{target}/environ"))["output"]
        await ours.output(f"kill {pid}")
        assert (await ours.finish(id))["exit_code"] == 143


async def test_opting_out_lifts_everything(root, connect):
    assert Workspace(root).confinement == {"files", "tcp", "signals"}
    assert Workspace(root, confine=False).confinement == set()
    async with Runtime(Workspace(root, confine=False).tools()) as runtime:
        await Shell(runtime.session()).output(f"touch ../outside/new && {connect}")


@pytest.mark.parametrize(
    ("version", "network", "enforced", "asks"),
    [
        (0, False, set(), True),
        (1, True, set(), True),
        (2, True, set(), True),
        (3, False, {"files"}, True),
        (3, True, {"files"}, False),
        (4, False, {"files", "tcp"}, False),
    ],
)
async def test_an_older_kernel_enforces_what_it_can_and_asks_for_the_rest(
    root, monkeypatch, version, network, enforced, asks
):
    monkeypatch.setattr(landlock, "kernel_version", lambda: version)
    workspace, asked = Workspace(root, network=network), []
    assert workspace.confinement == enforced

    async def approve(approval, ctx):
        asked.append(approval.tool)
        return True

    async with Runtime(workspace.tools(), approver=approve) as runtime:
        sh = Shell(runtime.session())
        await sh.run("touch inside ../outside/new")
        await sh.write(1)
        await sh.write(1, "rm -r .\n")
    assert asked == (["exec_command", "write_stdin"] if asks else [])
    assert (root / "inside").exists()
    assert (root.parent / "outside/new").exists() == (version == 0)


async def test_without_landlock_or_an_approver_the_cell_pauses(root, monkeypatch):
    monkeypatch.setattr(landlock, "kernel_version", lambda: 0)
    async with Runtime(Workspace(root).tools()) as runtime, runtime.session("a") as session:
        result = await session.exec("await tools.exec_command({cmd: 'touch made', login: false})")
        assert (result.status, (root / "made").exists()) == ("paused", False)
        await session.resume(result.cell_id, approve=[result.approvals[0].id])
        assert (root / "made").exists()


async def test_the_host_is_not_confined(root, connect):
    async with shell_in(root) as sh:
        await sh.output("true")
        subprocess.run(f"touch ../outside/new && {connect}", shell=True, cwd=root, check=True)
    assert (root.parent / "outside/new").exists()
