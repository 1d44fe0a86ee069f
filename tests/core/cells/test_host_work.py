"""What a cell sends or prints costs the host bounded memory, and never holds its event loop."""

import json
import time

import anyio
import anyio.lowlevel
import pytest
from support import counting_work, echo, hang

from codemode import Limits, Runtime, Tool, tool

pytestmark = pytest.mark.anyio

SMALL = Limits(memory_bytes=32 << 20, linger_seconds=0)


async def test_pending_arguments_are_weighed_as_python_objects():
    arrived = []

    @tool(read_only=True)
    async def save(data: list):
        arrived.append(len(data))
        if len(arrived) == 4:
            four_have_arrived.set()
        await hang()

    async def gate():
        await four_have_arrived.wait()

    four_have_arrived = anyio.Event()
    async with Runtime([save, gate], limits=SMALL) as runtime:
        result = await runtime.run(
            "const data = Array(1e5).fill({}); for (const _ of 'abcd') tools.save({data});"
            "await tools.gate(); await tools.save({data})"
        )
    assert result.error.kind == "memory" and "Arguments of unfinished calls" in result.text
    assert len(result.calls) == 5 and arrived == [100_000] * 4


async def test_brackets_in_a_string_weigh_only_as_text():
    async with Runtime([echo], limits=SMALL) as runtime:
        result = await runtime.run("(await tools.echo({value: '{\"[,'.repeat(3e5)})).length")
    assert result.value == 1_200_000


async def test_returned_value_is_weighed_before_it_is_read():
    async with Runtime(limits=Limits(memory_bytes=8 << 20)) as runtime:
        result = await runtime.run("Array(110000).fill([])")
    assert result.error.kind == "memory" and "The returned value" in result.error.message


async def test_records_are_cut_once_they_would_fill_memory_bytes():
    async def empties():
        return [{}] * 40_000

    async with Runtime([empties], limits=Limits(memory_bytes=16 << 20)) as runtime:
        result = await runtime.run("for (let n = 0; n < 9; n++) await tools.empties()")
    cut = [call.cut for call in result.calls]
    assert result.success and cut == sorted(cut) and 4 <= cut.count(False) <= 7


async def test_large_value_crosses_whole_in_pieces():
    rows = [{"id": n, "name": f'"{n},', "tags": [[], {}]} for n in range(60_000)]
    async with Runtime([echo]) as runtime:
        result = await runtime.run(
            "const rows = Array.from({length: 6e4}, (_, id) => "
            '({id, name: `"${id},`, tags: [[], {}]}));'
            "(await tools.echo({value: rows})).at(-1)"
        )
    [call] = result.calls
    assert call.input["value"] == call.output == rows and result.value == rows[-1]


async def test_large_result_is_taken_as_it_was_when_its_handler_returned():
    rows = ["x" * 30] * 100_000

    async def read():
        return rows

    async def clear():
        rows.clear()

    async with Runtime([read, clear]) as runtime:
        result = await runtime.run("(await Promise.all([tools.read(), tools.clear()]))[0].length")
    assert result.value == 100_000


async def test_long_json_line_is_shortened_without_a_call_for_each_item():
    async with Runtime(limits=Limits(max_output_tokens=100)) as runtime:
        with counting_work() as work:
            result = await runtime.run("text('Zeros: [' + '0,'.repeat(499999) + '0] [done]')")
            exact = await runtime.run("text('Zeros: [' + '0,'.repeat(499999) + '0]')")
    *kept, notice = json.loads(exact.output.removeprefix("Zeros: "))
    assert notice == f"…{500_000 - len(kept)} more items truncated"
    assert result.output.endswith("[done]") and work["calls"] < 50_000


async def test_many_long_lines_are_not_all_read_as_json():
    async with Runtime(limits=Limits(max_output_tokens=100)) as runtime:
        with counting_work() as work:
            result = await runtime.run("for (let n = 0; n < 500; n++) text(Array(400).fill([n]))")
    assert result.output.startswith("[[0],") and work["calls"] < 500_000


async def test_guess_at_a_name_does_not_go_through_a_large_catalog():
    tools = [Tool(f"get_thing_{n}", "", True, print) for n in range(1000)]
    async with Runtime(tools) as runtime, runtime.session() as session:
        await session.call("first")
        with counting_work() as work:
            record = await session.call("getThings712")
    assert "Did you mean get_thing_712?" in record.output and work["calls"] < 2000


async def test_loop_turns_between_calls_that_never_wait():
    turns, seen = [0], []

    async def compute(n: int):
        time.sleep(0.01)
        seen.append((n, turns[0]))

    async def turn():
        while True:
            turns[0] += 1
            await anyio.lowlevel.checkpoint()

    async with Runtime([compute]) as runtime, anyio.create_task_group() as group:
        group.start_soon(turn)
        await runtime.run(
            "await Promise.all(Array.from({length: 12}, (_, n) => tools.compute({n})))"
        )
        group.cancel_scope.cancel()
    assert len(seen) == 12 and len({turn for _, turn in seen}) >= 6
