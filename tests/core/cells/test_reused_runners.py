"""A cell's calls share tasks. What a handler does to its task must not reach the next call."""

import asyncio

import pytest

from codemode import Limits, Runtime

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def cancels_itself() -> None:
    asyncio.current_task().cancel()


async def swallows_a_cancellation() -> None:
    asyncio.current_task().cancel()
    with pytest.raises(asyncio.CancelledError):
        await asyncio.sleep(0)


async def cancels_itself_later() -> None:
    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)


async def times_out() -> None:
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await asyncio.Event().wait()


async def cancellations() -> int:
    await asyncio.sleep(0)
    return asyncio.current_task().cancelling()


IN_TURN = "await tools.{}(); [await tools.cancellations(), await tools.cancellations()]"
QUEUED = "tools.{}(); Promise.all([tools.cancellations(), tools.cancellations()])"


@pytest.mark.parametrize("source", [IN_TURN, QUEUED], ids=["in turn", "queued"])
@pytest.mark.parametrize("first", [cancels_itself, swallows_a_cancellation, times_out])
async def test_the_next_call_gets_a_task_that_nobody_has_cancelled(first, source):
    async with Runtime([first, cancellations], limits=Limits(max_concurrent_calls=1)) as runtime:
        result = await runtime.run(source.format(first.__name__))
    assert [call.status for call in result.calls] == ["ok"] * 3
    assert result.value == [0, 0]


async def test_a_task_that_is_cancelled_while_it_is_idle_is_replaced():
    async with Runtime([cancels_itself_later, cancellations]) as runtime:
        assert (await runtime.run(IN_TURN.format("cancels_itself_later"))).value == [0, 0]


async def test_a_task_that_is_cancelled_between_queued_calls_hands_the_queue_on():
    async def fills_the_socket() -> str:
        await cancels_itself_later()
        return "x" * (4 << 20)

    tools, limits = [fills_the_socket, cancellations], Limits(max_concurrent_calls=1)
    async with Runtime(tools, limits=limits) as runtime:
        assert (await runtime.run(QUEUED.format("fills_the_socket"))).value == [0, 0]


async def test_a_result_whose_saving_is_cancelled_still_reaches_the_cell(sqlite_url):
    async with Runtime([cancels_itself, cancellations], storage=sqlite_url) as runtime:
        assert (await runtime.run(IN_TURN.format("cancels_itself"))).value == [0, 0]
