"""Resumes that are cut off, and pauses that nobody sees. No effect is repeated or forgotten."""

import asyncio
import itertools
import threading
from dataclasses import replace

import anyio
import pytest
from bank import Bank, ids
from support import TOOLS, Held

from codemode import Limits, Runtime, StorageError
from codemode._core.journal import writer

pytestmark = pytest.mark.anyio

REFUND = """text("before"); await tools.note({what: "a"});
text(await tools.refund({amount: 1})); await tools.note({what: "b"}); "done" """
EFFECTS = ["a", (1, "x/code-2", None), "b"]
HASTY = Limits(linger_seconds=0)


@pytest.fixture(params=[None, "sqlite_url"])
def url(request):
    return request.param and request.getfixturevalue(request.param)


async def until(look):
    with anyio.fail_after(20):
        while not (found := await look()):
            await anyio.sleep(0.005)
    return found


def watch_appends(runtime, hook):
    """Await `hook(state, has_landed)` before and after each write to a journal."""
    storage = runtime._settings.storage
    append = storage.append

    async def watched(*args, state, **options):
        await hook(state, False)
        won = await append(*args, state=state, **options)
        await hook(state, True)
        return won

    storage.append = watched


@pytest.mark.parametrize("how", ["cancel", "close"])
async def test_a_resume_cut_off_at_any_step_can_be_repeated_and_runs_each_call_once(url, how):
    bank, left = Bank(), [-1]

    async def step(*_):
        left[0] -= 1
        if left[0] == 0:
            request.cancel() if how == "cancel" else group.start_soon(session.aclose)
            for _ in range(10):  # For the cut to take hold before this step goes on.
                await anyio.lowlevel.cancel_shielded_checkpoint()

    async with Runtime(bank.tools, storage=url) as runtime:
        watch_appends(runtime, step)
        for steps in itertools.count(1):
            bank.done.clear()
            paused = await runtime.session("s").exec(REFUND, call_id="x")
            left[0], session = steps, runtime.session("s", on_event=step)
            async with anyio.create_task_group() as group:
                with anyio.CancelScope() as request:
                    await session.resume(paused.cell_id, approve=ids(paused))
            if left[0] > 0:
                break
            result = await runtime.session("s").resume(paused.cell_id, approve=ids(paused))
            assert (result.value, bank.done) == ("done", EFFECTS), steps
            assert "before" not in result.output
            assert how == "close" or result.output == "refunded 1\ndone"
    assert steps > 8


@pytest.mark.parametrize("finishes", [True, False])
async def test_an_approved_call_in_flight_gets_time_to_finish_and_is_never_run_again(url, finishes):
    held = Held(approval=True)
    async with Runtime([held.tool], storage=url, limits=None if finishes else HASTY) as runtime:
        session = runtime.session("s")
        paused = await session.exec("tools.held().catch(() => 'caught')")
        async with anyio.create_task_group() as group:
            group.start_soon(lambda: session.resume(paused.cell_id, approve=ids(paused)))
            await held.entered.wait()
            group.cancel_scope.cancel()
            with anyio.CancelScope(shield=True):
                await anyio.wait_all_tasks_blocked()
            if finishes:
                held.release.set()
        assert await session.interrupted() == [paused.cell_id]
        result = await session.resume(paused.cell_id)
    expected = ("released", "ok") if finishes else ("caught", "unknown")
    assert (result.value, result.calls[0].status, held.runs) == (*expected, 1)


async def test_a_closing_replica_hands_a_resumed_cell_to_another(database_url):
    bank, held = Bank(), Held(idempotent=True)
    source = "await tools.refund({amount: 1}); yield_control(); await tools.held()"
    tools = [*bank.tools, held.tool]
    async with Runtime(tools, storage=database_url) as there, there.session("s") as theirs:
        async with Runtime(tools, storage=database_url, limits=HASTY) as here:
            paused = await here.session("s").exec(source)
            await here.session("s").resume(paused.cell_id, approve=ids(paused))
            await held.entered.wait()
        held.release.set()
        assert await theirs.interrupted() == [paused.cell_id]
        assert (await theirs.resume(paused.cell_id)).value == "released"
    assert len(bank.done) == 1


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_task_cancelled_while_it_claims_a_cell_does_not_keep_the_claim(sqlite_url):
    bank, writing, cancelled = Bank(), threading.Event(), threading.Event()
    async with (
        Runtime(bank.tools, storage=sqlite_url) as here,
        Runtime(bank.tools, storage=sqlite_url, limits=Limits(yield_seconds=3)) as there,
    ):
        paused = await here.session("s").exec(REFUND, call_id="x")
        database = here._settings.storage._database
        transact = database.transact

        def slow_to_answer(work, *, writes, attempt):
            result = transact(work, writes=writes, attempt=attempt)
            if writes:
                writing.set()
                cancelled.wait()
            return result

        database.transact = slow_to_answer
        task = asyncio.create_task(here.session("s").resume(paused.cell_id, approve=ids(paused)))
        await asyncio.to_thread(writing.wait)
        task.cancel()
        cancelled.set()
        await asyncio.wait([task])
        result = await there.session("s").resume(paused.cell_id, approve=ids(paused))
    assert (result.value, bank.done) == ("done", EFFECTS)


