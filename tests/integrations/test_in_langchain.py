import asyncio
import copy
import operator
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated

import pytest

pytest.importorskip("langchain")
import typed_results
from applications import wipe
from approval_cases import check_always, check_inline, check_pause
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    PIIMiddleware,
    ToolCallLimitMiddleware,
    ToolErrorMiddleware,
    after_model,
    wrap_tool_call,
)
from langchain.tools import BaseTool, ToolRuntime, tool
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import Tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from scripted_langchain import model_of
from typing_extensions import TypedDict

from codemode.integrations.langchain import CodeMode

pytestmark = pytest.mark.anyio

GO = {"messages": [("user", "go")]}


def agent_of(mode, *cells, **options):
    return create_agent(model_of([[("exec", {"code": c})] for c in cells]), mode.tools, **options)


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
    async with CodeMode([payer(paid)], exec_only=[ask]) as mode:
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


async def test_results_keep_their_types():
    async with CodeMode(typed_results.FUNCTIONS) as mode:
        await typed_results.check(mode.tools[0].description, await run(mode, typed_results.CELL))


async def test_a_cell_gets_the_value_that_middleware_has_redacted():
    @dataclass
    class User:
        email: str = field(repr=False)

    class Directory(BaseTool):
        name: str = "user"
        description: str = "A user."
        response_format: str = "content_and_artifact"
        lookups: int = 0

        def _run(self) -> tuple[User, int]:
            self.lookups += 1
            return User("ann@example.com"), 1

    redact = PIIMiddleware("email", apply_to_tool_results=True)
    async with CodeMode([directory := Directory()]) as mode:
        assert (await run(mode, "(await tools.user()).email")).endswith("\nann@example.com")
    assert directory.lookups == 1
    async with CodeMode([directory], middleware=[redact]) as mode:
        assert "email: string" in mode.tools[0].description
        assert (await run(mode, "(await tools.user()).email")).endswith("\n[REDACTED_EMAIL]")


@pytest.mark.parametrize("key", ["__pregel_read", "__pregel_scratchpad"])
async def test_a_guard_that_cannot_see_the_graph_refuses(key, monkeypatch):
    @wrap_tool_call
    async def hide(request, handler):
        monkeypatch.delitem(request.runtime.config["configurable"], key)
        return await handler(request)

    async with CodeMode([who]) as mode:
        with pytest.raises(RuntimeError, match="cannot uphold"):
            await run(mode, "tools.who()", middleware=[hide])


async def test_rules_that_cells_would_get_past_are_refused():
    class Reviewer(HumanInTheLoopMiddleware):
        pass

    async with CodeMode([who]) as mode:
        for rule in Reviewer({"who": True}), ToolCallLimitMiddleware(run_limit=5):
            with pytest.raises(ValueError, match="Pass the agent's middleware"):
                await run(mode, "tools.who()", middleware=[rule])
    async with CodeMode([wipe], middleware=[Reviewer({"wipe": True})]) as mode:
        with pytest.raises(ValueError, match="not a LangChain tool"):
            await run(mode, "tools.wipe()")


def divider(seen):
    @tool
    def divide(by: int) -> int:
        """Divide."""
        seen.append(by)
        return 1 // by

    return divide


FAILS = "await tools.divide({by: 1}); await tools.divide({by: 0})"


async def test_a_graph_that_is_resumed_after_an_error_does_not_run_the_cell_again():
    seen, config = [], {"configurable": {"thread_id": "a"}}
    async with CodeMode([divider(seen)]) as mode:
        agent = agent_of(mode, FAILS, checkpointer=InMemorySaver())
        with pytest.raises(ZeroDivisionError):
            await agent.ainvoke(GO, config)
        state = await agent.ainvoke(None, config)
    assert seen == [1, 0] and 'divide({"by":1}) ok' in state["messages"][-2].content


async def test_a_model_that_was_shown_only_the_error_is_told_what_has_run():
    seen, shown = [], [ToolErrorMiddleware(lambda error, request: "It failed.")]
    async with CodeMode([divider(seen)], exec_only=shown) as mode:
        agent = agent_of(mode, FAILS, FAILS, "tools.divide({by: 2})", middleware=shown)
        messages = (await agent.ainvoke(GO))["messages"]
    assert seen == [1, 0, 2] and 'divide({"by":1}) ok' in messages[-4].content


