"""The same small application in each framework. As a script, it is a host that gets killed.

`pay` needs approval over 10, by a rule that is the agent's wherever the framework allows that.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from codemode import tool as our_tool

FRAMEWORKS = {"openai": "agents", "pydantic": "pydantic_ai", "langchain": "langchain"}


def payer(folder):
    def pay(amount, user):
        with Path(folder, "ledger").open("a") as ledger:
            print(user, amount, file=ledger)
        if amount == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return amount

    return pay


def openai(pay_as, more=(), **options):
    from agents import Agent, RunConfig, RunContextWrapper, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    from codemode.integrations.openai_agents import CodeMode

    async def is_large(ctx, arguments, call_id):
        return arguments["amount"] > 10

    @function_tool(needs_approval=is_large)
    async def pay(ctx: RunContextWrapper[str], amount: int) -> int:
        return pay_as(amount, ctx.context)

    mode = CodeMode([pay, *more], **{"conversation": lambda ctx: "chat", **options})
    agent = Agent("clerk", tools=mode.tools)

    async def run(code, user):
        steps = [[function_call("exec", {"code": code}, call_id="c")], [assistant_message("done")]]
        config = RunConfig(model=(model := ScriptedModel(steps)), tracing_disabled=True)
        result = Runner.run_streamed(agent, "go", context=user, run_config=config)
        async for _ in result.stream_events():
            pass
        return model.first_call.tools[0].description, result.to_input_list()[-2]["output"]

    return mode, agent, run


def pydantic(pay_as, more=(), **options):
    from pydantic_ai import Agent, RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel

    from codemode.integrations.pydantic_ai import CodeMode

    class Gate(AbstractCapability):
        def get_wrapper_toolset(self, toolset):
            return toolset.approval_required(
                lambda c, t, arguments: arguments.get("amount", 0) > 10
            )

    async def pay(ctx: RunContext[str], amount: int) -> int:
        return pay_as(amount, ctx.deps)

    async def stream(messages, info):
        call = DeltaToolCall("exec", json.dumps({"code": messages[0].parts[0].content}))
        yield {0: call} if len(messages) == 1 else info.function_tools[0].description

    mode = CodeMode([pay, *more], **options)
    model = FunctionModel(stream_function=stream)
    agent = Agent(model, toolsets=[mode.toolset], capabilities=[Gate()])

    async def run(code, user):
        async with agent.run_stream(code, deps=user, conversation_id="chat") as result:
            return await result.get_output(), result.all_messages()[2].parts[0].content

    return mode, agent, run


def langchain(pay_as, more=(), allowed=("approve", "edit"), **options):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain.tools import tool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.runtime import get_runtime
    from scripted_langchain import model_of

    from codemode.integrations.langchain import CodeMode

    @tool
    async def pay(amount: int) -> int:
        """Pay."""
        return pay_as(amount, get_runtime().context)

    rule = {"allowed_decisions": allowed, "when": lambda r: r.tool_call["args"]["amount"] > 10}
    review = [HumanInTheLoopMiddleware({"pay": rule})]
    mode = CodeMode([pay, *more], middleware=[*review, *options.pop("middleware", ())], **options)

    def agent_for(*responses):
        return create_agent(model_of(responses), mode.tools, middleware=review)

    async def run(code, user):
        agent, config = agent_for([("exec", {"code": code})]), {"thread_id": "chat"}
        given = {"messages": [("user", "go")]}, {"configurable": config}
        states = [
            state async for state in agent.astream(*given, context=user, stream_mode="values")
        ]
        offered = convert_to_openai_tool(mode.tools[0])["function"]["description"]
        return offered, states[-1]["messages"][-2].content

    return mode, agent_for(), run


@our_tool(approval=True)
def wipe() -> str:
    return "wiped"


async def main(framework, folder, *cells):
    mode, _, run = globals()[framework](payer(folder), storage=f"sqlite:///{folder}/cells.db")
    async with mode:
        for cell in cells:
            await run(cell, "ann")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
