"""What the tests of the shell tools share."""

import shlex
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest
from support import eventually, process_status

from codemode import Runtime
from codemode.workspace import Workspace
from codemode.workspace.shell.landlock import kernel_version

needs_landlock = pytest.mark.skipif(kernel_version() < 6, reason="needs Landlock 6 (Linux 6.12)")
once = pytest.mark.parametrize("anyio_backend", ["asyncio"])


def write(folder, files):
    for name, text in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(0o755 if text.startswith("#!") else 0o644)


def python(source):
    return shlex.join([sys.executable, "-S", "-c", source])


class Shell:
    """Direct calls in one session."""

    def __init__(self, session):
        self.session = session

    async def call(self, name, **arguments):
        call = await self.session.call(name, arguments)
        assert call.success, call.output
        return call.output

    async def run(self, cmd, **options):
        usual = {"cmd": cmd, "login": False, "yield_time_ms": 30_000}
        return await self.call("exec_command", **usual | options)

    async def output(self, cmd, **options):
        result = await self.run(cmd, **options)
        assert result["exit_code"] == 0, result
        return result["output"]

    async def start(self, cmd, **options):
        return (await self.run(cmd, yield_time_ms=0, **options))["session_id"]

    async def write(self, id, chars="", **options):
        return await self.call("write_stdin", session_id=id, chars=chars, **options)

    async def finish(self, id, chars=""):
        return await self.write(id, chars, yield_time_ms=30_000)

    async def refusal(self, name, **arguments):
        call = await self.session.call(name, arguments)
        assert call.status == "failed", call.output
        return call.output


@asynccontextmanager
async def shell_in(root, **options):
    async with (
        Workspace(root, **options) as workspace,
        Runtime(workspace.tools(), approver=lambda *_: True) as runtime,
        runtime.session("one") as session,
    ):
        yield Shell(session)


async def pids_in(path, count=1):
    """Those that a command writes there, one to a line, as the host numbers them."""
    await eventually(lambda: path.exists() and path.read_text().count("\n") == count)
    outer = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, KeyError):
            if (folder / "cwd").readlink() == path.parent:
                outer[process_status(int(folder.name))["NSpid"].split()[-1]] = folder.name
    return [int(outer.get(line, line)) for line in path.read_text().split()]
