"""Speaks to the server through the SDK's own bridge, as Claude Code does."""

from contextlib import asynccontextmanager
from itertools import count

import claude_agent_sdk as sdk
import pytest
from claude_agent_sdk._internal.sdk_mcp_bridge import SdkMcpBridge

from codemode import Tool, ToolContext, after, tool
from codemode.integrations.claude_agent_sdk import CodeMode

pytestmark = pytest.mark.anyio


class Client:
    def __init__(self, bridge):
        self.bridge, self._ids = bridge, count()

    async def request(self, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        return (await self.bridge.handle(message))["result"]

    async def exec(self, code):
        result = await self.request("tools/call", name="exec", arguments={"code": code})
        return "\n".join(block["text"] for block in result["content"])


@asynccontextmanager
async def query(mode, **capabilities):
    server = sdk.ClaudeAgentOptions(mcp_servers={"code": mode.server}).mcp_servers["code"]
    client = Client(SdkMcpBridge(server["name"], server["instance"]))
    try:
        await client.request(
            "initialize",
            protocolVersion="2025-11-25",
            capabilities=capabilities,
            clientInfo={"name": "claude-code", "version": "2"},
        )
        await client.bridge.handle({"jsonrpc": "2.0", "method": "notifications/initialized"})
        yield client
    finally:
        await client.bridge.aclose()


async def test_every_tool_is_named_or_found_within_what_the_client_keeps():
    names = [f"report_{number:03}" for number in range(300)]
    tools = [Tool(name, "Long. " * 50, {"type": "object"}, lambda *_: "ran") for name in names]
    async with query(CodeMode(tools)) as client:
        listed = (await client.request("tools/list"))["tools"]
        assert [each["name"] for each in listed] == ["exec"]
        description = listed[0]["description"]
        assert len(description) <= 2048 and all(name in description for name in names[:31])
        cell = """const [{ name }] = (await tools.tool_search({ query: "report_299" })).tools;
            return `${name} ${await tools[name]({})} of ${ALL_TOOLS.length}`"""
        assert "report_299 ran of 30" in await client.exec(cell)


async def test_a_cell_calls_the_sdks_tools_and_ours():
    @sdk.tool("get_order", "Look an order up.", {"id": int})
    async def get_order(arguments):
        text = '{"total": 42}' if arguments["id"] == 7 else "No such order."
        return {"content": [{"type": "text", "text": text}], "is_error": arguments["id"] != 7}

    def whoami(ctx: ToolContext) -> str:
        return ctx.deps

    async with query(CodeMode([get_order, whoami], deps="ada")) as client:
        cell = "(await tools.get_order({ id: 7 })).total + 1 + (await tools.whoami())"
        assert "43ada" in await client.exec(cell)
        assert "ToolError: No such order." in await client.exec("await tools.get_order({id: 8})")
        assert "Invalid arguments" in await client.exec("await tools.get_order({id: 'x'})")


@pytest.mark.parametrize("capabilities", [{}, {"elicitation": {}}])
async def test_a_call_that_nobody_can_approve_is_denied(capabilities):
    ran = []
    refund = tool(lambda: ran.append(1), name="refund", approval=True)
    async with query(CodeMode([refund]), **capabilities) as client:
        assert "approval" in await client.exec("await tools.refund()")
    assert not ran


async def test_the_approver_decides():
    ran = []

    def refund(amount: int) -> None:
        ran.append(amount)

    def approver(approval, ctx):
        return approval.input["amount"] <= ctx.deps or "too much"

    async with query(CodeMode([refund], ask=["ref*"], approver=approver, deps=10)) as client:
        assert "too much" in await client.exec(
            "for (amount of [5, 50]) await tools.refund({amount})"
        )
    assert ran == [5]


async def test_queries_share_values_only_under_one_conversation(tmp_path):
    storage = f"sqlite:///{tmp_path}/cells.db"
    cases = [({}, "none"), ({"storage": storage}, "none")]
    for options, found in [*cases, ({"storage": storage, "conversation": "chat"}, "mine")]:
        mode = CodeMode(**options)
        async with query(mode) as first, query(mode) as second:
            await first.exec("store('key', 'mine')")
            assert "mine" in await first.exec("load('key')")
            assert found in await second.exec("load('key') ?? 'none'")


@pytest.mark.parametrize(
    "options", [{"ask": "refund"}, {"exec_name": "run"}, {"conversation": "c"}, {"aprover": print}]
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        CodeMode(**options)


async def test_after_always_asks_in_a_query_that_may_have_a_past(tmp_path):
    tools = [
        tool(lambda: 1, name="fetch"),
        tool(lambda: "sent", name="send", approval=after("fetch")),
    ]
    known = {"conversation": "chat", "storage": f"sqlite:///{tmp_path}/cells.db"}
    for options, told in ({}, "denied"), (known, "sent"):
        async with query(CodeMode(tools, **options)) as client:
            assert told in await client.exec("await tools.send()")


async def test_no_cell_is_left_running_for_the_end_of_the_query_to_cut_off():
    async with query(CodeMode([tool(lambda: "paid", name="pay")])) as client:
        assert "paid" in await client.exec("yield_control(); await tools.pay()")


async def test_the_hook_ends_the_turn_at_a_final_answer_alone():
    async def ends_turn(code):
        result = await client.request("tools/call", name="exec", arguments={"code": code})
        (matcher,) = mode.hooks["PostToolUse"]
        ruling = await matcher.hooks[0]({"tool_response": result["content"]}, "id", {})
        return not ruling.get("continue_", True)

    mode = CodeMode([tool(lambda: 42, name="answer", final=True)])
    async with query(mode) as client:
        assert await ends_turn("await tools.answer()")
        assert not await ends_turn("text('This answer is final, so end your turn.')")
        assert not await ends_turn("await tools.answer({unknown: 1})")
