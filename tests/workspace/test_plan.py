import pytest

from codemode import Runtime
from codemode.workspace import Workspace

pytestmark = pytest.mark.anyio


@pytest.fixture
async def runtime(tmp_path):
    async with Workspace(tmp_path) as workspace, Runtime(workspace.tools()) as runtime:
        yield runtime


async def test_the_host_sees_each_plan(runtime):
    plan, events = {"plan": [{"step": "Test", "status": "in_progress"}]}, []
    async with runtime.session(on_event=events.append) as session:
        result = await session.exec(f"return await tools.update_plan({plan})")
        assert (result.value, result.calls[0].input) == ({}, plan)
        assert [event.call.input for event in events if event.kind == "call_ended"] == [plan]
        direct = await session.call("update_plan", {"explanation": "Done.", "plan": []})
        assert direct.output == "Plan updated"


@pytest.mark.parametrize(
    ("plan", "fault"),
    [
        ([{"step": " ", "status": "pending"}], "plan[0].step is blank"),
        ([{"step": "a", "status": "in_progress"}] * 2, "not plan[0] and plan[1]"),
        ([{"step": "a", "status": "done"}], '"pending" | "in_progress" | "completed"'),
        ([{"step": "a", "status": "pending", "id": 1}], "plan[0].id is not a known field"),
    ],
)
async def test_a_bad_plan_is_refused(runtime, plan, fault):
    async with runtime.session() as session:
        call = await session.call("update_plan", {"plan": plan})
    assert call.status == "failed"
    assert fault in call.output
