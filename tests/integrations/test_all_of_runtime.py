"""Storage, providers, events and middleware work in each adapter, in streaming runs."""

import signal
import subprocess
import sys
from functools import partial

import anyio
import applications
import pytest
from applications import FRAMEWORKS, payer, wipe

from codemode import Provider, ToolContext, after, tool

pytestmark = pytest.mark.anyio


@pytest.fixture(params=FRAMEWORKS)
def application(request):
    pytest.importorskip(FRAMEWORKS[request.param])
    return getattr(applications, request.param)


PAUSES = """
    store("first", await tools.pay({amount: 1}));
    await tools.pay({amount: 20});
    await tools.pay({amount: 2});
    await tools.pay({amount: 30});
"""
DIES = (
    "await tools.pay({amount: 4}); await tools.pay({amount: 3}).catch(text); tools.pay({amount: 5})"
)


async def test_cells_are_resumed_after_sigkill_with_no_call_repeated(application, tmp_path):
    command = [sys.executable, applications.__file__, application.__name__, tmp_path, PAUSES, DIES]
    assert subprocess.run(command, timeout=50).returncode == -signal.SIGKILL

    mode, agent, run = application(payer(tmp_path), storage=f"sqlite:///{tmp_path}/cells.db")
    async with mode:
        (first,) = await mode.pending(conversation="chat")
        assert await mode.pending() == [first] and await mode.pending(conversation="other") == []
        decision = {"cell_id": first.cell_id, "approve": [first.id]}
        with pytest.raises(TypeError, match="agent=agent"):
            await mode.resume(**decision)
        stranger = await mode.resume(**decision, conversation="other", agent=agent, context="eve")
        assert stranger.refusal == "unknown_cell"

        result = await mode.resume(**decision, conversation="chat", agent=agent, context="bob")
        (second,) = result.approvals  # The agent's rule still holds.
        for _ in range(2):
            result = await mode.resume(
                first.cell_id, approve=[second.id], agent=agent, context="cy"
            )
            assert result.status == "completed"

        (cell_id,) = await mode.interrupted()
        (call,) = await mode.unknown_calls(cell_id)
        result = await mode.resume(cell_id, settle={call.id: 3}, agent=agent, context="di")
        assert result.value == 5 and "may have taken effect" not in result.output
        assert (await run("load('first')", "ann"))[1].endswith("\n1")
    paid = (tmp_path / "ledger").read_text().splitlines()
    assert paid == ["ann 1", "ann 4", "ann 3", "bob 20", "bob 2", "cy 30", "di 5"]


async def test_variables_and_earlier_cells_reach_the_next_run(application, tmp_path):
    mode, _, run = application(payer(tmp_path), keep_variables=True)
    async with mode:
        await run("const paid = new Set([await tools.pay({amount: 1})])", "ann")
        assert (await run("[...paid, recall().calls[0].result]", "ann"))[1].endswith("\n[1,1]")


async def test_eviction_leaves_what_is_stored(application, tmp_path):
    keys, storage = iter([7, "7", ("é" * 300,), 7, 7.5]), f"sqlite:///{tmp_path}/cells.db"
    options = {"storage": storage, "conversation": lambda ctx: next(keys), "max_conversations": 1}
    mode, agent, run = application(payer(tmp_path), **options)
    async with mode:
        for amount in 11, 12, 13:
            await run(f"store('n', {amount}); tools.pay({{amount: {amount}}})", "ann")
        assert [each.input["amount"] for each in await mode.pending()] == [11, 12, 13]
        assert (await run("load('n')", "ann"))[1].endswith("\n11")
        (one,) = await mode.pending(conversation="7")
        assert (await mode.resume(one.cell_id, approve=[one.id], agent=agent)).value == 12
        with pytest.raises(Exception, match="not float"):
            await run("1", "ann")


