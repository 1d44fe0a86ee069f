"""A cell that keeps its worker between pauses must end as one that is replayed each time does."""

import asyncio
import os
import re
import signal

import pytest
from bank import Bank, ids
from support import children, eventually

from codemode import Limits, Runtime
from codemode.cells import standby
from codemode.cells.worker import WorkerLease
from codemode.sandbox.host.pool import SPARES

LOOP = """
const seen = [];
Promise.reject(new Error("dropped"));
for (let n = 0; n < 4; n++) {
  store("n", (load("n") ?? 0) + 1);
  text(await tools.note({what: `note ${n}`}));
  const both = [tools.refund({amount: n}), tools.refund({amount: 10 + n})];
  seen.push(Math.random(), load("n"), (await Promise.allSettled(both)).map((r) => r.status));
}
seen"""
SHORT = "for (let n = 0; n < 3; n++) await tools.refund({amount: n}); 'done'"


@pytest.fixture(autouse=True)
def workers(monkeypatch):
    """Each worker that is given a source. No standby expires."""
    begun, begin = [], WorkerLease._begin
    monkeypatch.setattr(standby, "STANDBY_SECONDS", 600)
    monkeypatch.setattr(
        WorkerLease, "_begin", lambda lease, worker: begun.append(worker) or begin(lease, worker)
    )
    return begun


async def second_pause(session, source=SHORT):
    first = await session.exec(source)
    return await session.resume(first.cell_id, approve=ids(first))


async def approve_all(session, result):
    while result.status == "paused":
        result = await session.resume(result.cell_id, approve=ids(result))
    return result


@pytest.mark.anyio
@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_kept_worker_gives_what_replays_give(workers, is_durable, sqlite_url):
    async def story(name, limits_for):
        bank, told = Bank(), []
        async with Runtime(bank.tools, storage=sqlite_url if is_durable else None) as runtime:
            result = await runtime.session(name, seed=1).exec(LOOP, call_id="x")
            while result.status == "paused":
                session, turn = runtime.session(name, limits=limits_for(len(told))), len(told) % 3
                first = result.approvals[0].id
                choices = (
                    {"approve": [first]},
                    {"deny": {first: "no"}},
                    {"edit": {first: {"amount": 7}}},
                )
                result = await session.resume(result.cell_id, **choices[turn])
                calls = [(call.id, call.status, call.input, call.output) for call in result.calls]
                usage = result.usage.calls, result.usage.bytes_in, result.usage.bytes_out
                told.append((result.status, result.value, result.output, calls, usage))
            text = re.sub(r"[\d.]+ seconds", "", result.text)
            return told, text, bank.done, (await runtime.session(name).exec("recall()")).value

    kept = await story("kept", lambda turn: None)
    assert len(workers) == 3  # The first run, one replay, and the cell that recalls.
    assert kept == await story("replayed", lambda turn: Limits(cpu_seconds=10 + turn))
    assert len(workers) == 3 + 10 and kept[0][-1][0] == "completed"


@pytest.mark.anyio
async def test_a_kept_worker_that_has_died_is_replaced_by_a_replay():
    bank, before = Bank(), children()
    async with Runtime(bank.tools) as runtime, runtime.session() as session:
        paused = await second_pause(session)
        (launcher,) = set(children()) - set(before)
        os.kill(launcher, signal.SIGKILL)
        await eventually(lambda: not children(launcher))
        assert (await approve_all(session, paused)).value == "done"
    assert len(bank.done) == 3


@pytest.mark.anyio
async def test_a_worker_is_not_used_once_another_replica_has_moved_the_cell_on(sqlite_url):
    bank = Bank()
    async with Runtime(bank.tools, storage=sqlite_url) as one:
        async with Runtime(bank.tools, storage=sqlite_url) as other:
            paused = await second_pause(one.session("s"))
            paused = await other.session("s").resume(paused.cell_id, approve=ids(paused))
            assert (await approve_all(one.session("s"), paused)).value == "done"
    assert len(bank.done) == 3


@pytest.mark.anyio
async def test_few_workers_are_kept_and_not_for_long(monkeypatch):
    before = children()
    async with Runtime(Bank().tools) as runtime, runtime.session() as session:
        (launcher,) = set(children()) - set(before)
        with monkeypatch.context() as patch:
            patch.setattr(standby, "STANDBY_SECONDS", 0.01)
            await second_pause(session)
        await eventually(lambda: len(children(launcher)) == SPARES)
        for _ in range(standby.MAX_STANDBYS + 2):
            await second_pause(session)
        await eventually(lambda: len(children(launcher)) == SPARES + standby.MAX_STANDBYS)


def test_each_resume_may_come_on_a_new_event_loop(workers):
    runtime = Runtime(Bank().tools)
    session = runtime.session()
    paused = asyncio.run(second_pause(session))
    assert asyncio.run(approve_all(session, paused)).value == "done"
    asyncio.run(runtime.aclose())
    assert len(workers) == 2
