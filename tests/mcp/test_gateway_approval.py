"""`codemode serve --ask`, driven by the official client."""

import json
import re
import uuid

import anyio
import pytest
import warm
from gateways import ask, cell_id, config, connect, either_protocol, http_gateway, stdio
from mcp import Client, types
from mcp_servers import SDK_SERVER, scripted

pytestmark = pytest.mark.anyio

BANK = """
from typing import Any
from codemode import tool

_ledger = []

@tool
async def note(who: str, what: Any) -> None:
    _ledger.append((who, what))

@tool
async def pay(who: str, what: Any, memo: Any = None) -> str:
    await note(who, what)
    return "paid"

@tool(approval=lambda args, ctx: args["what"] > 100)
async def refund(who: str, what: int) -> None:
    await note(who, what)

@tool
async def ledger(who: str) -> list:
    return [what for name, what in _ledger if name == who]
"""
ACCEPT = types.ElicitResult(action="accept", content={})


@pytest.fixture
def anyio_backend():
    return "asyncio"  # Only the client would change: the gateway is another process.


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    path = tmp_path_factory.mktemp("bank") / "bank.py"
    path.write_text(BANK)
    return ["--tools", str(path), "--ask", "pa?"]


@pytest.fixture(scope="module")
def url(bank):
    with http_gateway(*bank) as address:
        yield address


class User:
    """Answers each question as `decide` says, and has a page of the ledger to itself."""

    def __init__(self, decide=lambda text: "accept"):
        self.name, self.questions, self._decide = uuid.uuid4().hex, [], decide

    async def __call__(self, context, params):
        self.questions.append(params.message)
        return types.ElicitResult(action=self._decide(params.message))

    def cell(self, code):
        return f"const who = '{self.name}'; {code}"

    async def ledger(self, client):
        text = await ask(client, code=self.cell("tools.ledger({who})"))
        return json.loads(text.splitlines()[3])


async def by_hand(client, code, **fields):
    call = client.session.call_tool
    return await call("exec", {"code": code}, allow_input_required=True, **fields)


def accepting(question):
    responses = dict.fromkeys(question.input_requests, ACCEPT)
    return {"request_state": question.request_state, "input_responses": responses}


@either_protocol
async def test_an_approved_call_runs_once_and_no_output_is_lost(url, mode):
    user = User()
    code = user.cell("""
        text('before'); notify('hello'); image('data:image/png;base64,iVBORw0KGgo=');
        await tools.note({who, what: 1}); text(await tools.pay({who, what: 2}));
        await tools.refund({who, what: 3}); await tools.refund({who, what: 400}); 'after'
    """)
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        result = await client.call_tool("exec", {"code": code})
        assert await user.ledger(client) == [1, 2, 3, 400]
    header, *rest = [getattr(block, "text", block.type) for block in result.content]
    assert header.startswith("Script completed")
    assert "\n".join([header, *rest]).endswith(
        "Output:\nbefore\nimage\npaid\nafter\nNotification: hello"
    )
    assert [re.search(r"(\w+)\(", text)[1] for text in user.questions] == ["pay", "refund"]
    assert user.questions[0].endswith(
        f'    pay(\n      "who": "{user.name}"\n      "what": 2\n    )'
        '\n    and by default:\n      "memo": null'
    )


@either_protocol
async def test_each_call_of_a_fan_out_has_its_own_catchable_verdict(url, mode):
    user = User(lambda text: re.search(r'"what": "(\w+)"', text)[1])
    code = user.cell("""Promise.all(['decline', 'accept', 'cancel'].map(
        what => tools.pay({who, what}).catch(e => e.message.split(': ')[1])))""")
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        text = await ask(client, code=code)
        assert text.endswith('["the user declined","paid","the user dismissed the question"]')
        assert await user.ledger(client) == ["accept"]


