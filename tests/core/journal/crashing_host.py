"""Hosts that die, or race, on a database. Each is a forked process: `crashing_host.py MODE URL`."""

import itertools
import json
import os
import re
import signal
import sys
from contextlib import chdir
from pathlib import Path

import anyio

from codemode import Runtime, ToolContext, tool
from codemode._core.storage.sql import Storage

CELL = """
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms, "timer"));
const write = (what) => tools.write({ what }).catch(() => "unknown");
store("runs", (load("runs") ?? 0) + 1);
const mark = [Math.random(), Date.now()];
const got = [await write(mark)];
await sleep(1);
got.push(...(await Promise.all([write(mark), tools.put({ what: mark })])));
const raced = write(mark);
mark.push(await Promise.race([raced, sleep(1)]));
got.push(await raced, await write(mark));
return { mark, got, runs: load("runs") };
"""
steps_left = float("inf")


def step():
    global steps_left
    steps_left -= 1
    if steps_left < 0:
        os.kill(os.getpid(), signal.SIGKILL)


def stepping(method):
    async def wrapped(*args, **kwargs):
        step()
        result = await method(*args, **kwargs)
        if method.__name__ == "append" and not args[2].startswith("codemode:"):  # A journal.
            note("saved", [json.loads(entry) for entry in args[4]])
        step()
        return result

    return wrapped


def note(file, value):
    with Path(file).open("a") as log:
        log.write(json.dumps(value) + "\n")


def take(file):
    path = Path(file)
    path.touch()
    values = [json.loads(line) for line in path.read_text().splitlines()]
    path.unlink()
    return values


async def write(what: list, ctx: ToolContext) -> str:
    note("effects", [re.sub("/.*/", "/", ctx.call_id), what])
    step()
    return re.sub("/.*/", "/", ctx.call_id)


TOOLS = [write, tool(write, name="put", idempotent=True), tool(write, name="pay", approval=True)]


def start(work, *arguments):
    if pid := os.fork():
        return pid
    anyio.run(work, *arguments)
    os._exit(0)


def wait(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


async def run_cell(url, session_id):
    async with Runtime(TOOLS, storage=url) as runtime:
        session = runtime.session(session_id, on_event=lambda event: note("ids", event.cell_id))
        await session.exec(CELL, call_id="x")


async def run_until_killed(url, steps):
    global steps_left
    steps_left = steps
    Storage.append = stepping(Storage.append)
    Storage.store_all = stepping(Storage.store_all)
    await run_cell(url, f"s{steps}")


async def carry_on(url, crashes):
    async with Runtime(TOOLS, storage=url) as runtime:
        for steps in range(crashes):
            with chdir(str(steps)):
                if ids := take("ids"):
                    note("results", (await runtime.session(f"s{steps}").resume(ids[0])).to_dict())
                print(json.dumps({name: take(name) for name in ("effects", "saved", "results")}))


def survives(url, steps):
    Path(str(steps)).mkdir()
    with chdir(str(steps)):
        code = wait(start(run_until_killed, url, steps))
    assert code in (0, -signal.SIGKILL)
    return code == 0


def crash_at_every_step(url):
    anyio.run(run_cell, url, "warm")  # Imports and builds what the forks will need.
    anyio.run(carry_on, url, next(steps for steps in itertools.count() if survives(url, steps)))


async def pause_cells(url, count):
    async with Runtime(TOOLS, storage=url) as runtime:
        for n in range(count):
            source = f"await tools.write({{what: [{n}]}}); tools.pay({{what: [{n}]}})"
            result = await runtime.session(f"s{n}").exec(source, call_id=f"x{n}")
            note("paused", [f"s{n}", result.cell_id, result.approvals[0].id])


async def resume_cells(url, paused):
    async with Runtime(TOOLS, storage=url) as runtime:
        for session_id, cell_id, approval in paused:
            result = await runtime.session(session_id).resume(cell_id, approve=[approval])
            note("results", result.value)


def race(url):
    wait(start(pause_cells, url, 200))
    paused = take("paused")
    for pid in [start(resume_cells, url, paused) for _ in range(4)]:
        wait(pid)
    print(json.dumps({name: take(name) for name in ("effects", "results")}))


if __name__ == "__main__":
    {"crash": crash_at_every_step, "race": race}[sys.argv[1]](sys.argv[2])
