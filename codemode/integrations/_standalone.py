"""Turns a framework's tool into one of ours, to be tested with no agent around it."""

import inspect
import re
from collections.abc import Iterable
from importlib import import_module
from typing import Any

from codemode.tools import function
from codemode.tools.tool import Tool

_BY_CLASS = {
    ("agents", "FunctionTool"): "openai_agents",
    ("langchain_core", "BaseTool"): "langchain",
    ("pydantic_ai", "Tool"): "pydantic_ai",
    ("pydantic_ai", "FunctionToolset"): "pydantic_ai",
}
_BY_PARAMETER = {"RunContext": "pydantic_ai", "ToolRuntime": "langchain"}


def framework_of(candidate: object) -> str | None:
    """The adapter that it belongs to. It goes by names, so that no framework is imported."""
    for kind in type(candidate).__mro__:
        if adapter := _BY_CLASS.get((kind.__module__.partition(".")[0], kind.__name__)):
            return adapter
    if inspect.isfunction(candidate) or inspect.ismethod(candidate):
        for name, annotation in candidate.__annotations__.items():
            for word in re.findall(r"\w+", str(annotation)) if name != "return" else ():
                if word in _BY_PARAMETER:
                    return _BY_PARAMETER[word]
    return None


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
