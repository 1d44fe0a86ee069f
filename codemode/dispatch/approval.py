"""Decides whether a call needs a person's consent, asks for it, and checks that it still holds."""

import inspect
import itertools
import json
import os
from collections import defaultdict
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import anyio.to_thread

from codemode._util.steps import in_steps
from codemode.dispatch.validation import Validation
from codemode.tools import values
from codemode.tools.call import Approval
from codemode.tools.schemas import applying
from codemode.tools.tool import InvalidArguments, Tool, ToolContext, ToolError, is_async

Approver: TypeAlias = Callable[[Approval, ToolContext], Awaitable[bool | str] | bool | str]
"""Gives `True` to approve. A string is the reason for a denial, which the model reads."""


_MAX_PLACES = 2000  # Of the arguments, whose meaning is compared.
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


async def approval_for(
    tool: Tool, arguments: Any, ctx: ToolContext, seconds: float
) -> Approval | None:
    """The question to put, if this call needs one. Each party gets its own copy of the input."""
    rule = tool.approval
    needed = rule(await _for_rule(tool, arguments), ctx) if callable(rule) else rule
    if not (await needed if inspect.isawaitable(needed) else needed):
        return None
    return Approval(
        id=f"approval_{os.urandom(12).hex()}",
        tool=tool.name,
        input=await values.copied(arguments),
        expires_at=datetime.now(UTC) + timedelta(seconds=seconds),
        cell_id=ctx.cell_id,
        call_id=ctx.call_id,
        session_id=ctx.session_id,
    )


async def _for_rule(tool: Tool, arguments: Any) -> Any:
    prepare = partial(tool._for_rule, await values.copied(arguments))
    return prepare() if values.is_small(arguments) else await in_steps(prepare)


async def ask(
    approver: Approver,
    approval: Approval,
    ctx: ToolContext,
    in_thread: Callable[[Callable[[], Any]], Awaitable[Any]] = _in_any_thread,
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


def meaning_of(tool: Tool, arguments: Any) -> str:
    """What the tool's schema adds to these arguments, as JSON that a journal keeps.

    That is which places it knows, in which formats, and the defaults of those that were left out.
    """
    root = values.to_json_data(values.to_plain(tool.input_schema))
    known: dict[str, set[str]] = defaultdict(set)
    defaults: dict[str, set[str]] = defaultdict(set)
    places: list[tuple[str, Any, list[Any]]] = [("", arguments, [root])]
    for path, value, schemas in places:  # It grows as we go.
        schemas = applying(schemas, root)
        known[path].update(s["format"] for s in schemas if isinstance(s.get("format"), str))
        room = max(0, _MAX_PLACES - len(places))
        if isinstance(value, list):
            items = [schema.get("items") for schema in schemas]
            places += [(f"{path}[]", item, items) for item in value[:room]]
        elif isinstance(value, dict):
            fields: dict[str, list[Any]] = defaultdict(list)
            for properties in (schema.get("properties") for schema in schemas):
                for name, field in properties.items() if isinstance(properties, dict) else ():
                    fields[name].append(field)
            others = [schema.get("additionalProperties") for schema in schemas]
            for name, item in itertools.islice(value.items(), room):
                step = name if name in fields else "*"
                places.append((f"{path}.{step}", item, fields.get(name, others)))
            for name in fields.keys() - value.keys():
                for field in applying(fields[name], root):
                    if "default" in field:
                        defaults[f"{path}.{name}"].add(json.dumps(field["default"], sort_keys=True))
    return json.dumps({"known": known, "defaults": defaults}, default=sorted)


async def what_changed(tool: Tool, arguments: Any, meaning: str) -> str | None:
    """Why approved arguments cannot go to the tool as it is now, if they cannot."""
    try:
        await Validation().validated(tool, arguments)
    except InvalidArguments as error:
        return f"The schema of {tool.name!r} has changed, and refuses what was approved: {error}."
    if not meaning.startswith("{"):  # Release 0.1.0 kept a digest, which cannot say what changed.
        return None
    before, now = json.loads(meaning), json.loads(meaning_of(tool, arguments))
    changes = [
        f"the default of {path[1:]}"
        for path, default in before["defaults"].items()
        if now["defaults"].get(path) != default
    ] + [
        f"the meaning of {path.lstrip('.') or 'its argument'}"
        for path in [*before["known"], *now["known"]]
        if before["known"].get(path) != now["known"].get(path) and "*" not in path[-1:]
    ]
    return (
        f"In {tool.name!r}, {changes[0]} has changed since it was asked for." if changes else None
    )
