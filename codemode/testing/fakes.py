"""Stand-ins for real tools."""

import copy
import inspect
from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

from codemode import Tool, ToolContext, ToolLike
from codemode._core.tools.function import FunctionTool
from codemode._core.tools.tool import Completed
from codemode.integrations._standalone import as_tool
from codemode.testing.gate import Gate

_UNSET: Any = object()


class Fake(Tool):
    """Looks like `tool` to a cell, and refuses the same arguments, but never runs its handler.

    Args:
        returns: The answer to every call. An exception is raised. A function, sync or async, is
            called with the call's arguments. Anything else is the result.
        sequence: One such answer for each call, in order. A call too many fails the test.
        gate: Holds each call until it opens.
    """

    def __init__(
        self,
        tool: ToolLike,
        *,
        returns: Any = _UNSET,
        sequence: Iterable[Any] | None = None,
        gate: Gate | None = None,
    ) -> None:
        if returns is not _UNSET and sequence is not None:
            raise TypeError("Give a Fake `returns` or `sequence`, not both.")
        if isinstance(sequence, str | bytes | Mapping):
            raise TypeError("`sequence` is a list of answers. For one answer, use `returns`.")
        if not isinstance(gate, Gate | None):
            raise TypeError(f"`gate` is a codemode.testing.Gate, not {gate!r}.")
        real = as_tool(tool)
        self._real: Tool = real._real if isinstance(real, Fake) else real
        super().__init__(
            real.name,
            real.description,
            real.input_schema,
            self._answer,
            output_schema=real.output_schema,
            deferred=real.deferred,
            timeout=real.timeout,
            expose_errors=real.expose_errors,
            concurrency=real.concurrency,
            cancellable=real.cancellable,
            approval=real.approval,
            idempotent=real.idempotent,
            read_only=real.read_only,
        )
        self._schemas = real._schemas  # With the way that its patterns are read.
        self.is_freeform = real.is_freeform
        self.calls: list[Any] = []
        """The arguments of each call that passed validation, in order of arrival."""
        self._gate = gate
        self._answers = iter(
            repeat(None if returns is _UNSET else returns) if sequence is None else sequence
        )

    async def _answer(self, arguments: Any, ctx: ToolContext) -> Any:
        if isinstance(self._real, FunctionTool):  # Its types may refuse more than its schema does.
            self._real._signature.bind(copy.deepcopy(arguments), ctx)
        self.calls.append(copy.deepcopy(arguments))
        # Taken before the gate, so that answers go to calls in order of arrival.
        if (answer := next(self._answers, _UNSET)) is _UNSET:
            raise AssertionError(
                f"The fake {self.name} has no answer for call {len(self.calls)}. "
                "Lengthen its `sequence`, or use `returns`."
            )
        if self._gate:
            await self._gate._hold(self.name)
        if callable(answer):
            is_error_class = isinstance(answer, type) and issubclass(answer, BaseException)
            answer = answer(f"{self.name} failed") if is_error_class else answer(arguments)
            if inspect.isawaitable(answer):
                answer = await answer
        if isinstance(answer, BaseException):
            raise answer.with_traceback(None)  # Or it would grow with every call.
        return answer

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> Completed | None:
        is_typed = isinstance(self._real, FunctionTool)
        return self._real._check_arguments(arguments, ctx) if is_typed else None

    def _as_declared(self, result: Any) -> Any:
        return self._real._as_declared(result)

    def __repr__(self) -> str:
        return f"<Fake {self.name}>"
