"""The processor time of an empty cell, beside the least that a process for each could cost."""

import resource
import statistics
import subprocess
import sys
from pathlib import Path

import _quickjs
from harness import header, row

CELLS, ROUNDS = 300, 5
ON_CODEMODE = """
import asyncio, sys
from codemode import Runtime
async def main():
    async with Runtime(isolation="full") as runtime:
        for _ in range(int(sys.argv[1])):
            assert (await runtime.run("1")).value == 1
asyncio.run(main())
"""
BARE_FORK = f"""
import os, sys
sys.path.append({str(Path(_quickjs.__file__).parent)!r})
import _quickjs
context = _quickjs.Context()
for _ in range(int(sys.argv[1])):
    if not (pid := os.fork()):
        os._exit(context.eval("1") - 1)
    assert os.waitpid(pid, 0)[1] == 0
"""


def spent(arguments: list[str], cells: int) -> tuple[float, int]:
    """Seconds and page faults, of a program and all the processes that it starts."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, *arguments, str(cells)], check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return seconds, after.ru_minflt - before.ru_minflt


def per_cell(*arguments: str) -> list[float]:
    many, one = spent([*arguments], CELLS + 1), spent([*arguments], 1)
    return [(more - less) / CELLS for more, less in zip(many, one, strict=True)]


async def measure() -> None:
    rounds = [per_cell("-c", ON_CODEMODE) + per_cell("-S", "-c", BARE_FORK) for _ in range(ROUNDS)]
    ours, our_faults, bare, bare_faults = map(statistics.median, zip(*rounds, strict=True))
    header("For one empty cell", "Host, launcher and worker", "A bare fork", "Ratio")
    row("Processor time", f"{ours * 1000:.2f} ms", f"{bare * 1000:.2f} ms", f"{ours / bare:.2f}")
    row("Page faults", f"{our_faults:.0f}", f"{bare_faults:.0f}", f"{our_faults / bare_faults:.2f}")
