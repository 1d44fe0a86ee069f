import itertools
import runpy
import time
from pathlib import Path
from uuid import uuid4

import anyio
import pytest

from codemode import Tool, ToolContext, ToolError, tool
from codemode.testing.fuzzer import FuzzUsageError, fuzz

SHOP = Path(__file__).parents[2] / "examples" / "buggy_shop.py"
QUICK = {"seed": 0, "examples": 5, "timeout": 30}


class Bank:
    """Its ids are random, and it stamps each change with the time."""

    def __init__(self):
        self.accounts = {}
        self.hooks = {"reset": self.accounts.clear, "snapshot": lambda: self.accounts}

    async def open_account(self) -> dict[str, str]:
        self.accounts[id := str(uuid4())] = {"cents": 0}
        return {"id": id}

    def add(self, id, cents, *, to=None):
        if id not in self.accounts:
            raise ToolError("No such account.")
        balance = self.accounts[id]["cents"] if to is None else to
        self.accounts[id] = {"cents": balance + cents, "at": time.perf_counter()}

    def fuzz(self, *tools, **options):
        return fuzz([self.open_account, *tools], **QUICK | self.hooks | options)


@pytest.fixture
def bank():
    return Bank()


def kinds(report):
    return [(finding.tool, finding.kind) for finding in report.findings]


def test_a_finding_is_the_shortest_cell_and_reproduces_with_new_ids(bank, run_cell):
    async def close(account_id: str, reason: str) -> None:
        if account_id not in bank.accounts:
            raise ToolError("No such account.")
        del bank.accounts[account_id]["cents"]

    (finding,) = bank.fuzz(close).findings
    assert finding.cell.splitlines() == [
        "const account1 = await tools.open_account({});",
        'await tools.close({account_id: account1.id, reason: ""});',
        'await tools.close({account_id: account1.id, reason: ""})',
    ]
    calls = run_cell(finding.cell, [bank.open_account, close]).calls
    assert [call.status for call in calls] == ["ok", "ok", "aborted"]
    assert not bank.fuzz(close, steps=2).findings


@pytest.mark.parametrize("has_reset", [True, False])
def test_a_bare_id_is_followed_by_its_type_and_stays_a_variable(has_reset):
    tickets = set()

    def book() -> int:
        tickets.add(number := 10**12 + 7 * len(tickets))
        return number

    def punch(which: int) -> None:
        assert which not in tickets

    report = fuzz([book, punch], reset=tickets.clear if has_reset else None, **QUICK)
    cells = [finding.cell for finding in report.findings]
    assert cells == ["const book1 = await tools.book({});\nawait tools.punch({which: book1})"]


@pytest.mark.parametrize("has_reset", [True, False])
@pytest.mark.parametrize(
    ("claim", "kind"), [("read_only", "not_read_only"), ("idempotent", "not_idempotent")]
)
def test_a_false_claim_is_found_among_fresh_ids_and_times(bank, claim, kind, has_reset):
    @tool(**{claim: True})
    async def tip(account_id: str) -> None:
        bank.add(account_id, 1)

    report = bank.fuzz(tip, **{} if has_reset else {"reset": None})
    assert kinds(report) == [("tip", kind)]
    assert "['cents'] was" in report.findings[0].message
    assert "test_sequences.py, line" in report.findings[0].message


@pytest.mark.parametrize("has_reset", [True, False])
def test_true_claims_give_no_finding_and_fresh_values_a_note(bank, has_reset):
    keys = set()

    @tool(idempotent=True)
    async def empty(account_id: str) -> None:
        bank.add(account_id, 0, to=0)

    @tool(idempotent=True)
    async def tip_once(account_id: str, ctx: ToolContext) -> None:
        bank.add(account_id, ctx.call_id not in keys)
        keys.add(ctx.call_id)

    report = bank.fuzz(empty, tip_once, **{} if has_reset else {"reset": None})
    assert [each.status for each in report.tools] == ["passed"] * 3
    assert ("different snapshots" if has_reset else "With no `reset`") in str(report)


def test_a_reset_that_leaves_state_behind_is_told_of_and_blames_no_tool(bank):
    report = bank.fuzz(reset=lambda: None)
    assert not report.findings and "could not be checked" in str(report)


