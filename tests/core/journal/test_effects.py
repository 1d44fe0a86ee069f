"""No effect is doubled or dropped, and whoever decides sees what the handler will get."""

import itertools
import json
import re
from dataclasses import dataclass
from decimal import Decimal
from uuid import UUID, uuid4

import anyio
import pytest
from bank import Bank, ids
from pydantic import BaseModel, Field
from support import TOOLS, Held

from codemode import CellLibrary, History, Limits, Runtime, Tool, ToolContext, ToolError, tool

pytestmark = pytest.mark.anyio
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])

BRIEF = Limits(linger_seconds=0.02)


@pytest.mark.parametrize("size", [10, 1_200_000])
async def test_four_resumes_at_once_pay_once(size, sqlite_url):
    async def resume():
        results.append(await session.resume(paused.cell_id, approve=ids(paused)))

    for storage in None, sqlite_url:
        bank, results = Bank(), []
        async with Runtime(bank.tools, storage=storage) as runtime:
            session = runtime.session("s")
            cell = f"await tools.echo({{value: 'x'.repeat({size})}}); tools.refund({{amount: 5}})"
            paused = await session.exec(cell)
            async with anyio.create_task_group() as group:
                for _ in range(4):
                    group.start_soon(resume)
        assert len(bank.done) == 1 and [result.value for result in results] == ["refunded 5"] * 4


async def test_a_call_id_is_unique_and_stays_the_same_when_resumed():
    keys, seen = [], []

    async def watch(call, ctx, next):
        seen.append(ctx.call_id)
        return await next()

    @tool(approval=True)
    async def pay(ctx: ToolContext) -> None:
        keys.append(ctx.call_id)

    async with Runtime([pay], middleware=[watch]) as runtime:
        for name in "aab":
            session = runtime.session(name, seed=1)
            paused = await session.exec("tools.pay()", call_id="call_0")
            (call,) = (await session.resume(paused.cell_id, approve=ids(paused))).calls
            assert call.id == keys[-1] == paused.approvals[0].call_id
            assert call.id.startswith("call_0/")
            direct = await session.call("pay", call_id="call_0")
            assert direct.id == direct.approval.call_id == "call_0"
            await session.resume(direct.approval.cell_id, approve=[direct.approval.id])
    assert len(set(keys)) == 6 and seen == [key for key in keys for _ in range(2)]


@pytest.mark.parametrize("options", [{}, {"concurrency": "exclusive"}])
async def test_approved_calls_run_though_a_sibling_is_denied(options):
    done = []

    @tool(approval=True, **options)
    async def refund(order: int) -> None:
        await anyio.lowlevel.checkpoint()
        done.append(order)

    async with Runtime([refund], limits=BRIEF) as runtime, runtime.session() as session:
        paused = await session.exec(
            "await Promise.all([...Array(100).keys()].map((order) => tools.refund({order})))"
        )
        first, *rest = ids(paused)
        result = await session.resume(paused.cell_id, approve=rest, deny={first: "fraud"})
        while result.status == "running":
            result = await session.wait(paused.cell_id)
        assert result.status == "failed" and sorted(done) == list(range(1, 100))

        for contrary in {"approve": [first]}, {"deny": {rest[0]: "No."}}:
            assert (await session.resume(paused.cell_id, **contrary)).refusal == "bad_request"


async def test_a_write_outlives_the_code_and_a_read_does_not():
    write, read = Held("write"), Held("read", read_only=True)
    async with Runtime([write.tool, read.tool, *TOOLS], limits=BRIEF) as runtime:
        session = runtime.session()
        first = await session.exec(
            "tools.write().then(() => tools.add({a: 1, b: 2}));"
            "tools.read().catch(() => tools.fail({message: 'never'})); 'timed out'"
        )
        assert (first.status, first.value) == ("running", "timed out")
        assert "1. write({}) running" in first.text
        await read.unwound.wait()
        write.release.set()
        last = await session.wait(first.cell_id)
    assert (last.status, last.value) == ("completed", "timed out")
    statuses = {call.name: call.status for call in first.calls + last.calls}
    assert statuses == {"write": "ok", "read": "cancelled", "add": "ok"}


@pytest.mark.parametrize("end", ["null.x", "exit()", "await tools.quota()"])
async def test_after_an_end_only_the_writes_that_had_started_finish(end):
    async def quota():
        raise ToolError("used up", fatal=True)

    write, limits = Held("write"), Limits(linger_seconds=0.02, max_concurrent_calls=3)
    async with Runtime([write.tool, quota], limits=limits) as runtime:
        session = runtime.session()
        start = "const q = tools.quota();" * ("quota" in end)
        cell = f"{start} for (let n = 0; n < 900; n++) tools.write(); {end}"
        first = await session.exec(cell.replace("await tools.quota()", "await q"))
        write.release.set()
        last = await session.wait(first.cell_id)
    assert (first.status, last.status) == ("running", "failed") and 2 <= write.runs <= 3
    writes = [call.status for call in first.calls + last.calls if call.name == "write"]
    assert writes.count("ok") == write.runs and set(writes) == {"ok", "not_started"}


