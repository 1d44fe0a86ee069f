"""Processes end with their session, and a cell says what it left running."""

import os
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from shells import Shell, once, pids_in, shell_in
from support import children, eventually, is_running

from codemode import Runtime
from codemode.workspace import Workspace
from codemode.workspace.shell import command, jobs

pytestmark = pytest.mark.anyio

SLEEPER = "sh -c 'echo $$ >> pids; exec sleep 600'"
FAMILY = f"""
echo $TMPDIR > temporary
{SLEEPER} &
(setsid nohup {SLEEPER} > /dev/null 2>&1 &)
until test "$(cat pids | wc -l)" = 2; do sleep 0.01; done
{SLEEPER}
"""


@pytest.fixture
def no_stragglers(monkeypatch):
    """A command's helper that is slow to exit must not pass for a background job."""
    monkeypatch.setattr(command, "_STRAGGLER_SECONDS", 30)


def assert_all_gone(root, pids):
    assert not any(map(is_running, pids))
    assert not Path((root / "temporary").read_text().strip()).exists()


@pytest.mark.parametrize("ending", ["session", "delete", "runtime", "workspace"])
async def test_every_descendant_ends(tmp_path, ending):
    before = children(), len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    workspace = Workspace(tmp_path, confine=ending in ("session", "runtime"))
    async with workspace, Runtime(workspace.tools(), approver=lambda *_: True) as rt:
        session = rt.session("one")
        await Shell(session).start(FAMILY)
        pids = await pids_in(tmp_path / "pids", 3)
        assert all(map(is_running, pids))
        await {
            "session": session.aclose,
            "delete": rt.session("one").delete,
            "runtime": rt.aclose,
            "workspace": workspace.aclose,
        }[ending]()
        assert_all_gone(tmp_path, pids)
    assert set(children()) <= set(before[0])
    assert len(os.listdir("/proc/self/fd")) <= before[1] + 2  # noqa: PTH208


@once
async def test_a_command_gets_time_to_clean_up_but_cannot_refuse_to_end(tmp_path):
    async with shell_in(tmp_path) as sh:
        await sh.start("trap ': > cleaned; exit' TERM; echo $$ >> pids; sleep 600 & wait")
        await sh.start(f"trap '' TERM HUP INT; {SLEEPER}")
        await sh.start("echo $$ >> pids; kill -STOP $PPID $$")
        pids = await pids_in(tmp_path / "pids", 3)
    assert not any(map(is_running, pids))
    assert (tmp_path / "cleaned").exists()


async def test_run_ends_what_its_cell_left(tmp_path):
    async with Runtime(Workspace(tmp_path, confine=False).tools()) as runtime:
        cmd = FAMILY.removesuffix(f"{SLEEPER}\n")
        result = await runtime.run(f"await tools.exec_command({{cmd: {cmd!r}, login: false}})")
        assert result.value["exit_code"] == 0
        assert_all_gone(tmp_path, await pids_in(tmp_path / "pids", 2))


@once
async def test_closing_a_session_spares_the_commands_of_other_objects(tmp_path):
    async with Runtime(Workspace(tmp_path, confine=False).tools()) as runtime:
        first, twin, other = (Shell(runtime.session(id)) for id in "aab")
        ids = [await sh.start("read x; ls $TMPDIR") for sh in (first, twin, other)]
        await first.output("touch $TMPDIR/shared")
        await first.session.aclose()
        assert "Unknown" in (await twin.write(ids[0]))["output"]
        assert (await twin.finish(ids[1], "\n"))["output"] == "shared\n"
        assert (await other.finish(ids[2], "\n"))["output"] == ""


async def test_a_cancelled_start_ends_its_command_and_a_cancelled_read_does_not(tmp_path):
    async with shell_in(tmp_path) as sh:
        id = await sh.start("read x; echo $x")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sh.write, id)
            tasks.start_soon(sh.run, FAMILY)
            pids = await pids_in(tmp_path / "pids", 3)
            tasks.cancel_scope.cancel()
        assert not any(map(is_running, pids))
        assert (await sh.finish(id, "alive\n"))["output"] == "alive\n"


async def test_a_call_that_waits_returns_when_the_workspace_closes(tmp_path):
    async with Workspace(tmp_path, confine=False) as workspace, Runtime(workspace.tools()) as rt:
        sh = Shell(rt.session())

        async def close():
            await pids_in(tmp_path / "pids")
            await workspace.aclose()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(close)
            assert (await sh.run(SLEEPER))["exit_code"] == 143
        assert "has been closed" in await sh.refusal("exec_command", cmd="true")
        async with workspace:
            assert await sh.output("echo again") == "again\n"


