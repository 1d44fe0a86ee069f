"""What the frameworks' `CodeMode` classes share: conversations, approvals and resuming."""

import asyncio
import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterable, Mapping
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple, Self, TypeAlias, TypedDict, TypeVar, Unpack, cast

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
    TextBlock,
    Tool,
    ToolCall,
)
from codemode._core.catalog.catalog import Catalog
from codemode._core.catalog.ranking import Ranker
from codemode._core.formats.media import COMMON_MEDIA
from codemode._core.formats.neutral import Answer, ModelCall
from codemode._core.hosting import Conversations, Refusal
from codemode._core.interface import (
    EventChoice,
    Filters,
    Host,
    Isolation,
    LearnTypes,
    Listener,
    refusal,
)
from codemode._core.tools.tool import ErrorTypes
from codemode.history import History, Record
from codemode.integrations._chat import Chat
from codemode.integrations._conversations import SessionIds, Unnamed
from codemode.integrations._nesting import Run, retry_with_approval

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Coroutine[Any, Any, Any]])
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


class Verdict(NamedTuple):
    """A framework's own decision, in our terms."""

    denial: str | None = None
    edit: Any = None
    tool: str | None = None
    """The tool that the edit was meant for, if the decision names one."""


def _on_runtimes_loop(method: Method) -> Method:
    @wraps(method)
    async def sent(self: "Adapter", *arguments: Any, **keywords: Any) -> Any:
        return await self._on_own_loop(partial(method, self, *arguments, **keywords))

    return cast("Method", sent)


