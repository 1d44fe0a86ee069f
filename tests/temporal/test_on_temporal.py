import base64
import os
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
import test_cases
from own_workflow import Report
from support import TOOLS, Held
from temporalio import activity
from temporalio.api.workflowservice.v1 import SetWorkerDeploymentCurrentVersionRequest
from temporalio.client import Client, WorkflowHandle, WorkflowHistory, WorkflowUpdateFailedError
from temporalio.common import WorkerDeploymentVersion
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError
from temporalio.worker import Replayer, Worker, WorkerDeploymentConfig

from codemode import (
    CellLibrary,
    Limits,
    Runtime,
    Session,
    StorageError,
    Tool,
    ToolContext,
    ToolError,
    tool,
)
from codemode.agent import model_tool
from codemode.temporal import CodeModePlugin, TemporalSession, cell_workflow, codec, rpc
from codemode.temporal import session as client_side
from codemode.temporal.storage import CellStorage, SessionStorage
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio

TESTS = Path(__file__).parent.parent
HISTORIES = sorted(
    [*TESTS.glob("temporal/histories_*/*.json"), *TESTS.glob("core/**/v0_3/temporal/*.json")]
)


class Shop:
    def __init__(self):
        self.done = []
        self.tools = [*TOOLS, self.note, tool(self.refund, approval=True)]

    async def note(self, what: int | str) -> int:
        self.done.append(what)
        return len(self.done)

    async def refund(self, amount: int, ctx: ToolContext) -> str:
        self.done.append((amount, ctx.deps))
        return f"refunded {amount}"


async def noise() -> str:
    """200,000 characters that do not compress."""
    return base64.b64encode(os.urandom(150_000)).decode()


async def until(look):
    with anyio.fail_after(60):
        while not (found := await look()):
            await anyio.sleep(0.05)
    return found


async def history_of(client, queue, session, cell_id=""):
    id = codec.workflow_id(queue, session.id, cell_id)
    return await client.get_workflow_handle(id).fetch_history()


async def test_the_cases_give_the_same_results_as_they_do_locally(serving):
    cases, at_once = [each.values[0] for each in test_cases.cases()], anyio.Semaphore(4)

    async def check(number, case):
        async with at_once:
            test_cases.check(case, await open_session(f"s{number}").exec(case["source"]))

    @tool(read_only=True)
    async def sleep(ms: int):
        await anyio.sleep(min(ms, 100) / 50)
        return await test_cases.sleep(ms)

    # A call takes longer to start here, so races and deadlines need wider margins.
    tools = [sleep if each is test_cases.sleep else each for each in test_cases.TOOLS]
    limits = test_cases.LIMITS.model_copy(update={"linger_seconds": 5, "yield_seconds": None})
    async with serving(tools, limits=limits) as open_session:
        async with anyio.create_task_group() as group:
            for number, case in enumerate(cases):
                group.start_soon(check, number, case)


async def test_a_model_loop_needs_no_other_change(serving):
    async with serving(TOOLS) as open_session, open_session("s", allow=["add"]) as session:
        async with Runtime(TOOLS) as runtime:
            assert session.specs("anthropic") == runtime.session(allow=["add"]).specs("anthropic")
        code = "text(await tools.add({a: 1, b: 2})); await tools.echo({value: 1})"
        calls = [
            {"type": "tool_use", "id": "a", "name": "exec", "input": {"code": code}},
            {"type": "tool_use", "id": "b", "name": "yours", "input": {}},
        ]
        reply = await session.respond("anthropic", calls)
    assert (reply.results[0].output, reply.unhandled) == ("3", calls[1:])
    assert "no tool named 'echo'" in reply.items[0]["content"][0]["content"][0]["text"]


async def test_one_call_id_is_one_cell(serving):
    shop, results, source = Shop(), [], "await tools.note({what: 'a'})"

    async def send():
        results.append(await session.exec(source, call_id="x"))

    async with serving(shop.tools) as open_session:
        session = open_session("s")
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(send)
        await send()
        assert "id was used before" in (await session.exec("1", call_id="x")).text
        assert (await session.wait("c" + "0" * 16)).refusal == "unknown_cell"
        assert (await open_session("other").wait(results[0].cell_id)).refusal == "unknown_cell"
    assert ([result.value for result in results], shop.done) == ([1] * 4, ["a"])


