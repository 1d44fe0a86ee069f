"""Anthropic's Messages API."""

import hashlib
import json
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

import anyio.to_thread

from codemode import ImageBlock
from codemode._core.formats import anthropic as wire
from codemode._core.formats.media import left_out
from codemode._core.formats.neutral import Answer, as_list, fitted, get
from codemode._core.formats.openai_responses import read_part
from codemode._core.util.extras import needs_extra
from codemode.agent.events import ignore
from codemode.agent.model import (
    Discovery,
    Item,
    ModelError,
    OnText,
    Request,
    Response,
    Stop,
    Usage,
    function_call,
    is_call,
    is_load,
    is_output,
    message,
    parts_of,
    said_in,
)
from codemode.agent.toolbox import SEARCH
from codemode.agent.vendors import common

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

_HAS_SEARCH = re.compile(r"claude-[a-z]+-(4-[5-9]|[5-9])")
_COMPACTION_BETA = "compact-2026-09-04"
_DEFAULTS: Item = {"max_tokens": 16_000, "cache_control": {"type": "ephemeral"}}
_MAX_UNSTREAMED_TOKENS = 21_333
_MAX_ATTEMPTS = 3
_STOPS: dict[str, Stop] = {
    **dict.fromkeys(("end_turn", "stop_sequence", "tool_use"), "done"),
    **dict.fromkeys(("compaction", "pause_turn"), "unfinished"),
}
_VENDOR_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}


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
            from anthropic import DEFAULT_TIMEOUT, AsyncAnthropic
        self._settings: Item = _DEFAULTS | common.checked_settings(name, client, settings)
        self.name, self.client, self._stream = name, client or AsyncAnthropic(), stream
        # Unless it is given a timeout, the SDK refuses to wait for a long answer in one piece.
        timeout = self._settings.get("timeout", getattr(self.client, "timeout", None))
        if self._settings["max_tokens"] > _MAX_UNSTREAMED_TOKENS and timeout == DEFAULT_TIMEOUT:
            self._stream = True
        self._refused_images: deque[int] = deque(maxlen=1000)
        """The hashes of those that the server could not read."""
        self.discoveries: Sequence[Discovery] = (
            ("native", "rebuild") if _HAS_SEARCH.match(name) else ("rebuild", "native")
        )

    async def respond(self, request: Request, on_text: OnText) -> Response:
        with common.asking(self.name):
            is_compacted = "anthropic" in request.input[0]
            settings = _with_compaction_beta(self._settings) if is_compacted else self._settings
            response = _read(*await self._send(request, settings, on_text))
            if not self._stream and (text := said_in(response.items)):
                await on_text(text)
            return response

    async def compact(self, request: Request) -> Response:
        with common.asking(self.name):
            raw, _ = await self._send(request, _for_compaction(self._settings), ignore)
            for block in raw.content:
                if block.type == "compaction" and block.content:
                    summary = message("user", block.content) | {"anthropic": _verbatim(block)}
                    # The totals leave out what a compaction used.
                    usage = sum(map(_usage, raw.usage.iterations or [raw.usage]), Usage())
                    return Response(items=[summary], usage=usage)
            raise ModelError("It gave no summary.")

    async def _send(self, request: Request, settings: Item, on_text: OnText) -> tuple[Any, str]:
        """Give the answer and the request's prefix. Ask again without any image that is refused."""
        outputs = filter(is_output, request.input)
        answers = [common.as_answer(output, common.plain(output["call_id"])) for output in outputs]
        answers = await fitted(answers, wire.MEDIA, is_whole_request=True)
        attempts = 0
        while True:
            refused = frozenset(self._refused_images)
            writer = await anyio.to_thread.run_sync(_Writer, request, answers, refused)
            body = settings | {"model": self.name} | writer.body
            try:
                return await self._create(body, on_text), writer.prefix
            except Exception as error:
                attempts += 1
                images = _images_named_by(error, body)
                self._refused_images += map(hash, images)
                if not images or attempts == _MAX_ATTEMPTS:
                    raise

    async def _create(self, body: Item, on_text: OnText) -> Any:
        api: Any = self.client.beta.messages if "betas" in body else self.client.messages
        if not self._stream:
            return await api.create(**body)
        async with api.stream(**body) as events:
            common.check_is_stream(events.response.headers.get("content-type", ""))
            async for text in events.text_stream:
                await on_text(text)
            return await events.get_final_message()


def _with_compaction_beta(settings: Item) -> Item:
    return settings | {"betas": [*settings.get("betas", ()), _COMPACTION_BETA]}


def _for_compaction(settings: Item) -> Item:
    """A compaction gives no reply, and is refused if it has settings that shape one."""
    unwanted = ["context_management", "output_format", "stop_sequences"]
    if get(settings.get("tool_choice"), "type") in ("any", "tool"):
        unwanted.append("tool_choice")
    kept = {name: value for name, value in settings.items() if name not in unwanted}
    if config := kept.get("output_config"):
        kept["output_config"] = {name: config[name] for name in config if name != "format"}
    return _with_compaction_beta(kept) | {"compaction": {"type": "summarize"}}


def _images_named_by(error: Exception, body: Item) -> list[str]:
    """An error about images has their paths, such as `messages.2.content.0.content.1`."""
    images = []
    for path in as_list(get(getattr(error, "details", None), "paths")):
        with suppress(LookupError, TypeError):
            block: Any = body
            for step in path.split("."):
                block = block[int(step) if step.isdigit() else step]
            images.append(block["source"]["data"])
    return images


