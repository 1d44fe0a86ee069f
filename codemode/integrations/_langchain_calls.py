"""Calls a LangChain tool from a cell, under the agent's middleware.

Two guards read private keys of LangGraph's config. They raise if a key is missing, and the extra
is capped at one minor version.
"""

import asyncio
import copy
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial, wraps
from typing import Any

from langchain.agents.middleware import (
    AgentMiddleware,
    AgentState,
    HumanInTheLoopMiddleware,
    ToolCallLimitMiddleware,
    ToolCallRequest,
)
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode, ToolRuntime

from codemode.catalog.catalog import Catalog
from codemode.formats.neutral import as_list, get
from codemode.integrations._loops import run_on
from codemode.integrations._nesting import (
    NeedsApproval,
    cannot_nest,
    nest,
    refuse_if_stopped,
    typed_result,
)
from codemode.tools import values
from codemode.tools.tool import Tool, ToolError

_SCRATCHPAD, _READ = "__pregel_scratchpad", "__pregel_read"
_HOOKS = ("wrap_tool_call", "awrap_tool_call")


def _own_keys(kind: Any) -> frozenset[str]:
    """The keys that a kind of middleware adds to the agent's state."""
    inherited = AgentState.__annotations__
    return frozenset(kind.state_schema.__annotations__.keys() - inherited.keys())


_COUNTS = _own_keys(ToolCallLimitMiddleware)


class RunLimits:
    """What the cells of one agent run may use of the run's limits."""

    def __init__(self) -> None:
        self.slots: asyncio.Semaphore | None = None
        self._counts: dict[str, dict[str, int]] = {key: {} for key in _COUNTS}

    def update(self, runtime: ToolRuntime[Any, Any]) -> None:
        """Take in the run's config, and the calls that the agent has counted itself."""
        if limit := runtime.config.get("max_concurrency"):
            self.slots = self.slots or asyncio.Semaphore(limit)
        for key, counts in self._counts.items():
            for name, count in (get(runtime.state, key) or {}).items():
                counts[name] = max(count, counts.get(name, 0))

    def changes(self, runtime: ToolRuntime[Any, Any]) -> dict[str, dict[str, int]]:
        """The counts that the agent's state lacks."""
        counts = self._counts.items()
        return {key: dict(new) for key, new in counts if new != (get(runtime.state, key) or {})}

    def count(self, limit: Any, request: ToolCallRequest) -> None:
        """Show a `ToolCallLimitMiddleware` the call, as if the model had made it."""
        if limit.exit_behavior == "end":  # A cell can end the run only with an error.
            limit = copy.copy(limit)
            limit.exit_behavior = "error"
        state = {"messages": [AIMessage("", tool_calls=[request.tool_call])], **self._counts}
        update = limit.after_model(state, request.runtime) or {}
        self._counts |= {key: update[key] for key in _COUNTS if key in update}
        if refusals := update.get("messages"):
            raise ToolError(refusals[0].text)


