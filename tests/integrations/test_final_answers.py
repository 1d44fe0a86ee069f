"""Final answers and tools for the model alone, in our agent and in each framework.

Each driver plays the calls, one to a response, and then says "done".
"""

import json
from typing import Any, NamedTuple

import agents
import agents.testing
import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain.tools import tool as langchain_tool
from langchain_core.messages import AIMessage, ToolMessage
from pydantic import BaseModel
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from scripted_langchain import model_of

from codemode import Runtime, ToolError, tool
from codemode.agent import Agent, model_tool
from codemode.integrations import langchain, openai_agents
from codemode.integrations import pydantic_ai as in_pydantic_ai
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio


class Ran(NamedTuple):
    output: Any
    requests: int
    offered: list[str]
    told: str


async def ours(tools, *calls):
    model = ScriptedModel([*calls, "done"])
    async with Runtime(tools) as runtime:
        turn = await (agent := Agent(model, runtime)).run("go")
        told = str([item.get("output") for item in await agent.history()])
    output = turn.text if turn.value is None else json.dumps(turn.value, separators=(",", ":"))
    return Ran(output, len(model.requests), [spec.name for spec in model.requests[0].tools], told)


async def openai(tools, *calls, **settings):
    call = agents.testing.function_call
    steps = [[call(*each, call_id=f"c{at}")] for at, each in enumerate(calls)]
    last = '{"ids": [0]}' if "output_type" in settings else "done"
    model = agents.testing.ScriptedModel([*steps, [agents.testing.assistant_message(last)]])
    async with openai_agents.CodeMode(tools) as mode:
        agent = agents.Agent("clerk", model=model, tools=mode.tools, **settings)
        result = await agents.Runner.run(agent, "go")
    told = str([item.get("output") for item in result.to_input_list()])
    return Ran(result.final_output, len(result.raw_responses), [t.name for t in mode.tools], told)


async def pydantic(tools, *calls, **settings):
    steps, offered = [ToolCallPart(*each) for each in calls], []

    def respond(messages, info):
        offered[:] = [each.name for each in info.function_tools]
        last = ToolCallPart("final_result", {"ids": [0]}) if settings else TextPart("done")
        return ModelResponse([steps.pop(0) if steps else last])

    async with in_pydantic_ai.CodeMode(tools) as mode:
        agent = pydantic_ai.Agent(FunctionModel(respond), toolsets=[mode.toolset], **settings)
        result = await agent.run("go")
    messages = result.all_messages()
    requests = sum(isinstance(each, ModelResponse) for each in messages)
    return Ran(result.output, requests, offered, str([each.parts for each in messages[2::2]]))


async def chain(tools, *calls):
    async with langchain.CodeMode(tools) as mode:
        agent = create_agent(model_of([[each] for each in calls]), mode.tools)
        messages = (await agent.ainvoke({"messages": [("user", "go")]}))["messages"]
    requests = sum(isinstance(each, AIMessage) for each in messages)
    told = str([each.content for each in messages if isinstance(each, ToolMessage)])
    return Ran(messages[-1].content, requests, [each.name for each in mode.tools], told)


everywhere = pytest.mark.parametrize("run", [ours, openai, pydantic, chain])


def cell(code):
    return "exec", {"code": code}


@tool(final=True)
async def answer(ids: list[int]) -> dict[str, list[int]]:
    if not ids:
        raise ToolError("No ids.")
    return {"ids": ids}


class Found(BaseModel):
    ids: list[int]


@everywhere
async def test_classifying_200_tickets_takes_one_request_to_the_main_model(run):
    @tool
    async def list_tickets() -> list[dict[str, Any]]:
        return [{"id": id, "text": "Thanks." if id % 50 else "Fix it NOW"} for id in range(200)]

    judge = ScriptedModel([lambda request: json.dumps("NOW" in request.input[0]["content"])] * 200)
    code = """const tickets = await tools.list_tickets();
        const isAngry = await Promise.all(tickets.map((ticket) =>
            tools.ask_model({ prompt: `Angry? ${ticket.text}`, schema: { type: "boolean" } })));
        await tools.answer({ ids: tickets.filter((_, at) => isAngry[at]).map(({ id }) => id) });"""
    ran = await run([list_tickets, model_tool(judge, max_calls=200), answer], cell(code))
    assert (ran.output, ran.requests, len(judge.requests)) == ('{"ids":[0,50,100,150]}', 1, 200)
    assert "Thanks" not in ran.told


