import re

import pytest

pytest.importorskip("agents")
import agents
import anyio
import typed_results
from agents import Agent, RunConfig, RunContextWrapper, Runner, function_tool
from agents import ToolGuardrailFunctionOutput as Verdict
from agents.testing import ScriptedModel, assistant_message, function_call
from approval_cases import check_always, check_inline, check_pause
from support import Held

from codemode.integrations.openai_agents import CodeMode

pytestmark = pytest.mark.anyio


async def run(mode, *calls, user="ann", input="go", **options):
    calls = [("exec", {"code": c}) if isinstance(c, str) else c for c in calls]
    steps = [[function_call(*call, call_id=f"c{n}")] for n, call in enumerate(calls)]
    model = ScriptedModel([*steps, [assistant_message("done")]])
    agent = Agent("test", model=model, tools=mode.tools)
    result = await Runner.run(
        agent, input, context=user, run_config=RunConfig(tracing_disabled=True), **options
    )
    return [i["output"] for i in result.to_input_list() if i.get("type") == "function_call_output"]


@function_tool
def greet(ctx: RunContextWrapper[str], word: str = "hi") -> str:
    return f"{word} {ctx.context}"


def payer(paid, **options):
    @function_tool(**options)
    def pay(amount: int) -> int:
        paid.append(amount)
        return 100 // amount

    return pay


async def test_each_run_has_its_context_and_its_values():
    async with CodeMode([greet]) as mode:
        _, loaded = await run(mode, "store('k', await tools.greet())", "load('k')")
        assert loaded.endswith("hi ann")
        [other] = await run(mode, "[typeof load('k'), await tools.greet()]", user="bob")
        assert other.endswith('["undefined","hi bob"]')
    with pytest.raises(Exception, match="closed"):
        await run(mode, "1")


COUNT = "store('n', (load('n') ?? 0) + 1); load('n')"


@pytest.mark.parametrize("key", [str, frozenset])
async def test_a_conversation_that_gave_way_has_its_values_again(key):
    async with CodeMode([], conversation=lambda c: key(c.context), max_conversations=2) as mode:
        assert [(await run(mode, COUNT, user=user))[0][-1] for user in "abacab"] == list("112132")


async def test_a_run_goes_on_with_the_conversation_of_its_history():
    async def count(**options):
        return (await run(mode, COUNT, **options))[-1]

    one, namesake = agents.SQLiteSession("chat"), agents.SQLiteSession("chat")
    async with CodeMode([]) as mode:
        assert [(await count(session=s))[-1] for s in (one, namesake, one)] == list("112")
        history = [*await one.get_items(), {"role": "user", "content": "again"}]
        assert (await count(input=history))[-1] == "3"
        forged = [item | {"name": "fetch"} if "name" in item else item for item in history]
        assert "CodeMode(conversation=" in await count(input=forged)
        assert [(await count(conversation_id=id))[-1] for id in "aba"] == list("112")

        one.session_settings = agents.SessionSettings(limit=1)
        for hidden in {"previous_response_id": "r1"}, {"session": one}:
            assert "CodeMode(conversation=" in await count(**hidden)
        assert (await run(mode, "'download'", previous_response_id="r1"))[0].endswith("download")


def said(*roles):
    return [{"role": role, "content": "..."} for role in roles]


@pytest.mark.parametrize(
    ("history", "is_whole"),
    [
        (said("system", "user"), True),
        (said("user", "user"), False),
        (said("assistant", "user"), False),
        (said("user", "assistant", "user"), False),
        ([{"type": "compaction", "encrypted_content": "x"}, *said("user")], False),
    ],
)
async def test_load_never_misses_a_value_that_a_summary_may_hide(history, is_whole):
    cells = "store('new', 7) // load it later", "load('new')", "load('old')", "['old'].map(load)"
    async with CodeMode([]) as mode:
        assert all(
            "Script completed" in each for each in await run(mode, *cells[2:], input=history)
        )
        await run(mode, "store('old', 1)")
        _, new, *old = await run(mode, *cells, input=history)
    assert new.endswith("\n7")
    assert ["Script completed" in each for each in old] == [is_whole] * 2


