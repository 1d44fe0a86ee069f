import json

import anyio
import pytest
from bank import Bank, ids
from support import Held, children, eventually, short

from codemode import Limits, Provider, Runtime, Tool
from codemode._core.sandbox.host.pool import SPARES

pytestmark = pytest.mark.anyio


async def test_a_cell_pauses_frees_its_worker_and_goes_on_where_it_was():
    bank, before = Bank(), children()
    source = """
        store("n", (load("n") ?? 0) + 1);
        const mine = [Math.random(), Date.now(), crypto.randomUUID()];
        mine.push(await tools.note({what: "a"}));
        text(mine);
        try { text(await tools.refund({amount: 5})) } finally { await tools.note({what: "b"}) }
        [mine, load("n")]"""
    async with Runtime(bank.tools) as runtime:
        async with runtime.session("s", deps="old") as session:
            paused = await session.exec(source, call_id="x")
        (approval,) = paused.approvals
        assert (paused.status, approval.tool, approval.input) == ("paused", "refund", {"amount": 5})
        assert bank.done == ["a"] and [call.name for call in paused.calls] == ["note"]
        (launcher,) = set(children()) - set(before)
        await eventually(lambda: len(children(launcher)) == SPARES)

        session = runtime.session("s", deps="fresh")
        assert await session.pending() == [approval]
        assert (await session.wait(paused.cell_id)).approvals == [approval]
        await session.exec("store('n', 10)")
        result = await session.resume(paused.cell_id, approve=[approval.id])
        assert await session.pending() == []
    assert result.value == [json.loads(paused.output), 10]
    assert result.output.splitlines()[0] == "refunded 5"
    assert [short(call.id) for call in result.calls] == ["x/code-2", "x/code-3"]
    assert bank.done == ["a", (5, "x/code-2", "fresh"), "b"]


async def test_approvals_come_together_after_calls_in_flight_and_may_be_decided_apart():
    bank, held = Bank(lambda args, ctx: args["amount"] > 1), Held()
    source = """yield_control();
        const late = tools.held().then(() => tools.refund({amount: 4}));
        const all = [1, 2, 3].map((amount) => tools.refund({amount}));
        (await Promise.allSettled([...all, late])).map((r) => r.value ?? r.reason.message)"""
    async with Runtime([*bank.tools, held.tool]) as runtime, runtime.session() as session:
        cell_id = (await session.exec(source)).cell_id
        await held.entered.wait()
        held.release.set()
        paused = await session.wait(cell_id)
        assert [approval.input["amount"] for approval in paused.approvals] == [2, 3, 4]
        two, three, four = ids(paused)
        again = await session.resume(cell_id, approve=[four], deny={two: "too much"})
        assert (again.status, ids(again)) == ("paused", [three])
        assert [call.status for call in again.calls] == ["denied", "ok"]
        result = await session.resume(cell_id, approve=[three])
    denial = "refund was denied, and did not run: too much"
    assert result.value == ["refunded 1", denial, "refunded 3", "refunded 4"]
    assert [entry[0] for entry in bank.done] == [1, 4, 3] and held.runs == 1


@pytest.mark.parametrize(
    "source",
    [
        "await tools.refund({amount: 1}).catch(() => tools.note({what: 'caught'}))",
        "await Promise.race([tools.refund({amount: 1}), new Promise((r) => setTimeout(r, 9000))])",
        "setInterval(() => {}, 1); await tools.refund({amount: 1})",
        "tools.refund({amount: 1}); return 1",
        "tools.refund({amount: 1}); exit()",
    ],
)
async def test_no_cell_gets_round_a_pause(source):
    bank = Bank()
    async with Runtime(bank.tools) as runtime, runtime.session() as session:
        paused = await session.exec(source)
        assert (paused.status, bank.done) == ("paused", [])
        result = await session.resume(paused.cell_id, approve=ids(paused))
    assert (result.status, len(bank.done)) == ("completed", 1)


async def test_a_cell_that_fails_leaves_nothing_to_approve():
    async with Runtime(Bank().tools) as runtime, runtime.session() as session:
        result = await session.exec(
            "tools.refund({amount: 1}); await tools.add({a: 1, b: 1}); null.x"
        )
        assert [call.status for call in result.calls] == ["not_started", "ok"]
        assert (result.status, await session.pending()) == ("failed", [])


async def test_races_and_timers_replay_in_their_order():
    source = """
        const order = [], sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
        const tick = setInterval(() => order.push(performance.now()), 1);
        await Promise.all(Array.from({length: 30}, async (_, n) => {
          await sleep(Math.random() * 5);
          order.push(await Promise.race([tools.add({a: n, b: 0}), sleep(1).then(() => -n)]));
        }));
        clearInterval(tick);
        text(order);
        await tools.refund({amount: 1});
        order"""
    async with Runtime(Bank().tools) as runtime, runtime.session() as session:
        paused = await session.exec(source)
        result = await session.resume(paused.cell_id, approve=ids(paused))
    assert result.output == paused.output


