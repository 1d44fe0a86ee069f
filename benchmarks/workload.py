"""The tools that the benchmarks call, and how a cell is run on codemode and on Monty."""

import asyncio
import os
from typing import Any, NamedTuple

from pydantic_monty import AsyncMonty
from typing_extensions import TypedDict

from codemode import Runtime, Session

ROWS = [
    {"id": n, "customer": f"customer {n % 97}", "total": n % 500 + 0.5, "paid": n % 3 == 0}
    for n in range(20_000)
]
TEXT = "".join(
    f"2026-03-{n % 28 + 1:02} {'INFO ' if n % 50 else 'ERROR'} request {n:06} "
    f"took {n % 997:3} ms on the third shard\n"
    for n in range(62_000)
)


class Line(TypedDict):
    sku: str
    count: int


class Order(TypedDict):
    id: int
    lines: list[Line]


async def double(value: int) -> int:
    return 2 * value


async def rows() -> list[dict[str, Any]]:
    return ROWS


def halve(value: int) -> int:
    return value // 2


async def price(order: Order) -> dict[str, Any]:
    lines = [{"sku": line["sku"], "cents": 250 * line["count"]} for line in order["lines"]]
    return {"id": order["id"], "lines": lines, "totals": {"cents": sum(x["cents"] for x in lines)}}


async def save(rows: list[dict[str, Any]]) -> int:
    return len(rows)


async def log() -> str:
    return TEXT


TOOLS = [double, rows, halve, price, save, log]
_FOR_MONTY = {each.__name__: each for each in TOOLS}
_FOR_MONTY["halve"] = lambda value: asyncio.to_thread(halve, value)


class Job(NamedTuple):
    title: str
    javascript: str
    python: str
    answer: Any
    rounds: int
    in_a_row: int = 1


JOBS = [
    Job("Empty cell, 5 ms apart", "1", "1", 1, 15, in_a_row=20),
    Job(
        "1,000 sequential calls",
        "let sum = 0; for (let n = 0; n < 1000; n++) sum += await tools.double({value: n}); sum",
        "total = 0\nfor n in range(1000):\n    total += await double(value=n)\ntotal",
        999_000,
        9,
    ),
    Job(
        "1,000 calls at once",
        "const calls = Array.from({length: 1000}, (_, n) => tools.double({value: n}));"
        "(await Promise.all(calls)).reduce((a, b) => a + b)",
        "import asyncio\nsum(await asyncio.gather(*[double(value=n) for n in range(1000)]))",
        999_000,
        21,
    ),
    Job(
        "Filter a result of 20,000 rows",
        "(await tools.rows()).filter(row => row.paid && row.total > 250).length",
        "len([row for row in await rows() if row['paid'] and row['total'] > 250])",
        sum(row["paid"] and row["total"] > 250 for row in ROWS),
        11,
    ),
    Job(
        "300 sequential calls to a plain `def`",
        "let sum = 0; for (let n = 0; n < 300; n++) sum += await tools.halve({value: 2 * n}); sum",
        "total = 0\nfor n in range(300):\n    total += await halve(value=2 * n)\ntotal",
        44_850,
        9,
    ),
    Job(
        "500 at once, with nested values",
        "const lines = [{sku: 'a', count: 1}, {sku: 'b', count: 3}];"
        "const calls = Array.from({length: 500}, (_, id) => tools.price({order: {id, lines}}));"
        "(await Promise.all(calls)).reduce((sum, each) => sum + each.totals.cents, 0)",
        "import asyncio\nlines = [{'sku': 'a', 'count': 1}, {'sku': 'b', 'count': 3}]\n"
        "calls = [price(order={'id': n, 'lines': lines}) for n in range(500)]\n"
        "sum([each['totals']['cents'] for each in await asyncio.gather(*calls)])",
        500_000,
        15,
    ),
    Job(
        "Send 20,000 rows to a tool",
        "const row = (id) =>"
        "({id, customer: `customer ${id % 97}`, total: id + 0.5, paid: id > 9});"
        "await tools.save({rows: Array.from({length: 20000}, (_, id) => row(id))})",
        "await save(rows=[{'id': n, 'customer': f'customer {n % 97}', 'total': n + 0.5, "
        "'paid': n > 9} for n in range(20000)])",
        20_000,
        9,
    ),
    Job(
        f"Split and filter {len(TEXT) / 1e6:.1f} MB of text",
        "(await tools.log()).split('\\n').filter((line) => line.includes('ERROR')).length",
        "len([line for line in (await log()).split('\\n') if 'ERROR' in line])",
        TEXT.count("ERROR"),
        9,
    ),
    Job(
        "Print 2,000 lines",
        "for (let n = 0; n < 2000; n++) text(`line ${n}`); 1",
        "for n in range(2000):\n    print(f'line {n}')\n1",
        1,
        15,
    ),
]


def fastest_monty(**changes: Any) -> AsyncMonty:
    """Calls do not suspend a worker, and a worker for each core is started early and kept."""
    options = {
        "stream_async_calls": True,
        "min_processes": os.cpu_count(),
        "max_checkouts_per_worker": None,
    }
    return AsyncMonty(**options | changes)


async def on_codemode(runtime: Runtime, source: str) -> Any:
    return (await runtime.run(source)).value


async def in_session(session: Session, source: str) -> Any:
    return (await session.exec(source)).value


async def on_monty(pool: AsyncMonty, source: str) -> Any:
    printed: list[str] = []
    async with pool.checkout(limits={"max_suspensions": 10_000}) as session:
        return await session.feed_run(
            source, external_lookup=_FOR_MONTY, print_callback=lambda _, text: printed.append(text)
        )
