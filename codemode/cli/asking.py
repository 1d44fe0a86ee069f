"""Asks for approval on the terminal."""

import json
import termios

import anyio

from codemode import Approval, ToolContext
from codemode._util.text import inert

_NO_TERMINAL = "it needs approval, and there is no terminal to ask on"


class TerminalApprover:
    def __init__(self) -> None:
        self._one_at_a_time = anyio.Lock()

    async def __call__(self, approval: Approval, ctx: ToolContext) -> bool | str:
        arguments = json.dumps(approval.to_dict()["input"], ensure_ascii=False)
        question = inert(f"Run {json.dumps(approval.tool)[1:-1]}({arguments})? [y/N] ")
        async with self._one_at_a_time:
            try:
                # Not standard input, which may hold the cell or another program's output.
                with open("/dev/tty", "r+b", buffering=0) as terminal:  # noqa: PTH123
                    termios.tcflush(terminal, termios.TCIFLUSH)  # Typed before it was asked.
                    terminal.write(question.encode())
                    await anyio.wait_readable(terminal)
                    answer = terminal.read(1024)
            except (OSError, termios.error):
                return _NO_TERMINAL
        return answer.strip().lower() in (b"y", b"yes") or "the user said no"
