from concurrent.futures import ThreadPoolExecutor
from typing import Annotated
from unittest.mock import ANY

import anyio
import pytest
from pydantic import AfterValidator

import codemode
from codemode import Runtime, Tool, ToolError, tool
from codemode.testing import Fake, Gate, assert_calls

pytestmark = pytest.mark.anyio


def even(number):
    if number % 2:
        raise ValueError("must be even")
    return number


@tool(expose_errors=KeyError)
def halve(n: Annotated[int, AfterValidator(even)]) -> int:
    """Halve a number."""
    raise RuntimeError("the real handler ran")


async def run(source, *tools):
    async with Runtime(tools) as runtime:
        return await runtime.run(source)


def test_a_fake_is_described_as_the_real_tool_is():
    real = [halve, Tool.freeform("say", "Say it.", print), tool(even, deferred=True)]
    assert Runtime(map(Fake, real)).description == Runtime(real).description


@pytest.mark.parametrize("arguments", ["{n: 'x'}", "{}", "{n: 2, m: 1}", "{n: 3}"])
async def test_a_fake_refuses_what_the_real_tool_refuses(arguments):
    fake, source = Fake(Fake(halve), returns=1), f"await tools.halve({arguments})"
    faked, real = await run(source, fake), await run(source, halve)
    assert "Invalid arguments" in faked.error.message
    assert (faked.error, fake.calls) == (real.error, [])


async def test_a_fake_needs_approval_when_the_real_tool_does(arun_cell):
    fake = Fake(tool(even, approval=lambda args, ctx: args["number"] > 9), returns="done")
    source = "text(await tools.even({number: 2})); await tools.even({number: 10})"
    paused = await arun_cell(source, [fake])
    assert (paused.status, fake.calls) == ("paused", [{"number": 2}])
    assert (await arun_cell(source, [fake], approver=lambda approval, ctx: True)).value == "done"


async def test_each_kind_of_answer():
    async def later(arguments):
        return arguments.pop("n") + 1

    answers = [[1], None, lambda a: a["n"], later, ToolError("no"), KeyError, OSError("secret")]
    fake = Fake(halve, sequence=answers)
    result = await run("for (let i = 0; i < 8; i++) await tools.halve({n: 4}).catch(_ => 0)", fake)
    assert [call.output for call in result.calls[:5]] == [[1], None, 4, 5, "no"]
    assert [call.status for call in result.calls[4:]] == ["failed", "failed", "aborted", "aborted"]
    assert "no answer for call 8" in str(result.calls[7].exception)
    assert fake.calls == [{"n": 4}] * 8


async def test_a_gate_holds_calls_until_it_opens():
    gate, order = Gate(), []
    fake = Fake(halve, returns=lambda a: order.append("answered") or a["n"], gate=gate)

    async def release():
        await gate.reached(2)
        order.append("opened")
        gate.open()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(release)
        result = await run("await Promise.all([2, 4].map(n => tools.halve({n})))", fake)
    assert (result.value, order) == ([2, 4], ["opened", "answered", "answered"])


def test_a_gate_opens_from_another_thread():
    gate = Gate()
    with ThreadPoolExecutor() as threads:
        fake = Fake(halve, returns=1, gate=gate)
        cell = threads.submit(codemode.run, "await tools.halve({n: 2})", [fake])
        gate.reached_sync()
        assert not cell.done()
        gate.open()
    assert cell.result().value == 1


async def test_no_wait_on_a_gate_is_endless():
    gate = Gate(timeout=0.01)
    with pytest.raises(AssertionError, match="0 of 1 calls"):
        await gate.reached()
    with pytest.raises(AssertionError, match="0 of 2 calls"):
        gate.reached_sync(2)
    result = await run("await tools.halve({n: 2})", Fake(halve, gate=gate))
    assert "gate.open()" in str(result.calls[0].exception)


@pytest.mark.parametrize(
    "options", [{"returns": 1, "sequence": [1]}, {"sequence": "abc"}, {"gate": True}]
)
def test_mistakes_raise_at_once(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        Fake(halve, **options)


def test_assert_calls_names_the_first_difference():
    fake = Fake(Tool("f", "", {"type": "object"}, print))
    result = codemode.run("await tools.f({a: true}); await tools.f({a: [1]})", [fake])
    assert_calls(result, ["f", ("f", {"a": ANY})])
    for expected, message in [
        ([], "Call 1: expected no call, got f"),
        (["f", "g"], "Call 2: expected g, got f"),
        (["f", "f", "f"], "Call 3: expected f, got no call"),
        ([("f", {"a": 1}), "f"], 'Call 1: .*"a": 1.*"a": true'),
        (["f", ("f", {"a": [1, 2]})], "Call 2"),
    ]:
        with pytest.raises(AssertionError, match=message):
            assert_calls(result, expected)
    with pytest.raises(TypeError, match="list of names"):
        assert_calls(result, "ff")
