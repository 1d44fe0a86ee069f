import asyncio
import time
from functools import partial

import anyio
import anyio.lowlevel
import pytest
from support import TOOLS, Held, children, eventually

from codemode import Limits, Provider, Runtime

pytestmark = pytest.mark.anyio


class Slow(Provider):
    def __init__(self):
        self.entered, self.release, self.closes = anyio.Event(), anyio.Event(), 0

    async def start(self):
        self.entered.set()
        await self.release.wait()

    async def aclose(self):
        self.closes += 1


async def refused(work):
    with pytest.raises(RuntimeError, match="closed"):
        await work()


@pytest.mark.parametrize("rest", ["await p", "await 0; notify(1); for (;;);", "1", "throw 1"])
async def test_cancelling_exec_unwinds_its_handlers_first(rest):
    held = Held()
    async with Runtime([held.tool], limits=Limits(max_live_cells=1)) as runtime:
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.session().exec, f"const p = tools.held({{}}); {rest}")
            await held.entered.wait()
            group.cancel_scope.cancel()
        assert held.unwound.is_set()
        assert (await runtime.run("1")).value == 1


async def test_a_cell_cancelled_while_it_waits_for_a_slot_never_runs():
    held = Held()
    async with Runtime([*TOOLS, held.tool], limits=Limits(max_live_cells=1)) as runtime:
        session = runtime.session()
        first = await session.exec("yield_control(); await tools.hang()")
        async with anyio.create_task_group() as group:
            group.start_soon(session.exec, "await tools.held({})")
            await anyio.wait_all_tasks_blocked()
            group.cancel_scope.cancel()
        late = await runtime.session(limits=Limits(wall_seconds=0.01)).exec("1")
        await session.wait(first.cell_id, terminate=True)
        assert (await session.exec("1")).value == 1
    assert held.runs == 0
    assert late.error.kind == "timeout" and "max_live_cells" in late.text


async def test_cancelling_wait_leaves_the_cell_running():
    held = Held()
    async with Runtime([held.tool]) as runtime, runtime.session() as session:
        cell = await session.exec("yield_control(); text('a'); await tools.held({})")
        async with anyio.create_task_group() as group:
            group.start_soon(session.wait, cell.cell_id)
            await held.entered.wait()
            group.cancel_scope.cancel()
        held.release.set()
        assert (await session.wait(cell.cell_id)).output == "a\nreleased"


async def test_a_cancelled_caller_starts_no_direct_call():
    held = Held()
    async with Runtime([held.tool]) as runtime, runtime.session() as session:
        with anyio.CancelScope() as scope:
            scope.cancel()
            await session.call("held")
    assert held.runs == 0


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_after_a_double_cancel_the_session_still_joins_the_handler():
    held = Held(cancellable=False)
    async with Runtime([held.tool]) as runtime:
        session = runtime.session()
        task = asyncio.create_task(session.exec("await tools.held({})"))
        await held.entered.wait()
        for _ in range(2):
            task.cancel()
            await anyio.wait_all_tasks_blocked()
        assert task.cancelled()
        closing = asyncio.create_task(session.aclose())
        await anyio.wait_all_tasks_blocked()
        closed_early = closing.done()
        held.release.set()
        await closing
    assert not closed_early


@pytest.mark.parametrize("owner", ["session", "runtime"])
async def test_closing_from_another_task_ends_cells_and_calls(owner):
    held, direct, results, before = Held(), Held("direct"), [], children()

    async def keep(work, argument):
        results.append((await work(argument)).status)

    async with Runtime([held.tool, direct.tool]) as runtime, anyio.create_task_group() as group:
        session = runtime.session()
        group.start_soon(keep, session.exec, "await tools.held({})")
        group.start_soon(keep, session.call, "direct")
        await held.entered.wait()
        await direct.entered.wait()
        await (session if owner == "session" else runtime).aclose()
        assert held.unwound.is_set() and direct.unwound.is_set()
        await refused(partial(session.exec, "1"))
    assert sorted(results) == ["cancelled", "terminated"]
    assert children() == before