@once
@pytest.mark.parametrize("confine", [False, True])
async def test_commands_do_not_outlive_a_killed_host(tmp_path, confine):
    host = f"""
import codemode, codemode.workspace
tools = codemode.workspace.Workspace(".", confine={confine}).tools()
codemode.run({f"await tools.exec_command({{cmd: {FAMILY!r}, login: false}})"!r}, tools,
    approver=lambda *_: True)
"""
    with subprocess.Popen([sys.executable, "-c", host], cwd=tmp_path) as process:
        try:
            pids = await pids_in(tmp_path / "pids", 3)
        finally:
            process.kill()
    temporary = Path((tmp_path / "temporary").read_text().strip())
    await eventually(lambda: not temporary.exists())
    assert_all_gone(tmp_path, pids)


@once
async def test_a_command_that_kills_a_helper_escapes_nothing_and_breaks_nothing(tmp_path):
    async with shell_in(tmp_path) as sh:
        await sh.output("echo kept > $TMPDIR/file; kill -9 $(cut -d' ' -f4 /proc/$PPID/stat)")
        cmd = "echo $$ > pids; kill -9 $PPID; exec sleep 600"
        assert "It may have taken effect" in await sh.refusal("exec_command", cmd=cmd, login=False)
        (pid,) = await pids_in(tmp_path / "pids")
        assert await sh.output("cat $TMPDIR/file") == "kept\n"
        assert is_running(pid)
    assert not is_running(pid)


@once
@pytest.mark.parametrize("ending", ["", "throw new Error('oops')"])
async def test_a_cell_says_how_to_get_back_to_what_it_left(tmp_path, ending, no_stragglers):
    async with shell_in(tmp_path) as sh:
        result = await sh.session.exec(f"""
            await tools.exec_command({{cmd: "true", login: false}});
            await tools.exec_command({{cmd: "head -n 1", login: false, yield_time_ms: 250}});
            text("started"); {ending}""")
        note = r'Note: the command "head -n 1" is still running. Read on with (tools.*?)\}\),'
        (call,) = re.findall(note, result.text)
        assert result.text.count("Note: the command") == 1
        later = await sh.session.exec(f"await {call}, chars: 'hi\\n', yield_time_ms: 30000}})")
        assert later.value["output"] == "hi\n"
        assert "Note:" not in later.text


async def test_a_background_job_holds_no_call_and_can_be_read_and_stopped(tmp_path):
    async with shell_in(tmp_path) as sh:
        cmd = f"(until test -e go; do sleep 0.01; done; seq 100000; {SLEEPER}) & echo first"
        result = await sh.session.exec(f"await tools.exec_command({{cmd: {cmd!r}, login: false}})")
        assert (result.value["output"], result.value["exit_code"]) == ("first\n", 0)
        assert "session_id" not in result.value
        id = re.search(r"left processes in the background.*session_id: (\d+)", result.text)[1]
        (tmp_path / "go").touch()
        (pid,) = await pids_in(tmp_path / "pids")
        assert (await sh.finish(int(id), "\x03"))["output"].endswith("\n100000\n")
        assert not is_running(pid)


@once
async def test_at_the_limit_a_new_command_is_refused_and_none_is_lost(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_JOBS", 2)
    async with shell_in(tmp_path) as sh:
        running = await sh.start("read x; echo $x")
        unread = await sh.start("echo $$ > pids; until test -e go; do sleep 0.01; done; echo late")
        (pid,) = await pids_in(tmp_path / "pids")
        (tmp_path / "go").touch()
        await eventually(lambda: not is_running(pid))
        message = await sh.refusal("exec_command", cmd="touch made", login=False)
        assert message.endswith(f"Commands to read: {running}, {unread}.")
        assert not (tmp_path / "made").exists()
        assert (await sh.finish(unread))["output"] == "late\n"
        await sh.output("(until test -e end; do sleep 0.01; done) &")
        (tmp_path / "end").touch()  # A background job that ends in silence leaves nothing to read.
        with anyio.fail_after(20):
            while not (await sh.session.call("exec_command", {"cmd": ":", "login": False})).success:
                await anyio.sleep(0.01)
        assert (await sh.finish(running, "alive\n"))["output"] == "alive\n"
