"""Each setting of Pydantic AI has the same effects directly and from a cell."""

import json
from contextlib import nullcontext
from dataclasses import dataclass, replace

import pytest

pytest.importorskip("pydantic_ai")
from differential import IN_TURN, MANY, THEN, Effects, as_cell, case, compare, unaccounted
from pydantic_ai import (
    Agent,
    ApprovalRequired,
    ConcurrencyLimit,
    DeferredToolRequests,
    ModelRetry,
    RunContext,
    Tool,
    UsageLimits,
)
from pydantic_ai.capabilities import (
    AbstractCapability,
    HandleDeferredToolCalls,
    PrepareTools,
    SetToolMetadata,
)
from pydantic_ai.exceptions import SkipToolExecution, ToolFailed, UsageLimitExceeded
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel
from pydantic_ai.toolsets import FunctionToolset, WrapperToolset

from codemode import Limits
from codemode.integrations.pydantic_ai import CodeMode

pytestmark = pytest.mark.anyio


def scripted(responses, prefix):
    steps = iter([[(prefix + name, json.dumps(input)) for name, input in r] for r in responses])

    def respond(messages, info):
        return ModelResponse(
            [ToolCallPart(*call) for call in next(steps, ())] or [TextPart("done")]
        )

    async def stream(messages, info):
        yield dict(enumerate(DeltaToolCall(*call) for call in next(steps, ()))) or "done"

    return FunctionModel(respond, stream_function=stream)


async def run(responses, effects, in_cell, *, tool=(), toolset=None, agent=(), **options):
    async def send(ctx: RunContext, n: int) -> int:
        if ctx.deps:
            effects.notes.append((ctx.deps, ctx.user_id, ctx.metadata, ctx.validation_context))
        return await effects.send(n)

    effects.failure = options.pop("failure", effects.failure)
    wrap, prefix = options.pop("wrap", lambda toolset: toolset), options.pop("prefix", "")
    manner, agent = options.pop("manner", None), dict(agent)
    tools = [Tool(send, **dict(tool))] if toolset is None else FunctionToolset([send], **toolset)
    async with CodeMode(tools, limits=Limits(linger_seconds=0.5)) as mode:
        if in_cell or toolset is not None:
            agent["toolsets"] = [wrap(mode.toolset if in_cell else tools)]
        else:
            agent["tools"] = tools
        agent = Agent(scripted(responses, prefix), output_type=[str, DeferredToolRequests], **agent)
        with agent.parallel_tool_call_execution_mode(manner) if manner else nullcontext():
            output = (await agent.run("go", **options)).output
        return "approval" if output != "done" or await mode.pending() else "done"


def given(**settings):
    return lambda effects: settings


def hook(name, action):
    """A capability that does `action` in this hook, for `send`."""

    async def method(self, ctx, *, call, **more):
        if call.tool_name == "send":
            return action(**more)
        return await getattr(AbstractCapability, name)(self, ctx, call=call, **more)

    return given(capabilities=[type("Hook", (AbstractCapability,), {name: method})()])


def raising(error):
    def action(*arguments, **keywords):
        raise error

    return action


@dataclass
class Wraps(AbstractCapability):
    wrap: object

    def get_wrapper_toolset(self, toolset):
        return self.wrap(toolset)


class Rationed(WrapperToolset):
    """Its state is in the instance, so a copy of it would not do."""

    left = 2

    async def call_tool(self, name, tool_args, ctx, tool):
        self.left -= name == "send"
        if self.left < 0:
            raise ToolFailed("That is enough.")
        return await super().call_tool(name, tool_args, ctx, tool)


def gated(toolset):
    return toolset.approval_required(lambda ctx, tool, arguments: tool.name.endswith("send"))


def gated_if_risky(toolset):
    return toolset.approval_required(lambda ctx, tool, arguments: "risky" in (tool.metadata or {}))


def hidden(toolset):
    return toolset.filtered(lambda ctx, tool: tool.name != "send")


def unapproved(ctx, tools):
    return [replace(t, kind="unapproved") if t.name == "send" else t for t in tools]


def around(wrap, **more):
    return given(toolset={}, wrap=wrap, **more)