def test_a_blocking_application_runs_pauses_and_resumes():
    @wrap_tool_call
    def only_blocking(request, handler):
        wrapped.append(request.tool_call["name"])
        return handler(request)

    @tool
    def history(runtime: ToolRuntime) -> str:
        """The user's first message."""
        return runtime.state["messages"][0].content + runtime.store.get(("a",), "b").value["c"]

    wrapped, rules = [], [HumanInTheLoopMiddleware({"history": True}), only_blocking]
    (store := InMemoryStore()).put(("a",), "b", {"c": "!"})
    with CodeMode([history], middleware=rules) as mode:
        options = {"middleware": rules, "checkpointer": InMemorySaver(), "store": store}
        agent = agent_of(mode, "tools.history()", **options)
        assert len(list(agent.stream(GO, {"configurable": {"thread_id": "a"}}))) > 1
        (approval,) = asyncio.run(mode.pending())
        resumed = mode.resume(
            approval.cell_id, approve=[approval.id], conversation="a", agent=agent
        )
        assert asyncio.run(resumed).value == "go!"
    assert wrapped == ["exec", "history"]
    with pytest.raises(RuntimeError, match="closed"):
        agent_of(mode, "1").invoke(GO)


@pytest.mark.parametrize("blocks_first", [True, False])
async def test_blocking_and_async_runs_share_a_conversation(blocks_first):
    @tool
    async def loop() -> int:
        """Which loop this is."""
        return id(asyncio.get_running_loop())

    count, config = "store('n', (load('n') ?? 0) + 1); load('n')", {"thread_id": "a"}
    async with CodeMode([loop]) as mode:
        for blocks in blocks_first, not blocks_first:
            agent = agent_of(mode, count)
            invoke = partial(asyncio.to_thread, agent.invoke) if blocks else agent.ainvoke
            state = await invoke(GO, {"configurable": config})
        assert state["messages"][-2].content.endswith("\n2")
        assert (await run(mode, "tools.loop()")).endswith(str(await loop.ainvoke({})))


async def test_a_graph_that_is_resumed_after_it_was_cancelled_does_not_run_the_cell_again():
    seen, config = [], {"configurable": {"thread_id": "a"}}

    def cancel(event):
        if event.kind == "notify":
            running.cancel()

    async with CodeMode([divider(seen)], on_event=cancel) as mode:
        cell = (
            "await tools.divide({by: 1}); notify('now'); await new Promise(r => setTimeout(r, 1e5))"
        )
        agent = agent_of(mode, cell, checkpointer=InMemorySaver())
        await asyncio.wait([running := asyncio.create_task(agent.ainvoke(GO, config))])
        state = await agent.ainvoke(None, config)
    assert seen == [1] and "may have taken effect" in state["messages"][-2].content


def barring(name, seen):
    def bar(request, handler):
        seen.append((name, request.tool_call["name"]))
        if request.tool_call["args"] == {"by": name}:
            return ToolMessage("barred", tool_call_id=request.tool_call["id"], status="error")
        return handler(request)

    return bar


THREE = "for (const by of [1, 2, 3]) await tools.divide({by}).catch(error => text(error.message))"


@pytest.mark.parametrize("passed", [0, 1, 2])
def test_what_wraps_the_agents_calls_wraps_a_cells_once_whether_passed_or_not(passed):
    ran, seen = [], []
    guards = [wrap_tool_call(barring(by, seen), name=f"no{by}") for by in (1, 2)]
    with CodeMode([divider(ran)], middleware=guards[2 - passed :]) as mode:
        agent_of(mode, THREE, middleware=guards).invoke(GO)
    assert ran == [3] and [by for by, name in seen if name == "divide"] == [1, 1, 2, 1, 2]


async def test_the_hook_of_a_tool_node_wraps_a_cells_calls():
    async with CodeMode([divider(ran := [])]) as mode:
        node = ToolNode(mode.tools, wrap_tool_call=barring(2, []))
        graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools")
        call = {"name": "exec", "id": "c", "args": {"code": THREE}}
        await graph.compile().ainvoke({"messages": [AIMessage("", tool_calls=[call])]})
    assert ran == [1, 3]


@pytest.mark.parametrize("manner", ["answers", "drops", "jumps"])
async def test_an_after_model_hook_is_shown_each_call_or_exec_refuses(manner):
    @after_model(can_jump_to=["end"])
    def screen(state, runtime):
        for call in (last := state["messages"][-1]).tool_calls:
            if call["args"] == {"by": 2}:
                return {
                    "answers": {"messages": [ToolMessage("No.", tool_call_id=call["id"])]},
                    "drops": {"messages": [AIMessage("", id=last.id)]},
                    "jumps": {"jump_to": "end"},
                }[manner]
        return None

    async with CodeMode([divider(ran := [])]) as mode:
        with pytest.raises(ValueError, match=r"screen .* exec_only"):
            await run(mode, THREE, middleware=[screen])
        await run(mode, "1", middleware=[PIIMiddleware("email")])
    for option in "middleware", "exec_only":
        async with CodeMode([divider(ran)], **{option: [screen]}) as mode:
            await run(mode, THREE, middleware=[screen])
    assert ran == [1, 3, 1, 2, 3]


