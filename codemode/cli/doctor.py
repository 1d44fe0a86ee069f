"""Check the sandbox and each MCP server. Exits with 1 if a server does not work."""

import argparse
import json
import logging
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from codemode import CellLibrary, Provider, Tool, ToolError
from codemode._core.catalog.names import alias_of
from codemode._core.catalog.toolsets import ProviderToolSets
from codemode._core.formats.neutral import Spec
from codemode._core.interface import FULL_ISOLATION, Host
from codemode._core.limits import BYTES_PER_TOKEN
from codemode._core.schema.compiling import compile_schema
from codemode._core.schema.typescript.declare import declare
from codemode._core.tools.function import as_tool
from codemode._core.tools.values import to_plain
from codemode._core.util.tasks import log
from codemode.cli.apis import load_apis
from codemode.cli.finding import add_finding_arguments, reading_options, with_unknown_results
from codemode.cli.loading import add_tool_arguments, load_local, read_limits, start_runtime
from codemode.cli.terminal import Terminal, as_usage_error
from codemode.mcp import MCPProvider
from codemode.mcp.config import survey
from codemode.mcp.gateway.description import listed_specs

if TYPE_CHECKING:
    from codemode.openapi import OpenAPIProvider

_State: TypeAlias = Literal["up", "down", "unusable", "omitted"]
_Warnings: TypeAlias = Mapping[str, list[str]]
"""By the name of a server or a tool."""

_INDENT = "    "


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    name: str
    state: _State
    reason: str | None = None
    tools: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    unknown_results: list[str] = field(default_factory=list)
    plain_tokens: int = 0
    declared_tokens: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Checkup:
    isolation: list[str]
    missing_isolation: list[str]
    sources: list[Source]
    gateway_tokens: int
    ranker: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    add_finding_arguments(parser, with_storage=True)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    found = await _check(options)
    report = json.dumps(asdict(found)) if options.json else "\n".join(_lines(found, terminal.width))
    terminal.result(report)
    return int(any(source.state in ("down", "unusable") for source in found.sources))


def _lines(found: Checkup, width: int) -> Iterator[str]:
    yield f"Isolation: {', '.join(found.isolation)}"
    if found.missing_isolation:
        yield f"{_INDENT}Missing: {', '.join(found.missing_isolation)}"
    yield f"Ranker: {found.ranker}"
    for source in found.sources:
        yield ""
        yield from _source_lines(source, width)
        for warning in source.warnings:
            yield textwrap.indent(f"Warning: {warning}", _INDENT)
    if plain := sum(source.plain_tokens for source in found.sources):
        yield (
            f"\nIn every request: about {plain:,} tokens as plain tools, "
            f"{found.gateway_tokens:,} through `codemode serve`."
        )
    if not found.sources:
        yield "\nThere are no servers to check. Name a config that has some with --mcp FILE."


def _source_lines(source: Source, width: int) -> Iterator[str]:
    if source.state != "up":
        yield f"{'-' if source.state == 'omitted' else '✗'} {source.name}: {source.state}"
        yield textwrap.indent(source.reason or "", _INDENT)
        return
    count = len(source.tools)
    yield f"✓ {source.name}: {count} tool{'' if count == 1 else 's'}"
    names, unknown = (
        ", ".join(name.removeprefix(f"{source.name}__") for name in listed)
        for listed in (source.tools, source.unknown_results)
    )
    remark = unknown and f"No known result: {'all of them' if unknown == names else unknown}"
    for text in (names, remark):
        for line in textwrap.wrap(text, max(width - len(_INDENT), 40), break_on_hyphens=False):
            yield _INDENT + line
    yield (
        f"{_INDENT}About {source.plain_tokens:,} tokens as plain tools, "
        f"{source.declared_tokens:,} as TypeScript."
    )


