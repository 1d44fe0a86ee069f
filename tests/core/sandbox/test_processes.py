import os
import shutil
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest
from support import Held, children, echo, eventually, is_running

import codemode
from codemode import Limits, Runtime, SandboxError
from codemode._core.sandbox.host import pool

pytestmark = pytest.mark.anyio


@asynccontextmanager
async def runtime_and_launcher(tools=(), **options):
    before = children()
    async with Runtime(tools, **options) as runtime:
        (launcher,) = set(children()) - set(before)
        yield runtime, launcher
    assert children() == before


def kill_all(pids, number=signal.SIGKILL):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


@pytest.mark.parametrize("victim", ["worker", "launcher"])
async def test_a_killed_cell_keeps_its_record_and_the_next_one_runs(victim):
    held, limits = Held(read_only=True), Limits(linger_seconds=0)
    async with runtime_and_launcher([echo, held.tool], limits=limits) as (runtime, launcher):
        session = runtime.session()
        source = "yield_control(); text(await tools.echo({value: 1})); await tools.held()"
        cell = await session.exec(source)
        await held.entered.wait()
        kill_all(children(launcher) if victim == "worker" else [launcher])

        result = await session.wait(cell.cell_id)
        assert (result.error.kind, result.output) == ("crash", "1")
        assert [call.status for call in result.calls] == ["ok", "cancelled"]
        assert (await runtime.run("6 * 7")).value == 42


@pytest.mark.parametrize("isolation", ["full", "spawn"])
async def test_a_killed_launcher_is_replaced(isolation):
    async with runtime_and_launcher([echo], isolation=isolation) as (runtime, launcher):
        await runtime.run("1")
        workers = children(launcher)
        os.kill(launcher, signal.SIGKILL)
        results = []

        async def run(n):
            results.append((await runtime.run(f"tools.echo({{value: {n} * 2}})")).value)

        async with anyio.create_task_group() as tasks:
            for n in range(4):
                tasks.start_soon(run, n)
        assert sorted(results) == [0, 2, 4, 6]
        await eventually(lambda: not any(map(is_running, workers)))


async def test_a_stuck_launcher_is_replaced(monkeypatch):
    monkeypatch.setattr(pool, "_ORDER_SECONDS", 0.2)
    async with runtime_and_launcher() as (runtime, launcher):
        session = runtime.session()
        cell = await session.exec("yield_control(); for (;;) {}")
        workers = children(launcher)
        os.kill(launcher, signal.SIGSTOP)
        assert (await session.wait(cell.cell_id, terminate=True)).status == "terminated"
        await eventually(lambda: not any(map(is_running, [launcher, *workers])))
        assert (await runtime.run("6 * 7")).value == 42


async def test_a_burst_of_cells_outruns_the_launcher_and_loses_none():
    async with runtime_and_launcher([echo]) as (runtime, launcher):
        results = {}

        async def run(n):
            results[n] = (await runtime.run(f"tools.echo({{value: {n}}})")).value

        async with anyio.create_task_group() as tasks:
            for n in range(250):
                tasks.start_soon(run, n)
        assert results == {n: n for n in range(250)}
        await eventually(lambda: len(children(launcher)) == pool.SPARES)


SPINNING_HOST = """
import codemode, os, sys

def started():
    if sys.argv[1] == "with a child" and os.fork() == 0:
        sys.stdin.read()
        os._exit(0)
    print("spinning", flush=True)

limits = codemode.Limits(cpu_seconds=100)
codemode.run("await tools.started(); for (;;) {}", [started], limits=limits)
"""


@pytest.mark.parametrize(
    ("number", "variant"),
    [(signal.SIGKILL, "alone"), (signal.SIGKILL, "with a child"), (signal.SIGINT, "alone")],
)
async def test_no_worker_outlives_its_host(number, variant):
    command = [sys.executable, "-c", SPINNING_HOST, variant]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as host:
        assert host.stdout.readline() == b"spinning\n"
        (launcher,) = [pid for pid in children(host.pid) if children(pid)]
        family = [launcher, *children(launcher)]
        os.kill(host.pid, number)
        await eventually(lambda: not any(map(is_running, [host.pid, *family])))


def test_the_host_never_loads_the_engine_and_its_signal_settings_are_not_inherited():
    script = """
import codemode, signal, sys
signal.signal(signal.SIGPROF, signal.SIG_IGN)
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPROF])
result = codemode.run("for (;;) {}", limits=codemode.Limits(cpu_seconds=0.1, wall_seconds=30))
print("cpu_seconds" in result.text, any("quickjs" in name for name in sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"


async def test_a_launcher_that_cannot_start_says_why(tmp_path, monkeypatch):
    (tmp_path / "_quickjs.py").write_text("raise ImportError('a broken install')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SandboxError, match="a broken install"):
        await Runtime().__aenter__()


@pytest.fixture
def rogue_workers(tmp_path, monkeypatch):
    """Workers that can be told to write raw bytes, as one that was taken over could."""
    copy = shutil.copytree(Path(codemode.__file__).parent, tmp_path / "codemode") / "_core/sandbox"
    with (copy / "worker/execution.py").open("a") as worker:
        worker.write(
            "\nhonest = _Execution.run\n"
            "def rogue(self):\n"
            "    if not self.start.source.startswith('raw '): return honest(self)\n"
            "    os.write(0, bytes.fromhex(self.start.source[4:]))\n"
            "    while True: self._channel.receive()\n"
            "_Execution.run = rogue\n"
        )
    monkeypatch.setattr(pool, "_BOOT", str(copy / "worker/boot.py"))


def raw(header, value=b""):
    return len(header).to_bytes(4, "little") + len(value).to_bytes(4, "little") + header + value


async def test_a_worker_that_says_it_has_finished_and_stays_is_killed(rogue_workers):
    async with runtime_and_launcher() as (runtime, launcher):
        await eventually(lambda: len(children(launcher)) == pool.SPARES)
        first = children(launcher)
        last_words = raw(b'["Returned"]', b"1") + raw(b'["Finished",0,0,0,""]')
        for _ in first:
            assert (await runtime.run("raw " + last_words.hex())).value == 1
        await eventually(lambda: not set(first) & set(children(launcher)))


async def test_a_malformed_or_oversized_frame_ends_that_cell_as_a_crash(rogue_workers):
    frames = [
        b"\xff" * 8,
        raw(b"not json"),
        raw(b'["Call","echo"]', b"{broken"),
        raw(b'["Call",5,"echo"]', b"{}"),
        raw(b'["Returned"]', b'"\\u0000nxyz"'),
        raw(b'["Finished",0,0,0,""]'),
        raw(b'["Returned"]') + raw(b'["Finished",0,-1,0,""]'),
        raw(b'["Failed","approved","",0,0]'),
        raw(b'["Media","image","image/png",""]', b'"http://example.invalid"'),
    ]
    async with Runtime([echo]) as runtime:
        for frame in frames:
            result = await runtime.run("raw " + (raw(b'["Print","before",0]') + frame).hex())
            assert (result.error.kind, result.output, result.calls) == ("crash", "before", [])
        assert (await runtime.run("6 * 7")).value == 42
