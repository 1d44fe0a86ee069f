import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import TOOLS, Held

from codemode import Limits, Runtime, StorageError

pytestmark = pytest.mark.anyio

HOST = Path(__file__).with_name("crashing_host.py")
IDEMPOTENT = "x/code-3"


def reports(mode, url, folder):
    said = subprocess.check_output([sys.executable, HOST, mode, url], cwd=folder, text=True)
    return [json.loads(line) for line in said.splitlines()]


def test_a_host_killed_at_any_step_repeats_no_effect_and_loses_no_result(database_url, tmp_path):
    runs = reports("crash", database_url, tmp_path)
    resumed = [run for run in runs if run["saved"]]
    assert len(resumed) >= 20
    assert not any(run["effects"] for run in runs if not run["saved"])
    for run in resumed:
        (result,) = run["results"]
        assert result["status"] == "completed", result["text"]
        mark, got = result["value"]["mark"], result["value"]["got"]
        times = Counter(call_id for call_id, _ in run["effects"])
        assert {call_id for call_id in times if times[call_id] > 1} <= {IDEMPOTENT}
        assert all(what == mark[: len(what)] for _, what in run["effects"])
        assert result["value"]["runs"] == 1

        recorded = {entry[1] for batch in run["saved"] for entry in batch if entry[0] == "Ended"}
        for number, (value, call) in enumerate(zip(got, result["calls"], strict=True), start=1):
            call_id = f"x/code-{number}"
            if value == "unknown":
                assert call["status"] == "unknown"
                assert number not in recorded and call_id != IDEMPOTENT
            else:
                assert (value, call["status"]) == (call_id, "ok") and times[call_id]
                assert number not in recorded or times[call_id] == 1
    assert any("unknown" in run["results"][0]["value"]["got"] for run in resumed)


def test_four_processes_race_to_resume_and_each_call_runs_once(postgres_url, tmp_path):
    (report,) = reports("race", postgres_url, tmp_path)
    expected = [[f"x{n}/code-{call}", [n]] for n in range(200) for call in (1, 2)]
    assert sorted(report["effects"]) == sorted(expected)
    assert Counter(report["results"]) == {f"x{n}/code-2": 4 for n in range(200)}


async def test_a_running_cell_lives_on_one_replica(database_url):
    held = Held()
    async with (
        Runtime([held.tool], storage=database_url) as here,
        Runtime([held.tool], storage=database_url) as there,
    ):
        mine, theirs = here.session("s"), there.session("s", limits=Limits(yield_seconds=0))
        cell_id = (await mine.exec("yield_control(); tools.held()")).cell_id
        await held.entered.wait()
        assert "another replica" in (await theirs.wait(cell_id)).text
        assert ((await theirs.resume(cell_id)).status, await theirs.interrupted()) == (
            "running",
            [],
        )
        held.release.set()
        assert (await mine.wait(cell_id)).value == (await theirs.wait(cell_id)).value == "released"
    assert held.runs == 1


async def test_when_storage_is_full_a_call_fails_before_its_handler(sqlite_url):
    held = Held()
    async with Runtime([held.tool], storage=sqlite_url) as runtime:
        database = runtime._settings.storage._database
        database.transact(lambda sql: sql.rows("PRAGMA max_page_count = 1"), writes=False)
        result = await runtime.session("s").exec("tools.held({large: 'x'.repeat(1e5)})")
    assert (result.calls[0].status, held.runs) == ("failed", 0)
    assert "not run" in result.text and "storage failed" in result.text


async def test_a_cell_whose_end_was_not_saved_is_listed_and_repeats_nothing(sqlite_url):
    runs = []

    async def write() -> None:
        runs.append(1)
        await runtime._settings.storage.aclose()

    async with Runtime([write], storage=sqlite_url) as runtime:
        result = await runtime.session("s").exec("await tools.write(); await tools.write()")
    assert [call.status for call in result.calls] == ["ok", "failed"]
    async with Runtime([write], storage=sqlite_url) as runtime, runtime.session("s") as session:
        assert await session.interrupted() == [result.cell_id]
        assert (await session.resume(result.cell_id)).calls[0].status == "unknown"
    assert runs == [1]


@pytest.mark.parametrize(("edit", "told"), [('["Begun",9,', "Upgrade"), ('["Begun",', "corrupt")])
async def test_a_newer_or_corrupt_journal_is_refused(sqlite_url, edit, told):
    async with Runtime(TOOLS, storage=sqlite_url) as runtime, runtime.session("s") as session:
        cell_id = (await session.exec("tools.echo({value: 1})")).cell_id
        change = """UPDATE codemode_entries SET entry = replace(entry, '["Begun",3,', ?)"""
        runtime._settings.storage._database.transact(
            lambda sql: sql.rows(change, edit), writes=True
        )
        with pytest.raises(StorageError, match=f"{cell_id}.*{told}"):
            await session.resume(cell_id)
