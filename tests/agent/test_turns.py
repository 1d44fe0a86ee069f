import re
import time

import anyio
import pytest
from agent_tools import Work, names, outputs
from support import Held

from codemode import Limits, Runtime, StorageError, ToolContext
from codemode.agent import Agent, Response, Usage
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio


def note(text):
    return ("note", {"text": text})


async def test_code_mode_offers_exec_and_wait_and_streams_what_happens():
    work = Work()
    cell = "notify('hi'); await tools.note({text: 'a'})"
    model = ScriptedModel([["Looking.", ("exec", cell), note("b")], "Done."])
    async with Runtime([work.note]) as runtime, Agent(model, runtime, instructions="Be.") as agent:
        async with agent.stream("Go.") as stream:
            events = [event async for event in stream]

    assert (names(model.requests[0].tools), model.requests[0].instructions) == (
        ["exec", "wait"],
        "Be.",
    )
    assert [(e.kind, e.call.name if e.call else e.text, e.parent_id) for e in events] == [
        ("text", "Looking.", None),
        ("usage", None, None),
        ("call_started", "exec", None),
        ("notify", "hi", "call_1"),
        ("call_started", "note", "call_1"),
        ("call_ended", "note", "call_1"),
        ("call_ended", "exec", None),
        ("call_started", "note", None),
        ("call_ended", "note", None),
        ("text", "Done.", None),
        ("usage", None, None),
        ("turn_complete", None, None),
    ]
    assert (events[-1].turn.text, events[-1].turn.steps, work.runs) == ("Done.", 2, ["a"])
    assert "Call tools from a cell" in outputs(model.requests[1].input)[1]


async def test_an_agent_can_keep_variables():
    model = ScriptedModel([("exec", "const n = 21"), ("exec", "2 * n"), "Done."])
    async with Runtime() as runtime, Agent(model, runtime, keep_variables=True) as agent:
        await agent.run("Go.")
        assert outputs(await agent.history())[1].endswith("\n42")


async def test_the_step_limit_stops_a_turn_that_can_be_resumed():
    work, model = Work(), ScriptedModel([note("a"), note("b"), "Done."])
    async with Runtime([work.note]) as runtime:
        agent = Agent(model, runtime, mode="direct", max_steps=2)
        assert (await agent.run("Go.")).status == "step_limit"
        assert outputs(await agent.history()) == ["noted", "noted"]
        turns = [await agent.resume(), await agent.resume()]
    assert [(t.status, t.text, t.steps) for t in turns] == [
        ("completed", "Done.", n) for n in (1, 0)
    ]


async def test_parallel_calls_overlap_and_are_answered_in_order():
    first, second = Held("first", concurrency="parallel"), Held("second", concurrency="parallel")
    model = ScriptedModel([[("first", {}), ("second", {})], "Done."])
    async with Runtime([first.tool, second.tool]) as runtime:
        async with Agent(model, runtime, mode="direct").stream("Go.") as events:
            second.release.set()
            async for event in events:
                if event.kind == "call_ended":
                    first.release.set()
    assert outputs(model.requests[1].input) == ["released", "released"]


async def test_an_approval_pauses_a_turn_which_another_host_resumes(database_url):
    work = Work()
    cell = "text(await tools.note({text: 'a'})); await tools.refund({amount: 5})"
    model = ScriptedModel([[("exec", cell), ("exec", "tools.note({text: 'b'})")], "Done."])
    async with Runtime([work.note, work.refund], storage=database_url) as runtime:
        async with Agent(model, runtime, session_id="chat").stream("Go.") as events:
            *_, asked, end = [event async for event in events]
    assert (end.turn.status, end.turn.approvals, work.runs) == ("paused", [asked.approval], ["a"])

    async with Runtime([work.note, work.refund], storage=database_url) as runtime:
        agent = Agent(model, runtime, session_id="chat")
        assert (await agent.resume()).approvals == [asked.approval]
        with pytest.raises(ValueError, match="no approval 'other'"):
            await agent.resume(approve=[asked.approval.id, "other"])
        for _ in range(2):
            assert (await agent.resume(approve=[asked.approval.id])).text == "Done."
        with pytest.raises(ValueError, match="already decided"):
            await agent.resume(deny={asked.approval.id: "No."})

    assert work.runs == ["a", "refund 5", "b"]
    answer = outputs(model.requests[1].input)[0]
    assert answer.count("noted") == 1 and answer.endswith("refunded 5")