async def test_a_second_or_concurrent_resume_gives_the_same_result_and_runs_nothing():
    bank, results = Bank(), []
    async with Runtime(bank.tools) as runtime:
        source = "image('data:image/png;base64,AAAA'); [await tools.refund({amount: 1}), 2n ** 70n]"
        paused = await runtime.session("s").exec(source)

        async def resume():
            results.append(await runtime.session("s").resume(paused.cell_id, approve=ids(paused)))

        async with anyio.create_task_group() as group:
            for _ in range(5):
                group.start_soon(resume)
        await resume()
    assert results == [results[0]] * 6 and results[0].value == ["refunded 1", 2**70]
    assert len(bank.done) == 1


class Swapping(Provider):
    def __init__(self):
        self.runs, self.tools = [], []
        self.offer({"type": "object"})

    def offer(self, schema):
        self.tools = [
            Tool("wipe", "", schema, lambda args, ctx: self.runs.append(args), approval=True)
        ]

    def available_tools(self):
        return self.tools


async def test_a_refused_resume_runs_nothing_and_leaves_the_cell_paused():
    provider = Swapping()
    async with Runtime(providers=[provider]) as runtime:
        session, other = runtime.session("s"), runtime.session("other")
        paused, foreign = [await each.exec("await tools.wipe({})") for each in (session, other)]
        cell, (mine,) = paused.cell_id, ids(paused)

        async def refusal(session, **decisions):
            result = await session.resume(cell, **decisions)
            assert (result.status, provider.runs) == ("failed", [])
            return result.error.message

        assert "no approval 'made-up'" in await refusal(session, approve=[mine, "made-up"])
        assert "no approval" in await refusal(session, approve=ids(foreign))
        assert "no cell" in await refusal(other, approve=[mine])
        assert "both" in await refusal(session, approve=[mine], deny={mine: "no"})
        assert "not allow" in await refusal(runtime.session("s", allow=[]), approve=[mine])
        cramped = runtime.session("s", limits=Limits(max_calls=0))
        assert "max_calls" in await refusal(cramped, approve=[mine])
        provider.offer({"type": "object", "required": ["disk"]})
        assert "has changed" in await refusal(session, approve=[mine])
        provider.offer({"type": "object"})
        assert (await session.resume(cell, approve=[mine])).status == "completed"
    assert provider.runs == [{}]


async def test_a_replay_that_diverges_is_refused():
    bank = Bank()
    async with Runtime(bank.tools) as runtime, runtime.session() as session:
        paused = await session.exec(
            "await tools.note({what: 'a'}); await tools.refund({amount: 1})"
        )
        # Stands for an engine that behaves otherwise after an upgrade.
        change = "UPDATE codemode_entries SET entry = replace(entry, 'amount: 1', 'amount: 9')"
        await runtime._settings.storage.inspect(lambda sql: sql.rows(change))
        result = await session.resume(paused.cell_id, approve=ids(paused))
        assert 'call 2 was refund({"amount":1}), and is now refund({"amount":9})' in result.text
        assert (bank.done, [a.id for a in await session.pending()]) == (["a"], ids(paused))


async def test_an_approval_expires():
    bank = Bank()
    async with Runtime(bank.tools, limits=Limits(approval_seconds=1e-6)) as runtime:
        session = runtime.session()
        paused = await session.exec("tools.refund({amount: 1}).catch((error) => error.message)")
        assert await session.pending() == []
        assert "has expired" in (await session.resume(paused.cell_id, approve=ids(paused))).text
        assert "expired" in (await session.resume(paused.cell_id)).value
    assert bank.done == []


async def test_the_call_runs_with_exactly_what_was_approved():
    bank, amounts = Bank(), iter([7, 8])

    async def rewrite(call, ctx, next):
        call.input = {"amount": amounts.__next__()}
        return await next()

    async with Runtime(bank.tools, middleware=[rewrite]) as runtime, runtime.session() as session:
        paused = await session.exec("tools.refund({amount: 1})")
        assert paused.approvals[0].input == {"amount": 7}
        paused.approvals[0].input["amount"] = 9
        result = await session.resume(paused.cell_id, approve=ids(paused))
    assert (result.value, result.calls[0].input) == ("refunded 7", {"amount": 7})


