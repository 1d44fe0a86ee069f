import json
import subprocess
import sys

import anyio
import pytest
from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from support import TOOLS, Held

from codemode import Limits, Runtime, Tool, sync

pytestmark = pytest.mark.anyio


class Telemetry:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.traces = TracerProvider(shutdown_on_exit=False)
        self.traces.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.span = self.traces.get_tracer("app").start_as_current_span

    def all(self, name):
        spans = self.exporter.get_finished_spans()
        return [span for span in spans if span.name in (name, f"execute_tool {name}")]

    def one(self, name):
        [span] = self.all(name)
        return span

    def lineage(self, name):
        spans = {span.context.span_id: span for span in self.exporter.get_finished_spans()}
        line = [self.one(name)]
        while line[-1].parent:
            line.append(spans[line[-1].parent.span_id])
        return [span.name.removeprefix("execute_tool ") for span in line]


@pytest.fixture
def otel(monkeypatch):
    """A global provider can be set only once, so the getters are replaced."""
    telemetry = Telemetry()
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: telemetry.traces)
    monkeypatch.setattr(metrics, "get_meter_provider", lambda: telemetry.meters)
    return telemetry


async def test_spans_nest_from_the_caller_to_the_handler(otel):
    async def fetch() -> None:
        with otel.span("http"):
            await anyio.lowlevel.checkpoint()

    def query() -> None:
        with otel.span("sql"):
            pass

    # One runner takes both calls in turn, so the first's span must not reach the second.
    async with Runtime([fetch, query], limits=Limits(max_concurrent_calls=1)) as runtime:
        with otel.span("agent") as agent:
            await runtime.run("await Promise.all([tools.fetch({}), tools.query({})])")
            assert trace.get_current_span() is agent
    assert otel.lineage("http") == ["http", "fetch", "exec", "agent"]
    assert otel.lineage("sql") == ["sql", "query", "exec", "agent"]


def test_the_blocking_runtime_keeps_the_callers_span(otel):
    with sync.Runtime(TOOLS, trace_content=True) as runtime, otel.span("agent"):
        runtime.run("await tools.echo({value: 1})")
        with runtime.session() as session:
            session.call("add", {"a": 1, "b": 2})
    assert otel.lineage("echo") == ["echo", "exec", "agent"]
    assert otel.lineage("add") == ["add", "agent"]
    assert otel.one("echo").attributes["gen_ai.tool.call.result"] == "1"


async def test_attributes_follow_the_conventions(otel):
    async with Runtime(TOOLS, exec_name="js") as runtime, runtime.session("chat") as session:
        result = await session.exec("await tools.echo({value: 1})", call_id="call_1")
        await session.call("add", {"a": 1, "b": 2}, call_id="call_2")
    assert otel.one("echo").kind is trace.SpanKind.INTERNAL
    assert dict(otel.one("echo").attributes) == {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "echo",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.description": "Return the value.",
        "gen_ai.conversation.id": "chat",
        "codemode.cell.id": result.cell_id,
        "codemode.call.id": result.calls[0].id,
        "codemode.status": "ok",
    }
    assert otel.one("js").attributes["gen_ai.tool.call.id"] == "call_1"
    assert otel.one("add").attributes["gen_ai.tool.call.id"] == "call_2"


async def test_generated_ids_are_not_reported_as_the_models(otel):
    async with Runtime(TOOLS) as runtime, runtime.session() as session:
        await session.exec("await tools.echo({value: 1})")
        await session.call("add", {"a": 1, "b": 2})
    for name in ("exec", "echo", "add"):
        assert not {"gen_ai.conversation.id", "gen_ai.tool.call.id"} & {*otel.one(name).attributes}


async def test_a_tool_has_one_name_however_it_is_spelt(otel):
    async with Runtime([Tool("get-it", "", {"type": "object"}, lambda args, ctx: 1)]) as runtime:
        await runtime.run("await tools.get_it({})")
    assert otel.one("get-it").attributes["gen_ai.tool.name"] == "get-it"


async def test_a_pause_is_no_error_and_has_no_result(otel):
    async with Runtime([Held(approval=True).tool], trace_content=True) as runtime:
        await runtime.session().call("held", {})
        await runtime.session().exec("await tools.held({})")
    for span in [otel.one("exec"), *otel.all("held")]:
        assert (span.attributes["codemode.status"], span.status.is_ok) == ("paused", True)
        assert not {"error.type", "gen_ai.tool.call.result"} & {*span.attributes}


async def test_a_yielded_cell_lasts_to_its_end(otel):
    held = Held()
    async with Runtime([held.tool, *TOOLS]) as runtime, runtime.session() as session:
        with otel.span("first turn"):
            source = "yield_control(); await tools.held({}); await tools.echo({value: 1})"
            result = await session.exec(source)
        await held.entered.wait()
        assert result.status == "running" and not otel.all("exec")
        with otel.span("second turn"):
            held.release.set()
            await session.wait(result.cell_id)
    assert otel.lineage("echo") == ["echo", "exec", "first turn"]
    assert otel.one("exec").end_time >= otel.one("echo").end_time


