"""Show the tools that the model would find for a query. Exits with 1 if there are none."""

import argparse
import json

from codemode import Limits
from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.terminal import Terminal, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("query", nargs="+", metavar="QUERY", help="words, or a tool's name")
    add_tool_arguments(parser)
    parser.add_argument("-n", "--top", type=int, metavar="N", help="show at most N tools")
    parser.add_argument("--json", action="store_true", help="print what the cell would get")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    arguments = {"query": " ".join(options.query)}
    if options.top is not None:
        arguments["limit"] = options.top
    # With no room in the description, every tool is deferred, and so there is a search.
    limits = Limits(max_description_tokens=1)
    async with open_runtime(options) as runtime, runtime.session(limits=limits) as session:
        if "tool_search" not in session.tools():
            raise UsageError(
                "There are no tools to search. Name some with --tools, --cells or --mcp."
            )
        call = await session.call("tool_search", arguments)
    if not call.success:
        raise UsageError(call.output)

    try:
        declarations = [match["declaration"] for match in call.output["tools"]]
    except (KeyError, TypeError):  # The user's own tool_search may give anything.
        declarations = None
    if options.json or declarations is None:
        terminal.result(json.dumps(call.to_dict()["output"]))
    elif declarations:
        terminal.result("\n\n".join(declarations))
    else:
        terminal.note("No tool matches. Try other words.")
    return 1 if declarations == [] else 0
