"""One session may use all that is free, and cannot keep another out."""

import threading

import anyio
import pytest
from support import TOOLS, Held, eventually

from codemode import Limits, Runtime, tool
from codemode._core.cells import supervisor

pytestmark = pytest.mark.anyio

FAN_OUT = "const all = Promise.all(Array.from({length: 64}, () => tools.block())); yield_control();"


class Blocking:
    def __init__(self):
        self.release, self.entered = threading.Event(), []

    def block(self, *_) -> bool:
        self.entered.append(1)
        return self.release.wait()


async def test_threads_that_a_session_left_running_do_not_keep_another_out():
    blocking, together = Blocking(), threading.Barrier(8)

    def block() -> bool:
        return blocking.block()

    def meet() -> int:
        return together.wait(20)

    async with Runtime([block, meet]) as runtime:
        greedy = runtime.session("greedy")
        try:
            cells = [await greedy.exec(f"{FAN_OUT} await all") for _ in range(3)]
            await eventually(lambda: len(blocking.entered) == 128)
            for cell in cells[:2]:
                await greedy.wait(cell.cell_id, terminate=True)
            result = await runtime.run("Promise.all(Array.from({length: 8}, () => tools.meet()))")
            assert (sorted(result.value), len(blocking.entered)) == (list(range(8)), 128)
        finally:
            blocking.release.set()
        assert (await greedy.wait(cells[2].cell_id)).status == "completed"


async def test_approvers_that_block_do_not_take_the_hosts_own_threads():
    blocking = Blocking()
    gated = tool(lambda: 1, name="block", approval=True)
    async with Runtime([gated], approver=blocking.block) as runtime, runtime.session() as session:
        try:
            await session.exec(f"{FAN_OUT} await all")
            await eventually(lambda: len(blocking.entered) == 64)
            assert await anyio.to_thread.run_sync(lambda: "free") == "free"
        finally:
            blocking.release.set()


async def test_a_session_that_holds_every_worker_is_the_one_that_waits():
    held = Held()
    async with Runtime([*TOOLS, held.tool], limits=Limits(max_live_cells=3)) as runtime:
        greedy = runtime.session("greedy", limits=Limits(yield_seconds=0))
        cells = [await greedy.exec("await tools.held()") for _ in range(5)]
        await eventually(lambda: held.runs == 3)
        for _ in range(3):
            assert (await runtime.session("quiet").exec("tools.echo({value: 1})")).value == 1
        assert held.runs == 3
        held.release.set()
        for cell in cells:
            assert (await greedy.wait(cell.cell_id, yield_seconds=20)).value == "released"


async def test_a_freed_worker_goes_to_the_session_that_holds_fewest():
    first, order = Held("first"), []

    async def hold(who: str) -> None:
        order.append(who)
        await anyio.sleep_forever()

    limits = Limits(max_live_cells=4, yield_seconds=0)
    async with Runtime([first.tool, hold], limits=limits) as runtime:
        greedy, modest = runtime.session("greedy"), runtime.session("modest")
        await greedy.exec("await tools.first()")
        for session in (greedy, greedy, modest, greedy, modest):
            await session.exec(f"await tools.hold({{who: '{session.id}'}})")
        await eventually(lambda: len(order) == 3)
        first.release.set()
        await eventually(lambda: len(order) == 4)
    assert order[-1] == "modest"


async def test_unread_results_of_one_session_do_not_push_out_anothers(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_UNREAD", 3)
    async with Runtime(limits=Limits(max_live_cells=1)) as runtime:
        quiet, greedy = runtime.session("quiet"), runtime.session("greedy")
        mine = await quiet.exec("yield_control(); 'kept'")
        theirs = [await greedy.exec("yield_control()") for _ in range(5)]
        await runtime.run("1")  # It gets the only worker once the others have ended.
        assert (await quiet.wait(mine.cell_id)).value == "kept"
        assert (await greedy.wait(theirs[0].cell_id)).refusal == "unknown_cell"
