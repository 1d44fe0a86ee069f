"""All that release 0.2.0 stored still opens. `released/v0_2/make.py` wrote the files."""

import json
import shutil
from pathlib import Path

import pytest
from released.shop import shop
from test_formats import VALUE, restore

from codemode import CellLibrary, Runtime
from codemode.agent import Agent
from codemode.testing import ScriptedModel

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

FOLDER = Path(__file__).parent / "released/v0_2"


def untyped():
    return {"id": 1, "name": "Zoë"}


@pytest.fixture
def done():
    return []


@pytest.fixture
async def runtime(database_url, done):
    script = "sqlite.sql" if database_url.startswith("sqlite") else "postgres.sql"
    restore(database_url, (FOLDER / script).read_text("utf-8"))
    options = {"storage": database_url, "history": True, "learn_types": True}
    library = CellLibrary(FOLDER / "cells")
    async with Runtime([*shop(done), untyped], providers=[library], **options) as runtime:
        yield runtime


async def approve_all(session):
    approvals = await session.pending()
    return await session.resume(approvals[0].cell_id, approve=[a.id for a in approvals])


async def test_values_logs_results_history_and_learned_types_are_read(runtime):
    stored = await runtime.session("values").exec("load('all')")
    assert stored.value == {"name": "Zoë", "bytes": b"\0\xff", "big": 2**70, "no": None}

    session = runtime.session("ended")
    cell_id, entry = await session.log("cells").read()
    assert entry == {"name": "Zoë", "numbers": [1, 2.5, None]}
    result = await session.wait(cell_id)
    assert (result.value, result.output) == (250.5, "seen\n250.5")
    assert [(call.name, call.output) for call in result.calls] == [("look_up", VALUE[0])]
    recalled = await session.exec("const {value, output, calls} = recall(); [value, output, calls]")
    call = {"name": "look_up", "input": {"order": 7}, "status": "ok", "result": VALUE[0]}
    assert recalled.value == [250.5, "seen\n250.5", [call]]

    (record,) = await runtime.session("edited").history()
    assert [(d.approved, d.by, d.edit) for d in record.decisions] == [
        (True, "Ada", {"amount": 4}),
        (False, None, None),
    ]
    assert "name: string" in await runtime.session("learned").declarations()
    sessions = {approval.session_id for approval in await runtime.pending()}
    assert sessions == {
        *("paused", "edited", "direct", "wrong", "variables", "saved", "agent", "long " * 100)
    }


async def test_paused_cells_resume_with_their_time_randomness_and_call_ids(runtime, done):
    session = runtime.session("paused")
    ship = (await session.pending())[0]
    result = await approve_all(session)
    assert result.value["label"] == ship.input["label"]
    assert result.value["receipts"] == ["Tromsø fast x1", "refunded 250.5", "mail on Tuesday"]
    assert json.loads(ship.input["label"])[-2] == "250,5"
    assert sorted(done) == ["refund x/code-4", "remind", "ship"]

    done.clear()
    edited = await approve_all(runtime.session("edited"))
    assert edited.value == ["refund was denied, and did not run: too little", "refunded 2"]
    assert (await approve_all(runtime.session("direct"))).value == "refunded 3"
    assert (await approve_all(runtime.session("saved"))).value == 250.5
    assert (await approve_all(runtime.session("long " * 100))).value == "refunded 6"
    assert done == ["refund x/code-3", "refund x", "refund x/code-3", "refund x/code-1"]


async def test_kept_variables_come_back_in_a_paused_cell_and_in_a_new_one(runtime):
    session = runtime.session("variables", keep_variables=True)
    assert (await approve_all(session)).value == ["refunded 10", {"a": "1970-01-01T00:00:00.000Z"}]
    result = await session.exec(
        "[rows, first === rows[0], seen.get(1).getTime(), url.search, [...cart.add(1).items]]"
    )
    assert result.value == [[{"n": 1}, {"n": 10}], True, 0, "?page=1", [2**70, 1]]


async def test_an_interrupted_cell_and_an_agent_go_on_and_repeat_no_call(runtime, done):
    session = runtime.session("interrupted")
    result = await session.resume(*await session.interrupted())
    assert [call.status for call in result.calls] == ["ok", "unknown"] and done == []

    agent = Agent(model := ScriptedModel(["Done."]), runtime, session_id="agent")
    turn = await agent.resume(approve=[approval.id for approval in await agent.session.pending()])
    assert (turn.status, done) == ("completed", ["refund call_1/code-1"])
    assert "refunded 4" in str(model.requests[0].input[-1]["output"])


async def test_a_token_file_gives_its_token(tmp_path):
    from codemode.mcp import OAuth
    from codemode.mcp.login import Login

    url, token = (FOLDER / "login.txt").read_text().split()
    folder = shutil.copytree(FOLDER / "logins", tmp_path / "logins")
    for path in folder.rglob("*"):  # Git keeps no such modes.
        path.chmod(0o700 if path.is_dir() else 0o600)
    assert token in str((await Login(url, OAuth(folder=folder)).auth.get_tokens()).model_dump())


@pytest.mark.parametrize("name", ["cell-1", "cell-2", "session"])
async def test_temporal_histories_replay(name):
    from temporalio.client import WorkflowHistory
    from temporalio.worker import Replayer

    from codemode.temporal import CodeModePlugin

    history = WorkflowHistory.from_json(name, (FOLDER / f"temporal/{name}.json").read_text())
    async with Runtime() as runtime:
        replayer = Replayer(workflows=[], plugins=[CodeModePlugin(runtime)])
        assert (await replayer.replay_workflow(history)).replay_failure is None
