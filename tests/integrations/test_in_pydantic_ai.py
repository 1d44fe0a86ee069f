import pytest

pytest.importorskip("pydantic_ai")
from pydantic_ai import Agent, BinaryContent, DeferredToolRequests, RunContext, Tool
from pydantic_ai.capabilities import PrepareTools
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import FunctionToolset

from codemode.integrations.pydantic_ai import CodeMode

pytestmark = pytest.mark.anyio


async def run(mode, call, *, deps="ann", **options):
    call = ToolCallPart("exec", {"code": call}) if isinstance(call, str) else call
    parts = iter([call, TextPart("done")])
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    agent = Agent(model, toolsets=[mode.toolset], output_type=[str, DeferredToolRequests])
    return await agent.run("go", deps=deps, **options)


def output(result):
    parts = (part for message in result.new_messages() for part in message.parts)
    return next(part.content for part in parts if isinstance(part, ToolReturnPart))


def who(ctx: RunContext[str]) -> str:
    return ctx.deps


async def test_values_follow_the_conversation_and_deps_the_run():
    read = "[load('k') ?? 0, await tools.who()]"
    async with CodeMode([who]) as mode:
        first = await run(mode, "store('k', 7)")
        later = await run(mode, read, deps="bob", message_history=first.all_messages())
        assert output(later).endswith('[7,"bob"]')
        assert output(await run(mode, read)).endswith('[0,"ann"]')


async def test_a_tools_image_reaches_the_model():
    def shot():
        return BinaryContent(b"\x89PNG", media_type="image/png")

    async with CodeMode([shot]) as mode:
        assert output(await run(mode, "image(await tools.shot())"))[-1].data == b"\x89PNG"


async def test_approval_is_never_skipped():
    paid = []

    def pay() -> None:
        paid.append(1)

    async with CodeMode([Tool(pay, requires_approval=True)]) as mode:
        assert "Script failed" in output(await run(mode, "tools.pay()"))
        assert (await run(mode, ToolCallPart("pay", {}))).output.approvals
    async with CodeMode(FunctionToolset([pay]).approval_required()) as mode:
        assert "needs approval" in output(await run(mode, "tools.pay()"))
    assert paid == []


async def test_the_agents_filter_hides_nested_tools():
    async def hide(ctx, definitions):
        return [each for each in definitions if each.name != "who"]

    async with CodeMode([who]) as mode:
        result = await run(mode, "ALL_TOOLS.length", capabilities=[PrepareTools(hide)])
    assert output(result).endswith("\n0")
