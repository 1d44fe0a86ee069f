"""OpenAI's Responses API."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from codemode._core.formats import openai_responses as wire
from codemode._core.util.extras import needs_extra
from codemode.agent.model import (
    Discovery,
    Item,
    ModelError,
    OnText,
    Request,
    Response,
    ToolSpec,
    Usage,
    function_call,
    is_call,
    is_load,
    said_in,
)
from codemode.agent.toolbox import SEARCH
from codemode.agent.vendors import common

if TYPE_CHECKING:
    from openai import AsyncOpenAI

_HAS_SEARCH = re.compile(r"gpt-(5\.[4-9]|[6-9])(?!.*nano)")
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_NOT_FOR_INPUT = ("anthropic", "chat", "created_by", "is_error")


class ResponsesModel:
    """A model on OpenAI's Responses API.

    Args:
        client: By default, one that the SDK sets up from the environment.
        settings: More fields for each request, such as `reasoning`.
        freeform: Whether `exec` is a custom tool that takes bare text. If not, it is a function,
            as llama.cpp and Ollama need.
    """

    def __init__(
        self,
        name: str,
        *,
        client: "AsyncOpenAI | None" = None,
        stream: bool = True,
        settings: Mapping[str, Any] | None = None,
        freeform: bool = True,
    ) -> None:
        with needs_extra("openai"):
            from openai import AsyncOpenAI
        self._settings = common.checked_settings(name, client, settings)
        self.name, self.client, self._stream = name, client or AsyncOpenAI(), stream
        self._freeform = freeform
        self.discoveries: Sequence[Discovery] = (
            ("native", "rebuild") if _HAS_SEARCH.match(name) else ("rebuild", "native")
        )

    async def respond(self, request: Request, on_text: OnText) -> Response:
        with common.asking(self.name):
            body = self._settings | self._body(request)
            if self._stream:
                return _read(await self._streamed(body, on_text))
            response = _read(await self.client.responses.create(**body))
            if text := said_in(response.items):
                await on_text(text)
            return response

    async def compact(self, request: Request) -> Response:
        with common.asking(self.name):
            compact = self.client.responses.compact
            accepted = inspect.signature(compact).parameters  # It lacks those that shape a reply.
            settings = {name: value for name, value in self._settings.items() if name in accepted}
            raw = await compact(**settings, **self._body(request))
            return Response(items=_items(raw.output), usage=_usage(raw.usage))

    async def _streamed(self, body: dict[str, Any], on_text: OnText) -> Any:
        final, done = None, []
        async with await self.client.responses.create(**body, stream=True) as events:
            common.check_is_stream(events.response.headers.get("content-type", ""))
            async for event in events:
                if event.type in ("response.output_text.delta", "response.refusal.delta"):
                    await on_text(event.delta)
                elif event.type == "response.output_item.done":
                    done.append(event.item)
                elif event.type == "error":
                    raise ModelError(event.message)
                elif event.type in _ENDINGS:
                    final = event.response
                    final.status = final.status or event.type.removeprefix("response.")
        if final is None:
            raise common.ended_early()
        final.output = final.output or done  # Some servers do not repeat the items.
        return final

    def _body(self, request: Request) -> dict[str, Any]:
        request = request if self._freeform else _with_only_functions(request)
        deferred = {spec.name: spec for spec in request.deferred_tools}
        tools = common.written(
            wire, (t for t in request.tools if not (deferred and t.name == SEARCH))
        )
        if deferred:
            tools += (
                {"type": "tool_search"},
                *common.written(wire, deferred.values(), defer_loading=True),
            )
        listed = {spec.name for spec in request.tools}
        loaded = {name for item in request.input if is_load(item) for name in item["tools"]}
        items = (_in_namespace(i, listed, loaded) if is_call(i) else i for i in request.input)
        input = [each for item in items if (each := _write(item, deferred))]
        body = {"model": self.name, "instructions": request.instructions, "tools": tools}
        return {name: value for name, value in body.items() if value} | {"input": input}


def _with_only_functions(request: Request) -> Request:
    """The history too may have custom calls, from another model."""

    def converted(item: Item) -> Item:
        if item["type"] == "custom_tool_call":
            arguments = json.dumps(common.arguments_of(item, request), ensure_ascii=False)
            return function_call(item["call_id"], item["name"], arguments)
        if item["type"] == "custom_tool_call_output":
            return item | {"type": "function_call_output"}
        return item

    return replace(
        request,
        input=list(map(converted, request.input)),
        tools=[replace(spec, is_freeform=False) for spec in request.tools],
        deferred_tools=[replace(spec, is_freeform=False) for spec in request.deferred_tools],
    )


def _in_namespace(call: Item, listed: set[str], loaded: set[str]) -> Item:
    """A call to a loaded tool needs that tool's name as its namespace. Others have none."""
    name = call["name"]
    if name in listed:
        return {field: value for field, value in call.items() if field != "namespace"}
    return {"namespace": name} | call if name in loaded else call | {"name": common.plain(name)}


def _write(item: Item, deferred: Mapping[str, ToolSpec]) -> Item | None:
    if is_load(item):
        if not deferred or item["by"] == "vendor":  # The vendor's search is in the history.
            return None
        tools = common.written(wire, (deferred[name] for name in item["tools"]))
        return {"type": "additional_tools", "role": "developer", "tools": tools}
    if item["type"] in ("anthropic", "chat"):
        return None
    unwanted = (*_NOT_FOR_INPUT, "status") if item["type"] == "custom_tool_call" else _NOT_FOR_INPUT
    return {name: value for name, value in item.items() if name not in unwanted}


def _read(raw: Any) -> Response:
    if raw.error or raw.status not in ("completed", "incomplete", None):
        raise ModelError(raw.error.message if raw.error else f"The response was {raw.status}.")
    items = _items(raw.output)
    is_cut_off = raw.status == "incomplete" or bool(raw.incomplete_details)
    while items and items[-1]["type"] == "reasoning":  # It is refused without what follows it.
        items.pop()
    found = (
        tool for item in items if item["type"] == "tool_search_output" for tool in item["tools"]
    )
    return Response(
        items=items,
        usage=_usage(raw.usage),
        stop="cut_off" if is_cut_off else "done",
        loaded_tools=[each.get("name") for tool in found for each in tool.get("tools", [tool])],
    )


def _items(output: Any) -> list[Item]:
    return [item.to_dict(mode="json", exclude_none=True, warnings=False) for item in output]


def _usage(raw: Any) -> Usage:
    return Usage(input_tokens=raw.input_tokens, output_tokens=raw.output_tokens) if raw else Usage()
