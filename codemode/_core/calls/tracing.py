"""OpenTelemetry spans and metrics for cells and calls, by the GenAI conventions.

Nothing is imported until the application has loaded OpenTelemetry itself, and a fault in its
set-up is logged: it never changes how a cell or a call ends.
"""

import sys
import time
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import pydantic_core

from codemode._core.tools import values
from codemode._core.tools.call import ToolCall
from codemode._core.tools.tool import Tool, ToolContext
from codemode._core.util.tasks import log
from codemode._core.util.text import shorten

if TYPE_CHECKING:
    from opentelemetry.metrics import Histogram, MeterProvider
    from opentelemetry.trace import Tracer, TracerProvider

_MAX_NAME_LENGTH = 256
_MAX_TEXT_LENGTH = 16_384
_OPERATION = "execute_tool"
_NO_SUCH_TOOL = "_OTHER"  # A model can invent any number of names, and each would be a series.
_BUCKET_SECONDS = [0.01 * 2**power for power in range(-4, 14)]


# By the field of `Usage`: the metric's name, unit, description, first bucket and number of buckets.
_USAGE_METRICS = {
    "cpu_seconds": ("codemode.cell.cpu.time", "s", "CPU time of a cell's worker.", 0.001, 10),
    "peak_memory_bytes": ("codemode.cell.memory.peak", "By", "A worker's peak size.", 1 << 22, 6),
    "calls": ("codemode.cell.calls", "{call}", "Tool calls that a cell made.", 1, 8),
    "bytes_in": ("codemode.cell.bytes_in", "By", "Bytes that a cell took in.", 1 << 8, 12),
    "bytes_out": ("codemode.cell.bytes_out", "By", "Bytes that a cell gave out.", 1 << 8, 12),
}


class _CellError(Protocol):
    @property
    def kind(self) -> str: ...
    @property
    def message(self) -> str: ...


class _Instruments(NamedTuple):
    tracer: "Tracer"
    duration: "Histogram"
    usage: "dict[str, Histogram]"


class Tracing:
    """Starts the spans of one session. Each method gives `None` if nobody is listening."""

    def __init__(self, conversation_id: str | None, exec_name: str, *, content: bool) -> None:
        self._conversation_id = conversation_id
        self._exec_name = exec_name
        self._content = content
        self._instruments: _Instruments | None = None

    def start_cell(self, cell_id: str | None, given_id: str | None, source: Any) -> "Span | None":
        self._instruments = _configured()
        code = source if isinstance(source, str) else None
        return self._start(self._exec_name, {"code": code}, given_id, cell_id, None)

    def start_call(self, call: ToolCall, ctx: ToolContext, given_id: str | None) -> "Span | None":
        if ctx.cell_id is None:  # For a nested call, its cell has looked already.
            self._instruments = _configured()
        if self._instruments is None:
            return None
        return self._start(call.name, call.input, given_id, ctx.cell_id, call.id)

    def refused(self, given_id: str | None, source: Any, error: _CellError) -> None:
        """Report an `exec` that never became a cell."""
        if span := self.start_cell(None, given_id, source):
            span.end_cell("failed", None, error)

    def _start(
        self, name: str, input: Any, given_id: str | None, cell_id: str | None, call_id: str | None
    ) -> "Span | None":
        if self._instruments is None:
            return None
        ids = {
            "gen_ai.conversation.id": self._conversation_id,
            "gen_ai.tool.call.id": given_id,
            "codemode.cell.id": cell_id,
            "codemode.call.id": call_id,
        }
        try:
            known = {key: _clip(str(id), _MAX_NAME_LENGTH) for key, id in ids.items() if id}
            return Span(self._instruments, name, known, input, content=self._content)
        except Exception:
            log.exception("A span could not be started")
            return None


