from datetime import date
from types import SimpleNamespace

import pytest

pytest.importorskip("pydantic_ai")
from approval_cases import check_always, check_inline, check_pause
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    BinaryContent,
    DeferredToolRequests,
    RunContext,
    Tool,
    UserError,
)
from pydantic_ai.capabilities import AbstractCapability, HandleDeferredToolCalls, PrepareTools
from pydantic_ai.messages import ModelRequest, ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import FunctionToolset, WrapperToolset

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


def test_a_misspelt_option_is_refused():
    with pytest.raises(TypeError, match="no option 'store'"):
        CodeMode([who], store="sqlite:///unused.db")


async def test_a_tools_image_reaches_the_model():
    def shot():
        return BinaryContent(b"\x89PNG", media_type="image/png")

    async with CodeMode([shot]) as mode:
        parts = output(await run(mode, "image(await tools.shot())"))
    assert [part.data for part in parts if isinstance(part, BinaryContent)] == [b"\x89PNG"]


async def run_one(mode, cell):
    return output(await run(mode, cell))


def payer(paid):
    def pay(amount: int) -> None:
        paid.append(amount)

    return pay


def gated_by_its_toolset(paid, **options):
    toolset = FunctionToolset([payer(paid)])
    return CodeMode(toolset.approval_required(lambda c, d, args: args["amount"] > 10), **options)


def gated_by_itself(paid, **options):
    def pay(ctx: RunContext[str], amount: int) -> None:
        if amount > 10 and not ctx.tool_call_approved:
            raise ApprovalRequired
        paid.append(amount)

    return CodeMode([pay], **options)


@pytest.mark.parametrize("make_mode", [gated_by_its_toolset, gated_by_itself])
async def test_approval_required_is_asked_inline_or_pauses(make_mode):
    await check_inline(make_mode, run_one, lambda ctx: ctx.deps)
    await check_pause(make_mode, run_one)


async def test_requires_approval_pauses():
    await check_always(CodeMode([Tool(payer(paid := []), requires_approval=True)]), run_one, paid)


async def test_the_agents_own_handler_answers_first():
    def approve(ctx, requests):
        return requests.build_results(approve_all=True)

    async with CodeMode([Tool(payer(paid := []), requires_approval=True)]) as mode:
        await run(mode, "tools.pay({amount: 1})", capabilities=[HandleDeferredToolCalls(approve)])
    assert paid == [1]


async def test_the_agents_filter_hides_nested_tools():
    async def hide(ctx, definitions):
        return [each for each in definitions if each.name != "who"]

    async with CodeMode([who]) as mode:
        result = await run(mode, "ALL_TOOLS.length", capabilities=[PrepareTools(hide)])
    assert output(result).endswith("\n0")


async def test_a_strict_model_takes_a_date_and_bytes_stay_bytes():
    class When(BaseModel, strict=True):
        day: date

    def book(when: When, seats: int) -> int:
        return when.day.day

    def size(data: bytes) -> int:
        return len(data)

    cell = """[
        await tools.book({when: {day: "2026-01-02"}, seats: 1}),
        await tools.size({data: new Uint8Array([255])}),
    ]"""
    async with CodeMode([book, size]) as mode:
        assert (await run_one(mode, cell)).endswith("[2,1]")


async def test_two_modes_in_one_agent_keep_their_own_tools():
    async with CodeMode([who]) as first, CodeMode([], exec_name="js", wait_name="more") as second:
        result = await run(first, "tools.who()", toolsets=[second.toolset])
        assert output(result).endswith("ann")
        call = ToolCallPart("js", {"code": "ALL_TOOLS.length"})
        assert output(await run(first, call, toolsets=[second.toolset])).endswith("\n0")


async def test_a_wrapper_that_keeps_its_list_of_tools_is_refused():
    class Caching(WrapperToolset):
        tools = None

        async def get_tools(self, ctx):
            self.tools = self.tools or await super().get_tools(ctx)
            return self.tools

    async with CodeMode([who]) as mode:
        with pytest.raises(UserError, match="keeps its list"):
            await run(SimpleNamespace(toolset=Caching(mode.toolset)), "tools.who()")


async def test_a_tool_that_is_loaded_on_demand_stays_direct():
    async with CodeMode([Tool(who, defer_loading=True), payer([])]) as mode:
        assert (await run_one(mode, "ALL_TOOLS.map(t => t.name)")).endswith('["pay"]')


async def test_an_exec_that_is_loaded_on_demand_reaches_its_tools():
    search = ToolCallPart("search_tools", {"queries": ["exec"]})
    parts = iter([search, ToolCallPart("exec", {"code": "tools.who()"}), TextPart("done")])
    model = FunctionModel(lambda messages, info: ModelResponse([next(parts)]))
    async with CodeMode([who]) as mode:
        result = await Agent(model, toolsets=[mode.toolset.defer_loading()]).run("go", deps="ann")
    assert result.all_messages()[-2].parts[0].content.endswith("\nann")


async def test_a_hook_that_retries_does_not_run_the_cell_again():
    class Retries(AbstractCapability):
        async def wrap_tool_execute(self, ctx, *, args, handler, **more):
            try:
                return await handler(args)
            except ZeroDivisionError:
                return await handler(args)

    def divide(by: int) -> int:
        seen.append(by)
        return 1 // by

    seen, cell = [], "await tools.divide({by: 1}); await tools.divide({by: 0})"
    async with CodeMode([divide]) as mode:
        with pytest.raises(ZeroDivisionError):
            await run(mode, cell, capabilities=[Retries()])
    assert seen == [1, 0, 0]


async def test_load_is_refused_once_a_summary_has_lost_the_conversations_id():
    summary = [ModelRequest.user_text_prompt("So far..."), ModelResponse([TextPart("Yes.")])]
    async with CodeMode([]) as mode:
        new = await run(mode, "store('k', load('k') ?? 7); load('k')", message_history=summary)
        assert output(new).endswith("\n7")
        lost = await run(mode, "load('k')", message_history=summary)
        known = await run(mode, "load('k')", message_history=summary, conversation_id="chat")
    assert "CodeMode(conversation=" in output(lost) and "Script completed" in output(known)


async def test_a_tools_own_submit_output_ends_the_run():
    async def finish(ctx: RunContext[str]) -> None:
        await ctx.submit_output(next(iter(ctx.output_tools)), {"response": "submitted"})

    async with CodeMode([finish, payer(paid := [])]) as mode:
        result = await run(mode, "await tools.finish(); await tools.pay({amount: 1})")
    assert (result.output, paid) == ("submitted", [])
