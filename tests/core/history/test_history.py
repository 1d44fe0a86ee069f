import itertools
import json
import threading
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import anyio
import pytest
from databases import opened
from support import TOOLS, Held

from codemode import History, Limits, Runtime, StorageError, sync, tool
from codemode._core.history import store, stored
from codemode._core.storage import memory
from codemode._core.storage.records import Records

pytestmark = pytest.mark.anyio

SECRET = "4242-4242"


@tool(approval=True)
async def refund(amount: int) -> int:
    return amount


async def leak(card: str) -> None:
    raise KeyError(card)


def recording(storage=None, history=True, tools=(), **options):
    return Runtime([*TOOLS, refund, leak, *tools], storage=storage, history=history, **options)


async def test_every_cell_and_direct_call_leaves_a_record(storage):
    async with recording(storage) as runtime:
        session = runtime.session("s")
        plain = await session.exec("text('hi'); [2n ** 70n, new Uint8Array([0])]", call_id="x")
        await session.exec("\nawait tools.panic()")
        await session.exec("  ")
        await session.call("add", {"a": 1, "b": 2})
        await session.call("fail", {"message": "no"})
        await runtime.run("throw 1")
        first, panicked, refused, added, failed = await session.history()
        assert [r.source for r in await runtime.history(status="failed")][-1] == "throw 1"

    assert (first.cell_id, first.call_id, first.status) == (plain.cell_id, "x", "completed")
    assert (first.value, first.output, first.usage) == ([2**70, b"\0"], plain.output, plain.usage)
    assert first.started_at < first.ended_at <= panicked.started_at
    assert first.runs[0].shown_bytes == len(plain.text)
    (call,) = panicked.calls
    assert (panicked.error.line, call.status, call.output) == (2, "aborted", "aborted")
    assert call.exception == "KeyError: 'a secret'" and "in panic" in call.traceback
    assert (refused.cell_id, refused.source, refused.refusal) == (None, "  ", "bad_request")
    assert (added.is_direct, added.status, added.calls[0].output) == (True, "completed", 3)
    assert (failed.status, failed.error.message, failed.calls[0].traceback) == (
        "failed",
        "no",
        None,
    )
    assert json.loads(json.dumps(panicked.to_dict()))["calls"][0]["status"] == "aborted"


async def test_one_record_follows_a_cell_through_pauses_and_replicas(database_url):
    source = """await tools.panic().catch(() => text("before"));
        await Promise.allSettled([1, 2].map((amount) => tools.refund({amount}))); text("after")"""
    async with recording(database_url) as one, recording(database_url) as other:
        paused = await one.session("s").exec(source)
        (record,) = await other.history(status="paused")
        assert [call.status for call in record.calls] == ["aborted", "paused", "paused"]
        first, second = paused.approvals
        await other.session("s").resume(paused.cell_id, edit={first.id: {"amount": 5}}, by="Ada")
        done = await one.session("s").resume(paused.cell_id, deny={second.id: "No."}, by="Bob")
        (record,) = await other.session("s").history()
    assert [(run.status, len(run.calls)) for run in record.runs] == [
        ("paused", 3),
        ("paused", 1),
        ("completed", 1),
    ]
    assert [(d.by, d.approved, d.input, d.edit, d.reason) for d in record.decisions] == [
        ("Ada", True, {"amount": 1}, {"amount": 5}, None),
        ("Bob", False, {"amount": 2}, None, "No."),
    ]
    assert [call.status for call in record.calls] == ["aborted", "ok", "denied"]
    assert record.calls[0].traceback and record.calls[1].input == {"amount": 5}
    assert (record.output, record.usage) == ("before\nafter", done.usage)


