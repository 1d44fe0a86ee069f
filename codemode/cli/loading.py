"""Builds a runtime from `--tools`, `--cells`, `--mcp`, `--openapi`, `--workspace` and `--limit`."""

import argparse
import importlib
import importlib.util
import inspect
import json
import os
import re
import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from codemode import CellLibrary, Limits, Provider, Runtime, SandboxError, StorageError, Tool
from codemode._core.util.extras import MissingExtra
from codemode._core.util.files import UnreadableFile
from codemode.cli.apis import add_openapi_arguments, load_apis
from codemode.cli.terminal import UsageError, as_usage_error, describe_exception
from codemode.integrations._standalone import converted, framework_of


def add_tool_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tools",
        action="append",
        default=[],
        metavar="SOURCE",
        help="module:attribute or file.py[:attribute]; may be repeated",
    )
    parser.add_argument(
        "--cells",
        action="append",
        default=[],
        metavar="DIR",
        help="a folder of saved cells, in which each NAME.js is a tool; may be repeated",
    )
    parser.add_argument(
        "--can-save",
        action="store_true",
        help="let the model add a tool to the first --cells folder, after approval",
    )
    parser.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="FILE",
        help="an MCP client's config, such as .mcp.json; may be repeated",
    )
    parser.add_argument(
        "--mcp-writes",
        action="append",
        default=[],
        metavar="PATTERN",
        help="MCP tools that are not read-only, whatever their server says; may be repeated",
    )
    add_openapi_arguments(parser)
    parser.add_argument(
        "--workspace",
        metavar="DIR",
        help="add a coding agent's tools (shell, patch, plan, images), to work in this folder",
    )
    parser.add_argument(
        "--limit",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="set a field of Limits, such as cpu_seconds=30; may be repeated",
    )


@asynccontextmanager
async def open_runtime(options: argparse.Namespace, **more: Any) -> AsyncIterator[Runtime]:
    async with start_runtime(*load_sources(options), read_limits(options), **more) as runtime:
        yield runtime


@asynccontextmanager
async def start_runtime(
    tools: list[Any], providers: list[Provider], limits: Limits, **more: Any
) -> AsyncIterator[Runtime]:
    async with AsyncExitStack() as stack:
        with as_usage_error():
            runtime = Runtime(tools, providers=providers, limits=limits, **more)
        try:
            await stack.enter_async_context(runtime)
        except Exception as error:
            raise failed_start(error) from error
        yield runtime


def failed_start(error: Exception) -> UsageError:
    """Explain an error at start-up. Any that is not one of ours came from a provider."""
    if isinstance(error, SandboxError | StorageError | MissingExtra | UnreadableFile):
        return UsageError(str(error))
    return UsageError(f"A provider did not start: {describe_exception(error)}")


def load_sources(options: argparse.Namespace) -> tuple[list[Any], list[Provider]]:
    """Give the tools and the providers that the options name."""
    tools, providers = load_local(options)
    providers += load_apis(options)
    if options.mcp:
        providers.append(_load_mcp(options.mcp, options.mcp_writes))
    return tools, providers


def source_places(options: argparse.Namespace) -> list[str]:
    """Name the loaded sources, in the same way from any working directory and in any order."""

    def whole(place: str) -> str:
        return place if "://" in place else os.path.realpath(os.path.expanduser(place))  # noqa: PTH111

    places = [*options.mcp, *options.cells, *filter(None, [options.workspace])]
    found = list(map(whole, places))
    for place, attribute in map(_parted, options.tools):
        found.append(f"{whole(getattr(_import(place), '__file__', None) or place)}:{attribute}")
    for flag, value in options.openapi:
        if flag in ("--openapi", "--openapi-url", "--openapi-auth"):
            name, spec = re.findall(r"(?s)^([\w-]+=)?(.*)", value)[0]
            found.append(name + whole(spec) if flag == "--openapi" else value)
    return sorted(found)


def load_local(options: argparse.Namespace) -> tuple[list[Any], list[Provider]]:
    """Give the tools and the providers of `--tools`, `--cells` and `--workspace`."""
    tools, providers = _load_python(options.tools)
    return tools + _load_workspace(options.workspace, tools), providers + _load_cells(options)


def _load_cells(options: argparse.Namespace) -> list[Provider]:
    if options.can_save and not options.cells:
        raise UsageError("--can-save needs a folder to save in. Name one with --cells.")
    with as_usage_error("--cells: "):
        return [
            CellLibrary(folder, can_save=options.can_save and at == 0)
            for at, folder in enumerate(options.cells)
        ]


def _load_workspace(folder: str | None, others: Sequence[Any]) -> list[Tool]:
    """Give a workspace's tools. It is never closed, since its commands end with their sessions."""
    if folder is None:
        return []
    from codemode.workspace import Workspace  # The other uses of a command need not load it.

    with as_usage_error("--workspace: "):
        tools = Workspace(folder).tools()
    taken = {getattr(tool, "name", None) or getattr(tool, "__name__", None) for tool in others}
    if clash := next((tool.name for tool in tools if tool.name in taken), None):
        raise UsageError(
            f"--tools and --workspace both have a tool named {clash!r}. Rename yours, or list "
            f"Workspace(...).tools(without=[{clash!r}]) in its module in place of --workspace."
        )
    return tools


def read_limits(options: argparse.Namespace) -> Limits:
    fields = {}
    for setting in options.limit:
        name, _, text = setting.partition("=")
        if name not in Limits.model_fields:
            raise UsageError(f"There is no limit {name!r}. Use: {', '.join(Limits.model_fields)}.")
        try:
            fields[name] = json.loads(text.replace("_", ""))
        except ValueError:
            raise UsageError(f"--limit {setting}: write a number, as in {name}=100.") from None
    try:
        return Limits(**fields)
    except ValidationError as error:
        fault = error.errors()[0]
        raise UsageError(f"--limit {fault['loc'][0]}: {fault['msg']}.") from error


def _load_mcp(paths: Sequence[str], writes: Sequence[str]) -> Provider:
    from codemode.mcp import MCPProvider  # Optional, and slow to load.
    from codemode.mcp.config import read_config

    with as_usage_error():
        servers = {name: s for path in paths for name, s in read_config(path).items()}
        return MCPProvider(servers, overrides={each: {"read_only": False} for each in writes})


def _load_python(sources: Sequence[str]) -> tuple[list[Any], list[Provider]]:
    found = [item for source in sources for item in _load(source)]
    tools = [item for item in found if not isinstance(item, Provider)]
    return tools, [item for item in found if isinstance(item, Provider)]


def _parted(source: str) -> tuple[str, str]:
    place, _, attribute = source.rpartition(":")
    return (source, "") if not place or source.endswith(".py") else (place, attribute)


def _load(source: str) -> Iterator[Any]:
    place, attribute = _parted(source)
    found = load_attribute(source) if attribute else _tools_of(_import(place), place)
    return _flatten(found, source)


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
