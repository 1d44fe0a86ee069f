"""Search by meaning over 10,000 tools, beside BM25 alone.

The first run downloads the model and embeds the tools, which takes minutes.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from functools import partial

from catalog import TOOLS, definitions, handle, search
from harness import Work, header, medians, row

from codemode import Runtime, Tool

BEST = "service42__merge_branch"


def runtime_for(ranker: str, made: list) -> Runtime:
    tools = [Tool(*definition, handle) for definition in made]
    if ranker == "bm25":
        return Runtime(tools)
    from codemode.search import Semantic  # Here, so that loading it is timed.

    return Runtime(tools, search=Semantic(wait_seconds=None))


async def first_answer(ranker: str) -> None:
    made = definitions()
    began, cpu = time.perf_counter(), time.process_time()
    async with runtime_for(ranker, made) as runtime:
        assert runtime.description and await search(runtime.session()) == BEST
        print((time.perf_counter() - began) * 1000, (time.process_time() - cpu) * 1000)


def in_new_process(ranker: str) -> list[float]:
    runs = [subprocess.check_output([sys.executable, __file__, ranker]).split() for _ in range(5)]
    return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]


async def cpu_time(work: Work) -> float:
    began = time.process_time()
    for _ in range(50):
        await work()
    return (time.process_time() - began) * 1000 / 50


async def measure() -> None:
    made = definitions()
    async with runtime_for("semantic", made) as mixed, runtime_for("bm25", made) as plain:
        searches = [partial(search, runtime.session()) for runtime in (mixed, plain)]
        later = await medians(searches, expect=BEST, rounds=5, in_a_row=20)
        later_cpu = [await cpu_time(each) for each in searches]
    wall, cpu = zip(in_new_process("semantic"), in_new_process("bm25"), strict=True)

    header(f"{TOOLS:,} tools, with a warm cache", "By meaning", "BM25", "Ratio")
    for title, (ours, theirs) in (
        ("In a new process: start, describe and answer a search", wall),
        ("The host's CPU time for that", cpu),
        ("Later searches", later),
        ("The host's CPU time for one", later_cpu),
    ):
        row(title, f"{ours:.1f} ms", f"{theirs:.1f} ms", f"{ours / theirs:.2f}")


if __name__ == "__main__":
    asyncio.run(first_answer(sys.argv[1]))
