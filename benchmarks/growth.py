"""How the time of a job grows with its size."""

from collections.abc import Awaitable, Callable
from decimal import Decimal
from functools import partial
from typing import Any

from harness import header, medians, row
from pydantic import BaseModel
from workload import ROWS, double

from codemode import Runtime, tool

Job = Callable[[Runtime, int], Awaitable[Any]]


async def some_rows(count: int) -> list[dict[str, object]]:
    return (ROWS * (count // len(ROWS) + 1))[:count]


class Invoice(BaseModel):
    customer: str
    total: Decimal


INVOICES = [Invoice(customer=f"Zoë {n}", total=Decimal(n) / 4) for n in range(20_000)]


async def invoices(count: int) -> list[Invoice]:
    return INVOICES[:count]


async def book(rows: list[Invoice]) -> int:
    return len(rows)


async def notes(count: int) -> str:
    return "注文は明日届きます。" * count


@tool(approval=True)
async def refund(order: int) -> int:
    return order


def cell(source: str) -> Job:
    async def run(runtime: Runtime, size: int) -> Any:
        return (await runtime.run(f"const N = {size}; {source}")).value

    return run


async def approvals(runtime: Runtime, size: int) -> Any:
    """The cell pauses at each, and is resumed at once."""
    async with runtime.session() as session:
        loop = f"for (let order = 0; order < {size}; order++) await tools.refund({{order}}); 1"
        result = await session.exec(loop)
        for _ in range(size):
            result = await session.resume(result.cell_id, approve=[result.approvals[0].id])
        return result.value


async def declarations(runtime: Runtime, size: int) -> Any:
    return (await runtime.run("".join(f"const v{n} = {n};\n" for n in range(size)) + "v1")).value


JOBS: list[tuple[str, Job, int]] = [
    (
        "Sequential calls",
        cell("for (let n = 0; n < N; n++) await tools.double({value: n}); 1"),
        1000,
    ),
    (
        "Calls at once",
        cell("await Promise.all(Array.from({length: N}, (_, n) => tools.double({value: n}))); 1"),
        1000,
    ),
    ("Rows in a result", cell("(await tools.some_rows({count: N})).length / N"), 10_000),
    ("Models in a result", cell("(await tools.invoices({count: N})).length / N"), 2000),
    (
        "Models in an argument",
        cell("await tools.book({rows: Array(N).fill({customer: 'Zoë', total: '1.50'})}) / N"),
        2000,
    ),
    ("Japanese text in a result", cell("+(await tools.notes({count: N})).endsWith('。')"), 20_000),
    ("Rows of CSV", cell("CSV.parse('id,name\\n' + '1,Zoë\\n'.repeat(N)).length / N"), 5000),
    ("Items of YAML", cell("YAML.parse('- {id: 1, name: Zoë}\\n'.repeat(N)).length / N"), 2000),
    ("Lines of output", cell("for (let n = 0; n < N; n++) text('line ' + n); 1"), 10_000),
    ("Approvals in a loop, each answered at once", approvals, 30),
    ("`const` declarations", declarations, 3000),
]


async def measure() -> None:
    header("Ten times the job", "Size", "Time", "Ten times the size", "Ratio")
    async with Runtime(
        [double, some_rows, invoices, book, notes, refund], isolation="full"
    ) as runtime:
        for title, job, size in JOBS:
            contenders = [partial(job, runtime, count) for count in (size, 10 * size)]
            small, large = await medians(contenders, expect=1, rounds=5)
            row(title, f"{size:,}", f"{small:.0f} ms", f"{large:.0f} ms", f"{large / small:.1f}")