async def test_a_run_with_no_thread_goes_on_with_the_conversation_of_its_messages():
    async with CodeMode([]) as mode:
        first = await agent_of(mode, "store('k', 'kept')").ainvoke(GO)
        again = {"messages": [*first["messages"], ("user", "again")]}
        second = await agent_of(mode, "load('k')").ainvoke(again)
    assert second["messages"][-2].content.endswith("\nkept")


async def test_load_is_refused_once_a_summary_has_replaced_the_messages():
    summary = HumanMessage("So far...", additional_kwargs={"lc_source": "summarization"})
    async with CodeMode([]) as mode:
        await run(mode, "store('k', 1)")
        for opening in [summary], [("user", "a"), ("ai", "b"), ("user", "c")]:
            state = await agent_of(mode, "load('new') ?? 7").ainvoke({"messages": opening})
            assert state["messages"][-2].content.endswith("\n7")
            state = await agent_of(mode, "load('k')").ainvoke({"messages": opening})
            assert "CodeMode(conversation=" in state["messages"][-2].content
        state = await agent_of(mode, "load('k')").ainvoke({"messages": [("system", "a"), "b"]})
    assert "Script completed" in state["messages"][-2].content


class Shop(AgentState):
    cart: list
    log: Annotated[list, operator.add]


@tool
async def add(item: str, runtime: ToolRuntime) -> Command:
    """Add to the cart."""
    cart = [*runtime.state.get("cart", []), item]
    await asyncio.sleep(0)
    answer = ToolMessage(f"{len(cart)} in all", tool_call_id=runtime.tool_call_id)
    return Command(update={"cart": cart, "log": [item], "messages": [answer]})


ADDS = "await tools.add({item: 'tea'}); await tools.add({item: 'jam'})"


async def test_commands_update_the_state_and_later_calls_see_it():
    async with CodeMode([add]) as mode:
        state = await agent_of(mode, ADDS, state_schema=Shop).ainvoke(GO | {"log": ["in"]})
        assert (state["cart"], state["log"]) == (["tea", "jam"], ["in", "tea", "jam"])
        assert len(state["messages"]) == 4 and state["messages"][2].content.endswith("2 in all")
        at_once = "await Promise.all(['tea', 'jam'].map(item => tools.add({item})))"
        with pytest.raises(Exception, match="'cart' at once"):
            await agent_of(mode, at_once, state_schema=Shop).ainvoke(GO)


@tool("add")
async def undeclared_add(item: str, runtime: ToolRuntime):
    """Add to the cart."""
    return await add.coroutine(item, runtime)


@tool("add")
async def misdeclared_add(item: str, runtime: ToolRuntime) -> str:
    """Add to the cart."""
    return await add.coroutine(item, runtime)


@pytest.mark.parametrize("add", [add, undeclared_add, misdeclared_add])
async def test_a_cell_that_may_give_a_command_does_not_yield(add):
    async with CodeMode([add]) as mode:
        state = await agent_of(mode, f"yield_control(); {ADDS}", state_schema=Shop).ainvoke(GO)
    assert state["cart"] == ["tea", "jam"]
    async with CodeMode([who]) as mode:
        assert "Script running" in await run(mode, "yield_control(); await tools.who()")


async def test_a_built_in_may_be_a_tools_function():
    async with CodeMode([Tool("upper", str.upper, "Shout.")]) as mode:
        assert (await run(mode, "tools.upper({__arg1: 'a'})")).endswith("\nA")


class CommandResult(TypedDict):
    user: str


async def test_tools_that_make_no_command_yield_and_resume_without_the_agent():
    @tool
    def refund(runtime: ToolRuntime[dict]):
        """Refund."""
        return runtime.context["user"]

    @tool
    def shell() -> CommandResult:
        """Run a command."""
        return create_agent(model_of([])).invoke(GO)

    rules = [HumanInTheLoopMiddleware({"refund": True}), ToolCallLimitMiddleware(run_limit=9)]
    async with CodeMode([refund, shell], middleware=rules) as mode:
        await run(
            mode, "tools.refund()", thread="a", middleware=rules, checkpointer=InMemorySaver()
        )
        (approval,) = await mode.pending()
        assert (await mode.resume(approval.cell_id, approve=[approval.id])).value == "ann"
    async with CodeMode([refund, shell]) as mode:
        assert "Script running" in await run(mode, "yield_control(); await tools.refund()")


