"""A value keeps its meaning on its way, or the call fails before its handler runs."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any, Literal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field, SerializeAsAny, computed_field, create_model
from typing_extensions import TypedDict

from codemode import Provider, Tool, sync, tool

ID = 1234567890123456789


class Stage(Provider):
    """Offers `give`, with a return type, and `take`, with a parameter's."""

    tools = ()

    def available_tools(self):
        return self.tools

    def run(self, source, kind=Any, result=None):
        self.taken = []

        async def give():
            return result

        async def take(value):
            self.taken.append(value)

        give.__annotations__, take.__annotations__ = {"return": kind}, {"value": kind}
        self.tools = (
            [tool(give), tool(take)]
            if isinstance(kind, dict) is False
            else [Tool("take", "", {"properties": kind}, lambda args, ctx: self.taken.append(args))]
        )
        return self.runtime.run(source)


@pytest.fixture(scope="module")
def stage():
    stage = Stage()
    with sync.Runtime(providers=[stage]) as stage.runtime:
        yield stage


@pytest.mark.parametrize(
    ("written", "kind", "expected"),
    [
        (f"{ID}", int, ID),
        (f"-{ID}", Any, -ID),
        (f"`{'${'}{ID}}}`", str, f"{ID}"),
        (f"JSON.parse('{{\"id\": {ID}}}').id", int, ID),
        (f"JSON.parse(' '.repeat(2000) + '[0.12345678901234567,{ID}]')[1]", int, ID),
        (f"JSON.parse(JSON.stringify([{ID}n]))[0] === {ID}", bool, True),
        ("6.02e23", Any, 6.02e23),
        ("2 ** 60", Any, 2.0**60),
        ("5 / 1000000000000000000", float, 5e-18),
        (f"{ID} * 1", float, float(ID)),
        ("Decimal.sum('0.1', 0.2).times(3)", Decimal, Decimal("0.9")),
        ("19.99", Decimal, Decimal("19.99")),
        ("new Date('2026-01-02')", date, date(2026, 1, 2)),
    ],
)
def test_it_arrives_exactly(stage, written, kind, expected):
    assert stage.run(f"await tools.take({{value: {written}}})", kind).error is None
    assert stage.taken == [expected] and type(stage.taken[0]) is type(expected)


class Options(BaseModel):
    dry_run: bool = False


@dataclasses.dataclass
class Filter:
    status: str | None = None


class Where(TypedDict, total=False):
    owner: str


class WithInit(Options):
    def __init__(self, **fields):
        super().__init__(**fields)


@pytest.mark.parametrize(
    ("written", "kind", "told"),
    [
        (f"Number('{ID}')", int, "BigInt"),
        (f"[parseInt('{ID}')]", list[int | float], "value[0]"),
        ("1e18", int, "BigInt"),
        (f"1, user_id: +'{ID}'", {"user_id": {"type": "number"}}, "BigInt"),
        ("0.1 * 3", Decimal, "rounded"),
        ("new Date('31/12/2025')", datetime | None, "Invalid Date"),
        ("'20260101'", datetime, "ISO date"),
        ("new Map([[1, 'a'], ['1', 'b']])", Any, "two keys"),
        ("{1: 'a', '01': 'b'}", dict[int, str], "two of its keys"),
        ("{dryRun: true}", Options, "value.dryRun is not a known field (did you mean dry_run?)"),
        ("{a: [{state: 'x'}]}", dict[str, list[Filter]], "value.a.0.state is not a known"),
        ("{ownr: 'ada'}", Where | None, "did you mean owner?"),
        ("{dryRun: true}", WithInit, "did you mean dry_run?"),
    ],
)
def test_it_is_refused_with_what_to_write(stage, written, kind, told):
    result = stage.run(f"await tools.take({{value: {written}}})", kind)
    assert told in result.error.message and stage.taken == []


class Account(BaseModel):
    user_name: str = Field("", serialization_alias="userName")
    options: Options = Options()

    @computed_field
    def initial(self) -> str:
        return self.user_name[:1]


class Lenient(BaseModel, extra="ignore"):
    id: int = 0


class Open(TypedDict):
    __pydantic_config__ = ConfigDict(extra="allow")
    id: int


def test_what_was_read_can_be_sent_back_and_a_type_may_take_unknown_fields(stage):
    account = Account(user_name="ada")
    stage.run("await tools.take({value: await tools.give()})", Account, account)
    assert stage.taken == [account]
    for kind, expected in (Lenient, Lenient(id=1)), (Open, {"id": 1, "more": 2}):
        stage.run("await tools.take({value: {id: 1, more: 2}})", kind)
        assert stage.taken == [expected]


class User(BaseModel):
    id: int


class Secret(User):
    password: str = "hunter2"


@dataclasses.dataclass
class Page:
    users: list[User]


class Cat(TypedDict):
    kind: Literal["cat"]
    lives: int


class Dog(TypedDict):
    kind: Literal["dog"]
    id: int
    password: str


class Tree(TypedDict):
    children: list["Tree"]


ROW = {"id": 1, "password": "hunter2"}


