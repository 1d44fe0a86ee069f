"""Draw what an agent did in a session: its requests, cells and nested calls, with their times."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from codemode import Limits
from codemode.agent import records
from codemode.agent.history import Checkpoints
from codemode.agent.model import input_of, is_call, said_in
from codemode.agent.records import Answered, Compacted, Record, Requested, Said, Started
from codemode.cli.loading import start_runtime
from codemode.cli.terminal import MAX_ROWS, Terminal, UsageError, milliseconds
from codemode.report.render import preview


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("session", metavar="SESSION", help="the agent's session_id")
    parser.add_argument("--storage", required=True, metavar="URL", help="as the agent had it")
    parser.add_argument("--json", action="store_true", help="print each record as a line of JSON")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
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
        map(json.dumps, entries) if options.json else _draw(records.parse(entries, options.session))
    )
    terminal.result("\n".join(lines))
    return 0


@dataclass(slots=True)
class _Node:
    label: str
    children: list["_Node"] = field(default_factory=list)
    outcome: str = ""

    def add(self, label: str) -> "_Node":
        self.children.append(child := _Node(label))
        return child

    def lines(self, first: str = "", rest: str = "") -> Iterator[str]:
        yield first + " ".join(f"{self.label} {self.outcome}".split())
        for child in self.children:
            branch, trunk = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            yield from child.lines(rest + branch, rest + trunk)


def _draw(saved: Sequence[Record]) -> Iterator[str]:
    """Requests are siblings. If each sat under the call it answers, a long turn would not fit."""
    turns: list[_Node] = []
    calls: dict[str, _Node] = {}
    for record in saved:
        match record:
            case Said(text=text):
                turns.append(_Node(f"user {preview(text)} at {record.at:%Y-%m-%d %H:%M:%S} UTC"))
            case Requested():
                request = turns[-1].add(_describe(record))
                if said := said_in(record.items):
                    request.add(f"said {preview(said)}")
                for item in filter(is_call, record.items):
                    label = f"{item['call_id']} {item['name']}({preview(input_of(item))})"
                    calls[item["call_id"]] = call = request.add(label)
                    call.outcome = "not started"
            case Started(cell_id=None):
                calls[record.call_id].outcome = "started, with no result yet"
            case Answered():
                _add_result(calls[record.call_id], record)
            case Compacted():
                turns[-1].add(f"compaction, {milliseconds(record.seconds)}")
    for turn in turns:
        yield from turn.lines()


def _describe(request: Requested) -> str:
    facts = [f"request {request.number}", milliseconds(request.seconds)]
    if request.answers:
        facts.insert(1, f"answers {request.answers} of request {request.parent}")
    if usage := request.usage.input_tokens:
        facts.append(f"{usage:,} tokens in, {request.usage.output_tokens:,} out")
    if request.error is not None:
        facts.append(f"failed: {preview(request.error)}")
    return ", ".join(facts)


def _add_result(call: _Node, result: Answered) -> None:
    outcome = f"{result.status}, {milliseconds(result.seconds)}"
    if result.cell_id is None:
        call.outcome = outcome
        return
    call.outcome = ""
    cell = call.add(f"cell {result.cell_id} {outcome}")
    for nested in result.calls[:MAX_ROWS]:
        offset = milliseconds(max(0, (nested.at - result.at).total_seconds()))
        cell.add(f"{nested.name} {nested.status}, {milliseconds(nested.seconds)}, at +{offset}")
    if len(result.calls) > MAX_ROWS:
        cell.add(f"… and {len(result.calls) - MAX_ROWS} more; --json lists them all")
