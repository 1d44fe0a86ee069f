"""Tools made from typed Python functions."""

import copy
import inspect
import re
import textwrap
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, Unpack, overload

from codemode._core.tools.signature import Signature, innermost
from codemode._core.tools.tool import Completed, Tool, ToolContext, ToolOptions, is_async
from codemode._core.tools.values import is_flat, is_small
from codemode._core.util.steps import in_steps, run_in_steps

P = ParamSpec("P")
R = TypeVar("R")
ToolLike: TypeAlias = Tool | Callable[..., Any]
"""A `Tool`, or a plain function, which is taken as if it had `@tool`."""

_METHOD_KINDS = classmethod, staticmethod
_HEADING = r"(?:Args|Arguments|Parameters|Params|Keyword Args|Keyword Arguments):[ \t]*\n"
_GOOGLE_SECTION = re.compile(rf"^{_HEADING}((?:(?:[ \t]|[-*] ).*(?:\n|\Z)|\n)+)", re.MULTILINE)
_NUMPY_SECTION = re.compile(
    r"^Parameters\n-{3,}\n((?:(?!.+\n-{3,}$).*(?:\n|\Z))+)",
    re.MULTILINE,
)
_CONTINUED = r"(.*(?:\n+[ \t]+.*)*)"
_GOOGLE_ENTRY = re.compile(
    r"^(?:[-*] +)?[*`]{0,2}(\w+)[*`]{0,2} *(?:\(.*?\))? *:" + _CONTINUED, re.MULTILINE
)
_NUMPY_ENTRY = re.compile(r"^\*{0,2}(\w+) *(?::.*)?$" + _CONTINUED, re.MULTILINE)
_SPHINX_FIELD = re.compile(
    r"^:(param|type) +(?:[^:\n]* )?(\w+):" + _CONTINUED + r"\n?", re.MULTILINE
)
# `cleandoc` takes the indentation from the entries of a section that starts on the first line.
_FLATTENED_SECTION = re.compile(
    rf"\A({_HEADING})((?:(?!\w+:$)\S.*(?:\n[ \t].*)*\n?)+)", re.MULTILINE
)


