"""One conversation: its stored values and its live cells."""

import os
import random
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any, Final, Self, Unpack

import anyio
import anyio.lowlevel

from codemode._core.calls.approval import Approver
from codemode._core.calls.dispatcher import Dispatcher
from codemode._core.calls.reads import check_patterns
from codemode._core.calls.tracing import Tracing
from codemode._core.catalog.catalog import Allow, Catalog
from codemode._core.catalog.description import SEARCH_TOOL
from codemode._core.catalog.toolsets import Providers
from codemode._core.cells.cell import Cell
from codemode._core.cells.conversation import (
    Conversation,
    new_cell_id,
    read_amount,
    read_cell_id,
    read_request,
)
from codemode._core.cells.direct import CallInCell, DirectCall, DirectDispatch
from codemode._core.cells.events import EventChoice, Listener, kinds_in
from codemode._core.cells.forecast import forecast
from codemode._core.cells.supervisor import Supervisor
from codemode._core.cells.undo import undo
from codemode._core.history.record import Record
from codemode._core.history.store import Filters
from codemode._core.journal.as_record import find_records
from codemode._core.journal.decisions import Decisions, names_in, signature
from codemode._core.learning.learner import Learner
from codemode._core.limits import Limits, overlay
from codemode._core.log import Log
from codemode._core.report.render import Refused, refusal
from codemode._core.results import CellError, CellResult, Plan
from codemode._core.schema.typescript.declare import declare
from codemode._core.storage.base import OUR_IDS
from codemode._core.storage.claims import Claims
from codemode._core.storage.pages import Page
from codemode._core.storage.sql import Storage
from codemode._core.tools.call import OTHER_CONTENT, Approval, Middleware, ToolCall
from codemode._core.tools.provider import Provider
from codemode._core.tools.resources import ResourceScope
from codemode._core.tools.tool import SessionScope, Tool
from codemode._core.util.spelling import nearest
from codemode._core.util.tasks import log
from codemode._core.util.text import new_id

if TYPE_CHECKING:  # A host that only runs cells never loads the formats.
    from codemode._core.formats.turn import Reply, Result
    from codemode._core.formats.vendors import Format


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    """What every session has from its runtime."""

    catalog: Catalog
    limits: Limits
    middleware: Sequence[Middleware]
    trace_content: bool
    storage: Storage
    approver: Approver | None
    expose_errors: tuple[type[Exception], ...]
    open_sessions: "set[Session]"
    """Those that hold something to release when the runtime closes."""
    learner: Learner
    supervisor: Callable[[], Awaitable[Supervisor]]


