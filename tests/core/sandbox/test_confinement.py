import json
import re
import struct
import subprocess
import sys
from pathlib import Path

import pytest
from support import Held, children, process_status

from codemode import Limits, Runtime, SandboxError
from codemode._core.sandbox.worker import confinement
from codemode._core.util import bpf

pytestmark = pytest.mark.anyio

# Stands for a cell that has taken over its engine: Python code, confined as a worker is.
ATTEMPTS = """
import json, mmap, os, resource, socket, sys
from codemode._core.sandbox.worker import confinement

attempts = {
    "read a file": lambda: open(sys.argv[1] + "/secret").read(),
    "create a file": lambda: open(sys.argv[1] + "/new", "w"),
    "delete a file": lambda: os.unlink(sys.argv[1] + "/secret"),
    "open a socket": lambda: socket.socket(),
    "fork": lambda: os.fork() or os._exit(0),
    "exec": lambda: os.execv(sys.executable, [sys.executable, "-c", ""]),
    "signal its parent": lambda: os.kill(parent, 0),
    "limit its parent": lambda: resource.prlimit(parent, resource.RLIMIT_CORE),
    "raise a limit": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1)),
    "map code": lambda: mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_EXEC),
    "map memory": lambda: mmap.mmap(-1, 4096),
}
parent, allowed = os.getppid(), []
os.dup2(1, 0)
syscalls = confinement.seccomp_filter()
confinement.drop_privileges()
confinement.confine(parent, syscalls)
for name, attempt in attempts.items():
    try:
        attempt()
        allowed.append(name)
    except (PermissionError, ValueError):
        pass
os.write(0, json.dumps(allowed).encode())
os._exit(0)
"""


def test_a_confined_process_is_refused_files_sockets_and_processes(tmp_path):
    (tmp_path / "secret").write_text("x")
    said = subprocess.run([sys.executable, "-c", ATTEMPTS, tmp_path], capture_output=True).stdout
    assert json.loads(said) == ["map memory"]
    assert [path.name for path in tmp_path.iterdir()] == ["secret"]


@pytest.mark.parametrize(("isolation", "seccomp_mode"), [("full", "2"), ("spawn", None)])
async def test_a_running_cell_is_confined(isolation, seccomp_mode, monkeypatch):
    monkeypatch.setenv("API_KEY", "a secret")
    held, before = Held(), children()
    async with Runtime([held.tool], isolation=isolation) as runtime, runtime.session() as session:
        assert ("seccomp" in runtime.isolation) == (isolation == "full")
        (launcher,) = set(children()) - set(before)
        await session.exec("yield_control(); await tools.held()")
        await held.entered.wait()
        limits = {pid: Path(f"/proc/{pid}/limits").read_text() for pid in children(launcher)}
        (worker,) = [pid for pid in limits if re.search(r"Max cpu time +12 +12", limits[pid])]

        status = process_status(worker)
        assert status["Seccomp"] == (seccomp_mode or process_status(launcher)["Seccomp"])
        assert int(status["CapEff"], 16) == 0
        assert re.search(r"Max core file size +0 +0", limits[worker])
        assert [path.name for path in Path(f"/proc/{worker}/fd").iterdir()] == ["0"]
        assert Path(f"/proc/{worker}/environ").read_bytes() == b""


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("for (;;) {}", "timeout"),
        ("const all = []; for (;;) all.push('x'.repeat(1e6))", "memory"),
        ("const f = () => 1 + f(); f()", "script"),
    ],
)
async def test_spawned_workers_keep_the_limits(source, kind):
    limits = Limits(cpu_seconds=0.5, memory_bytes=32 << 20)
    async with Runtime(limits=limits, isolation="spawn") as runtime:
        result = await runtime.run("text('before');" + source)
        assert (result.error.kind, result.output) == (kind, "before")
        assert (await runtime.run("new Date(0).getHours() + 1")).value == 1


@pytest.fixture
def python_without_seccomp(tmp_path, monkeypatch):
    """An interpreter that reports a 32-bit machine, for which there is no filter."""
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec /usr/bin/setarch linux32 "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    if subprocess.run([python, "-c", ""], capture_output=True).returncode:
        pytest.skip("setarch cannot change the machine's name here")
    monkeypatch.setattr(sys, "executable", str(python))


async def test_without_seccomp_workers_are_spawned(python_without_seccomp):
    async with Runtime() as runtime:
        assert runtime.isolation == {"process", "rlimits", "cpu_timer", "parent_death"}
        assert (await runtime.run("6 * 7")).value == 42


async def test_full_isolation_can_be_demanded(python_without_seccomp):
    before = children()
    with pytest.raises(SandboxError, match="seccomp"):
        await Runtime(isolation="full").__aenter__()
    assert children() == before


def verdict(machine, architecture, number, *arguments):
    """Interpret the filter, so that the one for the other architecture is tested too."""
    data = struct.pack("<IIQ6Q", number, architecture, 0, *arguments, *[0] * (6 - len(arguments)))
    steps, at = list(bpf.INSTRUCTION.iter_unpack(confinement.seccomp_program(machine))), 0
    while True:
        code, if_true, if_false, operand = steps[at]
        at += 1
        if code == 0x06:
            return {0x7FFF0000: "allow", 0x50001: "refuse", 0x80000000: "kill"}[operand]
        if code == 0x20:
            (loaded,) = struct.unpack_from("<I", data, operand)
        else:
            at += if_true if {0x15: loaded == operand, 0x45: loaded & operand}[code] else if_false


@pytest.mark.parametrize(
    ("machine", "header"),
    [("x86_64", "x86_64-linux-gnu/asm/unistd_64.h"), ("aarch64", "asm-generic/unistd.h")],
)
def test_each_filter_allows_just_the_named_calls(machine, header):
    path = Path("/usr/include", header)
    if not path.exists():
        pytest.skip(f"the kernel header {header} is not installed")
    numbers = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", path.read_text()))
    architecture = bpf.ARCHITECTURES[machine][1]
    allowed = {n for n in range(600) if verdict(machine, architecture, n) == "allow"}
    names = {*confinement.ALLOWED, *confinement.RESTRICTED} & set(numbers)
    assert allowed == {int(numbers[name]) for name in names}
    assert verdict(machine, architecture, int(numbers["mmap"]), 0, 0, 0x5) == "refuse"
    assert verdict(machine, architecture, 0x40000000 | int(numbers["read"])) == "refuse"
    assert verdict(machine, 0x40000003, int(numbers["read"])) == "kill"