async def test_sessions_that_open_with_small_talk_each_have_a_first_load():
    async with CodeMode([]) as mode:
        for session in map(agents.SQLiteSession, ["ann", "bob"]):
            await run(mode, session=session)
            assert [(await run(mode, COUNT, session=session))[-1][-1] for _ in "12"] == ["1", "2"]


async def test_load_never_misses_what_another_process_has_stored(tmp_path):
    for cell, history in ("store('k', 1)", "go"), ("load('k')", said("user", "assistant", "user")):
        async with CodeMode([], storage=f"sqlite:///{tmp_path}/db") as mode:
            [output] = await run(mode, cell, input=history)
    assert "CodeMode(conversation=" in output


async def test_hooks_that_both_were_given_see_a_call_once():
    class Hooks(agents.RunHooks):
        async def on_tool_start(self, context, agent, tool):
            seen.append(tool.name)

    seen, hooks = [], Hooks()
    async with CodeMode([greet], hooks=hooks) as mode:
        await run(mode, "await tools.greet()", hooks=hooks)
    assert seen == ["exec", "greet"]


async def test_wait_reads_a_cell_of_its_own_conversation_only():
    async with CodeMode([], conversation=lambda c: c.context) as mode:
        [first] = await run(mode, "yield_control(); await new Promise(r => setTimeout(r, 1e5))")
        stop = "wait", {"cell_id": re.search(r"cell ID (\S+)", first)[1], "terminate": True}
        assert "Unknown cell" in (await run(mode, stop, user="bob"))[0]
        assert "Script terminated" in (await run(mode, stop))[0]


async def test_an_image_reaches_the_model():
    async with CodeMode([]) as mode:
        [output] = await run(mode, "image('data:image/png;base64,iVBORw0KGgo=')")
    assert output[-1]["type"] == "input_image"


async def test_needs_approval_is_asked_inline_or_pauses():
    async def is_large(ctx, arguments, call_id):
        return arguments["amount"] > 10

    def make_mode(paid, **options):
        return CodeMode([payer(paid, needs_approval=is_large)], **options)

    async def run_one(mode, cell):
        return (await run(mode, cell))[0]

    await check_inline(make_mode, run_one, lambda ctx: ctx.context)
    await check_pause(make_mode, run_one)
    await check_always(CodeMode([payer(paid := [], needs_approval=True)]), run_one, paid)


async def test_guardrails_hold_after_approval_and_a_tripwire_ends_paused_cells():
    paid, trip = [], agents.ToolInputGuardrail(lambda _: Verdict.raise_exception())
    async with CodeMode([payer(paid, needs_approval=True, tool_input_guardrails=[trip])]) as mode:
        await run(mode, "tools.pay({amount: 1})", "tools.pay({amount: 2})")
        first, _ = await mode.pending()
        with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
            await mode.resume(first.cell_id, approve=[first.id])
        assert await mode.pending() == [] and paid == []


async def test_a_cell_that_yielded_and_then_paused_is_resumed_and_outlasts_idle_ones():
    paid = []
    tools = [payer(paid, needs_approval=True)]
    async with CodeMode(tools, conversation=lambda c: c.context, max_conversations=2) as mode:
        [first] = await run(mode, "yield_control(); tools.pay({amount: 4})")
        look = "wait", {"cell_id": re.search(r"cell ID (\S+)", first)[1]}
        assert "Script paused" in (await run(mode, look))[0]
        for user in ("bob", "cy"):
            await run(mode, "1", user=user)
        (approval,) = await mode.pending(conversation="ann")
        assert (await mode.resume(approval.cell_id, approve=[approval.id])).value == 25
    assert paid == [4]


async def test_is_enabled_holds_and_a_failure_rejects():
    paid = []
    async with CodeMode([payer(paid, is_enabled=lambda c, _: c.context == "ann")]) as mode:
        assert "not enabled" in (await run(mode, "tools.pay({amount: 1})", user="bob"))[0]
        assert "Script failed" in (await run(mode, "tools.pay({amount: 0})"))[0]
    assert paid == [0]


