"""Asks about a paused cell's plan, on the terminal."""

import os
import termios
from contextlib import suppress

import anyio

from codemode import Approver, Session
from codemode.mcp.gateway.questions import (
    TOO_LONG,
    Consent,
    Decisions,
    Part,
    Verdict,
    decisions_on,
    is_granted,
    line_of,
    parts_of_plan,
)

_TERMINAL = "/dev/tty"  # Not standard input, which may hold the cell or another program's output.
_NO_TERMINAL = "it needs approval, and there is no terminal to ask on"


def approver() -> Approver | None:
    """With a terminal there is none, so that a cell pauses and can be planned."""
    with suppress(OSError):
        os.close(os.open(_TERMINAL, os.O_RDWR))
        return None
    return lambda approval, ctx: _NO_TERMINAL


async def ask_about(session: Session, cell_id: str) -> Decisions:
    parts = await parts_of_plan(session, cell_id)
    verdicts: dict[str, Verdict] = {}
    for part in parts:
        if not is_granted(part, parts, verdicts):
            verdicts[part.key] = await _ask(part)
    return decisions_on(parts, verdicts)


async def _ask(part: Part) -> Verdict:
    lines = list(part.notes)
    if (count := len(part.approvals)) > 1:
        lines += [*part.listing(), 'Answer "skip 2 5" to run all but those.']
    if not (what := f"these {count} calls" if count > 1 else line_of(part.approvals[0])):
        return TOO_LONG
    lines += [f'Answer "grant" to also {part.offer}.'] if part.tools else []
    try:
        with open(_TERMINAL, "r+b", buffering=0) as terminal:  # noqa: PTH123
            termios.tcflush(terminal, termios.TCIFLUSH)  # Drop what was typed earlier.
            terminal.write("\n".join([*lines, f"Run {what}{part.place}? [y/N] "]).encode())
            await anyio.wait_readable(terminal)
            answer = terminal.read(4096).decode(errors="replace")
    except (OSError, termios.error):
        return _NO_TERMINAL
    match answer.lower().split(maxsplit=1):
        case ["y" | "yes"]:
            return Consent()
        case ["grant"]:
            return Consent(grant=True)
        case ["skip", numbers]:
            return Consent(skip=numbers)
    return "the user said no"
