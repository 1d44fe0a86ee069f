"""A turn goes on with a plan's approvals, a grant, or a word on a call that a crash cut off."""

import pytest

from codemode import Runtime, StorageError, tool
from codemode.agent import Agent
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio

LOOP = "exec", "for (const id of [1, 2, 3]) text(await tools.refund({ id }))"


@pytest.fixture
def anyio_backend():
    return "asyncio"


def refunding(ledger):
    @tool(approval=True)
    async def refund(id: int) -> None:
        ledger.append(id)

    return refund


async def test_a_plan_takes_one_decision_which_may_be_repeated():
    async with Runtime([refunding(ledger := [])]) as runtime:
        agent = Agent(ScriptedModel([LOOP, "Done."]), runtime)
        (first,) = (await agent.run("go")).approvals
        ids = [each.id for each in (await agent.session.plan(first.cell_id)).approvals]
        for wrong in {"deny": {"typo": "no"}}, {"grant": ["typo"]}, {"retry": ["typo"]}:
            with pytest.raises(ValueError, match="typo"):
                await agent.resume(**wrong)
        for _ in range(2):
            assert (await agent.resume(approve=ids)).text == "Done."
        with pytest.raises(ValueError, match="already decided"):
            await agent.resume(approve=ids[:1], deny={ids[2]: "no"})
    assert ledger == [1, 2, 3]


async def test_a_grant_ends_with_its_cell():
    async with Runtime([refunding(ledger := [])]) as runtime:
        agent = Agent(ScriptedModel([LOOP, LOOP]), runtime)
        await agent.run("go")
        assert (await agent.resume(grant=["refund"])).status == "paused"
    assert ledger == [1, 2, 3]


@pytest.mark.parametrize("did_happen", [True, False])
async def test_a_call_that_was_cut_off_is_settled_or_retried(did_happen, acell_runtime, tmp_path):
    storage = f"sqlite:///{tmp_path}/agent.db"
    first = acell_runtime([tool(lambda: first.crash(), name="charge")], storage=storage)
    with pytest.raises((StorageError, RuntimeError)):
        await Agent(ScriptedModel([("exec", "tools.charge()")]), first, session_id="s").run("go")
    await first.crash()

    async with Runtime([tool(lambda: "ran", name="charge")], storage=storage) as runtime:
        ((call,),) = [cell.unknown_calls for cell in await runtime.interrupted()]
        word = {"settle": {call.id: "settled"}} if did_happen else {"retry": [call.id]}
        await Agent(model := ScriptedModel(["Done."]), runtime, session_id="s").resume(**word)
    assert model.requests[0].input[-1]["output"].endswith("settled" if did_happen else "ran")
