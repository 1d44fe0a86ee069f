import contextvars
import gc
import weakref

import anyio
import pytest
from support import TOOLS, Held

from codemode import Limits, Runtime, ToolContext

pytestmark = pytest.mark.anyio


async def test_stored_values_belong_to_a_session_id():
    async with Runtime() as runtime:
        async with runtime.session("a") as named, runtime.session() as anonymous:
            for session in named, anonymous:
                await session.exec("globalThis.g = 1; store('k', [1]); throw 1")
        probe = "[load('k') ?? 'none', typeof g]"
        assert (await runtime.session("a").exec(probe)).value == [[1], "undefined"]
        for other in "b", anonymous.id:
            assert (await runtime.session(other).exec(probe)).value == ["none", "undefined"]


async def test_a_cell_id_resolves_in_its_own_conversation_only():
    held = Held()
    async with Runtime([held.tool]) as runtime:
        id = (await runtime.session("a").exec("yield_control(); await tools.held({})")).cell_id
        assert not (await runtime.session("b").wait(id, terminate=True)).success
        await runtime.session("a").aclose()  # It did not begin the cell.
        held.release.set()
        assert (await runtime.session("a").wait(id)).value == "released"


async def test_allow_hides_the_other_tools():
    async with Runtime(TOOLS) as runtime, runtime.session(allow=["add"]) as session:
        assert (await session.exec("ALL_TOOLS.map(t => t.name)")).value == ["add"]
        assert "echo" not in session.description
        assert "echo" not in (await session.exec("await tools.ecko({})")).text
        assert not (await session.call("echo", {"value": 1})).success


async def test_many_tasks_share_a_session_and_keep_their_context():
    variable, values = contextvars.ContextVar("variable"), {}

    async def read(ctx: ToolContext) -> list:
        seen = variable.get()
        variable.set("changed")
        return [seen, ctx.deps]

    async def work(n):
        variable.set(n)
        values[n] = (await session.exec("Promise.all([tools.read(), tools.read()])")).value

    limits = Limits(max_live_cells=16, max_concurrent_calls=1)
    async with Runtime([read], limits=limits) as runtime, anyio.create_task_group() as group:
        session = runtime.session(deps="d")
        for n in range(60):
            group.start_soon(work, n)
    assert values == {n: [[n, "d"]] * 2 for n in range(60)}


async def test_events_come_in_order_and_a_faulty_listener_harms_nothing(caplog):
    events = []

    async def listen(event):
        events.append(event)
        raise ValueError

    async with Runtime(TOOLS) as runtime, runtime.session("s", on_event=listen) as session:
        result = await session.exec("notify('n'); await tools.echo({value: 1})", call_id="x")
    assert [(e.kind, e.call.status if e.call else e.text) for e in events] == [
        ("notify", "n"),
        ("call_started", "running"),
        ("call_ended", "ok"),
        ("output", "1"),
    ]
    assert {(e.session_id, e.cell_id, e.call_id) for e in events} == {("s", result.cell_id, "x")}
    assert result.value == 1 and len(caplog.records) == 4


async def test_a_nested_cell_with_no_slot_names_the_limit():
    async def nested() -> str:
        return (await runtime.run("1")).text

    async with Runtime([nested], limits=Limits(max_live_cells=1)) as runtime:
        assert "max_live_cells" in (await runtime.run("tools.nested()")).value


async def test_a_cell_that_was_read_is_not_kept():
    class Deps:
        pass

    async with Runtime(TOOLS) as runtime:
        kept = weakref.ref(deps := Deps())
        await runtime.run("await tools.echo({value: 1})", deps=deps)
        del deps
        await runtime.run("1")
        gc.collect()
        assert kept() is None


async def test_a_misspelt_name_in_allow_gets_a_warning(caplog):
    async with Runtime(TOOLS) as runtime:
        await runtime.session(allow=iter(["echo", "list_order"])).exec("1")
    assert caplog.messages == [
        "allow has 'list_order', which is the name of no tool. Did you mean 'list_orders'?"
    ]


async def test_a_log_is_no_journal():
    async with Runtime() as runtime, runtime.session() as session:
        async with session.log("h") as log:
            await log.append(1)
        with pytest.raises(LookupError, match="no journal"):
            await session.journal("log/h")
