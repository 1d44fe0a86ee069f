"""Builds a runtime from `--tools`, `--mcp`, `--workspace` and `--limit`."""

import argparse
import json
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from pydantic import ValidationError

from codemode import Limits, Provider, Runtime, SandboxError, StorageError, Tool
from codemode._util.extras import MissingExtra
from codemode.cli.importing import load_python
from codemode.cli.terminal import UsageError, as_usage_error, describe_exception


def add_tool_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tools",
        action="append",
        default=[],
        metavar="SOURCE",
        help="module:attribute or file.py[:attribute]; may be repeated",
    )
    parser.add_argument(
        "--mcp",
        action="append",
        default=[],
        metavar="FILE",
        help="an MCP client's config, such as .mcp.json; may be repeated",
    )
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
    """What is not the runtime's own error is a provider's."""
    if isinstance(error, SandboxError | StorageError | MissingExtra):
        return UsageError(str(error))
    return UsageError(f"A provider did not start: {describe_exception(error)}")


def load_sources(options: argparse.Namespace) -> tuple[list[Any], list[Provider]]:
    """Give the tools and the providers that the options name."""
    tools, providers = load_local(options)
    if options.mcp:
        providers.append(_load_mcp(options.mcp))
    return tools, providers


def load_local(options: argparse.Namespace) -> tuple[list[Any], list[Provider]]:
    """Those of `--tools` and `--workspace`."""
    tools, providers = load_python(options.tools)
    return tools + _load_workspace(options.workspace, tools), providers


def _load_workspace(folder: str | None, others: Sequence[Any]) -> list[Tool]:
    """Nothing needs to close it: its commands end with their sessions."""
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


def _load_mcp(paths: Sequence[str]) -> Provider:
    from codemode.mcp import MCPProvider  # Optional, and slow to load.
    from codemode.mcp.config import read_config

    with as_usage_error():
        return MCPProvider({name: s for path in paths for name, s in read_config(path).items()})
