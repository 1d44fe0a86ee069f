"""The tools that the benchmarks call, and how a cell is run on codemode and on Monty."""

import os
from typing import Any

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


def fastest_monty(**changes: Any) -> AsyncMonty:
    """Calls do not suspend a worker, and a worker for each core is started early and kept."""
    options = {
        "stream_async_calls": True,
        "min_processes": os.cpu_count(),
        "max_checkouts_per_worker": None,
    }
    return AsyncMonty(**options | changes)


async def on_codemode(runtime: Runtime, source: str) -> Any:
    return (await runtime.run(source)).value


async def on_monty(pool: AsyncMonty, source: str) -> Any:
    async with pool.checkout(limits={"max_suspensions": 10_000}) as session:
        return await session.feed_run(source, external_lookup={"double": double, "rows": rows})
