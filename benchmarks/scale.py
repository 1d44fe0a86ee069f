"""Cells a second and the time to a first result, beside Monty."""

import asyncio
import statistics
import sys
import time
from functools import partial

from harness import Work, header, medians, row
from workload import fastest_monty, on_codemode, on_monty

from codemode import Runtime

CELLS, AT_ONCE = 1000, 8
DOUBLE = """
def double(value: int) -> int:
    return 2 * value
"""
FIRST_RESULT = {
    "From `python` starting to a first result": """
import codemode
print(codemode.run("tools.double({value: 21})", [double]).value, flush=True)
""",
    "The same, with a `Runtime` of one's own": """
from codemode.sync import Runtime
with Runtime([double]) as runtime:
    print(runtime.run("tools.double({value: 21})").value, flush=True)
""",
}
MONTYS_FIRST_RESULT = """
from pydantic_monty import Monty
with Monty() as pool, pool.checkout() as session:
    print(session.feed_run("double(21)", external_lookup={"double": double}), flush=True)
"""


async def many(work: Work) -> None:
    async def one_after_another() -> None:
        for _ in range(CELLS // AT_ONCE):
            assert await work() == 1

    await asyncio.gather(*(one_after_another() for _ in range(AT_ONCE)))


async def first_result(program: str) -> float:
    """From starting `python`, in milliseconds."""
    began = time.perf_counter()
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", DOUBLE + program, stdout=-1
    )
    assert await process.stdout.readline() == b"42\n"
    elapsed = time.perf_counter() - began
    await process.wait()
    return elapsed * 1000


async def measure() -> None:
    header("Scale", "codemode", "Monty", "Ratio of times")
    async with Runtime(isolation="full") as runtime, fastest_monty() as pool:
        cells = partial(on_codemode, runtime, "1"), partial(on_monty, pool, "1")
        ours, theirs = await medians([partial(many, c) for c in cells], expect=None, rounds=3)
        rates = (f"{CELLS / elapsed * 1000:,.0f}" for elapsed in (ours, theirs))
        row(f"Empty cells a second, {AT_ONCE} at a time", *rates, f"{ours / theirs:.2f}")

    programs = *FIRST_RESULT.values(), MONTYS_FIRST_RESULT
    starts = [[await first_result(program) for program in programs] for _ in range(11)]
    *medians_of_ours, theirs = map(statistics.median, zip(*starts, strict=True))
    for title, ours in zip(FIRST_RESULT, medians_of_ours, strict=True):
        row(title, f"{ours:.0f} ms", f"{theirs:.0f} ms", f"{ours / theirs:.2f}")
