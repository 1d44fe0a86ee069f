import asyncio
import json

import anyio
import pytest
from support import TOOLS, Held, short

from codemode import Limits, Runtime
from codemode._core.cells import supervisor

pytestmark = pytest.mark.anyio


async def test_each_look_reports_only_what_is_new():
    held = Held()
    source = """const slow = tools.held({}); await tools.echo({value: 1});
        text("a"); notify("n"); yield_control(); text("b"); return slow"""
    async with Runtime([*TOOLS, held.tool]) as runtime, runtime.session() as session:
        first = await session.exec(source, call_id="x")
        held.release.set()
        last = await session.wait(first.cell_id)
        again = await session.wait(first.cell_id)
    assert first.text.startswith(f"Script running with cell ID {first.cell_id}\nWall time ")
    assert (first.output, first.notifications, first.success) == ("a", ["n"], True)
    assert (last.output, last.notifications, last.value) == ("b\nreleased", [], "released")
    assert [short(call.id) for call in first.calls + last.calls] == ["x/code-2", "x/code-1"]
    assert again.error.kind == "script" and "Unknown cell ID" in again.text


async def test_the_pragma_lowers_limits_and_cannot_raise_them():
    pragma = '// @exec: {"yield_time_ms": %d, "max_output_tokens": %d}\n'
    async with Runtime(TOOLS, limits=Limits(max_output_tokens=50)) as runtime:
        slow = await runtime.session().exec(pragma % (0, 9) + "await tools.hang()")
        eager = runtime.session(limits=Limits(yield_seconds=0))
        capped = await eager.exec(pragma % (10**9, 9) + "await tools.hang()")
        long = await runtime.run(pragma % (0, 10**6) + "'x'.repeat(999)")
    assert (slow.status, capped.status, long.status) == ("running", "running", "completed")
    assert long.output.count("x") == 200 + 1  # One is in the notice.


@pytest.mark.parametrize("fault", ["{", "[]", '{"a": 1}', '{"yield_time_ms": -1}', "{}; text(1)"])
def test_a_bad_pragma_runs_nothing(run, fault):
    result = run(f"// @exec: {fault}\ntools.echo({{value: 1}})")
    assert (result.error.kind, result.error.line, result.calls) == ("syntax", 1, [])
    assert "pragma" in result.text


@pytest.mark.parametrize("source", ["", " \r\n", "\ufeff", "// @exec: {}", None])
def test_an_empty_cell_is_refused(run, source):
    assert run(source).error.kind == "syntax"


async def test_run_and_a_session_with_no_yield_time_never_yield():
    async with Runtime() as runtime:
        session = runtime.session(limits=Limits(yield_seconds=None))
        for execute in runtime.run, session.exec:
            assert (await execute("text(1); yield_control(); 2")).output == "1\n2"


async def test_terminate_cancels_and_reports_the_calls():
    held = Held()
    async with Runtime([held.tool]) as runtime, runtime.session() as session:
        cell = await session.exec("yield_control(); text('a'); await tools.held({})")
        await held.entered.wait()
        result = await session.wait(cell.cell_id, terminate=True)
        assert held.unwound.is_set()
    assert (result.status, result.success, result.output) == ("terminated", True, "a")
    assert [call.status for call in result.calls] == ["cancelled"]


async def test_completion_wins_over_terminate():
    printed = anyio.Event()
    async with Runtime(TOOLS) as runtime:
        session = runtime.session(on_event=lambda event: event.text and printed.set())
        cell = await session.exec("yield_control(); tools.hang(); return 7")
        await printed.wait()
        result = await session.wait(cell.cell_id, terminate=True)
    assert (result.status, result.value) == ("completed", 7)


async def test_odd_arguments_of_wait_lose_nothing():
    async with Runtime(TOOLS) as runtime, runtime.session() as session:
        id = (await session.exec("yield_control(); await tools.hang()")).cell_id
        for bad in "soon", float("nan"), True:
            assert "must be a number" in (await session.wait(id, yield_seconds=bad)).text
            assert "must be a number" in (await session.wait(id, max_output_tokens=bad)).text
        assert (await session.wait(id, yield_seconds=-1)).status == "running"
        id = (await session.exec("yield_control(); 'ab'.repeat(99)")).cell_id
        result = await session.wait(id, yield_seconds=10**400, max_output_tokens=2.0)
    assert result.output.splitlines()[::2] == ["abab", "abab"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_wait_cancelled_as_the_cell_yields_loses_nothing():
    held, cancelled = Held(), asyncio.Event()

    def listen(event):
        if event.text == "a":
            waiting.cancel()
            cancelled.set()

    source = """yield_control(); await tools.held({});
        text("a"); yield_control(); text("b"); await tools.next({})"""
    later = Held("next")
    async with Runtime([held.tool, later.tool]) as runtime:
        session = runtime.session(on_event=listen)
        id = (await session.exec(source)).cell_id
        waiting = asyncio.create_task(session.wait(id))
        held.release.set()
        await later.entered.wait()
        await asyncio.wait([waiting])
        result = await session.wait(id, terminate=True)
    assert waiting.cancelled()
    assert (result.status, result.output) == ("terminated", "a\nb")
    assert [call.status for call in result.calls] == ["ok", "cancelled"]


async def test_two_waits_share_the_output_and_both_see_the_end():
    held, results = Held(), []

    async def wait(id):
        results.append(await session.wait(id))

    async with Runtime([held.tool]) as runtime, runtime.session() as session:
        cell = await session.exec("yield_control(); await tools.held({})")
        async with anyio.create_task_group() as group:
            group.start_soon(wait, cell.cell_id)
            group.start_soon(wait, cell.cell_id)
            await anyio.wait_all_tasks_blocked()
            held.release.set()
    seen = sorted((result.status, result.output, len(result.calls)) for result in results)
    assert seen == [("completed", "", 0), ("completed", "released", 1)]


@pytest.mark.parametrize("limit", ["UNREAD_SECONDS", "MAX_UNREAD"])
async def test_unread_results_expire(monkeypatch, limit):
    monkeypatch.setattr(supervisor, limit, 0)
    async with Runtime(limits=Limits(max_live_cells=1)) as runtime, runtime.session() as session:
        cell = await session.exec("yield_control()")
        await runtime.run("1")  # It gets the only slot once the first has ended.
        assert "expired" in (await session.wait(cell.cell_id)).text


def test_the_json_form(run):
    result = run(
        "await tools.echo({value: new Uint8Array([1])}); image('data:image/png;base64,AA==')"
    )
    data = json.loads(result.to_json())
    assert data == result.to_dict()
    assert data["calls"][0]["output"] == "AQ==" and "exception" not in data["calls"][0]
    assert [block["type"] for block in data["content"]] == ["text", "image"]
    huge = json.loads(run("10n ** 5000n").to_json(), parse_int=str)
    assert huge["value"] == "1" + "0" * 5000
