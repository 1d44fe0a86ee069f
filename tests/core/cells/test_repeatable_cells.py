from datetime import datetime

import pytest
from support import TOOLS

from codemode import Limits, Runtime

pytestmark = pytest.mark.anyio

NEW_YEAR = datetime(2030, 1, 1)
SLEEP = "const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms, 'timer'));"


async def test_a_seed_repeats_a_sessions_randomness_cell_by_cell():
    async def draws(session):
        return [(await session.exec("[Math.random(), crypto.randomUUID()]")).value for _ in "12"]

    async with Runtime() as runtime:
        first, again, other = [await draws(runtime.session(seed=seed)) for seed in (0, 0, 1)]
    assert first == again
    assert len({part for draw in first + other for part in draw}) == 8


async def test_a_back_off_of_hours_runs_on_the_virtual_clock():
    source = """
        for (let hours = 1; hours <= 4; hours *= 2) {
          await tools.fail({message: "busy"}).catch(() => sleep(hours * 3600_000));
        }
        const began = Date.now();
        while (Date.now() - began < 5) {}
        new Date()"""
    async with Runtime(TOOLS) as runtime:
        result = await runtime.session(virtual_clock=NEW_YEAR).exec(SLEEP + source)
    assert result.value == "2030-01-01T07:00:00.005Z"


async def test_on_the_virtual_clock_a_call_beats_a_timer_unless_it_hangs():
    source = """[await Promise.race([tools.echo({value: "call"}), sleep(1)]),
                 await Promise.race([tools.hang(), sleep(3600_000)])]"""
    async with Runtime(TOOLS, limits=Limits(linger_seconds=0)) as runtime:
        result = await runtime.session(virtual_clock=NEW_YEAR).exec(SLEEP + source)
    assert result.value == ["call", "timer"]
