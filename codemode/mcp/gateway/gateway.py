"""Answers `exec` and `wait` for many clients, whatever carries their requests."""

import math
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import anyio

from codemode import Runtime, TextBlock
from codemode._core.formats.neutral import Answer, ModelCall, Spec
from codemode._core.formats.offer import _direct_spec
from codemode._core.hosting import Refusal
from codemode._core.interface import Host, new_id
from codemode._core.util.tasks import log
from codemode.mcp.gateway.clients import STDIO as STDIO
from codemode.mcp.gateway.clients import Clients
from codemode.mcp.gateway.description import EXEC, WAIT, listed_specs
from codemode.mcp.gateway.handler import (
    MAX_ROUNDS,
    Ask,
    ClientConversation,
    Forwarded,
    RequestHandler,
    UnreadCell,
    Work,
)
from codemode.mcp.gateway.names import Names, parted
from codemode.mcp.gateway.passthrough import Passthrough
from codemode.mcp.gateway.relay import Elicit, ReportProgress
from codemode.mcp.gateway.rules import Question, Response, Rules, new_token
from codemode.mcp.relay import Unanswered

_STARTING = "Servers are still starting, so nothing was run. Try again."
_NO_SUCH_TOOL = (
    "There is no tool {!r} here. Call tools from a cell: "
    'send exec {{"code": "return await tools.name({{}})"}}.'
)
_HANDLE = "conversation"
_HANDLE_NOTE = f'To reach what this cell stored, kept or started, pass exec "{_HANDLE}": "{{}}"'
_HANDLE_SCHEMA = {
    "type": "string",
    "description": "From an earlier result, to reach what it stored or started. Else leave it out.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """The client, as one request knows it."""

    session: str | None
    """The protocol's session, where there is one."""
    report: ReportProgress
    ask: Ask | None
    elicit: Elicit | None
    """`None` where the protocol can ask only by ending the request."""
    modes: Collection[str]
    """The kinds of question that it takes: "form", "url"."""
    response: Response | None
    """The verdicts on a question that an earlier request gave as its result."""


class Gateway:
    """Takes a runtime that has not started, so that clients are served while it does.

    `servers` and `tools` are the names for its description.
    """

    def __init__(
        self,
        runtime: Runtime,
        *,
        servers: Sequence[str],
        tools: Sequence[str],
        rules: Rules,
        max_conversations: int,
        idle_seconds: float,
        passthrough: Passthrough,
        names: Names,
        keep_variables: bool = False,
    ) -> None:
        self._runtime, self._rules, self.passthrough = runtime, rules, passthrough
        self._catalog = Host(runtime).catalog_with((), keep_variables=keep_variables)
        hidden = self._catalog.for_model_alone()
        tools = [name for name in tools if rules.permits(name) and name not in hidden]
        self._specs = listed_specs(servers, tools, runtime.limits, keep_variables=keep_variables)
        self._lists_late = bool(rules.direct or not servers)
        """Whether the list of tools waits for the start. A slow server holds up only `direct`."""
        self.idle_seconds = idle_seconds
        self.clients = Clients(runtime, names, max_conversations, self._catalog)
        self._started, self._closing = anyio.Event(), anyio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lifetime = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_runtime, lifetime)
            tasks.start_soon(self.clients.conversations.expire_idle, self.idle_seconds)
            try:
                yield
            finally:
                self._closing.set()
                if not self._started.is_set():
                    lifetime.cancel()
                tasks.cancel_scope.cancel()

    async def specs(self, *, with_handle: bool) -> list[Spec]:
        exec_spec, *others = self._specs
        schema = exec_spec.parameters
        if with_handle:
            schema = schema | {"properties": schema["properties"] | {_HANDLE: _HANDLE_SCHEMA}}
        if self._lists_late:
            await self.ready()
        names = (
            self._catalog.every_name() if self._rules.direct else self._catalog.for_model_alone()
        )
        for name in sorted(set(names)):
            if self._is_direct(name):
                try:
                    others.append(_direct_spec(self._catalog, name, freeform=False))
                except ValueError as error:
                    log.warning("%s", error)
        return [replace(exec_spec, parameters=schema), *others]

    def _is_direct(self, name: str) -> bool:
        tool = self._catalog.find(name)
        return tool is not None and self._rules.is_direct(tool)

    async def ready(self) -> bool:
        """Wait for the servers to start, for about as long as a client would."""
        seconds = self._runtime.limits.yield_seconds
        with anyio.move_on_after(None if seconds is None else max(seconds, 5)):
            await self._started.wait()
        return self._started.is_set()

    async def answer(
        self, name: str, arguments: Mapping[str, Any], caller: Caller
    ) -> Answer | Question | Forwarded:
        is_direct, handle, cell_id = name not in (EXEC, WAIT), None, None
        # A tool's own arguments may be named as ours are, and must choose no conversation.
        if not is_direct:
            handle = arguments.get(_HANDLE)
        if name == WAIT:
            cell_id = str(arguments.get("cell_id"))
            if caller.session is None and (own := parted(cell_id))[1]:
                cell_id, handle = own
                arguments = {**arguments, "cell_id": cell_id}
        call = ModelCall(id=new_id("call"), name=name, input=arguments)
        if (self.clients.are_stored or is_direct) and not await self.ready():
            return _refused(call, _STARTING)
        if is_direct and not self._is_direct(name):
            return _refused(call, _NO_SUCH_TOOL.format(name[:100]))
        try:
            async with self.clients.visit(
                caller.session, handle, cell_id, caller.response
            ) as visit:
                answer = await self._handle(visit.conversation, call, caller)
        except Refusal as refusal:
            return _refused(call, str(refusal))
        if not isinstance(answer, Answer):
            return answer
        if visit.conversation.has_handle and not (visit.is_spent or is_direct):
            visit.notes.append(_HANDLE_NOTE.format(visit.conversation.key))
        return replace(answer, content=[*answer.content, *map(TextBlock, visit.notes)])

    async def _handle(
        self, conversation: ClientConversation, call: ModelCall, caller: Caller
    ) -> Answer | Question | Forwarded:
        response = caller.response
        asked = conversation.questions[response.token] if response else None
        if isinstance(asked, Forwarded):
            assert response
            for result in response.results.values():
                asked.question.settle(result)
            work = asked.work
        else:
            work = self._start_work(conversation, call, caller, asked)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(work.relay.send, caller.report)
                answer = await self._attend(conversation, work, caller, asked.round if asked else 0)
                tasks.cancel_scope.cancel()
        except BaseException:
            await work.aclose()
            raise
        return conversation.add_question(answer) if isinstance(answer, Forwarded) else answer

    async def _attend(
        self, conversation: ClientConversation, work: Work, caller: Caller, rounds: int
    ) -> Answer | Question | Forwarded:
        """Wait for its outcome, and put the servers' questions to the user meanwhile."""
        may_ask = rounds < MAX_ROUNDS or self._runtime.limits.yield_seconds is None
        while (outcome := work.outcome()) is None:
            if not (may_ask and (question := work.relay.question)):
                await work.relay.changed()
            elif (mode := question.params.get("mode", "form")) not in caller.modes:
                question.settle(Unanswered(f"The user's MCP client has no {mode} elicitation."))
            elif caller.elicit:
                await question.put_to(caller.elicit)
            else:
                return Forwarded(question, work, rounds + 1, new_token(conversation.shown_id("")))
        return outcome

    def _start_work(
        self,
        conversation: ClientConversation,
        call: ModelCall,
        caller: Caller,
        question: Question | None,
    ) -> Work:
        limits, response = self._runtime.limits, caller.response
        cell_id = call.input.get("cell_id") if call.name == WAIT else None
        earlier = conversation.unfinished.get(question.cell_id if question else str(cell_id))
        seconds = math.inf if limits.yield_seconds is None else limits.yield_seconds
        handler = RequestHandler(
            catalog=self._catalog,
            limits=limits,
            rules=self._rules,
            conversation=conversation,
            cell=earlier or UnreadCell(limits.max_output_tokens, conversation.key),
            call=call,
            ask=caller.ask,
            deadline=anyio.current_time() + seconds,
        )

        async def handle() -> Answer | Question:
            async with self.clients.conversations.using(conversation):
                if not await self.ready():
                    return _refused(call, _STARTING)
                if question and response:
                    return await handler.resume(question, response.verdicts)
                return await handler.run()

        work = Work(handler.cell.relay)
        work.start(handle)
        return work

    def _check_patterns(self) -> None:
        is_any_down = not all(each.is_up for each in self.passthrough.connections())
        for pattern in self._rules.unused([*self._catalog.every_name(), *self.passthrough.names()]):
            if pattern in self._rules.ask_after and not is_any_down:
                raise ValueError(f"--ask-after {pattern!r} matches no tool, so it would never ask.")
            log.warning("The pattern %r matches no tool. Check its spelling.", pattern)

    async def _keep_runtime(self, lifetime: anyio.CancelScope) -> None:
        """One task starts it and closes it, since a provider may hold a task group open."""
        with lifetime:
            async with self._runtime:
                self._check_patterns()
                self._started.set()
                await self._closing.wait()
                await self.clients.aclose()


def _refused(call: ModelCall, message: str) -> Answer:
    return Answer(call, [TextBlock(message)], is_error=True)