class NestedTools:
    def __init__(
        self,
        tools: Sequence[BaseTool | Callable[..., Any]],
        middleware: Sequence[AgentMiddleware[Any, Any]],
    ) -> None:
        self._node = _Call.node_for(tools)
        self._tools = self._node.tools_by_name
        self._middleware = middleware
        self._limits = [each for each in middleware if isinstance(each, ToolCallLimitMiddleware)]
        # We ask for approval ourselves, so the reviewer's own wrapper would ask a second time.
        self._wrappers = [
            each
            for each in middleware
            if not any(_has_hooks_of(each, k) for k in (AgentMiddleware, HumanInTheLoopMiddleware))
        ]
        self._results = {name: _Result(tool) for name, tool in self._tools.items()}

    @property
    def needs_blocking(self) -> bool:
        """Whether some middleware has a rule in `wrap_tool_call` that its async twin lacks."""
        for each in self._wrappers:
            nearest = next(k for k in type(each).__mro__ if not vars(k).keys().isdisjoint(_HOOKS))
            if "awrap_tool_call" not in vars(nearest):
                return True
        return False

    def for_cells(self) -> Iterator[Tool]:
        for name, tool in self._tools.items():
            if any("approve" not in review["allowed_decisions"] for review in self.reviews(name)):
                raise cannot_nest(name, "its allowed_decisions leave out 'approve'")
            if tool.return_direct:
                raise cannot_nest(name, "it has return_direct, and a cell cannot end the run")
            if (function := convert_to_openai_tool(tool).get("function")) is None:
                raise cannot_nest(name, "it is not a function tool")
            parameters = function.get("parameters", {"type": "object"})
            yield nest(name, tool.description, parameters, self._results[name].schema)

    def check_graph(self, channels: Collection[str], catalog: Catalog) -> None:
        """Refuse an agent with a rule that cells would get past."""
        for kind in HumanInTheLoopMiddleware, ToolCallLimitMiddleware:
            # A tool cannot see its agent's middleware, but can see the channels that it adds.
            is_used = any(name in _own_keys(kind) or kind.__name__ in name for name in channels)
            if is_used and not any(isinstance(each, kind) for each in self._middleware):
                raise ValueError(
                    f"This agent has a {kind.__name__}, which cells would get past. "
                    "Pass the agent's middleware to CodeMode(tools, middleware=...) too."
                )
        reviewed = [name for each in self._middleware for name in getattr(each, "interrupt_on", ())]
        for name in *reviewed, *(limit.tool_name for limit in self._limits):
            if name and name not in self._tools and catalog.find(name):
                raise ValueError(
                    f"The agent's middleware names {name!r}, which is not a LangChain tool, so "
                    "the rule would not hold. Use that tool's own `approval`, or our middleware."
                )

    async def call(
        self,
        run: ToolRuntime[Any, Any],
        caller: asyncio.AbstractEventLoop | None,
        run_limits: RunLimits,
        name: str,
        input: Any,
        call_id: str,
        is_approved: bool,
    ) -> Any:
        """The tool runs on the `caller`'s loop. With none, the run is a blocking one."""
        runtime = replace(run, tool_call_id=call_id, config=_without_answers(run.config))
        call: Any = {"type": "tool_call", "id": call_id, "name": name, "args": input}
        request = ToolCallRequest(call, self._tools[name], runtime.state, runtime)
        var_child_runnable_config.set(runtime.config)  # Each call has a context of its own.
        reviews = () if is_approved else self.reviews(name)
        if any(not review.get("when") or review["when"](request) for review in reviews):
            raise NeedsApproval(name)
        for limit in self._limits:
            run_limits.count(limit, request)
        nested = _Call(request, self._wrappers, self._results[name])
        try:
            async with run_limits.slots or nullcontext():
                refuse_if_stopped()
                if caller:
                    output = await run_on(caller, partial(nested.arun, self._node))
                else:
                    output = await asyncio.to_thread(nested.run, self._node)
        except GraphInterrupt as error:
            # To pass it on would run the whole cell again on resuming, side effects included.
            cause = f"{name} needs approval or input by interrupt(), which a cell cannot ask for."
            raise ToolError(f"{cause} Tell the user.") from error
        match output:
            case {"messages": [ToolMessage(status="error") as message]}:
                raise ToolError(message.text)
            case {"messages": [ToolMessage() as message]}:
                return nested.value_of(message)
        raise ToolError(f"{name} ran, but its Command was dropped: a cell cannot apply one.")

    def reviews(self, name: str) -> list[Any]:
        rules = (getattr(each, "interrupt_on", {}) for each in self._middleware)
        return [rule[name] for rule in rules if name in rule]


class _Result:
    """What a tool's annotation says of its result."""

    def __init__(self, tool: BaseTool) -> None:
        own = tool._run if type(tool)._arun is BaseTool._arun else tool._arun
        function = getattr(tool, "coroutine", None) or getattr(tool, "func", None) or own
        self.signature = typed_result(function, unless=("ToolMessage", "Command"))
        schema: Any = self.signature.output if self.signature else None
        if schema and tool.response_format == "content_and_artifact":
            content, *_ = schema.get("prefixItems", [None])
            schema = content | {"$defs": schema.get("$defs", {})} if content else None
            self.signature = None
        self.schema = schema

    def reads_as_json(self, text: str) -> bool:
        """Whether text that stands for the result is to be parsed."""
        kinds = (
            [each.get("type") for each in self.schema.get("anyOf", [self.schema])]
            if self.schema
            else []
        )
        is_number = bool({"integer", "number", "boolean"}.intersection(map(str, kinds)))
        return "string" not in kinds and (is_number or text.startswith(("{", "[")))


