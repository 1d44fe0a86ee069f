"""`exec` for LangChain and LangGraph."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import takewhile
from typing import Any, Self, Unpack
from weakref import WeakValueDictionary

from codemode import Block, Middleware, TextBlock, Tool, ToolContext
from codemode._core.formats.neutral import Answer, ModelCall, Spec, get, only_text
from codemode._core.formats.offer import _direct_spec, offer
from codemode._core.interface import CALLS_MADE, list_calls
from codemode._core.util.extras import needs_extra
from codemode.integrations._adapter import Adapter, Options, Resume, T, Verdict
from codemode.integrations._conversations import Identity, Unnamed, has_earlier_turns, named_in
from codemode.integrations._loops import RuntimeLoop
from codemode.integrations._nesting import Final, Run, calling

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.runnables.config import merge_configs
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.graph import START, StateGraph
    from langgraph.prebuilt import ToolNode, ToolRuntime
    from langgraph.runtime import Runtime
    from langgraph.store.memory import InMemoryStore
    from langgraph.types import Command

    from codemode.integrations._langchain_calls import CellCalls, NestedTools
    from codemode.integrations._langchain_graph import (
        Caller,
        CellState,
        Channels,
        Progress,
        Write,
        channels_of,
        command_of,
        handoff_of,
    )
    from codemode.integrations._langchain_rules import Rule, Rules, RunLimits

__all__ = ["CodeMode"]

_MAX_RUNS = 1024
_ONLY_IN_CELLS = "Call this only from a cell."
_REPORT = "codemode_report"

_node = ContextVar[ToolNode | None]("codemode_tool_node", default=None)


class _CellTool(StructuredTool):
    """`exec` or `wait`. It notes which node calls it, since that has the agent's middleware."""

    def invoke(self, *arguments: Any, **keywords: Any) -> Any:
        _node.set(calling("ToolNode"))
        return super().invoke(*arguments, **keywords)

    async def ainvoke(self, *arguments: Any, **keywords: Any) -> Any:
        _node.set(calling("ToolNode"))
        return await super().ainvoke(*arguments, **keywords)


class _Outbox(list[Write]):
    """A thread's writes that wait for a reply. It lasts as long as any cell that may add to it."""


class _RunState:
    """What the calls of `exec` and `wait` in one agent run share.

    A run can survive an error that `exec` raises: middleware may retry the call or show the model
    the error, and a checkpoint may be resumed. None of these may repeat the cell's calls.
    """

    def __init__(self) -> None:
        self.run_limits = RunLimits()
        self.answered: set[Hashable] = set()
        self._stopped: dict[Hashable, tuple[Run, BaseException]] = {}
        self._untold: Hashable = None

    def note_stop(self, attempt: Hashable, run: Run, error: BaseException) -> None:
        self._stopped[attempt] = run, error
        if sum(call.status != "not_started" for call in run.calls) > 1:  # More than what failed.
            self._untold = attempt

    def reason_to_refuse(self, attempt: Hashable, runtime: object) -> str | None:
        if (stopped := self._stopped.get(attempt) or self._stopped.get(self._untold)) is None:
            return None
        run, error = stopped
        if run.context is runtime and isinstance(error, Exception):
            raise error  # A retry in place gets the error that it is retrying.
        self._untold = None
        reason = f"This call was not run, as a cell has been stopped by {type(error).__name__}."
        calls = list_calls(CALLS_MADE, run.calls) or ["Its calls may have taken effect."]
        return "\n".join([reason, *calls, "Send a cell that does only what is left."])