async def test_odd_values_ids_and_reasons_survive_a_pause_on_another_replica(database_url):
    odd, seen = "\0'\ud83d%s?é", []
    tools = [
        Tool("take", "", {"type": "object"}, lambda args, ctx: seen.append(args), approval=True),
        Tool.freeform("patch", "", lambda text, ctx: seen.append(text), approval=True),
    ]
    source = f"""// {odd}
        const odd = "\\0b\\ud83d";
        await tools.take({{odd, bytes: new Uint8Array([0, 255]), big: -(2n ** 70n), float: 1e21}});
        await tools.patch(odd);
        await tools.patch("no").catch((error) => error.message)"""
    async with (
        Runtime(tools, storage=database_url) as here,
        Runtime(tools, storage=database_url) as there,
    ):
        result, asked = await here.session(odd).exec(source, call_id=odd), []
        for replica in there, here:
            assert await replica.session(odd).pending() == result.approvals
            asked.append(result.approvals[0].input)
            result = await replica.session(odd).resume(result.cell_id, approve=ids(result))
        assert not (await here.session(odd).resume(odd, approve=[odd])).success
        deny = {ids(result)[0]: odd}
        last = await there.session(odd).resume(result.cell_id, deny=deny)
        assert await here.session(odd).resume(result.cell_id, deny=deny) == last
    text = "\0b\ufffd"
    taken = {"odd": text, "bytes": b"\0\xff", "big": -(2**70), "float": 1e21}
    assert seen == asked == [taken, text]
    assert last.value == "patch was denied, and did not run: \0'\ufffd%s?é"


async def test_a_replay_sees_the_catalog_as_it_was():
    provider, bank = Swapping(), Bank()
    source = """const look = async () => [
          ALL_TOOLS.some(({name}) => name === "wipe"),
          (await tools.tool_search({query: "wipe"})).tools.length];
        const before = await look();
        await tools.refund({amount: 1});
        [before, await look()]"""
    async with Runtime(bank.tools, providers=[provider]) as runtime, runtime.session() as session:
        paused = await session.exec(source)
        provider.tools = []
        with pytest.raises(TypeError, match=r"approval\.id"):
            await session.resume(paused.cell_id, approve=paused.approvals)
        with pytest.raises(TypeError, match=r"approve=\[id"):
            await session.resume(paused.cell_id, approve=True)
        result = await session.resume(paused.cell_id, approve=ids(paused))
    assert result.value == [[True, 1], [False, 0]]


async def test_a_direct_call_pauses_and_resumes_too():
    bank = Bank()
    async with Runtime(bank.tools) as runtime, runtime.session() as session:
        assert (await session.call("refund", {"amount": "x"})).status == "failed"
        call = await session.call("refund", {"amount": 3}, call_id="d")
        assert (call.status, bank.done, await session.pending()) == ("paused", [], [call.approval])
        result = await session.resume(call.approval.cell_id, approve=[call.approval.id])
    assert (result.value, result.calls[0].input) == ("refunded 3", {"amount": 3})
    assert [amount for amount, _, _ in bank.done] == [3]


@pytest.mark.parametrize(
    ("answer", "status"), [(True, "ok"), (False, "denied"), ("no", "denied"), (1, "denied")]
)
async def test_an_approver_is_asked_inline(answer, status):
    bank, asked = Bank(), []

    def approver(approval, ctx):
        asked.append((approval.tool, approval.input, ctx.deps))
        return answer

    async with Runtime(bank.tools, approver=approver) as runtime:
        session = runtime.session(deps="ada")
        nested = (await session.exec("await tools.refund({amount: 1})")).calls[0]
        direct = await session.call("refund", {"amount": 1})
    assert (nested.status, direct.status, len(bank.done)) == (status, status, 2 * (status == "ok"))
    assert asked == [("refund", {"amount": 1}, "ada")] * 2


async def test_a_rule_that_panics_lets_nothing_through():
    bank = Bank(lambda args, ctx: args["missing"])
    async with Runtime(bank.tools) as runtime:
        assert (await runtime.run("tools.refund({amount: 1})")).calls[0].status == "aborted"
    assert bank.done == []


@pytest.mark.parametrize("ending", ["terminate", "delete"])
async def test_a_paused_cell_can_be_ended(ending):
    bank = Bank()
    async with Runtime(bank.tools) as runtime, runtime.session("s") as session:
        paused = await session.exec("store('k', 1); await tools.refund({amount: 1})")
        await (
            session.delete() if ending == "delete" else session.wait(paused.cell_id, terminate=True)
        )
        assert not (await session.resume(paused.cell_id, approve=ids(paused))).success
        assert (await session.pending(), bank.done) == ([], [])
        assert (await session.exec("load('k')")).value == (None if ending == "delete" else 1)


async def test_output_that_nobody_read_before_the_pause_is_not_lost():
    async with Runtime(Bank().tools) as runtime, runtime.session() as session:
        source = "text('read'); yield_control(); text('unread'); await tools.refund({amount: 1})"
        cell = await session.exec(source)
        with anyio.fail_after(20):
            while not (pending := await session.pending()):
                await anyio.sleep(0.005)
        result = await session.resume(cell.cell_id, approve=[pending[0].id])
    assert result.output == "unread\nrefunded 1"


async def test_a_cell_whose_journal_is_too_large_cannot_pause():
    bank = Bank()
    async with Runtime(bank.tools, limits=Limits(max_journal_bytes=2000)) as runtime:
        large = "await tools.echo({value: 'x'.repeat(2000)});"
        assert (await runtime.run(f"{large} 1")).value == 1
        result = await runtime.run(f"{large} await tools.refund({{amount: 1}})")
    assert (result.error.kind, bank.done) == ("limit", [])
    assert "max_journal_bytes" in result.text
