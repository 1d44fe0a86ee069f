"""OpenAI's Chat Completions API, which most local servers speak too."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from codemode._extras import needs_extra
from codemode.agent.items import Item, function_call, is_call, is_output, message, parts_of, text_of
from codemode.agent.model import Discovery, OnText, Request, Response, ToolSpec, Usage
from codemode.agent.vendors.common import (
    arguments_of,
    asking,
    checked_settings,
    ended_early,
    refuse_if_sealed,
)

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class ChatModel:
    """A model on any Chat Completions server.

    Args:
        client: By default, one that the SDK sets up from the environment.
        settings: More fields for each request, such as `temperature`.
    """

    discoveries: Sequence[Discovery] = ("rebuild",)

    def __init__(
        self,
        name: str,
        *,
        client: "AsyncOpenAI | None" = None,
        stream: bool = True,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        with needs_extra("openai"):
            from openai import AsyncOpenAI
        self._settings = checked_settings(name, settings)
        self.name, self.client, self._stream = name, client or AsyncOpenAI(), stream

    async def respond(self, request: Request, on_text: OnText) -> Response:
        create, reading = self.client.chat.completions.create, _Reading(on_text)
        with asking(self.name):
            body: Item = {**self._settings, "model": self.name, "messages": _messages(request)}
            if request.tools:
                body["tools"] = list(map(_tool, request.tools))
            if not self._stream:
                await reading.add(await create(**body), "message")
                return reading.response()
            body.setdefault("stream_options", {"include_usage": True})
            async with await create(**body, stream=True) as chunks:
                async for chunk in chunks:
                    await reading.add(chunk, "delta")
            if reading.finish_reason is None:
                raise ended_early()
            return reading.response()

    async def compact(self, request: Request) -> None:
        return None


class _Reading:
    """Puts a response together from its chunks, or from itself as the only one."""

    def __init__(self, on_text: OnText) -> None:
        self._on_text = on_text
        self._texts: list[str] = []
        self._calls: list[Item] = []
        self._by_index: dict[int | None, Item] = {}
        self._usage = Usage()
        self.finish_reason: str | None = None

    async def add(self, chunk: Any, field: str) -> None:
        if usage := chunk.usage:
            self._usage = Usage(
                input_tokens=usage.prompt_tokens or 0, output_tokens=usage.completion_tokens or 0
            )
        for choice in (chunk.choices or [])[:1]:
            self.finish_reason = choice.finish_reason or self.finish_reason
            if (part := getattr(choice, field)) is None:
                continue
            if text := part.content or part.refusal:
                self._texts.append(text)
                await self._on_text(text)
            for place, piece in enumerate(part.tool_calls or ()):
                self._add_call(piece, getattr(piece, "index", place))

    def _add_call(self, piece: Any, index: int | None) -> None:
        call = self._by_index.get(index)
        # Some servers give every call the same index, or none.
        if call is None or (piece.id and call["call_id"] and piece.id != call["call_id"]):
            self._calls.append(call := function_call("", "", ""))
            self._by_index[index] = call
        call["call_id"] = piece.id or call["call_id"]
        if piece.function:
            call["name"] = piece.function.name or call["name"]
            more = piece.function.arguments or ""
            call["arguments"] += more if isinstance(more, str) else json.dumps(more)

    def response(self) -> Response:
        said = [message("assistant", "".join(self._texts))] if self._texts else []
        is_cut_off = self.finish_reason in ("length", "content_filter")
        return Response(
            items=said + self._calls, usage=self._usage, stop="cut_off" if is_cut_off else "done"
        )


def _tool(spec: ToolSpec) -> Item:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": function | {"strict": False}}


def _messages(request: Request) -> list[Item]:
    messages: list[Item] = []
    if request.instructions:
        messages.append({"role": "system", "content": request.instructions})
    attached: list[Item] = []
    for item, following in zip(request.input, [*request.input[1:], {}], strict=True):
        refuse_if_sealed(item)
        if is_output(item):
            messages.append(
                {"role": "tool", "tool_call_id": item["call_id"], "content": text_of(item)}
            )
            if media := [_media(part) for part in parts_of(item) if "text" not in part]:
                attached += {"type": "text", "text": f"From tool call {item['call_id']}:"}, *media
            if attached and not is_output(following):  # A tool message holds only text.
                messages.append({"role": "user", "content": attached})
                attached = []
        elif is_call(item):
            arguments = json.dumps(arguments_of(item), ensure_ascii=False)
            function = {"name": item["name"], "arguments": arguments}
            call = {"id": item["call_id"], "type": "function", "function": function}
            _last_of(messages, "assistant").setdefault("tool_calls", []).append(call)
        elif item["type"] == "message":
            last = _last_of(messages, item["role"])
            last["content"] = "\n\n".join(filter(None, [last["content"], text_of(item)]))
    return messages


def _last_of(messages: list[Item], role: str) -> Item:
    """Many local models' templates refuse two messages in a row from one side."""
    if not messages or messages[-1]["role"] != role or isinstance(messages[-1]["content"], list):
        messages.append({"role": role, "content": ""})
    return messages[-1]


def _media(part: Item) -> Item:
    if part["type"] == "input_image":
        return {
            "type": "image_url",
            "image_url": {"url": part["image_url"], "detail": part["detail"]},
        }
    label, _, data = part["audio_url"].partition(",")
    audio = {"data": data, "format": "wav" if "wav" in label else "mp3"}
    return {"type": "input_audio", "input_audio": audio}
