"""Runs the calls of one model turn, and answers each of them exactly once."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import anyio

from codemode._core.catalog.catalog import Catalog
from codemode._core.formats.neutral import Answer, ModelCall, Vendor, content_of, fitted
from codemode._core.formats.offer import CODE_FIELD, TEXT_FIELD
from codemode._core.formats.vendors import formats_with_calls
from codemode._core.limits import Limits
from codemode._core.report.render import refusal
from codemode._core.results import CellError, CellResult
from codemode._core.tools.call import Approval, ToolCall
from codemode._core.util.tasks import log

Result: TypeAlias = CellResult | ToolCall

_HOST_FAILED = "The host failed during this call, so it may or may not have run."


@dataclass(frozen=True, slots=True, kw_only=True)
class Reply:
    """What `Session.respond` gives: the answers to the calls in one output of a model."""

    items: list[Any]
    """The answers in the vendor's form, ready to append to the history."""
    results: list[Result]
    """For each call that was answered, in order: a cell's result, or a direct call's record."""
    unhandled: list[Any]
    """Calls to tools that are not this session's, as they were given. You must answer those."""

    @property
    def approvals(self) -> list[Approval]:
        """What the calls that paused are waiting for. Each has been answered that it paused."""
        return [approval for result in self.results for approval in _approvals(result)]


def _approvals(result: Result) -> list[Approval]:
    if isinstance(result, CellResult):
        return result.approvals
    return [result.approval] if result.approval else []


class _Runner(Protocol):
    """The part of `Session` that the router uses."""

    @property
    def limits(self) -> Limits: ...
    async def exec(self, source: str, *, call_id: str | None = ...) -> CellResult: ...
    async def call(self, name: str, input: Any, *, call_id: str | None = ...) -> ToolCall: ...
    async def wait(
        self,
        cell_id: str,
        *,
        yield_seconds: float | None = ...,
        at_least: float = ...,
        max_output_tokens: int | None = ...,
        terminate: bool = ...,
    ) -> CellResult: ...


class _Malformed(Exception):
    pass


class CallRouter:
    """Sends each of a model's calls to `exec`, `wait` or a tool."""

    def __init__(self, runner: _Runner, catalog: Catalog) -> None:
        self._runner = runner
        self._catalog = catalog
        self._layout = catalog.layout

    async def respond(self, vendor: Vendor, output: Any, given: Mapping[str, Result]) -> Reply:
        ours: dict[str, ModelCall] = {}
        unhandled = []
        for call in vendor.read_calls(output):
            if isinstance(call.id, str) and (call.id in given or self._is_ours(call)):
                ours.setdefault(call.id, call)  # A stream may deliver one call twice.
            else:
                unhandled.append(call.item)
        # An empty reply ends the host's loop, so the wrong format must not pass for no calls.
        if not (ours or unhandled) and (others := formats_with_calls(output, self._is_ours)):
            raise ValueError(f"These calls are in the format {others[0]!r}. Pass that to respond.")
        calls = list(ours.values())
        ran = iter(await self._run_all([call for call in calls if call.id not in given]))
        results = [given.get(call.id) or next(ran) for call in calls]
        answers = await fitted(list(map(self.answer, calls, results)), vendor.MEDIA)
        return Reply(items=vendor.write_answers(answers), results=results, unhandled=unhandled)

    def answer(self, call: ModelCall, result: Result) -> Answer:
        content = content_of(result, self._runner.limits.max_output_tokens)
        if isinstance(result, CellResult):
            is_final = result.is_final
        else:
            tool = self._catalog.find(result.name) if result.success else None
            is_final = tool is not None and tool.final
        return Answer(call, content, not (result.success or result.status == "paused"), is_final)

    async def run(self, call: ModelCall) -> Result:
        """Run one call. A failure is returned as a result, and never raised."""
        try:
            if call.fault:
                raise _Malformed(call.fault)
            if call.name == self._layout.exec_name:
                return await self._runner.exec(_source(call), call_id=call.id)
            if call.name == self._layout.wait_name:
                return await self._wait(call.input)
            tool = self._catalog.find(call.name)
            input = _text(call, TEXT_FIELD) if tool and tool.is_freeform else call.input
            return await self._runner.call(call.name, input, call_id=call.id)
        except _Malformed as fault:
            return self._failure(call, CellError("syntax", str(fault)))
        except Exception:
            log.exception("Call %r could not be run", call.id)
            return self._failure(call, CellError("crash", _HOST_FAILED))

    def _is_ours(self, call: ModelCall) -> bool:
        if not isinstance(call.name, str):
            return False
        return call.name in self._layout.reserved_names or bool(self._catalog.find(call.name))

    def _is_parallel(self, call: ModelCall) -> bool:
        tool = call.name not in self._layout.reserved_names and self._catalog.find(call.name)
        return bool(tool and tool.concurrency == "parallel")

    async def _run_all(self, calls: Sequence[ModelCall]) -> list[Result]:
        if len(calls) < 2 or not all(map(self._is_parallel, calls)):
            return [await self.run(call) for call in calls]
        results = {}

        async def keep(call: ModelCall) -> None:
            results[call.id] = await self.run(call)

        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(keep, call)
        return [results[call.id] for call in calls]

    async def _wait(self, arguments: Any) -> CellResult:
        fields = arguments if isinstance(arguments, Mapping) else {}
        cell_id, terminate = fields.get("cell_id"), fields.get("terminate") or False
        if not isinstance(cell_id, str | int | float):
            raise _Malformed(
                'cell_id is missing. Send {"cell_id": "..."}, with the ID of the cell.'
            )
        if terminate not in (True, False, "true", "false"):
            raise _Malformed("terminate must be true or false. The cell was left as it is.")
        seconds = self._runner.limits.yield_seconds
        milliseconds, tokens = _count(fields, "yield_time_ms"), _count(fields, "max_tokens")
        if seconds is not None and milliseconds is not None:
            seconds = min(seconds, milliseconds / 1000)  # The model cannot raise the host's limit.
        return await self._runner.wait(
            str(cell_id),
            yield_seconds=seconds,
            at_least=self._runner.limits.min_wait_seconds,
            max_output_tokens=tokens,
            terminate=terminate in (True, "true"),
        )

    def _failure(self, call: ModelCall, error: CellError) -> Result:
        if call.name in self._layout.reserved_names:
            return refusal("", error)
        return ToolCall(
            id=call.id, name=call.name, input=None, output=error.message, status="failed"
        )


def _text(call: ModelCall, field: str) -> str:
    """The one string of a tool that takes text, sent bare or in its field."""
    text = call.input.get(field) if isinstance(call.input, Mapping) else call.input
    if not isinstance(text, str):
        raise _Malformed(f'{field} is missing or no string. Send {{"{field}": "..."}}.')
    return text


def _source(call: ModelCall) -> str:
    """A model may wrap bare text in `{"code": ...}`, which as a cell would only echo itself."""
    text = _text(call, CODE_FIELD)
    if call.is_text:
        with suppress(ValueError, RecursionError):
            match json.loads(text):
                case {"code": str(source), **rest} if not rest:
                    return source
    return text


def _count(fields: Mapping[str, Any], name: str) -> int | None:
    if (given := fields.get(name)) is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(given, bool) and (number := float(given)) >= 0:
            return int(number)
    raise _Malformed(f"{name} must be a number that is not negative. The cell was left as it is.")
