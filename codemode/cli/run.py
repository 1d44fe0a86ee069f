"""Run a cell. Exits with 0, with 1 if the cell failed, or with 2 for a mistake in usage."""

import argparse
import os
import re
import sys
from dataclasses import replace
from datetime import UTC, datetime

import anyio

from codemode import CellResult, Event, Limits, Session, ToolCall
from codemode._core.util.files import read_stream, read_text
from codemode.cli.asking import approver, ask_about
from codemode.cli.finding import add_finding_arguments, finding_options
from codemode.cli.loading import add_tool_arguments, open_runtime
from codemode.cli.terminal import Terminal, UsageError, call_line, timeline
from codemode.mcp.gateway.handler import UnreadCell


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("cell", nargs="?", metavar="CELL", help="a file, or - for standard input")
    source.add_argument("-e", dest="source", metavar="SOURCE", help="the cell itself")
    add_tool_arguments(parser)
    add_finding_arguments(parser, with_storage=True)
    parser.add_argument("--trace", action="store_true", help="draw a timeline of the calls")
    parser.add_argument("--json", action="store_true", help="print the whole result as JSON")


async def execute(options: argparse.Namespace, terminal: Terminal) -> int:
    source = _read_cell(options)
    async with open_runtime(
        options, approver=approver(), **finding_options(options, waits=True)
    ) as runtime:
        began = datetime.now(UTC)
        with anyio.CancelScope() as reader_left:
            live = _LiveView(terminal, reader_left, streams_output=not options.json)
            async with runtime.session(limits=Limits(yield_seconds=None), on_event=live) as session:
                result = await _run_to_end(session, source)
        if reader_left.cancel_called:
            raise BrokenPipeError
        ended = datetime.now(UTC)

    if options.json:
        terminal.result(result.to_json())
    elif trailer := "\n".join(result._report.trailer).strip("\n"):
        terminal.note(trailer, None if result.success else "red")
    if options.trace:
        terminal.note(timeline(result.calls, began, ended, terminal.width))
    return 0 if result.success else 1


async def _run_to_end(session: Session, source: str) -> CellResult:
    """Ask at each pause, and give one result for the whole cell."""
    results = [await session.exec(source)]
    unread, cell_id = UnreadCell(session.limits.max_output_tokens, None), results[0].cell_id
    has_ended = results[0].status != "paused"
    try:
        while results[-1].status == "paused":
            unread.hold(results[-1])
            results.append(await session.resume(cell_id, **await ask_about(session, cell_id)))
            has_ended = results[-1].status != "paused" and not results[-1].refusal
    finally:
        if not has_ended:  # Nobody will come back to it.
            with anyio.CancelScope(shield=True):
                await session.wait(cell_id, terminate=True)
    calls = {call.id: call for each in results for call in each.calls}
    output = "\n".join(each.output for each in results if each.output)
    return replace(unread.release_into(results[-1]), calls=list(calls.values()), output=output)


def _read_cell(options: argparse.Namespace) -> str:
    if options.source is not None:
        return str(options.source)
    if options.cell == "-":
        return read_stream(sys.stdin.buffer, "Standard input")
    if not os.path.lexists(options.cell) and re.search(r"[\s(;]", options.cell):
        raise UsageError(f"{options.cell!r:.60} is no file. If it is the cell, put -e before it.")
    return read_text(options.cell)


class _LiveView:
    def __init__(
        self, terminal: Terminal, stop: anyio.CancelScope, *, streams_output: bool
    ) -> None:
        self._terminal = terminal
        self._stop = stop
        self._streams_output = streams_output

    def __call__(self, event: Event) -> None:
        try:
            if event.call:
                self._show_call(event.call)
            elif event.kind == "notify":
                self._terminal.note(f"notify: {event.text}", "yellow")
            elif self._streams_output and event.text is not None:
                self._terminal.result(event.text)
            elif self._streams_output and event.media:
                self._terminal.note(f"[{event.media.type}: --json gives its data]", "dim")
        except BrokenPipeError:
            self._stop.cancel()

    def _show_call(self, call: ToolCall) -> None:
        if self._terminal.is_interactive:
            label = f"{call.id.rpartition('-')[2]:>3} {call.name}"
            self._terminal.note(*call_line(call, label, has_ended=call.status != "running"))
