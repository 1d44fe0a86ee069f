"""Builds a runtime from `--tools`, `--cells`, `--mcp`, `--openapi`, `--workspace` and `--limit`."""

import argparse
import json
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from pydantic import ValidationError

from codemode import CellLibrary, Limits, Provider, Runtime, SandboxError, StorageError, Tool
from codemode._core.util.extras import MissingExtra
from codemode._core.util.files import UnreadableFile
from codemode.cli.apis import add_openapi_arguments, load_apis
from codemode.cli.modules import load_tools, origin_of
from codemode.cli.terminal import UsageError, as_usage_error, describe_exception

_REPEATED = {
    "--tools": ("SOURCE", "module:attribute or file.py[:attribute]"),
    "--cells": ("DIR", "a folder of saved cells, in which each NAME.js is a tool"),
    "--mcp": ("FILE", "an MCP client's config, such as .mcp.json"),
    "--mcp-writes": ("PATTERN", "MCP tools that are not read-only, whatever their server says"),
    "--limit": ("NAME=VALUE", "set a field of Limits, such as cpu_seconds=30"),
}


def add_tool_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for flag, (metavar, meaning) in _REPEATED.items():
        add(flag, action="append", default=[], metavar=metavar, help=f"{meaning}; may be repeated")
    add(
        "--can-save",
        action="store_true",
        help="let the model add a tool to the first --cells folder, after approval",
    )
    add(
        "--workspace",
        metavar="DIR",
        help="add a coding agent's tools (shell, patch, plan, images), to work in this folder",
    )
    add_openapi_arguments(parser)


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
    found += (f"{whole(file)}:{attribute}" for file, attribute in map(origin_of, options.tools))
    for flag, value in options.openapi:
        if flag in ("--openapi", "--openapi-url", "--openapi-auth"):
            name, spec = re.findall(r"(?s)^([\w-]+=)?(.*)", value)[0]
            found.append(name + whole(spec) if flag == "--openapi" else value)
    return sorted(found)


def load_local(options: argparse.Namespace) -> tuple[list[Any], list[Provider]]:
    """Give the tools and the providers of `--tools`, `--cells` and `--workspace`."""
    found = [item for source in options.tools for item in load_tools(source)]
    tools = [item for item in found if not isinstance(item, Provider)]
    providers = [item for item in found if isinstance(item, Provider)]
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