def _read(raw: Any, prefix: str) -> Response:
    if raw.stop_reason is None:
        raise common.ended_early()
    blocks = wire.without_declined(raw.content)
    if raw.stop_reason in wire.DISCARDED:
        blocks = [block for block in blocks if block.type == "text"]
    items, loaded = [], []
    for block in blocks:
        if block.type == "text":
            items.append(message("assistant", block.text))
        elif block.type == "tool_use":
            items.append(function_call(block.id, block.name, json.dumps(block.input)))
        else:
            items.append({"type": "anthropic", "anthropic": _verbatim(block), "prefix": prefix})
        if block.type == "tool_search_tool_result":
            loaded += [each.tool_name for each in getattr(block.content, "tool_references", ())]
    stop = _STOPS.get(raw.stop_reason, "cut_off")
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


class _Writer:
    """Writes a request's `system`, `tools` and `messages`."""

    def __init__(self, request: Request, answers: list[Answer], refused: Set[int]) -> None:
        """`answers` stand for the request's outputs. `refused` are hashes of images to omit."""
        self._request, self._refused = request, refused
        opening, unwritten = _opening(request), iter(answers)
        self._messages: list[Item] = []
        self.body = opening | {"messages": self._messages}
        self._digest = hashlib.sha256(json.dumps([opening, request.input[:1]]).encode())
        self._deferred = {spec.name for spec in request.deferred_tools}
        self._with_media = {
            common.plain(output["call_id"])
            for output in filter(is_output, request.input)
            if not all("text" in part for part in parts_of(output))
        }
        self._halves = _half_searches(request.input)
        loads = filter(is_load, request.input if self._deferred else ())
        self._searches = {
            common.plain(load["call_id"]): load for load in loads if load["by"] == "search"
        }
        for are_outputs, items in groupby(request.input, is_output):
            if are_outputs:
                self._add_answers([next(unwritten) for _ in items])
            else:
                for item in items:
                    self._add_item(item)

    @property
    def prefix(self) -> str:
        """A digest of what has been written and may differ between requests.

        A thinking block is refused once anything before it has changed, so it is saved with this.
        """
        return self._digest.hexdigest()[:16]

    def _add_answers(self, answers: list[Answer]) -> None:
        answers = list(map(self._without_refused, answers))
        for block in wire.write_answers(answers)[0]["content"]:
            if load := self._searches.get(block.get("tool_use_id")):
                block = _references(block["tool_use_id"], load)
            self._add("user", block)
        if any(answer.call.id in self._with_media for answer in answers):
            self._digest.update(json.dumps(self._messages[-1]).encode())

    def _without_refused(self, answer: Answer) -> Answer:
        content = [
            left_out(block, "the model could not read it")
            if isinstance(block, ImageBlock) and hash(block.data) in self._refused
            else block
            for block in answer.content
        ]
        return replace(answer, content=content)

    def _add_item(self, item: Item) -> None:
        common.refuse_if_sealed(item)
        if block := item.get("anthropic"):
            is_stale = block["type"] in wire.THINKING and item["prefix"] != self.prefix
            if not is_stale and block.get("id", block.get("tool_use_id")) not in self._halves:
                self._add("assistant", _without_lost_tools(block, self._deferred))
        elif is_call(item):
            arguments = common.arguments_of(item, self._request)
            self._add("assistant", _call(item["call_id"], item["name"], arguments))
            if item["type"] == "custom_tool_call":  # Its field's name depends on the request.
                self._digest.update(json.dumps(arguments).encode())
        elif item["type"] == "message":
            role = "assistant" if item["role"] == "assistant" else "user"
            for block in wire.write_message(list(map(read_part, parts_of(item))))["content"]:
                self._add(role, block)
        elif self._deferred and is_load(item) and item["by"] == "compaction":
            self._add("assistant", _call("loaded_tools", SEARCH, {"query": "the tools in use"}))
            self._add("user", _references("loaded_tools", item))

    def _add(self, role: str, block: Item) -> None:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        self._messages[-1]["content"].append(block)


def _opening(request: Request) -> Item:
    # Our own search stays beside the vendor's, because only a call's result can load a tool.
    tools = common.written(wire, request.tools)
    if request.deferred_tools:
        tools += _VENDOR_SEARCH, *common.written(wire, request.deferred_tools, defer_loading=True)
    opening = {"system": request.instructions, "tools": tools}
    return {name: value for name, value in opening.items() if value}


def _half_searches(items: list[Item]) -> set[str]:
    """The ids of vendor searches that a new message or a compaction parted from their result."""
    waiting: set[str] = set()
    halves: set[str] = set()
    for item in items:
        match item.get("anthropic", item):
            case {"type": "server_tool_use", "id": id}:
                waiting.add(id)
            case {"tool_use_id": id} if id in waiting:
                waiting.remove(id)
            case {"tool_use_id": id}:
                halves.add(id)
            case {"role": "user"}:
                halves |= waiting
    return halves


def _without_lost_tools(block: Item, deferred: Collection[str]) -> Item:
    """A reference to a tool that the request does not declare is refused."""
    content = block.get("content")
    if not (isinstance(content, dict) and "tool_references" in content):
        return block
    kept = [each for each in content["tool_references"] if each["tool_name"] in deferred]
    return block | {"content": content | {"tool_references": kept}}


def _call(id: str, name: str, input: Item) -> Item:
    return {"type": "tool_use", "id": common.plain(id), "name": common.plain(name), "input": input}


def _references(id: str, load: Item) -> Item:
    content = [{"type": "tool_reference", "tool_name": name} for name in load["tools"]]
    return {"type": "tool_result", "tool_use_id": common.plain(id), "content": content}