async def _check(options: argparse.Namespace) -> Checkup:
    with as_usage_error():
        surveys = [survey(Path(path).expanduser()) for path in options.mcp]
    servers = {name: server for found in surveys for name, server in found.servers.items()}
    cautions = {name: texts for found in surveys for name, texts in found.warnings.items()}
    tools, providers = load_local(options)
    mcp = [MCPProvider(servers)] if servers else []
    apis = load_apis(options)
    with _schema_warnings() as warnings:
        async with start_runtime(
            tools, [*providers, *apis, *mcp], read_limits(options), **reading_options(options)
        ) as runtime:
            sources = [
                *(each for client in mcp for each in _of_servers(client, cautions, warnings)),
                *(each for api in apis for each in _of_api(api, warnings)),
                *_of_local(tools, providers, warnings),
                *(each for found in surveys for each in _left_out("unusable", found.unusable)),
                *(each for found in surveys for each in _left_out("omitted", found.omitted)),
            ]
            specs = listed_specs(list(servers), [as_tool(t).name for t in tools], runtime.limits)
            unknown = set(with_unknown_results(runtime, Host(runtime).catalog.available().values()))
            sources = [
                replace(s, unknown_results=[name for name in s.tools if name in unknown])
                for s in sources
            ]
            return Checkup(
                ranker=await Host(runtime).catalog.ranker_summary(),
                isolation=sorted(runtime.isolation),
                missing_isolation=sorted(FULL_ISOLATION - runtime.isolation),
                sources=sorted(sources, key=lambda source: source.state == "omitted"),
                gateway_tokens=sum(_listed_tokens(spec, spec.parameters) for spec in specs),
            )


def _of_servers(client: MCPProvider, cautions: _Warnings, warnings: _Warnings) -> Iterator[Source]:
    for name, status in client.status().items():
        if status.is_up:
            source = _examine(name, status.tools, warnings)
        else:
            source = Source(name=name, state="down", reason=status.error)
        yield replace(source, warnings=[*cautions[name], *source.warnings])
        yield from _left_out("omitted", status.left_out, f"{name}__")


def _of_api(api: "OpenAPIProvider", warnings: _Warnings) -> Iterator[Source]:
    yield _examine(api.name or "--openapi", api.described_tools(), warnings)
    yield from _left_out("omitted", api.skipped)


def _of_local(tools: list[Any], providers: list[Provider], warnings: _Warnings) -> Iterator[Source]:
    libraries = [each for each in providers if isinstance(each, CellLibrary)]
    others = [each for each in providers if not isinstance(each, CellLibrary)]
    if tools or others:
        own = list(map(as_tool, tools))
        for provider in others:
            own += ProviderToolSets(provider).available().by_name.values()
        yield _examine("--tools", own, warnings)
    for library in libraries:
        yield _examine("--cells", library.available_tools(), warnings)
        yield from _left_out("unusable", library.skipped)


def _left_out(state: _State, reasons: Mapping[str, str], prefix: str = "") -> list[Source]:
    return [Source(name=prefix + name, state=state, reason=why) for name, why in reasons.items()]


@contextmanager
def _schema_warnings() -> Iterator[dict[str, list[str]]]:
    """Collect warnings on schemas from the log, by tool, since each is logged only once."""
    warnings: dict[str, list[str]] = defaultdict(list)

    def passes(record: logging.LogRecord) -> bool:
        if "schema of tool" not in str(record.msg) or not isinstance(record.args, tuple):
            return True
        warnings[str(record.args[0])].append(record.getMessage())
        return False

    log.addFilter(passes)
    try:
        yield warnings
    finally:
        log.removeFilter(passes)


def _examine(name: str, tools: Sequence[Tool], warnings: _Warnings) -> Source:
    declarations = declare({alias_of(tool.name): tool for tool in tools}) if tools else ""
    for tool in tools:
        try:
            compile_schema(tool.name, tool.input_schema)
        except ToolError as error:
            warnings[tool.name].append(str(error))
    return Source(
        name=name,
        state="up",
        tools=[tool.name for tool in tools],
        warnings=[warning for tool in tools for warning in warnings[tool.name]],
        plain_tokens=sum(_listed_tokens(tool, tool.input_schema) for tool in tools),
        declared_tokens=_tokens(declarations),
    )


def _listed_tokens(tool: Tool | Spec, schema: object) -> int:
    listed = {"name": tool.name, "description": tool.description, "inputSchema": to_plain(schema)}
    return _tokens(json.dumps(listed, separators=(",", ":"), ensure_ascii=False))


def _tokens(text: str) -> int:
    return -(-len(text.encode(errors="replace")) // BYTES_PER_TOKEN)