async def test_cancelling_ends_every_span(otel):
    held = Held()
    async with Runtime([held.tool]) as runtime, anyio.create_task_group() as group:
        group.start_soon(runtime.run, "await tools.held({})")
        await held.entered.wait()
        group.cancel_scope.cancel()
    assert otel.one("held").attributes["error.type"] == "cancelled"
    assert otel.one("exec").attributes["codemode.status"] == "terminated"


SECRETS = """
await tools.echo({value: "a secret"});
await Promise.allSettled([tools.fail({message: "a secret"}), tools.panic({})]);
throw new Error("a secret");
"""


async def test_failures_are_typed_and_content_is_left_out(otel):
    async with Runtime(TOOLS) as runtime:
        await runtime.run(SECRETS)
    for name, kind in {"exec": "script", "fail": "ToolError", "panic": "KeyError"}.items():
        assert otel.one(name).attributes["error.type"] == kind
        assert otel.one(name).status.status_code is trace.StatusCode.ERROR
    assert not any("secret" in span.to_json() for span in otel.exporter.get_finished_spans())


async def test_content_on_request(otel):
    async with Runtime(TOOLS, trace_content=True) as runtime:
        await runtime.run(SECRETS)
    assert json.loads(otel.one("exec").attributes["gen_ai.tool.call.arguments"])["code"] == SECRETS
    assert otel.one("echo").attributes["gen_ai.tool.call.arguments"] == '{"value":"a secret"}'
    assert otel.one("echo").attributes["gen_ai.tool.call.result"] == '"a secret"'
    assert otel.one("fail").status.description == "a secret"
    assert otel.one("panic").events[0].attributes["exception.message"] == "'a secret'"


async def test_content_is_bounded_and_well_formed(otel):
    async with Runtime(TOOLS, trace_content=True) as runtime:
        await runtime.run("await tools.echo({value: 'x'.repeat(1e5)}); return 1 // \ud800")
    assert len(otel.one("echo").attributes["gen_ai.tool.call.result"]) == 16_384
    assert "\ufffd" in otel.one("exec").attributes["gen_ai.tool.call.arguments"]


async def test_a_refused_cell_has_a_span(otel):
    async with Runtime(limits=Limits(max_source_bytes=2000)) as runtime:
        await runtime.run("1;" * 2000)
    assert otel.one("exec").attributes["error.type"] == "limit"


async def test_durations_have_a_series_for_each_real_tool(otel):
    async with Runtime(TOOLS) as runtime, runtime.session() as session:
        await session.exec("await tools.echo({value: 1}); await tools.echo({value: 2})")
        for name in ("invented", "made_up"):
            await session.call(name)
    (scope,) = otel.reader.get_metrics_data().resource_metrics[0].scope_metrics
    [metric] = [each for each in scope.metrics if each.name.startswith("gen_ai.")]
    assert (metric.name, metric.unit) == ("gen_ai.execute_tool.duration", "s")
    counts = {
        (point.attributes["gen_ai.tool.name"], point.attributes.get("error.type")): point.count
        for point in metric.data.data_points
    }
    assert counts == {("exec", None): 1, ("echo", None): 2, ("_OTHER", "ToolError"): 2}


@pytest.mark.parametrize("hook", ["on_start", "on_end"])
async def test_a_broken_processor_changes_no_result(otel, caplog, hook):
    processor = SpanProcessor()
    setattr(processor, hook, lambda *args, **options: 1 / 0)
    otel.traces.add_span_processor(processor)
    async with Runtime(TOOLS) as runtime:
        assert (await runtime.run("return await tools.echo({value: 7})")).value == 7
    assert "ZeroDivisionError" in caplog.text


def test_nothing_is_imported_until_the_application_sets_it_up():
    program = """
import sys
from codemode import sync

with sync.Runtime() as runtime:
    runtime.run("1")
    assert not any(name.startswith("opentelemetry") for name in sys.modules)
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider, export

    runtime.run("2")
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
    runtime.run("3")
"""
    printed = subprocess.check_output([sys.executable, "-c", program])
    assert json.loads(printed)["name"] == "execute_tool exec"


async def test_usage_metrics_add_up_to_the_cells_totals_across_a_pause(otel):
    gated = Tool("gated", "", {"type": "object"}, lambda args, ctx: "done", approval=True)
    async with Runtime([*TOOLS, gated]) as runtime, runtime.session() as session:
        paused = await session.exec("await tools.echo({value: 1}); await tools.gated({})")
        usage = (await session.resume(paused.cell_id, approve=[paused.approvals[0].id])).usage
    (scope,) = otel.reader.get_metrics_data().resource_metrics[0].scope_metrics
    sums = {m.name: sum(point.sum for point in m.data.data_points) for m in scope.metrics}
    assert sums["codemode.cell.cpu.time"] == pytest.approx(usage.cpu_seconds)
    assert (sums["codemode.cell.calls"], sums["codemode.cell.bytes_in"]) == (2, usage.bytes_in)
    assert [span.attributes["codemode.usage.calls"] for span in otel.all("exec")] == [2, 0]
