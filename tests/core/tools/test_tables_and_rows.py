import sqlite3
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated

import anyio
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sqlalchemy as sa
from calling import call, constant
from pydantic import BaseModel, Field
from sqlalchemy import orm
from typing_extensions import TypedDict

from codemode import Limits, Runtime, Tool, ToolError, tool, tools_of

pytestmark = pytest.mark.anyio

COLUMNS = {
    "id": [2**60 + 1, None],
    "price": [Decimal("1.10"), None],
    "ratio": [float("nan"), 0.5],
    "at": [None, datetime(2026, 1, 2, 3, tzinfo=UTC)],
    "day": [date(2026, 1, 2), None],
    "name": [None, "é"],
    "data": [b"\xff", None],
}
ROWS = [
    dict.fromkeys(COLUMNS)
    | {"id": 2**60 + 1, "price": "1.10", "day": "2026-01-02", "data": b"\xff"},
    dict.fromkeys(COLUMNS) | {"ratio": 0.5, "at": "2026-01-02T03:00:00Z", "name": "é"},
]
SALES = pd.DataFrame({"city": ["b", "a", "b"], "year": [2025, 2026, 2026], "n": [1, 5, 3]})


async def arrives(value):
    """What a cell makes of it, from a sync tool."""
    async with Runtime([Tool("f", "", {}, lambda args, ctx: value)]) as runtime:
        result = await runtime.run("await tools.f()")
    assert result.error is None
    return result.value


@pytest.mark.parametrize(
    "table",
    [
        pd.DataFrame(COLUMNS | {"id": pd.array(COLUMNS["id"], dtype="Int64")}),
        pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
    ],
    ids=lambda table: f"{type(table).__module__}.{type(table).__name__}",
)
async def test_a_table_arrives_as_exact_rows(table):
    assert await arrives(table) == (await call(constant("f", table))).output == ROWS


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (SALES.sort_values("n", ascending=False)[["n"]], [{"n": 5}, {"n": 3}, {"n": 1}]),
        (SALES.groupby("city")[["n"]].sum(), [{"city": "a", "n": 5}, {"city": "b", "n": 4}]),
        (SALES.set_index(["city", "year"])[:1], [{"city": "b", "year": 2025, "n": 1}]),
        (SALES.set_index("n", drop=False)[["n"]][:1], [{"n": 1}]),
        (SALES[["n"]].rename_axis("n")[:1], [{"n_2": 0, "n": 1}]),
        (SALES[["n"]].describe()[:1], [{"index": "count", "n": 3}]),
        (SALES.groupby("city").agg({"n": ["max"]})[1:], [{"city": "b", "n_max": 3}]),
        (SALES[["n", "n"]][:1], [{"n": 1, "n_2": 1}]),
        (pd.DataFrame([[1, pd.Period("2026Q1")]]), [{"0": 1, "1": "2026Q1"}]),
        (pd.DataFrame({"bin": pd.cut([1], [0, 2])}), [{"bin": "(0, 2]"}]),
        (pd.DataFrame({"n": [1]}, pd.to_datetime(["2026-01-02"])),
         [{"index": "2026-01-02T00:00:00", "n": 1}]),
        (pd.DataFrame({"id": pd.Categorical([2**60 + 1, None])}),
         [{"id": 2**60 + 1}, {"id": None}]),
        (SALES[["n"]].dtypes, {"n": "int64"}),
        (pl.DataFrame({"n": [1]}).schema, {"n": "Int64"}),
        (pa.table({"n": [1]}).schema, {"n": "int64"}),
        (pd.Series([1, 2], pd.to_datetime(["2026-01-02", None])),
         {"2026-01-02T00:00:00": 1, "NaT": 2}),
        (pd.Series([1, 2], pd.array(["a", None], dtype="string")), {"a": 1, "<NA>": 2}),
        (pd.to_datetime(["2026-01-02", None]).as_unit("ns").values, ["2026-01-02T00:00:00", None]),
        (pd.to_timedelta(["1D"]).as_unit("ns").values[0], "P1D"),
        (pd.to_datetime(["2026-01-02"], utc=True).as_unit("ns"), ["2026-01-02T00:00:00Z"]),
        (SALES[:0], []),
        (pd.DataFrame({"n": [5]}, index=[2023]), [{"index": 2023, "n": 5}]),
        (pd.Series({1001: 5}), [{"index": 1001, "value": 5}]),
        (pd.DataFrame({"n": [float("inf")]}), [{"n": float("inf")}]),
        (pa.scalar(2**60 + 1), 2**60 + 1),
        (pd.DataFrame(), []),
        (SALES.n.sort_values(), [1, 3, 5]),
        (SALES.city.value_counts(), {"b": 2, "a": 1}),
        (SALES.year.value_counts(), [{"year": 2026, "count": 2}, {"year": 2025, "count": 1}]),
        ([pd.NaT, pd.NA, SALES.n.sum()], [None, None, 9]),
        ({"rows": SALES[["n"]][:1], 7: None, "ids": iter([1])},
         {"rows": [{"n": 1}], "7": None, "ids": [1]}),
        ([pl.DataFrame({"a": [[{"b": 1}]]}), pl.Series([1, None])],
         [[{"a": [{"b": 1}]}], [1, None]]),
        (pa.table([[1], [2]], names=["a", "a"]), [{"a": 1, "a_2": 2}]),
    ],
    ids=lambda value: type(value).__name__,
)  # fmt: skip
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_order_labels_and_every_column_are_kept(value, expected):
    assert await arrives(value) == expected


