"""Draw what an agent did in a session: its requests, cells and nested calls, with their times."""

import argparse
import json
from pathlib import Path

from codemode import Limits
from codemode.cli.loading import start_runtime
from codemode.cli.terminal import Terminal, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="the agent's session_id")
    parser.add_argument("--storage", required=True, metavar="URL", help="as the agent had it")
    parser.add_argument("--json", action="store_true", help="print each record as a line of JSON")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    from codemode.agent import records  # Other commands need not load these.
    from codemode.agent.history import Checkpoints
    from codemode.cli.tree import draw

    path = options.storage.removeprefix("sqlite:///")
    if path != options.storage and not Path(path).expanduser().is_file():
        raise UsageError(f"There is no database at {path}.")  # A runtime would make one.
    async with start_runtime([], [], Limits(), storage=options.storage) as runtime:
        session = runtime.session(options.session or None)
        entries = await session.log(records.LOG_NAME).read()
        if not options.json:
            await Checkpoints(session).refresh()  # Refuses records that do not fit together.
    if not entries:
        raise UsageError(f"No agent has saved a session {options.session!r} there, or it expired.")
    lines = (
        map(json.dumps, entries) if options.json else draw(records.parse(entries, options.session))
    )
    terminal.result("\n".join(lines))
    return 0
