import threading
from contextvars import ContextVar

import anyio
import anyio.from_thread
import pytest
from calling import constant
from support import Held

from codemode import Limits, Runtime, tool

pytestmark = pytest.mark.anyio

user = ContextVar("user")


@pytest.mark.parametrize(("mode", "at_once"), [("cell", 1), ("parallel", 2), ("exclusive", 1)])
async def test_direct_calls_overlap_only_if_parallel(mode, at_once):
    held = Held(concurrency=mode)
    async with Runtime([held.tool]) as runtime, runtime.session() as session:
        async with anyio.create_task_group() as group:
            group.start_soon(session.call, "held")
            group.start_soon(session.call, "held")
            await anyio.wait_all_tasks_blocked()
            assert held.runs == at_once
            held.release.set()
        assert held.runs == 2


@pytest.mark.parametrize(("mode", "at_once"), [("cell", 3), ("exclusive", 1)])
async def test_calls_of_a_cell_overlap_up_to_the_limit(mode, at_once):
    held = Held(concurrency=mode)
    async with Runtime([held.tool], limits=Limits(max_concurrent_calls=3)) as runtime:
        async with anyio.create_task_group() as group:
            group.start_soon(runtime.run, "Promise.all([1, 2, 3, 4].map(() => tools.held()))")
            await held.entered.wait()
            await anyio.wait_all_tasks_blocked()
            assert held.runs == at_once
            held.release.set()
        assert held.runs == 4


async def test_abandoned_thread_keeps_its_lock():
    release, order = threading.Event(), []

    @tool(concurrency="exclusive", timeout=0.01)
    def stuck():
        release.wait(20)
        order.append("stuck")

    async def after():
        order.append("after")

    async with Runtime([stuck, after]) as runtime, runtime.session() as session:
        assert "timed out" in (await session.exec("await tools.stuck()")).error.message
        async with anyio.create_task_group() as group:
            group.start_soon(session.call, "after")
            await anyio.wait_all_tasks_blocked()
            release.set()
    assert order == ["stuck", "after"]


async def test_handler_that_is_not_cancellable_is_waited_for():
    held = Held(cancellable=False)
    async with Runtime([held.tool]) as runtime, anyio.create_task_group() as group:
        group.start_soon(runtime.run, "await tools.held()")
        await held.entered.wait()
        group.cancel_scope.cancel()
        with anyio.CancelScope(shield=True):
            await anyio.wait_all_tasks_blocked()
        assert not held.unwound.is_set()
        held.release.set()


async def test_each_call_has_its_own_copy_of_the_callers_variables():
    def blocking():
        return user.set("changed").old_value

    async def awaiting():
        return blocking()

    cell = "Promise.all([tools.awaiting(), tools.awaiting(), tools.blocking(), tools.blocking()])"
    async with Runtime([blocking, awaiting], limits=Limits(max_concurrent_calls=1)) as runtime:
        for name in "ada", "bob":
            user.set(name)
            assert (await runtime.run(cell)).value == [name] * 4


@pytest.mark.parametrize("outer", ["cell", "exclusive"])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_handlers_may_run_cells_that_need_an_exclusive_tool(outer, in_thread):
    async def awaiting():
        return (await session.exec("await tools.inner()")).value

    def blocking():
        return anyio.from_thread.run(awaiting)

    tools = [
        tool(blocking if in_thread else awaiting, name="outer", concurrency=outer),
        constant("inner", 1, concurrency="exclusive"),
    ]
    runtime = Runtime(tools, limits=Limits(max_concurrent_calls=2))
    async with runtime, runtime.session() as session:
        result = await session.exec("Promise.all([1, 2, 3].map(() => tools.outer()))")
        assert result.value == [1, 1, 1]
        assert (await session.call("outer")).output == 1


async def test_handlers_direct_call_passes_a_direct_call_that_waits_for_it():
    entered, release = anyio.Event(), anyio.Event()

    async def outer():
        entered.set()
        await release.wait()
        return (await session.call("inner")).output

    async def run_cell():
        assert (await session.exec("await tools.outer()")).value == 1

    runtime = Runtime([outer, constant("inner", 1), constant("alone", concurrency="exclusive")])
    async with runtime, runtime.session() as session:
        with anyio.fail_after(20):
            async with anyio.create_task_group() as group:
                group.start_soon(run_cell)
                await entered.wait()
                group.start_soon(session.call, "alone")
                await anyio.wait_all_tasks_blocked()
                release.set()


async def test_endless_nesting_fails_with_the_limits_name():
    async def deeper():
        result = await runtime.run("await tools.deeper()")
        return result.value if result.success else result.error.message

    async with Runtime([deeper], limits=Limits(max_live_cells=3)) as runtime:
        with anyio.fail_after(20):
            assert "max_live_cells" in await deeper()
