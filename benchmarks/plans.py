"""What a plan costs, beside the run that it foresees."""

import statistics
import time

from harness import header, row

from codemode import Runtime, tool

CALLS = 1000
SOURCE = f"for (let id = 0; id < {CALLS}; id++) await tools.refund({{id, amount: 5}}); 'done'"


async def refund(id: int, amount: int) -> int:
    return id


async def measure() -> None:
    header(
        f"A loop of {CALLS:,} approvals", "Plan", "Its resume", "Ratio", "Asking nobody", "Ratio"
    )
    rounds = []
    async with Runtime([tool(refund, approval=True)]) as asking, Runtime([refund]) as trusting:
        for _ in range(5):
            session = asking.session()
            cell = (await session.exec(SOURCE)).cell_id
            began = time.perf_counter()
            ids = [approval.id for approval in (await session.plan(cell)).approvals]
            planned = time.perf_counter()
            resumed = await session.resume(cell, approve=ids)
            ran = time.perf_counter()
            alone = await trusting.session().exec(SOURCE)
            rounds.append((planned - began, ran - planned, time.perf_counter() - ran))
            if (len(ids), resumed.value, alone.value) != (CALLS, "done", "done"):
                raise AssertionError(resumed.text)
    plan, resume, free = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    beside = (text for each in (resume, free) for text in (f"{each:.0f} ms", f"{plan / each:.2f}"))
    row("In memory", f"{plan:.0f} ms", *beside)