async def test_a_paused_direct_call_and_a_terminated_cell_keep_their_records():
    async with recording() as runtime:
        session = runtime.session("s")
        approval = (await session.call("refund", {"amount": 1})).approval
        await session.resume(approval.cell_id, approve=[approval.id])
        for cell_id in (
            (await session.call("refund", {"amount": 2})).approval.cell_id,
            (await session.exec("tools.refund({amount: 3})")).cell_id,
        ):
            await session.wait(cell_id, terminate=True)
            await session.wait(cell_id, terminate=True)
        found = await session.history(tool="refund")
    assert [(r.status, r.is_direct, len(r.runs), r.calls[0].status) for r in found] == [
        ("completed", True, 2, "ok"),
        ("terminated", True, 2, "not_started"),
        ("terminated", False, 2, "not_started"),
    ]


async def test_an_approvers_answers_are_decisions():
    async with recording(
        approver=lambda approval, ctx: approval.input["amount"] < 2 or "Too much."
    ) as runtime:
        await runtime.run("await tools.refund({amount: 1}); await tools.refund({amount: 2})")
        await runtime.session().call("refund", {"amount": 1})
        cell, direct = await runtime.history()
    assert [(d.approved, d.reason) for d in cell.decisions] == [(True, None), (False, "Too much.")]
    assert [d.approved for d in direct.decisions] == [True]


async def test_running_cancelled_and_interrupted_cells_are_on_record():
    held, limits = Held(), Limits(linger_seconds=0)
    async with recording(tools=[held.tool], limits=limits) as runtime:
        session = runtime.session("s")
        paused = await session.exec("await tools.refund({amount: 1}); await tools.held({})")
        async with anyio.create_task_group() as group:
            group.start_soon(
                partial(session.resume, paused.cell_id, approve=[paused.approvals[0].id])
            )
            await held.entered.wait()
            running = await session.exec(
                "text('a'); yield_control(); text('b'); await tools.hang()"
            )
            assert [(r.status, r.ended_at) for r in await session.history()] == [
                ("running", None)
            ] * 2
            group.cancel_scope.cancel()
        await session.wait(running.cell_id, terminate=True)
        cut, ended = await session.history()
    assert (cut.status, cut.calls[1].status, len(cut.decisions)) == ("interrupted", "cancelled", 1)
    assert (ended.status, ended.output) == ("terminated", "a\nb")


async def test_a_resume_that_cannot_replay_leaves_the_record_paused_and_undecided():
    async with recording() as runtime:
        paused = await runtime.session("s").exec(
            "await tools.add({a: 1, b: 1}); tools.refund({amount: 1})"
        )
        strict = runtime.session("s", limits=Limits(max_calls=1))
        assert (await strict.resume(paused.cell_id, approve=[paused.approvals[0].id])).refusal
        (record,) = await strict.history()
    assert (record.status, record.refusal, record.decisions) == ("paused", "replay_failed", [])
    assert [call.status for call in record.calls] == ["ok", "paused"]


async def test_records_are_filtered_paged_and_deleted(storage):
    async with recording(storage) as runtime:
        ours, theirs = runtime.session("x" * 300), runtime.session("theirs")
        for number in range(6):
            await ours.call("fail" if number % 3 else "echo", call_id=str(number))
        await theirs.call("echo", {"value": 1}, call_id="6")
        everything = await runtime.history()

        async def ids(of, **filters):
            pages = [await of.history(limit=2, **filters)]
            while pages[-1].next:
                pages.append(await of.history(limit=2, after=pages[-1].next, **filters))
            return "|".join("".join(record.call_id for record in page) for page in pages)

        assert everything[0].session_id == ours.id
        assert await ids(ours) == "01|23|45"
        assert await ids(runtime, newest_first=True) == "65|43|21|0"
        assert await ids(runtime, tool="echo") == "03|6"
        assert await ids(ours, tool="echo", newest_first=True) == "30"
        assert await ids(runtime, tool="echo", status="completed") == "6"
        since, until = everything[2].started_at, everything[5].started_at
        assert await ids(ours, since=since, until=until.replace(tzinfo=None)) == "23|4"
        await ours.delete()
        assert await ids(runtime) == await ids(runtime, tool="echo") == "6"