async def test_values_and_earlier_cells_need_no_database(serving):
    async with serving(TOOLS) as open_session:
        await open_session("s").exec("store('k', 2n ** 70n); await tools.echo({value: 'é'}); 7")
    async with serving(TOOLS) as open_session:
        result = await open_session("s").exec(
            "[load('k'), recall().value, recall().calls[0].result]"
        )
        assert result.value == [2**70, 7, "é"]
        assert (await open_session("other").exec("load('k')")).value is None
        full = await open_session("s").exec("for (let i = 0; ; i++) store('' + i, 'x'.repeat(2e5))")
    assert "max_store_bytes (1,048,576)" in full.text


async def test_variables_are_kept_with_no_database(serving):
    cells = [
        "const seen = new Set(['é']), quotes = '\"'.repeat(1e5), count = () => seen.size",
        "seen.add(2); const [a, b, c, d] = [2, 3, 4, 5].map(n => 'x'.repeat(24e4 + n))",
        "[count(), quotes.length]",
        "[a, b, c, d].length",
    ]
    async with serving(TOOLS) as open_session:
        results = [await open_session("s", keep_variables=True).exec(cell) for cell in cells]
    assert results[2].value == [2, 1e5]
    assert "too much data" in results[3].text


async def test_an_approval_outlives_every_worker_and_no_credential_is_in_the_history(
    serving, client, queue
):
    shop, plugin = Shop(), {"deps": lambda key: f"secret of {key}"}
    source = "text(await tools.note({what: 'a'})); await tools.refund({amount: 5})"
    async with serving(shop.tools, plugin=plugin) as open_session:
        paused = await open_session("s", deps_key="t1").exec(source)
    async with serving(shop.tools, plugin=plugin) as open_session:
        session = open_session("s")
        assert await session.pending() == paused.approvals
        assert (await session.resume(paused.cell_id, approve=["x"])).refusal == "unknown_approval"
        for _ in range(2):
            result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
            assert result.output == "refunded 5"
        assert await session.pending() == []
        await client.get_workflow_handle(codec.workflow_id(queue, "s", result.cell_id)).result()
        history = await history_of(client, queue, session, result.cell_id)
    assert shop.done == ["a", (5, "secret of t1")]
    saved = b"".join(event.SerializeToString() for event in history.events)
    assert b"refunded 5" in saved and b"secret" not in saved


async def test_a_saved_cell_pauses_and_its_call_is_approved_with_an_edit(serving, tmp_path):
    shop = Shop()
    header = '// @tool: {"description": "Pay.", "input_schema": {"type": "object"}}'
    (tmp_path / "pay.js").write_text(f"{header}\nreturn await tools.refund(args)")
    async with serving(shop.tools, providers=[CellLibrary(tmp_path)]) as open_session:
        session = open_session("s")
        (approval,) = (await session.exec("tools.pay({amount: 5})")).approvals
        with pytest.raises(TypeError, match="is a string"):
            await session.resume(approval.cell_id, approve=[5])
        result = await session.resume(approval.cell_id, edit={approval.id: {"amount": 4}}, by="ops")
    assert (result.value, shop.done) == ("refunded 4", [(4, None)])


