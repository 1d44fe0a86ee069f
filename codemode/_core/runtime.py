"""The tools and the workers, shared by every conversation."""

from collections.abc import Iterable
from contextlib import AsyncExitStack, nullcontext, suppress
from datetime import datetime
from typing import Any, Final, Literal, Self, TypeAlias, Unpack, get_args

import anyio

from codemode._core.calls.approval import Approver
from codemode._core.calls.reads import check_patterns
from codemode._core.catalog.catalog import Allow, Catalog, Layout
from codemode._core.catalog.ranking import Ranker, Ranking
from codemode._core.catalog.toolsets import Providers, ToolSet
from codemode._core.cells.events import EventChoice, Listener
from codemode._core.cells.supervisor import Supervisor
from codemode._core.history.notebook import show_in_notebooks
from codemode._core.history.record import Record
from codemode._core.history.store import Filters
from codemode._core.history.stored import History
from codemode._core.journal.as_record import find_records
from codemode._core.journal.inbox import Inbox, InterruptedCell
from codemode._core.learning.learner import Learner, LearnTypes
from codemode._core.limits import Limits, overlay
from codemode._core.results import CellResult
from codemode._core.sandbox.host.pool import FULL_ISOLATION, WorkerPool
from codemode._core.schema.typescript.declare import declare
from codemode._core.session import Session, Settings
from codemode._core.storage import storage_at
from codemode._core.storage.base import StorageError
from codemode._core.storage.claims import GRACE_SECONDS
from codemode._core.storage.pages import PAGE_SIZE, Page
from codemode._core.tools.call import Approval, Middleware
from codemode._core.tools.function import ToolLike
from codemode._core.tools.provider import Provider
from codemode._core.tools.tool import ErrorTypes, error_types
from codemode._core.util.tasks import LoopOwner

Isolation: TypeAlias = Literal["best", "full", "spawn"]

_CLOSED = "This runtime is closed. Use it inside its `async with` block."
_OTHER_LOOP = (
    "This Runtime is in use on another event loop. Give each loop a Runtime of its own, or share "
    "one codemode.sync.Runtime among threads."
)

show_in_notebooks()


