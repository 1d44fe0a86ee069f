"""Repairs of a job that stopped halfway: taking calls back, and settling one that was cut off."""

import subprocess
import sys
import threading
from decimal import Decimal

import anyio
import pytest
from refunds import LOOP, Shop, ids

from codemode import Limits, Runtime, ToolError, tool

pytestmark = pytest.mark.anyio

DYING_HOST = """
import os, sys, codemode
def die(*arguments): os._exit(1)
@codemode.tool(undo=die)
def refund(id: int, amount: int, currency: str = "EUR") -> dict:
    return die() if id == 13 else {}
session = codemode.sync.Runtime([refund], storage=sys.argv[1], history=True).session("s")
print(cell := session.exec(sys.argv[2]).cell_id, flush=True)
session.undo(cell)
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def die_in(url, source):
    command = [sys.executable, "-c", DYING_HOST, url, source]
    return subprocess.run(command, check=False, capture_output=True, text=True).stdout.strip()


async def test_calls_are_taken_back_newest_first_and_once(storage):
    shop = Shop(approval=False)
    async with Runtime(shop.tools, storage=storage, history=True) as runtime:
        session, results = runtime.session("s"), []
        cell = (await session.exec(LOOP.format(3) + "; throw 1")).cell_id

        async def undo():
            results.append(await runtime.session("s").undo(cell, by="kim"))

        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(undo)
        told, later = await session.exec("1"), await session.exec("1")
        last = (await session.history())[-3]
    assert [(args, result) for args, result, _ in shop.reversals] == [
        ({"id": n, "amount": 10 + n, "currency": "EUR"}, {"id": f"r{n}", "ok": True})
        for n in (2, 1, 0)
    ]
    for result in results:
        assert [call.id for call in result.calls] == [id for *_, id in shop.reversals]
        assert [each["tool"] for each in result.value["standing"]] == ["log"] * 3
        assert result.success and "it has no undo" in result.text
    assert "taken back" in told.text and "taken back" not in later.text
    assert [(d.how, d.by) for d in last.decisions] == [("undo", "kim")]


async def test_a_reversal_that_fails_stops_the_undo_until_it_is_named():
    shop = Shop(approval=False)
    async with Runtime(shop.tools) as runtime, runtime.session() as session:
        cell, shop.stuck = (await session.exec(LOOP.format(3))).cell_id, {1}
        stopped = await session.undo(cell)
        shop.stuck = set()
        assert (await session.undo(cell)).error == stopped.error
        assert (shop.refunds, len(shop.reversals)) == ([(0, 10), (1, 11)], 2)
        assert [each["input"].get("id") for each in stopped.value["standing"]][:2] == [0, 1]
        assert (await session.undo(cell, retry=["other"])).refusal == "bad_request"
        assert (await session.undo(cell, retry=[stopped.calls[-1].id])).success
    assert (shop.refunds, shop.reversals[1][2]) == ([], shop.reversals[2][2])


async def test_undo_gets_what_really_ran_and_passes_by_middleware():
    shop = Shop()

    async def halve(call, ctx, next):
        call.input = call.input | {"amount": call.input["amount"] // 2}
        await next()
        return "hidden"

    async with Runtime(shop.tools, middleware=[halve]) as runtime, runtime.session() as session:
        paused = await session.exec("await tools.refund({id: 1, amount: 10})")
        assert (await session.undo(paused.cell_id)).refusal == "not_ended"
        await session.resume(paused.cell_id, approve=ids(paused))
        assert shop.refunds == [(1, 5)]
        assert (await session.undo(paused.cell_id)).success
        assert (await session.undo("c0")).refusal == "unknown_cell"
    assert (shop.refunds, shop.reversals[0][1]) == ([], {"id": "r1", "ok": True})


async def test_undo_is_refused_while_a_handler_runs_and_names_its_unknown_outcome():
    free, shop = threading.Event(), Shop(approval=False)
    slow = tool(lambda: free.wait(), name="slow", timeout=0.01, undo=print)
    async with Runtime([*shop.tools, slow]) as runtime, runtime.session() as session:
        cell = (
            await session.exec("await tools.refund({id: 1, amount: 1}); await tools.slow()")
        ).cell_id
        assert (await session.undo(cell)).refusal == "not_ended"
        free.set()
        while (result := await session.undo(cell)).refusal:
            await anyio.lowlevel.checkpoint()
    assert [each["reason"] for each in result.value["standing"]] == ["its outcome is unknown"]


async def test_undo_is_refused_for_a_journal_that_was_not_kept_whole():
    shop = Shop(approval=False)
    async with Runtime(shop.tools, limits=Limits(max_journal_bytes=2000)) as runtime:
        cell = (await (session := runtime.session()).exec(LOOP.format(9))).cell_id
        assert ((await session.undo(cell)).refusal, shop.reversals) == ("unknown_cell", [])


async def test_a_reversal_that_a_kill_cut_off_runs_again_only_if_it_is_named(sqlite_url):
    cell, shop = die_in(sqlite_url, "await tools.refund({id: 1, amount: 1})"), Shop()
    shop.refunds.append((1, 1))
    async with Runtime(shop.tools, storage=sqlite_url) as runtime, runtime.session("s") as session:
        assert "begun to take back" in (await session.exec("1")).text
        (cut,) = (await session.undo(cell)).calls
        assert (cut.status, shop.reversals) == ("unknown", [])
        assert (await session.undo(cell, retry=[cut.id])).success
    assert [id for *_, id in shop.reversals] == [cut.id]


@pytest.mark.parametrize("how", ["settle", "retry"])
async def test_a_person_says_how_a_call_that_was_cut_off_ended(database_url, how):
    die_in(database_url, "(await tools.refund({id: 13, amount: 1})).id")
    shop = Shop(approval=False)
    async with Runtime(shop.tools, storage=database_url, history=True) as runtime:
        session, (cell,) = runtime.session("s"), await runtime.interrupted()
        (call,) = cell.unknown_calls
        assert (call.name, call.input, call.status) == (
            "refund",
            {"id": 13, "amount": 1},
            "unknown",
        )
        assert (await session.resume(cell.cell_id, retry=["other"])).refusal == "bad_request"
        decision = {how: {call.id: {"id": "r13"}} if how == "settle" else [call.id]}
        for _ in range(2):
            assert (await session.resume(cell.cell_id, **decision, by="kim")).value == "r13"
        assert (await session.resume(cell.cell_id, settle={call.id: 1})).refusal == "bad_request"
        assert len(shop.refunds) == (how == "retry")
        (record,) = await runtime.history()
        await session.undo(cell.cell_id)
    assert [(d.how, d.by, d.call_id) for d in record.decisions] == [(how, "kim", call.id)]
    assert [result["id"] for _, result, _ in shop.reversals] == ["r13"]


async def test_a_retry_that_is_cut_off_too_is_not_run_by_a_repeat_of_its_request(sqlite_url):
    die_in(sqlite_url, "await tools.refund({id: 13, amount: 1})")
    runs = []

    async def refund(id: int, amount: int) -> None:
        runs.append(id)
        if len(runs) == 1:
            request.cancel()
            await anyio.sleep_forever()

    async with Runtime([refund], storage=sqlite_url, limits=Limits(linger_seconds=0)) as runtime:
        session, (cell,) = runtime.session("s"), await runtime.interrupted()
        (id,) = (call.id for call in cell.unknown_calls)
        with anyio.CancelScope() as request:
            await session.resume(cell.cell_id, retry=[id])
        assert f"retry '{id}/2'" in (await session.resume(cell.cell_id, retry=[id])).text
        assert runs == [13]
        assert (await session.resume(cell.cell_id, retry=[f"{id}/2"])).status == "completed"


async def test_every_handler_that_returned_is_taken_back_or_named():
    undone = []

    def back(args, result, ctx):
        undone.append(result)
        return object()  # As an SDK might.

    async def twice_then_refuse(call, ctx, next):
        await next()
        await next()
        raise ToolError("filtered")

    tools = [tool(lambda: 1, name="pay", undo=back), tool(lambda: 1, name="mail")]
    async with Runtime(tools, middleware=[twice_then_refuse]) as runtime:
        session = runtime.session("s")
        cell = (await session.exec("await Promise.allSettled([tools.pay(), tools.mail()])")).cell_id
        assert (await runtime.session("s", allow=["mail"]).undo(cell)).refusal == "tool_changed"
        result = await session.undo(cell)
    assert (result.success, undone) == (True, [1, 1])
    assert [each["tool"] for each in result.value["standing"]] == ["mail"]


async def test_a_next_cell_that_pauses_is_told_of_an_undo():
    async with Runtime(Shop().tools) as runtime, runtime.session() as session:
        cell = (await session.exec(LOOP.format(1))).cell_id
        await session.resume(cell, grant=["refund"])
        await session.undo(cell)
        assert "taken back" in (await session.exec(LOOP.format(1))).text


@pytest.mark.parametrize("amount", ["19.99", "'19.99'", "new Decimal('19.99')"])
async def test_an_undo_gets_the_digits_of_money(amount):
    undone = []

    @tool(undo=lambda args, result, ctx: undone.append(Decimal(args["amount"])))
    def pay(amount: Decimal) -> None: ...

    async with Runtime([pay]) as runtime, runtime.session() as session:
        await session.undo((await session.exec(f"await tools.pay({{amount: {amount}}})")).cell_id)
    assert undone == [Decimal("19.99")]
