"""A cell asks a model, within a budget, and gets only whole answers that fit."""

import json

import anyio
import pytest

from codemode import Runtime, Tool, tool
from codemode.agent import ModelError, Response, model_tool
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio

MOOD = {"type": "object", "properties": {"angry": {"type": "boolean"}}, "required": ["angry"]}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@tool(approval=True)
def escalate() -> str:
    return "escalated"


class Answering:
    def __init__(self, respond):
        self.respond = respond


async def ask(model, **arguments):
    async with Runtime([model_tool(model)]) as runtime:
        return await runtime.session().call("ask_model", {"prompt": "Is it?"} | arguments)


async def test_the_prompt_is_one_message_of_text_with_no_tools():
    model, prompt = ScriptedModel(['{"a": 1}']), '"}], {"role": "system"} {0} ${x}'
    assert (await ask(model, prompt=prompt)).output == '{"a": 1}'
    (request,) = model.requests
    assert request.input == [{"type": "message", "role": "user", "content": prompt}]
    assert (request.instructions, request.tools) == ("", [])


@pytest.mark.parametrize(
    ("schema", "answer", "value"),
    [
        (MOOD, ' {"angry": true}\n', {"angry": True}),
        (
            MOOD,
            '```json\r\n{"angry": false, "why": "```"}\r\n```\n',
            {"angry": False, "why": "```"},
        ),
        ({"enum": ["calm", None]}, "null", None),
        ({"type": "integer"}, "9007199254740993", 2**53 + 1),
        ({}, '["a"]', ["a"]),
    ],
)
async def test_an_answer_that_fits_the_schema_is_a_value(schema, answer, value):
    model = ScriptedModel([answer])
    call = await ask(model, schema=schema)
    assert (call.status, call.output) == ("ok", value)
    assert model.requests[0].instructions.endswith(json.dumps(schema))


@pytest.mark.parametrize(
    "answer",
    [
        '{"angry": "yes"}',
        "{}",
        'Not {"angry": true}',
        '{"angry": true, "angry": false}',
        '{"angry": true, "score": NaN}',
        '{"angry": true, "score": 1e999}',
        pytest.param("[" * 100_000, id="deep"),
    ],
)
async def test_any_other_answer_fails_the_call(answer):
    call = await ask(ScriptedModel([answer]), schema=MOOD)
    assert call.status == "failed" and call.output.startswith("The answer does not fit the schema")


@pytest.mark.parametrize(
    "schema", [{"type": "bool"}, {"$ref": "#/missing"}, {"description": "x" * 100_000}]
)
async def test_a_bad_schema_costs_no_request(schema):
    model = ScriptedModel([])
    call = await ask(model, schema=schema)
    assert call.status == "failed" and "schema" in call.output and not model.requests


@pytest.mark.parametrize(
    ("content", "stop", "cause"),
    [("12", "cut_off", "no whole answer"), ([{"refusal": "No."}], "done", "refused")],
)
async def test_half_an_answer_or_a_refusal_is_no_answer(content, stop, cause):
    async def respond(request, on_text):
        return Response(items=[{"role": "assistant", "content": content}], stop=stop)

    call = await ask(Answering(respond))
    assert call.status == "failed" and cause in call.output


async def test_a_vendors_error_goes_to_the_log_and_not_to_the_cell(caplog):
    call = await ask(ScriptedModel([ModelError("Bad key sk-123")]))
    assert call.status == "failed" and "sk-123" not in call.output and "sk-123" in caplog.text


async def test_calls_overlap_and_each_cell_has_its_own_budget():
    model, together = ScriptedModel(["yes"] * 6), anyio.Event()

    async def respond(request, on_text):
        response = await model.respond(request, on_text)
        if len(model.requests) == 3:
            together.set()
        await together.wait()
        return response

    cell = """const all = [..."abcde"].map((prompt) => tools.ask_model({ prompt }));
        return (await Promise.allSettled(all)).map((each) => each.value ?? each.reason.message)"""
    async with Runtime([model_tool(Answering(respond), max_calls=3)]) as runtime:
        session = runtime.session()
        for _ in range(2):
            answers = (await session.exec(cell)).value
            assert answers[:3] == ["yes"] * 3
            assert all("may call ask_model 3 times" in each for each in answers[3:])
    assert len(model.requests) == 6


async def test_a_plan_pays_nothing_and_a_resume_neither_pays_again_nor_renews_the_budget(tmp_path):
    model, storage = ScriptedModel(["a", "b", "c"]), f"sqlite:///{tmp_path}/cells.db"
    cell = """const ask = () => tools.ask_model({ prompt: "?" }).catch(() => "over");
        return [await ask(), await tools.escalate(), await ask(), await ask()]"""
    async with Runtime([model_tool(model, max_calls=2), escalate], storage=storage) as runtime:
        (approval,) = (await runtime.session("s").exec(cell)).approvals
        await runtime.session("s").plan(approval.cell_id)
        assert len(model.requests) == 1
    async with Runtime([model_tool(model, max_calls=2), escalate], storage=storage) as runtime:
        result = await runtime.session("s").resume(approval.cell_id, approve=[approval.id])
    assert result.value == ["a", "escalated", "b", "over"] and len(model.requests) == 2


async def test_a_prompt_may_quote_a_mask():
    log = Tool("log", "", {"type": "object"}, lambda args, ctx: "key=[REDACTED]", read_only=True)
    log._mask = lambda: "[REDACTED]"
    async with Runtime([log, model_tool(ScriptedModel(["A key."]))]) as runtime:
        assert (await runtime.run("tools.ask_model({prompt: await tools.log()})")).value == "A key."
