import os
import re
import select
import socket
import subprocess
import sys

import pytest
from shells import Shell, needs_landlock, pids_in, python, shell_in, write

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


async def test_nothing_outside_the_root_can_be_written(root, has_mounts):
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


async def test_the_root_the_temporary_folder_and_ordinary_devices_work(root, has_mounts):
    async with shell_in(root) as sh:
        cmd = "mkdir a && echo x > a/f && mv a/f $TMPDIR && cp $TMPDIR/f g && cat g 2> /dev/null"
        assert await sh.output(cmd) == "x\n"
        assert await sh.output("cat > /dev/stderr <<END\nhere\nEND") == "here\n"
        assert await sh.output("stat -c %a $TMPDIR; mktemp > /dev/null") == "700\n"
        await sh.output(python("import os; os.write(os.openpty()[1], b'x')"))
        assert await sh.output("echo a > /dev/stderr; echo b > /dev/tty", tty=True) == "a\r\nb\r\n"


async def test_modes_and_times_outside_change_only_where_confinement_says_so(root, has_mounts):
    before = (file := root.parent / "outside/file").stat()
    assert ("modes" in Workspace(root).confinement) == has_mounts
    async with shell_in(root) as sh:
        await sh.run(f"chmod 666 {file}; touch -d 2001-01-01 {file}")
        await sh.output("touch own; chmod 700 own; ! readlink /proc/$PPID/exe")
    assert (file.stat().st_ctime_ns == before.st_ctime_ns) == has_mounts


PRIVATE = [".ssh/id", "notes.txt", ".cargo/credentials.toml", ".local/share/app/db", ".npmrc"]


async def test_the_home_folders_private_files_are_hidden(root, home, has_mounts):
    write(home, dict.fromkeys(PRIVATE, "token=made-up") | {".cargo/bin/a": "", ".local/bin/a": ""})
    path = f"{home}/.cargo/bin:{home}/.local/bin:{home}/bin:{home}:{root}/bin:/usr/bin:/bin"
    async with shell_in(root, env={"PATH": path}) as sh:
        for name in PRIVATE:
            result = await sh.run(f"cat ~/{name}")
            assert "made-up" not in result["output"]
            assert f"{home / name} is hidden" in result["hint"] and "`readable`" in result["hint"]
        assert "notes" not in (await sh.run("ls -R ~"))["output"]
        await sh.output("mkdir bin; ln -s ~/notes.txt bin/link; ln -s ~ .git")
    (home / "notes.txt").chmod(0o755)
    async with shell_in(root, env={"PATH": path}, readable=["~/.ssh"]) as sh:
        assert await sh.output("cat ~/.ssh/id") == "token=made-up"
        assert (await sh.run("cat bin/link"))["exit_code"] == 1
        assert "`writable`" in (await sh.run("touch ~/.ssh/new"))["hint"]


async def test_a_root_that_is_the_home_folder_hides_its_credentials_or_runs_nothing(
    home, has_mounts
):
    write(home, {".ssh/id": "made-up", "notes": "mine"})
    async with shell_in(home) as sh:
        if has_mounts:
            assert await sh.output("cat .ssh/id notes 2> /dev/null; true") == "mine"
        else:
            assert "Use another root" in await sh.refusal("exec_command", cmd="true")
        patch = "*** Begin Patch\n*** Update File: .ssh/id\n-x\n*** End Patch"
        assert "is private" in (await sh.session.call("apply_patch", patch)).output


async def test_the_login_profile_gives_its_settings_and_no_secret(root, home, has_mounts):
    profile = "export MY_API_KEY=made-up-key COLOUR=blue PATH=$HOME/kit/bin:$PATH"
    write(home, {".profile": profile, "kit/bin/hi": "#!/bin/sh\necho hi $COLOUR $MY_API_KEY"})
    write(root, {"copy": "made-up-key"})
    for readable in [], ["~/.profile"]:
        async with shell_in(root, readable=readable) as sh:
            await sh.output("true")
            assert await sh.output("hi; cat copy", login=True) == "hi blue\n[REDACTED]"
            assert (await sh.run("cat ~/.profile"))["exit_code"] == (0 if readable else 1)


async def test_the_login_profile_runs_nothing_from_the_root(root, home):
    write(home, {".profile": "export SEEN=$(planted)", "private": "made-up"})
    write(root, {"bin/planted": "#!/bin/sh\ncat ~/private"})
    async with shell_in(root, shell="sh", env={"PATH": f"{root}/bin:/usr/bin:/bin"}) as sh:
        assert await sh.output("echo $SEEN", login=True) == "\n"


