"""Each setting of LangChain has the same effects directly and from a cell."""

import asyncio

import pytest

pytest.importorskip("langchain")
from differential import IN_TURN, MANY, THEN, Effects, as_cell, case, compare, unaccounted
from langchain.agents import create_agent, middleware
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    LLMToolEmulator,
    PIIMiddleware,
    ToolCallLimitMiddleware,
    ToolErrorMiddleware,
    ToolRetryMiddleware,
    wrap_tool_call,
)
from langchain.tools import ToolRuntime
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel, field_validator
from scripted_langchain import Scripted, model_of

from codemode.integrations.langchain import CodeMode

pytestmark = pytest.mark.anyio


async def run(responses, effects, in_cell, *, tool=(), rules=(), config=(), agent=(), **options):
    async def send(n: int, runtime: ToolRuntime[dict]):
        if runtime.context:
            user = runtime.config["configurable"]["user"]
            effects.notes.append((runtime.context, user, runtime.store is not None))
        return options.get("returns", int)(await effects.send(n))

    def blocking_send(n: int, runtime: ToolRuntime[dict]):
        return asyncio.run_coroutine_threadsafe(send(n, runtime), loop).result()

    loop, manner = asyncio.get_running_loop(), options.get("manner", "ainvoke")
    effects.failure = options.get("failure", effects.failure)
    sender = StructuredTool.from_function(blocking_send, send, "send", "Send.", **dict(tool))
    async with CodeMode([sender] if in_cell else [], middleware=rules) as mode:
        tools = mode.tools if in_cell else [sender]
        agent = create_agent(
            model_of(responses),
            tools,
            middleware=rules,
            checkpointer=InMemorySaver(),
            **dict(agent),
        )
        config = {"configurable": {"thread_id": "t", "user": "ann"}, **dict(config)}
        given = {"messages": [("user", "go")]}, config
        context = options.get("context")
        for _ in range(options.get("runs", 1)):
            if manner == "invoke":
                await asyncio.to_thread(agent.invoke, *given, context=context)
            elif manner == "astream":
                async for _ in agent.astream(*given, context=context, stream_mode="messages"):
                    pass
            else:
                await agent.ainvoke(*given, context=context)
        return "approval" if agent.get_state(config).next or await mode.pending() else "done"


def given(*rules, **settings):
    return lambda effects: {"rules": rules, **settings}


class Forbids(BaseCallbackHandler):
    raise_error = True

    def on_tool_start(self, serialized, *arguments, **keywords):
        if serialized["name"] == "send":
            raise PermissionError


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def is_even(cls, n):
        assert n % 2 == 0
        return n


def refuse(request, handler):
    if request.tool_call["name"] == "send":
        return ToolMessage("No.", tool_call_id=request.tool_call["id"], status="error")
    return handler(request)


@wrap_tool_call
async def edits(request, handler):
    if request.tool_call["name"] == "send":
        request = request.override(tool_call=request.tool_call | {"args": {"n": 7}})
    return await handler(request)


def limit(**options):
    return ToolCallLimitMiddleware(tool_name="send", **options)


def review(**options):
    is_large = {"allowed_decisions": ["approve"], "when": lambda r: r.tool_call["args"]["n"] > 1}
    return HumanInTheLoopMiddleware({"send": is_large}, **options)


