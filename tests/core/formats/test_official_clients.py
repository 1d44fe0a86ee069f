"""The loops in examples/, with the official clients, against the loopback model."""

import json
import re
import runpy
import subprocess
import sys
from pathlib import Path

import anthropic
import httpx
import openai
import pytest
from loopback_models import FALLBACK, Call, LoopbackModel
from support import TOOLS, Held

from codemode import Runtime
from codemode.formats import correlating_call_id

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parents[3] / "examples"
LOOPS = {
    "loop_responses.py": openai.AsyncOpenAI,
    "loop_chat.py": openai.AsyncOpenAI,
    "loop_anthropic.py": anthropic.AsyncAnthropic,
}
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501


@pytest.fixture
def model(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    with LoopbackModel() as model:
        for name, value in (model.environment | {"MODEL": "scripted"}).items():
            monkeypatch.setenv(name, value)
        yield model


def history(request):
    return request.get("input") or request["messages"]


def last_item(request):
    return json.dumps(history(request)[-1])


@pytest.mark.parametrize("stream", [False, True], ids=["blocking", "streaming"])
@pytest.mark.parametrize("loop", LOOPS)
async def test_a_conversation_with_a_wait_an_image_and_a_failure(model, loop, stream):
    def wait(request):
        return [Call("wait", {"cell_id": re.search(r"cell ID ([\w-]+)", last_item(request))[1]})]

    async def release():
        held.release.set()

    held = Held()
    image = f'image("data:image/png;base64,{PNG}", "original");'
    model.steps += [
        ["Let me see.", Call("exec", "text('begun'); yield_control(); await tools.held({})")],
        lambda request: [Call("exec", "await tools.release({})"), *wait(request)],
        [Call("exec", f'{image} audio("data:audio/wav;base64,UklGRgAAAABXQVZF"); notify("drawn")')],
        [Call("exec", f"{image} await tools.fail({{message: 'out of ink'}})"), Call("wait", {})],
        ["All done, after a few turns."],
    ]
    answer = runpy.run_path(str(EXAMPLES / loop))["answer"]
    async with (
        LOOPS[loop]() as client,
        Runtime([*TOOLS, held.tool, release]) as runtime,
        runtime.session() as session,
    ):
        said = await answer(client, "scripted", session, "Go.", stream=stream)

    assert (said, model.refusals, held.runs) == ("All done, after a few turns.", [], 1)
    first, yielded, waited, drawn, failed = model.requests
    assert all(r["tools"] == first["tools"] for r in model.requests)
    assert all(bool(r.get("stream")) == stream for r in model.requests)
    assert "Script running" in last_item(yielded) and "begun" in last_item(yielded)
    assert correlating_call_id(history(yielded)) == "call_2"
    assert "Script completed" in last_item(waited) and "released" in last_item(waited)
    assert PNG in last_item(drawn) and "Notification: drawn" in json.dumps(drawn)
    assert PNG in json.dumps(history(failed)[-2:])
    for told in "Script failed", "ToolError: out of ink", "cell_id is missing":
        assert told in json.dumps(history(failed))


@pytest.mark.parametrize("flags", [[], ["--stream"]])
@pytest.mark.parametrize("loop", LOOPS)
def test_each_loop_runs_as_a_script(model, loop, flags, monkeypatch, capsys):
    model.steps += [[Call("exec", "(await tools.get_customer({id: 7})).company")], ["Found it."]]
    monkeypatch.setattr(sys, "argv", [loop, "scripted", "Who is customer 7?", *flags])
    runpy.run_path(str(EXAMPLES / loop), run_name="__main__")
    assert capsys.readouterr().out == "Found it.\n"
    assert "Company 7" in last_item(model.requests[1])


@pytest.mark.parametrize("stream", [False, True], ids=["blocking", "streaming"])
@pytest.mark.parametrize("loop", ["loop_chat.py", "loop_anthropic.py"])
async def test_a_loop_sends_back_what_the_vendor_needs_and_no_more(model, loop, stream):
    model.steps += [[Call("exec", "1"), FALLBACK, Call("exec", "2")], ["Done."]]
    answer = runpy.run_path(str(EXAMPLES / loop))["answer"]
    async with LOOPS[loop]() as client, Runtime() as runtime:
        said = await answer(client, "gemini-3", runtime.session(), "Go.", stream=stream)
    assert (said, model.refusals) == ("Done.", [])


CUSTOM = {"type": "custom_tool_call", "call_id": "a", "name": "exec", "input": ""}
OUTPUT = {"type": "custom_tool_call_output", "call_id": "a", "output": ""}
FUNCTION = {"id": "a", "type": "function", "function": {"name": "exec", "arguments": "{}"}}
ASKS = {"role": "assistant", "tool_calls": [FUNCTION]}
TOOL = {"role": "tool", "tool_call_id": "a", "content": ""}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "x", "input": {}}]}
RESULT = {"type": "tool_result", "tool_use_id": "a"}


def user(*content):
    return {"role": "user", "content": list(content)}


def picture(media_type):
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": PNG}}


@pytest.mark.parametrize(
    ("api", "items", "reason"),
    [
        ("responses", [CUSTOM], "Unanswered"),
        ("responses", [CUSTOM, OUTPUT, OUTPUT], "No call awaits"),
        ("responses", [CUSTOM, OUTPUT | {"type": "function_call_output"}], "No call awaits"),
        ("responses", [CUSTOM, OUTPUT | {"is_error": True}], "is_error: unknown field"),
        ("responses", [CUSTOM, OUTPUT | {"output": [{"type": "input_text"}]}], "text: missing"),
        ("chat/completions", [ASKS, user(), TOOL], "Unanswered"),
        ("chat/completions", [TOOL], "No call awaits"),
        ("chat/completions", [ASKS, TOOL | {"content": [{"type": "image_url"}]}], "not one of"),
        ("messages", [USE, user({"type": "text", "text": "First"}, RESULT)], "Unanswered"),
        ("messages", [USE, user(RESULT, RESULT)], "No call awaits"),
        ("messages", [USE, user(RESULT | {"content": [picture("image/bmp")]})], "image/bmp"),
        (
            "messages",
            [USE, user(RESULT | {"content": [picture("image/png")], "is_error": True})],
            "only text",
        ),
    ],
)
def test_the_loopback_model_refuses_a_bad_request(model, api, items, reason):
    model.steps.append(["Accepted."])
    body = {"input": items} if api == "responses" else {"messages": items, "max_tokens": 1}
    response = httpx.post(f"{model.url}/v1/{api}", json=body | {"model": "m"}, trust_env=False)
    assert response.status_code == 400 and reason in response.json()["error"]["message"]


def test_importing_codemode_imports_no_vendor_or_framework():
    code = "import codemode, sys; print(*{name.partition('.')[0] for name in sys.modules})"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    optional = ("openai", "anthropic", "agents", "pydantic_ai", "langchain", "langgraph")
    optional += ("langsmith", "opentelemetry", "fastapi", "starlette")
    assert "codemode" in imported
    assert [name for name in imported if name.startswith(optional)] == []
