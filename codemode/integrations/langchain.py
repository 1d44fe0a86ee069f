"""`exec` for LangChain and LangGraph."""

import asyncio
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from functools import lru_cache, partial
from typing import Any, Self, Unpack

from codemode._util.extras import needs_extra
from codemode.cells.result import Block, CellResult, TextBlock
from codemode.formats.neutral import Answer, ModelCall, Spec, get, only_text
from codemode.integrations._adapter import Adapter, Identity, Options, Resume, T, specs_of
from codemode.integrations._nesting import Run
from codemode.report.render import CALLS_MADE, list_calls
from codemode.sync import _Loop
from codemode.tools.call import Middleware
from codemode.tools.tool import Tool

with needs_extra("langchain"):
    from langchain.agents.middleware import AgentMiddleware
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_core.runnables import RunnableConfig
    from langchain_core.runnables.config import merge_configs
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.graph import START, StateGraph
    from langgraph.prebuilt import ToolRuntime
    from langgraph.runtime import Runtime
    from langgraph.types import Command

    from codemode.integrations._langchain_calls import (
        Allowance,
        NestedTools,
        channels_of,
        run_on,
    )

__all__ = ["CodeMode"]

_MAX_RUNS = 1024
_BUSY_LOOP_SECONDS = 10


class _RunState:
    """What the calls of `exec` and `wait` in one agent run share.

    A run can survive an error that `exec` raises: middleware may retry the call or show the model
    the error, and a checkpoint may be resumed. None of these may repeat the cell's calls.
    """

    def __init__(self) -> None:
        self.allowance = Allowance()
        self.answered: set[Hashable] = set()
        self._stopped: dict[Hashable, Run] = {}
        self._untold: Run | None = None

    def note_stop(self, attempt: Hashable, run: Run) -> None:
        self._stopped[attempt] = run
        if sum(call.status != "not_started" for call in run.calls) > 1:
            self._untold = run

    def reason_to_refuse(self, attempt: Hashable, runtime: object) -> str | None:
        run = self._stopped.get(attempt) or self._untold
        if run is None or run.error is None:
            return None
        if run.context is runtime:  # A retry in place gets the error that it is retrying.
            raise run.error
        self._untold = None
        reason = f"This call was not run, as a cell has been stopped by {type(run.error).__name__}."
        advice = "Send a cell that does only what is left."
        return "\n".join([reason, *list_calls(CALLS_MADE, run.calls), advice])


