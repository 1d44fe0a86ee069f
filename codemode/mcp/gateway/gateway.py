"""Answers `exec` and `wait` for many clients, whatever carries their requests."""

import math
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import anyio

from codemode import Limits, Runtime, StorageError, TextBlock
from codemode._core.catalog.catalog import Layout
from codemode._core.catalog.description import HOW_TO_SEARCH, in_mode
from codemode._core.catalog.names import alias_of
from codemode._core.formats.neutral import Answer, ModelCall, Spec
from codemode._core.formats.offer import _direct_spec, cell_specs
from codemode._core.hosting import Conversations, Refusal
from codemode._core.interface import Host, new_id
from codemode._core.util.tasks import log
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
from codemode.mcp.gateway.relay import Elicit, ReportProgress
from codemode.mcp.gateway.rules import Question, Response, Rules
from codemode.mcp.relay import Unanswered

if TYPE_CHECKING:
    from codemode.mcp.gateway.passthrough import Passthrough

EXEC, WAIT = "exec", "wait"
STDIO = "stdio"
"""The session of the one client on a pipe."""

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
- `CSV.parse`/`stringify`, `YAML.parse`, `XML.parse`, `HTML.text`/`tables`, \
`HTML.select(html, css)`."""
_YIELDING = "\nA long cell gives you its cell ID: pass that to `wait`."
_SERVERS = "\n\nServers, whose tools are named `<server>__<tool>`: "
_TOOLS = "\n\nTools: "

_STARTING = "Servers are still starting, so nothing was run. Try again."
_LEFT_OVER = (
    "Note: these cells were unfinished when the gateway last stopped: {}. "
    "`wait` carries one on, or terminates it."
)
_OUTPUT_LOST = (
    "Note: the gateway restarted, so what this cell printed before that is not shown. "
    "Once it has ended, recall().output has all of it."
)
_EXPIRED = (
    "This conversation was idle, and its stored values, variables and cells are gone, so nothing "
    "was run. Send the call again to begin a new one."
)
_MAX_REMEMBERED = 100_000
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
        passthrough: "Passthrough",
        names: Names,
        keep_variables: bool = False,
    ) -> None:
        self._runtime, self._rules, self.passthrough = runtime, rules, passthrough
        self._names = names
        self._is_durable = Host(runtime).state(STDIO).is_durable
        self._catalog = Host(runtime).catalog_with((), keep_variables=keep_variables)
        hidden = self._catalog.for_model_alone()
        tools = [name for name in tools if rules.permits(name) and name not in hidden]
        self._specs = listed_specs(servers, tools, runtime.limits, keep_variables=keep_variables)
        self._lists_late = bool(rules.direct or not servers)
        """Whether the list of tools waits for the start. A slow server holds up only `direct`."""
        self.idle_seconds = idle_seconds
        self._holding: dict[str, bool] = {}
        """The protocol's sessions that have held something, which must not vanish unnoticed.

        It is false for one that has nothing to lose but what it has read, which `after` goes by.
        """
        self._remembers_all = True
        # A newcomer never ends another client's cell or process.
        self.conversations = Conversations[ClientConversation](max_conversations, evict_busy=False)
        self._started, self._closing = anyio.Event(), anyio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        lifetime = anyio.CancelScope(shield=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._keep_runtime, lifetime)
            tasks.start_soon(self.conversations.expire_idle, self.idle_seconds)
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

    def end_session(self, session: str) -> None:
        self._holding.pop(session, None)
        self.conversations.end(session)

    async def answer(
        self, name: str, arguments: Mapping[str, Any], caller: Caller
    ) -> Answer | Question | Forwarded:
        if caller.session is None and name == WAIT and isinstance(arguments.get("cell_id"), str):
            cell_id, handle = parted(arguments["cell_id"])
            arguments = {**arguments, "cell_id": cell_id, _HANDLE: handle or arguments.get(_HANDLE)}
        call = ModelCall(id=new_id("call"), name=name, input=arguments)
        is_direct = name not in (EXEC, WAIT)
        if (self._is_durable or is_direct) and not await self.ready():
            return _refused(call, _STARTING)
        # A tool's own arguments may be named as ours are, and must choose no conversation.
        ours = replace(call, input={}) if is_direct else call
        try:
            notes = await self._restore(caller, ours) if self._is_durable else []
            conversation = self._conversation_of(caller, ours)
        except Refusal as refusal:
            return _refused(call, str(refusal))
        try:
            async with self.conversations.using(conversation):
                answer = await self._handle(conversation, call, caller)
                await self._note_holding(conversation, caller.session)
        finally:
            # Most cells leave nothing behind, and should not crowd out those that do.
            is_new = name != WAIT and not (ours.input.get(_HANDLE) or notes)
            is_spent = conversation.has_handle and is_new and await conversation.is_empty()
            if is_spent and not conversation.questions:
                self.conversations.end(conversation.key)
        if not isinstance(answer, Answer):
            return answer
        if conversation.has_handle and not (is_spent or is_direct):
            notes.append(_HANDLE_NOTE.format(conversation.key))
        return replace(answer, content=[*answer.content, *map(TextBlock, notes)])

    async def _note_holding(self, conversation: ClientConversation, session: str | None) -> None:
        if session is None or session == STDIO or self._holding.get(session):
            return
        with suppress(StorageError):  # The call's result must still reach its caller.
            if not await conversation.is_empty():
                self._holding[session] = True
        if len(self._holding) > _MAX_REMEMBERED:
            del self._holding[next(iter(self._holding))]
            self._remembers_all = False

    async def _restore(self, caller: Caller, call: ModelCall) -> list[str]:
        """Bring back from storage what this call refers to. Give notes for the model."""
        runtime, response, notes = self._runtime, caller.response, []
        given = response.cell_id if response else str(call.input.get("cell_id") or "")
        cell_id, key = parted(given[:200])
        if caller.session == STDIO:
            key, session_id = STDIO, await self._names.session_of_pipe()
        elif caller.session is None:
            key = session_id = key or str(call.input.get(_HANDLE) or "")
            if cell_id and not key and not any(cell_id in c.unfinished for c in self.conversations):
                key = session_id = await self._names.handle_of(cell_id)
            if not (key and (self.conversations.get(key) or await self._names.is_stored(key))):
                return []
        else:
            return []  # An HTTP session ends with the process.
        if key == STDIO and not self.conversations.get(key) and call.name == EXEC and not response:
            session = runtime.session(session_id)
            paused = [str(each.cell_id) for each in await session.pending()]
            if cells := list(dict.fromkeys([*await session.interrupted(), *paused]))[:10]:
                notes.append(_LEFT_OVER.format(", ".join(cells)))
        conversation = self.conversations.get(key) or self._begin(key, session_id, key != STDIO)
        is_ours = conversation.has_handle or caller.session == STDIO
        if is_ours and cell_id and await conversation.state.has_cell(cell_id):
            unread = UnreadCell(runtime.limits.max_output_tokens, key)
            conversation.unfinished.setdefault(cell_id, unread)
            if response and response.token not in conversation.questions:
                asked = Question(cell_id=cell_id, parts=None, round=1, token=response.token)
                conversation.add_question(asked)
                notes.append(_OUTPUT_LOST)
        return notes

    def _conversation_of(self, caller: Caller, call: ModelCall) -> ClientConversation:
        if call.name not in (EXEC, WAIT) and not self._is_direct(call.name):
            raise Refusal(
                f"There is no tool {call.name[:100]!r} here. Call tools from a cell: "
                'send exec {"code": "return await tools.name({})"}.'
            )
        if caller.response:
            return self._by_question(caller.session, caller.response.token)
        if caller.session is not None:
            return self._by_session(caller.session)
        if call.name == WAIT:
            return self._by_cell(str(call.input.get("cell_id")))
        return self._by_handle(call.input.get(_HANDLE))

    def _begin(
        self, key: str, session_id: str | None = None, has_handle: bool = False
    ) -> ClientConversation:
        # A model can leave its handle out, and an HTTP session can outlive its conversation.
        is_known = not has_handle and self._remembers_all and key not in self._holding
        return self.conversations.add(
            ClientConversation(
                self._runtime, key, session_id, has_handle=has_handle, is_past_known=is_known
            )
        )

    def _by_session(self, session: str) -> ClientConversation:
        if found := self.conversations.get(session):
            return found
        if self._holding.get(session):
            self._holding[session] = False
            raise Refusal(_EXPIRED)
        conversation = self._begin(session)
        if self._catalog.approval_rules():
            self._holding[session] = False
        return conversation

    def _by_handle(self, handle: object) -> ClientConversation:
        """A call with no handle begins a conversation. A client can never choose its handle."""
        if handle is None or handle == "":
            handle = self._names.new_handle()
            return self._begin(handle, handle, has_handle=True)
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
                tasks.start_soon(work.relay.reports.send, caller.report)
                answer = await self._attend(work, caller, asked.round if asked else 0)
                tasks.cancel_scope.cancel()
        except BaseException:
            await work.aclose()
            raise
        return conversation.add_question(answer) if isinstance(answer, Forwarded) else answer

    async def _attend(
        self, work: Work, caller: Caller, rounds: int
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
                return Forwarded(question, work, rounds + 1)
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
            async with self.conversations.using(conversation):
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
                for conversation in self.conversations:
                    for asked in list(conversation.questions.values()):
                        if isinstance(asked, Forwarded):
                            await asked.work.aclose()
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
