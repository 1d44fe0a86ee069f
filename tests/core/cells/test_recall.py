import pytest
from support import TOOLS, Held

from codemode import Limits, Runtime, Tool
from codemode._core.cells import supervisor

pytestmark = pytest.mark.anyio

ASK = Tool("ask", "", {"type": "object"}, lambda args, ctx: "granted", approval=True)
SMALL = Limits(max_output_tokens=20)


async def test_a_failed_cell_gives_its_calls_and_its_report_says_how():
    async with Runtime(TOOLS) as runtime, runtime.session() as session:
        failed = await session.exec("""
            await tools.fail({ message: "no" }).catch(() => {});
            const got = await tools.echo({ value: [2n ** 70n, new Uint8Array([1])] });
            text("so far"); got.oops.x""")
        assert "recall().calls[1].result is the whole result of call 2" in failed.text
        again = await session.exec("recall().calls[1].reslt.length")
        assert "this cell's recall() will be recall(2)" in again.text
        record = (await session.exec("recall(2)")).value
    data = [2**70, b"\1"]
    assert record == {
        "output": "so far",
        "calls": [
            {"name": "fail", "input": {"message": "no"}, "status": "failed", "result": "no"},
            {"name": "echo", "input": {"value": data}, "status": "ok", "result": data},
        ],
    }


async def test_output_that_was_cut_is_whole_and_the_notice_says_so():
    async with Runtime(limits=SMALL) as runtime, runtime.session() as session:
        source = "for (let n = 0; n < 999; n++) text('é' + n); yield_control(); [1]"
        first = await session.exec(source)
        assert "once this cell has ended, recall().output" in first.text
        assert "recall" not in (await session.wait(first.cell_id)).text
        found = await session.exec("[recall().output, recall().value]")
        assert found.value == ["\n".join([*(f"é{n}" for n in range(999)), "[1]"]), [1]]


async def test_a_cell_with_no_next_cell_is_not_told_to_recall():
    async with Runtime(TOOLS, limits=SMALL) as runtime:
        result = await runtime.run("text('x'.repeat(999)); await tools.add({a: 1, b: 1}); throw 1")
    assert "truncated" in result.text and "recall" not in result.text


async def test_cells_count_in_order_of_ending_and_a_number_keeps_its_meaning():
    held = Held()
    async with Runtime([held.tool]) as runtime, runtime.session() as session:
        await session.exec("'first'")
        source = "recall(); yield_control(); await tools.held({}); recall().value + ' again'"
        slow = await session.exec(source)
        await session.exec("null")
        held.release.set()
        await session.wait(slow.cell_id)
        found = await session.exec("[1, 2, 3].map(n => recall(n).value)")
        assert found.value == ["first again", None, "first"]


async def test_a_killed_cell_gives_what_it_had():
    held = Held()
    async with Runtime([*TOOLS, held.tool]) as runtime, runtime.session() as session:
        source = "await tools.add({a: 1, b: 2}); const p = tools.held({}); yield_control(); await p"
        running = await session.exec(source)
        await held.entered.wait()
        assert "recall()" in (await session.wait(running.cell_id, terminate=True)).text
        calls = (await session.exec("recall().calls")).value
        assert [call["status"] for call in calls] == ["ok", "cancelled"] and calls[0]["result"] == 3


@pytest.mark.parametrize("n", ["0", "-1", "1.5", "'1'", "null"])
def test_a_bad_number_is_explained(run, n):
    assert "counts back from 1" in run(f"recall({n})").error.message


async def test_nothing_crosses_sessions_or_outlives_a_deletion():
    async with Runtime() as runtime:
        async with runtime.session("a") as named, runtime.session() as anonymous:
            for session in named, anonymous:
                await session.exec("'secret'")
        assert (await runtime.session("a").exec("recall().value")).value == "secret"
        await runtime.session("a").delete()
        for id in "a", "b", anonymous.id:
            assert "has none" in (await runtime.session(id).exec("recall()")).error.message


async def test_allow_hides_a_tools_calls_and_what_may_have_come_of_them():
    async with Runtime(TOOLS) as runtime:
        source = "[await tools.echo({value: 'secret'}), await tools.add({a: 1, b: 2})]"
        await runtime.session("s").exec(source)
        narrow = runtime.session("s", allow=["add"])
        whole = await narrow.exec("recall()")
        assert [(call["name"], call["result"]) for call in whole.value["calls"]] == [("add", 3)]
        assert "secret" not in whole.text and "echo" not in whole.text
        assert "not allowed" in (await narrow.exec("recall(2).output")).error.message


async def test_what_is_not_kept_says_so():
    async with Runtime(TOOLS, limits=Limits(max_recall_bytes=9000)) as runtime:
        session = runtime.session()
        await session.exec("void await tools.echo({value: 'x'.repeat(5000)})")
        assert "too large" in (await session.exec("recall().calls[0].result")).error.message
        assert (await session.exec("recall(2).calls[0].input.value.length")).value == 5000
        await session.exec("text('y'.repeat(6500))")
        assert "no longer kept" in (await session.exec("recall(4)")).error.message
        assert "recall(5) is the oldest" in (await session.exec("recall(6)")).error.message


async def test_the_largest_session_gives_way(monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_RECALL_BYTES", 100_000)
    async with Runtime() as runtime:
        modest, greedy = runtime.session("modest"), runtime.session("greedy")
        await modest.exec("'mine'")
        for _ in range(5):
            await greedy.exec("text('x'.repeat(30000))")
        assert (await modest.exec("recall().value")).value == "mine"
        assert (await greedy.exec("recall().output.length")).value == 30000
        assert "no longer kept" in (await greedy.exec("recall(6)")).error.message


async def test_a_cell_fetches_only_the_parts_that_it_reads():
    async with Runtime([*TOOLS, ASK]) as runtime, runtime.session() as session:
        await session.exec("await tools.echo({value: 'x'.repeat(1e5)}); 7")
        paused = await session.exec("const n = recall().value; await tools.ask({}); n")
        assert len(await session.journal(paused.cell_id)) < 5000


async def test_a_paused_cell_resumes_with_what_it_recalled_and_is_then_the_last(database_url):
    options = {"storage": database_url, "limits": SMALL}
    async with Runtime([*TOOLS, ASK], **options) as a, Runtime([*TOOLS, ASK], **options) as b:
        here, there = a.session("s"), b.session("s")
        await here.exec("await tools.add({a: 1, b: 2})")
        source = "text('x'.repeat(999)); const n = recall().value; await tools.ask({n}); n"
        paused = await there.exec(source)
        await there.exec("await tools.add({a: 5, b: 5}); throw 1")
        await here.exec("'no calls'")
        assert (await there.resume(paused.cell_id, approve=[paused.approvals[0].id])).value == 3
        found = await here.exec("[1, 2, 3].map(n => recall(n))")
    resumed, plain, failed = found.value
    assert (resumed["value"], resumed["output"]) == (3, "x" * 999 + "\n3")
    assert [call["result"] for call in resumed["calls"]] == ["granted"]
    assert plain["value"] == "no calls"
    assert "value" not in failed and failed["calls"][0]["result"] == 10
