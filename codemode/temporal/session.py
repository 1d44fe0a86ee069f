"""The client's side: a session whose cells run as workflows, from any process or workflow."""

import json
import os
import re
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import replace
from datetime import timedelta
from typing import Any, Final, NamedTuple, Self, Unpack, cast

from temporalio import workflow
from temporalio.client import (
    Client,
    WithStartWorkflowOperation,
    WorkflowFailureError,
    WorkflowUpdateFailedError,
)
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError

from codemode import Approval, CellError, CellResult, Limits, Plan, StorageError
from codemode._core.catalog.catalog import Catalog, Layout
from codemode._core.catalog.toolsets import ToolSet
from codemode._core.formats.offer import cell_specs
from codemode._core.formats.turn import CallRouter, Reply, Result
from codemode._core.formats.vendors import Format, vendor_of
from codemode._core.interface import (
    Claims,
    Decisions,
    Refused,
    ResumeOptions,
    StoredCells,
    new_id,
    read_cell_id,
    read_request,
    refusal,
)
from codemode._core.limits import overlay
from codemode._core.tools import values
from codemode.temporal import codec
from codemode.temporal.messages import CELL, CLOSED, DESCRIBE, CellStart, Options, digest
from codemode.temporal.rpc import NotFound, until_taken, update_with_start, with_retries
from codemode.temporal.storage import SessionStorage

EVENTS_PER_RUN = 10_000

_DEFAULTS = Limits()
_DESCRIBE_SECONDS = 30
_MAX_KEY_CHARACTERS = 2048
_MAX_NAME_CHARACTERS = 100_000
_CELL_ID = re.compile(r"c[0-9a-f]{16}")
_REUSED = (
    "This call's id was used before, for another cell. Nothing was run. "
    "On Temporal, each call of a session needs an id of its own."
)


class _Described(NamedTuple):
    text: str
    layout: Layout
    limits: Limits


