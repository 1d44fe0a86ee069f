"""What the frameworks' `CodeMode` classes share: conversations, approvals and resuming."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeAlias, TypedDict, TypeVar, Unpack

from codemode import (
    Approval,
    Approver,
    CellError,
    CellResult,
    Limits,
    Middleware,
    Page,
    Plan,
    Provider,
    Runtime,
    Session,
    TextBlock,
    Tool,
    ToolCall,
)
from codemode._core.catalog.catalog import Catalog
from codemode._core.catalog.ranking import Ranker
from codemode._core.formats.media import COMMON_MEDIA
from codemode._core.formats.neutral import Answer, ModelCall, Spec
from codemode._core.formats.offer import offer
from codemode._core.formats.turn import CallRouter
from codemode._core.hosting import Conversations, Refusal
from codemode._core.interface import (
    EventChoice,
    Filters,
    Host,
    Isolation,
    LearnTypes,
    Listener,
    kinds_in,
    refusal,
)
from codemode._core.tools.tool import ErrorTypes
from codemode.history import History, Record
from codemode.integrations._conversations import Chat, SessionIds, Unnamed
from codemode.integrations._decisions import Approved, Decisions, Denied
from codemode.integrations._nesting import Run, retry_with_approval

T = TypeVar("T")
Resume: TypeAlias = Callable[[Run], Awaitable[T]]


class Options(TypedDict, total=False):
    approver: Approver | None
    providers: Iterable[Provider]
    storage: str | None
    on_event: Listener | None
    events: EventChoice
    history: bool | History
    expose_errors: ErrorTypes
    limits: Limits
    isolation: Isolation
    trace_content: bool
    exec_name: str
    wait_name: str
    max_conversations: int
    keep_variables: bool
    search: Ranker | None
    learn_types: LearnTypes


class Adapter(ABC):
    """Runs `exec` and `wait` for a framework's conversations, on one runtime."""

    _tripwires: tuple[type[Exception], ...] = ()
    """The errors that end a conversation's paused cells, and cut its running ones off."""

    _needs_agent = False
    """Whether `resume` must be given the agent, even if the cell's run is remembered."""

    def __init__(
        self, tools: Iterable[object], middleware: Iterable[Middleware], **options: Unpack[Options]
    ) -> None:
        """Those of `tools` that are our own go to the runtime. The rest are the subclass's job."""
        settings: dict[str, Any] = dict(options)
        capacity = settings.pop("max_conversations", 1000)
        self._keep_variables = settings.pop("keep_variables", False)
        self._on_event = settings.pop("on_event", None)
        self._events = settings.pop("events", "basic")
        kinds_in(self._events)
        if not isinstance(capacity, int) or capacity < 1:
            raise ValueError(f"max_conversations is 1 or more, not {capacity!r}.")
        if not (self._on_event is None or callable(self._on_event)):
            raise TypeError(f"on_event must be a function of one Event, not {self._on_event!r}.")
        if unknown := settings.keys() - inspect.signature(Runtime).parameters.keys():
            raise TypeError(f"CodeMode has no option {min(unknown)!r}.")
        ours = [tool for tool in tools if isinstance(tool, Tool)]
        self._runtime = Runtime(ours, middleware=[*middleware, retry_with_approval], **settings)
        self._catalog = self._catalog_with(())
        self._ids = SessionIds(has_storage=settings.get("storage") is not None)
        self._conversations = Conversations[Chat](capacity, evict_busy=True)

    async def pending(self, *, conversation: Hashable = ...) -> list[Approval]:
        """The approvals that paused cells await: in one conversation, or else in all."""

        async def read() -> list[Approval]:
            sessions = map(self._runtime.session, await self._session_ids(conversation, "paused"))
            return [approval for session in sessions for approval in await session.pending()]

        return await self._on_own_loop(read)

    async def interrupted(self, *, conversation: Hashable = ...) -> list[str]:
        """The ids of cells whose host died while they ran. `resume` carries them on."""

        async def read() -> list[str]:
            ids = await self._session_ids(conversation, "interrupted", "running")
            return [cell for id in ids for cell in await self._runtime.session(id).interrupted()]

        return await self._on_own_loop(read)

    async def unknown_calls(self, cell_id: str) -> list[ToolCall]:
        """The calls of an interrupted cell that `resume` can `settle` or `retry`."""

        async def read(after: str | None = None) -> list[ToolCall]:
            page = await self._runtime.interrupted(after=after)
            found = [call for c in page if c.cell_id == cell_id for call in c.unknown_calls]
            return found if found or not page.next else await read(page.next)

        return await self._on_own_loop(read)

    async def history(
        self, *, conversation: Hashable = ..., **filters: Unpack[Filters]
    ) -> Page[Record]:
        """As `Runtime.history`: of one conversation, or else of all."""

        async def read() -> Page[Record]:
            if conversation is ...:
                return await self._runtime.history(**filters)
            ids = await self._session_ids(conversation)
            return await self._runtime.session(ids[0]).history(**filters) if ids else Page()

        return await self._on_own_loop(read)

    async def resume(
        self,
        cell_id: str,
        *,
        approve: Iterable[str] = (),
        deny: Mapping[str, str] | None = None,
        edit: Mapping[str, Any] | None = None,
        grant: Iterable[str] = (),
        settle: Mapping[str, Any] | None = None,
        retry: Iterable[str] = (),
        by: str | None = None,
        decisions: Mapping[str, Any] | None = None,
        conversation: Hashable = ...,
        agent: Any = None,
        context: Any = None,
        **run_options: Any,
    ) -> CellResult:
        """As `Session.resume`, but it never yields. Give the result to the agent's next run.

        Args:
            decisions: For each id of an approval, a decision as the framework writes it.
            conversation: If it is given, a cell of any other is refused.
            agent: The agent whose rules the calls follow. Its model is not asked. Without it, the
                cell goes on under the run that began it, which only that process remembers.
            context: With `agent`: what tools get as the run's context, or as its `deps`.
            run_options: With `agent`: the run's other settings, as the framework names them.
        """
        if not isinstance(decisions, Mapping | None):
            raise TypeError("Write decisions={approval.id: decision, ...}.")
        theirs = {id: self._read_decision(each) for id, each in (decisions or {}).items()}
        decided = Decisions(
            approve, deny, edit, by, theirs, grant=grant, settle=settle, retry=retry
        )
        decide = partial(self._resume, conversation, cell_id, decided)
        return await self._under(decide, conversation, agent, context, run_options)

    async def plan(
        self,
        cell_id: str,
        *,
        conversation: Hashable = ...,
        agent: Any = None,
        context: Any = None,
        **run_options: Any,
    ) -> Plan:
        """As `Session.plan`, with the arguments of `resume`. No tool of the framework's is run.

        Of those tools, it lists every call to one at which the cell has paused.
        """
        foresee = partial(self._plan, conversation, cell_id)
        return await self._under(foresee, conversation, agent, context, run_options)

    async def undo(
        self,
        cell_id: str,
        *,
        by: str | None = None,
        retry: Iterable[str] = (),
        conversation: Hashable = ...,
        deps: Any = None,
    ) -> CellResult:
        """As `Session.undo`. Only our own tools have an `undo`, which finds `deps` in its `ctx`.

        A cell that ended in another process is found only by its `conversation`.
        """

        async def undo() -> CellResult:
            try:
                found = await self._conversation_with(conversation, cell_id)
            except Refusal as refused:
                return refusal(cell_id, CellError("script", str(refused)), "unknown_cell")
            async with self._conversations.using(found):
                session = found.session(self._catalog, deps=deps)
                return await session.undo(cell_id, by=by, retry=retry)

        return await self._on_own_loop(undo)

    async def aclose(self) -> None:
        """End every running cell, and stop the workers. Paused cells stay in `storage`."""
        await self._conversations.aclose()
        await self._runtime.aclose()

    async def __aenter__(self) -> Self:
        if self._catalog.providers:  # In this task, since a provider may hold a task group open.
            await self._runtime.__aenter__()
            self._describe_again()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    @abstractmethod
    async def _within_run(self, agent: Any, context: Any, key: Hashable, resume: Resume[T]) -> T:
        """Set up a run of `agent` as far as its tools, and call `resume` inside it."""

    @abstractmethod
    def _describe_again(self) -> None:
        """Update the description of `exec`, now that the providers have started."""

    def _read_decision(self, decision: Any) -> Approved | Denied:
        raise TypeError("This framework has no objects for decisions. Use approve, deny and edit.")

    def _allows_edits(self, tool: str) -> bool:
        return True

    def _fault_in_edit(self, approval: Approval, decided: Decisions) -> str | None:
        if decided.tools.get(approval.id, approval.tool) != approval.tool:
            return f"An edit can change the arguments of {approval.tool}, but not the tool."
        if approval.id in decided.edits and not self._allows_edits(approval.tool):
            return f"The agent's rules for {approval.tool} do not allow an edit."
        return None

    async def _on_own_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        """A subclass that serves other threads sends `work` to the runtime's event loop."""
        return await work()

    async def _under(
        self,
        work: Callable[[Run | None], Awaitable[T]],
        key: Hashable,
        agent: Any,
        context: Any,
        run_options: dict[str, Any],
    ) -> T:
        if agent is not None:
            return await self._within_run(agent, context, key, work, **run_options)
        if context is not None or run_options:
            raise TypeError(f"This takes {min(run_options, default='context')} only with agent.")
        return await work(None)

    async def _answer(
        self, key: Hashable, call: ModelCall, run: Run, begun_cell: str | None = None
    ) -> Answer:
        """Run the model's call in the conversation that `key` names, or carry `begun_cell` on."""
        if key is None or key == "":  # Everyone without an id would share one conversation.
            raise ValueError(f"`conversation` must give the conversation's id, not {key!r}.")
        try:
            conversation = self._open(self._ids.of(key))
            if isinstance(key, Unnamed):
                key.check(call)
        except Refusal as refused:
            return Answer(call, [TextBlock(str(refused))], is_error=True)
        async with self._conversations.using(conversation):
            await self._raise_if_stopped(conversation, run)  # By a cell that has yielded.
            session = await self._session(conversation, run)
            router = CallRouter(session, run.catalog)
            cell = _carry_on(session, begun_cell) if begun_cell else router.run(call)
            result = await run.drive(cell)
            if isinstance(result, CellResult):
                if result.refusal == "interrupted":  # The model waits for a cell whose host died.
                    result = await run.drive(_carry_on(session, result.cell_id))
                conversation.track(result, run)
            elif result.approval and result.approval.cell_id:
                conversation.unfinished[result.approval.cell_id] = run
            await self._raise_if_stopped(conversation, run)
        answer = router.answer(call, result)
        content = COMMON_MEDIA.apply(answer.content)
        is_cell = isinstance(result, CellResult)  # A tool could write any line of its own result.
        if is_cell and isinstance(key, Unnamed) and not await conversation.is_empty():
            content = key.added_to(content)
        return replace(answer, content=content)

    async def _resume(
        self, key: Hashable, cell_id: str, decided: Decisions, given: Run | None
    ) -> CellResult:
        async def resume() -> CellResult:
            try:
                conversation = await self._conversation_with(key, cell_id)
            except Refusal as refused:
                return refusal(cell_id, CellError("script", str(refused)), "unknown_cell")
            async with self._conversations.using(conversation):
                run = given or conversation.unfinished.get(cell_id)
                run = None if self._needs_agent and not given else run
                if run is None:
                    return await self._result_again(conversation, cell_id, decided)
                # The caller is not the model, and has no `wait`.
                session = await self._session(conversation, run, Limits(yield_seconds=None))
                for approval in await _questions(session, cell_id, decided.edits):
                    if fault := self._fault_in_edit(approval, decided):
                        error = CellError("script", f"{fault} Nothing was run.")
                        return refusal(cell_id, error, "bad_request")
                for approval in await session.pending():
                    run.require_approval(approval.call_id)
                run.is_stopped = False
                result = await run.drive(session.resume(cell_id, **decided.keywords))
                conversation.track(result, run)
                if run.error:
                    await self._raise_if_stopped(conversation, run)
                return result

        return await self._on_own_loop(resume)

    async def _plan(self, key: Hashable, cell_id: str, given: Run | None) -> Plan:
        async def plan() -> Plan:
            try:
                conversation = await self._conversation_with(key, cell_id)
            except Refusal as refused:
                return Plan(approvals=[], reason=str(refused))
            async with self._conversations.using(conversation):
                if (run := given or conversation.unfinished.get(cell_id)) is None:
                    raise TypeError("Write plan(..., agent=agent, context=...) for this cell.")
                session = await self._session(conversation, run)
                asks = {a.tool: True for a in await session.pending() if a.cell_id == cell_id}
                plan = await replace(run, asks=asks).drive(session.plan(cell_id))
            if plan.is_complete and (others := [name for name in asks if not asks[name]]):
                reason = f"The framework tells whether {others[0]} asks only when it is called."
                return replace(plan, reason=reason)
            return plan

        return await self._on_own_loop(plan)

    async def _result_again(
        self, conversation: Chat, cell_id: str, decided: Decisions
    ) -> CellResult:
        """Resume a cell whose run is unknown here. That is safe only if it has ended."""
        session = conversation.session(self._catalog)
        unfinished = [*await session.interrupted(), *await conversation.state.unfinished_cells()]
        if cell_id in unfinished:
            raise TypeError(
                f"Cell {cell_id} cannot go on under the run that began it. "
                "Write resume(..., agent=agent, context=...). Nothing was run."
            )
        return await session.resume(cell_id, **decided.keywords)

    async def _session(self, conversation: Chat, run: Run, limits: Limits | None = None) -> Session:
        session = conversation.session(
            run.catalog,
            deps=run.context,
            limits=limits,
            on_event=self._on_event,
            events=self._events,
            # A summary of the history would lose its name, and with that what it has read.
            is_past_known=not self._ids.is_unnamed(conversation.session_id),
        )
        # Started here, so that a closed runtime raises to the developer and not to the model.
        return await session.__aenter__()

    async def _raise_if_stopped(self, conversation: Chat, run: Run) -> None:
        """Raise a tool's error in the agent's run, and stop the cells that would outlive it."""
        runs = [run, *conversation.unfinished.values()]
        if (error := next((each.error for each in runs if each.error is not None), None)) is None:
            return
        for each in runs:  # Their calls in flight may be writes, and so are left to finish.
            each.error, each.is_stopped = None, True
        if isinstance(error, self._tripwires):
            session = conversation.session(self._catalog)
            for cell_id in await conversation.state.unfinished_cells():
                await session.wait(cell_id, terminate=True)
        raise error

    def _catalog_with(self, tools: Iterable[Tool]) -> Catalog:
        return Host(self._runtime).catalog_with(tools, keep_variables=self._keep_variables)

    def _open(self, session_id: str) -> Chat:
        found = self._conversations.get(session_id)
        return found or self._conversations.add(Chat(self._runtime, session_id, session_id))

    async def _conversation_with(self, key: Hashable, cell_id: str) -> Chat:
        """The conversation that has this cell, in memory or in storage."""
        ids = await self._session_ids(key, "paused", "interrupted", "running")
        if key is ...:  # A cell that has ended gives its result again.
            ids += [conversation.session_id for conversation in self._conversations]
        for id in ids:
            state = Host(self._runtime).state(id)
            if cell_id in state.ended.cells or await state.has_cell(cell_id):
                return self._open(id)
        raise Refusal(f"There is no cell {cell_id!r:.100} here. Nothing was run.")

    async def _session_ids(self, key: Hashable, *states: str) -> list[str]:
        """Of the conversation `key`. For `...`, of all that have a cell in one of these states."""
        if key is ...:
            return list(dict.fromkeys(await Host(self._runtime).sessions(*states)))
        if key is None or key == "":
            return []
        await Host(self._runtime).start()  # Storage cannot be read until it has started.
        return [self._ids.of(key)]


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


def specs_of(catalog: Catalog) -> list[Spec]:
    """`exec`, `wait`, and the tools that no cell may call."""
    return offer(catalog, (), freeform=False)
