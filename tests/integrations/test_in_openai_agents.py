import re

import pytest

pytest.importorskip("agents")
import agents
from agents import Agent, RunConfig, RunContextWrapper, Runner, function_tool
from agents import ToolGuardrailFunctionOutput as Verdict
from agents.testing import ScriptedModel, assistant_message, function_call

from codemode.integrations.openai_agents import CodeMode

pytestmark = pytest.mark.anyio


async def run(mode, *calls, user="ann"):
    calls = [("exec", {"code": c}) if isinstance(c, str) else c for c in calls]
    steps = [[function_call(*call, call_id=f"c{n}")] for n, call in enumerate(calls)]
    model = ScriptedModel([*steps, [assistant_message("done")]])
    agent = Agent("test", model=model, tools=mode.tools)
    result = await Runner.run(
        agent, "go", context=user, run_config=RunConfig(tracing_disabled=True)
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


async def test_the_stalest_conversation_is_forgotten():
    count = "store('n', (load('n') ?? 0) + 1); load('n')"
    async with CodeMode([], conversation=lambda c: c.context, max_conversations=2) as mode:
        assert [(await run(mode, count, user=user))[0][-1] for user in "abacab"] == list("112131")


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


async def test_approval_is_never_skipped():
    async def is_large(ctx, arguments, call_id):
        return arguments["amount"] > 10

    paid = []
    with pytest.raises(ValueError, match="needs approval"):
        CodeMode([payer(paid, needs_approval=True)])
    async with CodeMode([payer(paid, needs_approval=is_large)]) as mode:
        [output] = await run(mode, "await tools.pay({amount: 1}); await tools.pay({amount: 99})")
    assert "needs approval" in output and paid == [1]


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
