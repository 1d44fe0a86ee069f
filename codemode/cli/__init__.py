"""The `codemode` command. Each subcommand is a module with `add_arguments` and `execute`."""

import argparse
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

import anyio

from codemode import CodemodeError
from codemode.cli.terminal import Terminal, UsageError

_COMMANDS = (
    *("run", "types", "search", "fuzz", "serve", "doctor", "login", "logout"),
    *("agent", "trace", "worker"),
)
_USAGE_ERROR, _INTERRUPTED, _BROKEN_PIPE = 2, 130, 141
_EXIT_SECONDS = 2


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    # Only the chosen command is imported, so that `run` need not load the agent or MCP.
    chosen = [name for name in _COMMANDS if name in argv[:1]]
    options = _parser(chosen or _COMMANDS).parse_args(argv)
    terminal = Terminal(sys.stdout, sys.stderr)
    try:
        # What a user's tools print must not mix with the output that scripts read.
        with terminal.showing_logs(), redirect_stdout(sys.stderr):
            code: int = anyio.run(options.execute, options, terminal)
            return code
    except (UsageError, CodemodeError) as error:  # Their messages say what to do.
        terminal.note(f"codemode: {error}")
        return _USAGE_ERROR
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For the flush at exit.
        return _BROKEN_PIPE


def script() -> int:
    """Python waits at exit for every thread, and a sync tool may be stuck in one for good."""
    code = main()
    timer = threading.Timer(_EXIT_SECONDS, os._exit, [code])
    timer.daemon = True
    timer.start()
    return code


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Slow to load.

        print("codemode", version("codemode"))
        parser.exit()


def _parser(names: Sequence[str] = _COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="codemode", description="Run JavaScript cells against your tools."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in names:
        module = import_module(f"codemode.cli.{name}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.set_defaults(execute=module.execute)
    return parser
