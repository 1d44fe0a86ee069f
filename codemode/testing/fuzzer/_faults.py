"""What is known of each tool, and what can be wrong with one call to it."""

import math
import re
import traceback
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from codemode import Tool, ToolCall, ToolError
from codemode._core.tools.results import ResultTooLarge
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import InvalidArguments
from codemode._core.tools.values import Unserialisable
from codemode._core.util.tasks import unwrapped
from codemode._core.util.text import without_middle
from codemode.testing.fuzzer._report import Finding, FindingKind, ToolReport
from codemode.testing.places import raised_at
from codemode.testing.strategies._oracle import Oracle

_MAX_SUMMARY, _MAX_MESSAGE = 150, 300
# What the engine throws. A saved cell that fails on purpose throws a plain `Error`.
_SCRIPT_BUG = re.compile(r"(?:Type|Reference|Range|Syntax|Internal|URI)Error: ")


class Fault(NamedTuple):
    tool: str
    kind: FindingKind
    message: str
    detail: Hashable = None
    """Tells it from other bugs of its kind in the same tool."""
    exception: BaseException | None = None

    @property
    def cause(self) -> Hashable:
        """Equal for faults that are most likely one bug."""
        return self.tool, self.kind, self.detail


class TimedOut(ToolError):
    pass


def reached_handler(call: ToolCall) -> bool:
    origin = call.exception.__cause__ if call.exception else None
    return not isinstance(origin, InvalidArguments) and call.status != "not_started"


def summary_of(error: BaseException, tool: Tool | None = None) -> str:
    said = "".join(traceback.format_exception_only(error))[:_MAX_SUMMARY].strip()
    return said + raised_at(error, tool)


@dataclass(eq=False)
class Subject:
    tool: Tool
    is_off_limits: bool = False
    """It is not to be called, not even by a saved cell."""
    reason: str | None = None
    """Why it was skipped."""
    calls: int = 0
    succeeded: int = 0
    reached: int = 0
    """How many of the valid arguments that came alone reached its handler."""
    examples: list[Any] = field(default_factory=list)
    """Those of them that did no harm."""
    answers: dict[frozenset[str], Any] = field(default_factory=dict)
    """Its first answer in each wording, to the calls that came alone."""
    findings: list[Finding] = field(default_factory=list)

    @cached_property
    def input(self) -> Oracle:
        return Oracle(self.tool.name, self.tool.input_schema)

    @cached_property
    def output(self) -> Oracle:
        declared = self.tool.output_schema
        return Oracle(self.tool.name, {} if declared is None else declared)

    @property
    def is_stuck(self) -> bool:
        """Whether it has timed out. Each further call could take as long."""
        return any(finding.kind == "timeout" for finding in self.findings)

    def breach(self, call: ToolCall) -> Fault | None:
        """Hold a call to what the tool promises: its schemas, its time limit, and no panic."""
        tool, error = self.tool, call.exception
        origin = error.__cause__ if error else None

        def found(kind: FindingKind, message: str, detail: Hashable = None) -> Fault:
            return Fault(tool.name, kind, message, detail, error)

        if not reached_handler(call):
            return None
        if not call.cut and (misfit := self.input.misfit(call.input)):
            return found("invalid_input", misfit.message)
        if isinstance(error, Unserialisable | ResultTooLarge):
            return found("unserialisable", str(error))
        if isinstance(origin, Unserialisable):
            return found("unserialisable", str(origin))
        if error and call.status == "aborted":
            error = unwrapped(error)
            detail = type(error).__name__, raised_at(error, tool)
            return found("panic", summary_of(error, tool), detail)
        # Other statuses from 500 up say that a server is down or busy, which is no bug in a tool.
        data = error.data if isinstance(error, ToolError) else None
        if isinstance(data, dict) and data.get("status") == 500:
            return found("panic", call.output)
        is_failed = call.status == "failed"
        if isinstance(tool, SavedTool) and is_failed and _SCRIPT_BUG.match(call.output):
            return found("panic", call.output, call.output.rpartition("\n")[2])
        is_late = is_failed and call.duration >= (tool.timeout or math.inf)
        if isinstance(error, TimedOut) or is_late or call.status == "cancelled":
            return found("timeout", call.output)
        is_checkable = call.success and not call.cut and tool._gives_declared(call.input)
        if is_checkable and (misfit := self.output.misfit(call.output)):
            return found("bad_output", *misfit)
        return None

    def report(self) -> ToolReport:
        reason, refusal = self.reason, next(iter(self.answers.values()), "")
        if not reason and not self.succeeded:
            reason = f"None of its {self.calls:,} calls got through: {one_line(refusal)}"
        return ToolReport(
            name=self.tool.name,
            examples=self.reached,
            calls=self.calls,
            succeeded=self.succeeded,
            findings=tuple(self.findings),
            reason=None if self.findings else reason,
        )


def one_line(message: str) -> str:
    return without_middle(" ".join(message.split()), _MAX_MESSAGE)
