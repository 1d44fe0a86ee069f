"""Decides whether a call needs a person's consent, and asks for it."""

import hashlib
import inspect
import json
import os
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeAlias

import anyio.to_thread

from codemode.tools import values
from codemode.tools.call import Approval
from codemode.tools.tool import Tool, ToolContext, ToolError, is_async

Approver: TypeAlias = Callable[[Approval, ToolContext], Awaitable[bool | str] | bool | str]
"""Gives `True` to approve. A string is the reason for a denial, which the model reads."""


class Denied(ToolError):
    def __init__(self, tool_name: str, reason: str) -> None:
        super().__init__(
            f"{tool_name} was denied, and did not run" + (f": {reason}" if reason else ".")
        )


async def approval_for(
    tool: Tool, arguments: Any, ctx: ToolContext, seconds: float
) -> Approval | None:
    """The question to put, if this call needs one. Each party gets its own copy of the input."""
    needed = (
        tool.approval(values.to_plain(arguments), ctx) if callable(tool.approval) else tool.approval
    )
    if not (await needed if inspect.isawaitable(needed) else needed):
        return None
    return Approval(
        id=f"approval_{os.urandom(12).hex()}",
        tool=tool.name,
        input=values.to_plain(arguments),
        expires_at=datetime.now(UTC) + timedelta(seconds=seconds),
        cell_id=ctx.cell_id,
        call_id=ctx.call_id,
    )


async def ask(approver: Approver, approval: Approval, ctx: ToolContext) -> None:
    """Raise `Denied` for anything but `True`. A sync approver may block, as on `input()`."""
    if is_async(approver):
        answer = approver(approval, ctx)
    else:
        answer = await anyio.to_thread.run_sync(approver, approval, ctx, abandon_on_cancel=True)
    if inspect.isawaitable(answer):
        answer = await answer
    if answer is not True:
        raise Denied(approval.tool, answer if isinstance(answer, str) else "")


def schema_digest(tool: Tool) -> str:
    text = json.dumps(values.to_json_data(values.to_plain(tool.input_schema)), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