async def test_a_denial_spares_approved_calls_and_a_later_decision_must_agree(
    serving, client, queue
):
    @tool(approval=True)
    async def pay(amount: int, ctx: ToolContext, note: bytes = b"rent") -> None:
        paid[amount] = ctx.call_id

    paid, source = {}, "await Promise.all([1, 2, 3].map(amount => tools.pay({amount})))"
    async with serving([pay], limits=Limits(max_concurrent_calls=1)) as open_session:
        paused = await (session := open_session("s")).exec(source, call_id="c")
        other = await open_session("other").exec(source, call_id="c")
        assert [each.defaults for each in paused.approvals] == [{"note": b"rent"}] * 3
        assert await session.pending() == paused.approvals
        no, *yes = (each.id for each in paused.approvals)
        resume = partial(session.resume, paused.cell_id)
        assert (await resume(approve=yes, deny={no: "No."})).status == "failed"
        await client.get_workflow_handle(codec.workflow_id(queue, "s", paused.cell_id)).result()
        for late in {"approve": [no]}, {"deny": {yes[0]: ""}}, {"edit": {yes[0]: {"amount": 9}}}:
            assert (await resume(**late)).refusal == "bad_request"
        assert "No." in (await resume(approve=yes)).text
    assert paid == {each.input["amount"]: each.call_id for each in paused.approvals[1:]}
    assert paid[2].startswith("c/") and paid[2] != other.approvals[1].call_id


async def test_a_write_outlives_the_code_of_its_cell(serving):
    held = Held()
    async with serving([held.tool], limits=Limits(linger_seconds=0.05)) as open_session:
        first = await (session := open_session("s")).exec("tools.held(); 1")
        await held.entered.wait()
        held.release.set()
        last = await session.wait(first.cell_id)
    assert (first.status, last.status, last.calls[0].status) == ("running", "completed", "ok")


async def test_history_is_kept_in_the_storage_of_the_workers(serving, tmp_path):
    shop, source = Shop(), "await tools.refund({amount: 5})"
    options = {"storage": f"sqlite:///{tmp_path}/db", "history": True}
    async with serving(shop.tools, **options) as open_session:
        paused = await open_session("s").exec(source)
        await open_session("s").resume(paused.cell_id, approve=[paused.approvals[0].id], by="ops")
    async with serving(shop.tools, approver=lambda *_: True, **options) as open_session:
        await open_session("s").exec(source)
    async with Runtime([], **options) as runtime:
        records = await runtime.session("s").history()
    assert [
        (record.status, [call.status for call in record.calls], [d.by for d in record.decisions])
        for record in records
    ] == [("completed", ["ok"], ["ops"]), ("completed", ["ok"], [None])]


async def test_an_approval_expires_by_a_timer(serving):
    shop = Shop()
    source = "await tools.refund({amount: 5}).catch(e => tools.note({what: e.message}))"

    async def done():
        return shop.done

    async with serving(shop.tools, limits=Limits(approval_seconds=0.5)) as open_session:
        paused = await open_session("s").exec(source)
        assert "nobody decided" in (await until(done))[0]
        assert (await open_session("s").wait(paused.cell_id)).status == "completed"


async def test_many_clients_can_ask_of_one_cell_at_once(serving):
    """A workflow has room for ten updates in flight, and the cell's host needs some of them."""
    shop, results = Shop(), []

    async def approve(approval):
        results.append(await session.resume(approval.cell_id, approve=[approval.id]))

    source = "Promise.all(Array.from({length: 12}, (_, amount) => tools.refund({amount})))"
    async with serving(shop.tools) as open_session:
        paused = await (session := open_session("s")).exec(source)
        with anyio.fail_after(60):
            async with anyio.create_task_group() as group:
                for approval in paused.approvals:
                    group.start_soon(approve, approval)
        assert (await session.wait(paused.cell_id)).status == "completed"
    assert (len(results), sorted(shop.done)) == (12, [(amount, None) for amount in range(12)])


async def test_an_update_that_a_worker_dropped_is_sent_again(serving, monkeypatch):
    shop, dropped = Shop(), []

    async def refuse():
        raise WorkflowUpdateFailedError(ApplicationError("Dropped.", type="UnprocessedUpdate"))

    def drop_first(owner, method):
        send = getattr(owner, method)

        async def dropping(self, name, *arguments, **options):
            if (method, name) in dropped:
                return await send(self, name, *arguments, **options)
            dropped.append((method, name))
            return SimpleNamespace(result=refuse) if method == "start_update" else await refuse()

        monkeypatch.setattr(owner, method, dropping)

    drop_first(WorkflowHandle, "start_update")
    drop_first(WorkflowHandle, "execute_update")
    drop_first(Client, "execute_update_with_start_workflow")
    source = (
        "store('a', 1); await tools.note({what: 'x'}); await tools.refund({amount: 2}); load('a')"
    )
    async with serving(shop.tools) as open_session:
        with anyio.fail_after(30):
            paused = await (session := open_session("s")).exec(source)
            result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
    assert (result.value, shop.done) == (1, ["x", (2, None)])
    assert {name for _, name in dropped} == {"request", "exchange", "store", "list_cell"}