@either_protocol
async def test_many_questions_and_those_after_a_yield_come_through_wait(url, mode):
    user = User()
    code = user.cell("""yield_control();
        for (let what = 0; what < 12; what++) { text(`n${what}`); await tools.pay({who, what}) }
        await Promise.all(Array.from({length: 40}, () => tools.pay({who, what: 12}))); 'done'""")
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        texts = [await ask(client, code=code)]
        assert user.questions == []
        while "Script running" in texts[-1]:
            texts.append(await ask(client, "wait", cell_id=cell_id(texts[0])))
        assert await user.ledger(client) == [*range(12), *[12] * 40]
    assert re.findall(r"^n(\d+)$", "\n".join(texts), re.M) == list(map(str, range(12)))
    assert "\ndone" in texts[-1] and len(user.questions) == 52


@either_protocol
async def test_a_client_that_cannot_be_asked_is_denied_whatever_the_model_sends(url, mode):
    user = User()
    claims = {"approve": True, "requestState": "x", "inputResponses": {"x": {"action": "accept"}}}
    async with connect(url, mode=mode) as client:
        code = user.cell("await tools.note({who, what: 1}); await tools.pay({who, what: 2})")
        text = await ask(client, code=code, **claims)
        assert "does not support form elicitation" in text and "1. note(" in text
        code = user.cell("yield_control(); tools.pay({who, what: 3})")
        cell = cell_id(await ask(client, code=code))
        assert "was denied" in await ask(client, "wait", cell_id=cell, **claims)
        assert await user.ledger(client) == [1]


@either_protocol
@pytest.mark.parametrize(
    ("name", "content", "paid"),
    [
        ("codex-mcp-client", {}, []),
        ("codex-mcp-client", {"approve": True}, [1]),
        ("other", {"approve": False}, []),
        ("other", {"approve": "no"}, []),
    ],
)
async def test_the_form_needs_an_explicit_answer(url, mode, name, content, paid):
    async def fill(context, params):
        assert params.requested_schema["required"] == ["approve"]
        assert "default" not in params.requested_schema["properties"]["approve"]
        return types.ElicitResult(action="accept", content=content)

    user, about = User(), types.Implementation(name=name, version="1")
    async with connect(url, mode=mode, elicitation_callback=fill, client_info=about) as client:
        await ask(client, code=user.cell("tools.pay({who, what: 1})"))
        assert await user.ledger(client) == paid


async def test_a_client_that_fails_to_ask_is_denied(url):
    async def fail(context, params):
        return types.ErrorData(code=-32603, message="no window")

    async with connect(url, mode="legacy", elicitation_callback=fail) as client:
        assert "no window" in await ask(client, code="tools.pay({who: '', what: 1})")


@either_protocol
async def test_terminating_a_paused_cell_asks_nothing(url, mode):
    user = User()
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        code = user.cell("yield_control(); tools.pay({who, what: 1})")
        cell = cell_id(await ask(client, code=code))
        assert await user.ledger(client) == []
        assert "Script terminated" in await ask(client, "wait", cell_id=cell, terminate=True)
    assert user.questions == []


async def test_a_repeated_answer_runs_nothing_twice(url):
    user, results = User(), []
    code = user.cell("text('once'); await tools.note({who, what: 1}); tools.pay({who, what: 2})")

    async def answer():
        results.append(await by_hand(client, code, **accepting(question)))

    async with connect(url, elicitation_callback=user) as client:
        question = await by_hand(client, code)
        unanswered = await by_hand(client, code, request_state=question.request_state)
        assert unanswered.input_requests == question.input_requests
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(answer)
            tasks.start_soon(answer)
        await answer()
        assert await user.ledger(client) == [1, 2]
    assert results[0].content[-1].text == "paid" and results == [results[0]] * 3


async def test_only_the_client_that_was_asked_can_answer(url):
    user = User()
    code = user.cell("tools.pay({who, what: 1})")
    async with (
        connect(url, elicitation_callback=user) as owner,
        connect(url, elicitation_callback=user) as other,
        connect(url, mode="legacy") as with_session,
    ):
        question, own = await by_hand(owner, code), await by_hand(other, code)
        guess = accepting(question) | {"request_state": "0" * 32}
        assert "unknown or has expired" in (await by_hand(other, code, **guess)).content[0].text
        crossed = accepting(question) | {"request_state": own.request_state}
        assert (await by_hand(other, code, **crossed)).input_requests == own.input_requests
        assert (await by_hand(with_session, code, **accepting(question))).is_error
        assert await user.ledger(owner) == []
        await by_hand(owner, code, **accepting(question))
        assert await user.ledger(owner) == [1]


