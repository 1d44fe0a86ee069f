"""Answers `exec` and `wait` for many clients, whatever carries their requests."""

import math
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

import anyio

from codemode._util.tasks import log
from codemode.catalog.catalog import Layout
from codemode.catalog.names import alias_of
from codemode.cells.conversation import new_id
from codemode.cells.result import TextBlock
from codemode.declarations.description import HOW_TO_SEARCH, in_mode
from codemode.formats.neutral import Answer, ModelCall, Spec
from codemode.formats.offer import cell_specs
from codemode.hosting import Conversations, Refusal
from codemode.limits import Limits
from codemode.mcp.gateway.handler import (
    Ask,
    ClientConversation,
    ReportProgress,
    RequestHandler,
    UnreadCell,
)
from codemode.mcp.gateway.rules import Question, Response, Rules
from codemode.runtime import Runtime

EXEC, WAIT = "exec", "wait"

_MAX_CHARACTERS = 2048  # Some clients cut a longer description.

_GUIDE = f"""\
Run a cell: JavaScript that calls the tools below. Only what it prints or returns comes back, \
so do many calls in one cell, and filter the results there. Top-level `await` and `return` work. \
Each cell starts afresh, with no network, files or modules.

Search before you call a tool: {HOW_TO_SEARCH}
```js
for (const t of (await tools.tool_search({{query: "read file"}})).tools) text(t.declaration);
```
- `await tools.name(args)`: a failed call rejects with a `ToolError`.
- `ALL_TOOLS`: `{{name, description, declaration}}` of every tool.
- `text(v)`: print a line. `image(block)`, `audio(block)`: output media.
- `store(key, v)`, `load(key)`: keep a value for later cells.
- `recall(n = 1)`: the nth last cell's `{{value, output, calls}}`, uncut, even if it failed.
- `CSV.parse`/`stringify`, `YAML.parse`, `XML.parse`, `HTML.text`, `HTML.select(html, css)`."""
_YIELDING = "\nA long cell gives you its cell ID: pass that to `wait`."
_SERVERS = "\n\nServers, whose tools are named `<server>__<tool>`: "
_TOOLS = "\n\nTools: "

