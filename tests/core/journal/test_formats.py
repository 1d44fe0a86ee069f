"""What earlier versions stored must still be read. Add a folder for each format; never edit one."""

import json
import re
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from released import shop as released

from codemode import Runtime, Tool, sync
from codemode.agent import Agent
from codemode.cli import main
from codemode.testing import ScriptedModel, replay

FORMAT_1 = Path(__file__).with_name("format_1")
VALUE = [{"total": 250.5, "scan": b"\0\xff", "serial": 2**70}, "Zoë", "refunded", "denied"]


def shop(done):
    def handler(name, output):
        def handle(args, ctx):
            done.append((name, args, ctx.call_id))
            return output

        return handle

    return [
        Tool("look_up", "", {"type": "object"}, handler("look_up", VALUE[0])),
        Tool("refund", "", {"type": "object"}, handler("refund", "refunded"), approval=True),
    ]


def restore(url, script):
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as database:
            database.executescript(script)
    else:
        with pytest.importorskip("psycopg").connect(url) as database:
            database.execute(re.sub(r"\bX'(\w*)'", r"decode('\1', 'hex')", script))


def test_a_database_of_format_1_gives_its_values_and_resumes_its_paused_cell(database_url):
    restore(database_url, (FORMAT_1 / "database.sql").read_text(encoding="utf-8"))
    done = []
    with sync.Runtime(shop(done), storage=database_url) as runtime, runtime.session("s") as session:
        assert session.exec("load('customer')").value == "Zoë"
        first, second = session.pending()
        result = session.resume(first.cell_id, approve=[first.id], deny={second.id: "no"})
    assert result.value == VALUE and "asking" not in result.output
    assert done == [("refund", first.input, "x/code-2")]
    assert first.input["amount"] == 250.5


def test_a_journal_file_of_format_1_replays():
    assert replay(FORMAT_1 / "journal.jsonl").value == VALUE


def rows_of(url, tables):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"))
    else:
        connection = pytest.importorskip("psycopg").connect(url)
    with closing(connection):
        return [sorted(connection.execute(f"SELECT * FROM codemode_{name}")) for name in tables]


def test_a_released_database_migrates_whole_and_then_keeps_history(database_url, done, capfd):
    restore(database_url, Path(released.__file__).with_name("database.sql").read_text("utf-8"))
    tables = "sessions", "values", "logs", "entries"
    before = rows_of(database_url, tables)
    with sync.Runtime(released.shop(done), storage=database_url, history=True) as runtime:
        assert all(before) and rows_of(database_url, tables) == before
        assert rows_of(database_url, ["version"]) == [[(3,)]] and runtime.history() == []
        session = runtime.session("paused twice")
        (approval,) = session.pending()
        session.resume(approval.cell_id, approve=[approval.id], by="Ada")
        (record,) = runtime.history(tool="refund")
    assert (record.status, record.decisions[0].by) == ("completed", "Ada")
    assert [call.status for call in record.calls] == ["denied", "ok"]

    def traced(*arguments):
        assert main(["trace", *arguments, "--json", "--storage", database_url]) == 0
        return list(map(json.loads, capfd.readouterr().out.splitlines()))

    sessions = {each["session_id"] for each in traced()[0]["sessions"]} - {"agent"}
    assert {id: [cell["status"] for cell in traced(id)] for id in sessions} == {
        "ended": ["completed"],
        "paused": ["paused"],
        "paused twice": ["completed"],
        "interrupted": ["interrupted"],
        "direct": ["paused"],
    }


@pytest.fixture
def done():
    return []


@pytest.fixture
async def runtime(database_url, done):
    """Opens the database that `released/make.py` filled."""
    restore(database_url, Path(released.__file__).with_name("database.sql").read_text("utf-8"))
    async with Runtime(released.shop(done), storage=database_url) as runtime:
        yield runtime


@pytest.mark.anyio
async def test_released_values_logs_and_results_are_read(runtime):
    stored = await runtime.session("values").exec("load('all')")
    assert stored.value == {"name": "Zoë", "bytes": b"\0\xff", "big": 2**70, "no": None}

    session = runtime.session("ended")
    async with session.log("cells") as log:
        await log.append("more")
    cell_id, *entries = await log.read()
    assert entries == [{"name": "Zoë", "numbers": [1, 2.5, None]}, "more"]

    result = await session.wait(cell_id)
    assert (result.status, result.value, result.output) == ("completed", 250.5, "seen\n250.5")
    assert [(call.name, call.status) for call in result.calls] == [("look_up", "ok")]


