"""A cell's calls on Temporal, against those of a plain workflow, and against those on one host.

PostgreSQL is measured if CODEMODE_POSTGRES has the URL of a database to make a schema in.
"""

import asyncio
import os
import shutil
import sys
import tempfile
import uuid
from datetime import timedelta
from functools import partial
from pathlib import Path

from harness import header, medians, row
from history import postgres, sqlite
from temporalio import activity, workflow
from temporalio.worker import Worker

from codemode import Runtime, Session
from codemode.temporal import CodeModePlugin, TemporalSession

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from temporal_server import Server

CALLS = 100
CELLS = {
    False: f"let sum = 0; for (let n = 0; n < {CALLS}; n++) sum += await tools.echo({{n}}); sum",
    True: f"""const all = Array.from({{length: {CALLS}}}, (_, n) => tools.echo({{n}}));
        (await Promise.all(all)).reduce((a, b) => a + b)""",
}


@activity.defn
async def echo(n: int) -> int:
    return n


@workflow.defn(sandboxed=False)
class Plain:
    @workflow.run
    async def run(self, at_once: bool) -> int:
        call = partial(workflow.execute_activity, echo, start_to_close_timeout=timedelta(minutes=1))
        if at_once:
            return sum(await asyncio.gather(*map(call, range(CALLS))))
        return sum([await call(n) for n in range(CALLS)])


async def cell(session: Session | TemporalSession, at_once: bool) -> int:
    return int((await session.exec(CELLS[at_once])).value)


async def on_one_host(storage: str | None) -> list[float]:
    async with Runtime([echo], storage=storage) as runtime, runtime.session("s") as session:
        contenders = [partial(cell, session, False), partial(cell, session, True)]
        return await medians(contenders, expect=sum(range(CALLS)), rounds=5)


async def measure() -> None:
    if not shutil.which("temporal"):
        print("\nTemporal is left out: it needs the `temporal` command.")
        return
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        client = await server.client()
        session = TemporalSession(client, "s", task_queue="q")

        async def plain(at_once: bool) -> int:
            id = uuid.uuid4().hex
            return await client.execute_workflow(Plain.run, at_once, id=id, task_queue="q")

        async with Runtime([echo]) as runtime:
            plugins = [CodeModePlugin(runtime)]
            async with Worker(
                client, task_queue="q", plugins=plugins, workflows=[Plain], activities=[echo]
            ):
                header(f"{CALLS} calls on Temporal", "A cell", "Plain activities", "Ratio")
                on_temporal = []
                for title, at_once in ("In sequence", False), ("At once", True):
                    contenders = [partial(cell, session, at_once), partial(plain, at_once)]
                    ours, theirs = await medians(contenders, expect=sum(range(CALLS)), rounds=3)
                    row(title, f"{ours:,.0f} ms", f"{theirs:,.0f} ms", f"{ours / theirs:.2f}")
                    on_temporal.append(ours)

    places = {"One process": await on_one_host(None)}
    with sqlite() as (url, _):
        places["One process, with SQLite"] = await on_one_host(url)
    if os.environ.get("CODEMODE_POSTGRES"):
        with postgres() as (url, _):
            places["A replica on PostgreSQL"] = await on_one_host(url)
    header(f"One call of {CALLS}", "In sequence", "At once")
    for title, times in (places | {"Temporal": on_temporal}).items():
        row(title, *(f"{time / CALLS:.2f} ms" for time in times))
