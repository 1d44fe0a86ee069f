"""Runs good and bad cells in many sessions, and checks that nothing goes wrong or grows.

python tests/soak/soak.py [--cells N] [--sessions N] [--backend trio]
"""

import argparse
import gc
import logging
import os
import random
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import anyio

sys.path.append(str(Path(__file__).parents[1]))

from soak_cells import (
    BAD,
    FILLS_THE_HOST,
    GOOD,
    HOSTILE,
    LIMITS,
    TOOLS,
    Crashed,
    Visitor,
    effects,
    workers,
)
from support import children, eventually, process_status

from codemode import Limits, Runtime
from codemode._core.sandbox.host.pool import SPARES

ROUNDS = 10
WARM_ROUNDS = 3
MAX_GROWTH_MB = 8
IDLE_THREADS = 8
"""Those that ran sync tools stay for ten seconds, so their number wavers."""
SPINNERS = 16
TICK_SECONDS = 0.005
HOSTILE_SESSIONS = 2
MAX_HOSTILE_SIZE = 200_000
HOST_MEMORY_FACTOR = 6
"""How many times `memory_bytes` one cell may make the host grow."""


class Holdings(NamedTuple):
    megabytes: float
    descriptors: int
    threads: int
    processes: int

    @classmethod
    async def when_idle(cls):
        await eventually(lambda: len(workers()) <= SPARES)
        gc.collect()
        megabytes = int(process_status(os.getpid())["VmRSS"].split()[0]) / 1000
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        return cls(megabytes, descriptors, threading.active_count(), len(children() + workers()))