@pytest.mark.parametrize(("concurrency", "found"), [("cell", [("tip", "race")]), ("exclusive", [])])
def test_a_lost_update_is_a_race(bank, concurrency, found):
    @tool(concurrency=concurrency)
    def tip(account_id: str) -> None:
        balance = bank.accounts.get(account_id, {}).get("cents")
        time.sleep(0.003 * (balance is not None))
        bank.add(account_id, 1, to=balance)

    report = bank.fuzz(tip)
    assert kinds(report) == found
    for finding in report.findings:
        assert 'concurrency="exclusive"' in finding.message and "Promise.all" in finding.cell


@pytest.mark.parametrize(
    ("cents_back", "said"),
    [
        (lambda args: args["cents"], None),
        (lambda args: 1, "after its undo"),
        (lambda args: args["none"], "KeyError"),
    ],
)
def test_undo_must_restore_the_state(cents_back, said):
    till = {"cents": 0}

    def take_back(args, result, ctx):
        till["cents"] -= cents_back(args)

    @tool(undo=take_back, concurrency="exclusive")
    async def pay(cents: int = 5) -> None:
        till["cents"] += cents

    report = fuzz([pay], reset=lambda: till.update(cents=0), snapshot=lambda: till, **QUICK)
    assert kinds(report) == ([("pay", "bad_undo")] if said else []) and not report.notes
    for finding in report.findings:
        assert said in finding.message
        assert finding.cell == "await tools.pay({}) // Then undo this call."


@pytest.mark.parametrize("options", [{"callers": "model"}, {"callers": "cell"}, {"final": True}])
def test_who_may_call_a_tool_and_how_it_ends_are_no_findings(bank, options):
    @tool(undo=lambda args, result, ctx: bank.add(args["account_id"], -1), **options)
    async def tip(account_id: str) -> None:
        bank.add(account_id, 1)

    def balances():
        return {id: account["cents"] for id, account in bank.accounts.items()}

    report = bank.fuzz(tip, snapshot=balances)
    assert [each.status for each in report.tools] == ["passed"] * 2
    assert len(report.notes) == 1  # Of the random ids.


def test_a_call_is_not_blamed_for_the_one_that_it_overlaps():
    jar = []

    async def look(n: int) -> None: ...

    async def spill(n: int) -> None:
        jar.append(n)

    report = fuzz(
        [look, spill], reset=jar.clear, invariant=lambda: 100 not in jar, **QUICK | {"examples": 10}
    )
    assert [finding.cell for finding in report.findings] == ["await tools.spill({n: 100})"]


def test_either_order_of_two_calls_is_right():
    log, turns = [], itertools.cycle([0, 0.002, 0.002])

    async def note(n: int) -> None:
        await anyio.sleep(next(turns))
        log.append(n)

    report = fuzz([note], reset=log.clear, snapshot=lambda: log, **QUICK)
    assert (report.findings, report.notes) == ([], ())


def test_with_no_reset_a_finding_says_that_it_did_not_reproduce():
    jar = []

    def put() -> None:
        jar.append(1)

    async def fits():
        return len(jar) < 3

    report = fuzz([put], invariant=fits, **QUICK)
    (finding,) = report.findings
    assert (finding.kind, finding.reproduced) == ("invariant", False)
    assert "did not reproduce" in finding.message and "stayed broken" in report.notes[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"invariant": lambda: False}, "fails before any call"),
        ({"reset": lambda: 1 / 0}, r"reset\(\) raised ZeroDivisionError"),
        ({"snapshot": {}}, "snapshot must be a function"),
        ({"steps": 0}, "steps must be a positive"),
    ],
)
def test_a_wrong_hook_is_a_mistake_in_usage(bank, options, message):
    with pytest.raises(FuzzUsageError, match=message):
        bank.fuzz(**options)
    assert not bank.accounts


def test_the_example_shop_has_findings_that_need_five_calls():
    shop = runpy.run_path(str(SHOP))
    tools = [each for each in shop.values() if isinstance(each, Tool)]
    only = ["create_cart", "add_item", "checkout", "cancel_order", "refund"]
    hooks = {name: shop[name] for name in ("reset", "invariant")}
    report = fuzz(tools, only=[*only, "list_products"], **QUICK | hooks | {"examples": 20})
    (finding,) = (each for each in report.findings if each.tool == "refund")
    assert [line.split("tools.")[1].split("(")[0] for line in finding.cell.splitlines()] == only
