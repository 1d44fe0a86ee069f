"""What saves a model a request: final answers, tools for one caller, and a patient `wait`."""

import anyio
import pytest

from codemode import CellLibrary, Limits, Runtime, ToolError, tool

pytestmark = pytest.mark.anyio


@tool(final=True)
async def answer(value: int) -> dict:
    return {"answer": value}


def writes():
    done, answered = [], anyio.Event()

    @tool(final=True)
    async def answer(value: int) -> int:
        answered.set()
        return value

    async def write(fail: bool = False) -> None:
        await answered.wait()
        await anyio.lowlevel.checkpoint()
        if fail:
            raise ToolError("the disk is full")
        done.append("write")

    return [
        answer,
        write,
        tool(answered.wait, name="read", read_only=True),
        tool(write, name="ask", approval=True),
    ], done


async def test_a_final_call_ends_the_cell_with_its_result(storage):
    async with Runtime([answer], storage=storage) as runtime, runtime.session() as session:
        result = await session.exec("await tools.answer({value: 1}); text('later'); 2")
        assert (result.is_final, result.value, result.output) == (
            True,
            {"answer": 1},
            '{"answer":1}',
        )
        assert (await session.exec("recall().value")).value == {"answer": 1}
        assert (await session.exec("tools.answer({value: 3}); 4")).value == {"answer": 3}
        assert not (await session.exec("await tools.answer({}).catch(() => 1)")).is_final


@pytest.mark.parametrize(
    ("other", "is_final", "told"),
    [
        ("tools.write()", True, ""),
        ("tools.write({fail: true}).catch(() => {})", False, "the disk is full"),
        ("(async () => { await tools.read(); await tools.write() })()", True, ""),
        ("setTimeout(() => tools.write(), 1e6)", False, "was not made"),
        ("Promise.reject(Error('lost'))", False, "lost"),
        ("tools.ask()", False, "await a person's approval"),
    ],
)
async def test_writes_finish_first_and_one_that_does_not_is_told(other, is_final, told):
    tools, done = writes()
    async with Runtime(tools) as runtime, runtime.session() as session:
        result = await session.exec(f"{other}; await tools.answer({{value: 1}})")
        assert (result.is_final, len(done), told in result.text) == (is_final, is_final, True)
        for approval in result.approvals:
            for _ in range(2):
                resumed = await session.resume(result.cell_id, approve=[approval.id])
                assert (resumed.is_final, resumed.value, done) == (True, 1, ["write"])


async def test_a_plan_ends_at_a_final_call():
    async with Runtime(writes()[0]) as runtime, runtime.session() as session:
        paused = await session.exec(
            "await tools.ask(); await tools.answer({value: 1}); tools.ask()"
        )
        plan = await session.plan(paused.cell_id)
    assert (len(plan.approvals), plan.is_complete) == (1, True)


async def test_callers_is_enforced_in_the_host():
    def one() -> int:
        return 1

    tools = [tool(one, name="ask_user", callers="model", approval=True), tool(one, callers="cell")]
    async with Runtime(tools) as runtime, runtime.session() as session:
        assert "ask_user" not in session.description
        assert [spec["name"] for spec in session.specs("anthropic")] == ["exec", "wait", "ask_user"]
        with pytest.raises(ValueError, match="for cells alone"):
            session.specs("anthropic", direct=["one"])
        assert "Call it directly" in (await session.exec("await tools.ask_user()")).text
        assert (await session.exec("[await tools.one(), 'ask_user' in tools]")).value == [1, False]
        assert "from a cell" in (await session.call("one")).output
        asked = (await session.call("ask_user")).approval
        assert (await session.resume(asked.cell_id, approve=[asked.id])).value == 1


@pytest.mark.parametrize(
    ("then", "status"),
    [
        ("", "completed"),
        ("1", "completed"),
        ("text(1); await new Promise(go => setTimeout(go, 1e6))", "running"),
    ],
)
async def test_a_models_wait_lasts_until_there_is_something_new(then, status):
    source = f"await new Promise(go => setTimeout(go, 300)); {then}"
    limits = Limits(yield_seconds=0, min_wait_seconds=3600)
    async with Runtime(limits=limits) as runtime, runtime.session() as session:
        cell = (await session.exec(source)).cell_id
        assert (await session.wait(cell, yield_seconds=0)).status == "running"
        wait = {"cell_id": cell, "yield_time_ms": 1}
        call = {"type": "tool_use", "id": "1", "name": "wait", "input": wait}
        (result,) = (await session.respond("anthropic", [call])).results
    assert (result.status, result.output) == (status, "1" if then else "")


async def test_the_shape_of_an_undeclared_result_is_told_once_unless_it_was_printed():
    def rows():
        return [{"id": 1, "tags": ["secret"]}]

    tools = [rows, tool(lambda: [1], name="shown"), answer, tool(lambda: "ok", name="save")]
    source = "await tools.save(); text(await tools.shown()); (await tools.rows()).length"
    async with Runtime(tools) as runtime, runtime.session() as session:
        first, second = await session.exec(source), await session.exec(source)
    assert first.text.endswith("\n1\nNote: rows returned: { id: number; tags: string[] }[]")
    assert "Note" not in second.text


async def test_a_saved_cell_can_give_the_final_answer(tmp_path):
    (tmp_path / "finish.js").write_text("// @tool: {}\nawait tools.answer({value: 1})")
    async with Runtime([answer], providers=[CellLibrary(tmp_path)]) as runtime:
        result = await runtime.run("await tools.finish()")
    assert (result.is_final, result.value) == (True, {"answer": 1})
