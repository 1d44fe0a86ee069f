"""`dying_agent.py FOLDER MODE` kills an agent at each write, in sessions "1", "2" and so on."""

import os
import re
import signal
import sys
from itertools import count
from pathlib import Path

import anyio

from codemode import Runtime, ToolContext
from codemode._core.storage.sql import Storage
from codemode.agent import Agent
from codemode.testing import ScriptedModel

CELL = "await tools.effect({name: 'a'}); yield_control(); await tools.effect({name: 'b'}); 'end'"


def open_runtime(folder):
    async def effect(name: str, ctx: ToolContext) -> str:
        with Path(folder, f"{ctx.session_id}.effects").open("a") as effects:
            effects.write(name)
        return f"did {name}"

    return Runtime([effect], storage=f"sqlite:///{folder}/agent.db")


async def converse(runtime, mode, session_id):
    def step(request):
        last = request.input[-1]
        if "role" in last and mode == "direct":
            return [("effect", {"name": "a"}), ("effect", {"name": "b"})]
        if "role" in last:
            return "exec", CELL
        running = re.match(r"Script running with cell ID (\w+)", last["output"])
        return ("wait", {"cell_id": running[1]}) if running else "Done."

    agent = Agent(ScriptedModel([step] * 5), runtime, mode=mode, session_id=session_id)
    await (agent.resume() if await agent.history() else agent.run("Go."))
    return await agent.history()


async def host(folder, mode, session_id):
    async with open_runtime(folder) as runtime:
        await converse(runtime, mode, session_id)


def die_at(last):
    """Before a write for odd numbers, and after it for even ones."""
    append, moments = Storage.append, count(1)

    def moment():
        if next(moments) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    async def dying(*arguments, **options):
        moment()
        won = await append(*arguments, **options)
        moment()
        return won

    Storage.append = dying


def survives(folder, mode, moment):
    """In a fork, since starting Python would take far longer than the conversation."""
    Path(folder, f"{moment}.effects").touch()
    if (child := os.fork()) == 0:
        die_at(moment)
        anyio.run(host, folder, mode, str(moment))
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert code in (0, -signal.SIGKILL)
    return code == 0


if __name__ == "__main__":
    folder, mode = sys.argv[1:]
    anyio.run(host, folder, mode, "0")  # Imports and builds what the forks will need.
    next(moment for moment in count(1) if survives(folder, mode, moment))