async def test_long_waits_do_not_hold_up_a_termination(serving, monkeypatch):
    held, waits, wait = Held(), [], Session.wait

    async def counted(*arguments, **options):
        waits.append(1)
        return await wait(*arguments, **options)

    async def four_are_waiting():
        return len(waits) > 4  # The first was the `exec`.

    monkeypatch.setattr(Session, "wait", counted)
    async with serving([held.tool]) as open_session:
        first = await (session := open_session("s")).exec("yield_control(); await tools.held()")
        async with anyio.create_task_group() as group:
            for _ in range(6):
                group.start_soon(partial(session.wait, first.cell_id, yield_seconds=600))
            await until(four_are_waiting)
            assert (await session.wait(first.cell_id, terminate=True)).status == "terminated"


async def test_a_request_that_fails_on_the_worker_is_answered(serving, monkeypatch):
    async def broken(*arguments, **options):
        raise KeyError("secret")

    async with serving(Shop().tools) as open_session:
        paused = await (session := open_session("s")).exec("tools.refund({amount: 5})")
        monkeypatch.setattr(Session, "resume", broken)
        with anyio.fail_after(20):
            result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        assert await session.pending() == paused.approvals
    assert result.error.kind == "crash" and "secret" not in result.text


async def test_attempts_that_keep_failing_come_ever_more_slowly(
    serving, client, queue, monkeypatch
):
    faults, open_storage = [StorageError("down")] * 3, CellStorage.open

    async def failing(*arguments):
        if faults:
            raise faults.pop()
        return await open_storage(*arguments)

    monkeypatch.setattr(CellStorage, "open", failing)
    async with serving(TOOLS) as open_session:
        result = await (session := open_session("s")).exec("6 * 7")
        events = (await history_of(client, queue, session, result.cell_id)).events
    timers = [event.timer_started_event_attributes.start_to_fire_timeout for event in events]
    assert [ms for timer in timers if (ms := timer.ToMilliseconds())] == [100, 200, 400]


async def test_a_cell_whose_workflow_was_terminated_is_not_pending(serving, client, queue):
    async with serving(Shop().tools) as open_session:
        paused = await (session := open_session("s")).exec("tools.refund({amount: 5})")
        await client.get_workflow_handle(codec.workflow_id(queue, "s", paused.cell_id)).terminate()
        assert await session.pending() == []


async def test_the_limit_on_sources_is_that_of_the_workers(serving):
    shop = Shop()
    async with serving(shop.tools, limits=Limits(max_source_bytes=100)) as open_session:
        result = await open_session("s").exec("await tools.note({what: 1})" + ";" * 100)
    assert "max_source_bytes (100)" in result.text and not shop.done


async def test_termination_reaches_a_running_activity(serving):
    held = Held()
    async with serving([held.tool]) as open_session:
        session = open_session("s")
        first = await session.exec("const p = tools.held(); text(1); yield_control(); await p")
        await held.entered.wait()
        assert (await session.wait(first.cell_id, yield_seconds=0)).status == "running"
        last = await session.wait(first.cell_id, terminate=True)
        await held.unwound.wait()
    assert (first.output, last.status, last.calls[0].status) == ("1", "terminated", "cancelled")


@pytest.mark.parametrize(("idempotent", "status", "runs"), [(False, "unknown", 1), (True, "ok", 2)])
async def test_a_cell_goes_on_elsewhere_when_its_host_stops(serving, idempotent, status, runs):
    shop, held = Shop(), Held(idempotent=idempotent)
    source = "await tools.note({what: 'a'}); yield_control(); await tools.held().catch(() => {})"
    async with serving([*shop.tools, held.tool]) as open_session:
        cell_id = (await open_session("s").exec(f"{source}; tools.note({{what: 'b'}})")).cell_id
        await held.entered.wait()
    held.release.set()
    async with serving([*shop.tools, held.tool]) as open_session:
        result = await open_session("s").wait(cell_id)
    assert (shop.done, held.runs) == (["a", "b"], runs)
    assert [call.status for call in result.calls] == [status, "ok"]