async def test_a_row_of_sqlite_keeps_columns_of_one_name():
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        rows = db.execute("select 1 as id, 2 as id, 3 as ID").fetchall()
    assert await arrives(rows) == [{"id": 1, "id_2": 2, "ID": 3}]


async def test_arrows_reader_is_one_table_and_rows_are_declared_as_objects():
    async def read() -> pa.RecordBatchReader:
        return pa.table({"n": [1, 2, 3]}).to_reader(max_chunksize=2)

    def rows() -> list[sa.Row]: ...

    async with Runtime([read, rows]) as runtime:
        assert (await runtime.run("tools.read()")).value == [{"n": 1}, {"n": 2}, {"n": 3}]
        assert runtime.description.count("Promise<Record<string, unknown>[]>") == 2
    assert await arrives({"all": await read()}) == {"all": [{"n": 1}, {"n": 2}, {"n": 3}]}


async def test_a_long_table_is_whole_and_middleware_sees_its_rows():
    async def total(call, ctx, next):
        return [row["n"] for row in await next()]

    table = pl.DataFrame({"n": range(30_000)})
    assert (await call(constant("f", table), middleware=[total])).output == list(range(30_000))


class Report(BaseModel, arbitrary_types_allowed=True):
    rows: pd.DataFrame


async def test_tables_and_iterators_are_declared_as_arrays():
    def frame() -> pd.DataFrame: ...
    def maybe() -> pl.LazyFrame | None: ...
    def sheets() -> dict[str, Annotated[pa.Table, "A sheet"]]: ...
    def numbers() -> Iterator[int]: ...
    async def words() -> AsyncIterator[str]:
        yield ""

    def report() -> Report:
        return Report(rows=SALES[["n"]][:1])

    rows = {"type": "array", "items": {"type": "object", "additionalProperties": True}}
    assert tool(frame).output_schema == tool(sheets).output_schema["additionalProperties"] == rows
    assert tool(maybe).output_schema == {"anyOf": [rows, {"type": "null"}]}
    assert tool(numbers).output_schema == {"type": "array", "items": {"type": "integer"}}
    assert tool(words).output_schema == {"type": "array", "items": {"type": "string"}}
    assert tool(report).output_schema["properties"]["rows"]["items"] == rows["items"]
    assert (await call(report)).output == {"rows": [{"n": 1}]}


def test_no_library_of_tables_is_imported_unasked():
    program = """if True:
        import sys, datetime, codemode
        def f() -> list[datetime.date]: yield datetime.date.min
        assert codemode.run("await tools.f()", [f]).value == ["0001-01-01"]
        print(*{"narwhals", "numpy", "pandas", "polars", "pyarrow", "sqlalchemy"} & {*sys.modules})
    """
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""


class Base(orm.DeclarativeBase):
    pass


class User(Base):
    __tablename__ = "users"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    password: orm.Mapped[str]
    boss_id: orm.Mapped[int | None] = orm.mapped_column(sa.ForeignKey("users.id"))
    staff: orm.Mapped[list["User"]] = orm.relationship()


class UserOut(BaseModel, from_attributes=True):
    id: int = Field(alias="userId")
    staff: list["UserOut"]


def database():
    """It can be used only in the thread that opens it."""
    session = orm.Session(engine := sa.create_engine("sqlite://"))
    Base.metadata.create_all(engine)
    session.add_all([User(id=1, password="secret"), User(id=2, password="secret", boss_id=1)])
    return session


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_sqlalchemy_rows_and_objects():
    def rows():
        return database().execute(sa.text("select 1 as id, 2 as id, null as name"))

    def bosses() -> Iterator[UserOut]:
        with database() as session:
            yield from session.scalars(sa.select(User).where(User.boss_id.is_(None)))

    def maybe() -> list[UserOut] | None:
        return [User(id=3, password="secret")]

    def unfit() -> UserOut:
        return User(id="secret")

    def unchecked() -> UserOut:
        return {"userId": "one", "other": 1}

    assert (await call(rows)).output == [{"id": 1, "id_2": 2, "name": None}]
    assert (await call(bosses)).output == [{"userId": 1, "staff": [{"userId": 2, "staff": []}]}]
    assert (await call(maybe)).output == [{"userId": 3, "staff": []}]
    assert (await call(unfit)).output.endswith("the return type at id (int parsing)")
    assert (await call(unchecked)).output == {"userId": "one"}
    assert "from_attributes" in (await call(constant("f", User()))).output


class Item(TypedDict):
    n: Annotated[int, Field(serialization_alias="N")]


