"""The proportional memory of a cell that waits for a tool, beside a waiting Monty session."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from pathlib import Path

from harness import header, row
from workload import fastest_monty

from codemode import Runtime

CELLS = 1000


def proportional_megabytes(pid: int) -> float:
    """Of a process and all its descendants."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    except (ProcessLookupError, FileNotFoundError):  # A worker that has just ended.
        return 0
    kibibytes = int(rollup.partition("\nPss:")[2].split()[0])
    return kibibytes * 1024 / 1e6 + sum(map(proportional_megabytes, children_of(pid)))


def children_of(pid: int) -> list[int]:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in threads for child in (task / "children").read_text().split()]


class Crowd:
    def __init__(self) -> None:
        self._arrived = asyncio.Barrier(CELLS + 1)
        self._measured = asyncio.Event()

    async def hold(self) -> None:
        await self._arrived.wait()
        await self._measured.wait()

    async def megabytes_each(self, run_one: Callable[[], Awaitable[object]]) -> float:
        before = proportional_megabytes(os.getpid())
        cells = asyncio.gather(*(run_one() for _ in range(CELLS)))
        await self._arrived.wait()
        growth = proportional_megabytes(os.getpid()) - before
        self._measured.set()
        await cells
        return growth / CELLS


async def measure() -> None:
    crowd = Crowd()
    async with Runtime([crowd.hold], isolation="full") as runtime:
        await runtime.run("1")
        ours = await crowd.megabytes_each(lambda: runtime.run("await tools.hold()"))

    crowd = Crowd()
    async with fastest_monty(max_processes=CELLS) as pool:

        async def wait_in_monty() -> None:
            async with pool.checkout() as session:
                await session.feed_run("await hold()", external_lookup={"hold": crowd.hold})

        theirs = await crowd.megabytes_each(wait_in_monty)

    header("Memory", "codemode", "Monty", "Ratio")
    row(
        f"Each of {CELLS:,} waiting cells",
        f"{ours:.2f} MB",
        f"{theirs:.2f} MB",
        f"{ours / theirs:.2f}",
    )