async def test_a_worker_stops_though_no_other_is_left_to_answer_it(serving, monkeypatch):
    asked = anyio.Event()

    async def unanswered(*arguments):
        asked.set()
        await anyio.sleep_forever()

    async with anyio.create_task_group() as group:
        with monkeypatch.context() as patch:
            patch.setattr(SessionStorage, "list_cell", unanswered)
            async with serving(TOOLS) as open_session:
                group.start_soon(partial(open_session("s").exec, "6 * 7", call_id="x"))
                await asked.wait()
        async with serving(TOOLS):
            assert (await open_session("s").exec("6 * 7", call_id="x")).value == 42
        group.cancel_scope.cancel()


async def test_a_tool_can_have_a_task_queue_of_its_own(serving, queue):
    async def where() -> str:
        return activity.info().task_queue

    tools, plugin = [where, tool(where, name="far")], {"task_queues": {"far": f"{queue}-far"}}
    async with serving(tools, plugin=plugin) as open_session, serving(tools, on=f"{queue}-far"):
        result = await open_session("s").exec("Promise.all([tools.where(), tools.far()])")
    assert result.value == [queue, f"{queue}-far"]


async def test_a_cells_budget_for_a_model_is_not_counted_by_the_worker(serving):
    async def anew(args, ctx):  # As if each call reached another worker.
        return await model_tool(model, max_calls=2).handler(args, ctx)

    model = ScriptedModel(["yes"] * 3)
    cell = "Promise.all([...'abc'].map(prompt => tools.ask({prompt}).catch(() => 'over')))"
    async with serving([Tool("ask", "", {"type": "object"}, anew)]) as open_session:
        assert (await open_session("s").exec(cell)).value == ["yes", "yes", "over"]


async def test_middleware_limits_and_exclusive_tools_apply(serving):
    running = []

    async def alone() -> int:
        running.append(1)
        await anyio.sleep(0.05)
        return len(running) + running.pop() - 1

    async def large() -> str:
        return "x" * 300_000

    async def quota(call, ctx, next):
        if call.name == "echo":
            raise ToolError("No more.", fatal=True)
        return await next()

    tools = [*TOOLS, large, noise, tool(alone, concurrency="exclusive")]
    async with serving(tools, middleware=[quota]) as open_session:
        session = open_session("s", limits=Limits(max_calls=3))
        assert (await session.exec("Promise.all([1, 2, 3].map(() => tools.alone()))")).value == [
            1
        ] * 3
        assert "No more." in (await session.exec("tools.echo({value: 1}).catch(() => 1)")).text
        assert "max_calls (3)" in (await session.exec("for (;;) await tools.alone()")).text
        assert "max_value_bytes (262,144)" in (await session.exec("tools.large()")).text
        assert "max_source_bytes" in (await session.exec("1;" * 200_000)).text
        picture = "image('data:image/png;base64,' + await tools.noise())"
        pictures = await open_session("s").exec(
            f"text('kept'); for (let i = 0; i < 4; i++) {picture}"
        )
    assert pictures.output == "kept" and "images and sounds were left out" in pictures.text


@pytest.mark.parametrize("is_stopped", [False, True])
@pytest.mark.parametrize("alone", ["held", "note"])
async def test_an_exclusive_call_keeps_other_cells_out_on_any_worker(
    serving, client, queue, alone, is_stopped
):
    def concurrency(name):
        return "exclusive" if name == alone else "cell"

    async def is_queued():
        history = await history_of(client, queue, session)
        return any(second.cell_id.encode() in e.SerializeToString() for e in history.events)

    shop, held = Shop(), Held(concurrency=concurrency("held"))
    tools = [held.tool, tool(shop.note, concurrency=concurrency("note"))]
    plugin = {"task_queues": {"note": f"{queue}-far"}}
    async with serving(tools, plugin=plugin) as open_session, serving(tools, on=f"{queue}-far"):
        first = await (session := open_session("s")).exec("yield_control(); await tools.held()")
        await held.entered.wait()
        second = await session.exec("yield_control(); await tools.note({what: 'second'})")
        await until(is_queued)
        await open_session("other").exec("await tools.note({what: 'other'})")
        assert shop.done == ["other"]
        if is_stopped:
            id = codec.workflow_id(queue, "s", first.cell_id)
            await client.get_workflow_handle(id).terminate()
        held.release.set()
        assert (await session.wait(second.cell_id)).value == 2