class CodeMode(Adapter):
    """Turns tools into `exec` and `wait`: give `.tools` to `create_agent` or a `ToolNode`.

    Use it with `async with`, or with `with` around the blocking `invoke` and `stream`.

    Args:
        middleware: The agent's own. What wraps the agent's calls is found without this, but an
            `after_model` hook is not. A plain function is codemode's middleware, and goes outside.
        exec_only: The agent's middleware that is to see only `exec`, and no call in a cell.
        conversation: Gives the conversation's id. The default is `thread_id`. Without that, a run
            goes on with the conversation that its messages belong to.
        **options: Those of `Runtime`, such as `storage` and `approver`; a session's `on_event`,
            `events` and `keep_variables`; and `max_conversations`, the most to remember (1,000).
    """

    def __init__(
        self,
        tools: Iterable[BaseTool | Tool | Callable[..., Any]],
        *,
        middleware: Sequence[Rule | Middleware] = (),
        exec_only: Sequence[Rule] = (),
        conversation: Callable[[ToolRuntime[Any, Any]], Hashable] | None = None,
        **options: Unpack[Options],
    ) -> None:
        ours = [each for each in middleware if not isinstance(each, AgentMiddleware)]
        super().__init__(tools := list(tools), ours, **options)
        theirs = [m for m in middleware if isinstance(m, AgentMiddleware) and m not in exec_only]
        self._rules_with = partial(Rules, theirs, list(exec_only))
        self._nested = NestedTools([tool for tool in tools if not isinstance(tool, Tool)])
        self._catalog = self._catalog_with(self._nested.for_cells(self._rules_with()))
        self._outboxes = WeakValueDictionary[Hashable, _Outbox]()
        self._conversation = conversation
        self._state_of = lru_cache(_MAX_RUNS)(lambda conversation, run: _RunState())
        self._loop = RuntimeLoop(self._runtime, self._describe_again)
        self.tools: list[BaseTool] = list(
            map(self._expose, offer(self._catalog, (), freeform=False))
        )
        self.tools += self._final_tools()

    def close(self) -> None:
        """The blocking form of `aclose`."""
        self._loop.close(self._end_conversations)

    async def aclose(self) -> None:
        await self._loop.aclose(self._end_conversations)

    def __enter__(self) -> Self:
        self._loop.choose(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        if self._catalog.providers:
            await self._loop.run(super().__aenter__)
        return self

    async def _on_own_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return await self._loop.run(work)

    def _describe_again(self) -> None:
        self.tools[0].description = self._catalog.description.text

    def _read_decision(self, decision: Any) -> Verdict:
        match decision:
            case {"type": "approve"}:
                return Verdict()
            case {"type": "edit", "edited_action": {"name": str(name), "args": dict(arguments)}}:
                return Verdict(edit=arguments, tool=name)
            case {"type": "reject"}:
                return Verdict(denial=decision.get("message") or "")
        raise ValueError(
            'A decision on a call in a cell has the type "approve", "reject", or "edit" with the '
            f"name and args of an edited_action. It cannot be {decision!r:.200}."
        )

    def _allows_edits(self, tool: str) -> bool:
        reviews = self._rules_with().reviews(tool)
        return all("edit" in review["allowed_decisions"] for review in reviews)

    def _final_tools(self) -> Iterator[BaseTool]:
        """A run ends on a message from a `return_direct` tool, so the agent must have these."""
        for name, tool in self._catalog.available().items():
            if tool.final and tool.name in self._nested.by_name:
                yield self._nested.by_name[tool.name]
            elif tool.final and tool.callers == "cell":
                yield self._expose(Spec(name, _ONLY_IN_CELLS, {"type": "object", "properties": {}}))
            elif tool.final:
                yield self._expose(_direct_spec(self._catalog, name, freeform=False))

    def _expose(self, spec: Spec) -> BaseTool:
        async def answer(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
            caller = asyncio.get_running_loop()
            work = partial(self._on_call, spec.name, arguments, runtime, _node.get(), caller)
            return await self._on_own_loop(work)

        def block(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
            work = partial(self._on_call, spec.name, arguments, runtime, _node.get(), None)
            return self._loop.block_on(work)

        return _CellTool(
            name=spec.name,
            description=spec.description,
            args_schema=spec.parameters,
            func=block,
            coroutine=answer,
            return_direct=bool((tool := self._catalog.find(spec.name)) and tool.final),
        )

    def _check(self, rules: Rules, channels: Channels) -> None:
        rules.check_graph(channels)
        for name in rules.tool_names:
            if name not in self._nested.by_name and self._catalog.find(name):
                raise ValueError(
                    f"The agent's middleware names {name!r}, which is not a LangChain tool, so "
                    "the rule would not hold. Use that tool's own `approval`, or our middleware."
                )

    def _key_of(self, runtime: ToolRuntime[Any, Any], run: object) -> Hashable:
        if self._conversation:
            return self._conversation(runtime)
        outputs = (m.response_metadata.get(_REPORT, m.content) for m in self._outputs(runtime))
        thread = _thread_of(runtime.config)
        return thread or self._ids.for_run(run, lambda: named_in(outputs) or Unnamed())

    def _outputs(self, runtime: ToolRuntime[Any, Any]) -> Iterator[ToolMessage]:
        names = self._catalog.layout.reserved_names
        messages = (each for each in _messages(runtime) if isinstance(each, ToolMessage))
        return (m for m in messages if m.name in names or _REPORT in m.response_metadata)

    def _hides_past(self, runtime: ToolRuntime[Any, Any]) -> bool:
        first = next(self._outputs(runtime), None)
        opening = list(takewhile(lambda message: message is not first, _messages(runtime)))
        is_summary = any(get(get(m, "additional_kwargs"), "lc_source") for m in opening)
        return is_summary or has_earlier_turns(
            "user" if isinstance(m, HumanMessage) else get(m, "type") for m in opening
        )

    async def _on_call(
        self,
        name: str,
        arguments: Any,
        runtime: ToolRuntime[Any, Any],
        node: ToolNode | None,
        caller: Caller,
    ) -> ToolMessage | Command[Any]:
        channels, rules = channels_of(runtime), self._rules_with(node, caller)
        self._check(rules, channels)
        responses = _responses_of_run(runtime)
        first, last = (responses[0], responses[-1]) if responses else (None, None)
        # A run has no id here. The model's first call in it is an object that no other run has.
        key = self._key_of(runtime, first or runtime)
        state = self._state_of(key, _id_of(first or runtime))
        outbox = self._outboxes.setdefault((key, _thread_of(runtime.config)), _Outbox())
        call = ModelCall(id=runtime.tool_call_id, name=name, input=arguments)
        attempt = _id_of(last or runtime), call.id
        if reason := state.reason_to_refuse(attempt, runtime):
            return self._reply(Answer(call, [TextBlock(reason)], True), None, outbox, channels)
        progress = Progress(runtime, arguments, caller)
        begun_cell, writes = await progress.read()
        outbox += writes
        state.run_limits.update(runtime)
        seen = CellState(runtime.state, channels, outbox, progress)
        calls = CellCalls(self._nested, runtime, rules, seen, state.run_limits)
        run = Run(self._catalog, calls, runtime, None if begun_cell else progress.save)
        run.needs_agent = self._nested.writes or (rules.may_write and progress.is_saved)
        run.may_yield = not (run.needs_agent or rules.may_write or rules.limits or rules.wrappers)
        if isinstance(key, Unnamed):
            run.hides_past = partial(self._hides_past, runtime)
        try:
            answer = await self._answer(key, call, run, begun_cell)
        except BaseException as error:
            if run.has_called:
                state.note_stop(attempt, run, error)
            raise
        finally:
            seen.is_kept = False
        state.answered.add(attempt)
        # Two tools of one step may not write the same key, so the last of ours writes the counts.
        names = [tool.name for tool in self.tools if isinstance(tool, _CellTool)]
        ours = [each["id"] for each in _unanswered(last, runtime) if each["name"] in names]
        if all((attempt[0], id) in state.answered for id in ours):
            outbox += (each for each in state.run_limits.changes(runtime) if each[0] in channels)
        return self._reply(answer, run.final, outbox, channels)

    def _reply(
        self, answer: Answer, final: Final | None, outbox: list[Write], channels: Channels
    ) -> ToolMessage | Command[Any]:
        """Give the answer, with the writes to the state that are waiting."""
        text = only_text(answer.content)
        message = ToolMessage(
            list(map(_for_model, answer.content)) if text is None else text,
            name=answer.call.name,
            tool_call_id=answer.call.id,
            status="error" if answer.is_error else "success",
        )
        # The agent goes by the message's name, and stops at that of a `return_direct` tool.
        stops = {self._catalog.find(t.name): t.name for t in self.tools if t.return_direct}
        layout = self._catalog.layout
        report = message.content if message.name in layout.reserved_names else ""
        if final and (name := stops.get(self._catalog.find(final.tool))):
            message.name, message.content, message.artifact = name, final.text, final.value
            message.response_metadata[_REPORT] = report
        elif message.name in stops.values():  # It failed or paused, and the model must hear that.
            message.name, message.response_metadata[_REPORT] = layout.exec_name, report
        writes, outbox[:] = outbox[:], []
        if handoff := handoff_of(writes, message):
            return handoff
        return command_of([("messages", [message]), *writes], channels) if writes else message

    async def _within_run(
        self, agent: Any, context: Any, key: Hashable, resume: Resume[T], *, config: Any = None
    ) -> T:
        bound = (each.bound for each in agent.nodes.values() if isinstance(each.bound, ToolNode))
        node = next((each for each in bound if self.tools[0].name in each.tools_by_name), None)
        rules = self._rules_with(node, asyncio.get_running_loop())
        rules = self._rules_with(node, None) if rules.needs_blocking else rules
        self._check(rules, agent.channels)
        is_thread = self._conversation is None and isinstance(key, str)
        config = merge_configs(
            agent.config, {"configurable": {"thread_id": key} if is_thread else {}}, config
        )
        thread, saved = _thread_of(config), None
        if agent.checkpointer and thread:
            # Every checkpointer has the blocking methods, but not every one has the async.
            saved = await asyncio.to_thread(agent.get_state, config)
        elif self._nested.writes:
            raise TypeError(
                "A tool returns a Command, which would have no state to update. Give the agent a "
                "checkpointer, and resume the thread's id as conversation or in config."
            )
        state = (saved and saved.values) or {"messages": []}
        channels = {
            name: each.from_checkpoint(state[name]) if name in state else each
            for name, each in agent.channels.items()
        }
        outbox, run_limits = list[Write](), RunLimits()

        async def work(runtime: ToolRuntime[Any, Any]) -> T:
            run_limits.update(runtime)
            seen = CellState(state, channels, outbox)
            seen.is_kept = saved is not None
            calls = CellCalls(self._nested, runtime, rules, seen, run_limits)
            needs_agent = seen.is_kept and (self._nested.writes or rules.may_write)
            try:
                return await resume(Run(self._catalog, calls, runtime, needs_agent=needs_agent))
            finally:
                seen.is_kept = False
                outbox.extend(each for each in run_limits.changes(runtime) if each[0] in channels)

        try:
            return await _in_graph(work, state, context, agent.store, config, agent.context_schema)
        finally:
            if saved and outbox:
                await asyncio.to_thread(agent.update_state, config, command_of(outbox, channels))


async def _in_graph(
    work: Callable[[ToolRuntime[Any, Any]], Awaitable[T]],
    state: Any,
    context: Any,
    store: Any,
    config: Any = None,
    context_schema: Any = None,
) -> T:
    """Run `work` in a graph of one node, where `get_runtime` and the like find what they need."""

    async def node(_: Any, config: RunnableConfig, runtime: Runtime[Any]) -> dict[str, T]:
        given = ToolRuntime(state, runtime.context, config, runtime.stream_writer, None, store)
        return {"result": await work(given)}

    graph: Any = StateGraph(dict, context_schema=context_schema)
    graph = graph.add_node("cell", node).add_edge(START, "cell")
    output = await graph.compile(store=store, checkpointer=False).ainvoke(
        {}, config, context=context
    )
    result: T = output["result"]
    return result


def _standalone(tool: BaseTool | Callable[..., Any]) -> list[Tool]:
    """A tool with no agent around it. `ctx.deps` is its context, and its store starts empty."""
    nested, store = NestedTools([tool]), InMemoryStore()
    (declared,) = nested.for_cells(Rules())

    async def handle(arguments: Any, ctx: ToolContext) -> Any:
        def call(runtime: ToolRuntime[Any, Any]) -> Awaitable[Any]:
            rules, state = (
                Rules(caller=asyncio.get_running_loop()),
                CellState(runtime.state, {}, []),
            )
            calls = CellCalls(nested, runtime, rules, state, RunLimits())
            return calls(declared.name, arguments, ctx, True)

        return await _in_graph(call, {"messages": []}, ctx.deps, store)

    return [declared.alone(handle)]


def _messages(runtime: ToolRuntime[Any, Any]) -> list[Any]:
    state = runtime.state
    return state if isinstance(state, list) else get(state, "messages") or []


def _responses_of_run(runtime: ToolRuntime[Any, Any]) -> list[AIMessage]:
    """The model's messages with calls since the user's last message, oldest first."""
    responses = []
    for message in reversed(_messages(runtime)):
        if isinstance(message, HumanMessage):
            break
        if isinstance(message, AIMessage) and message.tool_calls:
            responses.append(message)
    return responses[::-1]


def _unanswered(response: AIMessage | None, runtime: ToolRuntime[Any, Any]) -> list[Any]:
    """The calls of the last response, but for those that middleware has already answered."""
    answered = set()
    for message in reversed(_messages(runtime)):
        if response and message is response:
            return [call for call in response.tool_calls if call["id"] not in answered]
        answered.add(get(message, "tool_call_id"))
    return []


def _id_of(message: object) -> Hashable:
    return getattr(message, "id", None) or Identity(message)


def _thread_of(config: Any) -> str:
    thread = config.get("configurable", {}).get("thread_id")
    return "" if thread is None else str(thread)


def _for_model(block: Block) -> str | dict[str, Any]:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    return {"type": "image", "base64": block.data, "mime_type": block.mime_type}
