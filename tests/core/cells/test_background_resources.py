"""What the model is told of work that a call left running."""

import pytest

from codemode import Runtime, ToolContext
from codemode._core.tools.tool import scope_of

pytestmark = pytest.mark.anyio


class Job:
    is_running = True

    def reminder(self):
        return "a job is running. Ask for it."

    def kill(self):
        self.is_running = False

    async def aclose(self):
        pass


async def start(ctx: ToolContext[Job]) -> int:
    scope_of(ctx).resources.keep(ctx.deps, ctx.cell_id)
    return 1


async def test_a_session_says_how_to_get_back_to_it():
    async with Runtime([start]) as runtime, runtime.session(deps=(job := Job())) as session:
        result = await session.exec("tools.start()")
        assert job.is_running
    assert result.text.endswith("\nNote: a job is running. Ask for it.")


async def test_run_says_that_it_was_stopped():
    async with Runtime([start]) as runtime:
        result = await runtime.run("tools.start()", deps=(job := Job()))
        assert not job.is_running
    assert "has been stopped" in result.text and "Ask for it" not in result.text
