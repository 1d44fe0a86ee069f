"""Answers the calls of the last response: each once, whatever interrupts it."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime

import anyio

from codemode import Approval, CellResult, Event, Session, TextBlock, ToolCall
from codemode._core.interface import CALLS_MADE, Decisions, ResumeOptions, list_calls
from codemode._core.tools import values
from codemode.agent.events import AgentEvent, Emit
from codemode.agent.history import Checkpoints, OpenCall
from codemode.agent.model import FORMAT, Item, input_of, parts_of, text_of
from codemode.agent.records import Answered, NestedCall, Started, seconds_since
from codemode.agent.toolbox import Toolbox

_INTERRUPTED = "This call was interrupted, so it may have taken effect. Check before any retry."
_NOT_RUN = "This call was not run, since the turn was stopped before it."
_NOT_APPROVED = "the user sent a new message in place of an approval"


class Calls:
    def __init__(
        self, session: Session, checkpoints: Checkpoints, toolbox: Toolbox, emit: Emit
    ) -> None:
        self._session, self._checkpoints, self._emit = session, checkpoints, emit
        self._history = checkpoints.history
        self._toolbox = toolbox
        self._nested: defaultdict[str, list[ToolCall]] = defaultdict(list)  # By `exec`.
        self._saving_cell = anyio.Lock()

    async def pending(self) -> list[Approval]:
        awaited = {id for call in self._history.open_calls for id in call.approval_ids}
        approvals = await self._session.pending() if awaited else []
        return [approval for approval in approvals if approval.id in awaited]

    async def refuse_contrary(self, decisions: Decisions) -> None:
        """Raise for a decision that is for no cell, or differs from one already acted on."""
        cells, open_calls = self._history.approval_cells, self._history.open_calls
        ids = {*decisions.approve, *decisions.deny} - {
            id for call in open_calls for id in call.approval_ids
        }
        by_cell = {id: cells[id] for id in ids if id in cells}
        if not any([await self._cell_of(call) for call in open_calls]):
            # No cell can judge the ids that a plan foresaw, so they must repeat what was decided.
            if (ids or decisions.settle or decisions.retry) and not by_cell:
                name = min([*ids, *decisions.settle, *decisions.retry])
                raise ValueError(
                    f"This session has no approval {name!r} and no cell to resume. Nothing was run."
                )
            by_cell = {id: cells.get(id, next(iter(by_cell.values()))) for id in ids}
        for id, cell_id in by_cell.items():
            result = await self._session.resume(cell_id or "", **_verdicts(decisions, [id]))
            if result.refusal and result.error:
                raise ValueError(result.error.message)

    async def answer(self, decisions: Decisions) -> None:
        """Run the calls in order until one pauses, or together if all tools are "parallel"."""
        for call in self._history.open_calls:
            if call.has_started:
                await self._continue(call, decisions)
        calls = self._history.open_calls
        if any(call.approval_ids for call in calls):
            return
        tools = (self._toolbox.tool(call.name) for call in calls)
        if len(calls) > 1 and all(tool and tool.concurrency == "parallel" for tool in tools):
            await self._run_together(calls)
            return
        for call in calls:
            await self._run(call)
            if call.approval_ids:
                return

    async def close_step(self) -> None:
        """Before a new message: finish what has started, and deny what awaits approval."""
        for call in self._history.open_calls:
            if call.cell_id:
                denials = {approval.id: _NOT_APPROVED for approval in await self.pending()}
                await self._continue(call, Decisions(deny=denials))
            if call.cell_id and call.approval_ids:
                await self._record(call, await self._session.wait(call.cell_id, terminate=True))
        await self.abandon()

    async def abandon(self) -> None:
        """Answer the open calls without running any, unless the step is paused."""
        if await self.pending():
            return
        for call in self._history.open_calls:
            if cell_id := await self._cell_of(call):  # End it, so that nobody can resume it.
                await self._session.wait(cell_id, terminate=True)
            made = list_calls(CALLS_MADE, self._nested[call.id])
            text = "\n".join([_INTERRUPTED, *made]) if call.has_started else _NOT_RUN
            await self._save(call, _failure(call, text), datetime.now(UTC))

    async def on_event(self, event: Event) -> None:
        """The session's listener. A cell's call waits for it, so the cell is saved in time."""
        if event.cell_id is None or (event.call and event.call.id == event.call_id):
            return  # `_run` and `_record` emit the events of a direct call.
        if event.kind == "call_started":
            async with self._saving_cell:
                for call in self._history.open_calls:
                    if call.id == event.call_id and call.cell_id is None:
                        await self._checkpoints.save(
                            Started(call_id=call.id, cell_id=event.cell_id)
                        )
        elif event.call:
            self._nested[event.call_id].append(event.call)
        if event.kind in ("call_started", "call_ended", "notify"):
            await self._emit(
                AgentEvent(
                    kind=event.kind, call=event.call, text=event.text, parent_id=event.call_id
                )
            )

    async def _cell_of(self, call: OpenCall) -> str | None:
        """A direct call gets a cell id when it pauses. A crash may have kept us from saving it."""
        if call.cell_id or not call.has_started:
            return call.cell_id
        approvals = await self._session.pending()
        return next((each.cell_id for each in approvals if each.call_id == call.id), None)

    async def _run_together(self, calls: list[OpenCall]) -> None:
        try:
            async with anyio.create_task_group() as group:
                for call in calls:
                    group.start_soon(self._run, call)
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            raise error from error.__cause__

    async def _run(self, call: OpenCall) -> None:
        began = datetime.now(UTC)
        await self._emit(AgentEvent(kind="call_started", call=_as_record(call)))
        if refusal := self._toolbox.refusal(call.name, self._history.items):
            await self._record(call, _failure(call, refusal))
            return
        await self._checkpoints.save(Started(call_id=call.id))
        # A vendor gives a tool that it loaded a namespace, which is not ours to check.
        reply = await self._session.respond(FORMAT, [call.item | {"namespace": None}])
        result = reply.results[0] if reply.results else _failure(call, "That tool is gone.")
        if isinstance(result, CellResult) and result.refusal == "interrupted":
            result = await self._resume(call, result.cell_id, {})
        await self._record(call, result, began)

    async def _continue(self, call: OpenCall, decisions: Decisions) -> None:
        """Go on with a call that paused, or whose host died."""
        if (cell_id := await self._cell_of(call)) is None:
            tool = self._toolbox.tool(call.name)
            if tool and tool.idempotent:
                await self._run(call)
            else:
                await self._record(call, _failure(call, _INTERRUPTED))
            return
        began = datetime.now(UTC)
        # The ids that no call has paused at are from a plan of this cell.
        foreseen = {*decisions.approve, *decisions.deny} - self._history.approval_cells.keys()
        own = _verdicts(decisions, [*call.approval_ids, *foreseen])
        own |= {"grant": decisions.grant, "settle": decisions.settle, "retry": decisions.retry}
        result = await self._resume(call, cell_id, own)
        if isinstance(result, CellResult):
            if result.approvals and [each.id for each in result.approvals] == call.approval_ids:
                return
            if not own["edit"]:  # Only the cell's result tells the model of an edit.
                result = next((direct for direct in result.calls if direct.id == call.id), result)
        await self._record(call, result, began)

    async def _resume(
        self, call: OpenCall, cell_id: str, decisions: ResumeOptions
    ) -> CellResult | ToolCall:
        result = await self._session.resume(cell_id, **decisions)
        if not (result.refusal and result.error):
            return result
        with anyio.CancelScope(shield=True):
            if result.refusal == "unknown_approval":
                raise ValueError(f"{result.error.message} Nothing was run.")
            cell = await self._session.wait(cell_id)
            # A refusal says that nothing was run, which is untrue of the call as a whole.
            if (decisions.get("approve") or decisions.get("grant")) and cell.status == "paused":
                raise ValueError(f"{result.error.message} Deny it, or send a new message.")
            if result.refusal == "bad_request":  # Somebody else has decided otherwise.
                raise ValueError(f"{result.error.message} Call resume() to go on.")
            result = await self._session.wait(cell_id, terminate=True)
        return result if result.success else _failure(call, _INTERRUPTED)

    async def _record(
        self, call: OpenCall, result: CellResult | ToolCall, began: datetime | None = None
    ) -> None:
        began = began or datetime.now(UTC)
        output = await self._save(call, result, began)
        if isinstance(result, CellResult):
            ended = replace(_as_record(call), started_at=began, duration=seconds_since(began))
            ended.status = "paused" if result.approvals else "ok" if result.success else "failed"
            result = replace(ended, output=text_of(output))
        await self._emit(AgentEvent(kind="call_ended", call=result))

    async def _save(self, call: OpenCall, result: CellResult | ToolCall, began: datetime) -> Item:
        # The call has run, so its result is saved even if the turn is being cancelled.
        with anyio.CancelScope(shield=True):
            output, loads = await self._write_answer(call, result)
            final = self._final_answer(result)
            await self._checkpoints.save(_answered(call, result, [output, *loads], began, final))
        self._nested.pop(call.id, None)
        return output

    def _final_answer(self, result: CellResult | ToolCall) -> str | None:
        if isinstance(result, CellResult):
            return values.wire_of(result.value).decode() if result.is_final else None
        is_final = result.success and (tool := self._toolbox.tool(result.name)) and tool.final
        return values.wire_of(result.output).decode() if is_final else None

    async def _write_answer(
        self, call: OpenCall, result: CellResult | ToolCall
    ) -> tuple[Item, list[Item]]:
        loads = []
        if isinstance(result, ToolCall) and (names := self._toolbox.found_by(result)) is not None:
            # The definitions reach the model as tools, so the answer need not repeat them.
            result = replace(result, output={"loaded_tools": names})
            loads = self._toolbox.load(names, by="search", call_id=call.id)
        reply = await self._session.respond(FORMAT, [call.item], results={call.id: result})
        (output,) = reply.items
        if call.shown_before_pause and not reply.approvals:
            parts = (parts_of(item) for item in [*call.shown_before_pause, output])
            output["output"] = [part for some in parts for part in some]
        return (output if result.success else output | {"is_error": True}), loads


def _verdicts(decisions: Decisions, ids: Collection[str]) -> ResumeOptions:
    """Give what was decided about these approvals alone."""
    return {
        "approve": [id for id in ids if id in decisions.approve],
        "deny": {id: decisions.deny[id] for id in ids if id in decisions.deny},
        "edit": {id: decisions.edit[id] for id in ids if id in decisions.edit},
        "by": decisions.by,
    }


def _as_record(call: OpenCall) -> ToolCall:
    return ToolCall(id=call.id, name=call.name, input=input_of(call.item))


def _failure(call: OpenCall, text: str) -> ToolCall:
    return replace(_as_record(call), output=text, status="failed")


def _answered(
    call: OpenCall,
    result: CellResult | ToolCall,
    items: list[Item],
    began: datetime,
    final: str | None,
) -> Answered:
    if isinstance(result, ToolCall):
        approvals, nested, has_output = [result.approval] if result.approval else [], [], False
        cell_id = approvals[0].cell_id if approvals else None
    else:
        approvals, nested, cell_id = result.approvals, result.calls, result.cell_id or None
        has_media = not all(isinstance(block, TextBlock) for block in result.content)
        has_output = bool(result.output or result.notifications or has_media)
    return Answered(
        at=began,
        seconds=seconds_since(began),
        call_id=call.id,
        status=result.status,
        cell_id=cell_id,
        calls=[
            NestedCall(
                at=each.started_at, name=each.name, status=each.status, seconds=each.duration
            )
            for each in nested
        ],
        items=items if has_output or not approvals else [],
        approval_ids=[approval.id for approval in approvals],
        final=final,
    )
