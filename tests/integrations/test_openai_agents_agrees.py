"""Each setting of the OpenAI Agents SDK has the same effects directly and from a cell."""

import pytest

pytest.importorskip("agents")
import agents
from agents import Agent, ModelSettings, RunConfig, Runner, ToolExecutionConfig, function_tool
from agents import ToolGuardrailFunctionOutput as Verdict
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.tool_context import ToolContext
from differential import IN_TURN, MANY, THEN, Effects, as_cell, case, compare, unaccounted
from pydantic import BaseModel

from codemode.integrations.openai_agents import CodeMode

pytestmark = pytest.mark.anyio


async def run(responses, effects, in_cell, *, tool=(), agent=(), config=(), streams=False, **more):
    @function_tool(**dict(tool))
    async def send(ctx: ToolContext, n: int) -> dict:
        if ctx.context:
            effects.notes.append((ctx.context, ctx.tool_call.name, ctx.agent.name))
        return {"n": await effects.send(n)}

    steps = [
        [function_call(*call, call_id=f"c{step}-{at}") for at, call in enumerate(calls)]
        for step, calls in enumerate(responses)
    ]
    model = ScriptedModel([*steps, [assistant_message("done")]])
    options = {"run_config": RunConfig(tracing_disabled=True, **dict(config)), **more}
    async with CodeMode([send] if in_cell else []) as mode:
        agent = Agent("clerk", model=model, tools=mode.tools if in_cell else [send], **dict(agent))
        if streams:
            result = Runner.run_streamed(agent, "go", **options)
            async for _ in result.stream_events():
                pass
        else:
            result = await Runner.run(agent, "go", **options)
        return "approval" if result.interruptions or await mode.pending() else "done"


def tool(**options):
    return lambda effects: {"tool": options}


def before(verdict):
    return [agents.ToolInputGuardrail(lambda data: verdict)]


def after(verdict):
    return [agents.ToolOutputGuardrail(lambda data: verdict)]


def hooks(base, effects, *, forbids=False):
    class Hooks(base):
        async def on_tool_start(self, ctx, agent, tool):
            if tool.name == "send" and forbids:
                raise PermissionError

        async def on_tool_end(self, ctx, agent, tool, result):
            if tool.name == "send":
                effects.notes.append(result)

    return Hooks()


class AlwaysRejects(agents.AgentHooks):
    async def on_start(self, ctx, agent):
        call = function_call("send", {"n": 1}, call_id="earlier")
        ctx.reject_tool(agents.ToolApprovalItem(agent, call), always_reject=True)


class Other(BaseModel):
    name: str


async def is_large(ctx, arguments, call_id):
    return arguments["n"] > 1


def at_most(limit, **more):
    execution = ToolExecutionConfig(max_function_tool_concurrency=limit)
    return lambda effects: {"config": {"tool_execution": execution}, **more}


def noting(effects):
    return lambda *given: effects.notes.append("formatted") or "It failed."


