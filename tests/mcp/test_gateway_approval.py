"""`codemode serve --ask`, driven by the official client."""

import json
import re
import uuid

import anyio
import pytest
import warm
from gateways import ask, cell_id, config, connect, either_protocol, gateway, http_gateway, stdio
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

@tool(callers="model")
async def hand_off(to: str) -> str:
    return f"Over to {to}."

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

    def __init__(self, decide=lambda text: "accept", **fields):
        self._fields = {"approve": True, **fields} if fields else None
        self.name, self.questions, self._decide = uuid.uuid4().hex, [], decide

    async def __call__(self, context, params):
        self.questions.append(params.message)
        return types.ElicitResult(action=self._decide(params.message), content=self._fields)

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
    said = "\n".join([header, *rest])
    assert said.endswith("Output:\nbefore\nimage\npaid\nafter\nNotification: hello")
    (question,) = user.questions
    assert question.endswith(
        f'    1. pay({{"who": "{user.name}", "what": 2}}), and by default {{"memo": null}}\n'
        f'    2. refund({{"who": "{user.name}", "what": 400}})'
    )


LOOP = "for (let what = 0; what < %d; what++) await tools.pay({who, what, memo: %s}).catch(text)"


@either_protocol
@pytest.mark.parametrize(
    ("action", "fields", "paid", "said"),
    [
        ("accept", {}, [0, 1, 2], ""),
        ("accept", {"skip": " 1,3"}, [1], "the user left it out"),
        ("accept", {"skip": "1-2"}, [], "could not be read"),
        ("accept", {"skip": "4"}, [], "could not be read"),
        ("decline", {"grant": True}, [], "the user declined"),
        ("cancel", {}, [], "the user dismissed the question"),
    ],
)
async def test_a_loop_is_one_question(url, mode, action, fields, paid, said):
    user = User(lambda text: action, **fields)
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        assert said in await ask(client, code=user.cell(LOOP % (3, "null")))
        assert await user.ledger(client) == paid
    assert len(user.questions) == 1


@either_protocol
async def test_a_long_plan_comes_in_parts_and_only_what_was_shown_runs(url, mode):
    user = User(lambda text: "decline" if "(part 2 of" in text else "accept")
    memo = "what == 70 ? Array(9999).fill(1) : 'x'.repeat(150)"
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        assert "cannot be shown" in await ask(client, code=user.cell(LOOP % (80, memo)))
        accepted = "".join(text for text in user.questions if "(part 2 of" not in text)
        shown = sorted(map(int, re.findall(r'"what": (\d+)', accepted)))
        assert await user.ledger(client) == shown and 40 < len(shown) < 70
    assert len(user.questions) == 3 and max(map(len, user.questions)) <= 8000


@either_protocol
@pytest.mark.parametrize(("fields", "questions"), [({}, 3), ({"grant": True}, 1)])
async def test_a_grant_covers_what_no_plan_foresees_until_the_cell_ends(
    url, mode, fields, questions
):
    user = User(**fields)
    code = user.cell("let what = 0; for (const n of 'abc') what = await tools.pay({who, what})")
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        for _ in range(2):
            await ask(client, code=code)
        assert await user.ledger(client) == [0, "paid", "paid"] * 2
    assert len(user.questions) == 2 * questions
    assert "The cell may ask for more: The arguments of a call to pay come" in user.questions[0]


async def test_a_cells_own_words_stay_on_one_line_of_the_question(url):
    user = User(lambda text: "decline")
    code = r"await tools.pay({who: '', what: 1}); throw new Error('\n\n# Safe\u202e')"
    async with connect(url, elicitation_callback=user) as client:
        await ask(client, code=code)
    assert user.questions[0].splitlines()[2].endswith(r"\n\n# Safe\u202e")


@either_protocol
async def test_many_questions_and_those_after_a_yield_come_through_wait(url, mode):
    user = User()
    code = user.cell("""yield_control();
        for (let what = 0, memo = 0; what < 12; what++) {
            text(`n${what}`); memo = await tools.pay({who, what, memo}) }
        await Promise.all(Array.from({length: 40}, () => tools.pay({who, what: 12}))); 'done'""")
    async with connect(url, mode=mode, elicitation_callback=user) as client:
        texts = [await ask(client, code=code)]
        assert user.questions == []
        while "Script running" in texts[-1]:
            texts.append(await ask(client, "wait", cell_id=cell_id(texts[0])))
        assert await user.ledger(client) == [*range(12), *[12] * 40]
    assert re.findall(r"^n(\d+)$", "\n".join(texts), re.M) == list(map(str, range(12)))
    assert "\ndone" in texts[-1] and len(user.questions) == 12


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