class CodeMode(Adapter):
    """Turns tools into `exec` and `wait`: give `.tools` to `create_agent` or a `ToolNode`.

    Use it with `async with`, or with `with` around the blocking `invoke` and `stream`.

    Args:
        middleware: The agent's own. It sees only `exec` there, so it guards nested calls here.
            A plain function in the list is codemode's middleware, and goes around the agent's.
        conversation: Gives the conversation's id. The default is `thread_id`, or else the run.
    """

    def __init__(
        self,
        tools: Iterable[BaseTool | Tool | Callable[..., Any]],
        *,
        middleware: Sequence[AgentMiddleware[Any, Any] | Middleware] = (),
        conversation: Callable[[ToolRuntime[Any, Any]], Hashable] | None = None,
        **options: Unpack[Options],
    ) -> None:
        ours = [each for each in middleware if not isinstance(each, AgentMiddleware)]
        super().__init__(tools := list(tools), ours, **options)
        self._nested = NestedTools(
            [tool for tool in tools if not isinstance(tool, Tool)],
            [each for each in middleware if isinstance(each, AgentMiddleware)],
        )
        self._catalog = self._runtime._catalog_with(self._nested.for_cells())
        self._conversation = conversation
        self._state_of = lru_cache(_MAX_RUNS)(lambda conversation, run: _RunState())
        self._loop: asyncio.AbstractEventLoop | None = None  # The one that the runtime is on.
        self._stop_thread: Callable[[], object] | None = None
        self._choosing = threading.Lock()
        self._pid, self._is_closed = os.getpid(), False
        self.tools: list[BaseTool] = list(map(self._expose, specs_of(self._catalog)))

    def close(self) -> None:
        """The blocking form of `aclose`."""
        if self._stop_thread:
            self._block_on(self._conversations.aclose)
            self._stop_thread()
            self._stop_thread = None
        elif self._loop and self._loop.is_running():
            self._block_on(super().aclose)
        else:
            asyncio.run(super().aclose())
        self._loop, self._is_closed = None, True

    async def aclose(self) -> None:
        if self._stop_thread:
            await asyncio.to_thread(self.close)
        elif not self._is_closed:
            await self._on_own_loop(super().aclose)
            self._is_closed = True

    def __enter__(self) -> Self:
        self._choose_loop(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        if self._catalog.providers:
            self._choose_loop(asyncio.get_running_loop())
        return await super().__aenter__()

    def _choose_loop(self, caller: asyncio.AbstractEventLoop | None) -> asyncio.AbstractEventLoop:
        """The runtime lives on its first caller's loop. For a blocking caller, we start one."""
        with self._choosing:
            if self._is_closed:
                raise RuntimeError("This CodeMode is closed. Use it inside its `with` block.")
            # In a forked child, the parent's loop only seems to be running.
            if self._loop is None or not self._loop.is_running() or self._pid != os.getpid():
                self._loop, self._pid = caller or self._start_thread(), os.getpid()
            return self._loop

    def _start_thread(self) -> asyncio.AbstractEventLoop:
        async def running_loop() -> asyncio.AbstractEventLoop:
            return asyncio.get_running_loop()

        thread = _Loop(self._runtime)
        self._stop_thread = weakref.finalize(self, thread.close)
        self._describe_again()
        return thread.call(running_loop)

    async def _on_own_loop(self, work: Callable[[], Awaitable[T]]) -> T:
        return await run_on(self._choose_loop(asyncio.get_running_loop()), work)

    def _block_on(self, work: Callable[[], Awaitable[Any]]) -> Any:
        loop, responded = self._choose_loop(None), threading.Event()
        loop.call_soon_threadsafe(responded.set)
        if not self._stop_thread and not responded.wait(_BUSY_LOOP_SECONDS):
            raise RuntimeError(
                "This CodeMode runs on an event loop that is blocked, perhaps by this very call. "
                "Use ainvoke there, or open the CodeMode with a plain `with`."
            )
        future = asyncio.run_coroutine_threadsafe(run_on(loop, work), loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the cell must not run on.

    def _describe_again(self) -> None:
        self.tools[0].description = self._catalog.description.text

    def _expose(self, spec: Spec) -> BaseTool:
        async def answer(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
            caller = asyncio.get_running_loop()
            work = partial(self._on_call, spec.name, arguments, runtime, caller)
            return await self._on_own_loop(work)

        def block(runtime: ToolRuntime[Any, Any], **arguments: Any) -> Any:
            return self._block_on(partial(self._on_call, spec.name, arguments, runtime, None))

        return StructuredTool(
            name=spec.name,
            description=spec.description,
            args_schema=spec.parameters,
            func=block,
            coroutine=answer,
        )

    async def _on_call(
        self,
        name: str,
        arguments: Any,
        runtime: ToolRuntime[Any, Any],
        caller: asyncio.AbstractEventLoop | None,
    ) -> ToolMessage | Command[Any]:
        channels = channels_of(runtime)
        self._nested.check_graph(channels, self._catalog)
        responses = _responses_of_run(runtime)
        first, last = (responses[0], responses[-1]) if responses else (None, None)
        thread = runtime.config.get("configurable", {}).get("thread_id")
        # A run has no id here. The model's first call in it is an object that no other run has.
        key: Hashable = Identity(first or runtime) if thread in (None, "") else str(thread)
        key = self._conversation(runtime) if self._conversation else key
        state = self._state_of(key, _id_of(first or runtime))
        call = ModelCall(id=runtime.tool_call_id, name=name, input=arguments)
        attempt = _id_of(last or runtime), call.id
        if reason := state.reason_to_refuse(attempt, runtime):
            return _message(Answer(call, [TextBlock(reason)], is_error=True))
        state.allowance.update(runtime)
        invoke = partial(self._nested.call, runtime, caller, state.allowance)
        run = Run(self._catalog, invoke, runtime)
        try:
            message = _message(await self._answer(key, call, run))
        finally:
            if run.error:
                state.note_stop(attempt, run)
        state.answered.add(attempt)
        # Two tools of one step may not write the same key, so the last of ours writes the counts.
        ours = [c["id"] for c in _unanswered(last, runtime) if c["name"] in self._names]
        counts = {k: v for k, v in state.allowance.changes(runtime).items() if k in channels}
        if counts and all((attempt[0], id) in state.answered for id in ours):
            return Command(update={"messages": [message], **counts})
        return message

    @property
    def _names(self) -> tuple[str, str]:
        return self._catalog.layout.reserved_names

    async def _within_run(
        self, agent: Any, context: Any, key: Hashable, resume: Resume, *, config: Any = None
    ) -> CellResult:
        self._nested.check_graph(agent.channels, self._catalog)
        is_thread = self._conversation is None and isinstance(key, str)
        config = merge_configs(
            agent.config, {"configurable": {"thread_id": key} if is_thread else {}}, config
        )
        state: Any = {"messages": []}
        if agent.checkpointer and config.get("configurable", {}).get("thread_id") is not None:
            # Every checkpointer has the blocking methods, but not every one has the async.
            state = (await asyncio.to_thread(agent.get_state, config)).values or state

        async def node(_: Any, config: RunnableConfig, runtime: Runtime[Any]) -> dict[str, Any]:
            writer, store = runtime.stream_writer, runtime.store
            tool_runtime = ToolRuntime(state, runtime.context, config, writer, None, store)
            allowance = Allowance()
            allowance.update(tool_runtime)
            caller = None if self._nested.needs_blocking else asyncio.get_running_loop()
            invoke = partial(self._nested.call, tool_runtime, caller, allowance)
            return {"result": await resume(Run(self._catalog, invoke, tool_runtime))}

        # In a graph, so that tools and middleware find what `get_runtime` and the like look for.
        graph: Any = StateGraph(dict, context_schema=agent.context_schema)
        graph = graph.add_node("resume", node).add_edge(START, "resume")
        graph = graph.compile(store=agent.store, checkpointer=False)
        result: CellResult = (await graph.ainvoke({}, config, context=context))["result"]
        return result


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


def _message(answer: Answer) -> ToolMessage:
    text = only_text(answer.content)
    return ToolMessage(
        list(map(_for_model, answer.content)) if text is None else text,
        name=answer.call.name,
        tool_call_id=answer.call.id,
        status="error" if answer.is_error else "success",
    )


def _for_model(block: Block) -> str | dict[str, Any]:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    return {"type": "image", "base64": block.data, "mime_type": block.mime_type}