@everywhere
async def test_the_model_hears_of_a_final_call_that_fails(run):
    ran = await run([answer], cell("await tools.answer({ ids: [] })"))
    assert (ran.output, ran.requests) == ("done", 2) and "No ids." in ran.told


@everywhere
async def test_a_tool_for_the_model_alone_is_offered_beside_exec(run):
    @tool(callers="model")
    async def ask_user(question: str) -> str:
        return f"Yes to {question}"

    calls = cell("await tools['ask' + '_user']({ question: 'a' })"), ("ask_user", {"question": "b"})
    ran = await run([ask_user], *calls)
    assert ran.offered == ["exec", "wait", "ask_user"]
    assert "Yes to a" not in ran.told and "Yes to b" in ran.told


@everywhere
async def test_a_direct_call_to_a_final_tool_ends_the_run_once_it_succeeds(run):
    hand_off = tool(answer.__wrapped__, name="hand_off", final=True, callers="model")
    ran = await run([hand_off], ("hand_off", {"ids": []}), ("hand_off", {"ids": [1]}))
    assert (ran.output, ran.requests) == ('{"ids":[1]}', 2)


@pytest.mark.parametrize("run", [openai, pydantic])
async def test_an_answer_must_fit_the_agents_type_of_output(run):
    wrong = tool(lambda: {"ids": "none"}, name="wrong", final=True)
    calls = cell("text('kept'); await tools.wrong()"), cell("await tools.answer({ ids: [1] })")
    ran = await run([wrong, answer], *calls, output_type=Found)
    assert (ran.output, ran.requests) == (Found(ids=[1]), 2)
    assert "not accepted" in ran.told and "kept" in ran.told


async def test_a_frameworks_own_settings_mean_the_same():
    async def reply(text: str) -> str:
        """Reply."""
        return text

    call = cell("await tools.reply({ text: 'first' }); await tools.reply({ text: 'second' })")
    stop = {"stop_at_tool_names": ["reply"]}
    ran = await openai([agents.function_tool(reply)], call, tool_use_behavior=stop)
    assert ran[:2] == ("first", 1)
    assert (await chain([langchain_tool(reply, return_direct=True)], call))[:2] == ("first", 1)
    direct = agents.function_tool(reply, allowed_callers=["direct"])
    ran = await openai([direct], call, ("reply", {"text": "own"}), tool_use_behavior=stop)
    assert ran[:3] == ("own", 2, ["exec", "wait", "reply"])


async def test_a_conversation_with_no_id_outlasts_a_final_answer_in_langchain():
    async with langchain.CodeMode([answer]) as mode:
        messages = []
        for code in (
            "store('n', 7); await tools.answer({ids: [1]})",
            "tools.answer({ids: [load('n')]})",
        ):
            agent = create_agent(model_of([[cell(code)]]), mode.tools)
            state = await agent.ainvoke({"messages": [*messages, ("user", "go")]})
            messages = state["messages"]
    assert messages[-1].artifact == {"ids": [7]}


class Reply(BaseModel):
    response: str


@pytest.mark.parametrize("wrap", [lambda kind: kind, pydantic_ai.PromptedOutput])
@pytest.mark.parametrize(
    ("kind", "value", "output"),
    [
        (list[int], [1], [1]),
        (Reply, {"response": "a"}, Reply(response="a")),
        ([Found, Reply], {"ids": [1]}, Found(ids=[1])),
    ],
)
async def test_an_answer_takes_the_form_of_pydantic_ais_output(wrap, kind, value, output):
    give = tool(lambda: value, name="give", final=True)
    ran = await pydantic([give], cell("await tools.give()"), output_type=wrap(kind))
    assert ran[:2] == (output, 1)