@pytest.mark.anyio
async def test_a_released_cell_resumes_with_its_time_randomness_and_typed_tools(runtime, done):
    session = runtime.session("paused")
    ship, *others = await session.pending()
    result = await session.resume(ship.cell_id, approve=[a.id for a in (ship, *others)])
    assert result.value == {
        "order": VALUE[0],
        "failure": "ToolError",
        "label": ship.input["label"],
        "receipts": ["Tromsø fast x1", "refunded 250.5", "mail on Tuesday"],
        "visits": 2,
    }
    assert json.loads(ship.input["label"])[-2:] == ["250,5", "https://example.com/b?c=d%20e"]
    assert result.output.startswith("after the pause")
    assert sorted(done) == ["refund x/code-4", "remind", "ship"]


@pytest.mark.anyio
async def test_a_released_cell_keeps_the_decisions_of_its_first_resume(runtime, done):
    session = runtime.session("paused twice")
    (approval,) = await session.pending()
    result = await session.resume(approval.cell_id, approve=[approval.id])
    assert result.value == ["refund was denied, and did not run: too little", "refunded 2"]
    assert done == ["refund x/code-2"]


@pytest.mark.anyio
async def test_a_released_cell_whose_host_was_killed_repeats_no_call(runtime, done):
    session = runtime.session("interrupted")
    (cell_id,) = await session.interrupted()
    result = await session.resume(cell_id)
    assert result.success and result.output.startswith("never shown\n[250.5,")
    assert [call.status for call in result.calls] == ["ok", "unknown"]
    assert done == [] and await session.interrupted() == []


@pytest.mark.anyio
async def test_released_cells_are_in_the_inbox_and_take_an_edit(runtime, done):
    inbox = await runtime.pending()
    sessions = ["paused"] * 3 + ["paused twice", "direct", "agent"]
    assert [approval.session_id for approval in inbox] == sessions
    assert inbox[:3] == await runtime.session("paused").pending()
    assert [cell.session_id for cell in await runtime.interrupted()] == ["interrupted"]

    session, approval = runtime.session("paused twice"), inbox[3]
    result = await session.resume(approval.cell_id, edit={approval.id: {"amount": 9}}, by="Ada")
    assert result.value[1] == "refunded 9" and done == ["refund x/code-2"]
    assert await runtime.pending() == inbox[:3] + inbox[4:]


@pytest.mark.anyio
async def test_a_released_direct_call_resumes(runtime, done):
    session = runtime.session("direct")
    (approval,) = await session.pending()
    result = await session.resume(approval.cell_id, approve=[approval.id])
    assert (result.value, done) == ("refunded 3", ["refund x"])


@pytest.mark.anyio
async def test_a_released_agent_resumes_its_paused_turn(runtime, done):
    model = ScriptedModel(["Done."])
    agent = Agent(model, runtime, session_id="agent")
    (approval,) = await agent.session.pending()
    turn = await agent.resume(approve=[approval.id])
    assert (turn.status, done) == ("completed", ["refund call_1/code-1"])
    *said, _, answer = model.requests[0].input
    assert [item["content"] for item in said] == ["Hello.", "Hello.", "Refund me."]
    assert "refunded 4" in str(answer["output"])


def test_a_released_cell_keeps_the_habits_that_are_now_refused(database_url, done):
    restore(database_url, Path(released.__file__).with_name("habits.sql").read_text("utf-8"))
    with sync.Runtime(released.shop(done), storage=database_url) as runtime:
        session = runtime.session("habits")
        (approval,) = session.pending()
        result = session.resume(approval.cell_id, approve=[approval.id])
    lacking = ["undefined", "undefined", "kept"]
    assert json.loads(result.output) == ["refunded 250.5", "called", lacking, "*** Begin Patchd"]
    assert done == ["refund x/code-2", "look_up"] and "Did you mean look_up?" in result.text