async def test_a_page_of_large_records_is_shorter(storage, monkeypatch):
    monkeypatch.setattr(store, "MAX_PAGE_BYTES", 1)
    async with recording(storage) as runtime:
        for source in "1", "2":
            await runtime.run(source)
        (one,) = page = await runtime.history()
        (two,) = last = await runtime.history(after=page.next)
    assert (one.value, two.value, last.next) == (1, 2, None)


async def test_records_expire_and_are_not_made_unless_asked_for(storage):
    for history in False, History(keep_seconds=1e-6):
        async with recording(storage, history) as runtime:
            await runtime.session("s").exec("await tools.add({a: 1, b: 2})")
            assert await runtime.history() == []


async def test_expired_records_are_swept_from_the_database(database_url):
    async with recording(database_url, History(keep_seconds=1e-6)) as runtime:
        await runtime.session("s").call("add", {"a": 1, "b": 2})
    async with opened(database_url) as storage:
        await storage.delete("another")
        for table in "codemode_records", "codemode_record_tools":
            assert (
                await storage._read(lambda sql, table=table: sql.rows(f"SELECT * FROM {table}"))
                == []
            )


def hide(value):
    if isinstance(value, dict):
        value.pop("value", None)  # It has a copy, so the cell's result stays whole.
    return json.loads(json.dumps(value).replace(SECRET, "****"))


def choke(value):
    raise ValueError(value)


@pytest.mark.parametrize(
    "history", [History(values=False), History(redact=hide), History(redact=choke)]
)
async def test_values_can_be_kept_out(history, sqlite_url, caplog):
    source = f"""const card = text(await tools.echo({{value: "{SECRET}"}})) ?? "{SECRET}";
        await tools.leak({{card}}).catch(() => {{}}); await tools.refund({{amount: 1}})"""
    async with recording(sqlite_url, history) as runtime:
        session = runtime.session("s")
        paused = await session.exec(source)
        await session.resume(paused.cell_id, deny={paused.approvals[0].id: SECRET}, by="Ada")
        (record,) = await session.history()
    async with opened(sqlite_url) as storage:
        ((text,),) = await storage._read(
            lambda sql: sql.rows("SELECT record FROM codemode_records")
        )
    assert SECRET not in text and paused.calls[0].input == {"value": SECRET}
    assert not any(SECRET in entry.getMessage() for entry in caplog.records)
    assert [call.status for call in record.calls] == ["ok", "aborted", "denied"]
    assert (record.error.kind, record.decisions[0].by) == ("script", "Ada")
    expected = {None: "KeyError", hide: "KeyError: '****'", choke: None}[history.redact]
    assert record.calls[1].exception == expected


async def test_large_values_are_cut_and_never_crowd_out_a_traceback():
    source = "for (const n of [1, 2, 3]) await tools.echo({value: 'é'.repeat(5000)}); tools.panic()"
    async with recording(history=History(max_value_bytes=3000, max_bytes=7000)) as runtime:
        await runtime.run(source)
        (record,) = await runtime.history()
    first, _, last, panic = record.calls
    assert first.cut and first.input.startswith('{"value":"éé') and first.output == "é" * 1500 + "…"
    assert (last.cut, last.input, last.output) == (
        True,
        None,
        None,
    ) and "KeyError" in panic.traceback


@pytest.mark.parametrize("fault", ["fails", "hangs", "bug"])
async def test_broken_history_changes_no_result(fault, monkeypatch):
    async def update(*arguments):
        if fault == "hangs":
            await anyio.sleep_forever()
        raise StorageError("down") if fault == "fails" else ZeroDivisionError

    monkeypatch.setattr(Records, "update", update)
    monkeypatch.setattr(store, "WAIT_SECONDS", 0.01 if fault == "hangs" else 3600)
    monkeypatch.setattr(store, "_FLUSH_SECONDS", 0.01)
    async with recording() as runtime:
        session = runtime.session("s")
        paused = await session.exec("await tools.refund({amount: 1})")
        monkeypatch.setattr(store, "WAIT_SECONDS", 3600)  # Once it lags, nobody waits again.
        done = await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
        assert (done.value, (await session.call("add", {"a": 1, "b": 1})).output) == (1, 2)


