"""Looks for one tool's bugs by calling it through real cells, and shrinks each, within a budget."""

import re
import time
import traceback
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import hypothesis
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.errors import Flaky, Unsatisfiable

import codemode
from codemode import Tool, ToolCall, ToolContext, ToolError, sync
from codemode._core.tools.call import Next
from codemode._core.tools.results import ResultTooLarge
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import InvalidArguments
from codemode._core.tools.values import Unserialisable
from codemode._core.util.tasks import unwrapped
from codemode.testing.fuzzer._report import Finding, FindingKind, ToolReport
from codemode.testing.strategies import arguments, call_source, invalid_arguments
from codemode.testing.strategies._oracle import Oracle

_MAX_FINDINGS = 5
_VALID_PER_INVALID = 2

_MAX_MESSAGE = 300
# What the engine throws. A saved cell that fails on purpose throws a plain `Error`.
_SCRIPT_BUG = re.compile(r"(?:Type|Reference|Range|Syntax|Internal|URI)Error: ")
_PACKAGE = Path(codemode.__file__).parent


class _OutOfTime(BaseException):
    """Hypothesis would take an `Exception` for a failure, and shrink it."""


class _Found(Exception):
    pass


class _TimedOut(ToolError):
    pass


class _OffLimits(ToolError):
    def __init__(self, name: str) -> None:
        reason = f"It calls {name}, which is destructive or needs approval"
        super().__init__(f"{reason}. To allow that, name both in `only` (--only).", fatal=True)


