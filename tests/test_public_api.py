"""Pins what a program may rely on. A line of public_api.txt may be added, but never changed.

`python tests/test_public_api.py > tests/public_api.txt` adds the new ones.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

from pydantic import BaseModel

from codemode.cli import _parser

PINNED = Path(__file__).with_name("public_api.txt")
MODULES = [
    "codemode",
    "codemode.agent",
    "codemode.formats",
    "codemode.integrations.langchain",
    "codemode.integrations.openai_agents",
    "codemode.integrations.pydantic_ai",
    "codemode.mcp",
    "codemode.mcp.config",
    "codemode.sync",
    "codemode.testing",
    "codemode.testing.fuzzer",
    "codemode.testing.strategies",
    "codemode.workspace",
]


def parameters(path, function):
    """One line for each, so that a new option changes no line."""
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.name != "self" and not parameter.name.startswith("_"):
            is_positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            text = str(parameter.replace(annotation=parameter.empty))
            text = re.sub(r"<.*>", "...", text)
            yield f"{path}({text})" + (f" at {place}" if is_positional else "")


def members(path, kind):
    if issubclass(kind, BaseModel):
        fields = kind.model_fields.items()
        yield from (f"{path}({n}={... if f.default_factory else f.default})" for n, f in fields)
        return
    if dataclasses.is_dataclass(kind):
        yield from (f"{path}.{f.name}" for f in dataclasses.fields(kind) if f.name[0] != "_")
    ours = [base for base in kind.__mro__ if base.__module__.startswith("codemode")]
    for name in {name for base in ours for name in vars(base)}:
        member = getattr(kind, name, None)
        if name == "__init__" and kind.__name__ not in ("Session", "Log"):
            yield from parameters(path, member)
        elif name in ("__enter__", "__aenter__", "__call__") or not name.startswith("_"):
            yield from describe(f"{path}.{name}", member)


def describe(path, value):
    yield ("async " if inspect.iscoroutinefunction(value) else "") + path
    if inspect.isclass(value):
        yield from members(path, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from parameters(path, value)


def public_api():
    lines = set()
    for name in MODULES:
        module = import_module(name)
        for member in module.__all__:
            lines.update(describe(f"{name}.{member}", getattr(module, member)))
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        for action in parser._actions:
            lines.update(
                f"$ codemode {command} {f}" for f in action.option_strings or [action.dest]
            )
    return lines


def test_nothing_that_was_promised_is_gone_or_changed():
    assert set(PINNED.read_text().splitlines()) - public_api() == set()


def test_nothing_becomes_public_by_accident():
    assert public_api() - set(PINNED.read_text().splitlines()) == set()


if __name__ == "__main__":
    print("\n".join(sorted(public_api(), key=lambda line: line.removeprefix("async "))))
