"""Storage fails at any step, under two replicas and a model that retries what did not run.

No effect may happen twice, and none may happen without the model hearing of it.
"""

import itertools
import json
from collections import Counter, defaultdict
from contextlib import aclosing, suppress

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from codemode import Limits, Runtime, StorageError, tool
from codemode._core.storage.base import NotWritten
from codemode.testing.launchers import Launchers, _BorrowedPool

pytestmark = pytest.mark.anyio

WORK = ["reserve", "pay", "ship"]
CELLS = {
    "in turn": "for (const what of WORK) text(await tools.act({what}))",
    "catching": "for (let what of WORK) await tools.act({what}).catch(e => text(what + ': ' + e))",
    "at once": "await Promise.all(WORK.map(what => tools.act({what})))",
}
FAULTS = ["refused", "error", "lost reply", "stall"]
AFTERWARDS = ["recovery", "outage", "restart"]
"""Storage is back at once, or when the model has been answered, or the replica dies first."""


class Replica:
    """A runtime whose appends go wrong as the world's schedule says."""

    def __init__(self, world):
        self.world, self.is_down, self.is_dying, self.late = world, False, False, []
        self.runtime = Runtime([world.tool], storage=world.url, limits=Limits(yield_seconds=None))
        self.runtime._new_pool = lambda: _BorrowedPool(world.launchers.idle)
        self.session = self.runtime.session(world.session_id)
        storage = self.runtime._settings.storage
        self._append, storage.append = storage.append, self.append

    async def append(self, *args, **options):
        if self.is_down:
            raise NotWritten("down")
        fault, afterwards = self.world.schedule.get(next(self.world.steps), (None, None))
        if fault is None:
            try:
                return await self._append(*args, **options)
            finally:
                await self.land_stalled()
        self.world.faults += 1
        self.is_down, self.is_dying = afterwards != "recovery", afterwards == "restart"
        if fault == "lost reply":
            await self._append(*args, **options)
        elif fault == "stall":  # It passes its deadline, and lands after later work.
            self.late.append((args, options))
        raise (NotWritten if fault == "refused" else StorageError)(fault)

    async def land_stalled(self):
        while self.late:
            args, options = self.late.pop()
            await self._append(*args, **options)


class World:
    ids = itertools.count()

    def __init__(self, url, launchers, schedule):
        self.url, self.launchers, self.schedule = url, launchers, schedule
        self.session_id, self.steps = f"s{next(self.ids)}", itertools.count()
        self.effects, self.told = Counter(), defaultdict(dict)
        self.faults = self.restarts = 0
        self.tool = tool(self.act, approval=lambda args, ctx: args["what"] == "pay")
        self.replicas = [Replica(self), Replica(self)]

    async def act(self, what: str) -> str:
        self.effects[what] += 1
        return f"receipt for {what}"

    async def ask(self, request):
        """Replicas take turns, and the host repeats a request that storage failed."""
        while True:
            self.replicas.reverse()
            with suppress(StorageError):
                answer = await request(self.replicas[0].session)
                await self.repair()
                return answer
            await self.repair()

    async def repair(self):
        for place, replica in enumerate(self.replicas):
            await replica.land_stalled()
            if replica.is_dying:
                await replica.runtime.aclose()
                self.replicas[place], self.restarts = Replica(self), self.restarts + 1
            replica.is_down = False
        for replica in self.replicas:  # In place of waiting for its next retry.
            try:
                await replica.session.interrupted()
            except StorageError:
                return await self.repair()
        return await self.repair() if any(each.is_down for each in self.replicas) else None

    def hear(self, result):
        """Give what the result newly says did not run."""
        not_run = []
        for call in result.calls:
            what = call.input["what"]
            printed = f"{what}: ToolError: The call was not run" in result.output
            if call.status == "not_started" or "not run" in call.output or printed:
                not_run += [] if call.id in self.told[what] else [what]
                self.told[what][call.id] = "not run"
            elif "may yet run" not in call.output:
                self.told[what][call.id] = call.status
        return not_run

    def is_open(self, what):
        return set(self.told[what].values()) <= {"not run"}

    async def do(self, work, shape):
        source = f"const WORK = {json.dumps(work)}; {CELLS[shape]}"
        result = await self.ask(lambda session: session.exec(source))
        cell_id = result.cell_id
        while True:
            not_run, approved = self.hear(result), [each.id for each in result.approvals]
            if not (approved or "may yet be" in result.text):
                return
            if not_run:  # The model does not wait for the rest of the cell.
                await self.do(not_run, shape)
            result = await self.ask(lambda s, ids=approved: s.resume(cell_id, approve=ids))

    async def run(self, shape):
        async with aclosing(self):
            while work := [what for what in WORK if self.is_open(what)]:
                await self.do(work, shape)
            self.schedule = {}
            await self.repair()
            for replica in self.replicas:  # What an operator's recovery would do.
                for cell_id in await replica.session.interrupted():
                    await replica.session.resume(cell_id)
                for approval in await replica.session.pending():
                    await replica.session.resume(approval.cell_id, approve=[approval.id])
        for what in WORK:
            told = self.told[what].values()
            assert self.effects[what] <= 1, (what, self.told)
            assert self.effects[what] == 1 or "unknown" in told, (what, self.told)
            assert "ok" in told or self.restarts, (what, self.told)

    async def aclose(self):
        for replica in self.replicas:
            await replica.runtime.aclose()


@pytest.fixture(scope="module")
def launchers():
    yield (launchers := Launchers())
    anyio.run(launchers.aclose)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("afterwards", AFTERWARDS)
@pytest.mark.parametrize("fault", FAULTS)
async def test_one_fault_at_every_step(sqlite_url, launchers, fault, afterwards):
    for step in itertools.count():
        world = World(sqlite_url, launchers, {step: (fault, afterwards)})
        with anyio.fail_after(30):
            await world.run("catching")
        if not world.faults:
            break
    assert step > 8


schedules = st.dictionaries(
    st.integers(0, 16), st.tuples(st.sampled_from(FAULTS), st.sampled_from(AFTERWARDS)), max_size=5
)


@settings(max_examples=settings().max_examples // 5)
@given(schedule=schedules, shape=st.sampled_from(list(CELLS)))
async def test_many_faults(sqlite_url, launchers, schedule, shape):
    with anyio.fail_after(30):
        await World(sqlite_url, launchers, schedule).run(shape)
