"""A table of 100,000 rows and 6 columns, against the same rows as lists and dicts."""

import asyncio
import time
from datetime import datetime, timedelta
from functools import partial
from typing import Any

import pandas
import polars
import pyarrow
from harness import header, medians, row

from codemode import Runtime, tool

_COUNT = 100_000
_TICK_SECONDS = 0.001
COLUMNS = {
    "id": list(range(_COUNT)),
    "customer": [f"customer {n % 97}" for n in range(_COUNT)],
    "total": [n % 500 + 0.5 for n in range(_COUNT)],
    "paid": [n % 3 == 0 for n in range(_COUNT)],
    "placed": [datetime(2026, 1, 1) + timedelta(minutes=n) for n in range(_COUNT)],
    "discount": [None if n % 4 else 0.25 for n in range(_COUNT)],
}


async def fetch(runtime: Runtime, name: str, stalls: list[float]) -> Any:
    """Also note the most processor time that the host took between two turns of its loop."""
    cell = asyncio.create_task(runtime.run(f"(await tools.{name}()).filter(r => r.paid).length"))
    longest = 0.0
    while not cell.done():
        began = time.process_time()
        await asyncio.sleep(_TICK_SECONDS)
        longest = max(longest, time.process_time() - began)
    stalls.append(longest * 1000)
    return cell.result().value


async def measure() -> None:
    as_json = COLUMNS | {"placed": [placed.isoformat() for placed in COLUMNS["placed"]]}
    rows = [dict(zip(as_json, each, strict=True)) for each in zip(*as_json.values(), strict=True)]
    results = {
        "JSON": rows,
        "pandas": pandas.DataFrame(COLUMNS),
        "Polars": polars.DataFrame(COLUMNS),
        "Arrow": pyarrow.table(COLUMNS),
    }
    tools = [tool(partial(lambda value: value, value=v), name=name) for name, v in results.items()]
    stalls: dict[str, list[float]] = {name: [] for name in results}
    async with Runtime(tools) as runtime:
        times = await medians(
            [partial(fetch, runtime, name, stalls[name]) for name in results],
            expect=sum(COLUMNS["paid"]),
            rounds=5,
        )
    header("100,000 rows of 6 columns", "Time", "Ratio to JSON", "Longest hold of the loop")
    for name, taken in zip(results, times, strict=True):
        row(name, f"{taken:.0f} ms", f"{taken / times[0]:.2f}", f"{max(stalls[name]):.0f} ms")