class Weather(Provider):
    tools = ()

    async def start(self):
        def forecast(ctx: ToolContext) -> str:
            return f"rain in {ctx.session_id}"

        self.tools = (forecast,)

    async def aclose(self):
        self.tools = ()

    def described_tools(self):
        return self.tools


async def test_providers_events_middleware_and_our_own_tools(application, tmp_path):
    events, seen, weather = [], [], Weather()

    async def watch(call, ctx, next):
        seen.append(call.name)
        return await next()

    options = {"providers": [weather], "on_event": events.append, "middleware": [watch]}
    mode, _, run = application(payer(tmp_path), [wipe], **options)
    async with mode:
        cell = "await tools.pay({amount: 1}); text(await tools.forecast()); tools.wipe()"
        description, text = await run(cell, "ann")
        assert "forecast(" in description and "Promise<number>" in description
        assert "rain in chat" in text and seen == ["pay", "forecast", "wipe"]
        (approval,) = await mode.pending()
        assert (await mode.resume(approval.cell_id, approve=[approval.id])).value == "wiped"
    ended = [(e.session_id, e.call.name) for e in events if e.call and e.call.status == "ok"]
    assert ended == [("chat", name) for name in ("pay", "forecast", "wipe")] and not weather.tools


def decisions_of(framework):
    """To approve, to approve an amount of 11 instead, and to deny."""
    if framework == "langchain":
        edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 11}}}
        return {"type": "approve"}, edit, {"type": "reject", "message": "No."}
    from pydantic_ai import ToolApproved, ToolDenied

    return True, ToolApproved(override_args={"amount": 11}), ToolDenied("No.")


async def test_an_edit_in_the_frameworks_own_terms_is_run_told_and_recorded(application, tmp_path):
    events = []
    mode, _, run = application(payer(tmp_path), history=True, on_event=events.append, events="all")
    async with mode:
        await run(
            "await Promise.allSettled([20, 30, 40].map((amount) => tools.pay({amount})))", "a"
        )
        pending = sorted(await mode.pending(), key=lambda approval: approval.input["amount"])
        ids, resume = [each.id for each in pending], partial(mode.resume, pending[0].cell_id)
        assert (await resume(edit={ids[1]: {"amount": "all"}})).refusal == "bad_request"
        with pytest.raises((TypeError, ValueError), match="decision"):
            await resume(decisions={ids[0]: {"type": "respond", "message": "Paid."}})
        decided = {"approve": ids[:1], "edit": {ids[1]: {"amount": 11}}, "deny": {ids[2]: "No."}}
        if (framework := application.__name__) != "openai":
            decided = {"decisions": dict(zip(ids, decisions_of(framework), strict=True))}
        result = await resume(**decided, by="Ada")
        assert (await resume(**decided, by="Ada")).value == result.value
        (record,) = await mode.history(conversation="chat")
        assert await mode.history() == [record] and await mode.history(conversation="other") == []
    assert sorted((tmp_path / "ledger").read_text().splitlines()) == ["a 11", "a 20"]
    assert '"amount" is 11, not 30' in result.text and events[-1].kind == "cell_ended"
    assert [(each.by, each.edit, each.reason) for each in record.decisions] == [
        ("Ada", None, None),
        ("Ada", {"amount": 11}, None),
        ("Ada", None, "No."),
    ]


@pytest.mark.parametrize(
    ("allowed", "name", "told"),
    [(["approve"], "pay", "do not allow an edit"), (["approve", "edit"], "wipe", "not the tool")],
)
async def test_langchain_edits_only_what_its_rule_allows(tmp_path, allowed, name, told):
    pytest.importorskip("langchain")
    mode, _, run = applications.langchain(payer(tmp_path), allowed=allowed)
    async with mode:
        await run("await tools.pay({amount: 20})", "ann")
        (approval,) = await mode.pending()
        edit = {"type": "edit", "edited_action": {"name": name, "args": {"amount": 11}}}
        result = await mode.resume(approval.cell_id, decisions={approval.id: edit})
        assert told in result.error.message and await mode.pending() == [approval]


