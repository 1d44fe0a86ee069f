"""The same work on codemode, Monty and langchain-quickjs, each in a fresh sandbox."""

import asyncio
import os
import warnings
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from chart import draw
from harness import header, medians, row
from langchain_core.tools import tool as langchain_tool
from langchain_quickjs import CodeInterpreterMiddleware
from pydantic_monty import AsyncMonty

from codemode import Runtime

ROWS = [
    {"id": n, "customer": f"customer {n % 97}", "total": n % 500 + 0.5, "paid": n % 3 == 0}
    for n in range(20_000)
]


async def double(value: int) -> int:
    return 2 * value


async def rows() -> list[dict[str, Any]]:
    return ROWS


class Job(NamedTuple):
    title: str
    javascript: str
    python: str
    answer: Any
    rounds: int
    in_a_row: int = 1


JOBS = [
    Job("Empty cell, 5 ms apart", "1", "1", 1, 15, in_a_row=20),
    Job(
        "1,000 sequential calls",
        "let sum = 0; for (let n = 0; n < 1000; n++) sum += await tools.double({value: n}); sum",
        "total = 0\nfor n in range(1000):\n    total += await double(value=n)\ntotal",
        999_000,
        9,
    ),
    Job(
        "1,000 calls at once",
        "const calls = Array.from({length: 1000}, (_, n) => tools.double({value: n}));"
        "(await Promise.all(calls)).reduce((a, b) => a + b)",
        "import asyncio\nsum(await asyncio.gather(*[double(value=n) for n in range(1000)]))",
        999_000,
        21,
    ),
    Job(
        "Filter a result of 20,000 rows",
        "(await tools.rows()).filter(row => row.paid && row.total > 250).length",
        "len([row for row in await rows() if row['paid'] and row['total'] > 250])",
        sum(row["paid"] and row["total"] > 250 for row in ROWS),
        11,
    ),
]


async def on_codemode(runtime: Runtime, source: str) -> Any:
    return (await runtime.run(source)).value


async def on_monty(pool: AsyncMonty, source: str) -> Any:
    async with pool.checkout(limits={"max_suspensions": 10_000}) as session:
        return await session.feed_run(source, external_lookup={"double": double, "rows": rows})


async def on_langchain(middleware: CodeInterpreterMiddleware, tools: list[Any], source: str) -> Any:
    """What its tool does in mode="call", its cheapest fresh sandbox, with no agent around it."""
    repl = middleware._registry.get("bench")
    repl.install_tools(tools)
    outcome = await repl.eval_async(source, outer_loop=asyncio.get_running_loop())
    middleware._registry.reset_repl("bench")
    return outcome.error_message or int(outcome.result)


async def measure() -> None:
    header("Work", "codemode", "Monty", "Ratio", "langchain-quickjs", "Ratio")
    warnings.filterwarnings("ignore", ".* is in beta")
    times = {}
    tools = [langchain_tool(each, description="A tool.") for each in (double, rows)]
    middleware = CodeInterpreterMiddleware(
        mode="call", max_ptc_calls=10_000, timeout=60, memory_limit=256 << 20, subagents=False
    )
    async with Runtime([double, rows], isolation="full") as runtime, AsyncMonty() as pool:
        for job in JOBS:
            ours, *peers = await medians(
                [
                    partial(on_codemode, runtime, job.javascript),
                    partial(on_monty, pool, job.python),
                    partial(on_langchain, middleware, tools, job.javascript),
                ],
                expect=job.answer,
                rounds=job.rounds,
                in_a_row=job.in_a_row,
            )
            times[job.title] = [ours, *peers]
            beside = (text for peer in peers for text in (f"{peer:,.2f} ms", f"{ours / peer:.2f}"))
            row(job.title, f"{ours:.2f} ms", *beside)
    middleware._registry.close()
    if path := os.environ.get("CHART"):
        Path(path).write_text(draw(["codemode", "Monty", "langchain-quickjs"], times))
