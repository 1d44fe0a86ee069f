"""Each model class, on its official SDK, against the loopback model."""

import json
import re

import anthropic
import openai
import pytest
from agent_tools import Work, loads, outputs
from loopback_models import BREAK, CUT, THINK, Call, Found, LoopbackModel
from support import TOOLS, Held

from codemode import Runtime
from codemode.agent import Agent, AnthropicModel, ChatModel, ModelError, ResponsesModel

pytestmark = pytest.mark.anyio

KINDS = [ResponsesModel, ChatModel, AnthropicModel]
NATIVE = [ResponsesModel, AnthropicModel]
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="  # noqa: E501
SEARCH, WORK = Call("tool_search", {"query": "optional"}), Call("optional_work", {})


@pytest.fixture
def server():
    with LoopbackModel() as server:
        yield server
    assert (server.refusals, server.steps) == ([], [])


@pytest.fixture(params=[False, True], ids=["blocking", "streaming"])
def stream(request):
    return request.param


@pytest.fixture
async def model(server, stream):
    async with (
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as gpt,
        anthropic.AsyncAnthropic(base_url=server.url, api_key="unused") as claude,
    ):
        yield lambda kind: kind(
            "m", client=claude if kind is AnthropicModel else gpt, stream=stream
        )


def sent(request, last=0):
    return json.dumps((request.get("input") or request["messages"])[-last:])


def listed(request):
    return [tool.get("function", tool).get("name", tool.get("type")) for tool in request["tools"]]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_conversation_with_a_wait_an_image_and_a_failure(server, model, kind, stream):
    def wait(request):
        return [Call("wait", {"cell_id": re.search(r"cell ID (\w+)", sent(request, 1))[1]})]

    held, image = Held(), f'image("data:image/png;base64,{PNG}");'
    server.steps += [
        [THINK, "Let me see.", Call("exec", "yield_control(); await tools.held({})")],
        wait,
        [THINK, Call("exec", f'{image} audio("data:audio/wav;base64,UklGRgAAAABXQVZF")')],
        [Call("exec", f"{image} await tools.fail({{message: 'out of ink'}})"), Call("wait", {})],
        ["All done, after a few turns."],
    ]
    async with Runtime([*TOOLS, held.tool]) as runtime:
        agent = Agent(model(kind), runtime, instructions="Be brief.")
        async with agent.stream("Go.") as events:
            heard = []
            async for event in events:
                heard.append(event)
                if event.call and event.call.name == "wait":
                    held.release.set()
        *events, end = heard
        calls = [item["call_id"] for item in await agent.history() if "name" in item]
        requests = [r for r in await agent.session.log("agent").read() if r["kind"] == "requested"]

    pieces = [event.text for event in events if event.kind == "text"]
    assert "".join(pieces) == "Let me see." + end.turn.text and len(pieces) == 2 + stream
    assert end.turn.usage.input_tokens > 1000 and end.turn.usage.output_tokens == 5
    first, _, waited, drawn, failed = server.requests
    assert all(r["tools"] == first["tools"] and "Be brief." in str(r) for r in server.requests)
    assert "released" in sent(waited, 1) and PNG in sent(drawn, 1) and PNG in sent(failed, 2)
    assert "out of ink" in sent(failed) and "cell_id is missing" in sent(failed)
    assert len(re.findall('"type": "(thinking|reasoning)"', sent(failed))) == 2 * (kind in NATIVE)
    lineage = [(None, None), (calls[0], 1), (calls[1], 2), (calls[2], 3), (calls[4], 4)]
    assert [(request["answers"], request["parent"]) for request in requests] == lineage


@pytest.mark.parametrize("kind", KINDS)
async def test_rebuild_discovery_and_a_compaction(server, model, kind):
    work = Work()
    server.steps += [[THINK, SEARCH], [THINK, "Found."], ["In short."], [THINK, WORK], ["Done."]]
    async with Runtime([work.optional_work]) as runtime:
        agent = Agent(model(kind), runtime, mode="direct")
        await agent.run("Look.")
        await agent.compact()
        await agent.run("Work.")

    first, *later = server.requests
    assert listed(first) == ["tool_search"] and work.runs == ["optional_work"]
    assert all(listed(request) == ["tool_search", "optional_work"] for request in later)
    assert "In short." in sent(later[-1]) and "Found." not in sent(later[-1])
    assert ('"type": "compaction"' in sent(later[-1])) == (kind in NATIVE)


