import base64
import itertools
import json
from datetime import date

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import TOOLS, Held

from codemode import Limits, Runtime, Tool, ToolCall, sync
from codemode.formats import correlating_call_id

pytestmark = pytest.mark.anyio

FORMATS = ["openai-responses", "openai-chat", "anthropic"]
PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n....").decode()
SHOUT = Tool.freeform("shout", "Say it louder.", lambda text, ctx: text.upper())


def model_call(format, name, arguments, id="call_1"):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {
        "openai-responses": {
            "type": "function_call",
            "call_id": id,
            "name": name,
            "arguments": text,
        },
        "openai-chat": {
            "type": "function",
            "id": id,
            "function": {"name": name, "arguments": text},
        },
        "anthropic": {"type": "tool_use", "id": id, "name": name, "input": arguments},
    }[format]


def answered_ids(format, items):
    if format == "anthropic":
        return [block["tool_use_id"] for item in items for block in item["content"]]
    return [item.get("call_id") or item["tool_call_id"] for item in items]


async def respond(format, *calls, tools=TOOLS):
    async with Runtime(tools) as runtime, runtime.session() as session:
        return await session.respond(format, list(calls))


def test_specs_offer_exec_first_and_are_the_same_in_any_order():
    def specs(tools, direct, format, **options):
        return Runtime(tools).session().specs(format, direct=direct, **options)

    tools = [*TOOLS, SHOUT]
    for format in FORMATS:
        forward = specs(tools, ["add", "shout"], format)
        assert json.dumps(forward) == json.dumps(specs(tools[::-1], ["shout", "add"], format))
    kinds = [(s["name"], s["type"]) for s in specs(tools, ["shout", "add"], "openai-responses")]
    assert kinds == [
        ("exec", "custom"),
        ("wait", "function"),
        ("add", "function"),
        ("shout", "custom"),
    ]
    as_function = specs(tools, [], "openai-responses", freeform=False)[0]
    assert (as_function["parameters"]["required"], as_function["strict"]) == (["code"], False)
    assert specs(tools, [], "anthropic")[0]["input_schema"]["required"] == ["code"]
    assert len(Runtime(limits=Limits(yield_seconds=None)).session().specs("anthropic")) == 1


def test_a_programmers_mistake_raises():
    session = Runtime(TOOLS).session(allow=["add"])
    with pytest.raises(ValueError, match="openai-responses"):
        session.specs("openai")
    with pytest.raises(ValueError, match="no tool named 'echo'"):
        session.specs("anthropic", direct=["echo"])
    with pytest.raises(ValueError, match="reserved"):
        Runtime(TOOLS, exec_name="add")


async def test_exec_and_wait_can_be_renamed():
    async with Runtime(exec_name="js", wait_name="poll") as runtime, runtime.session() as session:
        js, poll = session.specs("anthropic")
        assert (js["name"], poll["name"]) == ("js", "poll") and "`poll`" in js["description"]
        theirs = model_call("anthropic", "wait", {}, "theirs")
        ours = model_call("anthropic", "js", {"code": "yield_control(); 7"})
        reply = await session.respond("anthropic", [theirs, ours])
        assert reply.unhandled == [theirs]
        follow_up = model_call("anthropic", "poll", {"cell_id": reply.results[0].cell_id})
        assert (await session.respond("anthropic", [follow_up])).results[0].value == 7


