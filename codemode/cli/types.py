"""Print the tools' TypeScript declarations."""

import argparse

from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.terminal import Terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    parser.add_argument(
        "--description", action="store_true", help="print exec's description, as the model gets it"
    )


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    async with open_runtime(options) as runtime:
        text = runtime.description if options.description else runtime.declarations()
    terminal.result(text.rstrip("\n"))
    return 0