class Soak:
    def __init__(self, runtime, sessions, seed):
        self._visitors = [Visitor(runtime, f"session-{n}") for n in range(sessions)]
        self._random = random.Random(seed)
        self._kills = 0
        self.counts = Counter()
        self.stalls = Counter()
        """How often the event loop was late, by milliseconds."""

    async def round(self, cells):
        # Early enough for the launcher to be replaced before the round ends.
        self._kill_at = self.counts["cells"] + self._random.randrange(cells // 2)
        async with anyio.create_task_group() as watching:
            watching.start_soon(watch_the_loop, self.stalls)
            async with anyio.create_task_group() as visiting:
                for visitor in self._visitors:
                    visiting.start_soon(self._visit, visitor, cells // len(self._visitors))
            watching.cancel_scope.cancel()
        for visitor in self._visitors:  # Or the journals of paused cells would be kept for days.
            await visitor.session.delete()
            visitor.may_be_stored = {None}
        assert not effects, f"Calls ran after their cells had ended: {effects}"

    async def _visit(self, visitor, cells):
        for _ in range(cells):
            if self.counts["cells"] == self._kill_at:
                self._kill_launcher()
            self.counts["cells"] += 1
            is_bad = self._random.randrange(20) == 0
            kind = self._random.choice(BAD if is_bad else GOOD)
            token, kills = f"t{self.counts['cells']}", self._kills
            try:
                with anyio.fail_after(2 * LIMITS.wall_seconds):
                    await kind(visitor, token)
                self.counts[kind.__name__] += 1
            except Crashed:
                if self._kills == kills:
                    raise
                self.counts["died with the launcher"] += 1
            effects.pop(token, None)

    def _kill_launcher(self):
        (launcher,) = children()
        os.kill(launcher, signal.SIGKILL)
        self._kills += 1
        self.counts["launchers killed"] += 1


async def watch_the_loop(stalls):
    while True:
        began = time.perf_counter()
        await anyio.sleep(TICK_SECONDS)
        stalls[round((time.perf_counter() - began - TICK_SECONDS) * 1000)] += 1


async def beside_hostile_cells(runtime, size, rounds):
    """How late the loop is, and how long a good cell takes, in milliseconds."""
    stalls, times = Counter(), []

    async def run_hostile(seed):
        cells = list(HOSTILE.items()) * rounds
        random.Random(seed).shuffle(cells)
        limits = Limits(memory_bytes=max(4 << 20, 320 * size), linger_seconds=0)
        for source, due in cells:
            async with runtime.session(limits=limits) as session:
                result = await session.exec(f"const size = {size}; {source}")
            assert due in result.text, (source, result.text[:1000])

    async def run_good():
        while True:
            times.extend(await latencies(runtime, 0, 1))

    async with anyio.create_task_group() as watching:
        watching.start_soon(watch_the_loop, stalls)
        watching.start_soon(run_good)
        async with anyio.create_task_group() as hostile:
            for seed in range(HOSTILE_SESSIONS):
                hostile.start_soon(run_hostile, seed)
        watching.cancel_scope.cancel()
    return stalls.elements(), times


async def growth_in_one_cell(runtime, size):
    """The host's peak growth, as a multiple of the cell's `memory_bytes`."""
    limits = Limits(memory_bytes=350 * size, cpu_seconds=60, linger_seconds=0)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = process_status(os.getpid())["VmRSS"]
    async with runtime.session(limits=limits) as session:
        result = await session.exec(f"const size = {size}; {FILLS_THE_HOST}")
    assert result.success and result.calls[5].cut, result.error
    peak = process_status(os.getpid())["VmHWM"]
    return 1024 * (int(peak.split()[0]) - int(before.split()[0])) / limits.memory_bytes


async def latencies(runtime, spinners, samples):
    """Of a cell with one call, in milliseconds."""
    times = []
    async with runtime.session(limits=Limits(cpu_seconds=100, yield_seconds=100)) as session:
        for _ in range(spinners):
            await session.exec("yield_control(); for (;;) {}")
        for _ in range(samples):
            await anyio.sleep(0.02)
            began = time.perf_counter()
            assert (await session.exec("tools.in_thread({token: ''})")).success
            times.append((time.perf_counter() - began) * 1000)
    return times


def spread(values):
    ordered = sorted(values)
    shares = {"median": 0.5, "99th percentile": 0.99, "99.9th": 0.999, "longest": 1}
    return ", ".join(
        f"{name} {ordered[int(share * (len(ordered) - 1))]:.1f} ms"
        for name, share in shares.items()
    )


async def main(options):
    logging.getLogger("codemode").addFilter(lambda record: "'panic'" not in record.getMessage())
    logging.getLogger("codemode").addHandler(logged := _Kept())
    async with Runtime(TOOLS, limits=LIMITS, isolation="full") as runtime:
        soak, held, began = Soak(runtime, options.sessions, options.seed), [], time.monotonic()
        for number in range(1, ROUNDS + 1):
            await soak.round(options.cells // ROUNDS)
            held.append(await Holdings.when_idle())
            print(f"Round {number}, {time.monotonic() - began:.0f} s: {held[-1]}", flush=True)
        print("Counts:", dict(soak.counts))
        print("Event loop late by:", spread(soak.stalls.elements()))
        for spinners in 0, SPINNERS:
            times = await latencies(runtime, spinners, min(500, options.cells // 100))
            print(f"A good cell beside {spinners} spinning:", spread(times))
        size = min(MAX_HOSTILE_SIZE, options.cells * 10)
        growth = await growth_in_one_cell(runtime, 30_000)
        print(f"One cell grew the host by at most {growth:.1f} times its memory_bytes.")
        stalls, times = await beside_hostile_cells(runtime, size, 1 + options.cells // 10_000)
        print("Beside hostile cells, the loop is late by:", spread(stalls))
        print("A good cell beside them:", spread(times))

    assert growth <= HOST_MEMORY_FACTOR, growth
    warm, last = Holdings(*map(max, *held[:WARM_ROUNDS])), held[-1]
    assert last.megabytes <= warm.megabytes + MAX_GROWTH_MB, (warm, last)
    assert last.descriptors <= warm.descriptors and last.processes <= warm.processes, (warm, last)
    assert last.threads <= warm.threads + IDLE_THREADS, last
    assert not logged.messages and not children(), logged.messages
    print("No wrong result, no hang and no growth.")


class _Kept(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=100_000)
    parser.add_argument("--sessions", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--backend", choices=["asyncio", "trio"], default="asyncio")
    options = parser.parse_args()
    anyio.run(main, options, backend=options.backend)