async def test_guardrails_hold():
    paid = []
    trip = agents.ToolInputGuardrail(lambda _: Verdict.raise_exception())
    hide = agents.ToolOutputGuardrail(lambda _: Verdict.reject_content("hidden"))
    async with CodeMode([payer(paid, tool_input_guardrails=[trip])]) as mode:
        with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
            await run(mode, "try { await tools.pay({amount: 1}) } catch {}")
    assert paid == []
    async with CodeMode([payer(paid, tool_output_guardrails=[hide])]) as mode:
        assert "hidden" in (await run(mode, "tools.pay({amount: 1})"))[0]


async def test_results_keep_their_types():
    async with CodeMode(map(function_tool, typed_results.FUNCTIONS)) as mode:
        await typed_results.check(mode.tools[0].description, *await run(mode, typed_results.CELL))


async def test_a_tools_own_text_for_a_failure_rejects():
    async with CodeMode([payer([], failure_error_function=lambda ctx, error: "No.")]) as mode:
        [text] = await run(mode, "tools.pay({amount: 0}).catch(error => `caught ${error.message}`)")
    assert text.endswith("caught No.")


async def test_an_error_in_a_cell_that_has_yielded_ends_the_run_and_spares_approvals():
    paid, failed = [], anyio.Event()

    def on_event(event):
        if event.call and event.call.status == "failed":
            failed.set()

    async def is_large(ctx, arguments, call_id):
        return arguments["amount"] > 10

    tools = [payer(paid, failure_error_function=None, needs_approval=is_large)]
    async with CodeMode(tools, conversation=lambda c: "chat", on_event=on_event) as mode:
        await run(mode, "tools.pay({amount: 20})", "await yield_control(); tools.pay({amount: 0})")
        await failed.wait()
        with pytest.raises(agents.UserError, match="Error running tool pay"):
            await run(mode, "tools.pay({amount: 1})")
        await run(mode, "tools.pay({amount: 2})")
        assert paid == [0, 2] and len(await mode.pending()) == 1


async def test_an_error_lets_another_cells_write_finish_and_starts_no_more():
    held, paid = Held(), []
    tools = [held.tool, payer(paid, failure_error_function=None)]
    async with CodeMode(tools, conversation=lambda c: "chat") as mode:
        [first] = await run(mode, "yield_control(); await tools.held(); tools.pay({amount: 1})")
        await held.entered.wait()
        with pytest.raises(agents.UserError, match="Error running tool pay"):
            await run(mode, "tools.pay({amount: 0})")
        held.release.set()
        [last] = await run(mode, ("wait", {"cell_id": re.search(r"cell ID (\S+)", first)[1]}))
    assert "held({}) ok" in last and "run was stopped" in last and paid == [0]


@pytest.mark.parametrize("cause", ["tripwire", "eviction"])
async def test_a_cell_that_is_stopped_finishes_its_write_and_starts_no_more(cause):
    held, paid = Held(), []
    trip = agents.ToolInputGuardrail(lambda _: Verdict.raise_exception())
    guarded = payer(paid, name_override="guarded", tool_input_guardrails=[trip])
    tools = [held.tool, payer(paid), guarded]
    async with CodeMode(tools, conversation=lambda c: c.context, max_conversations=1) as mode:
        [first] = await run(mode, "yield_control(); await tools.held(); tools.pay({amount: 1})")
        await held.entered.wait()
        if cause == "eviction":
            await run(mode, "1", user="bob")
        else:
            with pytest.raises(agents.ToolInputGuardrailTripwireTriggered):
                await run(mode, "tools.guarded({amount: 2})")
        held.release.set()
        [last] = await run(mode, ("wait", {"cell_id": re.search(r"cell ID (\S+)", first)[1]}))
    assert "held({}) ok" in last and "stopped" in last and paid == []
