"""What a server offers beside plain tools: in cells, and through the gateway."""

import json

import anyio
import pytest
import warm
from gateways import (
    ask,
    cell_id,
    config,
    connect,
    either_protocol,
    handle,
    http_gateway,
    stdio,
    typescript_client,
)
from mcp import Client, MCPError, types
from mcp_servers import installed, rough, scripted

from codemode import Limits, Runtime, Tool
from codemode._core.formats.neutral import content_of
from codemode.mcp import MCPProvider

pytestmark = pytest.mark.anyio

PNG = "iVBORw0KGgo="
IMAGE = {"type": "image", "mimeType": "image/png", "data": PNG}
ASKING_SERVER = """
from mcp import types
from mcp.server import MCPServer
from mcp.server.mcpserver import Context

server = MCPServer("asking")
FORM = {"type": "object", "properties": {"name": {"type": "string"}}}

@server.tool()
async def greet(ctx: Context) -> str | types.InputRequiredResult:
    if not ctx.input_responses:
        params = types.ElicitRequestFormParams(message="Who?", requested_schema=FORM)
        return types.InputRequiredResult(input_requests={"q": types.ElicitRequest(params=params)})
    return "Hello, " + ctx.input_responses["q"].content["name"]

server.run()
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


def text(words):
    return {"type": "text", "text": words}


def library(folder, name, instructions="Search first.\n*/ Then read."):
    """A server with a resource and two prompts."""
    folder.mkdir(exist_ok=True)
    offers = {"tools": {}, "resources": {}, "prompts": {}}
    pictures = [IMAGE | {"mimeType": "image/jpeg"}, IMAGE | {"data": "not base64"}]
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": offers,
            "instructions": instructions,
        },
        "resources/list": {"resources": [{"uri": "doc://a", "name": "a"}, {"name": "no uri"}]},
        "resources/read": {"contents": [{"uri": "doc://a", "text": f"of {name}"}]},
        "resources/subscribe": {},
        "prompts/list": {"prompts": [{"name": "show"}, {"name": f"only_{name}"}]},
        "prompts/get": {
            "description": name,
            "messages": [{"role": "user", "content": picture} for picture in pictures],
        },
        "find": {"content": [{"type": "resource_link", "uri": "doc://a", "name": "a"}]},
    }
    script = {key: {"result": each} for key, each in results.items()}
    updated = {"method": "notifications/resources/updated", "params": {"uri": "doc://a"}}
    return scripted(folder, ["find", "die"], script | {"before resources/read": updated})


def entry(server):
    return {"command": server.command, "args": server.args, "cwd": str(server.cwd or ".")}


@pytest.mark.parametrize("fits", [True, False])
async def test_instructions_reach_the_model_once(tmp_path, fits):
    words = "Search first." + ("" if fits else " Really." * 900)
    provider = MCPProvider({"s": library(tmp_path, "s", words)})
    async with Runtime(providers=[provider], limits=Limits(max_description_tokens=2000)) as runtime:
        found = await runtime.run("tools.tool_search({query: 'find resources'})")
        assert (words in runtime.description) == fits and "s__find(" in runtime.description
        assert "Search first" not in runtime.session(allow=[]).description
    assert len(found.value["tools"]) == 3
    assert json.dumps(found.value).count(words) == (not fits)


async def test_a_cell_opens_a_resource_link(tmp_path):
    async with Runtime(providers=[MCPProvider({"s": library(tmp_path, "s")})]) as runtime:
        result = await runtime.run("""
            const [{uri}] = await tools.s__find();
            const {resources, resourceTemplates} = await tools.s__list_resources();
            [resources[0].uri, resourceTemplates, await tools.s__read_resource({uri})]""")
    assert result.value == ["doc://a", [], {"contents": [{"uri": "doc://a", "text": "of s"}]}]


async def test_blocks_beside_structured_content_stay_reachable(tmp_path):
    def call(content, structured):
        envelope = {"content": content, "structuredContent": structured}
        return f"(await tools.s__reply({json.dumps(envelope)}))"

    shot = call([text("the answer"), IMAGE], {"ms": 3})
    async with Runtime(providers=[MCPProvider({"s": rough(tmp_path)})]) as runtime:
        told = await runtime.run(shot)
        assert told.value == {"ms": 3}
        assert ".mcpContent" in told.text and "the answer" in told.text
        shown = await runtime.run(f"image({shot}.mcpContent[1])")
        assert [block.data for block in shown.content if block.type == "image"] == [PNG]
        rows = [{"n": n} for n in range(30)]
        warned = call([*(text(json.dumps(row)) for row in rows), text("Only 30 of 900.")], rows)
        told = await runtime.run(f"[{warned}, {call([text('Rounded.')], 0)}]")
        assert told.value == [rows, 0] and "Only 30 of 900." in told.text and "Rounded" in told.text
        envelope = {"content": [text("Only 2.")], "structuredContent": [1, 2]}
        direct = await runtime.session().call("s__reply", envelope)
        assert direct.output == [1, 2]
        assert [block.text for block in content_of(direct, 100)] == ["Only 2.", "[1,2]"]
        repeats = [
            call([text('{"a": [1]}')], {"a": [1]}),
            call([text("42")], {"result": 42}),
            call([text('{"a": 1}')], {"content": '{"a": 1}'}),
            call([text("x"), text("2")], {"result": ["x", 2]}),
        ]
        assert "Note" not in (await runtime.run(f"[{', '.join(repeats)}]")).text


async def test_tools_that_no_model_may_or_can_call_are_left_out(tmp_path):
    tools = [
        {"name": "both", "_meta": {"ui": {"visibility": ["model", "app"]}}},
        {"name": "app", "_meta": {"ui": {"visibility": ["app"]}}},
        {"name": "may", "execution": {"taskSupport": "optional"}},
        {"name": "task", "execution": {"taskSupport": "required"}},
    ]
    provider = MCPProvider({"s": scripted(tmp_path, tools)})
    async with Runtime(providers=[provider]) as runtime:
        assert list(runtime.session().tools()) == ["s__both", "s__may", "tool_search"]
        assert list(provider.status()["s"].left_out) == ["app", "task"]


def test_the_typescript_client_gets_the_same_through_the_gateway(tmp_path):
    server, script = installed("mcp-server-everything"), "test_everything_client.mjs"
    direct = typescript_client(server.command, script=script)
    servers = config(tmp_path, {"all": entry(server)})
    assert typescript_client(warm.CODEMODE, "serve", *servers, script=script) == direct
    assert direct["progress"] == [[1, 3], [2, 3], [3, 3]] and all(direct.values())


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("servers")
    servers = {name: entry(library(folder / name, name)) for name in ("a", "b", "hidden")}
    servers["asking"] = {"command": warm.PYTHON, "args": ["-c", ASKING_SERVER]}
    servers["denied"] = entry(library(folder / "denied", "denied")) | {"disabledTools": ["*"]}
    with http_gateway(*config(folder, servers), "--deny", "hidden__*") as address:
        yield address


@either_protocol
async def test_the_resources_and_prompts_of_several_servers(url, mode):
    async with connect(url, mode=mode) as client:
        assert mode == "auto" or client.server_capabilities.resources.list_changed
        uris = [each.uri for each in (await client.list_resources()).resources]
        assert uris == ["doc://a", "codemode://b/doc://a"]
        texts = [(await client.read_resource(uri)).contents[0].text for uri in uris]
        assert texts == ["of a", "of b"]
        names = [each.name for each in (await client.list_prompts()).prompts]
        assert names == ["show", "only_a", "b__show", "only_b"]
        prompts = [await client.get_prompt(name) for name in names]
        assert [prompt.description for prompt in prompts] == list("aabb")
        relabelled, broken = (message.content for message in prompts[0].messages)
        assert relabelled.mime_type == "image/png" and "left out" in broken.text
        with pytest.raises(MCPError, match="No server"):
            await client.get_prompt("only_hidden")
        found = await ask(client, code="tools.tool_search({query: 'a__find', limit: 1})")
        assert "// > Search first.\\n// > */ Then read." in found


async def test_an_update_names_a_resource_as_the_client_subscribed_to_it(url):
    send, updates = anyio.create_memory_object_stream(10)

    async def on_message(message):
        if isinstance(message, types.ResourceUpdatedNotification):
            await send.send(message.params.uri)

    with send, updates, anyio.fail_after(10):
        async with connect(url, mode="legacy", message_handler=on_message) as client:
            await client.list_resources()
            params = types.SubscribeRequestParams(uri="codemode://b/doc://a")
            request = types.SubscribeRequest(params=params)
            await client.session.send_request(request, types.EmptyResult)
            await client.read_resource(params.uri)
            assert await updates.receive() == params.uri
            await ask(client, code="tools.b__die()")  # The subscription outlives the server.
            assert await updates.receive() == params.uri


@either_protocol
async def test_a_servers_question_reaches_only_the_user_who_called(url, mode):
    async def greet(name):
        async def answer(context, params):
            assert params.message == "Who?"
            return types.ElicitResult(action="accept", content={"name": name})

        async with connect(url, mode=mode, elicitation_callback=answer) as client:
            code = "text('first'); [await tools.asking__greet(), await tools.asking__greet()]"
            said = await ask(client, code=code)
        assert "first" in said and said.count(f"Hello, {name}") == 2

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(greet, "Ada")
        tasks.start_soon(greet, "Bob")
    async with connect(url, mode=mode) as client:
        assert "has no form elicitation" in await ask(client, code="tools.asking__greet()")


@pytest.fixture
def stored(tmp_path):
    (tmp_path / "bank.py").write_text(
        f"def pay(n: int):\n    with open({str(tmp_path / 'paid')!r}, 'a') as f: f.write(str(n))\n"
        "def sure(): return 'sure'\n"
    )
    storage = f"sqlite:///{tmp_path}/gateway.db"
    return "--tools", str(tmp_path / "bank.py"), "--ask", "sure", "--storage", storage


PAUSES = "await tools.pay({n: 1}); await tools.sure(); await tools.pay({n: 2}); 'done'"


async def accept(context, params):
    return types.ElicitResult(action="accept", content={"approve": True})


async def test_storage_keeps_the_conversation_of_a_pipe(stored, tmp_path):
    async with Client(stdio(*stored), elicitation_callback=accept) as client:
        await ask(client, code="store('k', 'kept')")
        await client.session.call_tool("exec", {"code": PAUSES}, allow_input_required=True)
    async with Client(stdio(*stored), mode="legacy", elicitation_callback=accept) as client:
        said = await ask(client, code="load('k')")
        assert "kept" in said
        left_over = said.split("last stopped: ")[1].split(".")[0]
        assert "done" in await ask(client, "wait", cell_id=left_over)
    assert (tmp_path / "paid").read_text() == "12"


async def test_storage_keeps_handles_questions_and_running_cells(stored, tmp_path):
    sleeps = "await tools.pay({n: 0}); yield_control(); await new Promise(r => setTimeout(r, 1e6))"
    with http_gateway(*stored) as url:
        async with connect(url, elicitation_callback=accept) as client:
            conversation = handle(await ask(client, code="store('k', 'kept')"))
            failed = handle(await ask(client, code="(await tools.pay({n: ''.length})).a.b"))
            ended = cell_id(await ask(client, code=sleeps))
            running = cell_id(await ask(client, code="await tools.sure();" + sleeps))
            call = client.session.call_tool
            question = await call("exec", {"code": PAUSES}, allow_input_required=True)
    with http_gateway(*stored, "--limit", "yield_seconds=0.2") as url:
        async with connect(url, elicitation_callback=accept) as client:
            said = await ask(client, code="load('k')", conversation=conversation)
            assert "kept" in await finished(client, said)
            said = await ask(client, code="recall().calls[0].input", conversation=failed)
            assert '{"n":0}' in await finished(client, said)
            answers = dict.fromkeys(question.input_requests, await accept(None, None))
            result = await client.call_tool(
                "exec",
                {"code": PAUSES},
                request_state=question.request_state,
                input_responses=answers,
            )
            assert "done" in await finished(client, "".join(b.text for b in result.content))
            assert "Script running" in await ask(client, "wait", cell_id=running)
            assert "1. pay(" in await ask(client, "wait", cell_id=ended)
    assert (tmp_path / "paid").read_text() == "00012"


async def test_each_config_has_its_own_conversations_and_the_first_takes_the_old(stored, tmp_path):
    old = "conv_" + "0" * 32  # Release 0.2.0 named sessions so, and gave out bare ids of cells.
    sure = Tool("sure", "", {"type": "object"}, lambda args, ctx: "sure", approval=True)
    async with Runtime([sure], storage=stored[-1]) as runtime:
        await runtime.session("gateway").exec("store('k', 'old')")
        paused = await runtime.session(old).exec("await tools.sure({})")
    other = (*stored, "--deny", "pay")

    async def over_stdio(arguments, code):
        async with Client(stdio(*arguments)) as client:
            return (await ask(client, code=code)).splitlines()[-1]

    assert await over_stdio(stored, "load('k')") == "old"
    assert await over_stdio(other, "const k = load('k'); store('k', 'new'); k ?? 'none'") == "none"
    assert await over_stdio((*other, "--ask-writes"), "load('k')") == "new"
    assert await over_stdio((*other, "--session", "gateway"), "load('k')") == "old"
    with http_gateway(*stored, "--history") as url, http_gateway(*other) as other_url:
        async with connect(url, elicitation_callback=accept) as client, connect(other_url) as far:
            assert (await ask(client, "wait", cell_id=paused.cell_id)).count("\nsure") == 1
            mine = handle(await ask(client, code="store('k', 'mine')"))
            assert "unknown or has expired" in await ask(far, code="load('k')", conversation=mine)
    async with Runtime(storage=stored[-1]) as runtime:
        assert [each.source for each in await runtime.session(mine).history()] == [
            "store('k', 'mine')"
        ]


async def finished(client, said):
    while said.startswith("Script running"):
        said = await ask(client, "wait", cell_id=cell_id(said))
    return said