class Watchdog:
    """A middleware that limits the calls of a tool with no `timeout` of its own."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.tool: Tool | None = None
        self.off_limits: set[str] = set()
        """Tools that are not to be called, not even by a saved cell."""

    async def __call__(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
        if call.name in self.off_limits:
            raise _OffLimits(call.name)
        own = self.tool.timeout if self.tool else None
        seconds = own or self._seconds
        with anyio.move_on_after(seconds) as scope:
            output = await next()
            # A handler that blocks the loop, or cannot be cancelled, comes back late.
            if anyio.current_time() < scope.deadline:
                return output
        raise _TimedOut(f"No result within {seconds:g} s.")


@dataclass(frozen=True, kw_only=True)
class Verdict:
    finding: Finding | None = None
    cause: Hashable = None
    """Equal for findings that are most likely one bug."""
    refusal: str | None = None
    """Why the call never reached the handler."""


class Probe:
    """Remembers its verdicts, so that no input is sent to the handler twice."""

    def __init__(self, runtime: sync.Runtime, tool: Tool, deps: Any) -> None:
        self.tool = tool
        self.verdicts: dict[str, Verdict] = {}
        self._runtime = runtime
        self._deps = deps
        self._input = Oracle(tool.name, tool.input_schema)
        declared = tool.output_schema
        self._output = None if declared is None else Oracle(tool.name, declared)

    def __call__(self, arguments: Any) -> Verdict:
        cell = call_source(self.tool.name, arguments)
        if cell not in self.verdicts:
            result = self._runtime.run(cell, deps=self._deps)
            errors = (call.exception for call in result.calls)
            if off_limits := next((e for e in errors if isinstance(e, _OffLimits)), None):
                self.verdicts[cell] = Verdict(refusal=off_limits.message)
            elif result.calls:
                self.verdicts[cell] = self._judge(result.calls[0], arguments, cell)
            else:
                self.verdicts[cell] = Verdict(refusal=result.text)
        return self.verdicts[cell]

    def _judge(self, call: ToolCall, arguments: Any, cell: str) -> Verdict:
        error = call.exception
        origin = error.__cause__ if error else None

        def found(kind: FindingKind, message: str, *cause: Hashable) -> Verdict:
            finding = Finding(
                tool=self.tool.name,
                kind=kind,
                message=_one_line(message),
                arguments=arguments,
                cell=cell,
                exception=error,
            )
            return Verdict(finding=finding, cause=(kind, *cause))

        if isinstance(origin, InvalidArguments) or call.status == "not_started":
            return Verdict(refusal=_one_line(call.output))
        if not call.cut and (fault := self._input.fault(call.input)):
            return found("invalid_input", f"{fault.json_path}: {fault.message}")
        if isinstance(error, Unserialisable | ResultTooLarge):
            return found("unserialisable", str(error))
        if isinstance(origin, Unserialisable):
            return found("unserialisable", str(origin))
        if error and call.status == "aborted":
            error = unwrapped(error)
            place = _place(error)
            summary = "".join(traceback.format_exception_only(error))[: _MAX_MESSAGE // 2].strip()
            return found("panic", summary + place, type(error).__name__, place)
        if isinstance(self.tool, SavedTool) and call.status == "failed":
            place = call.output.rpartition("\n")[2]
            if _SCRIPT_BUG.match(call.output):
                return found("panic", call.output, place)
        is_late = call.status == "failed" and call.duration >= (self.tool.timeout or float("inf"))
        if isinstance(error, _TimedOut) or is_late or call.status == "cancelled":
            return found("timeout", call.output)
        is_checkable = call.success and not call.cut and self.tool._gives_declared(call.input)
        if is_checkable and self._output and (fault := self._output.fault(call.output)):
            rule = tuple(fault.absolute_schema_path)
            return found("bad_output", f"{fault.json_path}: {fault.message}", rule)
        return Verdict()


class Search:
    def __init__(
        self, probe: Probe, *, seed: int, examples: int, budget: float, tick: Callable[[], None]
    ) -> None:
        self._probe = probe
        self._seed = seed
        self._examples = examples
        self._budget = budget
        self._tick = tick
        self._findings: dict[Hashable, Finding] = {}

    def run(self) -> ToolReport:
        tool, verdicts = self._probe.tool, self._probe.verdicts
        is_complete = self._exhaust(arguments(tool), self._examples)
        refusals = [verdict.refusal for verdict in verdicts.values() if verdict.refusal]
        reached = len(verdicts) - len(refusals)
        if reached:
            self._exhaust(invalid_arguments(tool), max(1, self._examples // _VALID_PER_INVALID))
        if self._findings:
            reason = None
        elif not is_complete:
            reason = f"Its budget of {self._budget:g} s ran out after {reached} examples."
        elif refusals and not reached:
            reason = f"It refused all generated arguments: {refusals[0]}"
        else:
            reason = None if reached else "No generated arguments fitted its schema and types."
        findings = tuple(self._findings.values())
        return ToolReport(name=tool.name, examples=reached, findings=findings, reason=reason)

    def _exhaust(self, inputs: st.SearchStrategy[Any], examples: int) -> bool:
        """Search again after each finding, which may hide another. False if time ran out."""
        deadline = time.monotonic() + self._budget
        try:
            while len(self._findings) < _MAX_FINDINGS and self._find(inputs, examples, deadline):
                pass
        except (_OutOfTime, Flaky):
            # To Hypothesis, an example that stops before its draw is a flaky strategy.
            if time.monotonic() <= deadline:
                raise
            return False
        return True

    def _find(self, inputs: st.SearchStrategy[Any], examples: int, deadline: float) -> bool:
        known, target = set(self._findings), None

        @hypothesis.seed(self._seed)
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=examples,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[Phase.generate, Phase.shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
            verbosity=Verbosity.quiet,
        )
        @hypothesis.given(st.data())
        def attempt(data: st.DataObject) -> None:
            nonlocal target
            if time.monotonic() > deadline:  # Before the draw, which may reject without end.
                raise _OutOfTime
            self._tick()
            verdict = self._probe(data.draw(inputs))
            if verdict.finding and verdict.cause not in known and target in (None, verdict.cause):
                target = verdict.cause
                self._findings[target] = verdict.finding  # Each is simpler than the one before.
                raise _Found

        with suppress(_Found, Unsatisfiable):
            attempt()
        return target is not None


def _place(error: BaseException) -> str:
    """The last line that the exception passed in the file of the handler itself."""
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not Path(frame.filename).is_relative_to(_PACKAGE) and not _is_plumbing(frame.filename)
    ]
    own = [frame for frame in frames if frame.filename == frames[0].filename]
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""


def _is_plumbing(filename: str) -> bool:
    return not {"anyio", "asyncio", "concurrent", "pydantic"}.isdisjoint(Path(filename).parts)


def _one_line(message: str) -> str:
    line = " ".join(message.split())
    half = _MAX_MESSAGE // 2
    return line if len(line) <= _MAX_MESSAGE else f"{line[:half]}…{line[-half:]}"