class Span:
    """The current span of the task that starts it, until the same task ends it."""

    def __init__(
        self,
        instruments: _Instruments,
        name: str,
        ids: dict[str, str],
        input: Any,
        *,
        content: bool,
    ) -> None:
        from opentelemetry import context, trace

        self._name = _clip(name, _MAX_NAME_LENGTH)
        self._duration, self._usage = instruments.duration, instruments.usage
        self._span = instruments.tracer.start_span(
            f"{_OPERATION} {self._name}", attributes=_identity(self._name) | ids
        )
        self._content = content and self._span.is_recording()
        if self._content:
            self._span.set_attribute("gen_ai.tool.call.arguments", _as_json(input))
        self._began = time.perf_counter()
        self._token = context.attach(trace.set_span_in_context(self._span))

    def add_usage(self, total: object, before: object, status: str) -> None:
        """Only what this run of the cell added counts, so that the metrics' sums are right."""
        try:
            for field, histogram in self._usage.items():
                amount = getattr(total, field)
                if field != "peak_memory_bytes":
                    amount -= getattr(before, field)
                self._span.set_attribute(f"codemode.usage.{field}", amount)
                histogram.record(amount, {"codemode.status": status})
        except Exception:
            log.exception("A cell's usage could not be recorded")

    def end_cell(self, status: str, value: Any, error: _CellError | None) -> None:
        if error:
            self._end(self._name, status, error.message, error.kind)
        else:
            self._end(self._name, status, value, None)

    def end_call(self, call: ToolCall, tool: Tool | None) -> None:
        if tool and tool.description:
            self._span.set_attribute("gen_ai.tool.description", _clip(tool.description))
        if tool and tool.name != self._name:  # Spelt otherwise in cells, or redirected.
            self._span.update_name(f"{_OPERATION} {tool.name}")
            self._span.set_attribute("gen_ai.tool.name", tool.name)
        error_type: str | None = None
        if call.status not in ("ok", "paused", "running"):  # The last is a saved cell.
            error_type = call.status if call.exception is None else type(call.exception).__name__
        panic = call.exception if call.status == "aborted" else None
        self._end(tool.name if tool else _NO_SUCH_TOOL, call.status, call.output, error_type, panic)

    def _end(
        self,
        series: str,
        status: str,
        output: Any,
        error_type: str | None,
        panic: BaseException | None = None,
    ) -> None:
        from opentelemetry import context, trace

        span, seconds = self._span, time.perf_counter() - self._began
        failure = {"error.type": error_type} if error_type else {}
        try:
            try:
                span.set_attributes({"codemode.status": status, **failure})
                if failure:  # Messages often quote arguments, so they count as content.
                    span.set_status(
                        trace.StatusCode.ERROR, _clip(output) if self._content else None
                    )
                elif self._content and status not in ("terminated", "paused"):
                    span.set_attribute("gen_ai.tool.call.result", _as_json(output))
                if self._content and panic is not None:
                    span.record_exception(panic)
                self._duration.record(seconds, _identity(series) | failure)
            finally:
                context.detach(self._token)
                span.end()
        except Exception:
            log.exception("A span could not be ended")


def _configured() -> _Instruments | None:
    if "opentelemetry.trace" not in sys.modules and "opentelemetry.metrics" not in sys.modules:
        return None
    try:
        from opentelemetry import metrics, trace

        return _instruments_of(trace.get_tracer_provider(), metrics.get_meter_provider())
    except Exception:
        log.exception("OpenTelemetry's providers could not be used")
        return None


@lru_cache(maxsize=1)
def _instruments_of(traces: "TracerProvider", meters: "MeterProvider") -> _Instruments | None:
    # The API's own providers are all placeholders, and not all are exported.
    placeholders = ("opentelemetry.trace", "opentelemetry.metrics")
    if all(type(provider).__module__.startswith(placeholders) for provider in (traces, meters)):
        return None
    meter = meters.get_meter("codemode")
    duration = meter.create_histogram(
        "gen_ai.execute_tool.duration",
        unit="s",
        description="How long a cell or a tool call took.",
        explicit_bucket_boundaries_advisory=_BUCKET_SECONDS,
    )
    usage = {
        field: meter.create_histogram(
            name,
            unit,
            about,
            explicit_bucket_boundaries_advisory=[first * 4**n for n in range(count)],
        )
        for field, (name, unit, about, first, count) in _USAGE_METRICS.items()
    }
    return _Instruments(traces.get_tracer("codemode"), duration, usage)


def _identity(name: str) -> dict[str, str]:
    return {
        "gen_ai.operation.name": _OPERATION,
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
    }


def _as_json(plain: Any) -> str:
    data = values.to_json_data(values.to_plain(plain))
    return _clip(pydantic_core.to_json(data).decode())


def _clip(text: str, length: int = _MAX_TEXT_LENGTH) -> str:
    return values.well_formed(shorten(text, length))
