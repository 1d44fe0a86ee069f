import anyio
import pytest
from support import TOOLS, Held

from codemode import Limits, Runtime, ToolError, tool

pytestmark = pytest.mark.anyio

SPIN = "for (let n = 0; n < 3e6; n++);"


@tool(approval=True)
async def refund(amount: int) -> int:
    return amount


async def pause_and_approve(session, source="await tools.refund({amount: 1})"):
    paused = await session.exec(source)
    return paused, await session.resume(paused.cell_id, approve=[a.id for a in paused.approvals])


async def test_with_all_events_every_start_is_closed_by_a_pause_or_an_end():
    heard = []
    async with Runtime([refund]) as runtime:
        session = runtime.session(on_event=heard.append, events="all")
        paused, done = await pause_and_approve(session, "await tools.refund({amount: 1}); 2")
    assert [(event.kind, event.resumed, event.status) for event in heard] == [
        ("cell_started", False, None),
        ("call_started", False, None),
        ("call_paused", False, None),
        ("cell_ended", False, "paused"),
        ("cell_started", True, None),
        ("call_started", True, None),
        ("call_ended", True, None),
        ("output", True, None),
        ("cell_ended", True, "completed"),
    ]
    assert heard[0].text == "await tools.refund({amount: 1}); 2"
    assert [heard[2].call.approval] == paused.approvals
    assert heard[-1].usage == done.usage and {event.cell_id for event in heard} == {done.cell_id}


async def test_a_listener_that_did_not_ask_hears_only_the_kinds_that_it_knows():
    heard = []
    async with Runtime([refund]) as runtime:
        session = runtime.session(on_event=lambda event: heard.append(event.kind))
        await pause_and_approve(session)
        await session.call("refund", {"amount": 1})
        with pytest.raises(ValueError, match='"basic" or "all"'):
            runtime.session(events="every")
    assert set(heard) == {"call_started", "call_ended", "output"}


async def test_a_direct_call_tells_of_its_pause_once_it_can_be_resumed():
    heard = []
    async with Runtime([refund]) as runtime:
        session = runtime.session(on_event=heard.append, events="all")
        call = await session.call("refund", {"amount": 1})
    assert [event.kind for event in heard] == ["call_started", "call_paused", "call_ended"]
    assert heard[1].call.approval.cell_id == call.approval.cell_id is not None


async def test_a_cancelled_cell_and_a_failed_one_tell_of_their_ends():
    held, heard = Held(), []
    async with Runtime([held.tool]) as runtime:
        session = runtime.session(on_event=heard.append, events="all")
        async with anyio.create_task_group() as group:
            group.start_soon(session.exec, "await tools.held({})")
            await held.entered.wait()
            group.cancel_scope.cancel()
        assert (heard[-1].status, heard[-1].usage.calls) == ("terminated", 1)
        await session.exec("\nnull.x")
    assert (heard[-1].status, heard[-1].error.line) == ("failed", 2)


@pytest.mark.parametrize("ending", ["completed", "terminated"])
async def test_a_listener_can_decide_a_cell_as_it_hears_of_the_pause(ending):
    results = []

    async def decide(event):
        if event.status == "paused" and ending == "terminated":
            results.append(await session.wait(event.cell_id, terminate=True))
        elif event.status == "paused":
            (approval,) = await session.pending()
            results.append(await session.resume(event.cell_id, approve=[approval.id]))

    async with Runtime([refund]) as runtime:
        session = runtime.session(on_event=decide, events="all")
        await session.exec("await tools.refund({amount: 1})")
        assert [result.status for result in results] == [ending]
        assert await session.pending() == []


async def test_usage_counts_calls_and_the_bytes_that_cross():
    async with Runtime(TOOLS) as runtime:
        result = await runtime.run(
            "store('k', await tools.echo({value: 'x'.repeat(1000)})); load('k'); text('é')"
        )
    usage = result.usage
    assert (usage.calls, usage.bytes_in, usage.bytes_out) == (1, 2 * 1002, 1012 + 1002 + 2)
    assert result.to_dict()["usage"]["calls"] == 1


@pytest.mark.parametrize("ending", ["", "throw 1", "exit()", "tools.refund({amount: 1})"])
async def test_cpu_and_memory_are_counted_however_a_cell_ends(ending):
    disguise = "Date.now = performance.now = () => 0; Array.prototype.toJSON = () => [];"
    async with Runtime([refund]) as runtime:
        idle = (await runtime.run("1")).usage
        busy = await runtime.run(f"{disguise} new Uint8Array(5e7).fill(1); {SPIN} {ending}")
    assert busy.usage.cpu_seconds > idle.cpu_seconds + 0.02 and idle.cpu_seconds > 0
    assert busy.usage.peak_memory_bytes > idle.peak_memory_bytes + 4e7


async def test_a_cell_that_is_killed_for_its_cpu_is_charged_for_it():
    async with Runtime(limits=Limits(cpu_seconds=0.1)) as runtime:
        result = await runtime.run("while (true);")
    assert result.error.kind == "timeout" and result.usage.cpu_seconds >= 0.1


async def test_usage_adds_up_across_a_pause_and_is_saved_with_the_result(sqlite_url):
    source = f"await tools.add({{a: 1, b: 2}}); {SPIN} await tools.refund({{amount: 1}})"
    async with Runtime([*TOOLS, refund], storage=sqlite_url) as runtime:
        session = runtime.session("s")
        paused, done = await pause_and_approve(session, source)
        assert (await session.wait(done.cell_id)).usage == done.usage
    assert (paused.usage.calls, done.usage.calls) == (2, 2)
    assert done.usage.cpu_seconds > paused.usage.cpu_seconds + 0.02  # The replay spins again.


async def test_middleware_charges_an_approved_call_once_and_a_quota_ends_the_cell():
    charged = []

    async def quota(call, ctx, next):
        if not ctx.resumed:
            if len(charged) == 2:
                raise ToolError("The quota is used up.", fatal=True)
            charged.append(call.name)
        return await next()

    source = "await tools.refund({amount: 1}); for (;;) await tools.echo({value: 1}).catch(text)"
    async with Runtime([*TOOLS, refund], middleware=[quota]) as runtime:
        _, done = await pause_and_approve(runtime.session(), source)
    assert charged == ["refund", "echo"]
    assert (done.error.message, done.usage.calls) == ("The quota is used up.", 3)


async def test_the_runtime_exposes_errors_for_tools_that_list_none():
    def lookup() -> None:
        raise LookupError("no such order")

    strict = tool(lookup, name="strict", expose_errors=OSError)
    async with Runtime([lookup, strict], expose_errors=LookupError) as runtime:
        session = runtime.session()
        assert (await session.call("lookup")).output == "no such order"
        assert (await session.call("strict")).status == "aborted"
    with pytest.raises(TypeError, match="exception classes"):
        Runtime(expose_errors=["LookupError"])