async def test_allow_is_checked_again_for_an_approval_whose_resume_was_cut_off():
    bank = Bank()
    async with Runtime(bank.tools, limits=HASTY, middleware=[stall := Stall()]) as runtime:
        session = runtime.session("s")
        paused = await session.exec("tools.refund({amount: 1})")
        with anyio.CancelScope() as stall.request:
            await session.resume(paused.cell_id, approve=ids(paused))
        assert "not allow" in (await runtime.session("s", allow=[]).resume(paused.cell_id)).text
        assert (await session.resume(paused.cell_id)).value == "refunded 1"


class Stall:
    """Middleware that cuts off one request, before its call reaches the handler."""

    request = None

    async def __call__(self, call, ctx, next):
        if self.request and not self.request.cancel_called:
            self.request.cancel()
            await anyio.sleep_forever()
        return await next()


async def test_a_call_cancelled_before_a_pause_is_not_run_again(url):
    bank, held = Bank(), Held(read_only=True)

    async def entered() -> None:
        await held.entered.wait()

    source = "tools.held(); tools.refund({amount: 1}); await tools.entered(); return 1"
    async with Runtime([*bank.tools, held.tool, entered], storage=url) as runtime:
        paused = await runtime.session("s", limits=Limits(linger_seconds=0.2)).exec(source)
        assert (paused.status, paused.calls[0].status) == ("paused", "cancelled")
        result = await runtime.session("s").resume(paused.cell_id, approve=ids(paused))
    assert (result.status, held.runs, len(bank.done)) == ("completed", 1, 1)


async def test_a_call_that_may_have_run_is_never_reported_as_not_started(sqlite_url):
    held = Held()
    source = "tools.held(); await tools.add({a: 1, b: 1}); null.x"
    async with Runtime([*TOOLS, held.tool], storage=sqlite_url) as runtime:

        async def lose_the_end(state, has_landed):
            if state == "ended":
                raise StorageError("down")

        watch_appends(runtime, lose_the_end)
        cell_id = (await runtime.session("s", limits=HASTY).exec(source)).cell_id
    async with Runtime([*TOOLS, held.tool], storage=sqlite_url) as runtime:
        result = await runtime.session("s").resume(cell_id)
    assert ([call.status for call in result.calls], held.runs) == (["unknown", "ok"], 1)


@pytest.mark.parametrize("has_landed", [False, True])
async def test_whichever_write_fails_replicas_agree_on_the_cell_afterwards(sqlite_url, has_landed):
    bank, left = Bank(), [0]

    async def fail_once(state, is_after):
        left[0] -= is_after == has_landed
        if left[0] == 0:
            left[0] = -1
            raise StorageError("down")

    async with (
        Runtime(bank.tools, storage=sqlite_url) as here,
        Runtime(bank.tools, storage=sqlite_url) as there,
    ):
        watch_appends(here, fail_once)
        for writes in itertools.count(1):
            bank.done.clear()
            left[0], theirs = writes, there.session("s")
            result = await here.session("s").exec(REFUND, call_id="x")
            cell_id, approved = result.cell_id, ids(result)
            if approved:
                try:
                    result = await here.session("s").resume(cell_id, approve=approved)
                except StorageError:
                    result = await theirs.resume(cell_id, approve=approved)
            assert (await theirs.resume(cell_id)).status == result.status, writes
            assert await theirs.pending() == await theirs.interrupted() == []
            assert bank.done == (EFFECTS if result.success else EFFECTS[: len(bank.done)])
            if left[0] > 0:
                break
    assert writes > 8


UNSEEN = """text("read"); yield_control(); text("unread");
await tools.note({what: "a"}); await tools.refund({amount: 1})"""


