"""Stand-ins for real tools."""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any

from codemode import Tool, ToolContext, ToolLike
from codemode._core.tools.function import FunctionTool
from codemode._core.tools.tool import Completed, ToolOptions
from codemode.integrations._standalone import as_tool
from codemode.testing.gate import Gate

_UNSET: Any = object()


class Fake(Tool):
    """Looks like `tool` to a cell, and refuses the same arguments, but never runs its handler.

    It has all of the real tool's options. Its results are not checked against the output schema.

    Args:
        returns: The answer to every call. An exception is raised. A function, sync or async, is
            called on the event loop with `(args)`, or with `(args, ctx)` if it needs two. Anything
            else is the result.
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
        options = {name: getattr(real, name) for name in ToolOptions.__annotations__}
        options["undo"] = real.undo and self._undo
        super().__init__(real.name, real.description, real.input_schema, self._answer, **options)
        self._schemas = real._schemas  # With the way that its patterns are read.
        self.is_freeform = real.is_freeform
        self.calls: list[Any] = []
        """The arguments of each call that passed validation, in order of arrival."""
        self.undone: list[Any] = []
        """The arguments of each call that was undone. The real `undo` is never run."""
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
        if isinstance(answer, type) and issubclass(answer, BaseException):
            answer = answer(f"{self.name} failed")
        elif callable(answer):
            answer = answer(arguments, ctx) if _needs_ctx(answer) else answer(arguments)
            if inspect.isawaitable(answer):
                answer = await answer
        if isinstance(answer, BaseException):
            raise answer.with_traceback(None)  # Or it would grow with every call.
        return answer

    async def _undo(self, arguments: Any, result: Any, ctx: ToolContext) -> None:
        self.undone.append(arguments)

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> Completed | None:
        is_typed = isinstance(self._real, FunctionTool)
        return self._real._check_arguments(arguments, ctx) if is_typed else None

    def _as_declared(self, result: Any) -> Any:
        return self._real._as_declared(result)

    def __repr__(self) -> str:
        return f"<Fake {self.name}>"


def _needs_ctx(answer: Callable[..., Any]) -> bool:
    try:
        inspect.signature(answer).bind(None)
    except TypeError:
        return True
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False
