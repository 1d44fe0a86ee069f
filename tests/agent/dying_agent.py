"""An agent that is killed at its nth write to storage: `dying_agent.py FOLDER MODE N`."""

import os
import re
import signal
import sys
from itertools import count
from pathlib import Path

import anyio

from codemode import Runtime
from codemode.agent import Agent
from codemode.storage.sql import SqlStorage
from codemode.testing import ScriptedModel

CELL = "await tools.effect({name: 'a'}); yield_control(); await tools.effect({name: 'b'}); 'end'"


async def converse(folder, mode):
    async def effect(name: str) -> str:
        with Path(folder, "effects").open("a") as effects:
            effects.write(name)
        return f"did {name}"

    def step(request):
        last = request.input[-1]
        if "role" in last and mode == "direct":
            return [("effect", {"name": "a"}), ("effect", {"name": "b"})]
        if "role" in last:
            return "exec", CELL
        running = re.match(r"Script running with cell ID (\w+)", last["output"])
        return ("wait", {"cell_id": running[1]}) if running else "Done."

    async with Runtime([effect], storage=f"sqlite:///{folder}/agent.db") as runtime:
        agent = Agent(ScriptedModel([step] * 5), runtime, mode=mode, session_id="chat")
        await (agent.resume() if await agent.history() else agent.run("Go."))
        return await agent.history()


def die_at(last):
    """Before a write for odd numbers, and after it for even ones."""
    append, moments = SqlStorage.append, count(1)

    def moment():
        if next(moments) == last:
            os.kill(os.getpid(), signal.SIGKILL)

    async def dying(*arguments, **options):
        moment()
        won = await append(*arguments, **options)
        moment()
        return won

    SqlStorage.append = dying


if __name__ == "__main__":
    die_at(int(sys.argv[3]))
    anyio.run(converse, *sys.argv[1:3])
