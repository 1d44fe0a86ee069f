"""The worker's side: the activities that run cells and calls on a `Runtime`."""

import asyncio
import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import wraps
from typing import Any
from weakref import WeakValueDictionary

import anyio
from temporalio import activity, workflow
from temporalio.client import WorkflowHandle, WorkflowHistoryEventFilterType
from temporalio.common import VersioningBehavior
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.plugin import SimplePlugin
from temporalio.service import RPCError
from temporalio.worker import Worker, WorkerConfig, WorkflowRunner
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner

from codemode import Limits, Runtime, StorageError
from codemode._core.interface import Dispatch, Host, Runner, cut_off, record
from codemode._core.limits import overlay
from codemode._core.util.tasks import log, unwrapped
from codemode.temporal import codec, messages
from codemode.temporal.attempt import CellSession
from codemode.temporal.cell_workflow import CellWorkflow
from codemode.temporal.channel import Channel
from codemode.temporal.messages import Attempt, AttemptEnd, CallOrder, Options
from codemode.temporal.session_workflow import DescribeWorkflow, SessionWorkflow
from codemode.temporal.storage import CellStorage, SessionStorage

_CELLS_SUFFIX = messages.CELLS_QUEUE.format("")
_HEARTBEAT = timedelta(seconds=1)
_WORKFLOWS: dict[type, str] = {
    CellWorkflow: messages.CELL,
    SessionWorkflow: messages.SESSION,
    DescribeWorkflow: messages.DESCRIBE,
}


