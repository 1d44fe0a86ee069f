"""The same work on codemode, Monty and langchain-quickjs, each in its fastest set-up."""

import asyncio
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any

from chart import draw
from harness import Work, header, medians, row
from langchain_core.tools import tool as langchain_tool
from langchain_quickjs import CodeInterpreterMiddleware
from workload import JOBS, TOOLS, Job, fastest_monty, in_session, on_monty

from codemode import Runtime


class Langchain:
    """Does what the middleware's tool does, with no agent around it."""

    def __init__(self) -> None:
        warnings.filterwarnings("ignore", ".* is in beta")
        self._tools = [langchain_tool(each, description="A tool.") for each in TOOLS]
        self._repls = CodeInterpreterMiddleware(
            max_ptc_calls=10_000, timeout=60, memory_limit=256 << 20, subagents=False
        )._registry

    async def kept(self, source: str) -> Any:
        """As in mode="turn", its fastest: one context, with no snapshot between cells."""
        repl = self._repls.get("bench")
        repl.install_tools(self._tools)
        # In a block, or its variables would clash with those of the last round.
        block = f"{{ const text = console.log; {source} }}"
        outcome = await repl.eval_async(block, outer_loop=asyncio.get_running_loop())
        return outcome.error_message or int(outcome.result)

    async def fresh(self, source: str) -> Any:
        """As in mode="call"."""
        answer = await self.kept(source)
        self._repls.reset_repl("bench")
        return answer

    def close(self) -> None:
        self._repls.close()


async def compare(job: Job, *contenders: Work) -> list[float]:
    ours, *peers = await medians(
        contenders, expect=job.answer, rounds=job.rounds, in_a_row=job.in_a_row
    )
    beside = (text for peer in peers for text in (f"{peer:,.2f} ms", f"{ours / peer:.2f}"))
    row(job.title, f"{ours:.2f} ms", *beside)
    return [ours, *peers]


async def measure() -> None:
    header("Work", "codemode", "Monty", "Ratio", "langchain-quickjs", "Ratio")
    langchain, times = Langchain(), {}
    async with Runtime(TOOLS, isolation="full") as runtime, runtime.session() as session:
        async with fastest_monty() as pool:
            for job in JOBS:
                times[job.title] = await compare(
                    job,
                    partial(in_session, session, job.javascript),
                    partial(on_monty, pool, job.python),
                    partial(langchain.kept, job.javascript),
                )
        async with fastest_monty(max_checkouts_per_worker=1) as pool:
            await compare(
                JOBS[0]._replace(title="Empty cell, if the peers reuse nothing"),
                partial(in_session, session, "1"),
                partial(on_monty, pool, "1"),
                partial(langchain.fresh, "1"),
            )
    langchain.close()
    if path := os.environ.get("CHART"):
        Path(path).write_text(draw(["codemode", "Monty", "langchain-quickjs"], times))
