"""The same work on codemode and on Monty, each in a fresh sandbox."""

from functools import partial
from typing import Any, NamedTuple

from harness import header, medians, row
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


JOBS = [
    Job("Empty cell, 5 ms apart", "1", "1", 1, 300),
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


async def measure() -> None:
    header("Work", "codemode", "Monty", "Ratio")
    async with Runtime([double, rows], isolation="full") as runtime, AsyncMonty() as pool:
        for job in JOBS:
            ours, theirs = await medians(
                [
                    partial(on_codemode, runtime, job.javascript),
                    partial(on_monty, pool, job.python),
                ],
                expect=job.answer,
                rounds=job.rounds,
            )
            row(job.title, f"{ours:.2f} ms", f"{theirs:.2f} ms", f"{ours / theirs:.2f}")
