"""Really call the tools, alone and in sequences. Exits with 1 if that finds bugs."""

import argparse
import json
from functools import partial

import anyio.to_thread

from codemode.cli.loading import add_tool_arguments, failed_start, load_sources, read_limits
from codemode.cli.modules import load_attribute
from codemode.cli.terminal import Terminal, UsageError

_BAR_WIDTH = 24
_SETTINGS = ("seed", "examples", "steps", "only", "timeout", "budget")
_HOOKS = {
    "reset": "puts the state back, before each sequence",
    "snapshot": "gives the state, to check claims and find races",
    "invariant": "gives false or raises if the state is wrong",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_tool_arguments(parser)
    add = parser.add_argument
    add("--seed", type=int, metavar="N", help="repeat an earlier run")
    add("--examples", type=int, metavar="N", help="valid inputs for each tool (100)")
    add("--steps", type=int, metavar="N", help="the most calls in a sequence (12)")
    for name, purpose in _HOOKS.items():
        add(f"--{name}", metavar="SOURCE:NAME", help=f"a function that {purpose}")
    add(
        "--only",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="fuzz just these tools, even if they are marked destructive",
    )
    add("--timeout", type=float, metavar="SECONDS", help="for a call, unless its tool has one (2)")
    add("--budget", type=float, metavar="SECONDS", help="for each tool, and for sequences (30)")
    add("--json", action="store_true", help="print the report as JSON")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.testing.fuzzer import FuzzUsageError, fuzz  # Optional, and slow to load.

    tools, providers = load_sources(options)
    if not tools and not providers:
        raise UsageError("There are no tools to fuzz. Name some with --tools, --cells or --mcp.")
    settings = {name: value for name in _SETTINGS if (value := getattr(options, name)) is not None}
    hooks = {name: load_attribute(at) for name in _HOOKS if (at := getattr(options, name))}
    # A file's public functions are its tools, unless it says which are.
    tools = [tool for tool in tools if tool not in hooks.values()]
    settings |= hooks
    bar = _ProgressBar(terminal)
    run = partial(fuzz, [*tools, *providers], limits=read_limits(options), on_progress=bar)
    terminal.note("This really calls the tools' handlers, with all their side effects.", "yellow")
    try:
        report = await anyio.to_thread.run_sync(partial(run, **settings), abandon_on_cancel=True)
    except FuzzUsageError as error:
        raise UsageError(str(error)) from error
    except Exception as error:
        if bar.has_begun or not providers:
            raise
        raise failed_start(error) from error
    finally:
        bar.close()
    terminal.result(json.dumps(report.to_dict()) if options.json else str(report))
    return 1 if report.findings else 0


class _ProgressBar:
    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal
        self.has_begun = self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self._terminal.status("")

    def __call__(self, name: str, done: int, total: int) -> None:
        if self._is_closed:
            raise KeyboardInterrupt  # This is how Ctrl-C reaches the fuzzer's thread.
        self.has_begun = True
        bar = ("█" * (_BAR_WIDTH * done // total)).ljust(_BAR_WIDTH, "░")
        self._terminal.status(f"{bar} {done}/{total} {name}")