async def test_each_call_gets_one_answer_of_its_own_type_in_order():
    caller = {"type": "program", "caller_id": "p"}
    custom = {
        "type": "custom_tool_call",
        "call_id": "a",
        "name": "exec",
        "input": "notify('hi'); 1",
    }
    foreign = [
        model_call("openai-responses", "weather", {}, "x"),
        model_call("openai-responses", "add", {}, "y") | {"namespace": "crm"},
        {"type": "computer_call", "call_id": "z"},
    ]
    reply = await respond(
        "openai-responses",
        *(
            {"type": "reasoning"},
            {"type": "web_search_call"},
            {"type": "new"},
            None,
            custom,
            custom,
        ),
        *foreign,
        model_call("openai-responses", "fail", {"message": "no"}, "b") | {"caller": caller},
        model_call("openai-responses", "shout", {"input": "hey"}, "c"),
        tools=[*TOOLS, SHOUT],
    )
    assert reply.unhandled == foreign
    first, *rest = reply.items
    assert (first["type"], first["call_id"]) == ("custom_tool_call_output", "a")
    assert first["output"].endswith("Output:\n1\nNotification: hi")
    assert rest == [
        {"type": "function_call_output", "call_id": "b", "output": "Error: no", "caller": caller},
        {"type": "function_call_output", "call_id": "c", "output": "HEY"},
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("exec", {"source": "1"}, "code is missing"),
        ("exec", {"code": 7}, "code is missing"),
        ("wait", {"cell_id": 7}, "Unknown cell ID '7'"),
        ("wait", {}, "cell_id is missing"),
        ("wait", {"cell_id": "c", "yield_time_ms": "soon"}, "yield_time_ms must be"),
        ("wait", {"cell_id": "c", "terminate": "maybe"}, "terminate must be"),
        ("add", [1, 2], "a: number"),
        ("panic", {}, "aborted"),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_bad_call_gets_an_answer_that_can_be_acted_on(format, name, arguments, told):
    reply = await respond(format, model_call(format, name, arguments))
    assert answered_ids(format, reply.items) == ["call_1"]
    assert told in json.dumps(reply.items)
    assert not reply.results[0].success
    assert correlating_call_id(reply.items) == "call_1"


async def test_a_call_that_is_malformed_or_cut_off_is_not_run():
    cut = {"type": "custom_tool_call", "call_id": "b", "name": "exec", "status": "incomplete"}
    reply = await respond(
        "openai-responses",
        model_call("openai-responses", "exec", '{"code": "text(1)'),
        cut | {"input": "tools.echo({value: 1})"},
    )
    assert "not valid JSON" in reply.items[0]["output"]
    assert "cut off" in reply.items[1]["output"] and reply.results[1].calls == []


@pytest.mark.parametrize(
    ("format", "ending"),
    [
        ("openai-responses", "incomplete"),
        ("openai-responses", "failed"),
        ("openai-chat", "length"),
        ("openai-chat", "content_filter"),
        ("anthropic", "max_tokens"),
        ("anthropic", "model_context_window_exceeded"),
    ],
)
async def test_the_last_call_of_a_response_that_was_cut_short_is_not_run(format, ending):
    calls = [model_call(format, "exec", {"code": "7"}, id) for id in "ab"]
    response = {
        "openai-responses": {"output": calls, "status": ending},
        "openai-chat": {"choices": [{"message": {"tool_calls": calls}, "finish_reason": ending}]},
        "anthropic": {"role": "assistant", "content": calls, "stop_reason": ending},
    }[format]
    async with Runtime() as runtime, runtime.session() as session:
        whole, cut = (await session.respond(format, response)).results
    assert whole.value == 7 and "cut off" in cut.error.message


async def test_a_member_of_an_anthropic_toolset_is_not_ours():
    theirs = model_call("anthropic", "wait", {"duration": 1}) | {"toolset_name": "computer"}
    reply = await respond("anthropic", theirs)
    assert (reply.items, reply.unhandled) == ([], [theirs])


async def test_media_takes_the_form_that_each_vendor_accepts():
    code = f"""image("data:application/octet-stream;base64,{PNG}", "low");
               image("data:image/tiff;base64,AAAA"); audio("data:audio/mp3;base64,AAAA"); throw 1"""
    url = f"data:image/png;base64,{PNG}"
    replies = [await respond(f, model_call(f, "exec", {"code": code})) for f in FORMATS]
    ([responses], [tool, user], [message]) = [reply.items for reply in replies]

    assert responses["output"][1] == {"type": "input_image", "image_url": url, "detail": "low"}
    assert "cannot read image/tiff; use image/png" in responses["output"][2]["text"]
    assert responses["output"][3]["audio_url"] == "data:audio/mpeg;base64,AAAA"

    assert "[image 1: attached below]" in tool["content"] and user["role"] == "user"
    assert user["content"][1]["image_url"]["url"] == url
    assert user["content"][3]["input_audio"] == {"data": "AAAA", "format": "mp3"}

    result, _, picture = message["content"]
    assert result["is_error"] and {block["type"] for block in result["content"]} == {"text"}
    assert "it takes no audio" in json.dumps(result)
    assert picture["source"] == {"type": "base64", "media_type": "image/png", "data": PNG}


async def test_a_direct_result_is_bounded_and_its_images_are_images():
    block = {"type": "image", "data": PNG, "mimeType": "image/png"}
    values = [list(range(100_000)), "", [{"type": "text", "text": "See:"}, block]]
    calls = [model_call("anthropic", "echo", {"value": v}, f"c{n}") for n, v in enumerate(values)]
    large, empty, mixed = [
        r["content"] for r in (await respond("anthropic", *calls)).items[0]["content"]
    ]
    assert len(large[0]["text"]) <= 40_000 and "more items truncated" in large[0]["text"]
    assert empty == [{"type": "text", "text": "(no output)"}]
    assert [part["type"] for part in mixed] == ["text", "image"]


async def test_a_direct_result_that_json_refuses_is_still_answered():
    huge = Tool("huge", "", {"type": "object"}, lambda args, ctx: [10**5000])
    calls = [model_call("openai-responses", name, {}, name) for name in ("huge", "mine")]
    mine = ToolCall(id="mine", name="mine", input={}, output=[date(2026, 1, 2)], status="ok")
    async with Runtime([huge]) as runtime, runtime.session() as session:
        reply = await session.respond("openai-responses", calls, results={"mine": mine})
    assert [item["output"] for item in reply.items] == [f"[1{'0' * 5000}]", '["2026-01-02"]']


@pytest.mark.parametrize(("second", "overlap"), [("parallel", True), ("cell", False)])
async def test_direct_calls_overlap_only_if_all_are_parallel(second, overlap):
    a, b, c = (
        Held("a", concurrency="parallel"),
        Held("b", concurrency="parallel"),
        Held("c", concurrency=second),
    )
    calls = [model_call("anthropic", name, {}, name) for name in "abc"]
    async with Runtime([a.tool, b.tool, c.tool]) as runtime, anyio.create_task_group() as group:
        group.start_soon(runtime.session().respond, "anthropic", calls)
        await a.entered.wait()
        await anyio.wait_all_tasks_blocked()
        assert (b.runs, c.runs) == (overlap, overlap)
        for held in a, b, c:
            held.release.set()
    assert (a.runs, b.runs, c.runs) == (1, 1, 1)


@pytest.fixture(scope="module")
def blocking_session():
    with sync.Runtime(TOOLS[:3]) as runtime:
        yield runtime.session()


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["code", "cell_id", "max_tokens", "value", "type"]), inner
        )
    ),
    max_leaves=6,
)


