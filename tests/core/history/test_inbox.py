import json
from datetime import date

import anyio
import pytest
from databases import append, opened
from support import Held

from codemode import InterruptedCell, Limits, Runtime, ToolError, sync, tool
from codemode.testing import replay

pytestmark = pytest.mark.anyio

THREE = "Promise.all([1, 2, 3].map((amount) => tools.refund({amount})))"


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @tool(approval=True)
    async def refund(amount: int, on: date | None = None) -> int:
        paid.append(amount)
        return amount

    return refund


async def test_the_inbox_has_every_session_and_pages_within_a_cell(storage, refund):
    ids = ["a", "x" * 300, "nul\0 \ud800"]
    async with Runtime([refund], storage=storage) as runtime:
        asked = [a for id in ids for a in (await runtime.session(id).exec(THREE)).approvals]
        asked.append((await runtime.session("a").call("refund", {"amount": 4})).approval)
        assert [approval.session_id for approval in asked[::3]] == [*ids, "a"]

        pages = [await runtime.pending(limit=2)]
        await runtime.session("a").resume(asked[0].cell_id, approve=[asked[0].id])
        while pages[-1].next:
            pages.append(await runtime.pending(limit=2, after=pages[-1].next))
        assert pages == [asked[at : at + 2] for at in range(0, 10, 2)]

        await runtime.session(ids[1]).delete()
        await runtime.session(ids[2]).wait(asked[6].cell_id, terminate=True)
        assert await runtime.pending() == [asked[1], asked[2], asked[9]]


async def test_expired_and_unreadable_cells_do_not_hide_later_ones(sqlite_url, refund, caplog):
    async with opened(sqlite_url) as storage:
        await append(storage, 0, '["Begun",99]', state="paused")
    async with Runtime([refund], storage=sqlite_url) as runtime:
        brief = runtime.session("brief", limits=Limits(approval_seconds=1e-6))
        for _ in range(4):
            await brief.call("refund", {"amount": 1})
        call = await runtime.session("s").call("refund", {"amount": 2})
        page = await runtime.pending(limit=1)
    assert (page, page.next) == ([call.approval], None) and "Upgrade codemode" in caplog.text


@pytest.mark.parametrize("bad", [{"limit": 0}, {"limit": 1001}, {"after": "?"}, {"after": 3}])
async def test_a_bad_page_is_refused(bad):
    async with Runtime() as runtime:
        for listing in runtime.pending, runtime.interrupted:
            with pytest.raises(ValueError, match=next(iter(bad))):
                await listing(**bad)


async def test_interrupted_cells_are_those_whose_host_is_gone(database_url):
    held = Held()
    async with opened(database_url) as storage:
        for name in "one", "two":
            await append(storage, 0, "entry", name=name, session="dead")
    async with (
        Runtime([held.tool], storage=database_url) as runtime,
        Runtime(storage=database_url) as other,
    ):
        await runtime.session("alive").exec("yield_control(); tools.held()")
        await held.entered.wait()
        for replica in runtime, other:
            first = await replica.interrupted(limit=1)
            second = await replica.interrupted(after=first.next)
            assert first == [InterruptedCell(session_id="dead", cell_id="one")]
            assert ([cell.cell_id for cell in second], second.next) == (["two"], None)


async def test_an_edit_runs_in_place_of_the_cells_arguments(storage, refund, paid, tmp_path):
    seen = []

    async def watch(call, ctx, next):
        seen.append(call.input["amount"])
        return await next()

    source = "[await tools.refund({amount: 300}), await tools.refund({amount: 7})]"
    async with Runtime([refund], storage=storage, middleware=[watch]) as runtime:
        session = runtime.session("s")
        (first,) = (await session.exec(source)).approvals
        edit = {first.id: {"amount": 100, "on": "2030-01-01"}}
        middle = await session.resume(first.cell_id, edit=edit, by="Ada")
        assert (await session.resume(first.cell_id, edit=edit)).text == middle.text
        last = await session.resume(first.cell_id, approve=[middle.approvals[0].id])
        (path := tmp_path / "journal").write_text(journal := await session.journal(first.cell_id))
    assert (last.value, paid, seen) == ([100, 7], [100, 7], [300, 100, 7, 7])
    assert middle.calls[0].input == edit[first.id]
    assert '"amount" is 100, not 300; "on" is "2030-01-01", not left out.' in middle.text
    assert "changed" not in last.text and "Ada" not in middle.text
    assert {"entry": "Signed", "by": "Ada"} in map(json.loads, journal.splitlines())
    assert (await anyio.to_thread.run_sync(replay, path)).value == [100, 7]


@pytest.mark.parametrize(
    "arguments", [{"amount": "all"}, {}, {"amount": 1, "on": "soon"}, {"amount": object()}, None]
)
async def test_an_invalid_edit_decides_nothing(refund, paid, arguments):
    async with Runtime([refund]) as runtime:
        session = runtime.session("s")
        one, two, three = (await session.exec(THREE)).approvals
        result = await session.resume(one.cell_id, approve=[one.id], edit={two.id: arguments})
        assert result.refusal == "bad_request" and "invalid arguments for refund" in result.text
        assert (paid, await runtime.pending()) == ([], [one, two, three])


async def test_an_edit_cannot_follow_a_decision_nor_get_round_middleware(refund, paid):
    async def cap(call, ctx, next):
        if call.input["amount"] > 10:
            raise ToolError("Over the cap.")
        return await next()

    async with Runtime([refund], middleware=[cap]) as runtime:
        session = runtime.session("s")
        one, two, _ = (await session.exec(THREE)).approvals
        await session.resume(one.cell_id, approve=[one.id])
        late = await session.resume(one.cell_id, edit={one.id: {"amount": 5}})
        both = await session.resume(one.cell_id, edit={two.id: {"amount": 5}}, deny={two.id: ""})
        capped = await session.resume(one.cell_id, edit={two.id: {"amount": 500}})
    assert (late.refusal, both.refusal) == ("bad_request", "bad_request")
    assert "Over the cap." in capped.error.message and paid == [1]


def test_the_blocking_runtime_edits_a_direct_call(refund):
    with sync.Runtime([refund]) as runtime:
        runtime.session("s").call("refund", {"amount": 3})
        (approval,) = runtime.pending()
        session = runtime.session(approval.session_id)
        result = session.resume(approval.cell_id, edit={approval.id: {"amount": 2}}, by="Ada")
        assert (result.value, runtime.pending(), runtime.interrupted()) == (2, [], [])
    assert '"amount" is 2, not 3' in result.text
