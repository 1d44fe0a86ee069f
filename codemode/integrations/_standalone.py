"""Turns a framework's tool into one of ours, to be tested with no agent around it."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from typing import Any, get_origin

from codemode import Tool
from codemode._core.tools import function

_BY_CLASS = {
    ("agents", "FunctionTool"): "openai_agents",
    ("langchain_core", "BaseTool"): "langchain",
    ("pydantic_ai", "Tool"): "pydantic_ai",
    ("pydantic_ai", "FunctionToolset"): "pydantic_ai",
}
_BY_PARAMETER = {
    ("pydantic_ai", "RunContext"): "pydantic_ai",
    ("langgraph", "ToolRuntime"): "langchain",
}


def framework_of(candidate: object) -> str | None:
    """The adapter that it belongs to. It goes by names, so that no framework is imported."""
    kinds: Iterable[Any] = type(candidate).__mro__
    adapters = _BY_CLASS
    if inspect.isfunction(candidate) or inspect.ismethod(candidate):
        adapters, kinds = _BY_PARAMETER, ()
        with suppress(Exception):  # `as_tool` explains an annotation that cannot be resolved.
            parameters = inspect.signature(candidate, eval_str=True).parameters.values()
            kinds = [get_origin(each.annotation) or each.annotation for each in parameters]
    names = ((k.__module__.partition(".")[0], k.__name__) for k in kinds if isinstance(k, type))
    return next((adapters[name] for name in names if name in adapters), None)


def converted(candidates: Any) -> Any:
    """The list with our tools in place of a framework's. Anything else stays as it is."""
    if framework_of(candidates):
        candidates = [candidates]
    if not isinstance(candidates, Iterable):
        return candidates
    tools: list[Any] = []
    for each in candidates:
        adapter = framework_of(each)
        tools += import_module(f"{__package__}.{adapter}")._standalone(each) if adapter else [each]
    return tools


def as_tool(candidate: Any) -> Tool:
    match converted([candidate]):
        case [tool]:
            return function.as_tool(tool)
    raise TypeError("This takes one tool, not a toolset. Take one from its `tools`.")
