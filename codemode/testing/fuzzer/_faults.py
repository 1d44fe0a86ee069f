"""What can be wrong with one call."""

import math
import re
import traceback
from collections.abc import Hashable
from typing import Any, NamedTuple

import anyio

from codemode import Tool, ToolCall, ToolContext, ToolError
from codemode._core.tools.call import Next
from codemode._core.tools.results import ResultTooLarge
from codemode._core.tools.saved import SavedTool
from codemode._core.tools.tool import InvalidArguments
from codemode._core.tools.values import Unserialisable
from codemode._core.util.tasks import unwrapped
from codemode.testing.fuzzer._report import FindingKind
from codemode.testing.places import raised_at
from codemode.testing.strategies._oracle import Oracle

_MAX_SUMMARY = 150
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
        self.timeouts: dict[str, float | None] = {}
        self.off_limits: set[str] = set()
        """Tools that are not to be called, not even by a saved cell."""

    async def __call__(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
        if call.name in self.off_limits:
            raise _OffLimits(call.name)
        seconds = self.timeouts.get(call.name) or self._seconds
        with anyio.move_on_after(seconds) as scope:
            output = await next()
            # A handler that blocks the loop, or cannot be cancelled, comes back late.
            if anyio.current_time() < scope.deadline:
                return output
        raise _TimedOut(f"No result within {seconds:g} s.")


def off_limits_in(calls: list[ToolCall]) -> str | None:
    errors = (call.exception for call in calls)
    return next((error.message for error in errors if isinstance(error, _OffLimits)), None)


def reached_handler(call: ToolCall) -> bool:
    origin = call.exception.__cause__ if call.exception else None
    return not isinstance(origin, InvalidArguments) and call.status != "not_started"


def summary_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))[:_MAX_SUMMARY].strip()


class Contract:
    """What a tool promises of each call: its schemas, its time limit, and no panic."""

    def __init__(self, tool: Tool) -> None:
        self.tool = tool
        self.input = Oracle(tool.name, tool.input_schema)
        declared = tool.output_schema
        self._output = None if declared is None else Oracle(tool.name, declared)

    def breach(self, call: ToolCall) -> Fault | None:
        tool, error = self.tool, call.exception
        origin = error.__cause__ if error else None

        def found(kind: FindingKind, message: str, detail: Hashable = None) -> Fault:
            return Fault(tool.name, kind, message, detail, error)

        if not reached_handler(call):
            return None
        if not call.cut and (fault := self.input.fault(call.input)):
            return found("invalid_input", f"{fault.json_path}: {fault.message}")
        if isinstance(error, Unserialisable | ResultTooLarge):
            return found("unserialisable", str(error))
        if isinstance(origin, Unserialisable):
            return found("unserialisable", str(origin))
        if error and call.status == "aborted":
            error = unwrapped(error)
            place = raised_at(error, tool)
            return found("panic", summary_of(error) + place, (type(error).__name__, place))
        # Other statuses from 500 up say that a server is down or busy, which is no bug in a tool.
        data = error.data if isinstance(error, ToolError) else None
        if isinstance(data, dict) and data.get("status") == 500:
            return found("panic", call.output)
        is_failed = call.status == "failed"
        if isinstance(tool, SavedTool) and is_failed and _SCRIPT_BUG.match(call.output):
            return found("panic", call.output, call.output.rpartition("\n")[2])
        is_late = is_failed and call.duration >= (tool.timeout or math.inf)
        if isinstance(error, _TimedOut) or is_late or call.status == "cancelled":
            return found("timeout", call.output)
        is_checkable = call.success and not call.cut and tool._gives_declared(call.input)
        if is_checkable and self._output and (fault := self._output.fault(call.output)):
            rule = tuple(fault.absolute_schema_path)
            return found("bad_output", f"{fault.json_path}: {fault.message}", rule)
        return None
