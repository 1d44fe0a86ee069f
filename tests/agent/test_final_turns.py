"""A final answer ends the turn, and stays its value."""

import pytest

from codemode import Runtime, tool
from codemode.agent import Agent
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio

VALUE = {"id": 2**70, "data": b"\xff"}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@tool(final=True)
async def answer(n: int = 0):
    return n or VALUE


@tool(final=True, approval=True)
async def sign(n: int) -> int:
    return n


async def test_the_value_is_saved_whole_and_ends_only_its_own_turn():
    model = ScriptedModel([("exec", "await tools.answer()"), "Hello."])
    async with Runtime([answer]) as runtime:
        assert (await Agent(model, runtime, session_id="s").run("go")).value == VALUE
        agent = Agent(model, runtime, session_id="s")
        again = await agent.resume()
        assert (again.status, again.value, again.steps) == ("completed", VALUE, 0)
        later = await agent.run("hello")
        assert (later.text, later.value) == ("Hello.", None)


@pytest.mark.parametrize("other", ["throw new Error('lost')", "await tools.answer({ n: 2 })"])
async def test_a_failure_or_another_answer_in_the_same_step_goes_to_the_model(other):
    model = ScriptedModel([[("exec", "await tools.answer({ n: 1 })"), ("exec", other)], "Sorry."])
    async with Runtime([answer]) as runtime:
        turn = await Agent(model, runtime).run("go")
    assert (turn.text, turn.value) == ("Sorry.", None)


@pytest.mark.parametrize("edits", [False, True])
@pytest.mark.parametrize(
    ("mode", "call"),
    [("code", ("exec", "await tools.sign({ n: 1 })")), ("direct", ("sign", {"n": 1}))],
)
async def test_a_final_call_may_wait_for_approval(mode, call, edits):
    async with Runtime([sign]) as runtime:
        agent = Agent(ScriptedModel([call]), runtime, mode=mode)
        (approval,) = (await agent.run("go")).approvals
        decision = {"edit": {approval.id: {"n": 2}}} if edits else {"approve": [approval.id]}
        assert (await agent.resume(**decision)).value == 1 + edits


async def test_direct_mode_offers_what_the_model_may_call():
    tools = [tool(lambda: 1, name=name, callers=name) for name in ("both", "cell", "model")]
    model = ScriptedModel([[("cell", {}), ("model", {})], "Done."])
    async with Runtime(tools) as runtime:
        await Agent(model, runtime, mode="direct").run("go")
    assert {spec.name for spec in model.requests[0].tools} == {"both", "model"}
    assert [item["output"] == "1" for item in model.requests[1].input[-2:]] == [False, True]
