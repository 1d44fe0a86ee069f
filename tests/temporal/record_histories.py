"""Records histories that later releases must replay.

PYTHONPATH=tests python tests/temporal/record_histories.py FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

import anyio
from temporal_server import Server
from temporalio.client import Client
from temporalio.worker import Worker

from codemode import Runtime, tool
from codemode.temporal import CodeModePlugin, TemporalSession, codec
from codemode.temporal import session as client_side

SOURCE = """store('k', 1); text(await Promise.all([1, 2].map(n => tools.echo({n}))));
await tools.refund(); for (let n = 0; n < 4; n++) await tools.echo({n}); tools.hang(); null.x"""


async def echo(n: int) -> int:
    return n


async def hang() -> None:
    await anyio.sleep_forever()


async def record(server, folder):
    await server.client()
    client = await Client.connect(server.address, identity="host")
    client_side.EVENTS_PER_RUN = 70
    refund = tool(lambda: 1, name="refund", approval=True, concurrency="exclusive")
    async with Runtime([echo, tool(hang, read_only=True), refund]) as runtime:
        async with Worker(client, task_queue="q", plugins=[CodeModePlugin(runtime)]):
            session = TemporalSession(client, "s", task_queue="q")
            paused = await session.exec(SOURCE, call_id="x")
            await anyio.sleep(1)  # For the timer of its expiry.
            await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
            cell = client.get_workflow_handle(codec.workflow_id("q", "s", paused.cell_id))
            await cell.result()
    last = await cell.fetch_history()
    first_run = last.events[0].workflow_execution_started_event_attributes.first_execution_run_id
    histories = {
        "cell-1": await client.get_workflow_handle(cell.id, run_id=first_run).fetch_history(),
        "cell-2": last,
        "session": await client.get_workflow_handle(codec.workflow_id("q", "s")).fetch_history(),
    }
    folder.mkdir(exist_ok=True)
    for name, history in histories.items():
        (folder / f"{name}.json").write_text(json.dumps(history.to_json_dict()) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Server(Path(scratch)) as server:
        anyio.run(record, server, Path(sys.argv[1]))