LOOP = "for (const amount of [20, 5, 30, 40]) await tools.pay({ amount }).catch(text);"


async def test_a_plan_of_the_frameworks_calls_is_decided_at_once_elsewhere(application, tmp_path):
    storage = f"sqlite:///{tmp_path}/cells.db"
    mode, _, run = application(payer(tmp_path), storage=storage)
    async with mode:
        await run(LOOP, "ann")
        (first,) = await mode.pending()
        plan = await mode.plan(first.cell_id)
    assert plan.is_complete and not (tmp_path / "ledger").exists()
    ids = {each.input["amount"]: each.id for each in plan.approvals}
    assert list(ids) == [20, 5, 30, 40]

    mode, agent, _ = application(payer(tmp_path), storage=storage)
    async with mode:
        again = await mode.plan(first.cell_id, agent=agent, context="bob")
        assert [each.input["amount"] for each in again.approvals] == list(ids)
        decided = {"deny": {ids[5]: "no"}, "edit": {ids[40]: {"amount": 41}}}
        result = await mode.resume(
            first.cell_id, approve=[ids[20], ids[30]], **decided, agent=agent, context="bob"
        )
    assert result.status == "completed"
    assert (tmp_path / "ledger").read_text().splitlines() == ["bob 20", "bob 30", "bob 41"]


async def test_a_plan_owns_up_to_what_the_framework_may_ask(application, tmp_path):
    mode, _, run = application(payer(tmp_path), [wipe])
    async with mode:
        await run(f"await tools.wipe(); {LOOP}", "ann")
        (first,) = await mode.pending()
        assert "whether pay asks" in (await mode.plan(first.cell_id)).reason
        result = await mode.resume(first.cell_id, approve=[first.id], grant=["pay"])
    assert result.status == "completed"
    assert len((tmp_path / "ledger").read_text().splitlines()) == 4


async def test_a_foreseen_call_is_edited_only_if_the_agents_rules_allow_it(tmp_path):
    mode, _, run = applications.langchain(payer(tmp_path), allowed=["approve"])
    async with mode:
        await run(LOOP, "ann")
        (first,) = await mode.pending()
        last = (await mode.plan(first.cell_id)).approvals[-1]
        result = await mode.resume(first.cell_id, edit={last.id: {"amount": 41}})
    assert "do not allow an edit" in result.text


async def test_a_cell_is_taken_back(application, tmp_path):
    undone, events = [], []
    book = tool(lambda: 7, name="book", undo=lambda _, seat, ctx: undone.append((seat, ctx.deps)))
    mode, _, run = application(payer(tmp_path), [book], on_event=events.append)
    async with mode:
        await run("await tools.book(); await tools.pay({ amount: 1 })", "ann")
        assert (await mode.undo(events[0].cell_id, conversation="other")).refusal == "unknown_cell"
        result = await mode.undo(events[0].cell_id, deps="bob")
    assert undone == [(7, "bob")] and [each["tool"] for each in result.value["standing"]] == ["pay"]


@pytest.mark.parametrize(("conversation", "asks"), [(lambda ctx: "chat", 0), (None, 1)])
async def test_after_always_asks_in_a_conversation_with_no_id(conversation, asks, tmp_path):
    send = tool(lambda: "sent", name="send", approval=after("wipe"))
    mode, _, run = applications.openai(payer(tmp_path), [wipe, send], conversation=conversation)
    async with mode:
        await run("await tools.send()", "ann")
        assert len(await mode.pending()) == asks


async def test_closing_lets_the_write_of_a_cell_that_has_yielded_finish(application):
    done, started = [], anyio.Event()

    @tool
    async def send(to: int) -> None:
        started.set()
        await anyio.sleep(0.3)
        done.append(to)

    mode, _, run = application(None, [send])
    async with mode:
        await run("yield_control(); await tools.send({to: 1}); await tools.send({to: 2})", "ann")
        await started.wait()
    assert done == [1]