class TemporalSession:
    """One conversation, whose cells run on the workers of `task_queue`.

    `description`, `specs` and `limits` come from a worker, so they need `async with`.

    Args:
        id: The same id on the same task queue is the same conversation.
        deps_key: A small JSON value from which a worker builds `deps`. It is saved in the history.
        allow: The names of the tools that its cells can use.
        limits: The fields that it sets replace the runtime's.
        keep_variables: Whether top-level variables and functions last from cell to cell.
        heartbeat_seconds: How long a host may be silent before it is taken for dead.
    """

    def __init__(
        self,
        client: Client,
        id: str,
        *,
        task_queue: str,
        deps_key: Any = None,
        allow: Iterable[str] | None = None,
        limits: Limits | None = None,
        keep_variables: bool = False,
        heartbeat_seconds: float = 10,
    ) -> None:
        self.id: Final = id
        self._client, self._task_queue = client, task_queue
        self._options = _options(id, deps_key, allow, limits, keep_variables, heartbeat_seconds)
        self._storage = SessionStorage(client, task_queue)
        no_tools = Catalog(ToolSet(()), (), Layout(exec_name="exec", wait_name="wait"))
        no_history: Any = None  # Only a termination would write to it.
        storage: Any = self._storage
        self._stored = StoredCells(storage, Claims(), id, _DEFAULTS, no_tools, no_history)
        self._described: _Described | None = None

    @property
    def description(self) -> str:
        """The text of the `exec` tool."""
        return self._known().text

    @property
    def limits(self) -> Limits:
        """Those in force, which are lower than the runtime's where Temporal needs that."""
        return self._known().limits

    def specs(self, format: Format, *, freeform: bool = True) -> list[Any]:
        """The `tools` of a request: `exec`, then `wait`."""
        text, layout, _ = self._known()
        return vendor_of(format).write_specs(cell_specs(layout, text, freeform=freeform))

    async def respond(
        self, format: Format, output: Any, *, results: Mapping[str, Result] | None = None
    ) -> Reply:
        """Run the `exec` and `wait` calls in a model's output, as `Session.respond` does."""
        vendor = vendor_of(format)
        await self.__aenter__()
        # With no tools in its catalog, the router makes no direct call.
        router = CallRouter(cast("Any", self), Catalog(ToolSet(()), (), self._known().layout))
        return await router.respond(vendor, output, results or {})

    async def exec(self, source: str, *, call_id: str | None = None) -> CellResult:
        """Run a cell. One `call_id` is one cell, however often it is sent.

        Cancelling this leaves the cell running.
        """
        try:
            start = _cell_start(self._options, source, call_id or new_id("exec"))
        except Refused as refused:
            return refusal("", refused.error)
        result, source_digest = await self._request(start.cell_id, "exec", {}, start)
        if source_digest != digest(start.source):
            return refusal("", CellError("script", _REUSED))
        return result

    async def wait(
        self,
        cell_id: str,
        *,
        yield_seconds: float | None = None,
        at_least: float = 0,
        max_output_tokens: int | None = None,
        terminate: bool = False,
    ) -> CellResult:
        """Give a cell's output and calls since its last result, or its end."""
        arguments = {
            "yield_seconds": yield_seconds,
            "at_least": at_least,
            "max_output_tokens": max_output_tokens,
            "terminate": terminate,
        }
        return (await self._request(cell_id, "wait", arguments))[0]

    async def resume(self, cell_id: str, **decisions: Unpack[ResumeOptions]) -> CellResult:
        """Decide a paused cell's approvals. A grant, settle or retry is refused."""
        try:
            made = Decisions(**decisions)
        except Refused as refused:
            return refusal(cell_id, refused.error, refused.reason)
        if made.grant or made.settle or made.retry:
            return _unsupported(cell_id, "grant, settle and retry are")
        arguments = {"approve": made.approve, "deny": made.deny, "edit": made.edit, "by": made.by}
        return (await self._request(cell_id, "resume", arguments))[0]

    async def plan(self, cell_id: str) -> Plan:
        """Give only the pending approvals, since no forecast is made on Temporal."""
        approvals = [each for each in await self.pending() if each.cell_id == cell_id]
        return Plan(approvals=approvals, reason="On Temporal, no approval is foreseen.")

    async def undo(
        self, cell_id: str, *, by: str | None = None, retry: Iterable[str] = ()
    ) -> CellResult:
        """Refuse, since a cell's workflow closes when it ends."""
        return _unsupported(cell_id, "undo is")

    async def pending(self) -> list[Approval]:
        """The approvals that this session's paused cells await, oldest first."""
        approvals = await self._stored.pending()
        cells = {str(approval.cell_id) for approval in approvals}
        still_open = {id for id in cells if await self._storage.is_open(self.id, id)}
        return [approval for approval in approvals if approval.cell_id in still_open]

    async def __aenter__(self) -> Self:
        if self._described is None:
            try:
                answer = await with_retries(self._describe)
            except WorkflowFailureError as error:
                raise StorageError(
                    f"No worker described the tools in {_DESCRIBE_SECONDS} seconds. Start one "
                    f"with CodeModePlugin on the task queue {self._task_queue!r}, or see its log."
                ) from error
            text, (exec_name, wait_name), fields = json.loads(answer)
            limits = Limits(**{name: fields[name] for name in fields.keys() & Limits.model_fields})
            layout = Layout(exec_name=exec_name, wait_name=wait_name).within(limits)
            self._described = _Described(text, layout, limits)
        return self

    async def __aexit__(self, *exception: object) -> None:
        """Its cells go on, since they belong to Temporal."""

    def _known(self) -> _Described:
        if self._described is None:
            raise RuntimeError("A worker has yet to describe the tools: use `async with session`.")
        return self._described

    def _describe(self) -> Awaitable[str]:
        return self._client.execute_workflow(
            DESCRIBE,
            self._options,
            id=f"codemode/{new_id('describe')}",
            task_queue=self._task_queue,
            execution_timeout=timedelta(seconds=_DESCRIBE_SECONDS),
        )

    async def _request(
        self, cell_id: str, method: str, arguments: dict[str, Any], start: CellStart | None = None
    ) -> tuple[CellResult, str]:
        cell_id = read_cell_id(cell_id)
        id = "exec" if start else os.urandom(8).hex()
        request = (
            id,
            values.encode([method, arguments])[1].decode(),
            bool(arguments.get("terminate")),
        )
        handle = self._client.get_workflow_handle(
            codec.workflow_id(self._task_queue, self.id, cell_id)
        )

        def send() -> Awaitable[str]:
            if start is None:
                return handle.execute_update("request", args=request, id=id)
            operation: WithStartWorkflowOperation[Any, str] = WithStartWorkflowOperation(
                CELL,
                start,
                id=handle.id,
                task_queue=self._task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            )
            return update_with_start(self._client, operation, "request", *request, id=id)

        try:
            if not _CELL_ID.fullmatch(cell_id):
                raise NotFound
            try:
                while not (answer := await until_taken(send)):
                    pass  # The workflow has continued as new.
            except (NotFound, WorkflowAlreadyStartedError, WorkflowUpdateFailedError):
                answer = CLOSED
            if answer == CLOSED:
                answer = await with_retries(handle.result)
                if any(map(arguments.get, ("approve", "deny", "edit"))):
                    return await self._decided_late(cell_id, arguments), ""
        except NotFound:
            message = f"Unknown cell ID {cell_id!r}: no such cell was found in this session."
            return refusal(cell_id, CellError("script", message), "unknown_cell"), ""
        except WorkflowFailureError as error:
            message = f"The workflow of cell {cell_id} was stopped or failed: {error.cause}"
            raise StorageError(message) from error
        result, source_digest = codec.read_answer(answer)
        if any(a.input is None or not a.source for a in result.approvals):  # They did not fit.
            whole = {approval.id: approval for approval in await self.pending()}
            approvals = [whole.get(approval.id, approval) for approval in result.approvals]
            result = replace(result, approvals=approvals)
        return result, source_digest

    async def _decided_late(self, cell_id: str, decisions: dict[str, Any]) -> CellResult:
        """No host is left to compare these with the decisions that the cell had, so do it here."""
        try:
            result = await self._stored.claim(cell_id, Decisions(**decisions))
        except Refused as refused:
            if refused.reason != "tool_changed":
                return refusal(cell_id, refused.error, refused.reason)
            message = f"Cell {cell_id} has ended, without this edit. Nothing was run."
            return refusal(cell_id, CellError("script", message), "bad_request")
        assert isinstance(result, CellResult)
        return result


