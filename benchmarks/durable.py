"""What pausing, resuming and storage cost, beside the same calls run once in memory."""

import asyncio
import os
import statistics
import tempfile
import time

from harness import header, row
from memory import children_of

from codemode import Runtime, tool

CALLS = "for (let n = 0; n < 1000; n++) await tools.double({value: n});"
ROUNDS = 5
PAUSED_CELLS = 100


async def double(value: int) -> int:
    return 2 * value


@tool(approval=True)
async def refund() -> str:
    return "refunded"


async def run_and_resume(runtime: Runtime) -> tuple[float, float]:
    async with runtime.session() as session:
        began = time.perf_counter()
        paused = await session.exec(f"{CALLS} tools.refund()")
        middle = time.perf_counter()
        result = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        assert result.value == "refunded"
        return (middle - began) * 1000, (time.perf_counter() - middle) * 1000


async def workers() -> int:
    await asyncio.sleep(0.5)  # For the launcher to reap and replace them.
    return sum(len(children_of(launcher)) for launcher in children_of(os.getpid()))


async def measure() -> None:
    header("After 1,000 sequential calls", "Resume", "First run", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        for title, storage in ("Memory", None), ("SQLite", f"sqlite:///{folder}/codemode.db"):
            async with Runtime([double, refund], storage=storage) as runtime:
                rounds = [await run_and_resume(runtime) for _ in range(ROUNDS)]
            first, resumed = map(statistics.median, zip(*rounds, strict=True))
            row(title, f"{resumed:.0f} ms", f"{first:.0f} ms", f"{resumed / first:.2f}")

    async with Runtime([refund]) as runtime, runtime.session() as session:
        idle = await workers()
        for _ in range(PAUSED_CELLS):
            assert (await session.exec("tools.refund()")).status == "paused"
        header("Processes", f"With {PAUSED_CELLS} paused cells", "With none")
        row("Workers", str(await workers()), str(idle))