async def test_a_command_with_no_checkpointer_is_refused_before_its_tool_runs():
    rules = [HumanInTheLoopMiddleware({"add": True})]
    async with CodeMode([undeclared_add], middleware=rules) as mode:
        await (agent := agent_of(mode, ADDS, middleware=rules, state_schema=Shop)).ainvoke(GO)
        (approval,) = await mode.pending()
        with pytest.raises(TypeError, match="checkpointer"):
            await mode.resume(approval.cell_id, approve=[approval.id], agent=agent)
        assert await mode.pending() == [approval]


async def test_an_error_that_the_node_handles_loses_no_command():
    async with CodeMode([add, divider([])]) as mode:
        node = ToolNode(mode.tools, handle_tool_errors=True)
        graph = StateGraph(Shop).add_node("tools", node).add_edge(START, "tools")
        call = {"name": "exec", "id": "c", "args": {"code": f"{ADDS}; {FAILS}"}}
        state = await graph.compile().ainvoke({"messages": [AIMessage("", tool_calls=[call])]})
    assert "ZeroDivision" in state["messages"][-1].content and state["cart"] == ["tea", "jam"]


@pytest.mark.parametrize("sends", [False, True])
async def test_a_command_for_the_parent_graph_ends_the_cell_and_hands_over(sends):
    @tool
    def transfer(runtime: ToolRuntime) -> Command:
        """Hand over to billing."""
        answer = ToolMessage("Over to you.", tool_call_id=runtime.tool_call_id)
        update = {"messages": [*runtime.state["messages"], answer]}
        how = (
            {"goto": [Send("billing", update)]} if sends else {"goto": "billing", "update": update}
        )
        return Command(graph=Command.PARENT, **how)

    ran, seen = [], []
    async with CodeMode([transfer, divider(ran)]) as mode:
        cell = "await tools.divide({by: 1}); await tools.transfer(); await tools.divide({by: 2})"
        graph = StateGraph(MessagesState).add_node("desk", agent_of(mode, cell))
        graph.add_node("billing", lambda state: seen.extend(state["messages"]))
        graph = graph.add_edge(START, "desk").compile(checkpointer=InMemorySaver())
        await graph.ainvoke(GO, {"configurable": {"thread_id": "a"}})
    _, asked, answer = seen
    assert ran == [1] and answer.tool_call_id == asked.tool_calls[0]["id"]
    assert 'divide({"by":1}) ok' in answer.content


@pytest.mark.parametrize("add", [add, undeclared_add])
async def test_a_command_after_an_approval_updates_the_thread(add):
    config = {"configurable": {"thread_id": "a"}}
    rule = {"allowed_decisions": ["approve"], "when": lambda r: r.tool_call["args"]["item"] < "t"}
    rules = [HumanInTheLoopMiddleware({"add": rule})]
    async with CodeMode([add], middleware=rules) as mode:
        saved = {"state_schema": Shop, "checkpointer": InMemorySaver()}
        await (agent := agent_of(mode, ADDS, middleware=rules, **saved)).ainvoke(GO, config)
        (approval,) = await mode.pending()
        resume = partial(mode.resume, approval.cell_id, approve=[approval.id], conversation="a")
        with pytest.raises(TypeError, match="agent=agent"):
            await resume()
        assert (await resume(agent=agent)).value == "2 in all"
    state = agent.get_state(config)
    assert state.values["cart"] == state.values["log"] == ["tea", "jam"] and not state.next


@pytest.mark.parametrize(("has_storage", "by_id"), [(True, False), (True, True), (False, False)])
async def test_a_checkpoint_that_another_host_resumes_repeats_no_call(tmp_path, has_storage, by_id):
    """The first host's files and checkpoints are copied in mid-cell, as a kill would leave them."""
    config, saver, left = {"configurable": {"thread_id": "a"}}, InMemorySaver(), InMemorySaver()

    @tool
    def ship() -> None:
        """Ship."""
        shipped.append(1)
        for part in "storage", "writes", "blobs":
            getattr(left, part).update(copy.deepcopy(getattr(saver, part)))
        with closing(sqlite3.connect(tmp_path / "0")) as live:
            live.execute("VACUUM INTO ?", [str(tmp_path / "1")])

    shipped, cell = [], "await tools.add({item: 'tea'}); await tools.ship().catch(text);" + ADDS
    for host, checkpointer in enumerate([saver, left]):
        storage = f"sqlite:///{tmp_path}/{host}" if has_storage else None
        async with CodeMode([add, ship], storage=storage) as mode:
            agent = agent_of(mode, *[cell][host:], state_schema=Shop, checkpointer=checkpointer)
            place = agent.get_state(config).config if host and by_id else config
            state = await agent.ainvoke(None if host else GO, place, durability="sync")
    assert shipped == [1] and "may have taken effect" in state["messages"][2].content
    assert state["cart"] == state["log"] == (["tea", "tea", "jam"] if has_storage else ["tea"])
