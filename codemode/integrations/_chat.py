"""Runs the cells of one of a framework's conversations, each under the agent's run that has it."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from codemode import Approval, CellError, CellResult, Limits, Plan, Runtime, Session, TextBlock
from codemode._core.formats.neutral import Answer, ModelCall
from codemode._core.formats.turn import CallRouter
from codemode._core.hosting import Conversation
from codemode._core.interface import Host, refusal
from codemode.integrations._nesting import STOPPED, Run

_TO_ITS_END = Limits(yield_seconds=None)
_LOAD = re.compile(r"""(?<![\w.$])load(?:\s*\(\s*(?:(["'`])([^"'`\\$]+)\1\s*\))?|(?=\)))""")
_OUT_OF_REACH = (
    "Nothing was run: earlier turns may have stored values that load() cannot reach, as the host "
    'has not set CodeMode(conversation=...). Write load("key") only for a key that an earlier '
    "cell of this turn has stored. Otherwise do without it, or tell the user."
)
_MAX_STRAYS = 1000
_CROWDED_OUT = "The host stopped this cell, since it has too many conversations."


class Chat(Conversation[Run]):
    """`tripwires` are the errors that end all its cells. `options` are those of its sessions.

    All chats share `strays`: the sessions that have values, and an id that a history can lose,
    each with its run's `history_name`.
    """

    def __init__(
        self,
        runtime: Runtime,
        id: str,
        tripwires: tuple[type[Exception], ...],
        strays: dict[str, str | None],
        **options: Any,
    ) -> None:
        super().__init__(runtime, id, id)
        self._tripwires, self._strays, self._options = tripwires, strays, options

    async def answer(self, call: ModelCall, run: Run, begun_cell: str | None) -> Answer:
        """Run the model's call, or carry `begun_cell` on in its place."""
        await self._raise_if_stopped(run)  # By a cell that has yielded.
        session = await self._start(run, may_yield=run.may_yield)
        is_new_cell = call.name == run.catalog.layout.exec_name and not begun_cell
        if is_new_cell and await self._may_load_in_vain(call, run):
            return Answer(call, [TextBlock(_OUT_OF_REACH)], is_error=True)
        if run.hides_past and len(self._strays) < _MAX_STRAYS:
            self._strays[self.session_id] = run.history_name  # The cell may store, and then raise.
        router = CallRouter(session, run.catalog)
        result = await run.drive(_carry_on(session, begun_cell) if begun_cell else router.run(call))
        if isinstance(result, CellResult):
            if result.refusal == "interrupted":  # The model waits for a cell whose host died.
                result = await run.drive(_carry_on(session, result.cell_id))
            self.track(result, run)
        elif result.approval and result.approval.cell_id:
            self.unfinished[result.approval.cell_id] = run
        await self._raise_if_stopped(run)
        if run.hides_past and len(self._strays) < _MAX_STRAYS and await self.is_empty():
            self._strays.pop(self.session_id, None)
        return router.answer(call, result)

    async def resume(
        self,
        cell_id: str,
        decisions: Mapping[str, Any],
        fault_in_edit: Callable[[Approval], str | None],
        given: Run | None,
    ) -> CellResult:
        run = given or self.unfinished.get(cell_id)
        if run is None or (run.needs_agent and not given):
            return await self._result_again(cell_id, decisions)
        session = await self._start(run, may_yield=False)  # The caller has no `wait`.
        for approval in await _questions(session, cell_id, decisions["edit"] or ()):
            if fault := fault_in_edit(approval):
                return refusal(cell_id, CellError("script", f"{fault} Nothing was run."))
        run.needing_approval.update(approval.call_id for approval in await session.pending())
        run.is_stopped = False
        result = await run.drive(session.resume(cell_id, **decisions))
        self.track(result, run)
        if run.error:
            await self._raise_if_stopped(run)
        return result

    async def plan(self, cell_id: str, given: Run | None) -> Plan:
        if (run := given or self.unfinished.get(cell_id)) is None:
            raise TypeError("Write plan(..., agent=agent, context=...) for this cell.")
        session = await self._start(run, may_yield=False)
        asks = {a.tool: True for a in await session.pending() if a.cell_id == cell_id}
        plan = await replace(run, asks=asks).drive(session.plan(cell_id))
        if plan.is_complete and (others := [name for name in asks if not asks[name]]):
            reason = f"The framework tells whether {others[0]} asks only when it is called."
            return replace(plan, reason=reason)
        return plan

    async def release(self) -> None:
        """Leave what it has stored, in memory too, since its next turn may come at any time."""
        self.outlasts_release = not await self.is_empty() or await self.state.has_reads()
        for cell in self._stop_cells(_CROWDED_OUT):
            await cell.ended()
        self.unfinished.clear()  # The runtime keeps their results for a later `wait`.
        await super().release()

    async def _start(self, run: Run, *, may_yield: bool) -> Session:
        limits = None if may_yield else _TO_ITS_END
        session = self.session(run.catalog, deps=run.context, limits=limits, **self._options)
        # Started here, so that a closed runtime raises to the developer and not to the model.
        return await session.__aenter__()

    async def _may_load_in_vain(self, call: ModelCall, run: Run) -> bool:
        """Whether `load` could give undefined for a key that an unknown earlier turn has stored."""
        source = call.input.get("code") if isinstance(call.input, Mapping) else call.input
        keys = {key for _, key in _LOAD.findall(str(source))}  # It is empty where it is computed.
        if not (keys and run.hides_past and run.hides_past()):
            return False
        storage, ours = Host(self._runtime).storage, run.history_name
        missing = [key for key in keys if not (key and await storage.load(self.session_id, key))]
        if storage.is_durable or len(self._strays) >= _MAX_STRAYS:  # Not all of them are known.
            return bool(missing)
        others = {id for id, name in self._strays.items() if not (name and ours) or name == ours}
        others.discard(self.session_id)
        return any([not key or await storage.load(id, key) for key in missing for id in others])

    async def _result_again(self, cell_id: str, decisions: Mapping[str, Any]) -> CellResult:
        """Resume a cell that has no run here. That is safe only if it has ended."""
        session = self._runtime.session(self.session_id)
        if cell_id in [*await session.interrupted(), *await self.state.unfinished_cells()]:
            raise TypeError(
                f"Cell {cell_id} cannot go on under the run that began it. "
                "Write resume(..., agent=agent, context=...). Nothing was run."
            )
        return await session.resume(cell_id, **decisions)

    async def _raise_if_stopped(self, run: Run) -> None:
        """Raise a tool's error in the agent's run, and stop the cells that would outlive it."""
        runs = [run, *self.unfinished.values()]
        if (error := next((each.error for each in runs if each.error is not None), None)) is None:
            return
        for each in runs:  # Their calls in flight may be writes, and so are left to finish.
            each.error, each.is_stopped = None, True
        if isinstance(error, self._tripwires):
            running = {cell.id for cell in self._stop_cells(STOPPED)}
            for cell_id in await self.state.unfinished_cells() - running:
                await self._runtime.session(self.session_id).wait(cell_id, terminate=True)
        raise error

    def _stop_cells(self, message: str) -> list[Any]:
        """Fail the running cells, and give them. Each ends when its writes in flight have."""
        for run in self.unfinished.values():
            run.is_stopped = True
        cells = [cell for cell in self.state.cells.values() if not cell.has_ended]
        for cell in cells:
            cell.fail(CellError("script", message))
        return cells


async def _questions(session: Session, cell_id: str, ids: Collection[str]) -> list[Approval]:
    """The cell's approvals with these ids, be they pending or only foreseen."""
    found = ids and await (await Host.conversation_of(session)).stored_cells()._find(cell_id)
    return [
        found.past.approval(found.past.asked[id]) for id in ids if found and id in found.past.asked
    ]


async def _carry_on(session: Session, cell_id: str) -> CellResult:
    result = await session.resume(cell_id)
    if not (result.refusal and result.error):
        return result
    # A refusal says that nothing was run, which is untrue of the call as a whole.
    cause = "is lost" if result.refusal == "unknown_cell" else f"cannot go on ({result.refusal})"
    message = (
        f"This cell was begun before the run was interrupted, and {cause}. It was not run again. "
        "Its calls may have taken effect: check, and send a cell that does only what is left."
    )
    return refusal(cell_id, CellError("crash", message), result.refusal)
