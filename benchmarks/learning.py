"""What `learn_types` adds to calls, in the host's CPU time."""

import statistics
import time
from typing import Any

from harness import header, row

from codemode import Runtime, Session

ROUNDS = 51
ROWS = [
    {"id": n, "name": f"Customer {n}", "total": n * 1.5, "tags": ["new"], "owner": {"id": n}}
    for n in range(10_000)
]


async def one_row():
    return ROWS[0]


async def many_rows():
    return ROWS


async def direct_calls(session: Session) -> Any:
    for _ in range(100):
        call = await session.call("one_row")
    return call


def cell(source: str) -> Any:
    return lambda session: session.exec(source)


WORK = {
    "100 calls in a row": cell("for (let i = 0; i < 100; i++) await tools.one_row(); 1"),
    "100 calls at once": cell("await Promise.all([...Array(100)].map(() => tools.one_row())); 1"),
    "100 direct calls": direct_calls,
    "A result of 10,000 rows": cell("(await tools.many_rows()).length"),
}


async def measure() -> None:
    header("Learning types", "On", "Off", "Ratio")
    tools = [one_row, many_rows]
    async with Runtime(tools, learn_types=True) as on, Runtime(tools) as off:
        for title, work in WORK.items():
            await compare(title, work, [(on.session(), off.session())] * ROUNDS)
        for title, name in (("one row", "one_row"), ("10,000 rows", "many_rows")):
            fresh = [(on.session(), off.session()) for _ in range(ROUNDS)]
            await compare(
                f"A session's first call: {title}", cell(f"await tools.{name}(); 1"), fresh
            )


async def compare(title: str, work: Any, rounds: list[tuple[Session, Session]]) -> None:
    samples: tuple[list[float], list[float]] = [], []
    for sessions in rounds:
        for session, times in zip(sessions, samples, strict=True):
            began = time.process_time()
            assert (await work(session)).success
            times.append((time.process_time() - began) * 1000)
    on, off = map(statistics.median, samples)
    row(title, f"{on:.2f} ms", f"{off:.2f} ms", f"{on / off:.2f}")
