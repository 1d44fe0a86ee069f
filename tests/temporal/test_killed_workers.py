import os
import random
import subprocess
from collections import Counter
from pathlib import Path

import anyio
import pytest
from support import CODEMODE
from temporal_server import Server

from codemode.temporal import TemporalSession

CELLS = int(os.environ.get("CODEMODE_KILLED_CELLS", 24))  # `make soak` runs 200.
KILLS, AT_ONCE = 2 + CELLS // 40, 8
SOURCE = """const key = await tools.look_up({key: KEY});
const charge = n => tools.charge({key: key + n}).catch(() => "unknown");
[await charge("a"), ...await Promise.all([charge("b"), charge("c")])]"""


class Fleet:
    def __init__(self, address, effects):
        tools = Path(__file__).with_name("killed_tools.py")
        self._command = [CODEMODE, "worker", "--temporal", address, "--task-queue", "q"]
        self._command += ["--tools", tools]
        self._environment = os.environ | {"EFFECTS": str(effects)}
        self._workers = [self._start() for _ in range(3)]

    def _start(self):
        return subprocess.Popen(self._command, env=self._environment, stderr=subprocess.DEVNULL)

    def replace(self, place):
        self._workers[place].kill()
        self._workers[place].wait()
        self._workers[place] = self._start()

    def close(self):
        for worker in self._workers:
            worker.kill()
            worker.wait()


@pytest.mark.anyio
@pytest.mark.timeout(300 + 4 * CELLS)
async def test_with_workers_and_the_server_killed_every_cell_ends_and_no_effect_repeats(
    temporal_command, tmp_path
):
    values, room, chance = {}, anyio.Semaphore(AT_ONCE), random.Random(0)
    kill_at = chance.sample(range(3, CELLS - AT_ONCE), KILLS + 1)

    async def run(key):
        async with room:
            session = TemporalSession(client, key, task_queue="q", heartbeat_seconds=4)
            result = await session.exec(SOURCE.replace("KEY", repr(key)), call_id="x")
            while result.status == "running":
                result = await session.wait(result.cell_id)
            assert result.status == "completed", result.text
            values[key] = result.value
            if len(values) == kill_at[0]:
                server.kill()
                server.start()
            elif len(values) in kill_at:
                await server.client()  # A worker cannot start while the server is down.
                fleet.replace(chance.randrange(3))

    with Server(tmp_path, is_durable=True) as server:
        client = await server.client()
        fleet = Fleet(server.address, tmp_path / "effects")
        try:
            with anyio.fail_after(240 + 4 * CELLS):
                async with anyio.create_task_group() as group:
                    for number in range(CELLS):
                        group.start_soon(run, f"{number}-")
        finally:
            fleet.close()
    effects = Counter((tmp_path / "effects").read_text().split())
    assert max(effects.values()) == 1
    told = {
        key + n: got for key, value in values.items() for n, got in zip("abc", value, strict=True)
    }
    assert all(got == "unknown" or (got == key and effects[key]) for key, got in told.items())
    assert Counter(told.values())["unknown"] < len(told) / 2
    print(f"{len(effects)} effects, and {Counter(told.values())['unknown']} unknown calls.")