@given(
    st.sampled_from(FORMATS),
    st.lists(st.tuples(st.sampled_from(["exec", "wait", "echo"]), ANYTHING), max_size=4),
    ANYTHING,
)
def test_whatever_the_arguments_every_call_is_answered(blocking_session, format, calls, junk):
    output = [model_call(format, *call, f"c{n}") for n, call in enumerate(calls)]
    reply = blocking_session.respond(format, [junk, *output])
    assert answered_ids(format, reply.items) == [f"c{n}" for n in range(len(calls))]
    json.dumps(reply.items, ensure_ascii=False, allow_nan=False).encode()


@pytest.mark.parametrize(
    ("last", "link"),
    [
        *(
            ({"type": f"{kind}_call_output", "call_id": "c", "id": "other"}, "c")
            for kind in (
                "function",
                "custom_tool",
                "computer",
                "shell",
                "apply_patch",
                "local_shell",
            )
        ),
        ({"type": "local_shell_call_output", "id": "c"}, "c"),
        ({"type": "mcp_approval_response", "approval_request_id": "c"}, "c"),
        ({"type": "tool_search_output", "call_id": "c", "execution": "client"}, "c"),
        ({"type": "tool_search_output", "call_id": "c", "execution": "server"}, None),
        ({"type": "program_output", "call_id": "c"}, None),
        ({"type": "function_call_output", "id": "other"}, None),
        ({"type": "custom_tool_call", "call_id": "c"}, None),
        ({"role": "tool", "tool_call_id": "c"}, "c"),
        (
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": n} for n in "bc"]},
            "c",
        ),
        ({"role": "user", "content": "Thanks"}, None),
    ],
)
def test_a_request_is_linked_to_the_call_that_its_last_item_answers(last, link):
    assert (
        correlating_call_id([{"type": "function_call_output", "call_id": "earlier"}, last]) == link
    )


@pytest.mark.parametrize("items", [[], "A question", None])
def test_a_first_request_answers_no_call(items):
    assert correlating_call_id(items) is None


@pytest.mark.parametrize(("sent", "named"), list(itertools.permutations(FORMATS, 2)))
async def test_calls_in_another_format_do_not_pass_for_none(sent, named):
    async with Runtime() as runtime, runtime.session() as session:
        with pytest.raises(ValueError, match=f"in the format '{sent}'"):
            await session.respond(named, [model_call(sent, "exec", {"code": "1"})])


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('{"code": "6 * 7"}', 42),
        ('{"code": 404}', {"code": 404}),
        ('{"code": "NO", "name": "Norway"}', {"code": "NO", "name": "Norway"}),
    ],
)
async def test_bare_text_that_is_wrapped_as_json_still_runs(text, value):
    call = {"type": "custom_tool_call", "call_id": "a", "name": "exec", "input": text}
    async with Runtime() as runtime, runtime.session() as session:
        assert (await session.respond("openai-responses", [call])).results[0].value == value