@pytest.mark.parametrize(
    ("mode", "call"),
    [("code", ("exec", "tools.refund({amount: 9})")), ("direct", ("refund", {"amount": 9}))],
)
async def test_an_edit_is_checked_and_the_model_is_told_of_it(mode, call):
    work, model = Work(), ScriptedModel([[call], "Done."])
    async with Runtime([work.refund], history=True) as runtime:
        agent = Agent(model, runtime, mode=mode)
        (approval,) = (await agent.run("Go.")).approvals
        with pytest.raises(ValueError, match="invalid arguments"):
            await agent.resume(edit={approval.id: {"amount": "all"}})
        await agent.resume(edit={approval.id: {"amount": 2}}, by="Ada")
        (record,) = await agent.session.history()
    assert (work.runs, record.decisions[0].by) == (["refund 2"], "Ada")
    assert '"amount" is 2, not 9' in outputs(model.requests[1].input)[0]


async def test_direct_calls_are_approved_and_denied_one_by_one():
    work = Work()
    model = ScriptedModel([[("refund", {"amount": 1}), ("refund", {"amount": 2})], "Done."])
    async with Runtime([work.refund]) as runtime:
        agent = Agent(model, runtime, mode="direct")
        turn = await agent.run("Go.")
        turn = await agent.resume(approve=[turn.approvals[0].id])
        turn = await agent.resume(deny={turn.approvals[0].id: "too much"})
    assert (turn.status, work.runs) == ("completed", ["refund 1"])
    denied = "Error: refund was denied, and did not run: too much"
    assert outputs(model.requests[1].input) == ["refunded 1", denied]


@pytest.mark.parametrize("tries", [1, 3])
async def test_a_new_message_denies_what_awaits_approval(tries):
    work = Work()
    cell = f"for (let n = 0; n < {tries}; n++) await tools.refund({{amount: 5}}).catch(text)"
    model = ScriptedModel([[("exec", cell), ("exec", "tools.note({text: 'a'})")], "Fine."])
    async with Runtime([work.note, work.refund]) as runtime:
        agent = Agent(model, runtime)
        (approval,) = (await agent.run("Go.")).approvals
        assert (await agent.run("No, stop.")).text == "Fine."
        with pytest.raises(ValueError, match="it was denied"):
            await agent.resume(approve=[approval.id])
        assert (await agent.session.pending(), work.runs) == ([], [])
    denied, skipped = outputs(model.requests[1].input)
    assert "the user sent a new message" in denied and "was not run" in skipped


async def test_an_approval_that_cannot_be_carried_out_leaves_the_turn_paused(sqlite_url):
    work, model = Work(), ScriptedModel([("refund", {"amount": 1}), "Sorry."])
    options = {"mode": "direct", "session_id": "chat"}
    async with Runtime([work.refund], storage=sqlite_url) as runtime:
        (approval,) = (await Agent(model, runtime, **options).run("Go.")).approvals
        agent = Agent(model, runtime, allow=[], **options)
        with pytest.raises(ValueError, match="does not allow it"):
            await agent.resume(approve=[approval.id])
        assert (await agent.resume(deny={approval.id: "no"})).text == "Sorry."
    assert work.runs == []


@pytest.mark.parametrize("going_on", ["run", "deny"])
@pytest.mark.parametrize(("days", "told"), [(8, "effects stand"), (20, "may have taken effect")])
async def test_a_cell_whose_approval_expired_is_not_said_to_have_done_nothing(
    days, told, going_on, monkeypatch
):
    work = Work()
    cell = "await tools.note({text: 'a'}); await tools.refund({amount: 5})"
    model = ScriptedModel([("exec", cell), "Sorry."])
    async with Runtime([work.note, work.refund]) as runtime:
        agent = Agent(model, runtime)
        (approval,) = (await agent.run("Go.")).approvals
        monkeypatch.setattr(time, "time", lambda now=time.time: now() + days * 24 * 3600)
        await (agent.run("Well?") if going_on == "run" else agent.resume(deny={approval.id: "no"}))
    (answer,) = outputs(model.requests[1].input)
    assert told in answer and "Nothing was run" not in answer and work.runs == ["a"]


