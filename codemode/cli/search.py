"""Show the tools that the model would find for a query. Exits with 1 if there are none."""

import argparse
import json

from codemode import Limits
from codemode._core.interface import Host
from codemode.cli.finding import add_finding_arguments, reading_options, with_unknown_results
from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.terminal import Terminal, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", nargs="*", metavar="QUERY", help="words, or a tool's name")
    add_tool_arguments(parser)
    add_finding_arguments(parser, with_storage=True)
    parser.add_argument("--source", metavar="NAME", help="keep to one; with no QUERY, list it")
    parser.add_argument("--brief", action="store_true", help="show one line for each tool")
    parser.add_argument("--offset", type=int, metavar="N", help="pass over the first N tools")
    parser.add_argument("-n", "--top", type=int, metavar="N", help="show at most N tools")
    parser.add_argument("--json", action="store_true", help="print what the cell would get")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    if not (options.query or options.source):
        raise UsageError("Give a QUERY, or a --source to list.")
    given = {"limit": options.top, "source": options.source, "offset": options.offset}
    given |= {"query": " ".join(options.query), "brief": options.brief or None}
    arguments = {name: value for name, value in given.items() if value is not None}
    # With no room in the description, every tool is deferred, and so there is a search.
    limits = Limits(max_description_tokens=1)
    opening = open_runtime(options, **reading_options(options))
    async with opening as runtime, runtime.session(limits=limits) as session:
        if "tool_search" not in session.tools():
            raise UsageError(
                "There are no tools to search. Name some with --tools, --cells or --mcp."
            )
        call = await session.call("tool_search", arguments)
        tools = session.tools()
        is_built_in = tools["tool_search"] is Host.catalog_of(session)._search_tool
        ranker = (
            await Host(runtime).catalog.ranker_summary() if is_built_in else "your own tool_search"
        )
    if not call.success:
        raise UsageError(call.output)

    try:
        declarations = [match["declaration"] for match in call.output["tools"]]
    except (KeyError, TypeError):  # The user's own tool_search may give anything.
        declarations = None
    if options.json or declarations is None:
        terminal.result(json.dumps(call.to_dict()["output"]))
    elif declarations:
        terminal.result(("\n" if options.brief else "\n\n").join(declarations))
    else:
        terminal.note("No tool matches. Try other words.")
    terminal.note(f"Ranker: {ranker}", "dim")
    if is_built_in:
        found = [tools[match["name"]] for match in call.output["tools"] if match["name"] in tools]
        if unknown := with_unknown_results(runtime, found):
            terminal.note(f"No known result: {', '.join(unknown)}", "dim")
        if offset := call.output.get("next_offset"):
            terminal.note(f"More match: add --offset {offset}", "dim")
    return 1 if declarations == [] else 0