_STARTING = "Servers are still starting, so nothing was run. Try again."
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
        keep_variables: bool = False,
    ) -> None:
        self._runtime, self._rules = runtime, rules
        tools = list(filter(rules.permits, tools))
        self._specs = listed_specs(servers, tools, runtime.limits, keep_variables=keep_variables)
        self._catalog = runtime._catalog_with((), keep_variables=keep_variables)
        self._idle_seconds = idle_seconds
        # A newcomer never ends another client's cell or process.
        self.conversations = Conversations[ClientConversation](max_conversations, evict_busy=False)
        self._started, self._closing = anyio.Event(), anyio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lifetime = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_runtime, lifetime)
            tasks.start_soon(self.conversations.expire_idle, self._idle_seconds)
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
            async with self.conversations.using(conversation):
                answer = await self._handle(conversation, call, caller)
        finally:
            # Most cells leave nothing behind, and should not crowd out those that do.
            is_new = name == EXEC and not arguments.get(_HANDLE)
            is_spent = conversation.has_handle and is_new and await conversation.is_empty()
            if is_spent and not conversation.questions:
                self.conversations.end(conversation.key)
        if isinstance(answer, Answer) and conversation.has_handle and not is_spent:
            note = _HANDLE_NOTE.format(conversation.key)
            return replace(answer, content=[*answer.content, TextBlock(note)])
        return answer

    def _conversation_of(self, caller: Caller, call: ModelCall) -> ClientConversation:
        if call.name not in (EXEC, WAIT):
            raise Refusal(
                f"There is no tool {call.name[:100]!r} here. Call tools from a cell: "
                'send exec {"code": "return await tools.name({})"}.'
            )
        if caller.response:
            return self._by_question(caller.session, caller.response.token)
        if caller.session is not None:
            return self.conversations.get(caller.session) or self._begin(caller.session)
        if call.name == WAIT:
            return self._by_cell(str(call.input.get("cell_id")))
        return self._by_handle(call.input.get(_HANDLE))

    def _begin(self, key: str, *, has_handle: bool = False) -> ClientConversation:
        return self.conversations.add(ClientConversation(self._runtime, key, has_handle=has_handle))

    def _by_handle(self, handle: object) -> ClientConversation:
        """A call with no handle begins a conversation. A client can never choose its handle."""
        if handle is None or handle == "":
            return self._begin(f"conv_{secrets.token_hex(16)}", has_handle=True)
        found = self.conversations.get(handle) if isinstance(handle, str) else None
        if found is None or not found.has_handle:
            raise Refusal(
                "That conversation is unknown or has expired, so nothing was run. "
                "Leave `conversation` out to begin a new one, with no stored values."
            )
        return found

    def _by_cell(self, cell_id: str) -> ClientConversation:
        """A cell's id is unguessable too, so it serves `wait` as a handle."""
        for conversation in self.conversations:
            if conversation.has_handle and cell_id in conversation.unfinished:
                return conversation
        raise Refusal(
            "Unknown cell ID: no such cell was found. It may have been read to its end, or have "
            'expired. Send {"cell_id": "..."}, with the ID of a running cell.'
        )

    def _by_question(self, session: str | None, token: str) -> ClientConversation:
        """With no session, the token identifies the client: only the one that was asked has it."""
        for each in self.conversations:
            is_theirs = each.has_handle if session is None else each.key == session
            if is_theirs and token in each.questions:
                return each
        raise Refusal(
            "The question that this answers is unknown or has expired, so the answer ran nothing. "
            "Calls that the cell made before it asked may have taken effect."
        )

    async def _handle(
        self, conversation: ClientConversation, call: ModelCall, caller: Caller
    ) -> Answer | Question:
        limits, response = self._runtime.limits, caller.response
        question = response and conversation.questions[response.token]
        cell_id = call.input.get("cell_id") if call.name == WAIT else None
        earlier = conversation.unfinished.get(question.cell_id if question else str(cell_id))
        seconds = math.inf if limits.yield_seconds is None else limits.yield_seconds
        handler = RequestHandler(
            catalog=self._catalog,
            limits=limits,
            rules=self._rules,
            conversation=conversation,
            cell=earlier or UnreadCell(limits.max_output_tokens),
            call=call,
            ask=caller.ask,
            deadline=anyio.current_time() + seconds,
        )
        answer: Answer | Question
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(handler.cell.progress.send, caller.report)
            with anyio.move_on_after(max(seconds, 5)):
                await self._started.wait()
            if not self._started.is_set():
                answer = _refused(call, _STARTING)
            elif question and response:
                answer = await handler.resume(question, response.verdicts)
            else:
                answer = await handler.run()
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
                await self.conversations.aclose()


def _refused(call: ModelCall, message: str) -> Answer:
    return Answer(call, [TextBlock(message)], is_error=True)


def listed_specs(
    servers: Sequence[str], tools: Sequence[str], limits: Limits, *, keep_variables: bool = False
) -> list[Spec]:
    """From names alone, so that a slow server never holds up the list of tools."""
    layout = Layout(exec_name=EXEC, wait_name=WAIT).within(limits)
    text = in_mode(_GUIDE, keeps_variables=keep_variables)
    text += _YIELDING if layout.can_yield else ""
    kept_for_tools = min(len(_listing(_TOOLS, tools, _MAX_CHARACTERS)), 200)
    text += _listing(_SERVERS, servers, _MAX_CHARACTERS - len(text) - kept_for_tools)
    text += _listing(_TOOLS, tools, _MAX_CHARACTERS - len(text))
    return cell_specs(layout, text)


def _listing(heading: str, names: Sequence[str], room: int) -> str:
    """As many names as fit in `room` characters, and a count of the rest."""
    if not names:
        return ""
    names = sorted(map(alias_of, names))
    if len(whole := f"{heading}{', '.join(names)}.") <= room:
        return whole
    rest = "and {} more, which search finds."
    room -= len(rest.format(len(names)))
    text, left_out = heading, 0
    for name in names:
        if len(longer := f"{text}{name}, ") <= room:
            text = longer
        else:
            left_out += 1
    return text + rest.format(left_out)
