import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from codemode import Runtime, tool
from codemode._core.tools.tool import ToolOptions
from codemode.testing import Fake, Gate, assert_calls


@tool(approval=True)
def refund(order: int) -> str:
    raise RuntimeError("the real handler ran")


def charge(order: int) -> str:
    raise RuntimeError("the real handler ran")


TWO_CHARGES = "await tools.charge({order: 1}); await tools.charge({order: 2}).catch(e => 'unsure')"


def test_a_conversation_lists_each_call_once(cell_runtime):
    runtime = cell_runtime([Fake(charge, returns="C"), Fake(refund, returns="R")])
    session = runtime.session()
    session.exec("store('order', 7); await tools.charge({order: 'x'})")
    paused = session.exec("await tools.refund({order: load('order')})")
    assert session.resume(paused.cell_id, approve=[paused.approvals[0].id]).value == "R"
    session.call("charge", {"order": 8})
    assert_calls(runtime, ["charge", ("refund", {"order": 7}), ("charge", {"order": 8})])
    assert [call.status for call in runtime.calls] == ["failed", "ok", "ok"]


@pytest.mark.parametrize("answer", [AssertionError("wrong"), lambda _: pytest.fail("wrong")])
def test_a_failed_assertion_passes_the_cell_and_the_middleware(cell_runtime, answer):
    async def forgive(call, ctx, next):
        try:
            return await next()
        except Exception:
            return None

    runtime = cell_runtime([Fake(charge, returns=answer)], middleware=[forgive])
    with pytest.raises(AssertionError, match="wrong"):
        runtime.session().exec("await tools.charge({order: 1})")
    assert runtime.run("1").value == 1


def assert_recovers(runtime):
    (cell,) = runtime.interrupted()
    result = runtime.session(cell.session_id).resume(cell.cell_id)
    assert (result.value, runtime.calls) == ("unsure", [])


def test_a_fake_crashes_its_runtime(cell_runtime):
    first = cell_runtime([Fake(charge, sequence=["C", lambda _: first.crash()])], history=True)
    first.session("s").exec(TWO_CHARGES)
    assert_calls(first, ["charge", "charge"])
    with pytest.raises(RuntimeError, match="has crashed"):
        first.run("1")
    assert_recovers(cell_runtime([Fake(charge, sequence=[])], history=True))


def test_a_crash_does_not_wait_for_a_handler(cell_runtime):
    entered, may_leave = threading.Event(), threading.Event()

    @tool(name="charge", cancellable=False)
    def stuck(order: int) -> str:
        if order == 2:
            entered.set()
            may_leave.wait(10)
        return "C"

    first = cell_runtime([stuck])
    with ThreadPoolExecutor() as threads:
        threads.submit(first.session("s").exec, TWO_CHARGES)
        entered.wait(10)
        first.crash()
        assert_recovers(cell_runtime([stuck]))
        may_leave.set()


@pytest.mark.anyio
async def test_any_runtime_finds_the_cell_of_a_crashed_one(acell_runtime, sqlite_url):
    gate = Gate()
    first = acell_runtime([Fake(charge, gate=gate)], storage=sqlite_url)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(first.session("s").exec, "await tools.charge({order: 1})")
        await gate.reached()
        await first.crash()
        async with Runtime([charge], storage=sqlite_url) as second:
            (cell_id,) = await second.session("s").interrupted()
            result = await second.session("s").resume(cell_id)
    assert [call.status for call in result.calls] == ["unknown"]


@pytest.mark.anyio
async def test_an_async_one_is_closed_after_the_test(acell_runtime):
    session = acell_runtime([Fake(charge, gate=Gate())]).session()
    running = await session.exec('// @exec: {"yield_time_ms": 0}\nawait tools.charge({order: 1})')
    assert running.status == "running"


def test_a_fake_answers_by_its_context(cell_runtime):
    answers = [lambda args, ctx: ctx.deps, lambda args, n=1: n]
    session = cell_runtime([Fake(charge, sequence=answers)]).session(deps="ada")
    assert [session.call("charge", {"order": 1}).output for _ in answers] == ["ada", 1]


def test_a_fake_notes_an_undo_and_does_not_run_the_real_one(cell_runtime):
    fake = Fake(tool(charge, undo=lambda *_: pytest.fail("the real undo ran")))
    session = cell_runtime([fake]).session()
    assert session.undo(session.exec("await tools.charge({order: 7})").cell_id).success
    assert fake.undone == [{"order": 7}]


def test_a_fake_has_every_option_but_the_real_undo():
    real = tool(charge, timeout=3, destructive=True, read_only=True, undo=print, deferred=True)
    fake = Fake(real)
    unlike = [o for o in ToolOptions.__annotations__ if getattr(fake, o) != getattr(real, o)]
    assert unlike == ["undo"] and fake.undo and Fake(charge).undo is None
