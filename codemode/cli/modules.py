"""Finds tools and other objects in the user's Python files and modules."""

import importlib.util
import inspect
import sys
from collections.abc import Iterator, Sequence
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from codemode import Provider, Tool
from codemode.cli.terminal import UsageError, describe_exception
from codemode.integrations._standalone import converted, framework_of


def load_tools(source: str) -> Iterator[Any]:
    """Yield the tools and the providers of one `--tools`."""
    place, attribute = _parted(source)
    found = load_attribute(source) if attribute else _tools_of(_import(place), place)
    return _flatten(found, source)


def origin_of(source: str) -> tuple[str, str]:
    """Give the file and the attribute that a source names."""
    place, attribute = _parted(source)
    return getattr(_import(place), "__file__", None) or place, attribute


def _parted(source: str) -> tuple[str, str]:
    place, _, attribute = source.rpartition(":")
    return (source, "") if not place or source.endswith(".py") else (place, attribute)


def load_attribute(source: str) -> Any:
    place, _, attribute = source.rpartition(":")
    if not place:
        raise UsageError(f"Write {source}:NAME, with the name that it defines.")
    module = _import(place)
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        names = ", ".join(name for name in vars(module) if not name.startswith("_"))
        raise UsageError(f"{place} has no attribute {attribute!r}. It has: {names}.") from None


def _import(place: str) -> ModuleType:
    is_file = place.endswith(".py") or "/" in place
    if is_file and not Path(place).is_file():
        raise UsageError(f"Cannot import {place}: there is no such file.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return _import_file(Path(place).resolve()) if is_file else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise UsageError(f"Cannot import {place}: {describe_exception(error)}") from error


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # A file called time.py must not replace that module.
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("the name of a Python file ends in .py")
    sys.path.insert(0, str(path.parent))  # As for a script, its neighbours can be imported.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _tools_of(module: ModuleType, place: str) -> list[Any]:
    """Find a module's `TOOLS` or `tools`; else its `Tool`s and providers; else its functions."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    for name in ("TOOLS", "tools"):
        if isinstance(public.get(name), list | tuple):
            return list(public[name])
    marked = [value for value in public.values() if isinstance(value, Tool | Provider)]
    found: Sequence[Any] = marked or [
        value
        for name, value in public.items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and name != "main"
    ]
    found = found or list(filter(framework_of, public.values()))
    if not found:
        raise UsageError(f"{place} defines no tools. Mark functions with @tool, or list TOOLS.")
    return list({id(value): value for value in found}.values())


def _flatten(value: Any, source: str) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item, source)
    elif framework_of(value):
        yield from converted(value)
    elif isinstance(value, Provider) or (
        not inspect.isclass(value) and (isinstance(value, Tool) or callable(value))
    ):
        yield value
    else:
        what = "a class" if inspect.isclass(value) else f"a {type(value).__name__}"
        raise UsageError(f"{source} holds {what}. Name a tool, a provider, or a list of them.")