class Session:
    """Made by `Runtime.session`. Use it with `async with`, or keep it and call `aclose`.

    Any number of tasks may use one session at once.
    """

    def __init__(
        self,
        settings: Settings,
        id: str | None,
        *,
        deps: Any = None,
        allow: Allow | None = None,
        providers: Iterable[Provider] = (),
        limits: Limits | None = None,
        on_event: Listener | None = None,
        events: EventChoice = "basic",
        seed: int | None = None,
        virtual_clock: datetime | None = None,
        keep_variables: bool = False,
        share_types: str | None = None,
        for_one_cell: bool = False,
        is_past_known: bool = True,
    ) -> None:
        if not isinstance(virtual_clock, datetime | None):
            raise TypeError(f"virtual_clock is the datetime to start at, not {virtual_clock!r}.")
        if id is not None and not (isinstance(id, str) and id):
            raise TypeError(f"A session's id is a string that is not empty, not {id!r}.")
        if id is not None and id.startswith(OUR_IDS):
            raise ValueError(f"Ids that begin with {OUR_IDS!r} are codemode's own. Choose another.")
        if on_event is not None and not callable(on_event):
            raise TypeError(f"on_event must be a function of one Event, not {on_event!r}.")
        if share_types is not None and not (isinstance(share_types, str) and share_types):
            raise TypeError(f"share_types names a group, such as a tenant, not {share_types!r}.")
        self.id: Final = id or new_id("session")
        self.limits: Final = overlay(settings.limits, limits)
        self._settings = settings
        self._is_anonymous = id is None
        self._deps, self._type_group = deps, share_types
        self._listener, self._event_kinds = on_event, kinds_in(events)
        self._random_bytes = os.urandom if seed is None else random.Random(seed).randbytes
        self._virtual_clock = virtual_clock
        self._providers = Providers(providers)
        layout = settings.catalog.layout.within(self.limits) if limits else settings.catalog.layout
        if keep_variables:
            layout = replace(layout, keeps_variables=keep_variables)
        if isinstance(allow, Iterable) and not isinstance(allow, str):
            allow = list(allow)
        self._allowed_names = allow if isinstance(allow, list) else []
        self._catalog = settings.catalog.narrowed(allow, self._providers.tool_sets, layout)
        self._link: tuple[Supervisor, Conversation] | None = None
        self._direct_calls: set[DirectCall] = set()
        self._is_for_one_cell, self._is_past_known = for_one_cell, is_past_known
        self._is_closed = False

    @property
    def description(self) -> str:
        """The text of the `exec` tool. It is fixed once the session's providers have started."""
        return self._catalog.description.text

    def tools(self, *, deferred: bool = True) -> dict[str, Tool]:
        """The tools that can be called now, under the names that a cell would write.

        With `deferred=False`, only those that the description declares.
        """
        tools, declared = self._catalog.available(), self._catalog.description.declared
        return tools if deferred else {name: tools[name] for name in tools if name in declared}

    async def declarations(self) -> str:
        """One `.d.ts` text for its tools, with the result types that it has learned or shares."""
        _, conversation = await self._start()
        observed, tools = conversation.dispatcher.observed, self._catalog.available()
        return declare(observed.all_shown(tools) if observed else tools)

    def specs(
        self, format: "Format", *, direct: Iterable[str] = (), freeform: bool = True
    ) -> list[Any]:
        """The `tools` of a request: `exec`, then `wait`. The same bytes every time.

        Args:
            direct: Names of tools to offer the model directly, as well as in cells.
            freeform: In "openai-responses", whether `exec` takes bare text or `{code}`.
        """
        from codemode._core.formats.offer import offer
        from codemode._core.formats.vendors import vendor_of

        vendor = vendor_of(format)
        return vendor.write_specs(offer(self._catalog, direct, freeform=freeform))

    async def respond(
        self, format: "Format", output: Any, *, results: "Mapping[str, Result] | None" = None
    ) -> "Reply":
        """Run the calls in a model's output, and answer each one that is ours exactly once.

        `output` is the response, its message or its list of items: the SDK's objects, or dicts.
        A call whose id is in `results`, ours or not, is answered with that and is not run.
        """
        from codemode._core.formats.turn import CallRouter
        from codemode._core.formats.vendors import vendor_of

        vendor = vendor_of(format)
        await self._start()
        return await CallRouter(self, self._catalog).respond(vendor, output, results or {})

    async def exec(self, source: str, *, call_id: str | None = None) -> CellResult:
        """Run a cell, as the model's `exec` does. It may come back with status "running".

        Cancelling this ends the cell, its worker and its handlers before it passes on.
        """
        return await self._exec(source, call_id, may_yield=self.limits.yield_seconds is not None)

    async def wait(
        self,
        cell_id: str,
        *,
        yield_seconds: float | None = None,
        at_least: float = 0,
        max_output_tokens: int | None = None,
        terminate: bool = False,
    ) -> CellResult:
        """Give a running cell's output and calls since its last result, or its end.

        While there is no new output, it goes on past `yield_seconds`, up to `at_least` seconds.
        Cancelling this leaves the cell running.
        """
        supervisor, conversation = await self._start()
        cell_id = read_cell_id(cell_id)
        cell = supervisor.cell(conversation.state, cell_id)
        if cell is None:
            try:
                if result := await conversation.stored_cells().poll(cell_id, terminate=terminate):
                    return result
            except Refused as refused:
                return refusal(cell_id, refused.error, refused.reason)
            others = ", ".join(list(conversation.state.cells)[:10]) or "none"
            message = (
                f"Unknown cell ID {cell_id!r}: no such cell was found in this session. It may have "
                f"been read to its end, or have expired. Cells to wait for: {others}."
            )
            return refusal(cell_id, CellError("script", message), "unknown_cell")
        seconds, tokens = self.limits.yield_seconds, cell.request.max_output_tokens
        try:
            if yield_seconds is not None:
                seconds = read_amount("The time to wait", yield_seconds)
            if max_output_tokens is not None:
                tokens = int(read_amount("The budget of tokens", max_output_tokens))
        except Refused as refused:
            return refusal(cell_id, refused.error, refused.reason)
        if terminate:
            cell.terminate()
        result = await _poll(supervisor, cell, None if terminate else seconds, tokens, at_least)
        if terminate and result.status == "paused":  # It had just been saved, and is in storage.
            return await self.wait(cell_id, terminate=True)
        return result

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
    ) -> CellResult:
        """Carry on a cell that paused, or whose host died. No finished call is run again.

        A second or concurrent resume gives the same result, and runs nothing. A resume that is
        refused gives a failed result, and leaves the cell as it was. Cancelling this only
        interrupts the cell: repeat it to go on.

        Args:
            approve: Ids of approvals.
            deny: For each id, the reason that the cell is given.
            edit: For each id, the arguments to approve in place of the cell's. The model is told.
            grant: Names of tools to approve for the rest of this cell, or until a call to one is
                denied or edited. To grant one a second time, also name an approval in `approve`.
            settle: For each id of a call that a crash cut off, the result that it really had.
            retry: Ids of such calls that did not take effect, and are to run now.
            by: Who decided, for the journal and the history. The model is not told.
        """
        supervisor, conversation = await self._start()
        cell_id = read_cell_id(cell_id)
        try:
            decisions = Decisions(approve, deny, edit, grant, settle, retry, by)
            claimed = await conversation.stored_cells().claim(cell_id, decisions)
        except Refused as refused:
            return refusal(cell_id, refused.error, refused.reason)
        if isinstance(claimed, CellResult):
            return claimed
        cell = supervisor.resume(conversation, claimed)
        if self._is_closed:  # While it was being claimed.
            cell.release()
        return await _first_poll(supervisor, cell, cell.request.yield_seconds)

    async def plan(self, cell_id: str) -> Plan:
        """Foresee the approvals that a paused cell is going to ask for. Only reads are run.

        An approval of the plan is used once, by a call with exactly the arguments that it shows.
        """
        supervisor, conversation = await self._start()
        foresee = partial(forecast, supervisor, conversation)
        return await conversation.stored_cells().plan(read_cell_id(cell_id), foresee)

    async def undo(
        self, cell_id: str, *, by: str | None = None, retry: Iterable[str] = ()
    ) -> CellResult:
        """Take back an ended cell's calls by their tools' `undo`: newest first, at most once.

        The result's `calls` are the reversals, and its `value` has the ids that are `undone` and
        the effects that are `standing`. It stops, and fails, at a reversal that does not succeed.

        Args:
            by: Who decided, for the history.
            retry: Ids of reversals that failed or were cut off, and are to run again.
        """
        _, conversation = await self._start()
        cell_id = read_cell_id(cell_id)
        reversals = self.log(f"{OUR_IDS}undo/{cell_id}")
        try:
            return await undo(conversation, cell_id, reversals, signature(by), set(names_in(retry)))
        except Refused as refused:
            return refusal(cell_id, refused.error, refused.reason)

    async def pending(self) -> list[Approval]:
        """The approvals that this session's paused cells await, oldest first."""
        _, conversation = await self._start()
        return await conversation.stored_cells().pending()

    async def interrupted(self) -> list[str]:
        """The ids of cells whose host died while they ran. `resume` carries them on."""
        _, conversation = await self._start()
        return await conversation.stored_cells().interrupted()

    async def history(self, **filters: Unpack[Filters]) -> Page[Record]:
        """The records of this session's cells and direct calls. See `Runtime.history`."""
        supervisor = await self._settings.supervisor()
        return await find_records(supervisor.history, self.id, filters)

    async def journal(self, cell_id: str) -> str:
        """A cell's journal as readable text, which `codemode.testing.replay` can replay."""
        _, conversation = await self._start()
        return await conversation.stored_cells().text(cell_id)

    def log(self, name: str) -> Log:
        """A list of your own JSON values, kept in the runtime's storage with this session."""

        async def start() -> Claims:
            return (await self._start())[0].claims

        limit = self.limits.max_journal_bytes
        return Log(self._settings.storage, self.id, name, start=start, max_bytes=limit)

    async def delete(self) -> None:
        """End the session's cells in this runtime, and erase all that is stored for it."""
        supervisor = await self._settings.supervisor()
        state = supervisor.state(self.id)
        await state.end_cells(list(state.cells))
        await state.end_resources()
        await supervisor.erase(state)
        await self._settings.learner.forget(self.id)
        await supervisor.history.erase(self.id)

    async def call(self, name: str, input: Any = None, *, call_id: str | None = None) -> ToolCall:
        """Call a tool directly, through the same dispatcher as a cell's calls."""
        _, conversation = await self._start()
        key = new_id("call")
        make: Callable[..., DirectDispatch] = DirectDispatch
        if self._catalog.is_saved_cell(str(name)):
            make = partial(CallInCell, partial(self._exec, call_id=call_id or key, may_yield=False))
        dispatch = make(conversation, name, {} if input is None else input, call_id, key)
        call = dispatch.call
        self._direct_calls.add(direct := DirectCall(conversation, call.id, key))
        self._settings.open_sessions.add(self)
        direct.submit(dispatch)
        try:
            await direct.join()
        finally:
            await direct.aclose()
            self._direct_calls.discard(direct)
            if not self._direct_calls and not self._providers.tool_sets:
                self._settings.open_sessions.discard(self)
        if type(call.output) is dict and type(call.output.get(OTHER_CONTENT)) is list:
            rest = dict(call.output)
            call._other_content, call.output = rest.pop(OTHER_CONTENT), rest.get("mcpResult", rest)
        return call

    async def aclose(self) -> None:
        """End the cells and calls that this object began, and close its providers.

        What is stored stays for the next session with the same id. In memory, a session that was
        given no id keeps nothing, unless a cell of it can be resumed.
        """
        self._is_closed = True
        self._settings.open_sessions.discard(self)
        try:
            if self._link and self._link[0].is_ours:
                conversation = self._link[1]
                for direct in self._direct_calls:
                    direct.cancel()
                await conversation.state.end_cells(conversation.cell_ids())
                for direct in list(self._direct_calls):
                    await direct.aclose()
                await conversation.resources.aclose()
        finally:
            storage = self._settings.storage
            if (
                (link := self._link)
                and self._is_anonymous
                and not (
                    storage.is_durable
                    or await storage.names(self.id, "paused")
                    or await storage.names(self.id, "interrupted")
                )
            ):
                await link[0].erase(link[1].state)
            await self._providers.aclose()

    def __enter__(self) -> Self:
        raise TypeError("Use `async with` on a Session, or `with` on one from codemode.sync.")

    def __exit__(self, *exception: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    async def _start(self) -> tuple[Supervisor, Conversation]:
        await anyio.lowlevel.checkpoint_if_cancelled()
        self._check_open()
        settings = self._settings
        supervisor = await settings.supervisor()
        self._check_open()  # Another task may have closed it during any await.
        if not self._providers.are_started:
            settings.open_sessions.add(self)
            await self._providers.start()
            if self._is_closed or supervisor.is_closed:
                await self.aclose()
                self._check_open()
        if self._link is None or self._link[0] is not supervisor:  # The host may have forked.
            check_patterns(self._catalog, may_grow=False)
            conversation = self._new_conversation(supervisor)
            self._link, self._direct_calls = (supervisor, conversation), set()
            self._check_allowed_names()
            self._catalog.prepare_search()
            if observed := conversation.dispatcher.observed:
                await observed.refresh()
                self._check_open()
        return self._link

    def _new_conversation(self, supervisor: Supervisor) -> Conversation:
        settings, state = self._settings, supervisor.state(self.id)
        resources = ResourceScope(
            supervisor.background, self.id, for_one_cell=self._is_for_one_cell
        )
        observed = settings.learner.for_session(
            self.id, is_anonymous=self._is_anonymous, group=self._type_group
        )
        dispatcher = Dispatcher(
            catalog=self._catalog,
            middleware=settings.middleware,
            threads=supervisor.threads,
            lock=state.exclusive_lock,
            tracing=Tracing(
                None if self._is_anonymous else self.id,
                self._catalog.layout.exec_name,
                content=settings.trace_content,
            ),
            limits=self.limits,
            approver=settings.approver,
            reads=state.reads,
            masks=state.masks,
            expose_errors=settings.expose_errors,
            observed=observed,
        )
        shown = observed.shown if observed else None
        return Conversation(
            id=self.id,
            deps=self._deps,
            limits=self.limits,
            dispatcher=dispatcher,
            storage=settings.storage,
            claims=supervisor.claims,
            history=supervisor.history,
            listener=self._listener,
            event_kinds=self._event_kinds,
            random_bytes=self._random_bytes,
            virtual_clock=self._virtual_clock,
            resources=resources,
            scope=SessionScope(
                self.limits.max_value_bytes,
                resources,
                self._catalog.may_define,
                shown,
                state.reads.all,
                self._is_past_known,
            ),
            state=state,
            is_for_one_cell=self._is_for_one_cell,
        )

    def _check_allowed_names(self) -> None:
        """A warning only, since a provider may yet supply the name."""
        for name in self._allowed_names:
            tool = self._catalog.find(name)
            if name != SEARCH_TOOL and not (tool and tool.name == name):
                others = self._settings.catalog.available().values()
                guess = nearest(name, [other.name for other in others])
                advice = f" Did you mean {guess!r}?" if guess else ""
                log.warning("allow has %r, which is the name of no tool.%s", name, advice)

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This session is closed. Open another with runtime.session(id).")

    async def _exec(self, source: str, call_id: str | None, *, may_yield: bool) -> CellResult:
        supervisor, conversation = await self._start()
        try:
            request = read_request(source, self.limits)
        except Refused as refused:
            conversation.dispatcher.tracing.refused(call_id, source, refused.error)
            result = refusal("", refused.error, refused.reason)
            text = source if isinstance(source, str) else None
            if run := conversation.run_without_journal(
                new_cell_id(), call_id or new_id("exec"), text
            ):
                run.end("failed", result)
                await run.saved()
            return result
        cell = supervisor.begin(conversation, request, call_id)
        return await _first_poll(supervisor, cell, request.yield_seconds if may_yield else None)


async def _first_poll(supervisor: Supervisor, cell: Cell, seconds: float | None) -> CellResult:
    """If it is cancelled, nobody has the cell's id, so the cell must not go on."""
    try:
        return await _poll(supervisor, cell, seconds, cell.request.max_output_tokens)
    except BaseException:
        await cell.conversation.state.end_cells([cell.id])
        raise


async def _poll(
    supervisor: Supervisor, cell: Cell, seconds: float | None, max_tokens: int, at_least: float = 0
) -> CellResult:
    result = await cell.poll(seconds, max_tokens, at_least)
    if result.status != "running":
        supervisor.forget(cell)
    return result