TRIP, REJECT = Verdict.raise_exception(), Verdict.reject_content("no")
HANGS = [[-1], [1]]
ALL = [1, 2, 3, 4]
CASES = [
    case("tools", tool(), MANY, sent=ALL, peak=4),
    case("context", lambda e: {"context": "ann"}, sent=[1], notes=[("ann", "send", "clerk")]),
    case("strict_mode", tool(strict_mode=False), sent=[1]),
    case("failure_error_function", tool(), THEN, sent=[1]),
    case("failure_error_function", tool(failure_error_function=None), THEN, ending="UserError"),
    case(
        "failure_error_function",
        lambda e: {"tool": {"failure_error_function": noting(e)}},
        THEN,
        sent=[1],
        notes=["formatted"],
    ),
    case(
        "tool_error_formatter",
        lambda e: {"config": {"tool_error_formatter": noting(e)}},
        THEN,
        sent=[1],
        notes=["formatted"],
    ),
    case("timeout", tool(timeout=0.01), [[-1]]),
    case(
        "timeout_behavior",
        tool(timeout=0.2, timeout_behavior="raise_exception"),
        HANGS,
        ending="ToolTimeoutError",
    ),
    case(
        "timeout_error_function",
        lambda e: {"tool": {"timeout": 0.01, "timeout_error_function": noting(e)}},
        [[-1]],
        notes=["formatted"],
    ),
    case("needs_approval", tool(needs_approval=True), ending="approval"),
    case("needs_approval", tool(needs_approval=is_large), [[1], [2]], sent=[1], ending="approval"),
    case("needs_approval", lambda e: {"agent": {"hooks": AlwaysRejects()}}),
    case(
        "is_enabled tool_not_found_behavior",
        lambda e: {
            "tool": {"is_enabled": lambda ctx, agent: False},
            "config": {"tool_not_found_behavior": "return_error_to_model"},
        },
    ),
    case("tool_input_guardrails", tool(tool_input_guardrails=before(REJECT))),
    case(
        "tool_input_guardrails",
        tool(tool_input_guardrails=before(TRIP)),
        ending="ToolInputGuardrailTripwireTriggered",
    ),
    case("tool_output_guardrails", tool(tool_output_guardrails=after(REJECT)), sent=[1]),
    case(
        "tool_output_guardrails",
        tool(tool_output_guardrails=after(TRIP)),
        [[1], [2]],
        sent=[1],
        ending="ToolOutputGuardrailTripwireTriggered",
    ),
    case(
        "pre_approval_tool_input_guardrails",
        lambda e: {
            "tool": {"needs_approval": True, "tool_input_guardrails": before(REJECT)},
            "config": {"tool_execution": {"pre_approval_tool_input_guardrails": True}},
        },
    ),
    case(
        "output_type",
        tool(output_type=Other, failure_error_function=None),
        [[1], [2]],
        sent=[1],
        ending="UserError",
    ),
    case("max_function_tool_concurrency tool_execution run_config", at_most(1), MANY, sent=ALL),
    case("max_function_tool_concurrency", at_most(2, streams=True), MANY, sent=ALL, peak=2),
    case(
        "max_function_tool_concurrency",
        at_most(1, tool={"failure_error_function": None}),
        [[0, 1]],
        ending="UserError",
    ),
    case("hooks", lambda e: {"hooks": hooks(agents.RunHooks, e)}, sent=[1], notes=[{"n": 1}]),
    case(
        "hooks",
        lambda e: {"agent": {"hooks": hooks(agents.AgentHooks, e, forbids=True)}},
        ending="UserError",
    ),
]
ELSEWHERE = """
    allowed_callers tool_use_behavior model_settings
"""
NO_BEARING_ON_A_CALL = """
    func name_override description_override docstring_style use_docstring_info defer_loading
    custom_data_extractor output_json_schema name handoff_description mcp_servers mcp_config
    instructions prompt handoffs model input_guardrails output_guardrails reset_tool_choice
    model_provider handoff_input_filter nest_handoff_history handoff_history_mapper tracing
    tracing_disabled trace_include_sensitive_data workflow_name trace_id group_id trace_metadata
    session_input_callback call_model_input_filter session_settings reasoning_item_id_policy
    sandbox tool_name_collision_policy output_guardrail_blocked_message starting_agent input
    run_handoff_input_guardrails max_turns error_handlers previous_response_id conversation_id
    auto_previous_response_id session
"""


@pytest.mark.parametrize(
    ("covers", "settings", "steps", "expected"), CASES, ids=[each[0].split()[0] for each in CASES]
)
async def test_a_setting_has_the_same_effects(covers, settings, steps, expected):
    await compare(run, steps, settings=settings, **expected)


def test_every_setting_is_accounted_for():
    sources = function_tool, Agent, RunConfig, ToolExecutionConfig, Runner.run
    assert unaccounted(CASES, ELSEWHERE + NO_BEARING_ON_A_CALL, *sources) == []


async def in_a_cell(steps, **settings):
    await run([[("exec", {"code": as_cell(steps)})]], effects := Effects(), True, **settings)
    return effects


async def test_a_model_that_may_not_call_in_parallel_cannot_from_a_cell():
    settings = {"model_settings": ModelSettings(parallel_tool_calls=False)}
    assert (await in_a_cell(MANY, agent=settings)).peak == 1


@pytest.mark.parametrize("in_cell", [False, True])
async def test_a_function_that_ends_the_run_judges_each_call(in_cell):
    def stop_at_two(ctx, results):
        return agents.ToolsToFinalOutputResult(results[0].output == {"n": 2}, "enough")

    class Hooks(agents.RunHooks):
        async def on_agent_end(self, ctx, agent, output):
            effects.notes.append(output)

    cell = [[("exec", {"code": "yield_control();" + as_cell(IN_TURN)})]]
    responses = cell if in_cell else [[("send", {"n": n})] for (n,) in IN_TURN]
    settings = {"agent": {"tool_use_behavior": stop_at_two}, "hooks": Hooks()}
    await run(responses, effects := Effects(), in_cell, **settings)
    assert (effects.sent, effects.notes) == ([1, 2], ["enough"])