async def test_calls_that_await_their_turn_never_start_once_the_cell_has_failed(serving):
    async def slow() -> None:
        await anyio.sleep(1)  # Within `linger_seconds`, and long after the cell has failed.

    shop = Shop()
    source = "tools.slow(); tools.note({what: 1}); await new Promise(r => setTimeout(r)); null.x"
    async with serving([shop.note, tool(slow, concurrency="exclusive")]) as open_session:
        result = await open_session("s").exec(source)
    assert ([call.status for call in result.calls], shop.done) == (["ok", "not_started"], [])


async def test_a_long_allow_does_not_overfill_a_message(serving):
    allow = ["add", *(f"{number:0>60}" for number in range(1500))]
    source = "(await Promise.all(Array.from({length: 50}, (_, a) => tools.add({a, b: 1})))).at(-1)"
    async with serving(TOOLS) as open_session:
        assert (await open_session("s", allow=allow).exec(source)).value == 50
        with pytest.raises(ValueError, match="task queue of their own"):
            open_session("s", allow=allow * 2)


async def test_a_long_cell_continues_as_new(serving, client, queue, monkeypatch):
    monkeypatch.setattr(client_side, "EVENTS_PER_RUN", 60)
    shop = Shop()
    pair = "Promise.all([i, i + 1].map(what => tools.note({what})))"
    source = f"for (let i = 0; i < 20; i += 2) await {pair}"
    async with serving(shop.tools) as open_session:
        result = await (session := open_session("s")).exec(source)
        first = (await history_of(client, queue, session, result.cell_id)).events[0]
    assert first.workflow_execution_started_event_attributes.continued_execution_run_id
    assert (result.status, sorted(shop.done)) == ("completed", list(range(20)))
    assert len(result.calls) == 20


async def test_a_journal_that_is_too_large_to_carry_stays_in_its_run(serving, monkeypatch):
    monkeypatch.setattr(client_side, "EVENTS_PER_RUN", 100)

    source = "let n = 0; for (let i = 0; i < 14; i++) n += (await tools.noise()).length; n"
    async with serving([noise]) as open_session:
        assert (await open_session("s").exec(source)).value == 14 * 200_000


def at_once(count, call):
    return f"(await Promise.all(Array.from({{length: {count}}}, () => {call}))).length"


async def test_results_that_would_overfill_the_history_end_the_cell_at_a_limit(serving):
    async def download() -> str:
        ran.append(1)
        return await noise()

    ran, limits = [], Limits(max_concurrent_calls=300, yield_seconds=None)
    async with serving([download], limits=limits) as open_session:
        session = open_session("s", heartbeat_seconds=120)
        result = await session.exec(at_once(300, "tools.download()"))
    assert result.error.kind == "limit"
    assert sum(call.status in ("ok", "cancelled") for call in result.calls) >= len(ran) >= 64


async def test_large_calls_that_start_together_all_run(serving):
    async def upload(data: str) -> str:
        ran.append(len(data))
        if len(ran) == 24:
            all_in.set()
        with anyio.fail_after(30):
            await all_in.wait()
        return '"字' * 40_000

    ran, all_in = [], anyio.Event()
    source = "const data = await tools.noise();" + at_once(24, "tools.upload({data})")
    async with serving([noise, upload], limits=Limits(yield_seconds=None)) as open_session:
        result = await open_session("s", heartbeat_seconds=120).exec(source)
    assert (result.value, ran) == (24, [200_000] * 24)


