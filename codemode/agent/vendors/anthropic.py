"""Anthropic's Messages API."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from codemode._util.extras import needs_extra
from codemode.agent.items import Item, function_call, message, said_in
from codemode.agent.model import Discovery, ModelError, OnText, Request, Response, Stop, Usage
from codemode.agent.vendors.anthropic_requests import prefix_digest, write_request
from codemode.agent.vendors.common import asking, check_is_stream, checked_settings, ended_early

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_HAS_SEARCH = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])")
_COMPACTION_BETA = "compact-2026-09-04"
_DEFAULTS = {"max_tokens": 16_000, "cache_control": {"type": "ephemeral"}}
_STOPS: dict[str, Stop] = {
    "max_tokens": "cut_off",
    "model_context_window_exceeded": "cut_off",
    "pause_turn": "unfinished",
    "refusal": "cut_off",
}


class AnthropicModel:
    """A model on Anthropic's Messages API.

    Args:
        client: By default, one that the SDK sets up from the environment.
        settings: More fields for each request, such as `max_tokens` or `thinking`.
    """

    def __init__(
        self,
        name: str,
        *,
        client: "AsyncAnthropic | None" = None,
        stream: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        with needs_extra("anthropic"):
            from anthropic import AsyncAnthropic
        self._settings: Item = _DEFAULTS | checked_settings(name, client, settings)
        self.name, self.client, self._stream = name, client or AsyncAnthropic(), stream
        self.discoveries: Sequence[Discovery] = (
            ("native", "rebuild") if _HAS_SEARCH.match(name) else ("rebuild", "native")
        )

    async def respond(self, request: Request, on_text: OnText) -> Response:
        with asking(self.name):
            body = self._body(request, is_compacted="anthropic" in request.input[0])
            api: Any = self.client.beta.messages if "betas" in body else self.client.messages
            if not self._stream:
                response = _read(await api.create(**body), request)
                if text := said_in(response.items):
                    await on_text(text)
                return response
            async with api.stream(**body) as events:
                check_is_stream(events.response.headers.get("content-type", ""))
                async for text in events.text_stream:
                    await on_text(text)
                return _read(await events.get_final_message(), request)

    async def compact(self, request: Request) -> Response:
        with asking(self.name):
            body = self._body(request, is_compacted=True)
            raw = await self.client.beta.messages.create(**body, compaction={"type": "summarize"})
            for block in raw.content:
                if block.type == "compaction" and block.content:
                    summary = message("user", block.content) | {"anthropic": _verbatim(block)}
                    # The totals leave out what a compaction used.
                    usage = sum(map(_usage, raw.usage.iterations or [raw.usage]), Usage())
                    return Response(items=[summary], usage=usage)
            raise ModelError("It gave no summary.")

    def _body(self, request: Request, *, is_compacted: bool) -> dict[str, Any]:
        body = self._settings | {"model": self.name} | write_request(request)
        if is_compacted:
            body["betas"] = [*body.get("betas", ()), _COMPACTION_BETA]
        return body


def _read(raw: Any, request: Request) -> Response:
    if raw.stop_reason is None:
        raise ended_early()
    items, loaded, prefix = [], [], prefix_digest(request)
    for block in raw.content:
        if block.type == "text":
            items.append(message("assistant", block.text))
        elif block.type == "tool_use":
            items.append(function_call(block.id, block.name, json.dumps(block.input)))
        else:
            items.append({"type": "anthropic", "anthropic": _verbatim(block), "prefix": prefix})
        if block.type == "tool_search_tool_result":
            loaded += [each.tool_name for each in getattr(block.content, "tool_references", ())]
    stop = _STOPS.get(raw.stop_reason, "done")
    while stop == "cut_off" and items and items[-1]["type"] == "anthropic":
        if items[-1]["anthropic"]["type"] == "tool_search_tool_result":
            break
        items.pop()  # Thinking with no signature, or a search with no result.
    return Response(items=items, usage=_usage(raw.usage), stop=stop, loaded_tools=loaded)


def _verbatim(block: Any) -> Item:
    return dict(block.to_dict(mode="json", exclude_none=True, warnings=False))


def _usage(raw: Any) -> Usage:
    cached = (raw.cache_read_input_tokens or 0) + (raw.cache_creation_input_tokens or 0)
    return Usage(input_tokens=raw.input_tokens + cached, output_tokens=raw.output_tokens)