@pytest.mark.parametrize("looks_first", [False, True])
async def test_what_nobody_read_before_a_pause_is_shown_once_on_any_replica(
    database_url, looks_first
):
    bank = Bank()
    async with (
        Runtime(bank.tools, storage=database_url) as here,
        Runtime(bank.tools, storage=database_url) as there,
    ):
        mine, theirs = here.session("s"), there.session("s")
        results = [await mine.exec(UNSEEN)]
        (approval,) = await until(theirs.pending)
        for _ in range(2 * looks_first):
            results.append(await theirs.wait(approval.cell_id))
        results.append(await theirs.resume(approval.cell_id, approve=[approval.id]))
        assert (await mine.wait(approval.cell_id)).status == "completed"
    assert [line for each in results for line in each.output.splitlines()] == [
        *("read", "unread", "refunded 1")
    ]
    assert [call.name for each in results for call in each.calls] == ["note", "refund"]


async def test_a_cell_that_paused_unseen_can_be_terminated_and_tells_what_it_did(url):
    async with Runtime(Bank().tools, storage=url) as runtime, runtime.session() as session:
        cell_id = (await session.exec(UNSEEN)).cell_id
        await until(session.pending)
        result = await session.wait(cell_id, terminate=True)
        assert (result.status, await session.pending()) == ("terminated", [])
    assert '1. note({"what":"a"}) ok: 1' in result.text
    assert [call.status for call in result.calls] == ["ok", "not_started"]


async def test_a_cell_terminated_during_its_replay_stays_ended():
    async with Runtime(Bank().tools) as runtime, runtime.session() as session:
        paused = await session.exec("tools.refund({amount: 1})")
        hasty = runtime.session(session.id, limits=Limits(yield_seconds=0))
        await hasty.resume(paused.cell_id, approve=ids(paused))
        assert (await hasty.wait(paused.cell_id, terminate=True)).status == "terminated"
        assert await session.pending() == []


async def test_a_call_that_middleware_adds_is_not_taken_for_the_approved_one(url):
    bank = Bank()

    async def audit(call, ctx, next):
        await next(replace(call, name="note", input={"what": "audit"}))
        return await next()

    async with Runtime(bank.tools, middleware=[audit], storage=url) as runtime:
        paused = await runtime.session("s").exec("tools.refund({amount: 1})", call_id="x")
        await runtime.session("s").resume(paused.cell_id, approve=ids(paused))
    assert bank.done == ["audit", "audit", (1, "x/code-1", None)]


async def test_a_pause_passes_through_a_task_group_in_middleware():
    async def with_heartbeat(call, ctx, next):
        async with anyio.create_task_group():
            return await next()

    async with Runtime(Bank().tools, middleware=[with_heartbeat]) as runtime:
        assert (await runtime.run("tools.refund({amount: 1})")).status == "paused"


@pytest.mark.parametrize("source", ["await tools.note({what: 'a'})", "store('key', 1)"])
async def test_storage_that_hangs_does_not_hold_a_cell_past_its_time(
    sqlite_url, monkeypatch, source
):
    monkeypatch.setattr(writer, "GRACE_SECONDS", 0)
    bank, limits = Bank(), Limits(wall_seconds=0.5, yield_seconds=None)

    async def hang(*args, **options):
        await anyio.sleep_forever()

    async with Runtime(bank.tools, storage=sqlite_url, limits=limits) as runtime:
        runtime._settings.storage.append = runtime._settings.storage.store_all = hang
        result = await runtime.session("s").exec(source)
    assert (result.status, bank.done) == ("failed", [])


async def test_an_end_that_storage_missed_is_final_only_once_it_is_saved(sqlite_url):
    bank, is_down = Bank(), True

    async def fail_after_the_first_call(state, has_landed):
        if is_down and bank.done and not has_landed:
            raise StorageError("down")

    async with Runtime(bank.tools, storage=sqlite_url) as runtime:
        watch_appends(runtime, fail_after_the_first_call)
        session = runtime.session("s")
        first = await session.exec("for (const what of 'ab') await tools.note({what}).catch(text)")
        assert "not run" not in first.text and f"Wait for cell {first.cell_id} again" in first.text
        is_down = False
        assert await session.interrupted() == []
        final = await session.wait(first.cell_id)
    assert "The call was not run" in final.text and "Wait for cell" not in final.text
    assert bank.done == ["a"]
