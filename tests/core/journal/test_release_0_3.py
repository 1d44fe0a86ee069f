"""All that release 0.3.0 stored still opens. `released/v0_3/make.py` wrote the files."""

from pathlib import Path

import pytest
from refunds import Shop
from released.shop import shop
from test_formats import restore
from test_release_0_2 import FOLDER, approve_all, untyped

from codemode import CellLibrary, Runtime, after, tool
from codemode.agent import Agent
from codemode.testing import ScriptedModel

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.fixture
def url(database_url):
    script = "sqlite.sql" if database_url.startswith("sqlite") else "postgres.sql"
    restore(database_url, (Path(__file__).parent / "released/v0_3" / script).read_text("utf-8"))
    return database_url


async def test_cells_variables_history_and_an_agent_go_on(url):
    done, options = [], {"providers": [CellLibrary(FOLDER / "cells")], "learn_types": True}
    async with Runtime([*shop(done), untyped], storage=url, history=True, **options) as runtime:
        names = "direct", "saved", "variables"
        sessions = [runtime.session(name, keep_variables=name == "variables") for name in names]
        values = [(await approve_all(session)).value for session in sessions]
        assert values == ["refunded 3", 250.5, ["refunded 10", {"a": "1970-01-01T00:00:00.000Z"}]]
        assert (await sessions[2].exec("first === rows[0]")).value is True
        assert (await approve_all(runtime.session("paused"))).value["receipts"][
            1
        ] == "refunded 250.5"
        (record,) = await runtime.session("edited").history()
        assert [(d.by, d.edit) for d in record.decisions] == [("Ada", {"amount": 4}), (None, None)]
        assert "name: string" in await runtime.session("learned").declarations()

        (cell,) = await runtime.interrupted()
        settle = {call.id: "charged" for call in cell.unknown_calls if call.name == "charge"}
        assert (await runtime.session(cell.session_id).resume(cell.cell_id, settle=settle)).success
        agent = Agent(ScriptedModel(["Done."]), runtime, session_id="agent")
        turn = await agent.resume(approve=[each.id for each in await agent.session.pending()])
    assert turn.status == "completed" and "charge" not in done


async def test_a_plan_an_undo_and_a_sessions_reads_go_on(url):
    ours = Shop()
    tools = [*ours.tools, tool(lambda: None, name="send", approval=after("order"))]
    async with Runtime(tools, storage=url) as runtime:
        session = runtime.session("planned")
        assert "fraud" in (await approve_all(session)).error.message
        assert ours.refunds == [(1, 11), (2, 1)]
        assert (await session.exec("load('map').get(1).getTime()")).value == 0
        assert "order" in (await session.call("send")).approval.reason

        session, ours.refunds = runtime.session("undone"), [(0, 10), (1, 11)]
        cell = (await session.history())[0].cell_id
        assert "taken back" in (await session.exec("1")).text
        stopped = await session.undo(cell)
        assert [call.status for call in stopped.calls] == ["ok", "failed"]
        assert (await session.undo(cell, retry=[stopped.calls[1].id])).success
    assert ours.refunds == []
