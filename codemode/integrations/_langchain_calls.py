"""Calls a LangChain tool from a cell, under the agent's middleware."""

import asyncio
import copy
import inspect
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial, wraps
from types import FunctionType, MethodType
from typing import Any

from langchain.agents.middleware import ToolCallRequest
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.messages.tool import ToolOutputMixin
from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.errors import GraphInterrupt
from langgraph.prebuilt import ToolNode, ToolRuntime
from langgraph.types import Command
from pydantic import TypeAdapter
from pydantic_core import from_json

from codemode import ToolContext, ToolError
from codemode._core.formats.neutral import as_list
from codemode._core.tools import values
from codemode.integrations._langchain_graph import (
    HANDOFF,
    CellState,
    Write,
    without_answers,
    writes_of,
)
from codemode.integrations._langchain_rules import Rule, Rules, RunLimits
from codemode.integrations._loops import run_on
from codemode.integrations._nesting import (
    NeedsApproval,
    Nested,
    arguments_with_defaults,
    cannot_nest,
    end_run,
    refuse_if_stopped,
)
from codemode.integrations._types import typed_result

_HELPER_DEPTH = 3


class NestedTools:
    def __init__(self, tools: Sequence[BaseTool | Callable[..., Any]]) -> None:
        self.node = lru_cache(8)(partial(_node_for, tools))
        self.by_name = self.node().tools_by_name
        self.results = {name: _Result(tool) for name, tool in self.by_name.items()}
        self.writes = any(map(_makes_command, self.by_name.values()))
        """Whether a tool is seen to update the graph's state."""

    def for_cells(self, rules: Rules) -> Iterator[Nested]:
        for name, tool in self.by_name.items():
            if any("approve" not in review["allowed_decisions"] for review in rules.reviews(name)):
                raise cannot_nest(name, "its allowed_decisions leave out 'approve'")
            if (function := convert_to_openai_tool(tool).get("function")) is None:
                raise cannot_nest(name, "it is not a function tool")
            parameters = function.get("parameters", {"type": "object"})
            result, types = self.results[name].schema, partial(_types_of, tool)
            yield Nested(
                name, tool.description, parameters, result, types=types, final=tool.return_direct
            )


def _function_of(tool: BaseTool) -> Any:
    own = tool._run if type(tool)._arun is BaseTool._arun else tool._arun
    return getattr(tool, "coroutine", None) or getattr(tool, "func", None) or own


def _makes_command(given: Any, depth: int = _HELPER_DEPTH) -> bool:
    """Whether a tool or function, or one that it calls by name, declares or uses `Command`."""
    # By `type`, since `isinstance` would wake a lazy object.
    function = _function_of(given) if issubclass(type(given), BaseTool) else given
    if not depth or type(function) not in (FunctionType, MethodType):
        return given is Command
    function = inspect.unwrap(function)
    if function is given and str(function.__module__).startswith(("langchain", "langgraph")):
        return False  # Such as `create_agent`, whose commands are for another graph.
    declared = str(getattr(function, "__annotations__", {}).get("return"))
    used: list[Any] = []
    with suppress(TypeError, ValueError):  # It wraps a built-in, or a name has no value yet.
        names = inspect.getclosurevars(function)
        used = [*names.nonlocals.values(), *names.globals.values()]
    return bool(re.search(r"\bCommand\b", declared)) or any(
        _makes_command(each, depth - 1) for each in used
    )


def _types_of(tool: BaseTool) -> TypeAdapter[Any]:
    """The class that the model is shown lacks injected fields, but also validators and settings."""
    whole, shown = tool.args_schema, tool.tool_call_schema
    if not hasattr(shown, "model_fields"):
        raise TypeError("It has a JSON Schema, or a model of pydantic 1.")
    is_whole = getattr(whole, "model_fields", {}).keys() == shown.model_fields.keys()
    model: Any = whole if whole and is_whole else shown
    return TypeAdapter(model)


