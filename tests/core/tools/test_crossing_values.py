import array
import itertools
import json
import sqlite3
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest
from calling import call, constant, echoing
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from codemode import Runtime, sync

pytestmark = pytest.mark.anyio

TEXT = st.text() | st.sampled_from(["\0", "\0b", "\0n1", "__proto__"])
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e15, 1e15) | st.binary() | TEXT,
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=10,
)


class File(BaseModel):
    data: bytes
    day: date


def test_plain_data_survives_the_round_trip():
    def give(ctx: "ToolContext"):  # noqa: F821
        return ctx.deps

    with sync.Runtime([give, echoing(True)]) as runtime:

        @given(PLAIN)
        def check(value):
            result = runtime.run("await tools.f([await tools.give()]); 0", deps=value)
            assert result.calls[1].input == [value]

        check()


@pytest.mark.parametrize(
    ("value", "plain"),
    [
        ("a\ud800", "a\ufffd"),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00Z"),
        ({1: Decimal("1.10"), None: {2}}, {"1": "1.10", "null": [2]}),
        (File(data=b"\xff", day=date(2026, 1, 2)), {"data": b"\xff", "day": "2026-01-02"}),
        (array.array("i", [1]), [1]),
        ({"pair": (1, 2)}, {"pair": [1, 2]}),
        ([b"ab", float("inf"), {1: 2}], [b"ab", float("inf"), {"1": 2}]),
    ],
    ids=ascii,
)
async def test_results_become_plain_data(value, plain):
    assert (await call(constant("f", value))).output == plain


async def test_an_iterator_among_plain_data_is_read_once():
    assert (await call(constant("f", {"rows": iter([1, 2])}))).output == {"rows": [1, 2]}


@pytest.mark.parametrize(("depth", "status"), [(200, "ok"), (201, "failed")])
async def test_a_result_may_be_nested_200_deep(depth, status):
    assert (await call(constant("f", json.loads("[" * depth + "]" * depth)))).status == status


async def test_database_rows_become_objects():
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        rows = database.execute("select 1 as id, x'ff' as data")
        assert (await call(constant("f", rows))).output == [{"id": 1, "data": b"\xff"}]


async def test_result_without_a_json_form_says_that_the_tool_ran(monkeypatch):
    monkeypatch.setattr("codemode._core.tools.results.MAX_LAZY_ITEMS", 1000)
    loop = []
    loop.append(loop)
    for value, reason in (object(), "type object"), (loop, "itself"), (itertools.count(), "items"):
        record = await call(constant("f", value))
        assert record.output.startswith("f ran, but")
        assert reason in record.output


async def test_arguments_from_javascript():
    record = await call(echoing(True), '{a: undefined, b: 2n ** 64n, c: new Date(0), d: "\\ud800"}')
    assert record.output == {"b": 2**64, "c": "1970-01-01T00:00:00.000Z", "d": "\ufffd"}
    assert (await call(echoing(True), "")).output == {}


async def test_nan_is_refused_in_arguments():
    async with Runtime([echoing(True)]) as runtime, runtime.session() as session:
        assert "NaN" in (await session.exec("await tools.f({a: NaN})")).error.message
        assert "NaN" in (await session.call("f", {"a": float("nan")})).output
