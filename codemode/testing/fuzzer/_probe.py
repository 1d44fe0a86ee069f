"""Makes one call through a real cell, and judges its record."""

import traceback
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio

import codemode
from codemode import sync
from codemode._util.tasks import unwrapped
from codemode.dispatch.dispatcher import ResultTooLarge
from codemode.testing.fuzzer._report import Finding, FindingKind
from codemode.testing.strategies import call_source
from codemode.testing.strategies._referee import Referee
from codemode.tools.call import Next, ToolCall
from codemode.tools.tool import InvalidArguments, Tool, ToolContext, ToolError
from codemode.tools.values import Unserialisable

_MAX_MESSAGE = 300
_PACKAGE = Path(codemode.__file__).parent


class _TimedOut(ToolError):
    pass


class Watchdog:
    """A middleware that limits the calls of a tool with no `timeout` of its own."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self.tool: Tool | None = None

    async def __call__(self, call: ToolCall, ctx: ToolContext, next: Next) -> Any:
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
        self._input = Referee(tool.name, tool.input_schema)
        declared = tool.output_schema
        self._output = None if declared is None else Referee(tool.name, declared)

    def __call__(self, arguments: Any) -> Verdict:
        cell = call_source(self.tool.name, arguments)
        if cell not in self.verdicts:
            result = self._runtime.run(cell, deps=self._deps)
            if result.calls:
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
        is_late = call.status == "failed" and call.duration >= (self.tool.timeout or float("inf"))
        if isinstance(error, _TimedOut) or is_late or call.status == "cancelled":
            return found("timeout", call.output)
        is_checkable = call.success and not call.cut
        if is_checkable and self._output and (fault := self._output.fault(call.output)):
            rule = tuple(fault.absolute_schema_path)
            return found("bad_output", f"{fault.json_path}: {fault.message}", rule)
        return Verdict()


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