@pytest.mark.parametrize("step", [("exec", "tools.refund({amount: 1})"), ("refund", {"amount": 1})])
async def test_an_approval_may_be_decided_on_the_session(step):
    work, model = Work(), ScriptedModel([step, "Done."])
    async with Runtime([work.refund]) as runtime:
        agent = Agent(model, runtime, mode="code" if step[0] == "exec" else "direct")
        (approval,) = (await agent.run("Go.")).approvals
        await agent.session.resume(approval.cell_id, approve=[approval.id])
        with pytest.raises(ValueError, match="already decided"):
            await agent.resume(deny={approval.id: "No."})
        await agent.run("Well?")
    assert outputs(model.requests[1].input)[0].endswith("refunded 1") and len(work.runs) == 1


async def test_a_cell_that_pauses_after_it_yielded_pauses_the_wait_for_it():
    def wait(request):
        held.release.set()
        return "wait", {"cell_id": re.search(r"cell ID (\w+)", outputs(request.input)[0])[1]}

    work, held = Work(), Held()
    cell = "yield_control(); await tools.held({}); await tools.refund({amount: 5})"
    model = ScriptedModel([("exec", cell), wait, "Done."])
    async with Runtime([work.refund, held.tool]) as runtime:
        agent = Agent(model, runtime)
        (approval,) = (await agent.run("Go.")).approvals
        await agent.resume(approve=[approval.id])
    assert outputs(model.requests[2].input)[1].endswith("refunded 5") and len(work.runs) == 1


async def test_a_stream_says_that_it_needs_a_block_and_can_be_left_by_a_generator():
    async def relay():
        async with agent.stream("Go.") as events:
            async for event in events:
                yield event

    async with Runtime() as runtime:
        agent = Agent(ScriptedModel(["Hi."]), runtime)
        with pytest.raises(TypeError, match=r"Write `async with agent\.stream"):
            async for _ in agent.stream("Go."):
                pass
        relayed = relay()
        assert (await anext(relayed)).text == "Hi."
        await relayed.aclose()


async def test_deleting_a_session_ends_its_turn(sqlite_url):
    held, model = Held(), ScriptedModel([("exec", "await tools.held({})"), "Afresh."])
    async with Runtime([held.tool], storage=sqlite_url) as runtime:
        agent = Agent(model, runtime)
        with pytest.raises(StorageError, match="was deleted"):
            async with agent.stream("Go.") as events:
                await held.entered.wait()
                await agent.session.delete()
                held.release.set()
                assert "turn_complete" not in [event.kind async for event in events]
        await agent.run("Again.")
    assert [item["content"] for item in model.requests[1].input] == ["Again."]


@pytest.mark.parametrize("mode", ["code", "direct"])
async def test_a_cancelled_turn_answers_every_call_and_tells_what_ran(mode):
    work, held = Work(), Held()
    cell = ("exec", "await tools.note({text: 'a'}); await tools.held({})")
    calls = [cell, cell] if mode == "code" else [note("a"), ("held", {}), note("b")]
    model = ScriptedModel([calls, "Done."])
    async with Runtime([work.note, held.tool]) as runtime:
        agent = Agent(model, runtime, mode=mode)
        async with agent.stream("Go."):
            await held.entered.wait()
        *_, interrupted, skipped = outputs(await agent.history())
        assert (await agent.run("Go on.")).text == "Done."

    assert (work.runs, held.runs, held.unwound.is_set()) == (["a"], 1, True)
    assert "may have taken effect" in interrupted and "was not run" in skipped
    made = 'note({"text":"a"}) ok', "held({}) cancelled"
    assert mode == "direct" or all(call in interrupted for call in made)


async def test_a_failed_request_is_raised_as_it_is_and_can_be_tried_again():
    work, model = Work(), ScriptedModel([note("a"), OSError("down"), "Done."])
    async with Runtime([work.note]) as runtime:
        agent = Agent(model, runtime, mode="direct")
        with pytest.raises(OSError, match="down"):
            async with agent.stream("Go.") as events:
                kinds = [event.kind async for event in events]
        assert (await agent.resume()).text == "Done."
    assert kinds == ["usage", "call_started", "call_ended"]
    assert model.requests[1] == model.requests[2] and work.runs == ["a"]