class Runtime:
    """Runs cells against a set of tools. Use it with `async with`, or call `aclose`.

    Args:
        tools: Functions, and `Tool`s.
        providers: Sources of tools that come and go. A registered tool wins over theirs.
        limits: What each cell may use. The fields that it leaves out have their defaults.
        middleware: Each `async (call, ctx, next)` wraps every call. The first is outermost.
        isolation: "best" takes what this system offers. "full" refuses to start with less than
            forked workers under seccomp. "spawn" takes the fallback for other systems.
        approver: `(approval, ctx)` is asked about each call that needs approval, and gives `True`,
            or a reason for denial. Without one, the cell pauses.
        storage: "sqlite:///path.db" or "postgresql://...". By default, memory.
        exec_name, wait_name: What the model calls the two tools. Yours cannot have these names.
        trace_content: Whether OpenTelemetry spans hold code, arguments, results and error text.
        expose_errors: Exception types whose message the model may read, for tools that list none.
        history: Whether each cell and direct call leaves a record in `storage`, and how.
        search: A ranker for `tool_search` in place of BM25 alone: `codemode.search.Semantic()`.
        learn_types: Infer result types from real results, for tools that declare none. With `True`
            each session has its own. With "shared", every session sees all the others' field names.
    """

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        providers: Iterable[Provider] = (),
        limits: Limits | None = None,
        middleware: Iterable[Middleware] = (),
        isolation: Isolation = "best",
        approver: Approver | None = None,
        storage: str | None = None,
        exec_name: str = "exec",
        wait_name: str = "wait",
        trace_content: bool = False,
        expose_errors: ErrorTypes = (),
        history: bool | History = False,
        search: Ranker | None = None,
        learn_types: LearnTypes = False,
    ) -> None:
        if isolation not in get_args(Isolation):
            raise ValueError(f"isolation is one of {get_args(Isolation)}, not {isolation!r}.")
        middleware = tuple(middleware)
        if not all(map(callable, middleware)):
            raise TypeError("A middleware is an async function of (call, ctx, next).")
        if approver is not None and not callable(approver):
            raise TypeError("An approver is a function of (approval, ctx).")
        if not isinstance(history, bool | History):
            raise TypeError(f"history is True, False or a History, not {history!r}.")
        self._history = History() if history is True else history or None
        defaults = Limits.model_construct()  # They need no check.
        self.limits: Final = overlay(defaults, limits)
        self._isolation = isolation
        self._providers = Providers(providers)
        layout = Layout(exec_name=exec_name, wait_name=wait_name).within(self.limits)
        registered = ToolSet.registered(tools, layout.reserved_names)
        self._catalog = Catalog(registered, self._providers.tool_sets, layout, Ranking(search))
        self._supervisor: Supervisor | None = None
        self._is_started = self._is_closed = False
        self._loop = LoopOwner()
        self._settings = Settings(
            catalog=self._catalog,
            limits=self.limits,
            middleware=middleware,
            trace_content=trace_content,
            expose_errors=error_types(expose_errors, "a Runtime"),
            storage=(opened := storage_at(storage)),
            approver=approver,
            open_sessions=set(),
            learner=Learner(opened, learn_types),
            supervisor=self._start,
        )

    @property
    def description(self) -> str:
        """The text of the `exec` tool. It is fixed once the providers have started."""
        return self._catalog.description.text

    @property
    def isolation(self) -> frozenset[str]:
        """The protections in force, once the runtime has started.

        Always "process", "rlimits" and "cpu_timer"; on Linux, "parent_death"; and with full
        isolation, "fork" and "seccomp".
        """
        if self._supervisor is None or not self._is_started:
            raise RuntimeError("Isolation is known once the runtime has started: use `async with`.")
        return self._supervisor.pool.isolation

    def declarations(self) -> str:
        """One `.d.ts` text for all the tools known now, deferred ones too.

        Of learned result types, it has only those that every session may see.
        """
        observed, tools = self._settings.learner.shared, self._catalog.available()
        return declare(observed.all_shown(tools) if observed else tools)

    def supports_parallel(self, name: str) -> bool:
        """Whether direct calls to this tool may overlap with others."""
        tool = self._catalog.find(name)
        return tool is not None and tool.concurrency == "parallel"

    def session(
        self,
        id: str | None = None,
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
    ) -> Session:
        """Open a conversation. The same id is the same conversation; others share nothing.

        Args:
            id: The conversation's name, which you choose. By default it is random.
            deps: What handlers find in `ToolContext.deps`.
            allow: Names, or a predicate of a name. The other tools are hidden everywhere.
            providers: For this session alone, after the runtime's own.
            limits: The fields that it sets replace the runtime's.
            on_event: Hears of calls, output and `notify` as they happen. Sync or async.
            events: With "all", it also hears of a cell's start and end, and of a call's pause.
            seed: For tests: makes the randomness of this session's cells repeatable.
            virtual_clock: For tests: each cell starts at this time, and its timers take none.
            keep_variables: Whether top-level variables and functions last from cell to cell.
            share_types: Sessions with the same name here, such as a tenant's, share learned types.
        """
        return Session(
            self._settings,
            id,
            deps=deps,
            allow=allow,
            providers=providers,
            limits=limits,
            on_event=on_event,
            events=events,
            seed=seed,
            virtual_clock=virtual_clock,
            keep_variables=keep_variables,
            share_types=share_types,
        )

    async def run(self, source: str, *, deps: Any = None) -> CellResult:
        """Run one cell to its end, in a session of its own. It never yields."""
        session = Session(self._settings, None, deps=deps, for_one_cell=True)
        try:
            return await session._exec(source, None, may_yield=False)
        finally:
            await session.aclose()
            storage = self._settings.storage
            patience = anyio.move_on_after(GRACE_SECONDS) if storage.is_durable else nullcontext()
            with suppress(StorageError), patience:  # Or it expires.
                await storage.delete(session.id)

    async def pending(
        self,
        *,
        session_prefix: str = "",
        tool: str | None = None,
        after: str | None = None,
        limit: int = PAGE_SIZE,
    ) -> Page[Approval]:
        """The approvals that every session awaits, on any replica, the oldest cell's first.

        Args:
            session_prefix: Only those of sessions whose id begins so, such as one tenant's.
            tool: Only those of the tool of this name.
            after, limit: The `next` of the page before, and the most approvals to give.
        """
        inbox = Inbox(self._settings.storage, (await self._start()).claims)
        return await inbox.pending(after, limit, session_prefix, tool)

    async def interrupted(
        self, *, after: str | None = None, limit: int = PAGE_SIZE
    ) -> Page[InterruptedCell]:
        """Every session's cells whose host died, or let go of them, oldest first."""
        supervisor = await self._start()
        return await Inbox(self._settings.storage, supervisor.claims).interrupted(
            after, limit, self._catalog
        )

    async def history(self, **filters: Unpack[Filters]) -> Page[Record]:
        """The records of every session's cells and direct calls, oldest first.

        Args:
            status: Only those that have it now.
            tool: Only those that called the tool of this name.
            since, until: Only those that began at `since` or later, and before `until`.
            newest_first: The other order.
            after, limit: The `next` of the page before, and the most records to give.
        """
        return await find_records((await self._start()).history, None, filters)

    async def aclose(self) -> None:
        """End every cell and call, close the providers, and stop the workers."""
        self._is_started, self._is_closed = False, True
        async with AsyncExitStack() as steps:  # Last first, and each whatever the others raise.
            steps.push_async_callback(self._providers.aclose)
            steps.push_async_callback(self._settings.storage.aclose)
            steps.push_async_callback(self._settings.learner.aclose)
            steps.push_async_callback(self._catalog.ranking.aclose)
            if self._supervisor:
                self._supervisor.close()
                steps.push_async_callback(self._supervisor.closed)
            for session in self._settings.open_sessions:
                steps.push_async_callback(session.aclose)

    def __enter__(self) -> Self:
        raise TypeError("Use `async with Runtime(...)`, or `with codemode.sync.Runtime(...)`.")

    def __exit__(self, *exception: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    async def __aenter__(self) -> Self:
        self._is_closed = False
        if not self._loop.claim(is_busy=False):  # Before the `try`, which would close it.
            raise RuntimeError(_OTHER_LOOP)
        try:
            await self._start()
        except BaseException:
            await self.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _new_pool(self) -> WorkerPool:
        """The testing kit overrides this, to keep one launcher for many runtimes."""
        required = FULL_ISOLATION if self._isolation == "full" else frozenset()
        return WorkerPool(fork=self._isolation != "spawn", required=required)

    def _own_supervisor(self) -> Supervisor:
        supervisor = self._supervisor
        if (
            supervisor is None
            or (supervisor.is_closed and not self._is_closed)
            or not supervisor.is_ours
        ):
            if supervisor:
                supervisor.close()
            if supervisor and not supervisor.is_ours:
                self._catalog.ranking.restart()
                self._settings.learner.restart()
            supervisor = self._supervisor = Supervisor(
                self._new_pool(), self.limits, self._settings.storage, self._history
            )
            self._is_started = False
        return supervisor

    async def _start(self) -> Supervisor:
        """Start on first use, and again in a forked copy of the host."""
        if self._is_closed:
            raise RuntimeError(_CLOSED)
        supervisor = self._supervisor
        if not self._loop.claim(is_busy=supervisor is not None and supervisor.is_busy):
            raise RuntimeError(_OTHER_LOOP)
        supervisor = self._own_supervisor()
        if not self._is_started:
            await self._settings.storage.start()
            await supervisor.pool.start()
            if not supervisor.is_closed:
                await self._providers.start()
            if (observed := self._settings.learner.shared) and not supervisor.is_closed:
                await observed.refresh()
            if supervisor.is_closed:  # By another task, which could not release what came later.
                await supervisor.closed()
                await supervisor.pool.aclose()
                if self._is_closed:
                    await self._providers.aclose()
                raise RuntimeError(_CLOSED)
            check_patterns(self._catalog, may_grow=True)
            self._is_started = True
            self._catalog.prepare_search()
        return supervisor
