"""Answers `exec` and `wait` for many clients, whatever carries their requests."""

import math
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import anyio

from codemode._util.tasks import log
from codemode.cells.result import TextBlock
from codemode.cells.supervisor import new_id
from codemode.formats.neutral import Answer, ModelCall, Spec
from codemode.mcp.gateway.conversations import Conversation, Conversations, Refusal
from codemode.mcp.gateway.description import EXEC, WAIT, listed_specs
from codemode.mcp.gateway.progress import Report
from codemode.mcp.gateway.questions import Question, Response
from codemode.mcp.gateway.rules import Rules
from codemode.mcp.gateway.unread import Unread
from codemode.mcp.gateway.visit import Ask, Visit
from codemode.runtime import Runtime

_STARTING = "Servers are still starting, so nothing was run. Try again."
_HANDLE = "conversation"
_HANDLE_NOTE = f'To load() stored values or reach what still runs, pass exec "{_HANDLE}": "{{}}"'
_HANDLE_SCHEMA = {
    "type": "string",
    "description": "From an earlier result, to reach what it stored or started. Else leave it out.",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Caller:
    """The client, as one request knows it."""

    session: str | None
    """The protocol's session, where there is one."""
    report: Report
    ask: Ask | None
    response: Response | None
    """To the question in which an earlier request ended."""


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
    ) -> None:
        self._runtime, self._rules = runtime, rules
        self._specs = listed_specs(servers, list(filter(rules.permits, tools)), runtime.limits)
        self.conversations = Conversations(
            runtime, capacity=max_conversations, idle_seconds=idle_seconds
        )
        self._started, self._closing = anyio.Event(), anyio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lifetime = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_runtime, lifetime)
            tasks.start_soon(self.conversations.sweep)
            try:
                yield
            finally:
                self._closing.set()
                if not self._started.is_set():
                    lifetime.cancel()
                tasks.cancel_scope.cancel()

    def specs(self, *, with_handle: bool) -> list[Spec]:
        exec_spec, *others = self._specs
        schema = exec_spec.parameters
        if with_handle:
            schema = schema | {"properties": schema["properties"] | {_HANDLE: _HANDLE_SCHEMA}}
        return [replace(exec_spec, parameters=schema), *others]

    async def answer(
        self, name: str, arguments: Mapping[str, Any], caller: Caller
    ) -> Answer | Question:
        call = ModelCall(id=new_id("call"), name=name, input=arguments)
        try:
            conversation = self._conversation_of(caller, call)
        except Refusal as refusal:
            return _refused(call, str(refusal))
        try:
            with conversation.in_use():
                answer = await self._visit(conversation, call, caller)
        finally:
            await conversation.forget_finished()
            # Most cells leave nothing behind, and should not crowd out those that do.
            is_new = name == EXEC and not arguments.get(_HANDLE)
            is_spent = conversation.has_handle and is_new and await conversation.is_empty()
            if is_spent and not conversation.questions:
                self.conversations.end(conversation.key)
        if isinstance(answer, Answer) and conversation.has_handle and not is_spent:
            note = _HANDLE_NOTE.format(conversation.key)
            return replace(answer, content=[*answer.content, TextBlock(note)])
        return answer

    def _conversation_of(self, caller: Caller, call: ModelCall) -> Conversation:
        if call.name not in (EXEC, WAIT):
            raise Refusal(
                f"There is no tool {call.name[:100]!r} here. Call tools from a cell: "
                'send exec {"code": "return await tools.name({})"}.'
            )
        if caller.response:
            return self.conversations.of_question(caller.session, caller.response.token)
        if caller.session is not None:
            return self.conversations.of_client(caller.session)
        if call.name == WAIT:
            return self.conversations.of_cell(call.input.get("cell_id"))
        return self.conversations.of_handle(call.input.get(_HANDLE))

    async def _visit(
        self, conversation: Conversation, call: ModelCall, caller: Caller
    ) -> Answer | Question:
        limits, response = self._runtime.limits, caller.response
        question = response and conversation.questions[response.token]
        cell_id = call.input.get("cell_id") if call.name == WAIT else None
        earlier = conversation.unread.get(question.cell_id if question else str(cell_id))
        seconds = math.inf if limits.yield_seconds is None else limits.yield_seconds
        visit = Visit(
            runtime=self._runtime,
            rules=self._rules,
            conversation=conversation,
            cell=earlier or Unread(limits.max_output_tokens),
            call=call,
            ask=caller.ask,
            deadline=anyio.current_time() + seconds,
        )
        answer: Answer | Question
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(visit.cell.progress.send, caller.report)
            with anyio.move_on_after(max(seconds, 5)):
                await self._started.wait()
            if not self._started.is_set():
                answer = _refused(call, _STARTING)
            elif question and response:
                answer = await visit.resume(question, response.verdicts)
            else:
                answer = await visit.run()
            tasks.cancel_scope.cancel()
        return answer

    async def _keep_runtime(self, lifetime: anyio.CancelScope) -> None:
        """One task starts it and closes it, since a provider may hold a task group open."""
        with lifetime:
            async with self._runtime:
                self._started.set()
                names = [tool.name for tool in self._runtime.session().tools().values()]
                for pattern in self._rules.unused(names):
                    log.warning("The pattern %r matches no tool. Check its spelling.", pattern)
                await self._closing.wait()


def _refused(call: ModelCall, message: str) -> Answer:
    return Answer(call, [TextBlock(message)], is_error=True)
