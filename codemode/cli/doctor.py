"""Check the sandbox and each MCP server. Exits with 1 if a server does not work."""

import argparse
import json
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from codemode.cli.loading import add_tool_arguments
from codemode.cli.terminal import Terminal

if TYPE_CHECKING:
    from codemode.cli.checkup import Checkup, Source

_INDENT = "    "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.cli.checkup import check_up  # The other commands need not load it.

    found = await check_up(options)
    report = json.dumps(asdict(found)) if options.json else "\n".join(_lines(found, terminal.width))
    terminal.result(report)
    return int(any(source.state in ("down", "unusable") for source in found.sources))


def _lines(found: "Checkup", width: int) -> Iterator[str]:
    yield f"Isolation: {', '.join(found.isolation)}"
    if found.missing_isolation:
        yield f"{_INDENT}Missing: {', '.join(found.missing_isolation)}"
    for source in found.sources:
        yield ""
        yield from _source_lines(source, width)
    if plain := sum(source.plain_tokens for source in found.sources):
        yield (
            f"\nIn every request: about {plain:,} tokens as plain tools, "
            f"{found.gateway_tokens:,} through `codemode serve`."
        )
    if not found.sources:
        yield "\nThere are no servers to check. Name a config that has some with --mcp FILE."


def _source_lines(source: "Source", width: int) -> Iterator[str]:
    if source.state != "up":
        yield f"{'-' if source.state == 'omitted' else '✗'} {source.name}: {source.state}"
        yield textwrap.indent(source.reason or "", _INDENT)
        return
    count = len(source.tools)
    yield f"✓ {source.name}: {count} tool{'' if count == 1 else 's'}"
    names = ", ".join(name.removeprefix(f"{source.name}__") for name in source.tools)
    for line in textwrap.wrap(names, max(width - len(_INDENT), 40), break_on_hyphens=False):
        yield _INDENT + line
    yield (
        f"{_INDENT}About {source.plain_tokens:,} tokens as plain tools, "
        f"{source.declared_tokens:,} as TypeScript."
    )
    for warning in source.warnings:
        yield textwrap.indent(f"Warning: {warning}", _INDENT)
