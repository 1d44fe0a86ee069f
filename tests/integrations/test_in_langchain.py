import pytest

pytest.importorskip("langchain")
from approval_cases import check_always, check_inline, check_pause
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, wrap_tool_call
from langchain.tools import ToolRuntime, tool
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from codemode.integrations.langchain import CodeMode

pytestmark = pytest.mark.anyio

GO = {"messages": [("user", "go")]}


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


def agent_of(mode, *cells, **options):
    calls = [{"name": "exec", "args": {"code": c}, "id": f"c{n}"} for n, c in enumerate(cells)]
    messages = [*(AIMessage("", tool_calls=[call]) for call in calls), AIMessage("done")]
    return create_agent(Scripted(messages=iter(messages)), mode.tools, **options)


async def run(mode, *cells, thread=None, **options):
    config = {"configurable": {"thread_id": thread} if thread else {}}
    state = await agent_of(mode, *cells, **options).ainvoke(GO, config, context={"user": "ann"})
    return state["messages"][-2].content


@tool
def who(runtime: ToolRuntime[dict]) -> dict:
    """Say who is calling."""
    return runtime.context


def payer(paid):
    @tool
    def pay() -> None:
        """Pay, if the user agrees."""
        paid.append(interrupt("Pay?"))

    return pay


@pytest.mark.parametrize("thread", [None, "a"])
async def test_conversations_are_apart_and_tools_get_the_context(thread):
    save, read = "store('k', (await tools.who()).user)", "load('k') ?? 'nothing'"
    async with CodeMode([who]) as mode:
        assert (await run(mode, save, read, thread=thread)).endswith("ann")
        assert (await run(mode, read, thread=thread)).endswith("ann" if thread else "nothing")
        assert (await run(mode, read, thread="b")).endswith("nothing")


async def test_an_image_reaches_the_model():
    async with CodeMode([]) as mode:
        content = await run(mode, "image('data:image/png;base64,iVBORw0KGgo=')")
    assert content[-1] == {"type": "image", "base64": "iVBORw0KGgo=", "mime_type": "image/png"}


async def test_an_interrupt_never_takes_the_answer_to_another_question():
    @wrap_tool_call
    async def ask(request, handler):
        interrupt("Run the cell?")
        return await handler(request)

    paid, config = [], {"configurable": {"thread_id": "a"}}
    async with CodeMode([payer(paid)]) as mode:
        assert "needs approval" in await run(mode, "tools.pay()")
        agent = agent_of(mode, "tools.pay()", middleware=[ask], checkpointer=InMemorySaver())
        await agent.ainvoke(GO, config)
        state = await agent.ainvoke(Command(resume="yes"), config)
    assert "needs approval" in state["messages"][-2].content and paid == []


async def test_human_review_is_never_skipped():
    review = [HumanInTheLoopMiddleware({"who": True})]
    answer_only = HumanInTheLoopMiddleware({"who": {"allowed_decisions": ["respond"]}})
    with pytest.raises(ValueError, match="leave out 'approve'"):
        CodeMode([who], middleware=[answer_only])
    async with CodeMode([who]) as mode:
        with pytest.raises(ValueError, match="Pass the agent's middleware"):
            await run(mode, "tools.who()", middleware=review)


@pytest.mark.parametrize("interrupt_mode", ["batched", "per_call"])
async def test_human_review_is_asked_inline_or_pauses(interrupt_mode):
    def reviewed(config):
        return [HumanInTheLoopMiddleware({"pay": config}, interrupt_mode=interrupt_mode)]

    def is_large(request):
        return request.tool_call["args"]["amount"] > 10

    review = reviewed({"allowed_decisions": ["approve", "reject"], "when": is_large})

    def make_mode(paid, middleware=review, **options):
        @tool
        async def pay(amount: int, runtime: ToolRuntime[dict]) -> None:
            """Pay."""
            assert runtime.context == {"user": "ann"}
            paid.append(amount)

        return CodeMode([pay], middleware=middleware, **options)

    async def run_one(mode, cell):
        return await run(mode, cell, thread="a", middleware=review, checkpointer=InMemorySaver())

    await check_inline(make_mode, run_one, lambda runtime: runtime.context["user"])
    await check_pause(make_mode, run_one)
    await check_always(make_mode(paid := [], reviewed(True)), run_one, paid)


async def test_middleware_wraps_nested_calls():
    @wrap_tool_call
    async def deny(request, handler):
        return ToolMessage("denied", tool_call_id=request.tool_call["id"], status="error")

    async with CodeMode([who], middleware=[deny]) as mode:
        assert "denied" in await run(mode, "tools.who()")