async def test_a_session_cannot_reach_anothers_temporary_folder(root, has_mounts):
    async with Runtime(Workspace(root).tools()) as runtime:
        first, second = Shell(runtime.session()), Shell(runtime.session())
        folders = [
            await sh.output("echo made-up > $TMPDIR/f; printf $TMPDIR") for sh in (first, second)
        ]
        for sh, theirs in zip((second, first), folders, strict=True):
            result = await sh.run(f"cat {theirs}/f || ls {theirs} || touch {theirs}/new")
            assert result["exit_code"] == 1


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("place", ["outside", "root/data"])
async def test_the_storage_is_hidden(root, place, has_mounts):
    (folder := root.parent / place).mkdir(exist_ok=True)
    search = f"grep -rah made-up {root.parent}"
    async with (
        Workspace(root) as workspace,
        Runtime(workspace.tools()) as early,
        Runtime(workspace.tools(), storage=f"sqlite:///{folder}/cm.db") as runtime,
    ):
        sh = Shell(early.session())
        await runtime.session("a").exec("store('note', 'made-up')")
        if place == "root/data":
            patch = "*** Begin Patch\n*** Delete File: data/cm.db\n*** End Patch"
            assert "is private" in (await sh.session.call("apply_patch", patch)).output
            if not has_mounts:
                assert "Move the storage" in await sh.refusal("exec_command", cmd="true")
                return
        await sh.run(f"echo kept > $TMPDIR/f; mv {folder} moved; rm -f {folder}/cm.db*")
        assert "made-up" not in (await sh.run(search))["output"]
        if (child := os.fork()) == 0:  # SQLite then writes a new log.
            os._exit(0)
        os.waitpid(child, 0)
        await runtime.session("a").exec("store('more', 'made-up')")
        assert "made-up" not in (await sh.run(search))["output"]
        assert await sh.output("cat $TMPDIR/f ../outside/file") == "kept\nintact"
        assert (await runtime.session("a").exec("load('note')")).value == "made-up"


@pytest.mark.parametrize("version", [6, 9])
async def test_nothing_leaves_by_a_socket_until_it_is_granted(root, connect, monkeypatch, version):
    if version > landlock.kernel_version():
        pytest.skip("needs a newer Landlock")
    monkeypatch.setattr(landlock, "kernel_version", lambda: version)
    monkeypatch.chdir(root)  # The path of a socket has to be short.
    with (
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as service,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as log,
    ):
        udp.bind(("127.0.0.1", 0)), service.bind("../service"), service.listen(), log.bind("log")
        sends = [
            "create_server(('127.0.0.1', 0))",
            f"socket(type=SOCK_DGRAM).sendto(b'x', {udp.getsockname()})",
            "socket(AF_UNIX).connect('../service')",
            "socketpair(type=SOCK_DGRAM)[0].sendto(b'x', 'log')",
        ]
        commands = [connect, *(python(f"from socket import *; {send}") for send in sends)]
        async with shell_in(root) as sh:
            assert "no TCP" in sh.session.description
            for cmd in (*commands, connect.replace("socket.socket()", "socket.socket(proto=262)")):
                result = await sh.run(cmd)
                assert "PermissionError" in result["output"] and "`network" in result["hint"]
            await sh.output(python("import asyncio; asyncio.run(asyncio.sleep(0))"))
            own = "s = socket(AF_UNIX); s.bind('own'); s.listen(); socket(AF_UNIX).connect('own')"
            assert (await sh.run(python(f"from socket import *; {own}")))["exit_code"] == (
                version < 9
            )
        assert select.select([udp, service, log], [], [], 0)[0] == []
        async with shell_in(root, writable=["../service"]) as sh:
            assert (await sh.run(commands[3]))["exit_code"] == (version < 9)
        async with shell_in(root, network=True) as sh:
            assert "no TCP" not in sh.session.description
            await sh.output(" && ".join(commands))
            assert (await sh.run("touch ../outside/new"))["exit_code"] == 1


async def test_the_model_reads_the_option_even_if_the_cell_prints_nothing(root, home, has_mounts):
    write(home, {"notes": ""})
    async with Runtime(Workspace(root).tools()) as runtime:
        for cmd, options in {
            "cd ~ && cat ~/notes": ["readable"],
            "echo x > ../outside/file": ["writable"],
            "cat missing": [],
            "echo Permission denied": [],
        }.items():
            result = await runtime.run(f"void await tools.exec_command({{cmd: {cmd!r}}})")
            assert re.findall(r"option `(\w+)", result.text) == options, cmd