class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` gives: a `Tool` that can still be called as the function was."""

    def __init__(
        self,
        function: Callable[P, R],
        name: str | None,
        description: str | None,
        options: ToolOptions,
    ) -> None:
        source = innermost(function)
        name = name if name is not None else getattr(source, "__name__", "")
        if name in ("", "<lambda>"):
            raise ValueError(f"{function!r} has no name. Give it one: tool(function, name=...).")
        # A class would inherit the docstring of a base such as pydantic's.
        docstring = source.__doc__ if isinstance(source, type) else inspect.getdoc(source)
        summary, notes = _parse_docstring(docstring)
        description = summary if description is None else description
        super().__init__(name, description, True, self._handle, **options)
        self._schemas = self._signature = Signature(name, function, notes)
        self._options: ToolOptions = {**options, "expose_errors": self.expose_errors}
        self._is_async = is_async(function)
        self.__wrapped__: Callable[..., R] = function
        self.__name__, self.__doc__ = name, source.__doc__

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        if instance is None or not self._is_unbound:
            return self
        bound = copy.copy(self)
        bound.__wrapped__ = MethodType(self.__wrapped__, instance)
        bound.handler = bound._handle
        return bound

    @property
    def _is_unbound(self) -> bool:
        return self._signature.needs_instance and not inspect.ismethod(self.__wrapped__)

    def _check_arguments(self, arguments: Any, ctx: ToolContext) -> Completed:
        has_steps = not is_small(arguments)
        complete = partial(self._signature.complete, arguments, has_steps=has_steps)
        return run_in_steps(complete) if has_steps else complete()

    def _as_declared(self, result: Any) -> Any:
        return self._signature.as_declared(result)

    def _bind(self, arguments: Any, ctx: ToolContext) -> tuple[list[Any], dict[str, Any]]:
        """Large arguments are bound in steps, so the caller must then be in a thread."""
        if is_flat(arguments) or is_small(arguments):
            return self._signature.bind(arguments, ctx)
        return run_in_steps(partial(self._signature.bind, arguments, ctx, has_steps=True))

    def _handle(self, arguments: Any, ctx: ToolContext) -> Any:
        if not self._is_async:
            positional, keywords = self._bind(arguments, ctx)
        elif is_flat(arguments) or is_small(arguments):
            positional, keywords = self._signature.bind(arguments, ctx)
        else:
            return self._handle_large(arguments, ctx)
        return self.__wrapped__(*positional, **keywords)

    async def _handle_large(self, arguments: Any, ctx: ToolContext) -> Any:
        positional, keywords = await in_steps(partial(self._bind, arguments, ctx))
        output = self.__wrapped__(*positional, **keywords)
        return await output if inspect.isawaitable(output) else output


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, R], /) -> FunctionTool[P, R]: ...


@overload
def tool(
    function: Callable[P, R],
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> FunctionTool[P, R]: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, **options: Unpack[ToolOptions]
) -> _Decorator: ...
def tool(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a function or method, from its annotations and its docstring.

    Use it as `@tool`, `@tool(timeout=5)` or `tool(function)`. The function stays callable.

    Args:
        name: By default, the function's own.
        description: By default, its docstring, without the notes on parameters.
        **options: Those of `Tool`, from `deferred` on. The result's type comes from the return
            annotation, in place of `output_schema`.
    """

    def decorate(function: Callable[P, R]) -> FunctionTool[P, R]:
        if isinstance(function, FunctionTool):  # What is not given again stays as it was.
            made: FunctionTool[P, R] = FunctionTool(
                function.__wrapped__,
                function.name if name is None else name,
                function.description if description is None else description,
                function._options | options,
            )
            made._mask = function._mask
            return made
        if not callable(function):
            raise TypeError(f"tool() takes a function, not {function!r}. Options go by keyword.")
        return FunctionTool(function, name, description, options)

    return decorate if function is None else decorate(function)


def tools_of(owner: object, *, prefix: str = "") -> list[Tool]:
    """The tools among the attributes of an object or a module, such as its `@tool` methods.

    Args:
        prefix: Goes before each name as it is: "crm__" makes `find` into `crm__find`.
    """
    found = [
        as_tool(getattr(owner, name))
        for name, member in inspect.getmembers_static(owner)  # No property is run.
        if isinstance(member.__func__ if type(member) in _METHOD_KINDS else member, Tool)
    ]
    if not found:
        raise ValueError(f"{owner!r} has no tools. Mark its methods with @tool.")
    return [each._renamed(prefix + each.name) if prefix else each for each in found]


def as_tool(candidate: ToolLike) -> Tool:
    """Accept a plain function as a tool, and raise now for any mistake in its definition."""
    if inspect.ismethod(candidate) and isinstance(candidate.__func__, FunctionTool):
        candidate = candidate.__func__.__get__(candidate.__self__)  # Under @classmethod.
    if not isinstance(candidate, Tool):
        if not callable(candidate):
            raise TypeError(f"{candidate!r} is no tool. Pass a function, or a Tool.")
        candidate = tool(candidate)
    if isinstance(candidate, FunctionTool):
        if candidate._is_unbound:
            raise TypeError(f"Tool {candidate.name!r} is a method. Take it from an instance.")
        _ = candidate.input_schema
    return candidate


def _parse_docstring(docstring: str | None) -> tuple[str, dict[str, str]]:
    """Give the description, and that of each parameter, from Google, NumPy or Sphinx style."""
    text = inspect.cleandoc(docstring or "")
    text = _FLATTENED_SECTION.sub(lambda found: found[1] + textwrap.indent(found[2], " "), text)
    entries = [(name, body) for kind, name, body in _SPHINX_FIELD.findall(text) if kind == "param"]
    text = _SPHINX_FIELD.sub("", text)
    for section, entry in (_GOOGLE_SECTION, _GOOGLE_ENTRY), (_NUMPY_SECTION, _NUMPY_ENTRY):
        for body in section.findall(text):
            entries += entry.findall(textwrap.dedent(body))
        text = section.sub("", text)
    return text.strip(), {name: " ".join(body.split()) for name, body in entries}