class _Call:
    """One call through a `ToolNode`. It keeps the tool's value, which LangChain turns into text."""

    def __init__(
        self,
        request: ToolCallRequest,
        wrappers: Sequence[AgentMiddleware[Any, Any]],
        result: _Result,
    ) -> None:
        self._request, self._wrappers, self._result = request, wrappers, result
        self._values: list[Any] = []
        self._content: Any = None  # As the tool gave it, before any middleware.

    def run(self, node: ToolNode) -> Any:
        return node.invoke(self._input(), self._request.runtime.config)

    async def arun(self, node: ToolNode) -> Any:
        return await node.ainvoke(self._input(), self._request.runtime.config)

    def _input(self) -> dict[str, Any]:
        return {"messages": [AIMessage("", tool_calls=[self._request.tool_call])], "call": self}

    @staticmethod
    def node_for(tools: Sequence[BaseTool | Callable[..., Any]]) -> ToolNode:
        """The node's own request would lack the agent's state, so the call's takes its place."""

        def wrap(own: ToolCallRequest, run: Any) -> Any:
            return (call := own.state["call"])._wrap(0, run, call._request)

        def awrap(own: ToolCallRequest, run: Any) -> Any:
            return (call := own.state["call"])._awrap(0, run, call._request)

        return ToolNode(tools, wrap_tool_call=wrap, awrap_tool_call=awrap)

    def value_of(self, message: ToolMessage) -> Any:
        """The tool's own value, unless middleware has changed the message."""
        value: Any = message.content
        is_data = bool(self._values) and not isinstance(self._values[-1], str)
        if is_data and value == self._content:
            value = self._values[-1]
        elif isinstance(value, str) and (is_data or self._result.reads_as_json(value)):
            with suppress(ValueError, RecursionError):
                value = json.loads(value)
        return list(map(_image_for_cell, value)) if isinstance(message.content, list) else value

    def _wrap(self, at: int, run: Any, request: ToolCallRequest) -> Any:
        if at == len(self._wrappers):
            return self._note(run(self._recording(request)))
        return self._wrappers[at].wrap_tool_call(request, partial(self._wrap, at + 1, run))

    async def _awrap(self, at: int, run: Any, request: ToolCallRequest) -> Any:
        if at == len(self._wrappers):
            return self._note(await run(self._recording(request)))
        return await self._wrappers[at].awrap_tool_call(request, partial(self._awrap, at + 1, run))

    def _note(self, message: Any) -> Any:
        self._content = copy.deepcopy(getattr(message, "content", None))
        return message

    def _recording(self, request: ToolCallRequest) -> ToolCallRequest:
        """With a copy of the tool, whose `_run` and `_arun` call those of the original."""
        if (tool := request.tool) is None:
            return request
        self._values.clear()

        @wraps(tool._run)
        def run(*arguments: Any, **keywords: Any) -> Any:
            return self._record(tool, tool._run(*arguments, **keywords))

        @wraps(tool._arun)
        async def arun(*arguments: Any, **keywords: Any) -> Any:
            return self._record(tool, await tool._arun(*arguments, **keywords))

        twin = tool.model_copy()
        vars(twin).update(_run=run, _arun=arun)
        return request.override(tool=twin)

    def _record(self, tool: BaseTool, response: Any) -> Any:
        """Keep the value, and give LangChain its JSON, so middleware reads what a cell will."""
        has_artifact = tool.response_format == "content_and_artifact"
        if has_artifact and not (isinstance(response, tuple) and len(response) == 2):
            return response
        value = response[0] if has_artifact else response
        if any(isinstance(each, ToolOutputMixin) for each in as_list(value)):
            return response
        signature = self._result.signature if tool.name == self._request.tool_call["name"] else None
        try:
            plain = values.to_plain(signature.as_declared(value) if signature else value)
        except values.Unserialisable:
            return response
        self._values.append(plain)
        data = values.to_json_data(plain)
        return (data, response[1]) if has_artifact else data


def _has_hooks_of(middleware: object, kind: type) -> bool:
    return all(getattr(type(middleware), hook) is getattr(kind, hook) for hook in _HOOKS)


def channels_of(runtime: ToolRuntime[Any, Any]) -> Collection[str]:
    """The names of the running graph's channels."""
    match getattr(runtime.config.get("configurable", {}).get(_READ), "args", ()):
        case [_, dict(channels), *_] if channels:
            return list(map(str, channels))
    raise _unreadable("the graph's channels")


def _without_answers(config: Any) -> Any:
    """Keep a nested `interrupt()` from taking the answer to some other question."""
    settings = config.get("configurable", {})
    if _SCRATCHPAD not in settings:
        raise _unreadable("the graph's pending answers")
    blank = replace(settings[_SCRATCHPAD], resume=[], get_null_resume=lambda consume=False: None)
    return config | {"configurable": settings | {_SCRATCHPAD: blank}}


def _unreadable(what: str) -> RuntimeError:
    return RuntimeError(
        f"codemode cannot read {what}, so it cannot uphold the agent's approvals. Run exec inside "
        "a graph, with the version of langgraph that codemode's 'langchain' extra installs."
    )


def _image_for_cell(block: Any) -> Any:
    match block:
        case {"type": "image", "base64": data, "mime_type": mime_type}:
            return {"image_url": f"data:{mime_type};base64,{data}"}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"image_url": url}
    return block
