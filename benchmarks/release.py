"""An empty cell in a session, beside the same in another checkout, which `BASELINE` names."""

import os
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from harness import header, row

ROUNDS = 60
PROCESSES = 3  # Of each, since the layout of one's memory can favour it throughout.
# For each line that it reads, it prints the median time of ten cells.
TIMER = """
import asyncio, statistics, sys, time
from codemode import Runtime
async def timed(session):
    await asyncio.sleep(0.01)
    began = time.perf_counter()
    assert (await session.exec("1")).value == 1
    return time.perf_counter() - began
async def main():
    async with Runtime() as runtime, runtime.session() as session:
        for _ in sys.stdin:
            times = [await timed(session) for _ in range(10)]
            await asyncio.sleep(0.02)
            print(statistics.median(times) * 1000, flush=True)
asyncio.run(main())
"""


def start(checkout: Path) -> "subprocess.Popen[bytes]":
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-c", TIMER], cwd=checkout, stdin=pipe, stdout=pipe, bufsize=0
    )


def milliseconds(timer: "subprocess.Popen[bytes]") -> float:
    assert timer.stdin and timer.stdout
    timer.stdin.write(b"\n")
    return float(timer.stdout.readline())


async def measure() -> None:
    if not (baseline := os.environ.get("BASELINE")):
        print("\nRelease: skipped. It needs BASELINE, the folder of a checkout to compare with.")
        return
    if not Path(baseline, "codemode").is_dir():
        sys.exit(f"BASELINE must be a checkout of codemode, and {baseline} is not.")
    times = []
    for _ in range(PROCESSES):
        with ExitStack() as stack:
            checkouts = Path(__file__).parents[1], Path(baseline)
            timers = [stack.enter_context(start(checkout)) for checkout in checkouts]
            times += [list(map(milliseconds, timers)) for _ in range(ROUNDS // PROCESSES + 1)][1:]
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    header("With the defaults", "This checkout", "The baseline", "Ratio")
    row("An empty cell in a session", f"{ours:.2f} ms", f"{theirs:.2f} ms", f"{ours / theirs:.2f}")
