"""A conversation is cut off at each write to storage in turn, and must go on."""

import asyncio
from contextlib import suppress
from itertools import count

import anyio
import pytest
from agent_tools import outputs
from support import Held

from codemode import Limits, Runtime, StorageError, tool
from codemode._core.storage.sql import Storage
from codemode.agent import Agent
from codemode.testing import ScriptedModel

pytestmark = pytest.mark.anyio

CALLS = {
    "code": [("exec", "await tools.free({name: 'a'}); await tools.gated({name: 'b'}); 'did both'")],
    "direct": [("free", {"name": "a"}), ("gated", {"name": "b"})],
}


class Conversation:
    """Two calls, of which one needs approval, then a compaction."""

    def __init__(self):
        self.effects = []

        async def effect(name: str) -> str:
            self.effects.append(name)
            return f"did {name}"

        self.tools = [
            tool(name=name, approval=name == "gated", concurrency="parallel")(effect)
            for name in ("free", "gated")
        ]

    async def finish(self, runtime, mode, session_id):
        def step(request):
            if request.input[-1].get("content") == "Go.":
                return CALLS[mode]
            self.told = "\n".join(outputs(request.input))
            return "Done."

        agent = Agent(ScriptedModel([step] * 2), runtime, mode=mode, session_id=session_id)
        turn = await (agent.resume() if await agent.history() else agent.run("Go."))
        if turn.approvals:
            await agent.resume(approve=[turn.approvals[0].id])
        await agent.compact()


async def by_a_scope(work, at_the_moment):
    with anyio.CancelScope() as scope:
        at_the_moment(scope.cancel)
        await work


async def by_task_cancel_twice(work, at_the_moment):
    task = asyncio.create_task(work)
    at_the_moment(lambda: (task.cancel(), task.get_loop().call_soon(task.cancel)))
    with suppress(asyncio.CancelledError):
        await task


async def by_a_storage_failure(work, at_the_moment):
    def fail():
        raise StorageError("Storage is down.")

    at_the_moment(fail)
    with suppress(StorageError):
        await work


@pytest.mark.parametrize("mode", CALLS)
@pytest.mark.parametrize(
    ("anyio_backend", "interrupt"),
    [("trio", by_a_scope), ("asyncio", by_task_cancel_twice), ("asyncio", by_a_storage_failure)],
)
async def test_no_call_is_repeated_or_forgotten(mode, interrupt, sqlite_url, monkeypatch):
    append, plan = Storage.append, []

    async def counted(*arguments, **options):
        if plan and (act := plan.pop(0)):
            act()
        return await append(*arguments, **options)

    monkeypatch.setattr(Storage, "append", counted)
    chat = Conversation()
    async with (
        Runtime(chat.tools, storage=sqlite_url) as here,
        Runtime(chat.tools, storage=sqlite_url) as there,
    ):
        for moment in count():
            chat.effects.clear()
            await interrupt(
                chat.finish(here, mode, f"chat {moment}"),
                lambda act, moment=moment: plan.extend([*[None] * moment, act]),
            )
            if plan:
                break
            # After a failure, the claim may not have been released to other replicas.
            runtime = here if interrupt is by_a_storage_failure else there
            await chat.finish(runtime, mode, f"chat {moment}")

            assert len(set(chat.effects)) == len(chat.effects), moment
            for name in chat.effects:
                signs = f"did {name}", "did both", "may have taken effect"
                assert any(sign in chat.told for sign in signs), (moment, chat.told)
            assert await runtime.session(f"chat {moment}").pending() == [], (moment, chat.told)
    assert moment > 12 and sorted(chat.effects) == ["a", "b"]


@pytest.mark.parametrize("approval", [False, True])
async def test_closing_lets_a_write_that_the_turn_left_running_finish(approval):
    done = []

    async def pay(amount: int) -> None:
        await anyio.sleep(0.3)
        done.append(amount)

    cell = """const first = tools.pay({amount: 1}); await tools.nap(); yield_control();
        await first; await tools.pay({amount: 2})"""
    cell = "await tools.ask();" * approval + cell
    others = [tool(name=name, approval=name == "ask")(lambda: None) for name in ("ask", "nap")]
    async with Runtime([pay, *others]) as runtime:
        async with Agent(ScriptedModel([[("exec", cell)], "Done."]), runtime) as agent:
            if approvals := (await agent.run("Go.")).approvals:
                await agent.resume(approve=[approvals[0].id])
    assert done == [1]


async def test_closing_names_a_write_that_it_cuts_off(caplog):
    held, model = (
        Held(),
        ScriptedModel([[("exec", "yield_control(); await tools.held()")], "Done."]),
    )
    async with Runtime([held.tool], limits=Limits(linger_seconds=0)) as runtime:
        async with Agent(model, runtime) as agent:
            await agent.run("Go.")
            await held.entered.wait()
        assert held.unwound.is_set() and "cuts off these calls: held" in caplog.text
