"""Decides whether a call needs a person's consent, asks for it, and checks that it still holds."""

import inspect
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import anyio.to_thread

from codemode._core.calls.reads import Cause
from codemode._core.schema.places import Part, Path, Walker
from codemode._core.schema.validation import Validation, walk_schema
from codemode._core.tools import values
from codemode._core.tools.call import Approval
from codemode._core.tools.defaults import shaped_like
from codemode._core.tools.tool import (
    DECIMAL,
    Completed,
    InvalidArguments,
    Tool,
    ToolContext,
    ToolError,
    is_async,
)
from codemode._core.util.steps import in_steps, offload
from codemode._core.util.text import new_id

Approver: TypeAlias = Callable[[Approval, ToolContext], Awaitable[bool | str] | bool | str]
"""Gives `True` to approve. A string is the reason for a denial, which the model reads."""


InThread: TypeAlias = Callable[[Callable[[], Any]], Awaitable[Any]]

_MAX_NESTING = 4  # Of defaults within a default.
_in_any_thread = partial(anyio.to_thread.run_sync, abandon_on_cancel=True)


class Decision(NamedTuple):
    denial: str | None
    """The reason, or `None` if the call was approved."""
    meaning: str
    """What `meaning_of` said when the question was put."""
    is_edited: bool = False
    """Whether it was approved with other arguments than the cell gave."""


class Denied(ToolError):
    def __init__(self, tool_name: str, reason: str) -> None:
        super().__init__(
            f"{tool_name} was denied, and did not run" + (f": {reason}" if reason else ".")
        )
        self.reason = reason


async def complete(tool: Tool, arguments: Any, ctx: ToolContext, in_thread: InThread) -> Completed:
    """Copy the arguments with their defaults, or refuse those that the tool itself would."""
    arguments = await values.copied(arguments)
    check = partial(tool._check_arguments, arguments, ctx)
    if not tool._is_async:
        completed = await in_thread(check)
    else:
        completed = await offload(check, values.size_of(arguments))
    return completed or await with_schema_defaults(tool, arguments)


async def with_schema_defaults(tool: Tool, arguments: Any) -> Completed:
    """It adds the defaults to `arguments`."""
    return await walk_schema(tool, arguments, partial(_fill_in, arguments))


def _fill_in(arguments: Any, walker: Walker) -> Completed:
    found: dict[Path, dict[Any, Any]] = defaultdict(dict)
    holders = {}
    for path, value, parts in walker.places(arguments):
        holders[path] = value
        if any(key in found.get(path[:at], ()) for at, key in enumerate(path[:-_MAX_NESTING])):
            continue  # The default of a recursive type would never end.
        for name, default in walker.left_out(parts, value):
            found[path][name] = value[name] = values.to_plain(default)
    for path in reversed(holders):
        if path and (inner := found.get(path)):
            found[path[:-1]].setdefault(path[-1], shaped_like(holders[path], inner))
    return Completed(arguments, values.to_plain(shaped_like(arguments, found[()])))


async def approval_for(
    tool: Tool, arguments: Any, completed: Completed, call_id: str, ctx: ToolContext, seconds: float
) -> Approval | None:
    """The question to put, if this call needs one. Each party gets its own copy of the input."""
    needed = tool.approval(completed.arguments, ctx) if callable(tool.approval) else tool.approval
    if not (needed := await needed if inspect.isawaitable(needed) else needed):
        return None
    now = datetime.now(UTC)
    return Approval(
        id=new_id("approval"),
        tool=tool.name,
        input=await values.copied(arguments),
        defaults=await values.copied(completed.defaults),
        expires_at=now + timedelta(seconds=seconds),
        cell_id=ctx.cell_id,
        call_id=call_id,
        session_id=ctx.session_id,
        description=tool.description,
        reason=needed if isinstance(needed, Cause) else "",
        asked_at=now,
    )


async def ask(
    approver: Approver,
    approval: Approval,
    ctx: ToolContext,
    in_thread: InThread = _in_any_thread,
) -> None:
    """Raise `Denied` for anything but `True`. A sync approver may block, as on `input()`."""
    question = partial(approver, approval, ctx)
    answer = question() if is_async(approver) else await in_thread(question)
    if inspect.isawaitable(answer):
        answer = await answer
    if answer is not True:
        raise Denied(approval.tool, answer if isinstance(answer, str) else "")


async def checked_edit(tool: Tool, given: Any, ctx: ToolContext, max_bytes: int) -> bytes:
    """The wire form of a person's arguments, if the tool would take them from a cell."""
    arguments = await Validation().validated(tool, given)
    if len(wire := values.encode(arguments)[1]) > max_bytes:
        raise InvalidArguments(f"they are over max_value_bytes ({max_bytes:,})")
    await in_steps(partial(tool._check_arguments, arguments, ctx))
    return wire


async def meaning_of(tool: Tool, arguments: Any) -> str:
    """What the tool's schema adds to these arguments, as JSON that a journal keeps.

    That is which places it knows, in which formats, and the defaults of those that were left out.
    """
    return await walk_schema(tool, arguments, partial(_meaning, values.to_json_data(arguments)))


def _meaning(arguments: Any, walker: Walker) -> str:
    known: dict[str, set[str]] = defaultdict(set)
    defaults: dict[str, set[str]] = defaultdict(set)
    holders: dict[Path, tuple[str, list[Part]]] = {}
    for path, value, parts in walker.places(arguments, every_member=True):
        name, outer = holders.get(path[:-1], ("", []))
        if path and isinstance(key := path[-1], str):
            name += f".{key}" if any(key in part.get("properties", ()) for part in outer) else ".*"
        elif path:
            name += "[]"
        holders[path] = name, parts
        known[name] |= {part["format"] for part in parts if isinstance(part.get("format"), str)}
        for field, default in walker.left_out(parts, value):
            text = json.dumps(values.to_json_data(default), sort_keys=True)
            defaults[f"{name}.{field}"].add(text)
    return json.dumps({"known": known, "defaults": defaults}, default=sorted)


async def what_changed(tool: Tool, arguments: Any, meaning: str) -> str | None:
    """Why approved arguments cannot go to the tool as it is now, if they cannot."""
    try:
        await Validation().validated(tool, arguments)
    except InvalidArguments as error:
        return f"The schema of {tool.name!r} has changed, and refuses what was approved: {error}."
    if not meaning:
        return None
    before, now = json.loads(meaning), json.loads(await meaning_of(tool, arguments))
    changes = [
        f"the default of {path[1:]}"
        for path, default in before["defaults"].items()
        if now["defaults"].get(path) != default
    ] + [
        f"the meaning of {path.lstrip('.') or 'its argument'}"
        for path in [*before["known"], *now["known"]]
        if _formats(before, path) != _formats(now, path) and "*" not in path[-1:]
    ]
    return (
        f"In {tool.name!r}, {changes[0]} has changed since it was asked for." if changes else None
    )


def _formats(meaning: dict[str, Any], path: str) -> set[str] | None:
    """That a string holds a decimal is told to the model, and changes nothing in the call."""
    return {*meaning["known"][path]} - {DECIMAL} if path in meaning["known"] else None
