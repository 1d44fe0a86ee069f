"""However cells, waits, cancellations, provider changes and kills interleave, the books balance."""

import asyncio
import logging
from pathlib import Path

import anyio
import plans
import pytest
import trio
from hypothesis import example, given, settings
from hypothesis import strategies as st
from machine import Machine
from support import children, eventually, is_running
from witness import Witness

from codemode import Limits, Runtime

pytestmark = pytest.mark.anyio

LIMITS = st.builds(
    Limits,
    max_concurrent_calls=st.sampled_from([2, 64]),
    max_live_cells=st.sampled_from([16, 2]),
    linger_seconds=st.sampled_from([30, 0.01, 0]),
)


def tasks():
    """Unlike anyio's own list, this has trio's system tasks, which is what cells run in."""
    if asyncio._get_running_loop():
        return asyncio.all_tasks()
    found = [trio.lowlevel.current_root_task()]
    for task in found:
        found += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return set(found)


def sockets():
    return {path.name for path in Path("/proc/self/fd").iterdir() if path.is_socket()}


def scripted(plan, *actions, **limits):
    """A corner that a quick run may not reach by chance."""
    steps = [(action, "settle") for action in [("exec", 0, plan, 30, None), *actions]]
    return example(steps=steps, limits=Limits(**limits), slow_listener=False, walks_away=False)


HOLDS = plans.Batch(["held"] * 3, is_awaited=True, yields_first=True)
FORGETS = plans.Batch(["held"] * 3, is_awaited=False, yields_first=False)


@scripted(plans.Plan([HOLDS] * 12, "return"), *[("interrupt", 0)] * 2)
@scripted(plans.Plan([FORGETS], "throw"), max_concurrent_calls=1)
@settings(max_examples=settings.default.max_examples // 7)
@given(steps=plans.steps, limits=LIMITS, slow_listener=st.booleans(), walks_away=st.booleans())
async def test_the_books_balance(caplog, steps, limits, slow_listener, walks_away):
    caplog.clear()
    strangers, tasks_before, sockets_before = set(children()), tasks(), sockets()
    witness = Witness()
    with anyio.fail_after(20):
        async with (
            Runtime(witness.tools(), providers=[witness], limits=limits) as runtime,
            anyio.create_task_group() as group,
        ):
            machine = Machine(runtime, witness, group, strangers, slow_listener=slow_listener)
            try:
                for (name, *arguments), pace in steps:
                    await getattr(machine, name)(*arguments)
                    await machine.pause(pace)
                await (machine.walk_away() if walks_away else machine.drain())
                for launcher in set(children()) - strangers:
                    machine.processes.update(children(launcher))
            finally:
                witness.release_all()

    assert set(children()) <= strangers
    assert sockets() <= sockets_before
    await eventually(lambda: not witness.in_threads & set(witness.running.copy()))
    await eventually(lambda: tasks() <= tasks_before)
    await eventually(lambda: not any(map(is_running, machine.processes)))
    machine.check()
    errors = [record for record in caplog.records if record.levelno >= logging.ERROR]
    assert not [record for record in errors if "'panic' panicked" not in record.getMessage()]
