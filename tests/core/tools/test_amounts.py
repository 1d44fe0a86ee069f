"""Amounts arrive as strings, which JavaScript would join, and order as text."""

from decimal import Decimal

import pytest
from typing_extensions import TypedDict

from codemode.sync import Runtime


class Invoice(TypedDict):
    total: Decimal
    year: str
    month: str


def prices() -> list[Decimal]:
    return [Decimal("10"), Decimal("5.50"), Decimal("9")]


def invoices() -> list[Invoice]:
    return [{"total": Decimal(n), "year": "2026", "month": "12"} for n in (1200, 300)]


def untyped():
    return {"rows": [{"amount": Decimal("10.00")}, {"amount": "9.50"}], "csv": "10.005,2"}


@pytest.fixture(scope="module")
def runtime():
    with Runtime([prices, invoices, untyped]) as runtime:
        yield runtime


READ = (
    "const [a, b, c] = await tools.prices(), [i, j] = await tools.invoices();\n"
    "const {rows, csv} = await tools.untyped();\n"
)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a + b", '"10" + "5.50" would join them as "105.50"'),
        ("a + c", 'join them as "109"'),
        ("i.total + j.total", 'join them as "1200300"'),
        ("rows.reduce((sum, row) => sum + row.amount, 0)", '0 + "10.00"'),
        ("const by = {x: 0}; for (const row of rows) by['x'] += row.amount", '0 + "10.00"'),
        ("let left: string = b; left += 1", '"5.50" + 1'),
        ("({fee: 2, paid: b + 2 * 3})", '"5.50" + 6'),
        ("if (a < b) text('cheaper')", '"10" < "5.50" would compare them as text'),
        ("rows.filter((row) => row.amount >= '9')", '"10.00" >= "9"'),
        ("[c, a].sort()", '"10" before "9"'),
    ],
)
def test_what_would_be_wrong_is_refused(runtime, source, message):
    error = runtime.run(READ + source).error
    assert message in error.message and "Decimal" in error.message
    assert error.line == 3


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("Decimal.sum(a, b).toFixed(2)", "15.50"),
        ("[+a + +b, Number(a) + Number(b), a - b, a > 9]", [15.5, 15.5, 4.5, True]),
        (
            "['$' + b, b + ' EUR', `${a}${b}`, a + ',' + b]",
            ["$5.50", "5.50 EUR", "105.50", "10,5.50"],
        ),
        ("const unit = 'EUR'; b + unit", "5.50EUR"),
        ("i.year + i.month", "202612"),
        ("[b < c, [c, b].sort(), [i.year, '3'].sort()]", [True, ["5.50", "9"], ["2026", "3"]]),
        ("let field = ''; for (const digit of csv.slice(0, 6)) field += digit; field", "10.005"),
        ("let n = 0; const at = [1, 2]; at[n++] += n; return(n)+at[0]", 3),
    ],
)
def test_what_is_right_still_runs(runtime, source, value):
    assert runtime.run(READ + source).value == value


def test_an_amount_is_known_in_later_cells(runtime):
    with runtime.session(keep_variables=True) as session:
        session.exec(
            "const {rows} = await tools.untyped(), add = (a, b) => a + b; store('r', rows)"
        )
        assert "would join" in session.exec("add(1, rows[0].amount)").error.message
        assert "would join" in session.exec("1 + load('r')[1].amount").error.message
        assert session.exec("add(1, 2)").value == 3