async def test_a_stuck_redactor_holds_no_cell_past_its_time(monkeypatch):
    monkeypatch.setattr(store, "WAIT_SECONDS", 3600)
    free = threading.Event()
    history = History(redact=lambda value: free.wait() and value)
    async with recording(history=history, limits=Limits(wall_seconds=0.3)) as runtime:
        result = await runtime.run("await tools.hang()")
        free.set()
        (record,) = await runtime.history()
    assert result.error.kind == record.error.kind == "timeout"


async def test_a_failed_write_is_tried_again_unless_its_session_is_deleted(monkeypatch):
    update, is_down, landed = Records.update, True, anyio.Event()

    async def flaky(self, *arguments):
        if is_down:
            raise StorageError("down")
        await update(self, *arguments)
        landed.set()

    monkeypatch.setattr(Records, "update", flaky)
    monkeypatch.setattr(store, "_RETRY_SECONDS", [0.02] * 1000)
    async with recording() as runtime:
        for id in "deleted", "kept":
            await runtime.session(id).exec("")
        await runtime.session("deleted").delete()
        is_down = False
        await landed.wait()
        assert [record.session_id for record in await runtime.history()] == ["kept"]
        assert not runtime._supervisor.history._unsaved


async def test_writes_give_one_record_in_whatever_order_they_land(monkeypatch):
    changes = []

    async def hold(self, session_id, name, change, keep_seconds):
        changes.append(change)

    monkeypatch.setattr(Records, "update", hold)
    async with recording() as runtime, runtime.session() as session:
        paused = await session.exec("tools.panic().catch(text); await tools.refund({amount: 1})")
        await session.resume(paused.cell_id, approve=[paused.approvals[0].id])
    outcomes = set()
    for order in itertools.permutations([*changes, changes[0]]):
        text = None
        for change in order:
            text = change(text).text
        outcomes.add(text)
    assert len(changes) == 4 and len(outcomes) == 1


async def test_memory_has_a_cap_and_the_largest_session_gives_way(monkeypatch):
    monkeypatch.setattr(memory, "MAX_RECORD_BYTES", 100_000)
    async with recording() as runtime:
        for id in ["quiet"] * 3 + ["flood"] * 100:
            await runtime.session(id).call("echo", {"value": "x" * 2000})
        assert len(await runtime.session("quiet").history()) == 3
        assert 5 < len(await runtime.session("flood").history()) < 30


@pytest.mark.parametrize(
    "bad", [{"status": "ok"}, {"tool": 1}, {"since": "today"}, {"after": "W10"}, {"limit": -1}]
)
async def test_a_bad_filter_is_named(bad):
    async with recording() as runtime:
        with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
            await runtime.history(**bad)


@pytest.mark.parametrize("bad", [{"keep_seconds": 0}, {"values": "no"}, {"redact": leak}])
def test_bad_settings_are_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        History(**bad)


def test_the_blocking_runtime_has_history():
    with sync.Runtime(history=True) as runtime:
        runtime.session("s").exec("1")
        assert runtime.history() == runtime.session("s").history() != []


def test_a_record_of_format_1_is_read_and_a_newer_one_refused():
    text = Path(__file__).with_name("record_1.json").read_text()
    record = stored.from_stored(text)
    assert (record.status, record.value, record.decisions[0].by) == ("completed", 5, "Ada")
    assert record.started_at < datetime.now(UTC) and record.calls[0].exception.startswith(
        "KeyError"
    )
    with pytest.raises(StorageError, match="Upgrade codemode"):
        stored.from_stored(text.replace('"version":1', '"version":3'))
