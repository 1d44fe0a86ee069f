"""The sandbox starts, and says what it could not apply, in the places where people deploy."""

import errno
import json
import os
import platform
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from support import children, eventually

import codemode
from codemode import Runtime, SandboxError
from codemode._core.sandbox.host import pool
from codemode._core.sandbox.protocol import KILL
from codemode._core.util import processes
from codemode.workspace import Workspace

pytestmark = pytest.mark.anyio

ECHO = "(await tools.exec_command({cmd: 'echo hi', login: false})).output"

REFUSING_HOST = """
import codemode, ctypes, json, sys
from codemode._core.util import bpf
from codemode._core.sandbox.host import pool

steps = [(bpf.LOAD, bpf.NUMBER), *((bpf.IF_EQUAL, int(n), "no", None) for n in sys.argv[1:])]
steps += [(bpf.RETURN, bpf.ALLOW), "no", (bpf.RETURN, bpf.FAIL_WITH | 1)]
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == prctl(22, 2, ctypes.byref(bpf.Filter(bpf.assemble(steps)))) == 0
with codemode.sync.Runtime() as runtime:
    print(json.dumps([runtime.run("6 * 7").value, sorted(pool.FULL_ISOLATION - runtime.isolation)]))
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the numbers are those of x86-64")
@pytest.mark.parametrize(
    ("refused", "missing"),
    [
        ({"prctl": 157}, ["fork", "parent_death", "seccomp"]),  # As on AWS Lambda.
        ({"setitimer": 38, "setpriority": 141}, ["cpu_timer"]),
        ({"setrlimit": 160, "prlimit64": 302}, ["rlimits"]),
    ],
    ids=str,
)
def test_cells_run_where_system_calls_are_refused_and_isolation_says_so(refused, missing):
    command = [sys.executable, "-c", REFUSING_HOST, *map(str, refused.values())]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == json.dumps([42, missing]) + "\n", done.stderr
    assert ("may overrun" in done.stderr) == ("prctl" not in refused)


@pytest.mark.parametrize("isolation", ["full", "spawn"])
async def test_an_interpreter_gets_the_library_path_that_it_needs(isolation, tmp_path, monkeypatch):
    python = tmp_path / "python"
    check = f'[ "$LD_LIBRARY_PATH" = "{tmp_path}/lib" ] && [ -z "$API_KEY" ]'
    python.write_text(f'#!/bin/sh\n{check} && exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LD_LIBRARY_PATH", "lib")
    monkeypatch.setenv("API_KEY", "a secret")
    async with Workspace(tmp_path) as w, Runtime(w.tools(), isolation=isolation) as runtime:
        assert (await runtime.run(ECHO)).value == "hi\n"


def test_python_may_be_embedded_in_a_server(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/nowhere/uwsgi")
    assert codemode.run("6 * 7", isolation="full").value == 42


GEVENT_HOST = f"""
from gevent import monkey
monkey.patch_all()
import asyncio, codemode, gevent, gevent.event, sys
from codemode._core.sandbox.protocol import KILL
from codemode.workspace import Workspace

arrived, everyone = [], gevent.event.Event()

def meet():
    arrived.append(1)
    if len(arrived) == 3:
        everyone.set()
    everyone.wait()

with Workspace(sys.argv[1]) as workspace:
    tools, source = [meet, *workspace.tools()], "await tools.meet(); " + {ECHO!r}
    requests = [gevent.spawn(codemode.run, source, tools) for _ in range(3)]
    print([request.get().value for request in requests], asyncio.run(asyncio.sleep(0, "free")))
"""


def test_several_runtimes_are_open_at_once_under_gevent(tmp_path):
    pytest.importorskip("gevent")
    said = subprocess.check_output([sys.executable, "-c", GEVENT_HOST, tmp_path], text=True)
    assert said == str(["hi\n"] * 3) + " free\n"


async def test_a_process_limit_is_named_and_cells_run_once_it_lifts(tmp_path, monkeypatch):
    # Root is exempt from RLIMIT_NPROC, so a copy of the launcher fails while a file exists.
    copy = (
        shutil.copytree(Path(codemode.__file__).parent, tmp_path / "codemode")
        / "_core/sandbox/worker"
    )
    (limit := tmp_path / "limit").touch()
    with (copy / "launcher.py").open("a") as launcher:
        launcher.write(
            "\nreal = _forking\n"
            "def _forking(seccomp):\n"
            "    fork = real(seccomp)\n"
            "    def limited(socket):\n"
            f"        if os.path.exists({str(limit)!r}): raise BlockingIOError\n"
            "        return fork(socket)\n"
            "    return limited\n"
        )
    monkeypatch.setattr(pool, "_BOOT", str(copy / "boot.py"))
    async with Runtime(isolation="full") as runtime:
        assert "at a process limit" in (await runtime.run("1")).error.message
        limit.unlink()
        assert (await runtime.run("6 * 7")).value == 42


async def test_a_process_limit_is_named_when_the_launcher_cannot_start(monkeypatch):
    def refuse(*arguments, **options):
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr(subprocess, "Popen", refuse)
    with pytest.raises(SandboxError, match="at a process limit"):
        await Runtime(isolation="full").__aenter__()


def descriptors():
    return len(list(Path("/proc/self/fd").iterdir()))


async def test_as_on_macos_a_passed_descriptor_stays_open_until_received(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "HOLD_UNTIL_RECEIVED", True)
    before, at_first = children(), descriptors()
    async with Workspace(tmp_path) as w, Runtime(w.tools(), isolation="spawn") as runtime:
        (pid,) = set(children()) - set(before)
        assert (await runtime.run(ECHO)).value == "hi\n"
        launcher = runtime._supervisor.pool._launcher
        await eventually(lambda: launcher.is_idle)

        os.kill(pid, signal.SIGSTOP)
        ours, theirs = socket.socketpair()
        with ours:
            launcher.order(KILL, 1 << 40, theirs)
            await anyio.wait_all_tasks_blocked()
            assert theirs.fileno() >= 0
            os.kill(pid, signal.SIGCONT)
            await eventually(lambda: theirs.fileno() < 0)
    assert descriptors() <= at_first