def denying(ctx, requests):
    return requests.build_results(approvals={c.tool_call_id: False for c in requests.approvals})


async def drain(ctx, events):
    async for _ in events:
        pass


ALL, RETRY, TWICE = [1, 2, 3, 4], ModelRetry("again"), [[0], [0], [1]]
ASKS, EXCEEDED = {"ending": "approval"}, {"ending": "ToolRetriesExceeded"}
CASES = [
    case("tools toolsets", given(), MANY, sent=ALL, peak=4),
    case("function", given(), THEN, ending="RuntimeError"),
    case("function", given(failure=ToolFailed("no")), TWICE, sent=[1]),
    case(
        "deps user_id metadata validation_context",
        given(deps="ann", user_id="u", metadata={"a": 1}, agent={"validation_context": 7}),
        sent=[1],
        notes=[("ann", "u", {"a": 1}, 7)],
    ),
    case("max_retries", given(failure=RETRY), THEN, sent=[1]),
    case("max_retries", given(failure=RETRY), [[0, 0], [1]], sent=[1]),
    case("max_retries", given(failure=RETRY, tool={"sequential": True}), [[0] * 70, [1]], sent=[1]),
    case("max_retries", given(failure=RETRY), TWICE, **EXCEEDED),
    case("max_retries", given(failure=RETRY, tool={"max_retries": 2}), TWICE, sent=[1]),
    case("retries", given(failure=RETRY, agent={"retries": 0}), THEN, **EXCEEDED),
    case("timeout", given(tool={"timeout": 0.01}), [[-1], [-1]], **EXCEEDED),
    case("timeout", given(toolset={"timeout": 0.01}), [[-1]]),
    case("tool_timeout", given(agent={"tool_timeout": 0.01}), [[-1]]),
    case("prepare", given(tool={"prepare": lambda ctx, tool: None})),
    case("args_validator", given(tool={"args_validator": raising(RETRY)})),
    case("args_validator", given(tool={"args_validator": raising(ApprovalRequired())}), **ASKS),
    case("requires_approval", given(tool={"requires_approval": True}), **ASKS),
    case("requires_approval", given(toolset={"requires_approval": True}), **ASKS),
    case("sequential", given(tool={"sequential": True}), MANY, sent=ALL),
    case("sequential", given(manner="sequential"), MANY, sent=ALL),
    case("max_tool_concurrency", given(agent={"max_tool_concurrency": 1}), MANY, sent=ALL),
    case(
        "max_tool_concurrency event_stream_handler",
        given(agent={"max_tool_concurrency": 2}, event_stream_handler=drain),
        MANY,
        sent=ALL,
        peak=2,
    ),
    case(
        "max_tool_concurrency",
        given(agent={"max_tool_concurrency": ConcurrencyLimit(1, max_queued=0)}),
        [[-1, 1]],
        ending="ConcurrencyLimitExceeded",
    ),
    case(
        "tool_calls_limit usage_limits usage",
        given(usage_limits=UsageLimits(tool_calls_limit=3)),
        IN_TURN,
        sent=[1, 2, 3],
        ending="UsageLimitExceeded",
    ),
    case(
        "tool_calls_limit",
        given(usage_limits=UsageLimits(tool_calls_limit=4)),
        MANY,
        sent=ALL,
        peak=4,
    ),
    case("get_wrapper_toolset capabilities", given(capabilities=[Wraps(gated)]), MANY, **ASKS),
    case("get_wrapper_toolset", given(agent={"capabilities": [Wraps(hidden)]})),
    case("get_wrapper_toolset", given(capabilities=[Wraps(Rationed)]), IN_TURN, sent=[1, 2]),
    case(
        "with_metadata",
        given(capabilities=[Wraps(gated_if_risky), SetToolMetadata(tools=["send"], risky=True)]),
        **ASKS,
    ),
    case("approval_required", around(gated), **ASKS),
    case("filtered", around(hidden)),
    case("prepared", around(lambda toolset: toolset.prepared(unapproved)), **ASKS),
    case("prefixed prefix_tools", around(lambda t: t.prefixed("x"), prefix="x_"), sent=[1]),
    case("renamed", around(lambda t: gated(t.prefixed("x")), prefix="x_"), **ASKS),
    case("prepare_tools", given(capabilities=[PrepareTools(unapproved)]), **ASKS),
    case(
        "handle_deferred_tool_calls",
        given(tool={"requires_approval": True}, capabilities=[HandleDeferredToolCalls(denying)]),
    ),
    case("before_tool_validate", hook("before_tool_validate", lambda **_: {"n": 7}), sent=[7]),
    case("wrap_tool_validate", hook("wrap_tool_validate", lambda **_: {"n": 7}), sent=[7]),
    case("after_tool_validate", hook("after_tool_validate", raising(ApprovalRequired())), **ASKS),
    case("before_tool_execute", hook("before_tool_execute", raising(SkipToolExecution(1)))),
    case("wrap_tool_execute", hook("wrap_tool_execute", raising(KeyError())), ending="KeyError"),
    case(
        "after_tool_execute",
        hook("after_tool_execute", raising(KeyError())),
        IN_TURN,
        sent=[1],
        ending="KeyError",
    ),
    case("on_tool_execute_error", hook("on_tool_execute_error", lambda **_: 0), THEN, sent=[1]),
]
ELSEWHERE = """
    strict model_settings defer_loading on_tool_validate_error
"""
NO_BEARING_ON_A_CALL = """
    takes_ctx name description docstring_format require_parameter_descriptions schema_generator
    tool_kind annotations durable ui_visibility include_return_schema include_return_schemas
    function_schema id instructions model output_type system_prompt deps_type defer_model_check
    end_strategy max_concurrency user_prompt conversation message_history deferred_tool_results
    conversation_id run_id cancellation_token infer_name workspace compact spec cost_limit
    request_limit input_tokens_limit output_tokens_limit total_tokens_limit
    per_request_input_tokens_limit count_tokens_before_request get_native_tools get_toolset
    prepare_output_tools
"""