class CodeModePlugin(SimplePlugin):
    """Makes a `temporalio.worker.Worker` run cells and their calls on `runtime`.

    Args:
        deps: Builds what handlers find in `ToolContext.deps` from a session's `deps_key`, for
            each call. Sync or async. Without it, they find the key itself.
        task_queues: For a tool's name, the task queue of its calls. A worker with this plugin
            must serve that queue.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        deps: Callable[[Any], Any] | None = None,
        task_queues: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(runtime, Runtime):
            raise TypeError(f"CodeModePlugin takes an async codemode.Runtime, not {runtime!r}.")
        self._runtime, self._deps, self._task_queues = runtime, deps, dict(task_queues or {})
        self._cell_locks: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        super().__init__(
            "codemode",
            activities=[self._run_call, self._describe],
            workflows=list(_WORKFLOWS),
            workflow_runner=_passing_through,
        )

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        if config["task_queue"].endswith(_CELLS_SUFFIX):  # A client's plugins reach our worker too.
            return config
        config = super().configure_worker(config)
        if (deployment := config.get("deployment_config")) and deployment.use_worker_versioning:
            config["workflows"] = [_upgrading(each) for each in config["workflows"]]
        return config

    async def run_worker(self, worker: Worker, next: Callable[[Worker], Awaitable[None]]) -> None:
        if worker.task_queue.endswith(_CELLS_SUFFIX):
            return await next(worker)
        await Host(self._runtime).start()
        for name in self._task_queues:
            if Host(self._runtime).catalog.find(name) is None:
                log.warning("task_queues has %r, which is the name of no tool.", name)
        async with Worker(
            worker.client,
            task_queue=messages.CELLS_QUEUE.format(worker.task_queue),
            activities=[self._run_cell],
            max_concurrent_activities=self._runtime.limits.max_live_cells,
            max_heartbeat_throttle_interval=_HEARTBEAT,
            deployment_config=worker.config(active_config=True).get("deployment_config"),
        ):
            return await next(worker)

    def _settings(self, options: Options) -> dict[str, Any]:
        """The arguments of a session."""
        limits = overlay(self._runtime.limits, Limits(**options.limits))
        has_database = Host(self._runtime).storage.is_durable
        return {
            "allow": None if options.allow is None else frozenset(options.allow).__contains__,
            "limits": codec.within_ceilings(limits, has_database=has_database),
            "keep_variables": options.keep_variables,
        }

    @activity.defn(name=messages.DESCRIBE)
    async def _describe(self, options: Options) -> str:
        settings = self._settings(options)
        settings["allow"] = options.allow  # As a list, a misspelt name in it gets its warning.
        async with self._runtime.session(options.session_id, **settings) as session:
            names = Host.catalog_of(session).layout.reserved_names
            return json.dumps([session.description, names, session.limits.model_dump()])

    @activity.defn(name=messages.RUN_CALL)
    async def _run_call(self, order: CallOrder) -> str:
        call, prior, ordinal = codec.read_call(order.call)
        async with _heartbeats():
            try:
                deps = self._deps(order.options.deps_key) if self._deps else order.options.deps_key
                deps = await deps if inspect.isawaitable(deps) else deps
            except Exception:
                log.exception("The deps of call %r could not be built", call.id)
                record(call, panic := cut_off("aborted"))
                return codec.write_outcome(call, panic, ())
            # It is never closed, since that would end what the call has left running.
            settings = self._settings(order.options)
            host, id = Host(self._runtime), order.options.session_id
            # Other workers have run the session's other calls, so `after` always asks.
            session = host.session(
                id, catalog=host.catalog, deps=deps, is_past_known=False, **settings
            )
            conversation = await Host.conversation_of(session)
            is_resumed = prior.decision is not None or activity.info().attempt > 1
            ctx = conversation.context(order.cell_id, call.id, is_resumed, ordinal)
            dispatch = Dispatch(conversation.dispatcher, call, ctx, prior=prior)
            runner = Runner[Dispatch](1, None)
            runner.open()
            runner.submit(dispatch)
            try:
                async with anyio.create_task_group() as watching:
                    watching.start_soon(_when_workflow_closes, runner.cancel)
                    await runner.join()
                    watching.cancel_scope.cancel()
            finally:
                await runner.aclose()
        return codec.write_outcome(call, dispatch.outcome, dispatch.decisions)

    @activity.defn(name=messages.RUN_CELL)
    async def _run_cell(self, attempt: Attempt) -> AttemptEnd:
        client, handle = activity.client(), _own_workflow()
        queue = activity.info().task_queue.removesuffix(_CELLS_SUFFIX)
        try:
            # An earlier attempt on this host must have let go of the cell.
            async with _heartbeats(), self._cell_locks.setdefault(handle.id, anyio.Lock()):
                channel, shared = Channel(handle, attempt.epoch), Host(self._runtime).settings
                storage = await CellStorage.open(
                    channel, attempt, SessionStorage(client, queue), shared.storage
                )
                settings = self._settings(attempt.start.options)
                session = CellSession(shared, attempt, channel, storage, **settings)
                return await session.serve(self._task_queues)
        except Exception as caught:
            if isinstance(error := unwrapped(caught), ApplicationError):
                raise
            if not isinstance(error, StorageError):
                log.exception("Cell %s failed in the host", attempt.start.cell_id)
                raise ApplicationError(repr(error), non_retryable=True) from None
            raise ApplicationError(repr(error), category=ApplicationErrorCategory.BENIGN) from None


@asynccontextmanager
async def _heartbeats() -> AsyncIterator[None]:
    """A quick activity sends none."""
    loop, seconds = asyncio.get_running_loop(), _HEARTBEAT.total_seconds() / 2
    timer: asyncio.TimerHandle

    def beat() -> None:
        nonlocal timer
        activity.heartbeat()
        timer = loop.call_later(seconds, beat)

    timer = loop.call_later(seconds, beat)
    try:
        yield
    except asyncio.CancelledError:
        if (details := activity.cancellation_details()) and not details.cancel_requested:
            # Its workflow has closed or its worker is stopping. The SDK would log a traceback.
            raise ApplicationError("Stopped.", category=ApplicationErrorCategory.BENIGN) from None
        raise
    finally:
        timer.cancel()


def _own_workflow() -> WorkflowHandle[Any, Any]:
    info, client = activity.info(), activity.client()
    return client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)


async def _when_workflow_closes(act: Callable[[], None]) -> None:
    """A heartbeat's answer would say so too, but the worker sends one only every few seconds."""
    await anyio.sleep(_HEARTBEAT.total_seconds() / 2)
    only_the_end = WorkflowHistoryEventFilterType.CLOSE_EVENT
    with suppress(RPCError):
        async for _ in _own_workflow().fetch_history_events(
            wait_new_event=True, event_filter_type=only_the_end, skip_archival=True
        ):
            act()


def _upgrading(base: Any) -> Any:
    """Give our workflow the behaviour that Worker Versioning needs, and other workers refuse.

    It upgrades, since every release replays it, and a session would pin its version for a month.
    """
    if base not in _WORKFLOWS:
        return base

    @wraps(base.run)
    async def run(self: object, start: object) -> object:
        return await base.run(self, start)

    behavior = VersioningBehavior.AUTO_UPGRADE
    define = workflow.defn(name=_WORKFLOWS[base], sandboxed=False, versioning_behavior=behavior)
    return define(type(base.__name__, (base,), {"run": run, "__module__": base.__module__}))


def _passing_through(runner: WorkflowRunner | None) -> WorkflowRunner:
    """Let a user's workflow import `exec_in_workflow`."""
    assert runner
    if not isinstance(runner, SandboxedWorkflowRunner):
        return runner
    return replace(runner, restrictions=runner.restrictions.with_passthrough_modules("codemode"))
