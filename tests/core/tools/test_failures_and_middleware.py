import asyncio
from dataclasses import replace
from datetime import date

import pytest
from calling import call, constant, echoing
from support import Held

from codemode import Runtime, ToolError, tool

pytestmark = pytest.mark.anyio


def raising(error, *, in_thread=False, **options):
    def blocking():
        raise error

    async def awaiting():
        raise error

    return tool(blocking if in_thread else awaiting, name="f", **options)


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize("kind", [KeyError, SystemExit, asyncio.CancelledError, StopIteration])
async def test_panic_is_aborted_logged_and_survived(kind, in_thread, caplog):
    tools = [raising(kind("secret"), in_thread=in_thread), constant("g", 1)]
    async with Runtime(tools) as runtime, runtime.session() as session:
        result = await session.exec("[await tools.f().catch(e => e.message), await tools.g()]")
        direct = await session.call("f")
    assert result.value == ["aborted", 1]
    assert (direct.status, direct.output) == ("aborted", "aborted")
    assert "secret" not in str(direct.to_dict())
    assert "secret" in caplog.text


async def test_tool_error_reaches_the_cell_with_its_data():
    async with Runtime([raising(ToolError("no", {"left": 0}))]) as runtime:
        result = await runtime.run("tools.f().catch(e => [e.name, e.message, e.tool, e.data])")
    assert result.value == ["ToolError", "no", "f", {"left": 0}]


@pytest.mark.parametrize(
    ("error", "output"),
    [
        (ValueError("bad"), "bad"),
        (ValueError(), "ValueError"),
        (ExceptionGroup("", [ExceptionGroup("", [ToolError("no")]), ValueError()]), "no"),
        (ExceptionGroup("", [ToolError("no"), KeyError()]), "aborted"),
    ],
)
async def test_exposed_errors(error, output):
    assert (await call(raising(error, expose_errors=[ValueError]))).output == output


async def test_timeout_cancels_the_handler():
    held = Held(timeout=0.01)
    assert "timed out after 0.01 s" in (await call(held.tool)).output
    assert held.unwound.is_set()


async def test_first_middleware_is_outermost_and_all_see_plain_data():
    def adding(word):
        async def middleware(call, ctx, next):
            return await next() + word

        return middleware

    record = await call(constant("f", date(2026, 1, 2)), middleware=[adding("a"), adding("b")])
    assert record.output == "2026-01-02ba"


async def test_input_from_middleware_is_validated():
    async def rewrite(call, ctx, next):
        return await next(replace(call, input=call.input["inner"]))

    text = echoing({"type": "string"})
    assert (await call(text, '{inner: "a"}', middleware=[rewrite])).output == "a"
    assert (await call(text, "{inner: 1}", middleware=[rewrite])).status == "failed"


async def test_middleware_may_refuse_a_call():
    async def refuse(call, ctx, next):
        raise ToolError("not today")

    held = Held()
    assert ((await call(held.tool, middleware=[refuse])).output, held.runs) == ("not today", 0)


@pytest.mark.anyio
@pytest.mark.parametrize("raiser", ["handler", "middleware"])
async def test_a_fatal_error_ends_the_cell_and_no_catch_runs(raiser):
    spent = []

    def check(where):
        if raiser == where and len(spent) == 2:
            raise ToolError("The quota is used up.", fatal=True)

    async def spend() -> None:
        check("handler")
        spent.append(1)

    async def quota(call, ctx, next):
        check("middleware")
        return await next()

    source = "for (let i = 0; i < 9; i++) await tools.spend().catch(() => text('caught'))"
    async with Runtime([spend], middleware=[quota]) as runtime:
        result = await runtime.run(source)
        assert (await runtime.session().call("spend")).output == "The quota is used up."
    assert (result.error.message, result.output) == ("The quota is used up.", "")
    assert [call.status for call in result.calls] == ["ok", "ok", "failed"]


def test_expose_errors_is_no_flag():
    with pytest.raises(TypeError, match="must list exception classes"):
        raising(ValueError(), expose_errors=True)
