"""Runs the cells in cases/, which a model wrote. The JSON files have Node 20's outputs, in UTC.

Beside `name` and `source`, a case may have:
    output        exactly `result.output`
    error, line   the error's kind and line; without `error`, the cell must not fail
    calls         the statuses of its calls, in order
    shows, hides  words that `result.text` has, and words that it lacks
"""

import json
import tomllib
from pathlib import Path
from typing import Any

import anyio
import pytest
from support import add, echo, fail, python_repr

from codemode import Limits, sync, tool

ORDERS = [
    {"id": 1, "customer": "ada", "total": 10.5, "placed_at": "2026-03-01T09:00:00Z"},
    {"id": 2, "customer": "Bob", "total": 20, "placed_at": "2026-03-02T23:30:00Z"},
    {"id": 3, "customer": "ada", "total": 1200, "placed_at": "2026-04-05T12:00:00Z"},
    {"id": 4, "customer": "Émile", "total": 7.25, "placed_at": "2026-04-06T00:00:00Z"},
    {"id": 5, "customer": "Bob", "total": 100, "placed_at": "2026-05-01T08:15:00Z"},
]


async def list_orders(page: int = 1) -> Any:
    """List orders, three to a page."""
    return {"items": ORDERS[3 * page - 3 : 3 * page], "next_page": 2 if page == 1 else None}


async def big_id() -> Any:
    """Return an id that a double cannot hold."""
    return {"id": 9007199254740993}


async def panic() -> None:
    """Fail by a bug."""
    raise KeyError("password=hunter2")


@tool(read_only=True)
async def sleep(ms: int) -> int:
    """Wait, then return ms."""
    await anyio.sleep(ms / 1000)
    return ms


def cases():
    for path in sorted(Path(__file__).with_name("cases").iterdir()):
        text = path.read_text(encoding="utf-8")
        for case in json.loads(text) if path.suffix == ".json" else tomllib.loads(text)["case"]:
            yield pytest.param(case, id=f"{path.stem}: {case['name']}")


TOOLS = [list_orders, add, echo, python_repr, big_id, fail, panic, sleep]
LIMITS = Limits(cpu_seconds=1, memory_bytes=64 << 20, linger_seconds=0.5)


@pytest.fixture(scope="module")
def runtime():
    with sync.Runtime(TOOLS, limits=LIMITS) as runtime:
        yield runtime


@pytest.mark.parametrize("case", list(cases()))
def test_the_case_holds(runtime, case):
    check(case, runtime.run(case["source"]))


def check(case, result):
    actual = case | {
        "output": result.output,
        "error": result.error and result.error.kind,
        "line": result.error and result.error.line,
        "calls": [call.status for call in result.calls],
        "shows": [word for word in case.get("shows", []) if word in result.text],
        "hides": [word for word in case.get("hides", []) if word not in result.text],
    }
    expected = {"error": None} | case
    assert {key: actual[key] for key in expected} == expected, result.text