@pytest.mark.parametrize(
    ("covers", "settings", "steps", "expected"), CASES, ids=[each[0].split()[0] for each in CASES]
)
async def test_a_setting_has_the_same_effects(covers, settings, steps, expected):
    await compare(run, steps, settings=settings, **expected)


def test_every_setting_is_accounted_for():
    hooks = [name for name in dir(AbstractCapability) if "tool" in name and name[0] != "_"]
    sources = Tool.__init__, FunctionToolset.__init__, Agent.__init__, Agent.run, UsageLimits, hooks
    assert unaccounted(CASES, ELSEWHERE + NO_BEARING_ON_A_CALL, *sources) == []


def cell(steps):
    return "exec", {"code": as_cell(steps)}


async def test_a_model_that_may_not_call_in_parallel_cannot_from_a_cell():
    settings = {"parallel_tool_calls": False}
    await run([[cell(MANY)]], effects := Effects(), True, model_settings=settings)
    assert (effects.sent, effects.peak) == (ALL, 1)


async def test_limits_hold_over_several_cells_and_direct_calls():
    async def other(n: int) -> int:
        return await effects.send(n)

    effects, agent = Effects(), {"tools": [other], "max_tool_concurrency": 2}
    await run(
        [[cell(MANY), cell(MANY)], [cell(MANY), ("other", {"n": 5})]], effects, True, agent=agent
    )
    assert len(effects.sent) == 13 and effects.peak <= 2

    effects, limits = Effects(), UsageLimits(tool_calls_limit=4)
    calls = [("other", {"n": 5}), cell(IN_TURN), ("other", {"n": 6})]
    with pytest.raises(UsageLimitExceeded):
        await run([calls], effects, True, agent=agent, usage_limits=limits)
    assert effects.sent == [1, 2, 5]


async def test_a_tool_that_shares_its_name_with_a_direct_one_is_still_gated():
    def send(n: int) -> None:
        raise AssertionError("This is the direct one.")

    effects, options = Effects(), {"agent": {"tools": [send]}}
    assert await run([[cell([[1]])]], effects, True, **options) == "done"
    asked = await run([[cell([[2]])]], effects, True, capabilities=[Wraps(gated)], **options)
    assert (asked, effects.sent) == ("approval", [1])
