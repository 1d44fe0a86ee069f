"""`exec` for LangChain and LangGraph."""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from codemode._util.extras import needs_extra
from codemode.cells.result import Block, TextBlock
from codemode.formats.neutral import ModelCall, Spec, get, only_text
from codemode.integrations._adapter import Adapter, Identity, Options
from codemode.integrations._nesting import Nested, cannot_nest, specs_of
from codemode.integrations._run import NeedsApproval, Run
from codemode.tools.tool import ToolError

with needs_extra("langchain"):
    from langchain.agents.middleware import (
        AgentMiddleware,
        HumanInTheLoopMiddleware,
        ToolCallRequest,
    )
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_core.tools import BaseTool, StructuredTool
    from langchain_core.utils.function_calling import convert_to_openai_tool
    from langgraph.errors import GraphInterrupt
    from langgraph.prebuilt import ToolNode, ToolRuntime

__all__ = ["CodeMode"]

_SCRATCHPAD, _READ = "__pregel_scratchpad", "__pregel_read"


class CodeMode(Adapter):
    """Turns tools into `exec` and `wait`: give `.tools` to `create_agent` or a `ToolNode`.

    Args:
        middleware: The agent's own. It sees only `exec` there, so it guards nested calls here.
        conversation: Gives the conversation's id. The default is `thread_id`, or else the run.
    """

    def __init__(
        self,
        tools: Iterable[BaseTool | Callable[..., Any]],
        *,
        middleware: Sequence[AgentMiddleware[Any, Any]] = (),
        conversation: Callable[[ToolRuntime[Any, Any]], Hashable] | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._middleware = tuple(middleware)
        wrappers = [each for each in self._middleware if _wraps_calls(each)]
        tools = list(tools)
        self._node = ToolNode(tools, awrap_tool_call=partial(_through, wrappers))
        # In its per-call mode, the reviewer's own wrapper would ask a second time.
        wrappers = [each for each in wrappers if not _only_reviews(each)]
        self._node_after_review = ToolNode(tools, awrap_tool_call=partial(_through, wrappers))
        for tool in self._node.tools_by_name.values():
            _check_nestable(tool, self._middleware)
        self._conversation = conversation or _thread_or_run
        super().__init__(**options)
        self._catalog = self._host.catalogs.of(map(_describe, self._node.tools_by_name.values()))
        self.tools: list[BaseTool] = list(map(self._expose, specs_of(self._catalog)))

    def _expose(self, spec: Spec) -> BaseTool:
        async def answer(runtime: ToolRuntime[Any, Any], **arguments: Any) -> ToolMessage:
            _check_reviewer_is_known(runtime, self._middleware)
            call = ModelCall(id=runtime.tool_call_id, name=spec.name, input=arguments)
            run = Run(self._catalog, partial(self._invoke, runtime), runtime)
            answer = await self._host.answer(self._conversation(runtime), call, run)
            text = only_text(answer.content)
            return ToolMessage(
                list(map(_for_model, answer.content)) if text is None else text,
                name=spec.name,
                tool_call_id=call.id,
                status="error" if answer.is_error else "success",
            )

        def refuse_blocking(runtime: ToolRuntime[Any, Any], **arguments: Any) -> None:
            raise NotImplementedError(f"{spec.name} is async: run the agent with ainvoke/astream.")

        return StructuredTool(
            name=spec.name,
            description=spec.description,
            args_schema=spec.parameters,
            func=refuse_blocking,
            coroutine=answer,
        )

    async def _invoke(
        self, run: ToolRuntime[Any, Any], name: str, input: Any, call_id: str, is_approved: bool
    ) -> Any:
        runtime = replace(run, tool_call_id=call_id, config=_without_answers(run.config))
        call: Any = {"type": "tool_call", "id": call_id, "name": name, "args": input}
        request = ToolCallRequest(call, self._node.tools_by_name[name], runtime.state, runtime)
        reviews = _reviews_of(name, self._middleware)
        if not is_approved and any(not r.get("when") or r["when"](request) for r in reviews):
            raise NeedsApproval(name)
        node = self._node_after_review if is_approved else self._node
        try:
            # The node's public entry points would take the context from the ambient config.
            message = await node._arun_one(call, "tool_calls", runtime)
        except GraphInterrupt as error:
            # To pass it on would run the whole cell again on resuming, side effects included.
            cause = f"{name} needs approval or input by interrupt(), which a cell cannot ask for."
            raise ToolError(f"{cause} Tell the user.") from error
        if not isinstance(message, ToolMessage):
            raise ToolError(f"{name} ran, but its Command was dropped: a cell cannot apply one.")
        if message.status == "error":
            raise ToolError(message.text)
        return _for_cell(message.content, self._node.tools_by_name[name])


def _reviews_of(name: str, middleware: Sequence[Any]) -> list[Any]:
    return [
        each.interrupt_on[name] for each in middleware if name in getattr(each, "interrupt_on", ())
    ]


def _only_reviews(middleware: AgentMiddleware[Any, Any]) -> bool:
    return type(middleware).awrap_tool_call is HumanInTheLoopMiddleware.awrap_tool_call


def _check_nestable(tool: BaseTool, middleware: Sequence[Any]) -> None:
    if any("approve" not in r["allowed_decisions"] for r in _reviews_of(tool.name, middleware)):
        raise cannot_nest(tool.name, "its allowed_decisions leave out 'approve'")
    if tool.return_direct:
        raise cannot_nest(tool.name, "it has return_direct, and a cell cannot end the run")


def _check_reviewer_is_known(runtime: ToolRuntime[Any, Any], middleware: Sequence[Any]) -> None:
    """A tool cannot see its agent's middleware, but the graph's channels are named after it."""
    if any(isinstance(each, HumanInTheLoopMiddleware) for each in middleware):
        return
    read = runtime.config.get("configurable", {}).get(_READ)
    channels = (name for arg in getattr(read, "args", ()) if isinstance(arg, dict) for name in arg)
    if any(HumanInTheLoopMiddleware.__name__ in str(name) for name in channels):
        raise ValueError(
            "This agent has a HumanInTheLoopMiddleware, which cells would get past. "
            "Pass the agent's middleware to CodeMode(tools, middleware=...) too."
        )


def _without_answers(config: Any) -> Any:
    """Keep a nested `interrupt()` from taking the answer to some other question."""
    settings = config.get("configurable", {})
    if _SCRATCHPAD not in settings:
        return config
    blank = replace(settings[_SCRATCHPAD], resume=[], get_null_resume=lambda consume=False: None)
    return config | {"configurable": settings | {_SCRATCHPAD: blank}}


def _wraps_calls(middleware: AgentMiddleware[Any, Any]) -> bool:
    hooks = ("wrap_tool_call", "awrap_tool_call")
    return any(getattr(type(middleware), h) is not getattr(AgentMiddleware, h) for h in hooks)


async def _through(wrappers: Sequence[AgentMiddleware[Any, Any]], request: Any, run: Any) -> Any:
    if not wrappers:
        return await run(request)
    return await wrappers[0].awrap_tool_call(request, partial(_through, wrappers[1:], run=run))


def _thread_or_run(runtime: ToolRuntime[Any, Any]) -> Hashable:
    if (thread := runtime.config.get("configurable", {}).get("thread_id")) not in (None, ""):
        return str(thread)
    # A run has no id here. The model's first call in it is an object that no other run has.
    first: object = runtime
    state = runtime.state
    for message in reversed(state if isinstance(state, list) else get(state, "messages") or []):
        if isinstance(message, HumanMessage):
            return Identity(first)
        if isinstance(message, AIMessage) and message.tool_calls:
            first = message
    return Identity(runtime)


def _describe(tool: BaseTool) -> Nested:
    function = convert_to_openai_tool(tool).get("function")
    if function is None:
        raise cannot_nest(tool.name, "it is not a function tool")
    return Nested(tool.name, tool.description, function.get("parameters", {"type": "object"}))


def _for_cell(content: Any, tool: BaseTool) -> Any:
    """Undo LangChain's turning of a result into JSON text."""
    if not isinstance(content, str):
        return list(map(_image_for_cell, content))
    function = getattr(tool, "coroutine", None) or getattr(tool, "func", None)
    returns = getattr(function, "__annotations__", {}).get("return")
    if returns not in (str, "str") and (returns or content.startswith(("{", "["))):
        with suppress(ValueError, RecursionError):
            return json.loads(content)
    return content


def _image_for_cell(block: Any) -> Any:
    match block:
        case {"type": "image", "base64": data, "mime_type": mime_type}:
            return {"image_url": f"data:{mime_type};base64,{data}"}
        case {"type": "image_url", "image_url": {"url": url}}:
            return {"image_url": url}
    return block


def _for_model(block: Block) -> str | dict[str, Any]:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    return {"type": "image", "base64": block.data, "mime_type": block.mime_type}