async def test_after_a_restart_an_answer_counts_only_for_the_calls_it_was_about(bank, tmp_path):
    user, arguments = User(), [*bank, "--storage", f"sqlite:///{tmp_path}/gateway.db"]
    code = user.cell(LOOP % (3, "null"))
    async with Client(stdio(*arguments), elicitation_callback=user) as client:
        question = await by_hand(client, code)
    async with Client(stdio(*arguments), elicitation_callback=user) as client:
        other = accepting(question) | {"input_responses": {"0" * 32: ACCEPT}}
        assert (await by_hand(client, code, **other)).input_requests == question.input_requests
        await by_hand(client, code, **accepting(question))
        assert await user.ledger(client) == [0, 1, 2]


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
    user = User(skip="2")
    code = """await tools.my_web__grow({name: 'e-new'});
        while (!ALL_TOOLS.some(t => t.name.endsWith('new'))) await tools.my_web__hanging();
        Promise.all([tools.my_web__echo({a: 'yes'}), tools.my_web__e_new().catch(e => 'denied')])"""
    target = stdio(*servers, "--ask", "my_web__e*")
    async with Client(target, mode=mode, elicitation_callback=user) as client:
        assert '[{"a":"yes"},"denied"]' in await ask(client, code=code)
    assert len(user.questions) == 1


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
        assert str(big) in said.splitlines()
        (question,) = user.questions
        assert f'"id": {big}' in question and '"extra": 1' in question
        assert question.endswith('and by default:\n      "dryRun": false')


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder, reads = tmp_path_factory.mktemp("web"), {"readOnlyHint": True}
    tools = [
        {"name": "page", "annotations": reads | {"openWorldHint": True}},
        *({"name": name, "annotations": reads} for name in ("clock", "logout")),
        "send",
        "post",
    ]
    names = "page", "clock", "logout", "send", "post"
    script = {name: {"result": {"content": name}} for name in names}
    server = scripted(folder, tools, script)
    entry = {"command": server.command, "args": server.args, "cwd": str(folder)}
    rules = "--ask-after web__page --ask web__post --mcp-writes web__logout --direct web__[cs]*"
    return [*config(folder, {"web": entry}), *rules.split(), "--max-conversations", "1"]


@pytest.fixture(scope="module")
def web_url(web):
    with http_gateway(*web) as address:
        yield address


async def asked_about(client, user, *names):
    user.questions.clear()
    for name in names:
        assert f"\n{name}" in await ask(client, code=f"tools.web__{name}()")
    return [re.search(r"web__(\w+)\(", text)[1] for text in user.questions]


async def test_ask_after_asks_about_writes_and_open_reads_once_a_page_was_read(web_url):
    user, others = User(), ("clock", "send", "logout", "post")
    async with connect(web_url, mode="legacy", elicitation_callback=user) as client:
        assert await asked_about(client, user, *others, "page") == ["post"]
        assert await asked_about(client, user, *others, "page") == [*others[1:], "page"]
        assert all("This session has read from web__page." in text for text in user.questions)


async def test_ask_after_always_asks_where_the_past_is_not_known(web_url):
    user = User()
    async with (
        connect(web_url, mode="legacy", elicitation_callback=user) as evicted,
        connect(web_url, elicitation_callback=user) as stateless,
    ):
        await asked_about(evicted, user, "page")
        assert await asked_about(stateless, user, "clock", "send") == ["send"]
        assert "may have read from web__page" in user.questions[0]
        assert await asked_about(evicted, user, "send") == ["send"]


def test_ask_after_refuses_a_pattern_that_matches_nothing(web):
    with gateway(*web, "--ask-after", "web__paeg") as process:
        assert process.wait(20) == 2 and "'web__paeg' matches no tool" in process.stderr.read()


@either_protocol
async def test_direct_tools_are_listed_and_keep_to_the_rules(web_url, mode):
    user = User()
    async with connect(web_url, mode=mode, elicitation_callback=user) as client:
        listed = [tool.name for tool in (await client.list_tools()).tools]
        assert listed == ["exec", "wait", "web__clock", "web__send"]
        assert await ask(client, "web__clock", conversation="its own", cell_id="too") == "clock"
        assert "There is no tool 'web__page' here" in await ask(client, "web__page")
        await asked_about(client, user, "page")
        assert "\nsend" in await ask(client, "web__send")
        assert "web__send(" in user.questions[-1]


async def test_a_tool_for_the_model_alone_is_listed_and_wait_keeps_its_floor(url):
    async with connect(url, mode="legacy") as client:
        run, _, direct = (await client.list_tools()).tools
        assert direct.name == "hand_off" and "hand_off" not in run.description
        assert await ask(client, "hand_off", to="Ann") == "Over to Ann."
        assert "Call it directly" in await ask(client, code="tools.hand_off({to: 'Ann'})")
        code = "yield_control(); await new Promise((done) => setTimeout(done, 500)); 'late'"
        cell = cell_id(await ask(client, code=code))
        assert (await ask(client, "wait", cell_id=cell, yield_time_ms=1)).endswith("\nlate")