@pytest.mark.parametrize(("granted", "may_create"), [("outside", True), ("outside/file", False)])
async def test_more_can_be_made_writable(root, granted, may_create):
    async with shell_in(root, writable=[root.parent / granted]) as sh:
        assert await sh.output("echo new > ../outside/file; cat ../outside/file") == "new\n"
        assert ((await sh.run("touch ../outside/new"))["exit_code"] == 0) == may_create
        assert (await sh.run("touch ../beside"))["exit_code"] == 1


async def test_multiprocessing_works_or_the_model_is_told_what_it_needs(root, has_mounts):
    lock = python("import multiprocessing; multiprocessing.Lock()")
    async with shell_in(root) as sh:
        result = await sh.run(lock)
    assert result["exit_code"] == 0 if has_mounts else "/dev/shm is closed" in result["hint"]
    async with shell_in(root, writable=["/dev/shm"]) as sh:
        await sh.output(lock)


async def test_a_link_in_place_of_a_writable_folder_grants_nothing(root):
    (root / "cache").mkdir()
    async with Runtime(Workspace(root, writable=[root / "cache"]).tools()) as runtime:
        await Shell(runtime.session()).output("rmdir cache; ln -s ../outside cache")
        message = await Shell(runtime.session()).refusal("exec_command", cmd="touch cache/new")
    assert message.endswith("cache has been replaced by a link.")


async def test_a_command_reaches_the_processes_of_its_session_and_no_others(root, has_mounts):
    workspace = Workspace(root)
    assert ("processes" in workspace.confinement) == has_mounts
    async with Runtime(workspace.tools()) as runtime:
        ours, theirs = Shell(runtime.session()), Shell(runtime.session())
        id = await ours.start("echo $$ > pid; exec sleep 600.25")
        (pid,) = await pids_in(root / "pid")
        for target in (pid, os.getpid(), "$(cat pid)"):
            await theirs.output(f"! kill -0 {target} && ! wc -c /proc/{target}/environ")
        listing = "cat /proc/[0-9]*/cmdline 2> /dev/null | tr '\\0' ' '"
        assert "sleep 600.25" in await ours.output(listing)
        seen, host = await theirs.output(listing), " ".join(sys.orig_argv)
        assert ("sleep 600.25" in seen, host in seen) == (not has_mounts, not has_mounts)
        await ours.output("kill $(cat pid)")
        assert (await ours.finish(id))["exit_code"] == 143


async def test_a_server_can_be_stopped_after_the_policy_has_changed(root, home):
    if "processes" not in Workspace(root).confinement:
        pytest.skip("needs a PID namespace")
    write(home, {".profile": "export PATH=$HOME/kit/bin:$PATH", "kit/bin/hi": "#!/bin/sh\n"})
    async with shell_in(root) as sh:
        id = await sh.start("echo $$ > pid; exec sleep 600")
        await pids_in(root / "pid")
        await sh.output("hi && kill $(cat pid)", login=True)
        assert (await sh.finish(id))["exit_code"] == 143


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("place", ["outside", "root"])
async def test_a_running_command_cannot_read_storage_that_opens_later(root, place, has_mounts):
    folder = root.parent / place
    async with shell_in(root) as sh:
        id = await sh.start(f"while read x; do grep -rahc made-up {folder}/cm.db*; done")
        async with Runtime([], storage=f"sqlite:///{folder}/cm.db") as runtime:
            await runtime.session("a").exec("store('note', 'made-up')")
            if not has_mounts:
                assert "opened a storage" in await sh.refusal("write_stdin", session_id=id)
                return
            counts = (await sh.write(id, "\n"))["output"]
            if (child := os.fork()) == 0:  # SQLite then writes a new log.
                os._exit(0)
            os.waitpid(child, 0)
            await runtime.session("a").exec("store('more', 'made-up')")
            counts += (await sh.write(id, "\n"))["output"] + (await sh.finish(id, "\x04"))["output"]
            assert set(counts.split()) == {"0"}


async def test_opting_out_lifts_everything(root, connect):
    assert Workspace(root).confinement >= {"files", "reads", "tcp", "sockets", "signals"}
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
    assert workspace.confinement & {"files", "tcp", "signals"} == enforced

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
