"""What `recall()` and kept variables cost a cell, beside the same cell without them."""

from functools import partial
from typing import Any

from harness import header, medians, row

from codemode import Runtime, Session

ROWS = "Array.from({length: 20000}, (_, id) => ({id, customer: `customer ${id}`, paid: true}))"
TEN_MEGABYTES = "".join(
    f"const part{n} = Array.from({{length: 1000}}, (_, id) => ({{id, text: 'x'.repeat(1000)}}));"
    for n in range(10)
)


async def value_of(session: Session, source: str) -> Any:
    return (await session.exec(source)).value


async def measure() -> None:
    header("Cell", "Time", "Beside", "Time", "Ratio")
    async with Runtime() as runtime:
        plain, storing = runtime.session(), runtime.session()
        full, rows = runtime.session(keep_variables=True), runtime.session(keep_variables=True)
        await full.exec(TEN_MEGABYTES)
        await rows.exec(f"const rows = {ROWS}")
        await storing.exec(f"store('rows', {ROWS})")
        assert await value_of(full, "part0.length + part9.length") == 2000

        async def throwaway() -> Any:  # It records nothing for `recall()`.
            return (await runtime.run("1")).value

        empty = [partial(value_of, session, "1") for session in (plain, full)]
        alone, default, keeping = await medians(
            [throwaway, *empty], expect=1, rounds=25, in_a_row=20
        )
        kept, stored = await medians(
            [
                partial(value_of, rows, "rows.length"),
                partial(value_of, storing, "load('rows').length"),
            ],
            expect=20_000,
            rounds=9,
        )
    for title, time, other, beside in [
        ("Empty, in a session", default, "`runtime.run`, which has no `recall()`", alone),
        ("Empty, with 10 MB of untouched variables", keeping, "no kept variables", default),
        ("Reads a variable of 20,000 rows", kept, "`load()`", stored),
    ]:
        row(title, f"{time:.2f} ms", other, f"{beside:.2f} ms", f"{time / beside:.2f}")