class Adapter(ABC):
    """Runs `exec` and `wait` for a framework's conversations, on one runtime."""

    _tripwires: tuple[type[Exception], ...] = ()
    """The errors that end all of a conversation's cells."""

    def __init__(
        self, tools: Iterable[object], middleware: Iterable[Middleware], **options: Unpack[Options]
    ) -> None:
        """Those of `tools` that are our own go to the runtime. The rest are the subclass's job."""
        settings: dict[str, Any] = dict(options)
        capacity = settings.pop("max_conversations", 1000)
        self._keep_variables = settings.pop("keep_variables", False)
        events = {name: settings.pop(name) for name in ("on_event", "events") if name in settings}
        if not isinstance(capacity, int) or capacity < 1:
            raise ValueError(f"max_conversations is 1 or more, not {capacity!r}.")
        if unknown := settings.keys() - inspect.signature(Runtime).parameters.keys():
            raise TypeError(f"CodeMode has no option {min(unknown)!r}.")
        ours = [tool for tool in tools if isinstance(tool, Tool)]
        self._runtime = Runtime(ours, middleware=[*middleware, retry_with_approval], **settings)
        self._runtime.session(**events)  # It checks them now, and holds nothing.
        self._catalog = self._catalog_with(())
        self._ids = SessionIds(has_storage=settings.get("storage") is not None)
        self._conversations = Conversations[Chat](capacity, evict_busy=True)
        self._new_chat = partial(
            Chat, self._runtime, tripwires=self._tripwires, strays={}, **events
        )

    @_on_runtimes_loop
    async def pending(self, *, conversation: Hashable = ...) -> list[Approval]:
        """The approvals that paused cells await: in one conversation, or else in all."""
        sessions = map(self._runtime.session, await self._session_ids(conversation, "paused"))
        return [approval for session in sessions for approval in await session.pending()]

    @_on_runtimes_loop
    async def interrupted(self, *, conversation: Hashable = ...) -> list[str]:
        """The ids of cells whose host died while they ran. `resume` carries them on."""
        ids = await self._session_ids(conversation, "interrupted", "running")
        return [cell for id in ids for cell in await self._runtime.session(id).interrupted()]

    @_on_runtimes_loop
    async def unknown_calls(self, cell_id: str) -> list[ToolCall]:
        """The calls of an interrupted cell that `resume` can `settle` or `retry`."""
        page = await self._runtime.interrupted()
        while page.next and all(cell.cell_id != cell_id for cell in page):
            page = await self._runtime.interrupted(after=page.next)
        return [call for cell in page if cell.cell_id == cell_id for call in cell.unknown_calls]

    @_on_runtimes_loop
    async def history(
        self, *, conversation: Hashable = ..., **filters: Unpack[Filters]
    ) -> Page[Record]:
        """As `Runtime.history`: of one conversation, or else of all."""
        if conversation is ...:
            return await self._runtime.history(**filters)
        ids = await self._session_ids(conversation)
        return await self._runtime.session(ids[0]).history(**filters) if ids else Page()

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
        if theirs:  # `Session.resume` refuses an approval that is both approved and denied.
            approve = [*approve, *(id for id, each in theirs.items() if each.denial is None)]
            denials = {id: each.denial for id, each in theirs.items() if each.denial is not None}
            edits = {id: each.edit for id, each in theirs.items() if each.edit is not None}
            deny, edit = {**(deny or {}), **denials}, {**(edit or {}), **edits}
        made = {"approve": approve, "deny": deny, "edit": edit, "grant": grant, "by": by}
        made |= {"settle": settle, "retry": retry}

        def fault_in_edit(approval: Approval) -> str | None:
            if theirs.get(approval.id, Verdict()).tool not in (None, approval.tool):
                return f"An edit can change the arguments of {approval.tool}, but not the tool."
            if not self._allows_edits(approval.tool):
                return f"The agent's rules for {approval.tool} do not allow an edit."
            return None

        def decide(run: Run | None) -> Awaitable[CellResult]:
            return self._in_chat(
                conversation, cell_id, lambda chat: chat.resume(cell_id, made, fault_in_edit, run)
            )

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

        async def foresee(run: Run | None) -> Plan:
            plan = await self._in_chat(conversation, cell_id, lambda chat: chat.plan(cell_id, run))
            if isinstance(plan, Plan):
                return plan
            return Plan(approvals=[], reason=plan.error.message if plan.error else plan.text)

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

        def undo(chat: Chat) -> Awaitable[CellResult]:
            return chat.session(self._catalog, deps=deps).undo(cell_id, by=by, retry=retry)

        return await self._in_chat(conversation, cell_id, undo)

    async def aclose(self) -> None:
        """Give started writes `linger_seconds`, end the running cells, and stop the workers."""
        try:
            await self._end_conversations()
        finally:
            await self._runtime.aclose()

    async def _end_conversations(self) -> None:
        """Nobody would hear that a write of a cell that has yielded was cut off."""
        unwatched = [c.state for c in self._conversations if c.unfinished and not c.calls_in_flight]
        seconds = self._runtime.limits.linger_seconds
        await asyncio.gather(*(each.finish_writes(each.cells, seconds) for each in unwatched))
        await self._conversations.aclose()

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

    def _read_decision(self, decision: Any) -> Verdict:
        raise TypeError("This framework has no objects for decisions. Use approve, deny and edit.")

    def _allows_edits(self, tool: str) -> bool:
        return True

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
            chat = self._open(self._ids.of(key))
        except Refusal as refused:
            return Answer(call, [TextBlock(str(refused))], is_error=True)
        async with self._conversations.using(chat):
            answer = await chat.answer(call, run, begun_cell)
        content = COMMON_MEDIA.apply(answer.content)
        is_cell = call.name in run.catalog.layout.reserved_names  # A tool could write any line.
        if is_cell and isinstance(key, Unnamed) and not await chat.is_empty():
            content = key.added_to(content)
        return replace(answer, content=content)

    def _catalog_with(self, tools: Iterable[Tool]) -> Catalog:
        return Host(self._runtime).catalog_with(tools, keep_variables=self._keep_variables)

    def _open(self, id: str) -> Chat:
        # A summary of the history would lose its name, and with that what it has read.
        return self._conversations.get(id) or self._conversations.add(
            self._new_chat(id=id, is_past_known=not self._ids.is_unnamed(id))
        )

    @_on_runtimes_loop
    async def _in_chat(
        self, key: Hashable, cell_id: str, work: Callable[[Chat], Awaitable[T]]
    ) -> T | CellResult:
        """Do `work` in the conversation that has this cell, in memory or in storage."""
        ids = await self._session_ids(key, "paused", "interrupted", "running")
        if key is ...:  # A cell that has ended gives its result again.
            ids += [chat.session_id for chat in self._conversations]
        try:
            for id in ids:
                state = Host(self._runtime).state(id)
                if cell_id in state.ended.cells or await state.has_cell(cell_id):
                    async with self._conversations.using(chat := self._open(id)):
                        return await work(chat)
            raise Refusal(f"There is no cell {cell_id!r:.100} here. Nothing was run.")
        except Refusal as refused:
            return refusal(cell_id, CellError("script", str(refused)), "unknown_cell")

    async def _session_ids(self, key: Hashable, *states: str) -> list[str]:
        """Of the conversation `key`. For `...`, of all that have a cell in one of these states."""
        if key is ...:
            return list(dict.fromkeys(await Host(self._runtime).sessions(*states)))
        if key is None or key == "":
            return []
        await Host(self._runtime).start()  # Storage cannot be read until it has started.
        return [self._ids.of(key)]