@pytest.mark.parametrize(
    ("kind", "result", "expected"),
    [
        (User, Secret(id=1), {"id": 1}),
        (Sequence[User] | None, (ROW, Secret(id=2)), [{"id": 1}, {"id": 2}]),
        (dict[str, User], {"a": ROW}, {"a": {"id": 1}}),
        (Page, Page([Secret(id=1)]), {"users": [{"id": 1}]}),
        (Page, {"users": iter([ROW])}, {"users": [{"id": 1}]}),
        (Iterator[User], iter([ROW]), [{"id": 1}]),
        (tuple[Any, User], [ROW, ROW], [ROW, {"id": 1}]),
        (Cat | Dog, ROW | {"kind": "cat"}, {"kind": "cat"}),
        (User | list[User] | str, [ROW], [{"id": 1}]),
        (Tree, {"children": [{"children": [], **ROW}]}, {"children": [{"children": []}]}),
        (Dog, {"id": "partial"}, {"id": "partial"}),
        (User | dict[str, Any], ROW, ROW),
        (Open, ROW, ROW),
        (list[SerializeAsAny[User]], [Secret(id=1)], [ROW]),
        (Any, Secret(id=1), ROW),
    ],
)
def test_a_result_has_only_the_fields_of_its_type(stage, kind, result, expected):
    def give():
        return result

    give.__annotations__ = {"return": kind}
    stage.tools = [tool(give)]
    assert stage.runtime.run("await tools.give()").value == expected


def test_results_keep_their_meaning_or_fail(stage):
    def rows():
        row = {}
        for row["n"] in range(2):
            yield row

    deep = stage.run("await tools.give()", result={"page": {"rows": rows()}})
    assert deep.value == {"page": {"rows": [{"n": 0}, {"n": 1}]}}
    odd = stage.run("const r = await tools.give(); [5 < r[0], r]", result=[math.inf, math.nan])
    assert odd.output == "[true,[Infinity,NaN]]"
    assert odd.to_dict()["value"] == [True, ["Infinity", "NaN"]]
    assert "two keys" in stage.run("await tools.give()", result={1: "a", "1": "b"}).error.message


LEAVES = {
    bool: st.booleans(),
    int: st.integers() | st.integers(2**53 - 2, 2**64),
    float: st.floats(),
    str: st.text(),
    bytes: st.binary(),
    Decimal: st.decimals(allow_nan=False, allow_infinity=False),
    date: st.dates(),
    datetime: st.datetimes(),
    time: st.times(),
    timedelta: st.timedeltas(timedelta(days=-10_000), timedelta(days=10_000)),
    UUID: st.uuids(),
}


def holding(pair):
    kind, values = pair
    model = create_model("Model", field=(kind, ...))
    record = dataclasses.make_dataclass("Record", [("field", kind)])
    return st.sampled_from(
        [
            (list[kind], st.lists(values, max_size=3)),
            (dict[str, kind], st.dictionaries(st.text(), values, max_size=3)),
            (dict[int, kind], st.dictionaries(st.integers(), values, max_size=3)),
            (tuple[kind, int], st.tuples(values, st.integers())),
            (kind | None, values | st.none()),
            (model, st.builds(model, field=values)),
            (record, st.builds(record, values)),
        ]
    )


TYPES = st.recursive(st.sampled_from(list(LEAVES.items())), lambda inner: inner.flatmap(holding))


@given(st.data())
def test_any_typed_value_comes_back_equal_or_the_call_fails(stage, data):
    kind, values = data.draw(TYPES)
    value = data.draw(values)
    source = "store('k', await tools.give()); await tools.take({value: load('k')})"
    if (result := stage.run(source, kind, value)).success:
        assert stage.taken == [value]
    else:  # Only what JSON has no number for is refused.
        assert stage.taken == [] and ("NaN" in result.text or "Infinity" in result.text)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("Decimal('0.1').plus('0.2').eq('0.3')", True),
        ("new Decimal('2.675').toFixed(2) + Decimal(-1).div(8).toFixed(2)", "2.68-0.13"),
        ("Decimal.sum(['1e30', '0.01']).minus(1n)", "999999999999999999999999999999.01"),
        ("Decimal(2).div(3).toDP(3, Decimal.ROUND_DOWN)", "0.666"),
        (
            "[Decimal.max(9, '10').cmp(9), Decimal('1250').toSD(2), `${Decimal(5).neg()}`]",
            [1, "1300", "-5"],
        ),
        ("Decimal('1234.5').toLocaleString('de-DE', {minimumFractionDigits: 2})", "1.234,50"),
    ],
)
def test_decimal_is_exact(run, source, expected):
    assert run(source).value == expected


@pytest.mark.parametrize(
    "source",
    ["Decimal(1) + Decimal(2)", "Decimal(1).div(0)", "Decimal('1,5')", "Decimal(10).pow(1e5)"],
)
def test_decimal_refuses_what_it_cannot_give_exactly(run, source):
    assert "Decimal" in run(source).error.message


def test_the_model_is_told_of_decimal_only_where_a_tool_has_one():
    def total() -> Decimal: ...
    def name() -> str: ...

    with sync.Runtime([total]) as money, sync.Runtime([name]) as other:
        assert "format: decimal" in money.declarations() and "Decimal.sum" in money.description
        assert "Decimal" not in other.description