async def test_one_session_takes_one_turn_at_a_time_on_any_replica(database_url):
    held, model = Held(), ScriptedModel([("held", {}), "Done.", "Again."])
    options = {"mode": "direct", "session_id": "chat"}
    async with (
        Runtime([held.tool], storage=database_url) as here,
        Runtime([held.tool], storage=database_url) as there,
    ):
        async with Agent(model, here, **options).stream("Go.") as events:
            await held.entered.wait()
            for runtime in here, there:
                with pytest.raises(RuntimeError, match="is in use"):
                    await Agent(model, runtime, **options).run("Me too.")
            held.release.set()
            assert [event async for event in events][-1].turn.text == "Done."
        await Agent(model, there, **options).run("Me too.")
    assert outputs(model.requests[-1].input) == ["released"]


async def test_a_resumed_turn_has_the_session_before_it_has_saved_anything(sqlite_url):
    class Slow(ScriptedModel):
        async def respond(self, request, on_text):
            if len(self.requests) == 1:
                with pytest.raises(RuntimeError, match="is in use"):
                    await Agent(ScriptedModel([]), there, session_id="chat").run("Me too.")
            return await super().respond(request, on_text)

    async with Runtime(storage=sqlite_url) as here, Runtime(storage=sqlite_url) as there:
        agent = Agent(Slow([("exec", "1"), "Done."]), here, session_id="chat", max_steps=1)
        await agent.run("Go.")
        assert (await agent.resume()).text == "Done."


async def test_a_deleted_session_begins_afresh(sqlite_url):
    model = ScriptedModel(["1", "2", "3"])
    async with Runtime(storage=sqlite_url) as runtime:
        agent, other = (Agent(model, runtime, session_id="chat") for _ in range(2))
        await agent.run("secret")
        await other.session.delete()
        await other.run("two")
        await agent.run("three")
    assert [item["content"] for item in model.requests[2].input] == ["two", "2", "three"]


async def test_calls_get_ids_of_their_own_when_a_server_repeats_them():
    class Repeating(ScriptedModel):
        async def respond(self, request, on_text):
            items = (await super().respond(request, on_text)).items
            items = [item | {"call_id": "0"} if "name" in item else item for item in items]
            return Response(items=items, usage=Usage(input_tokens=10, output_tokens=1))

    def key(ctx: ToolContext) -> str:
        return ctx.call_id

    model = Repeating([[("key", {}), ("key", {})], ("key", {}), "Done \ud800."])
    async with Runtime([key]) as runtime:
        turn = await Agent(model, runtime, mode="direct").run("Go \udc00.")
    assert len(set(outputs(model.requests[2].input))) == 3
    assert (turn.text, model.requests[0].input[0]["content"]) == ("Done \ufffd.", "Go \ufffd.")
    assert turn.usage == Usage(input_tokens=30, output_tokens=3)


async def test_a_cell_may_yield_while_its_first_call_is_being_saved(sqlite_url):
    step = ("exec", "yield_control(); await tools.note({text: 'a'})")
    async with Runtime([Work().note], storage=sqlite_url) as runtime:
        await Agent(ScriptedModel([*[step] * 20, "Done."]), runtime, session_id="chat").run("Go.")
        history = await Agent(ScriptedModel([]), runtime, session_id="chat").history()
    assert len(outputs(history)) == 20


async def test_a_live_cell_outlasts_its_turn():
    def wait(request):
        held.release.set()
        return "wait", {"cell_id": re.search(r"cell ID (\w+)", outputs(request.input)[0])[1]}

    held = Held()
    model = ScriptedModel(
        [("exec", "yield_control(); await tools.held({})"), "Later.", wait, "Ok."]
    )
    async with Runtime([held.tool], limits=Limits(yield_seconds=30)) as runtime:
        agent = Agent(model, runtime)
        await agent.run("Begin.")
        with anyio.fail_after(20):
            await agent.run("Well?")
    assert outputs(model.requests[-1].input)[1].endswith("released")


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"mode": "cell"}, "mode is"),
        ({"discovery": "x"}, "discovery is"),
        ({"max_steps": 0}, "least"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, told):
    with pytest.raises(ValueError, match=told):
        Agent(ScriptedModel([]), Runtime(), **options)