@pytest.mark.parametrize("owner", ["session", "runtime"])
@pytest.mark.parametrize("place", ["handler", "listener", "direct call"])
async def test_closing_from_inside_does_not_deadlock(owner, place):
    async def leave() -> None:
        await (session if owner == "session" else runtime).aclose()
        await anyio.lowlevel.checkpoint()

    before = children()
    async with Runtime([leave, *TOOLS]) as runtime:
        session = runtime.session(on_event=lambda event: leave() if event.text else None)
        if place == "direct call":
            assert (await session.call("leave")).status == "cancelled"
        else:
            first = "tools.leave()" if place == "handler" else "text(1)"
            assert (await session.exec(f"{first}; await tools.hang()")).status == "terminated"
    assert children() == before


async def test_a_listener_may_terminate_its_cell(caplog):
    async def listen(event):
        await session.wait(event.cell_id, terminate=True)

    async with Runtime() as runtime, runtime.session(on_event=listen) as session:
        assert (await session.exec("notify(1); for (;;);")).status == "terminated"
    assert not caplog.records


async def test_closing_while_the_launcher_starts_leaves_no_process():
    before, runtime = children(), Runtime()
    async with anyio.create_task_group() as group:
        group.start_soon(refused, partial(runtime.run, "1"))
        while children() == before:
            await anyio.lowlevel.checkpoint()
        await runtime.aclose()
    await eventually(lambda: children() == before)


@pytest.mark.parametrize("owner", ["session", "runtime"])
async def test_closing_while_a_provider_starts_closes_it(owner):
    slow = Slow()
    runtime = Runtime(providers=[slow] if owner == "runtime" else [])
    session = runtime.session(providers=[slow] if owner == "session" else [])
    async with anyio.create_task_group() as group:
        group.start_soon(refused, partial(session.exec, "1"))
        await slow.entered.wait()
        group.start_soon((session if owner == "session" else runtime).aclose)
        await anyio.wait_all_tasks_blocked()
        slow.release.set()
    assert slow.closes == 1
    await runtime.aclose()


async def test_the_users_exception_leaves_as_it_is():
    with pytest.raises(KeyError):
        async with Runtime(TOOLS) as runtime, runtime.session() as session:
            await session.exec("yield_control(); await tools.hang()")
            raise KeyError


async def test_a_call_made_after_the_body_returned_only_lingers():
    source = "(async () => { for (let i = 0; i < 9; i++) await 0; await tools.hang() })(); 1"
    async with Runtime(TOOLS, limits=Limits(linger_seconds=0.05)) as runtime:
        result = await runtime.run(source)
    assert result.value == 1 and "without awaiting" in result.text


async def test_a_flood_of_output_cannot_outlast_the_time_to_linger():
    source = """
        for (let i = 0; i < 20; i++) text("x".repeat(20000));
        (async () => { for (let i = 0; i < 9; i++) await 0; for (;;) text("x".repeat(20000)) })();
        1
    """
    async with Runtime(limits=Limits(linger_seconds=0, yield_seconds=None)) as runtime:
        slower_than_the_cell = runtime.session(on_event=lambda event: time.sleep(0.004))
        result = await slower_than_the_cell.exec(source)
    assert (result.status, result.value) == ("completed", 1)


async def test_a_flood_of_output_cannot_outlast_the_wall_time():
    async with Runtime(limits=Limits(wall_seconds=0.2, yield_seconds=None)) as runtime:
        slower_than_the_cell = runtime.session(on_event=lambda event: time.sleep(0.004))
        result = await slower_than_the_cell.exec('for (;;) text("x".repeat(20000))')
    assert "wall_seconds" in result.error.message


async def test_a_source_may_be_of_a_subclass_of_str():
    class Markup(str):
        def removeprefix(self, prefix):
            return Markup(super().removeprefix(prefix))

        def replace(self, old, new):
            return Markup(super().replace(old, new))

    async with Runtime() as runtime:
        assert (await runtime.run(Markup("1"))).value == 1


def test_a_forgotten_call_that_fails_is_reported(run):
    result = run("tools.fail({message: 'no stock'}); tools.echo({value: 1}); 1")
    assert [call.status for call in result.calls] == ["failed", "ok"]
    assert result.text.endswith("errors:\n  ToolError: no stock (line 1, call 1 to fail)")
    assert "Note" not in run("await tools.fail({message: 'x'}).catch(() => 1)").text


async def test_after_a_failure_queued_calls_never_start():
    limits = Limits(max_concurrent_calls=1, linger_seconds=0.2)
    async with Runtime(TOOLS, limits=limits) as runtime:
        result = await runtime.run("tools.hang(); tools.echo({value: 1}); throw 1")
    assert [call.status for call in result.calls] == ["cancelled", "not_started"]