@pytest.mark.parametrize("kind", NATIVE)
async def test_native_discovery_and_a_compaction(server, model, kind):
    work = Work()
    server.steps += [[THINK, Found("optional_work"), WORK, Call("other_job", {})]]
    server.steps += [[Call("tool_search", {"query": "another"})], ["Ok."], ["In short."]]
    server.steps += [[WORK, Call("other_job", {})], ["Done."]]
    async with Runtime([work.optional_work, work.other_job]) as runtime:
        agent = Agent(model(kind), runtime, mode="direct", discovery="native")
        await agent.run("Work.")
        await agent.compact()
        await agent.run("Again.")
        assert loads(await agent.history()) == [["optional_work", "other_job"]]

    first, worked, searched, _, compacted, _ = server.requests
    assert all(request["tools"] == first["tools"] for request in server.requests)
    assert [t["name"] for t in first["tools"] if t.get("defer_loading")] == [
        "optional_work",
        "other_job",
    ]
    assert "worked" in sent(worked) and "other_job is not loaded" in sent(worked)
    load = "additional_tools" if kind is ResponsesModel else "tool_reference"
    assert load in sent(searched, 1) and "other_job" in sent(searched, 1)
    assert load in sent(compacted) and "optional_work" in sent(compacted)
    assert work.runs == ["optional_work", "optional_work", "other_job"]


@pytest.mark.parametrize("kind", NATIVE)
async def test_a_history_goes_on_when_a_found_tool_is_gone(server, model, kind, sqlite_url):
    work = Work()
    server.steps += [[THINK, Found("optional_work"), "Found."], [WORK], ["Gone."]]
    for tools in [work.optional_work, work.other_job], [work.other_job]:
        async with Runtime(tools, storage=sqlite_url) as runtime:
            options = {"mode": "direct", "discovery": "native", "session_id": "chat"}
            await Agent(model(kind), runtime, **options).run("Go.")
    assert "no tool named 'optional_work'" in sent(server.requests[-1], 1)


@pytest.mark.parametrize("kind", NATIVE)
async def test_a_summary_stands_in_where_the_endpoint_is_missing(server, model, kind):
    server.steps += [[THINK, Call("exec", "1")], [THINK, Call("exec", "'x'.repeat(30000)")]]
    server.steps += [404, ["In short."], ["Done."]]
    async with Runtime() as runtime:
        await Agent(model(kind), runtime, compact_tokens=5000).run("Go.")
    assert "In short." in sent(server.requests[-1]) and "xxx" in sent(server.requests[-1], 1)


@pytest.mark.parametrize("kind", KINDS)
async def test_failures_are_retried_or_leave_a_history_that_goes_on(server, model, kind, stream):
    work, call = Work(), Call("note", {"text": "a"})
    server.steps += [429, 500, [call], ["Half", call, BREAK] if stream else 400, [call, CUT]]
    server.steps += [["Cut", CUT]]
    async with Runtime([work.note]) as runtime:
        agent = Agent(model(kind), runtime, mode="direct")
        with pytest.raises(ModelError, match="stream ended" if stream else "scripted failure"):
            await agent.run("Go.")
        turn = await agent.resume()
        noted, cut = outputs(await agent.history())
    assert (turn.status, turn.text, work.runs, noted) == ("cut_off", "Cut", ["a"], "noted")
    assert "cut off" in cut and "Half" not in sent(server.requests[-1])


async def test_a_conversation_moves_between_vendors(server, model):
    async with Runtime() as runtime:
        for kind in [*KINDS, *KINDS]:
            server.steps += [[THINK, Call("exec", "6 * 7")], ["Done."]]
            await Agent(model(kind), runtime, session_id="chat").run("Go.")
        assert sent(server.requests[-1]).count("\\n42") == 6

        server.steps += [["Sealed."]]
        await Agent(model(ResponsesModel), runtime, session_id="chat").compact()
        with pytest.raises(ModelError, match="only ResponsesModel can read it"):
            await Agent(model(ChatModel), runtime, session_id="chat").run("Go.")


@pytest.mark.parametrize(
    ("kind", "name", "default"),
    [
        (ResponsesModel, "gpt-6-sol", "native"),
        (ResponsesModel, "gpt-5.4-nano", "rebuild"),
        (ResponsesModel, "gpt-5-mini", "rebuild"),
        (AnthropicModel, "claude-haiku-4-5", "native"),
        (AnthropicModel, "claude-sonnet-4-20250514", "rebuild"),
        (ChatModel, "gpt-6-sol", "rebuild"),
    ],
)
def test_the_model_chooses_the_discovery(kind, name, default):
    assert kind(name, client=object()).discoveries[0] == default