async def test_polling_leaves_a_paused_cell_room_to_go_on(serving, monkeypatch):
    monkeypatch.setattr(client_side, "EVENTS_PER_RUN", 1)
    monkeypatch.setattr(cell_workflow, "_MAX_CARRIED", 1)
    monkeypatch.setattr(cell_workflow, "_MAX_POLLS", 1)
    source = "for (const what of 'abc') await tools.note({what}); tools.refund({amount: 5})"
    async with serving(Shop().tools) as open_session:
        (approval,) = (await (session := open_session("s")).exec(source)).approvals
        with pytest.raises(StorageError, match="too many waits"):
            await session.wait(approval.cell_id)
        assert (await session.resume(approval.cell_id, approve=[approval.id])).value == "refunded 5"


async def test_an_update_that_workers_always_drop_is_given_up(client, queue, monkeypatch):
    async def drop(*arguments, **options):
        raise WorkflowUpdateFailedError(ApplicationError("Dropped.", type="UnprocessedUpdate"))

    monkeypatch.setattr(WorkflowHandle, "execute_update", drop)
    monkeypatch.setattr(rpc, "_NOT_TAKEN_SECONDS", 0)
    with pytest.raises(StorageError, match="dropped a request 100 times"):
        await TemporalSession(client, "s", task_queue=queue).wait("c" + "0" * 16)


async def test_the_plugin_joins_a_versioned_worker_and_leaves_its_settings(client, queue):
    async def is_current():
        request = SetWorkerDeploymentCurrentVersionRequest(
            namespace="default", deployment_name=queue, build_id="1"
        )
        with suppress(RPCError):  # Until the server has seen the worker.
            return await client.workflow_service.set_worker_deployment_current_version(request)

    versioning = WorkerDeploymentConfig(WorkerDeploymentVersion(queue, "1"), True)
    async with Runtime(TOOLS) as runtime:
        client = Client(**client.config() | {"plugins": [CodeModePlugin(runtime)]})
        async with Worker(client, task_queue=queue, deployment_config=versioning) as worker:
            await until(is_current)
            async with TemporalSession(client, "s", task_queue=queue) as session:
                result = await session.exec("store('k', await tools.add({a: 1, b: 2})); load('k')")
    throttle = worker.config(active_config=True)["max_heartbeat_throttle_interval"]
    assert (result.value, throttle) == (3, timedelta(seconds=60))


async def test_a_workflow_of_your_own_can_run_a_cell(serving, client, queue):
    shop = Shop()
    async with serving(shop.tools, workflows=[Report]) as open_session:
        source = "await tools.refund({amount: await tools.add({a: 1, b: 2})})"
        handle = await client.start_workflow(Report.run, source, id=queue, task_queue=queue)
        (approval,) = await until(open_session("s").pending)
        await open_session("s").resume(approval.cell_id, approve=[approval.id])
        assert await handle.result() == "refunded 3"


async def test_mistakes_say_what_to_do(client, queue, monkeypatch):
    monkeypatch.setattr(client_side, "_DESCRIBE_SECONDS", 1)
    with pytest.raises(TypeError, match="deps_key must be JSON"):
        TemporalSession(client, "s", task_queue=queue, deps_key=object())
    with pytest.raises(TypeError, match="list of names"):
        TemporalSession(client, "s", task_queue=queue, allow=lambda name: True)
    session = TemporalSession(client, "s", task_queue=queue)
    with pytest.raises(RuntimeError, match="async with"):
        session.specs("anthropic")
    with pytest.raises(StorageError, match="Start one with CodeModePlugin"):
        await session.__aenter__()


@pytest.mark.parametrize("path", HISTORIES, ids=lambda path: "/".join(path.parts[-3:]))
async def test_histories_of_every_format_replay(path):
    """record_histories.py made them. A new format gets new files, and these stay."""
    history = WorkflowHistory.from_json(path.stem, path.read_text())
    async with Runtime() as runtime:
        replayed = await Replayer(workflows=[], plugins=[CodeModePlugin(runtime)]).replay_workflow(
            history
        )
    assert replayed.replay_failure is None and len(history.events) > 10