@dataclass
class CellCalls:
    """Makes one cell's calls, as the agent would make those of one response."""

    tools: NestedTools
    runtime: ToolRuntime[Any, Any]
    rules: Rules
    state: CellState
    run_limits: RunLimits

    async def __call__(self, name: str, input: Any, our: ToolContext, is_approved: bool) -> Any:
        call_id, config = our.call_id, without_answers(self.runtime.config)
        var_child_runnable_config.set(config)  # Each call has a context of its own.
        runtime = replace(self.runtime, tool_call_id=call_id, config=config)
        call: Any = {"type": "tool_call", "id": call_id, "name": name, "args": input}
        request = ToolCallRequest(call, self.tools.by_name[name], self.state.current, runtime)
        reviews = () if is_approved else self.rules.reviews(name)
        for review in reviews:
            judged = request.override(tool_call=call | {"args": arguments_with_defaults.get()})
            if not review.get("when") or review["when"](judged):
                raise NeedsApproval(name)
        for limit in self.rules.limits:
            self.run_limits.count(limit, request)
        try:
            request = await self.rules.screen(request, self.state)
            async with self.run_limits.slots or nullcontext():
                refuse_if_stopped()
                return await self._run(name, call_id, request)
        except GraphInterrupt as error:
            # To pass it on would run the whole cell again on resuming, side effects included.
            cause = f"{name} needs approval or input by interrupt(), which a cell cannot ask for."
            raise ToolError(f"{cause} Tell the user.") from error

    async def _run(self, name: str, call_id: str, request: ToolCallRequest) -> Any:
        state, seen = self.state.current, self.state.versions.copy()
        request = replace(request, state=state, runtime=replace(request.runtime, state=state))
        nested = _Call(request, self.rules.wrappers, self.tools.results[name])
        node, config = self.tools.node(**self.rules.node_options), request.runtime.config
        given = {"messages": [AIMessage("", tool_calls=[request.tool_call])], "call": nested}
        if self.rules.caller:
            output = await run_on(self.rules.caller, partial(node.ainvoke, given, config))
        else:
            output = await asyncio.to_thread(node.invoke, given, config)
        writes, answers = list[Write](), list[ToolMessage]()
        for each in as_list(output):
            command = each if isinstance(each, Command) else Command(update=each)
            more, messages = writes_of(command, call_id)
            if command.graph and not (self.state.progress and self.state.is_kept):
                raise ToolError(f"{name} has run, but only a new cell can leave for another graph.")
            if command.graph:
                more = [(HANDOFF, [call_id, command])]
                end_run()
            writes, answers = writes + more, answers + messages
        if writes and not self.state.is_kept:
            raise RuntimeError(
                f"{name} has run, but its Command has no state to update. Annotate its result as "
                "Command, and resume with the agent, which needs a checkpointer."
            )
        await self.state.write(writes, seen)
        if answers and answers[0].status == "error":
            raise ToolError(answers[0].text)
        return nested.value_of(answers[0]) if answers else None


class _Result:
    """What a tool's annotation says of its result."""

    def __init__(self, tool: BaseTool) -> None:
        self.signature = typed_result(_function_of(tool), unless=("ToolMessage", "Command"))
        schema: Any = self.signature.output if self.signature else None
        if schema and tool.response_format == "content_and_artifact":
            content, *_ = schema.get("prefixItems", [None])
            schema = content | {"$defs": schema.get("$defs", {})} if content else None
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

    def __init__(self, request: ToolCallRequest, wrappers: Sequence[Rule], result: _Result) -> None:
        self.request, self._wrappers, self._result = request, wrappers, result
        self._values: list[Any] = []
        self._content: Any = None  # As the tool gave it, before any middleware.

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

    def wrap(self, at: int, run: Any, request: ToolCallRequest) -> Any:
        if at == len(self._wrappers):
            return self._note(run(self._recording(request)))
        return self._wrappers[at].wrap_tool_call(request, partial(self.wrap, at + 1, run))

    async def awrap(self, at: int, run: Any, request: ToolCallRequest) -> Any:
        if at == len(self._wrappers):
            return self._note(await run(self._recording(request)))
        return await self._wrappers[at].awrap_tool_call(request, partial(self.awrap, at + 1, run))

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
        if any(issubclass(kind, ToolOutputMixin) for kind in set(map(type, as_list(value)))):
            return response
        signature = self._result.signature if tool.name == self.request.tool_call["name"] else None
        try:
            declared = signature.as_declared if signature else lambda same: same
            value = declared((value, None))[0] if has_artifact else declared(value)
            plain, wire = values.encode(value)
        except values.Unserialisable:
            return response
        self._values.append(plain)
        if (data := from_json(wire)) != plain:  # It holds bytes or the like, and needs a walk.
            data = values.to_json_data(plain)
        return (data, response[1]) if has_artifact else data


def _node_for(tools: Sequence[BaseTool | Callable[..., Any]], **options: Any) -> ToolNode:
    """The node's own request would lack the agent's state, so that of a `_Call` takes its place."""
    return ToolNode(
        tools,
        wrap_tool_call=lambda own, run: (call := own.state["call"]).wrap(0, run, call.request),
        awrap_tool_call=lambda own, run: (call := own.state["call"]).awrap(0, run, call.request),
        **options,
    )


def _image_for_cell(block: Any) -> Any:
    match block:
        case {"type": "image", "base64": data, "mime_type": mime_type}:
            return {"image_url": f"data:{mime_type};base64,{data}"}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"image_url": url}
    return block