async def exec_in_workflow(
    source: str,
    *,
    session_id: str,
    task_queue: str | None = None,
    deps_key: Any = None,
    allow: Iterable[str] | None = None,
    limits: Limits | None = None,
    keep_variables: bool = False,
) -> CellResult:
    """From a workflow of your own, run a cell to its end as a child workflow.

    If it pauses, this waits while a `TemporalSession` with the same id decides its approvals.
    The options are those of `TemporalSession`, and `task_queue` is by default this workflow's.
    """
    options = _options(
        session_id, deps_key, allow, limits, keep_variables, Options.heartbeat_seconds
    )
    task_queue = task_queue or workflow.info().task_queue
    try:
        start = _cell_start(options, source, f"exec_{workflow.uuid4().hex}")
    except Refused as refused:
        return refusal("", refused.error)
    id = codec.workflow_id(task_queue, session_id, start.cell_id)
    answer = await workflow.execute_child_workflow(CELL, start, id=id, task_queue=task_queue)
    return codec.read_answer(answer)[0]


def _options(
    id: str,
    deps_key: Any,
    allow: Iterable[str] | None,
    limits: Limits | None,
    keep_variables: bool,
    heartbeat_seconds: float,
) -> Options:
    if not (isinstance(id, str) and id):
        raise TypeError(f"A session's id is a string that is not empty, not {id!r}.")
    names = list(allow) if isinstance(allow, Iterable) and not isinstance(allow, str) else None
    if allow is not None and (names is None or not all(isinstance(name, str) for name in names)):
        raise TypeError("allow is a list of names here, since it has to travel to the workers.")
    if len(json.dumps([id, names])) > _MAX_NAME_CHARACTERS:
        raise ValueError(
            f"The session's id and allow are over {_MAX_NAME_CHARACTERS:,} characters, and travel "
            "with every call. Serve these tools on a task queue of their own, with no allow."
        )
    advice = "It is saved in the history: send a small id, and build deps from it on the worker."
    try:
        if len(json.dumps(deps_key)) > _MAX_KEY_CHARACTERS:
            raise ValueError(f"deps_key is over {_MAX_KEY_CHARACTERS:,} characters. {advice}")
    except TypeError as error:
        raise TypeError(f"deps_key must be JSON. {advice}") from error
    if not heartbeat_seconds >= 2:
        raise ValueError(f"heartbeat_seconds is 2 or more, not {heartbeat_seconds!r}.")
    changes = (
        overlay(_DEFAULTS, limits).model_dump(include=limits.model_fields_set) if limits else {}
    )
    return Options(id, deps_key, names, changes, bool(keep_variables), heartbeat_seconds)


def _cell_start(options: Options, source: str, call_id: str) -> CellStart:
    limits = codec.within_ceilings(_DEFAULTS.model_copy(update=options.limits), has_database=True)
    cell_id = codec.cell_id_of(options.session_id, call_id)
    return CellStart(options, cell_id, call_id, read_request(source, limits).source, EVENTS_PER_RUN)


def _unsupported(cell_id: str, what: str) -> CellResult:
    message = f"{what} not available on Temporal: use a Runtime with storage. Nothing was run."
    return refusal(cell_id, CellError("script", message))
