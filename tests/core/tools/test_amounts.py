"""Amounts arrive as strings, which JavaScript would join, and order as text."""

import random
from decimal import Decimal

import pytest
from typing_extensions import TypedDict

from codemode import tool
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
    pair = Decimal(70), Decimal(25), Decimal("100.00").normalize()
    return {
        "rows": [{"amount": Decimal("10.00")}, {"amount": "9.50"}],
        "csv": "10.005,2",
        "pair": pair,
    }


@pytest.fixture(scope="module")
def runtime():
    with Runtime([prices, invoices, untyped]) as runtime:
        yield runtime


READ = (
    "const [a, b, c] = await tools.prices(), [i, j] = await tools.invoices();\n"
    "const {rows, csv, pair} = await tools.untyped();\n"
)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("a + b", 'join them as "105.50"'),
        ("a + c", '"109"'),
        ("i.total + j.total", '"1200300"'),
        ("pair[0] + pair[1]", '"7025"'),
        ("pair[2] + 1", '"1E+21"'),
        ("rows.reduce((sum, row) => sum + row.amount, 0)", '"010.00"'),
        (
            "const by = {'e-u': 5}; for (const row of rows) by['e-u'.trim()] += row.amount",
            '"510.00"',
        ),
        ("let total = 0; total += c", '"09"'),
        ("let left: string = b; try { left += 1 } catch {}", '"5.501"'),
        ("({fee: 2, paid: b + 2 * 3})", '"5.506"'),
        ("const [row] = CSV.parse('net,tax\\n12,5.50'); row.net + row.tax", '"125.50"'),
        ("5 + Decimal(19).toFixed(2)", '"519.00"'),
        ("if (a < b) text('cheaper')", '"10" and "5.50" would be compared as text'),
        ("rows.filter((row) => row.amount >= '9')", '"10.00" and "9"'),
        ("[Decimal(90), Decimal(100)].sort()", '"100" and "90"'),
        ("Decimal('2.567').round(2)", "toDecimalPlaces(2)"),
        ("'5' + Decimal(b)", "Operators would round"),
        ("[c, null, a].sort()", '"10" and "9"'),
        ("rows.sort((x, y) => x.amount.localeCompare(y.amount))", "compared as text"),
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
        (
            "const d = Decimal(b); ['Total: ' + d + ' of ' + d, Number(d)]",
            ["Total: 5.5 of 5.5", 5.5],
        ),
        ("new Intl.NumberFormat('de-DE').format(Decimal(b))", "5,5"),
        ("[b, b].map(Decimal.round).join()", "6,6"),
        ("i.year + i.month", "202612"),
        ("[b < c, [c, b].sort(), [i.year, '3'].sort()]", [True, ["5.50", "9"], ["2026", "3"]]),
        ("let field = ''; for (const digit of csv.slice(0, 6)) field += digit; field", "10.005"),
        ("const x = +c, lo = +b; [lo <= x < lo, x > lo < x]", [True, True]),
        ("let n = 0; const o = {get v() { n++; return {x: i.year} }}; o.v.x += i.month; n", 1),
        ("`${(p, q) => { p += q; return p + q <= q }}`", "(p, q) => { p += q; return p + q <= q }"),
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


def test_a_whole_amount_is_known_on_another_replica(tmp_path):
    tools, storage = [invoices, tool(prices, approval=True)], f"sqlite:///{tmp_path}/db"
    source = "const all = await tools.invoices(); store('all', all); await tools.prices();"
    with Runtime(tools, storage=storage) as runtime:
        paused = runtime.session("s").exec(source + "all[0].total + all[1].total")
    with Runtime(tools, storage=storage) as runtime:
        resumed = runtime.session("s").resume(paused.cell_id, approve=[paused.approvals[0].id])
    with Runtime(tools, storage=storage) as runtime:
        loaded = runtime.session("s").exec("load('all')[0].total + 1")
    assert '"1200300"' in resumed.error.message and '"12001"' in loaded.error.message


def expression(choose, depth):
    if not depth:
        return choose(
            [
                "n",
                "s",
                "o.p",
                "o['q']",
                "f()",
                "Number(n)",
                "'t'",
                "3",
                "null",
                "[s]",
                "n++",
                "`${n + n}`",
            ]
        )
    a, b = expression(choose, depth - 1), expression(choose, choose(range(depth)))
    operator = choose(
        ["+", "+", "<", ">", ">=", "<=", ">>", "-", "*", "==", "&&", "<<", ",", "/* c */ +\n"]
    )
    forms = [f"({a})", f"-({a})", f"await {a}", f"(o.p += {a})", f"typeof {a}", f"{a} ? ({b}) : s"]
    return choose([f"{a} {operator} {b}"] * 9 + forms)


def test_the_checks_change_no_other_value(runtime):
    choose = random.Random(0).choice
    for _ in range(30):
        parts = [f"String(({expression(choose, 4)}))" for _ in range(20)]
        start = "let [n, s, o] = [2, 'x', {p: 1, q: 'y'}]; const f = () => n++;"
        source = f"{start} [{', '.join(parts)}, n, o]"
        plain, checked = runtime.run(source), runtime.run(f"/* tools, Decimal */ {source}")
        assert plain.success and checked.value == plain.value, source
