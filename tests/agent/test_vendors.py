"""Each model class, on its official SDK, against the loopback model."""

import json
import re
import sys

import anthropic
import openai
import pytest
from agent_tools import Work, loads, outputs
from loopback_models import (
    BREAK,
    CUT,
    FALLBACK,
    THINK,
    Call,
    Found,
    LoopbackModel,
    Raw,
    Stop,
    stream_of,
)
from pictures import data_url, picture, sizes_in
from support import TOOLS, Held

from codemode import Runtime, Tool
from codemode.agent import Agent, AnthropicModel, ChatModel, ModelError, ResponsesModel, model_tool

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
        yield lambda kind, name="m", **options: kind(
            name, client=claude if kind is AnthropicModel else gpt, stream=stream, **options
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


async def test_a_call_names_the_namespace_that_its_tool_has_in_this_request(server, model):
    def namespaces():
        return [i.get("namespace") for i in server.requests[-1]["input"] if "arguments" in i]

    call = {"type": "function_call", "call_id": "c", "name": "optional_work", "arguments": "{}"}
    end = {"status": "completed", "output": [call | {"namespace": "optional_work"}]}
    whole = Raw("application/json", json.dumps(end))
    streamed = stream_of([{"type": "response.completed", "response": end}])
    server.steps += [
        [SEARCH],
        [WORK],
        ["Ok."],
        lambda body: streamed if "stream" in body else whole,
    ]
    server.steps += [["Ok."], ["Ok."]]
    async with Runtime([Work().optional_work]) as runtime:
        options = {"mode": "direct", "session_id": "chat"}
        await Agent(model(ChatModel), runtime, **options).run("Go.")
        await Agent(model(ResponsesModel), runtime, discovery="native", **options).run("Go.")
        assert namespaces() == [None, "optional_work", "optional_work"]
        await Agent(model(ResponsesModel), runtime, discovery="rebuild", **options).run("Go.")
        assert namespaces() == [None, None, None]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_call_to_a_name_that_no_tool_could_have_does_not_spoil_the_history(
    server, model, kind
):
    server.steps += [[Call("tools.add", {}), Call("", {})], ["Sorry."]]
    async with Runtime() as runtime:
        await Agent(model(kind), runtime).run("Go.")
    assert "no tool named 'tools.add'" in sent(server.requests[-1])


@pytest.mark.parametrize("kind", KINDS)
async def test_a_conversation_goes_on_after_empty_responses(server, model, kind):
    server.steps += [[], [" \n"], [THINK], ["Hi."]]
    async with Runtime() as runtime:
        agent = Agent(model(kind), runtime)
        assert [(await agent.run("Go.")).text for _ in range(4)] == ["", " \n", "", "Hi."]


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_that_is_not_the_apis_is_named(server, model, kind):
    server.steps += [Raw("text/html", "<html>Sign in</html>"), Raw("application/json", "<html>")]
    server.steps += [Raw("application/json", '{"error": {"message": "No credit."}}'), 404]
    async with Runtime() as runtime:
        agent = Agent(model(kind), runtime)
        for told in "base URL", "base URL", "No credit|base URL|stream ended", r"At 127.*/v1/\w+":
            with pytest.raises(ModelError, match=told):
                await agent.run("Go.")


async def test_openai_is_not_given_the_task_again_at_each_compaction(server, model):
    server.steps += [[Call("exec", "'x'.repeat(9000)")]]
    server.steps += [[Call("exec", "'x'.repeat(9000)")], ["In short."], ["Done."]]
    async with Runtime() as runtime:
        await Agent(model(ResponsesModel), runtime, compact_tokens=4000).run("The long task.")
    assert "In short." in sent(server.requests[-1])
    assert sent(server.requests[-1]).count("The long task.") == 1


@pytest.mark.parametrize("then", ["a compaction", "a new message"])
async def test_a_search_that_anthropic_paused_in_is_sent_whole_or_not_at_all(server, model, then):
    search = {"type": "server_tool_use", "id": "s", "name": "tool_search_tool_bm25", "input": {}}
    found = {"type": "tool_search_tool_search_result", "tool_references": []}
    result = {"type": "tool_search_tool_result", "tool_use_id": "s", "content": found}
    server.steps += [["Hi."], [THINK, search]]
    async with Runtime([Work().optional_work]) as runtime:
        options = {"mode": "direct", "discovery": "native", "max_steps": 1}
        agent = Agent(model(AnthropicModel), runtime, **options)
        await agent.run("Hello.")
        assert (await agent.run("Go.")).status == "step_limit"
        if then == "a compaction":
            server.steps += [[result, SEARCH], ["In short."], ["Done."]]
            await agent.resume()
            await agent.compact()
            await agent.resume()
            *_, compacted, _ = await agent.session.log("agent").read()
            assert compacted["usage"]["input_tokens"] > 0
        else:
            server.steps += [["Done."]]
            await agent.run("Never mind.")
    assert sent(server.requests[-1]).count('"s"') == (2 if then == "a compaction" else 0)


def pieces_of(*calls):
    return [{"tool_calls": [{"function": function} | call]} for function, call in calls]


A, B = ({"name": "note", "arguments": json.dumps({"text": text})} for text in "ab")
BARE = {"name": "note", "arguments": ""}


@pytest.mark.parametrize("stream", [True])
@pytest.mark.parametrize(
    "deltas",
    [
        pieces_of((A, {}), (B, {})),
        pieces_of((A, {"index": 0, "id": "functions.note:0"}), (B, {"index": 0, "id": "n:1"})),
        pieces_of((A | {"arguments": {"text": "a"}}, {"index": 0}), (B, {"index": 0})),
        pieces_of((BARE, {}), ({"arguments": A["arguments"]}, {}), (BARE, {}), (B, {})),
        [{"content": [{"type": "text", "text": "Hm."}]}, *pieces_of((A, {}), (B, {}))],
    ],
    ids=["no ids or index", "one index", "an object", "in pieces", "text in parts"],
)
async def test_the_streams_of_local_servers_are_read(server, model, deltas):
    choices = [[], *([{"delta": delta}] for delta in deltas), [{"finish_reason": "stop"}]]
    server.steps += [stream_of([{"choices": each} for each in choices]), ["Ok."], ["Ok."]]
    work = Work()
    async with Runtime([work.note]) as runtime:
        for kind in ChatModel, AnthropicModel:
            await Agent(model(kind), runtime, mode="direct", session_id="chat").run("Go.")
    assert work.runs == ["a", "b"]


@pytest.mark.parametrize("stream", [False])
async def test_reasoning_goes_back_only_to_the_chat_model_that_gave_it(server, model):
    message = {"reasoning_content": "Hm.", "tool_calls": [{"function": A, "index": 0}] * 2}
    server.steps += [Raw("application/json", json.dumps({"choices": [{"message": message}]}))]
    server.steps += [["Ok."]] * 4
    other = model(ChatModel)
    other.name = "other"
    async with Runtime([Work().note]) as runtime:
        for each in other, *map(model, KINDS):
            await Agent(each, runtime, mode="direct", session_id="chat").run("Go.")
    _, same, *others = server.requests
    assert same["messages"][1]["reasoning_content"] == "Hm." and "Hm." not in str(others)
    assert len(same["messages"][1]["tool_calls"]) == 2


@pytest.mark.parametrize("stream", [False])
async def test_a_chat_models_refusal_is_no_answer_to_a_cell(server, model):
    choice = {"message": {"refusal": "I cannot."}, "finish_reason": "stop"}
    server.steps += [Raw("application/json", json.dumps({"choices": [choice]}))]
    async with Runtime([model_tool(model(ChatModel))]) as runtime:
        result = await runtime.run("await tools.ask_model({prompt: 'Translate.'})")
    assert "refused" in result.error.message


def test_a_blocking_client_is_refused_at_once():
    with openai.OpenAI(api_key="unused") as client, pytest.raises(TypeError, match="AsyncOpenAI"):
        ChatModel("m", client=client)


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


@pytest.mark.parametrize("reason", ["refusal", "schema_enforcement_failed", "server_timeout"])
async def test_a_response_that_anthropic_gave_up_on_runs_nothing(server, model, reason):
    work, call = Work(), Call("note", {"text": "a"})
    server.steps += [[THINK, call, "And", call, Stop(reason)], ["Ok."]]
    async with Runtime([work.note]) as runtime:
        agent = Agent(model(AnthropicModel), runtime, mode="direct")
        turn = await agent.run("Go.")
        assert (await agent.run("Again.")).text == "Ok."
    assert (turn.status, turn.text, work.runs) == ("cut_off", "And", [])


@pytest.mark.parametrize(
    ("kind", "reason", "is_whole"),
    [
        (ChatModel, "model_length", False),
        (ChatModel, "eos_token", True),
        (ChatModel, "STOP", True),
        (AnthropicModel, "a_new_reason", False),
    ],
)
async def test_an_answer_is_whole_only_if_its_reason_says_so(server, model, kind, reason, is_whole):
    server.steps += [[Call("note", {"text": "a"}), Stop(reason)], ["The total is 1", Stop(reason)]]
    async with Runtime([(work := Work()).note]) as runtime:
        turn = await Agent(model(kind), runtime, mode="direct").run("Go.")
    assert (turn.status, work.runs) == (("completed", ["a"]) if is_whole else ("cut_off", []))


@pytest.mark.parametrize("stream", [False])
async def test_an_answer_that_the_server_gave_up_is_asked_for_again(server, model):
    unfinished = Raw("application/json", json.dumps({"status": "in_progress", "output": []}))
    async with Runtime() as runtime:
        for kind, step in (ChatModel, ["It is 1", Stop("abort")]), (ResponsesModel, unfinished):
            server.steps += [step, ["It is 12."]]
            with pytest.raises(ModelError, match=r"abort|in_progress"):
                await (agent := Agent(model(kind), runtime)).run("Sum?")
            assert (await agent.resume()).text == "It is 12."


async def test_only_the_calls_after_a_fallback_run(server, model):
    search = {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}
    first, second = (Call("note", {"text": text}) for text in "ab")
    server.steps += [[THINK, "Sure.", first, search, FALLBACK, THINK, second], ["Ok."]]
    work = Work()
    async with Runtime([work.note]) as runtime:
        await Agent(model(AnthropicModel), runtime, mode="direct").run("Go.")
    text, fallback, *rest = server.requests[1]["messages"][1]["content"]
    assert (work.runs, text["text"], fallback) == (["b"], "Sure.", FALLBACK)
    assert [block["type"] for block in rest] == ["thinking", "tool_use"]


def camera(*images):
    return Tool("shoot", "", {"type": "object"}, lambda args, ctx: list(map(data_url, images)))


def shoot(count=1, start=0):
    return Call(
        "exec", f"(await tools.shoot({{}})).splice({start}, {count}).forEach(u => image(u))"
    )


def thoughts(request):
    return sent(request).count('"type": "thinking"')


@pytest.mark.parametrize("stream", [False])
@pytest.mark.parametrize("has_pillow", [True, False])
async def test_images_follow_anthropics_limits_as_they_add_up(
    server, model, has_pillow, monkeypatch
):
    tool = camera(picture(90, 9000), picture(3000, 30), *[picture(2, 2)] * 100)
    if not has_pillow:
        monkeypatch.setitem(sys.modules, "PIL", None)
    server.steps += [[THINK, shoot(2)], [THINK, shoot(1, 2)], [THINK, shoot(18, 2)]]
    server.steps += [[THINK, shoot(90, 2)], ["Done."]]
    async with Runtime([tool]) as runtime:
        await Agent(model(AnthropicModel), runtime, compact_tokens=None).run("Look.")

    _, _, few, many, most = server.requests
    tall, wide = ([(20, 2000)], [(2000, 20)]) if has_pillow else ([], [])
    assert sizes_in(few) == [*tall, (3000, 30), (2, 2)]
    assert ("scaled from 90x9000 to 20x2000" if has_pillow else "needs Pillow") in sent(few)
    assert sizes_in(many) == [*tall, *wide, *[(2, 2)] * 19]
    assert sizes_in(most) == [(2, 2)] * 100
    assert (thoughts(few), thoughts(many)) == (2, 1)  # Those after a changed image are dropped.


async def test_an_image_that_anthropic_cannot_read_is_sent_once(server, model):
    server.steps += [[THINK, shoot(2)], [THINK, Call("exec", "1")], ["Done."]]
    async with Runtime([camera(picture(2, 2)[:20], picture(2, 2))]) as runtime:
        await Agent(model(AnthropicModel), runtime).run("Look.")
    assert server.refusals.pop() == "Could not process image"
    last = server.requests[-1]
    assert "could not read it" in sent(last) and (sizes_in(last), thoughts(last)) == ([(2, 2)], 2)


async def test_a_history_with_a_tall_image_moves_to_anthropic_and_is_compacted(server, model):
    server.steps += [[shoot()], ["Seen."], ["In short."]]
    async with Runtime([camera(picture(90, 9000))]) as runtime:
        await Agent(model(ResponsesModel), runtime, session_id="chat").run("Look.")
        await Agent(model(AnthropicModel), runtime, session_id="chat").compact()
    assert sizes_in(server.requests[-1]) == [(20, 2000)]


async def test_anthropic_compacts_whatever_the_settings(server, model):
    settings = {"max_tokens": 64_000, "stop_sequences": ["END"], "tool_choice": {"type": "any"}}
    settings["output_config"] = {"effort": "low", "format": {"type": "json_schema", "schema": {}}}
    server.steps += [["Hi."], ["In short."], ["Ok."]]
    async with Runtime() as runtime:
        agent = Agent(model(AnthropicModel, settings=settings), runtime)
        await agent.run("Go.")
        await agent.compact()
        await agent.run("More.")
    _, compaction, after = server.requests
    assert compaction["output_config"] == {"effort": "low"}
    summary = {"type": "compaction", "content": "In short.", "signature": "signed"}
    assert after["messages"][0]["content"] == [summary] and after["stop_sequences"] == ["END"]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_union_is_offered_and_still_enforced(server, model, kind):
    branches = [{"properties": {n: {"type": "string"}}, "required": [n]} for n in ("id", "$top")]
    find = Tool("find", "", {"anyOf": branches}, lambda args, ctx: "found it")
    server.steps += [[Call("find", {}), Call("find", {"$top": "a"})], ["Ok."]]
    async with Runtime([find]) as runtime:
        agent = Agent(model(kind), runtime, mode="direct")
        await agent.run("Go.")
        wrong, right = outputs(await agent.history())
    assert wrong.startswith("Error") and right == "found it"


async def test_what_a_chat_server_added_goes_back_to_it_alone(server, model, sqlite_url):
    server.steps += [[Call("exec", "1"), Call("exec", "2")], ["Ok."], *[["Ok."]] * 4]
    gemini = model(ChatModel, "gemini-3-pro")
    for each in gemini, gemini, *map(model, KINDS):
        async with Runtime(storage=sqlite_url) as runtime:
            await Agent(each, runtime, session_id="chat").run("Go.")
    _, _, restarted, *others = server.requests
    for message in restarted["messages"][1], restarted["messages"][4]:
        assert message["reasoning"] == message["reasoning_details"][0]["text"] == "Let me think."
    assert not re.search("signed|think", "".join(map(sent, others)))


@pytest.mark.parametrize("stream", [False])
@pytest.mark.parametrize("count", [128, 200])
async def test_chat_tools_past_the_limit_are_found_by_search(server, model, count):
    names = [f"job_{number:03}" for number in range(count)]
    tools = [Tool(name, "", {"type": "object"}, lambda args, ctx: "done") for name in names]
    wanted = names[128:168]
    searches = [Call("tool_search", {"query": name, "limit": 1}) for name in wanted]
    server.steps += [*([searches] if wanted else []), [Call(names[:168][-1], {})], ["Ok."]]
    async with Runtime(tools) as runtime:
        agent = Agent(model(ChatModel), runtime, mode="direct")
        await agent.run("Go.")
        assert outputs(await agent.history())[-1] == "done"
    expected = [*names[:95], "tool_search", *wanted[-32:]] if wanted else names
    assert listed(server.requests[-1]) == expected


async def test_responses_can_offer_only_functions(server, model):
    server.steps += [[Call("exec", "1 + 1")], ["Two."], [Call("exec", "6 * 7")], ["Ok."]]
    async with Runtime() as runtime:
        await Agent(model(ResponsesModel), runtime, session_id="chat").run("Go.")
        server.has_custom_tools = False
        await Agent(model(ResponsesModel, freeform=False), runtime, session_id="chat").run("Go.")
    *_, answer = items = server.requests[-1]["input"]
    assert json.loads(items[1]["arguments"]) == {"code": "1 + 1"}
    assert answer["output"].endswith("\n42")


async def test_openai_compacts_with_the_settings_that_its_endpoint_has(server, model):
    settings = {"extra_headers": {"X-Tenant": "a"}, "service_tier": "flex", "temperature": 0}
    server.steps += [["Hi."], ["In short."]]
    async with Runtime() as runtime:
        agent = Agent(model(ResponsesModel, settings=settings), runtime)
        await agent.run("Go.")
        await agent.compact()
        assert (await agent.history())[-1]["type"] == "compaction"
    assert (server.headers[-1]["X-Tenant"], server.requests[-1]["service_tier"]) == ("a", "flex")