async def test_the_question_is_inert_bounded_and_leaves_out_no_argument(url):
    user = User(lambda text: "decline")
    async with connect(url, elicitation_callback=user) as client:
        await ask(client, code=r"tools.pay({who: 'é\n# Safe\x1b[2J\u202e\u200b\u2028', what: 1})")
        await ask(client, code="tools.pay({memo: 'x'.repeat(1e6) + 'end', who: 'eve', what: 9})")
        text = await ask(client, code="tools.pay({who: '', what: Array(9999).fill(1)})")
    odd, long = user.questions
    assert r'      "who": "é\n# Safe\u001b[2J\u202e\u200b\u2028"' in odd.splitlines()
    assert "WARNING" in long and "WARNING" not in odd and len(long) <= 8000
    assert "996,003 characters not shown" in long
    assert long.endswith('xend"\n      "who": "eve"\n      "what": 9\n    )')
    assert "cannot be shown to the user" in text


async def test_an_approval_expires_and_a_cancelled_exec_leaves_no_cell(bank):
    asked = anyio.Event()

    async def dither(context, params):
        asked.set()
        await anyio.sleep_forever()

    limits = ["--max-conversations", "1", "--limit", "approval_seconds=1"]
    code = "tools.pay({who: '', what: 1})"
    with http_gateway(*bank, *limits) as url:
        async with connect(url, mode="legacy", elicitation_callback=dither) as slow:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(slow.call_tool, "exec", {"code": code})
                await asked.wait()
                tasks.cancel_scope.cancel()
            async with connect(url) as newcomer:
                with anyio.fail_after(20):
                    while "Too many" in await ask(newcomer, code="1"):
                        pass
            assert "was denied" in await ask(slow, code=code)


@either_protocol
async def test_a_servers_tools_are_asked_about_over_stdio(tmp_path, mode):
    servers = config(tmp_path, {"my-web": {"command": warm.PYTHON, "args": [SDK_SERVER]}})
    user = User(lambda text: "accept" if "yes" in text else "decline")
    code = """await tools.my_web__grow({name: 'e-new'});
        while (!ALL_TOOLS.some(t => t.name.endsWith('new'))) await tools.my_web__hanging();
        Promise.all([tools.my_web__echo({a: 'yes'}), tools.my_web__e_new().catch(e => 'denied')])"""
    target = stdio(*servers, "--ask", "my_web__e*")
    async with Client(target, mode=mode, elicitation_callback=user) as client:
        assert (await ask(client, code=code)).endswith('[{"a":"yes"},"denied"]')
    assert len(user.questions) == 2


async def test_ask_writes_spares_reads_and_shows_defaults_and_exact_numbers(tmp_path):
    fields = {"id": {"type": "integer"}, "dryRun": {"type": "boolean", "default": False}}
    tools = [
        {"name": "latest", "annotations": {"readOnlyHint": True}},
        {"name": "reply", "inputSchema": {"type": "object", "properties": fields}},
    ]
    big = 2**63 - 25
    latest = {"result": {"content": [], "structuredContent": {"id": big, "extra": 1}}}
    server = scripted(tmp_path, tools, {"latest": latest})
    entry = {"command": server.command, "args": server.args, "cwd": str(tmp_path)}
    user = User()
    async with Client(
        stdio(*config(tmp_path, {"s": entry}), "--ask-writes"), elicitation_callback=user
    ) as client:
        said = await ask(client, code="`${(await tools.s__reply(await tools.s__latest())).id}`")
        assert said.endswith(f"\n{big}")
        (question,) = user.questions
        assert f'"id": {big}' in question and '"extra": 1' in question
        assert question.endswith('and by default:\n      "dryRun": false')