async def test_a_generator_runs_in_its_call_s_thread_and_may_reuse_an_item():
    threads = set()

    def items() -> Iterator[Item]:
        item = {}
        for item["n"] in range(3):
            threads.add(threading.get_ident())
            yield item

    async def async_items(count: int) -> AsyncIterator[Item]:
        for n in range(count):
            await anyio.lowlevel.checkpoint()
            yield {"n": n}

    expected = [{"N": 0}, {"N": 1}, {"N": 2}]
    assert (await call(items)).output == (await call(async_items, "{count: 3}")).output == expected
    assert len(threads) == 1 and threading.get_ident() not in threads
    assert (await call(async_items, "{count: 0}")).output == []


def endless(kind, closed, item, **options):
    def in_thread(page_size: int = 0, query: str = ""):
        try:
            while True:
                yield item()
        finally:
            closed.append(kind)

    async def on_loop(page_size: int = 0, query: str = ""):
        try:
            while True:
                yield item()
        finally:
            closed.append(kind)

    async def returned(page_size: int = 0, query: str = ""):
        return in_thread()

    return tool(locals()[kind], name="f", **options)


KINDS = pytest.mark.parametrize("kind", ["in_thread", "on_loop", "returned"])


@KINDS
async def test_a_generator_is_closed_at_its_timeout_before_its_lock_is_given_up(kind):
    closed = []
    slow = endless(kind, closed, lambda: sum(range(9999)), timeout=0.05, concurrency="exclusive")
    async with Runtime([slow, tool(lambda: closed, name="closed")]) as runtime:
        result = await runtime.run("[await tools.f().catch(e => e.message), await tools.closed()]")
    assert result.value == ["f timed out after 0.05 s. It may have taken effect.", [kind]]


@KINDS
async def test_a_generator_stops_at_the_size_limit(kind):
    closed = []
    record = await call(
        endless(kind, closed, lambda: "x" * 97), limits=Limits(max_value_bytes=1000)
    )
    assert closed == [kind]
    assert record.output == (
        "f ran, but its result is over max_value_bytes (1,000). About 9 items would fit. "
        "Ask it for less at a time, by its arguments: page_size, query."
    )


@KINDS
async def test_a_generator_fails_as_a_handler_does(kind):
    def refuse():
        raise ToolError("no more")

    assert (await call(endless(kind, [], refuse))).output == "no more"
    assert (await call(endless(kind, [], lambda: 1 / 0))).status == "aborted"
    assert (await call(endless(kind, [], object))).output.startswith("f ran, but")


@pytest.mark.parametrize("rows", [[{"n": 1}] * 1000, pl.DataFrame({"n": [1] * 1000})], ids=type)
async def test_a_result_that_is_too_large_says_how_much_would_fit(rows):
    record = await call(tool(lambda: rows, name="f"), limits=Limits(max_value_bytes=801))
    assert "About 100 of its 1,000 items would fit. It has no argument" in record.output


@dataclass
class Line:
    price: Decimal | None
    code: str


@pytest.mark.parametrize(
    ("amount", "status"),
    [
        ('"250.00"', "paused"),
        ("250", "paused"),
        ('"99.5"', "ok"),
        ("100.1", "ok"),
        ('"NaN"', "failed"),
    ],
)
async def test_an_approval_rule_compares_decimals(amount, status):
    seen = []

    @tool(approval=lambda args, ctx: seen.append(args) or args["amount"] > Decimal("100.1"))
    def refund(amount: Decimal, lines: list[Line], on: date):
        pass

    rest = 'lines: [{price: "1.10", code: "7"}, {price: null, code: ""}], on: "2026-01-02"'
    async with Runtime([refund]) as runtime, runtime.session() as session:
        result = await session.exec(f"await tools.refund({{amount: {amount}, {rest}}})")
    assert ("paused" if result.approvals else result.calls[0].status) == status
    if status != "failed":
        assert seen[0]["lines"] == [
            {"price": Decimal("1.10"), "code": "7"},
            {"price": None, "code": ""},
        ]
        assert seen[0]["on"] == "2026-01-02"


class Desk:
    def __init__(self, name):
        self.name = name

    @tool(approval=False, timeout=3)
    def whose(self) -> str:
        return self.name

    @classmethod
    @tool
    def kind(cls) -> str:
        return cls.__name__

    @property
    def connection(self):
        raise AssertionError("a property was run")

    def unmarked(self): ...


async def test_an_object_s_marked_methods_are_registered_with_a_prefix():
    tools = [*tools_of(Desk("a"), prefix="a__"), *tools_of(Desk("b"))]
    assert {each.name: each.timeout for each in tools} == {
        "a__kind": None,
        "a__whose": 3,
        "kind": None,
        "whose": 3,
    }
    async with Runtime(tools) as runtime:
        result = await runtime.run(
            "Promise.all([tools.a__whose(), tools.whose(), tools.a__kind()])"
        )
    assert result.value == ["a", "b", "Desk"]
    with pytest.raises(ValueError, match="Mark its methods with @tool"):
        tools_of(object())
    with pytest.raises(TypeError, match="Take it from an instance"):
        tools_of(Desk)