ALL, DECLINED, ASKS = [1, 2, 3, 4], ToolException("declined"), {"sent": [1], "ending": "approval"}
CASES = [
    case("tools coroutine", given(), MANY, sent=ALL, peak=4),
    case("func", given(manner="invoke"), IN_TURN, sent=ALL),
    case("func", given(manner="invoke"), THEN, ending="RuntimeError"),
    case("coroutine", given(), THEN, ending="RuntimeError"),
    case(
        "context_schema configurable store",
        given(context={"a": 1}, agent={"store": InMemoryStore()}),
        sent=[1],
        notes=[({"a": 1}, "ann", True)],
    ),
    case("handle_tool_error", given(failure=DECLINED), THEN, ending="ToolException"),
    case(
        "handle_tool_error",
        given(failure=DECLINED, tool={"handle_tool_error": True}),
        THEN,
        sent=[1],
    ),
    case(
        "response_format",
        given(tool={"response_format": "content_and_artifact"}, returns=lambda n: (n, [n])),
        sent=[1],
    ),
    case(
        "response_format",
        given(tool={"response_format": "content_and_artifact"}),
        IN_TURN,
        sent=[1],
        ending="ValueError",
    ),
    case("args_schema", given(tool={"args_schema": Even}), [[1], [3]]),
    case(
        "handle_validation_error",
        given(tool={"args_schema": Even, "handle_validation_error": True}),
    ),
    case("callbacks", given(tool={"callbacks": [Forbids()]}), ending="PermissionError"),
    case("callbacks", given(config={"callbacks": [Forbids()]}), ending="PermissionError"),
    case("max_concurrency", given(config={"max_concurrency": 1}, manner="invoke"), MANY, sent=ALL),
    case(
        "max_concurrency",
        given(config={"max_concurrency": 2}, manner="astream"),
        MANY,
        sent=ALL,
        peak=2,
    ),
    case("interrupt_before", given(agent={"interrupt_before": ["tools"]}), ending="approval"),
    case("middleware AgentMiddleware", given(edits), sent=[7]),
    case("AgentMiddleware", given(wrap_tool_call(refuse), manner="invoke")),
    case("HumanInTheLoopMiddleware checkpointer", given(review()), IN_TURN, **ASKS),
    case("HumanInTheLoopMiddleware", given(review(interrupt_mode="per_call")), IN_TURN, **ASKS),
    case("HumanInTheLoopMiddleware", given(review(), manner="invoke"), IN_TURN, **ASKS),
    case("ToolCallLimitMiddleware", given(limit(run_limit=2)), IN_TURN, sent=[1, 2]),
    case("ToolCallLimitMiddleware", given(limit(thread_limit=2)), MANY, sent=[1, 2], peak=2),
    case(
        "ToolCallLimitMiddleware",
        given(limit(run_limit=2, exit_behavior="error")),
        IN_TURN,
        sent=[1, 2],
        ending="ToolCallLimitExceededError",
    ),
    case("ToolErrorMiddleware", given(ToolErrorMiddleware(lambda e, r: "No.")), THEN, sent=[1]),
    case("ToolRetryMiddleware", given(ToolRetryMiddleware(initial_delay=0)), THEN, sent=[1]),
    case(
        "ToolRetryMiddleware",
        given(ToolRetryMiddleware(initial_delay=0, on_failure="error")),
        [[1], [0], [2]],
        sent=[1],
        ending="RuntimeError",
    ),
    case(
        "PIIMiddleware",
        given(
            PIIMiddleware("email", strategy="block", apply_to_tool_results=True),
            returns=lambda n: {"to": "ann@example.com"},
        ),
        IN_TURN,
        sent=[1],
        ending="PIIDetectionError",
    ),
    case(
        "LLMToolEmulator",
        lambda effects: {
            "rules": [LLMToolEmulator(tools=["send"], model=Scripted(messages=iter(["1"])))]
        },
    ),
]
ELSEWHERE = "return_direct"
WRAPS_CALLS_LIKE_ANY_OTHER = " AutoModeMiddleware ToolSearchMiddleware "
NO_BEARING_ON_A_CALL = """
    name description verbose tags metadata extras run_name recursion_limit run_id model debug cache
    system_prompt state_schema interrupt_after transformers ContextEditingMiddleware
    FilesystemFileSearchMiddleware LLMToolSelectorMiddleware ModelCallLimitMiddleware
    ModelFallbackMiddleware ModelRefusalMiddleware ModelRetryMiddleware ModelRouterMiddleware
    ProviderToolSearchMiddleware ShellToolMiddleware SummarizationMiddleware TodoListMiddleware
"""


@pytest.mark.parametrize(
    ("covers", "settings", "steps", "expected"), CASES, ids=[each[0].split()[0] for each in CASES]
)
async def test_a_setting_has_the_same_effects(covers, settings, steps, expected):
    await compare(run, steps, settings=settings, **expected)


def test_every_setting_is_accounted_for():
    kinds = [name for name in middleware.__all__ if name.endswith(("Middleware", "Emulator"))]
    sources = create_agent, StructuredTool.model_fields, RunnableConfig.__annotations__, kinds
    others = ELSEWHERE + WRAPS_CALLS_LIKE_ANY_OTHER + NO_BEARING_ON_A_CALL
    assert unaccounted(CASES, others, *sources) == []


def cell(steps):
    return "exec", {"code": as_cell(steps)}


@pytest.mark.parametrize("max_concurrency", [None, 1])
async def test_a_threads_limit_counts_parallel_cells_and_lasts_to_the_next_run(max_concurrency):
    responses = [[cell([[1], [2]]), cell([[3]])], [], [cell([[4], [5], [6]])]]
    settings = {"rules": [limit(thread_limit=4)], "config": {"max_concurrency": max_concurrency}}
    await run(responses, effects := Effects(), True, runs=2, **settings)
    assert effects.sent == ALL


async def test_what_a_cell_cannot_honour_ends_the_run():
    rules, effects = [limit(run_limit=1, exit_behavior="end")], Effects()
    with pytest.raises(Exception, match="run limit exceeded"):
        await run([[cell(IN_TURN)]], effects, True, rules=rules)
    assert effects.sent == [1]
