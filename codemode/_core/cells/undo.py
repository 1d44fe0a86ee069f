"""Takes an ended cell's calls back, newest first.

Reversals have a log of their own, whose claim keeps two requests apart. It is a stored format:
each entry is `[VERSION, id, status, output]`, once before the handler starts and once after.
"""

from collections import Counter
from collections.abc import Awaitable, Collection
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import anyio

from codemode._core.calls.dispatch import Dispatch
from codemode._core.calls.outcome import STATUS_MESSAGES, Outcome, Returned
from codemode._core.calls.runner import Runner
from codemode._core.cells.conversation import Conversation
from codemode._core.journal.entries import Ran
from codemode._core.journal.state import JournalState, call_in
from codemode._core.log import Log, LogInUse
from codemode._core.report import render
from codemode._core.results import CellError, CellResult, CellStatus, Report
from codemode._core.storage.base import check_version
from codemode._core.storage.notes import Notes
from codemode._core.tools import values
from codemode._core.tools.call import ToolCall, decision_for
from codemode._core.tools.tool import Tool, ToolContext, ToolError, is_async
from codemode._core.util.text import new_id

VERSION = 1
_POLL_SECONDS = 0.05
_STOPPED = "The undo stopped at {id} ({name}): {output}. To run it again, name it in `retry`."
_UNDER_WAY = "The host has begun to take back the calls of cell {}. Check before you build on them."
_NO_UNDO, _UNKNOWN = "it has no undo", "its outcome is unknown"


class _Effect(NamedTuple):
    id: str
    """Of its reversal."""
    call: ToolCall
    ran: Ran
    result: bytes


class _Reversal(Dispatch):
    """It passes by the middleware and by approval, which would take it for the call itself."""

    def __init__(
        self, conversation: Conversation, cell_id: str, effect: _Effect, tool: Tool
    ) -> None:
        call = ToolCall(id=effect.id, name=tool.name, input=values.decode(effect.ran.input))
        dispatcher = replace(conversation.dispatcher, middleware=(), observed=None)
        super().__init__(dispatcher, call, conversation.context(cell_id, effect.id))
        self._effect, self._caller = effect, "model" if tool.callers == "model" else "cell"
        self._function: Any = tool.undo
        self._undoing = Tool(
            tool.name,
            "",
            True,
            self._undo_in_loop if tool.undo and is_async(tool.undo) else self._undo,
            timeout=tool.timeout,
            concurrency=tool.concurrency,
            cancellable=tool.cancellable,
        )

    def _output(self) -> Awaitable[Any]:
        return self._handle(self._undoing, values.decode(self._effect.ran.input), self._ctx)

    def _undo(self, arguments: Any, ctx: ToolContext) -> Any:
        return self._function(arguments, values.decode(self._effect.result), ctx)

    async def _undo_in_loop(self, arguments: Any, ctx: ToolContext) -> Any:
        return await self._undo(arguments, ctx)

    def _outcome_of(self, error: BaseException) -> Outcome:
        """One that has returned has succeeded, even if its result cannot be kept."""
        has_succeeded = self.has_returned and isinstance(error, ToolError)
        return Returned(None, b"null") if has_succeeded else super()._outcome_of(error)


def notices(conversation: Conversation) -> Notes:
    """What the session's next cell is to be told, by the cell that was taken back."""
    return Notes(conversation.storage, conversation.id, "undone cells")


async def undo(
    conversation: Conversation, cell_id: str, log: Log, by: str | None, retry: Collection[str]
) -> CellResult:
    """Raises `Refused` if nothing can be tried."""
    past = await _journal(conversation, cell_id)
    effects = _effects(past)
    if strange := set(retry) - {id for effect in effects for id in (effect.id, effect.call.id)}:
        raise render.refused(
            "bad_request", f"Cell {cell_id} has no reversal {min(strange)!r:.100}."
        )
    known = len(await log.read())
    async with AsyncExitStack() as stack:
        await _claim(stack, log, conversation.limits.wall_seconds)
        _check_idle(conversation, cell_id)
        entries = await log.read()
        check_version(
            f"The undo of cell {cell_id}", max((e[0] for e in entries), default=0), VERSION
        )
        done = {id: (status, output) for _, id, status, output in entries}
        # Two requests that came together are one person's word, and give one retry.
        retry = () if len(entries) > known else retry
        tools = {
            e.ran.tool: _undoing(conversation, e)
            for e in effects
            if done.get(e.id, [""])[0] != "ok"
        }
        reversals: list[ToolCall] = []
        for effect in effects:
            status, output = done.get(effect.id, ("not_started", ""))
            is_named = effect.id in retry or effect.call.id in retry
            if status == "not_started" or (is_named and status != "ok"):
                await _tell(conversation, cell_id, _UNDER_WAY.format(cell_id))  # In case we die.
                reversal = _Reversal(conversation, cell_id, effect, tools[effect.ran.tool])
                call = await _reverse(conversation, cell_id, log, reversal, by)
            else:
                given, output = values.decode(effect.ran.input), values.decode(output.encode())
                call = ToolCall(
                    id=effect.id, name=effect.ran.tool, input=given, output=output, status=status
                )
            reversals.append(call)
            if not call.success:
                break
        result = _result(conversation, past, effects, reversals)
        if await log.read(start=len(entries)):
            await _tell(conversation, cell_id, "\n".join(result._report.trailer))
    return result