async def test_a_cell_whose_write_is_cancelled_never_completes(tmp_path):
    (tmp_path / "job.js").write_text("// @tool: {}\nawait tools.held(); return 1")
    held = Held()
    async with Runtime([held.tool], providers=[CellLibrary(tmp_path)], limits=BRIEF) as runtime:
        session = runtime.session("s")
        running = await session.exec("tools.held(); 1")
        assert (await session.wait(running.cell_id, terminate=True)).status == "terminated"

        late = runtime.session(limits=Limits(wall_seconds=0.3, yield_seconds=None))
        assert (await late.exec("tools.held(); 1")).error.kind == "timeout"

        async def call_job():
            assert (await session.call("job")).status == "cancelled"

        held.entered = anyio.Event()
        async with anyio.create_task_group() as group:
            group.start_soon(call_job)
            await held.entered.wait()
            await session.delete()


def test_a_timer_that_would_have_written_fails_the_cell(run):
    pause = "await new Promise((wake) => setTimeout(wake, 60000))"
    dropped = run(f"[1].forEach(async (a) => {{ {pause}; text(a); tools.add({{a, b: 2}}) }}); 1")
    assert "gone on to call add" in dropped.error.message
    assert dropped.calls == [] and dropped.output == "1"
    for harmless in "text('late')", "null.x", "tools.hang()", "load('k')":
        result = run(f"setInterval(() => {{ {harmless} }}, 60000); 1")
        assert (result.status, result.output) == ("completed", "1")


class Line(BaseModel):
    price: Decimal = Decimal("9.90")
    id: UUID = Field(default_factory=uuid4)


@dataclass
class Options:
    dry_run: bool = False


@on_asyncio
async def test_a_rule_a_person_and_the_handler_have_the_same_defaults(sqlite_url):
    ruled, got, counter = [], [], itertools.count()

    @tool(approval=lambda args, ctx: not ruled.append(args))
    def bill(
        lines: list[Line], options: Options, n: int = Field(default_factory=lambda: next(counter))
    ):
        got.append((lines, n))

    given = {"lines": [{"price": "1.50", "id": str(UUID(int=1))}, {}], "options": {}}
    async with Runtime([bill], storage=sqlite_url) as runtime:
        await runtime.session("s").exec(f"tools.bill({json.dumps(given)})")
    async with Runtime([bill], storage=sqlite_url) as runtime:
        (approval,) = await runtime.pending()
        assert (await runtime.session("s").resume(approval.cell_id, approve=[approval.id])).success
    ((lines, n),) = got
    defaults = {"price": "9.90", "id": str(lines[1].id)}
    assert approval.input == given and lines[1].model_fields_set == set()
    assert approval.defaults == {"lines": [{}, defaults], "options": {"dry_run": False}, "n": n}
    assert [line["price"] for line in ruled[0]["lines"]] == [Decimal("1.50"), Decimal("9.90")]
    assert ruled[0]["options"] == {"dry_run": False} and n == 0


@on_asyncio
@pytest.mark.parametrize("ref", ["#/$defs/a~1b", "#/$defs/union/anyOf/0", "#/$defs/union", "#top"])
async def test_the_default_of_a_schema_is_seen_and_kept_behind_any_ref(ref, sqlite_url):
    def wipe(default):
        options = {"type": "object", "properties": {"dry_run": {"default": default}}}
        other = {"required": ["x"], "properties": {"dry_run": {"default": "other"}}}
        definitions = {"a/b": options | {"$anchor": "top"}, "union": {"anyOf": [options, other]}}
        schema = {"properties": {"all": {"prefixItems": [{"$ref": ref}]}}, "$defs": definitions}
        rule = lambda args, ctx: args["all"][0]["dry_run"] is default  # noqa: E731
        return Tool("wipe", "", schema, lambda args, ctx: args, approval=rule)

    async with Runtime([wipe(True)], storage=sqlite_url) as runtime:
        paused = await runtime.session("s").exec("tools.wipe({all: [{}]})")
    assert paused.approvals[0].to_dict()["defaults"] == {"all": [{"dry_run": True}]}
    for default, outcome in (False, ("tool_changed", None)), (True, (None, {"all": [{}]})):
        async with Runtime([wipe(default)], storage=sqlite_url) as runtime:
            result = await runtime.session("s").resume(paused.cell_id, approve=ids(paused))
        assert (result.refusal, result.value) == outcome


@on_asyncio
async def test_recall_gives_the_arguments_as_they_were_edited(sqlite_url):
    for storage in None, sqlite_url:
        async with Runtime(Bank().tools, storage=storage) as runtime, runtime.session() as session:
            paused = await session.exec("await tools.refund({amount: 300})")
            await session.resume(paused.cell_id, edit={ids(paused)[0]: {"amount": 250}})
            assert (await session.exec("recall().calls[0].input")).value == {"amount": 250}


@on_asyncio
async def test_history_redacts_before_anything_is_cut():
    def hide_cards(value):
        return json.loads(re.sub(r"\d{4}(-\d{4}){3}", "****", json.dumps(value)))

    cards = "'4242-4242-4242-4242 '.repeat(3000)"
    async with Runtime(TOOLS, history=History(redact=hide_cards)) as runtime:
        for pad in "", "xxxxx", "x" * 11:
            text = f"('{pad}' + {cards})"
            await runtime.run(f"text({text}); throw new Error({text})")
            await runtime.run(f"await tools.add({{a: {text}}})")
        records = await runtime.history()
    assert "4242" not in re.sub(r"'\*+ '", "", json.dumps([each.to_dict() for each in records]))
    assert records[0].output.startswith("**** **** ")
