"""Print the tools' TypeScript declarations, as a .d.ts text."""

import argparse
from importlib.resources import files
from pathlib import Path

from codemode.cli.finding import add_finding_arguments, reading_options
from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.terminal import Terminal, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    add_finding_arguments(parser, with_storage=True)
    content = parser.add_mutually_exclusive_group()
    content.add_argument(
        "--globals", action="store_true", help="add the globals of a cell, for an editor or tsc"
    )
    content.add_argument(
        "--description", action="store_true", help="print exec's description, as the model gets it"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write to a file")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    async with open_runtime(options, **reading_options(options) | {"search": None}) as runtime:
        text = runtime.description + "\n" if options.description else runtime.declarations()
    if options.globals:
        text += "\n" + files("codemode._core.schema.typescript").joinpath("cell.d.ts").read_text(
            "utf-8"
        )
    if options.output is None:
        terminal.result(text.rstrip("\n"))
        return 0
    try:
        options.output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {options.output}: {error.strerror}.") from error
    return 0