async def _journal(conversation: Conversation, cell_id: str) -> JournalState:
    if (cell := conversation.state.cells.get(cell_id)) and not cell.has_ended:
        raise render.refused(
            "not_ended", f"Cell {cell_id} is running. Wait for it, or terminate it."
        )
    past = await conversation.stored_cells().ended(cell_id)
    if past is None and (held := conversation.ended.cells.get(cell_id)) and held.is_whole:
        past = JournalState(cell_id, held.journal, conversation.id)
    if past is None:
        message = f"The whole journal of cell {cell_id!r:.100} is not kept in this session."
        raise render.refused("unknown_cell", message)
    return past


def _undoing(conversation: Conversation, effect: _Effect) -> Tool:
    if (tool := conversation.dispatcher.catalog.find(effect.ran.tool)) and tool.undo:
        return tool
    message = (
        f"The tool {effect.ran.tool!r} or its undo is gone, or this session does not allow it."
    )
    raise render.refused("tool_changed", message)


def _check_idle(conversation: Conversation, cell_id: str) -> None:
    place = conversation.id, cell_id
    if any((t.session_id, t.cell_id) == place for t in conversation.dispatcher.threads.running):
        message = f"A handler of cell {cell_id} is still running in its thread. Try again later."
        raise render.refused("not_ended", message)


async def _claim(stack: AsyncExitStack, log: Log, seconds: float) -> None:
    deadline = anyio.current_time() + seconds
    while True:
        try:
            await stack.enter_async_context(log)
        except LogInUse:
            if anyio.current_time() > deadline:
                raise render.refused("running_elsewhere", "Another undo of it goes on.") from None
            await anyio.sleep(_POLL_SECONDS)
        else:
            return


def _effects(past: JournalState) -> list[_Effect]:
    """Newest first. Middleware may have had one call run more than one handler."""
    effects, counts = [], Counter[int]()
    for ran, result, _ in past.effects:
        counts[ran.call] += 1
        id = f"{past.call_key(ran.call)}/undo-{counts[ran.call]}"
        effects.append(_Effect(id, call_in(past, ran.call), ran, result))
    return effects[::-1]


async def _reverse(
    conversation: Conversation, cell_id: str, log: Log, reversal: _Reversal, by: str | None
) -> ToolCall:
    call = reversal.call
    runner = Runner[Dispatch](1, conversation.events(cell_id, call.id))
    record = conversation.run_without_journal(new_id("undo"), call.id, None, is_direct=True)
    runner.submit(reversal)
    try:
        await log.append(
            [VERSION, call.id, "unknown", values.wire_text(STATUS_MESSAGES["unknown"])]
        )
        runner.open()
        await runner.join()
    finally:
        await runner.aclose()
        if record:
            result = render.bare("completed" if call.success else "failed", cell_id)
            record.end(result.status, result, [call], [decision_for(call, "undo", by)])
        await log.append([VERSION, call.id, call.status, values.wire_text(call.output)])
    return call


def _result(
    conversation: Conversation,
    past: JournalState,
    effects: list[_Effect],
    reversals: list[ToolCall],
) -> CellResult:
    by_id = {call.id: call for call in reversals}
    undone, standing = [], []
    failure = next((call for call in reversals if not call.success), None)
    for effect in reversed(effects):
        if (reversal := by_id.get(effect.id)) and reversal.success:
            undone.append(effect.call)
        elif reversal:
            standing.append((effect.call, f"its undo ended as {reversal.status}"))
        else:
            standing.append((effect.call, "the undo stopped before it"))
    known = {effect.ran.call for effect in effects}
    for number in sorted(set(range(1, len(past.issued) + 1)) - known):
        call = call_in(past, number)
        tool = conversation.dispatcher.catalog.find(call.name)
        is_saved_cell = number in past.ended and past.ended[number].status == "running"
        if not (is_saved_cell or (tool and tool.read_only)) and (
            why := _why_it_stands(past, number, call)
        ):
            standing.append((call, why))
    lines = render.list_calls(
        f"The host has taken back these calls of cell {past.cell_id}:", undone
    )
    for why in dict.fromkeys(why for _, why in standing):
        calls = [call for call, its in standing if its == why]
        lines += render.list_calls(f"Each of these still stands, or may, since {why}:", calls)
    error = failure and CellError(
        "script", _STOPPED.format(id=failure.id, name=failure.name, output=failure.output)
    )
    value = {
        "undone": [call.id for call in undone],
        "standing": [
            {"call_id": c.id, "tool": c.name, "input": c.input, "reason": why}
            for c, why in standing
        ],
    }
    report = Report(trailer=lines + (render.explain_error(error, "") if error else []))
    status: CellStatus = "failed" if error else "completed"
    return render.result(status, past.cell_id, report, value=value, error=error, calls=reversals)


def _why_it_stands(past: JournalState, number: int, call: ToolCall) -> str | None:
    if call.success or number in past.returned:
        return "its result was not kept" if number in past.running else _NO_UNDO
    timed_out = call.status == "failed" and "may have taken effect" in call.output
    return _UNKNOWN if timed_out or call.status in ("unknown", "cancelled", "aborted") else None


async def _tell(conversation: Conversation, cell_id: str, text: str) -> None:
    await notices(conversation).update(lambda told: told | {cell_id: text})
